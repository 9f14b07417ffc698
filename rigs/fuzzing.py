"""Settings for property-based tests."""

from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=300
)
settings.load_profile("seeded")

# A third of the profile's examples, so that a longer run needs only another profile.
quick = settings(
    max_examples=settings().max_examples // 3, suppress_health_check=[HealthCheck.too_slow]
)

import pytest


def on(*releases):
    """Runs a test on each release. One release's tests share a worker, and so its caches."""
    cases = [pytest.param(release, marks=pytest.mark.xdist_group(release)) for release in releases]
    return pytest.mark.parametrize("release", cases)

"""Tells the variables by which an image places its models from those that the user set. Pure.

Only the outside knows who set a variable, and only the inside knows what is kept where. So the
outside, or the Dockerfile, hands the image's own values in.
"""

from collections.abc import Collection, Mapping

# Its value is those of the variables below, in that order, with colons between them.
IMAGE_CACHES = "VLLMUP_IMAGE_CACHES"
_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE")


def caches_of_image(image_env: Mapping[str, str], users: Collection[str]) -> str | None:
    """The value for IMAGE_CACHES, or None if the image sets none of these variables."""
    if not any(image_env.get(name) for name in _VARIABLES):
        return None
    return ":".join("" if name in users else image_env.get(name, "") for name in _VARIABLES)


def set_by_image(env: Mapping[str, str]) -> list[str]:
    """The variables for the place of models that still have the image's value."""
    values = env.get(IMAGE_CACHES, "").split(":")
    pairs = zip(_VARIABLES, values, strict=False)
    return [name for name, value in pairs if value and env.get(name) == value]

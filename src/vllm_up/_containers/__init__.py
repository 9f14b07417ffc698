"""Putting the launcher into an image that does not have it."""

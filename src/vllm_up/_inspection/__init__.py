"""Looks at what is installed and downloaded, without importing any of it."""

"""Holds a wheel of vLLM to what the launcher assumes of it. See docs/releases.md."""

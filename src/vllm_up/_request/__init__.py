"""Reads a command line, its YAML config and our options; writes the command back."""

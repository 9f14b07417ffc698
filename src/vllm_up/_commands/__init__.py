"""The commands: wiring, and the one error boundary."""

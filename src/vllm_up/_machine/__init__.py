"""Read-only probes of the machine."""

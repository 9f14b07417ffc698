"""The only owner of processes and signals."""

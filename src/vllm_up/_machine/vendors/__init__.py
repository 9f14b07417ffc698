"""A file for each maker of GPUs. Nothing is imported here, since each probe would pay for it."""

"""From a model's config and the sizes of its files to the memory that it needs."""

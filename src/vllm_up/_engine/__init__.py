"""What is known of vLLM: finding it, its features by release, and reading its log."""

"""What is known of vLLM: finding it, and its features and flags by release."""

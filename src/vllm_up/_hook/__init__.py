"""What runs inside vLLM. It imports nothing of the launcher."""

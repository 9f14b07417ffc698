"""The remedies, which `responses.py` lists by cause. Their docstrings stand in docs/causes.md."""

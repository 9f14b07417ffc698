"""A launcher for vLLM. The `vllm-up` command is the interface; every module is private."""

__version__ = "0.2.0"

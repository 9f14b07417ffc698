"""Emulated GPUs, on which vLLM's own CUDA wheel runs. docs/testing.md says what they show.

`src/` holds stand-ins for NVIDIA's libraries, which keep a ledger of memory and compute nothing.
"""

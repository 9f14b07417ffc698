"""Compiles what a start of vLLM imports, under PYTHONPYCACHEPREFIX. Fails if none is needed."""

import compileall
import contextlib
import importlib
import importlib.util
import sys
from pathlib import Path

# Their modules for a GPU are imported only where there is one.
WHOLE = ("vllm", "torch", "triton", "flashinfer")


def folder_of(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


if not (vllm := folder_of("vllm")) or (vllm / "__pycache__").exists():
    sys.exit(1)
sys.dont_write_bytecode = False
for name in ("vllm.entrypoints.cli.serve", "vllm.v1.engine.core", "vllm.v1.worker.gpu_worker"):
    with contextlib.suppress(Exception):
        importlib.import_module(name)
for folder in filter(None, map(folder_of, WHOLE)):
    compileall.compile_dir(folder, quiet=2)

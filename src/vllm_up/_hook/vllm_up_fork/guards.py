"""Whether this process may be forked."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Mapping
from pathlib import Path

from .parent import fork

# NVML opens /dev/nvidiactl and /dev/nvidia0, and is safe to fork. CUDA opens these.
_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg", "/dev/nvgpu", "/dev/nvhost", "/dev/dri/")
_CUDA_NOT_INITIALIZED = 3


def why_unsafe() -> str | None:
    """Why a fork of this process could hang or lose its GPU, if it could."""
    for fd in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if (path := str(fd.readlink())).startswith(_DEVICES):
                return f"{path} is open"
    with contextlib.suppress(OSError):
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        if cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED:
            return "CUDA is initialised"
    if threading.active_count() > 1:
        return "a Python thread runs"
    # Pools that are made for forking, such as OpenBLAS's, end their threads now.
    if not (pid := fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    return "a native thread runs" if len(list(Path("/proc/self/task").iterdir())) > 1 else None


def why_loader_differs(given: Mapping[str, str]) -> str | None:
    """Whether the imports have named other libraries for their children, as for CUDA's compat.

    The loader reads these variables only as a program begins. OpenCV adds a folder that has none.
    """
    if os.environ.get("LD_PRELOAD") != given.get("LD_PRELOAD"):
        return "the imports have set LD_PRELOAD"
    old, new = (each.get("LD_LIBRARY_PATH", "").split(":") for each in (given, os.environ))
    for folder in filter(None, new[: len(new) - len(old)] if new[-len(old) :] == old else new):
        if any(Path(folder).glob("*.so*")):
            return f"the imports have put {folder} on LD_LIBRARY_PATH"
    return None

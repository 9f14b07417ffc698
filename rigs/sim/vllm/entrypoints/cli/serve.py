"""Stands for vLLM's slow imports, and for what they may leave behind."""

import ctypes
import os
import threading
import time
from pathlib import Path

from vllm.world import real_world

WORLD = real_world()
IMPORTED_BY, READ_AT_IMPORT = os.getpid(), os.environ.get("SIM_READ_AT_IMPORT")
WORLD.record("imports", pid=IMPORTED_BY)
if "thread" in WORLD["imports_leave"]:
    threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()
if "native_thread" in WORLD["imports_leave"]:
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
for name in ("compat", "opencv"):
    if name in WORLD["imports_leave"]:
        os.environ["LD_LIBRARY_PATH"] = f"{Path.cwd()}/{name}:{os.environ['LD_LIBRARY_PATH']}"
if "cuda" in WORLD["imports_leave"]:
    CUDA = ctypes.CDLL("libcuda.so.1")
    CUDA.cuInit(0)

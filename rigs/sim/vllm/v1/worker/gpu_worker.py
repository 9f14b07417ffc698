"""Stands for the imports that only an engine makes, and for what may go wrong if a spare does."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time

from vllm.entrypoints.cli.serve import WORLD

IMPORTED_BY, READ_AT_IMPORT = os.getpid(), os.environ.get("SIM_READ_BY_WORKER")
_TROUBLE = None if multiprocessing.parent_process() else WORLD["worker_import"]
if _TROUBLE == "cuda":
    CUDA = ctypes.CDLL("libcuda.so.1")
    CUDA.cuInit(0)
elif _TROUBLE == "thread":
    threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()
elif _TROUBLE == "fails":
    raise RuntimeError("imported too early")
elif _TROUBLE == "crashes":
    os.kill(os.getpid(), signal.SIGKILL)

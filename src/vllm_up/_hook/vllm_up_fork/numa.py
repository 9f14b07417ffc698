"""Gives a fork the CPUs and the memory that vLLM's wrapper of numactl gives a new Python.

The wrapper is run on a probe that prints what it was given, so numactl alone reads its options.
"""

import ctypes
import json
import os
import subprocess
from pathlib import Path
from typing import Any

WRAPPER = "numa_wrapper.sh"
_TIMEOUT_S = 10
# Room for more nodes than any kernel allows.
_MASK_WORDS, _MASK_BITS = 64, ctypes.c_ulong(4096)
_PROBE = f"""\
import ctypes, json, os
mode, nodes, zero = ctypes.c_int(), (ctypes.c_uint64 * {_MASK_WORDS})(), ctypes.c_ulong(0)
get = ctypes.CDLL("libnuma.so.1").get_mempolicy
found = {{"cpus": [*os.sched_getaffinity(0)]}}
# Where a container forbids the call, numactl has set no policy either.
if get(ctypes.byref(mode), nodes, ctypes.c_ulong({_MASK_BITS.value}), None, zero) == 0:
    found["memory_policy"] = [mode.value, [*nodes]]
print(json.dumps(found))
"""

# The field of a job that passes on the policy which this process was given, as a spawn would.
inherited: dict[str, Any] = {}


def read_binding(wrapper: str) -> dict[str, Any] | None:
    """The fields of a job that is bound as this wrapper binds, if it is the one that we know."""
    if Path(wrapper).name != WRAPPER:
        return None
    try:
        probe = [wrapper, "-I", "-S", "-c", _PROBE]
        found = subprocess.check_output(probe, stderr=subprocess.DEVNULL, timeout=_TIMEOUT_S)
        return dict(json.loads(found))
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def set_memory_policy(mode: int, nodes: list[int]) -> None:
    library = ctypes.CDLL("libnuma.so.1", use_errno=True)
    if library.set_mempolicy(mode, (ctypes.c_uint64 * _MASK_WORDS)(*nodes), _MASK_BITS):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    inherited["memory_policy"] = [mode, nodes]

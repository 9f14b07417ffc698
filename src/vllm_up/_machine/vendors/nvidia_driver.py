"""Asks NVIDIA's driver for its devices. Runs in a helper process and prints one Python literal.

NVML gives live memory and ignores the visibility variables. libcuda obeys them and knows which
devices are integrated, but is slow to start, so it is asked only where NVML leaves a doubt.
Neither creates a CUDA context.
"""

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any

import pynvml

from vllm_up._units import MIB

Device = dict[str, Any]

# The memory that the driver keeps for itself, where the old call does not tell: 173-869 MiB seen.
_USUAL_RESERVED_BYTES = 500 * MIB
# pynvml's own constant for this is a tuple by mistake.
_P2P_READ = 0
_CUDA_INTEGRATED, _CUDA_MAJOR, _CUDA_MINOR = 18, 75, 76
# A missing symbol can raise the second, which is not an NVMLError.
_NVML_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)


def main() -> None:
    devices: list[Device] = []
    problem = version = None
    try:
        pynvml.nvmlInit()
        version = _ask(pynvml.nvmlSystemGetCudaDriverVersion)
        handles = [
            _ask(pynvml.nvmlDeviceGetHandleByIndex, index)
            for index in range(pynvml.nvmlDeviceGetCount())
        ]
        devices = [_card(handle, handles) if handle else {} for handle in handles]
    except _NVML_ERRORS as error:
        problem = str(error)
    plain = len({device.get("name") for device in devices}) == 1 and all(
        device.get("total") and not device["slices"] for device in devices
    )
    cuda = None if plain else _cuda_devices()
    # A driver may have printed half a line of its own.
    print("\n" + ascii({"nvml": devices, "cuda": cuda, "problem": problem, "version": version}))


def _ask(call: Callable[..., Any], *args: Any) -> Any:
    """The answer to one query, or None: vGPUs, MIG parents and Jetsons each refuse some."""
    with contextlib.suppress(*_NVML_ERRORS, UnicodeDecodeError):
        return call(*args)
    return None


def _card(handle: Any, handles: list[Any]) -> Device:
    slices = []
    if (_ask(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
        slots = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
        found = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
        slices = [_device(part, reserved_bytes=0) for part in found if part]
    return {
        **_device(handle, reserved_bytes=_USUAL_RESERVED_BYTES),
        "capability": _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        "slices": slices,
        "p2p": [
            _ask(pynvml.nvmlDeviceGetP2PStatus, handle, peer, _P2P_READ)
            if peer and peer is not handle
            else None
            for peer in handles
        ],
    }


def _device(handle: Any, *, reserved_bytes: int) -> Device:
    running = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    device = {
        "name": _ask(pynvml.nvmlDeviceGetName, handle),
        "holders": running and [(process.pid, process.usedGpuMemory) for process in running],
        "uuid": _ask(pynvml.nvmlDeviceGetUUID, handle),
    }
    try:
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
        reserved_bytes = memory.reserved if memory else reserved_bytes
        memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    except _NVML_ERRORS as error:
        unsupported = getattr(error, "value", None) == pynvml.NVML_ERROR_NOT_SUPPORTED
        return {**device, "no_own_memory": unsupported}
    if not memory.total:
        return {**device, "no_own_memory": True}
    # Nothing can be free that CUDA does not count, which bounds a guessed reserve.
    reserved_bytes = max(0, min(reserved_bytes, memory.total - memory.free))
    return {**device, "total": memory.total, "free": memory.free, "reserved": reserved_bytes}


def _cuda_devices() -> list[Device] | None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
        count = ctypes.c_int()
        if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
            return None
        return [_cuda_device(cuda, ordinal) for ordinal in range(count.value)]
    except (OSError, AttributeError):
        return None


def _cuda_device(cuda: ctypes.CDLL, ordinal: int) -> Device:
    import uuid

    device = ctypes.c_int()
    cuda.cuDeviceGet(ctypes.byref(device), ordinal)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        cuda.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        return value.value

    name, raw_uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceGetUuid_v2(raw_uuid, device)
    return {
        "name": name.value.decode(errors="replace"),
        "uuid": str(uuid.UUID(bytes=raw_uuid.raw)),
        "integrated": bool(attribute(_CUDA_INTEGRATED)),
        "capability": [attribute(_CUDA_MAJOR), attribute(_CUDA_MINOR)],
    }

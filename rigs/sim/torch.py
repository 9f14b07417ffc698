"""As much of torch as scripts/check-gpu uses, on the simulated machine."""

import atexit
import ctypes
import json
import os
from pathlib import Path
from types import SimpleNamespace

_WORLD, _GPUS = (Path(os.environ["SIM_DIR"], name) for name in ("world.json", "gpus"))
_CONTEXT_BYTES = 400 << 20
uint8 = None


def _memory():
    return json.loads(_WORLD.read_text())["memory"]


cuda = SimpleNamespace(
    memory_reserved=lambda gpu: 0,
    device_count=lambda: len(_memory()),
    mem_get_info=lambda gpu: (_memory()[gpu][1] - _CONTEXT_BYTES, _memory()[gpu][0]),
)


def zeros(size, **_how):
    """Takes the memory from the first GPU, as the driver and the engine see it, until exit."""
    for path in (_WORLD, _GPUS):
        atexit.register(path.write_text, path.read_text())
    world, cells = json.loads(_WORLD.read_text()), _GPUS.read_text().split("|")
    world["memory"][0][1] -= size
    cells[5] = str(int(cells[5]) + size)
    _WORLD.write_text(json.dumps(world))
    _GPUS.write_text("|".join(cells))
    with _WORLD.with_name("neighbours.jsonl").open("a") as file:
        print(json.dumps({"size": size, "pid": os.getpid()}), file=file)


class Tensor:
    def __init__(self, count):
        self.item = lambda: count
        self.sum = lambda: self

    def __matmul__(self, _other):
        return self


def ones(count, *_shape, device):
    ctypes.CDLL("libcuda.so.1").cuInit(0)
    if count > 2:
        zeros(_CONTEXT_BYTES)
    return Tensor(count)

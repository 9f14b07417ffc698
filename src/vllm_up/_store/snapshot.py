"""A machine in a file: what `doctor --json` writes and `plan --machine` reads.

It has to open in every later release, so a new field is optional, and none changes its meaning.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import voluptuous as v

from vllm_up import __version__
from vllm_up._engine.release import Engine
from vllm_up._errors import UsageError
from vllm_up._machine.disk import Disk
from vllm_up._machine.readings import Cgroup, Gpu, Holder, Machine, Ram, Shm
from vllm_up._store.stored import FieldError, fields, items, pick, read_as
from vllm_up._units import MIB

FORMAT_VERSION = 1
MAX_SNAPSHOT_BYTES = MIB
# The variables that say what kind of machine it is. No other is stored, so no secret can be.
VARIABLES = ("VLLM_TARGET_DEVICE", "VLLM_USE_V1", "NCCL_CUMEM_ENABLE")
_MAX_NUMBER = 1 << 63


@dataclass(frozen=True)
class Snapshot:
    machine: Machine
    # None where no vLLM was found.
    engine: Engine | None = None
    # The words that start its server.
    program: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    cache_disk: Disk | None = None
    state_disk: Disk | None = None


_COUNT = v.All(
    v.truth(lambda n: type(n) in (int, float) and 0 <= n < _MAX_NUMBER and n == int(n)),
    v.Coerce(int),
)
_SIZE, _TEXT = v.All(_COUNT, v.Range(1)), v.All(str, v.Length(max=4096))


def _make_gpu(**values: Any) -> Gpu:
    gpu = Gpu(**values)
    if gpu.total_bytes is not None and (gpu.free_bytes or 0) > gpu.total_bytes:
        raise v.Invalid("more than there is", ["free_bytes"])
    return gpu


_GPU = fields(
    _make_gpu,
    {"name": _TEXT},
    total_bytes=v.Maybe(_COUNT),
    free_bytes=v.Maybe(_COUNT),
    integrated=bool,
    capability=v.Maybe(items(_COUNT, 2, 2)),
    uuid=v.Maybe(_TEXT),
    vendor=_TEXT,
    holders=v.Maybe(items(fields(Holder, {"pid": _COUNT}, used_bytes=v.Maybe(_COUNT)))),
)
_SPACE = {"total_bytes": _COUNT, "free_bytes": _COUNT}
_RAM_SIZES = {**_SPACE, "total_bytes": _SIZE, "available_bytes": _COUNT}
_RAM = fields(Ram, _RAM_SIZES, listed_bytes=v.Maybe(_COUNT))
_CGROUP = {"limit_bytes": _SIZE, "used_bytes": _COUNT, "reclaimable_bytes": _COUNT, "at_top": bool}
_DISK = v.Maybe(fields(Disk, {"path": _TEXT, **_SPACE}, writable=bool))
_MACHINE = fields(
    Machine,
    {},
    gpus=items(_GPU),
    ram=v.Maybe(_RAM),
    nodes=items(_RAM),
    cgroup=v.Maybe(fields(Cgroup, _CGROUP)),
    shm=v.Maybe(fields(Shm, _SPACE, replaceable=bool)),
    cpus=v.Maybe(_COUNT),
    wsl=bool,
    peer_access=v.Maybe(bool),
    warnings=items(_TEXT),
)
_ENGINE = fields(
    Engine,
    {},
    version=v.Maybe(_TEXT),
    release=items(_COUNT, 1),
    optional_flags=v.All([_TEXT], v.Coerce(frozenset)),
    has_auto_length=bool,
    reads_fitted_length=v.Maybe(bool),
    may_be_mended=bool,
    reads_mem_available=bool,
    nccl=v.Maybe(items(_COUNT)),
    torch=v.Maybe(_TEXT),
)
_SNAPSHOT = fields(
    Snapshot,
    {"machine": _MACHINE},
    engine=v.Maybe(_ENGINE),
    program=items(_TEXT),
    env=dict.fromkeys(VARIABLES, _TEXT),
    cache_disk=_DISK,
    state_disk=_DISK,
)


def snapshot_as_json(snapshot: Snapshot) -> dict[str, Any]:
    machine, engine = snapshot.machine, snapshot.engine
    ram, disk = (*_RAM_SIZES, "listed_bytes"), ("path", *_SPACE, "writable")
    return {
        "format_version": FORMAT_VERSION,
        "launcher": __version__,
        "machine": {
            "gpus": list(map(_gpu_as_json, machine.gpus)),
            "ram": pick(machine.ram, *ram),
            "nodes": [pick(node, *ram) for node in machine.nodes],
            "cgroup": pick(machine.cgroup, *_CGROUP),
            "shm": pick(machine.shm, *_SPACE, "replaceable"),
            **pick(machine, "cpus", "wsl", "peer_access", "warnings"),
        },
        "engine": engine
        and {
            **pick(engine, "version", "release"),
            "optional_flags": sorted(engine.optional_flags),
            **pick(engine, "has_auto_length", "reads_fitted_length", "nccl", "torch"),
            **pick(engine, "may_be_mended", "reads_mem_available"),
        },
        "program": snapshot.program,
        "env": snapshot.env,
        "cache_disk": pick(snapshot.cache_disk, *disk),
        "state_disk": pick(snapshot.state_disk, *disk),
    }


def _gpu_as_json(gpu: Gpu) -> dict[str, Any]:
    holders = gpu.holders and [pick(holder, "pid", "used_bytes") for holder in gpu.holders]
    known = pick(gpu, "name", *_SPACE, "integrated", "capability", "uuid", "vendor")
    return {**known, "holders": holders}


def read_snapshot(name: str) -> Snapshot:
    def refusal(problem: str) -> UsageError:
        return UsageError(f"snapshot {name!r} {problem}")

    try:
        with Path(name).open("rb") as file:
            data = file.read(MAX_SNAPSHOT_BYTES + 1)
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_SNAPSHOT_BYTES:
        raise refusal("is larger than the limit of 1 MiB")
    remake = "make one with `vllm-up doctor --json > FILE`"
    try:
        stored = _object_in(data)
    except (ValueError, RecursionError):
        raise refusal(f"is not valid JSON; {remake}") from None
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int | float) or not 0 < version < _MAX_NUMBER:
        raise refusal(f"has no format_version; {remake}")
    if version > FORMAT_VERSION:
        raise refusal(
            f"has format {version}, and this release reads {FORMAT_VERSION}; upgrade vllm-up"
        )
    try:
        snapshot: Snapshot = read_as(_SNAPSHOT, stored)
    except FieldError as error:
        raise refusal(f"has no usable value for {error}") from None
    return snapshot


def _object_in(data: bytes) -> Any:
    """An image may print a banner before it, and a bug report puts a code fence around it."""
    text = data.decode(json.detect_encoding(data))
    start = re.search(r"^[ \t]*(\{)", text, re.MULTILINE)
    return json.JSONDecoder().raw_decode(text, start.start(1) if start else 0)[0]

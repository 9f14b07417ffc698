"""A machine in a file: what `doctor --json` writes and `plan --machine` reads.

It has to open in every later release, so a new field is optional, and none changes its meaning.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vllm_up import __version__
from vllm_up._engine.release import Engine
from vllm_up._errors import UsageError
from vllm_up._machine.host import Disk
from vllm_up._machine.readings import Gpu, Machine
from vllm_up._store.stored import FieldError, Omitted, from_json, to_json
from vllm_up._units import MIB

FORMAT_VERSION = 1
MAX_SNAPSHOT_BYTES = MIB
# The variables that say what kind of machine it is. No other is stored, so no secret can be.
VARIABLES = ("VLLM_TARGET_DEVICE", "VLLM_USE_V1", "NCCL_CUMEM_ENABLE")
_MAX_NUMBER = 1 << 63
# What holds only on the machine itself. A file must not name a program that we would run.
_LOCAL: Omitted = {
    Gpu: ("index",),
    Machine: ("driver_cuda", "ptxas", "nameless_uid"),
    Engine: ("default_frontend", "declared", "python", "path", "python_version", "folder"),
}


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


def snapshot_as_json(snapshot: Snapshot) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "launcher": __version__, **to_json(snapshot, _LOCAL)}


def read_snapshot(name: str) -> Snapshot:
    """The snapshot in a file. Raises UsageError, which says what is wrong with it."""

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
        snapshot = from_json(Snapshot, stored, _LOCAL)
        _check_figures(snapshot)
    except FieldError as error:
        raise refusal(f"has no usable value for {error}") from None
    env = {name: value for name, value in snapshot.env.items() if name in VARIABLES}
    return replace(snapshot, env=env)


def _check_figures(snapshot: Snapshot) -> None:
    """Raises FieldError for a figure of the right type that no machine can have."""
    machine = snapshot.machine
    for index, gpu in enumerate(machine.gpus):
        if gpu.total_bytes is not None and (gpu.free_bytes or 0) > gpu.total_bytes:
            raise FieldError(f"machine.gpus[{index}].free_bytes")
    for index, node in enumerate(machine.nodes):
        if not node.total_bytes:
            raise FieldError(f"machine.nodes[{index}].total_bytes")
    if machine.ram and not machine.ram.total_bytes:
        raise FieldError("machine.ram.total_bytes")
    if machine.cgroup and not machine.cgroup.limit_bytes:
        raise FieldError("machine.cgroup.limit_bytes")
    if snapshot.engine and not snapshot.engine.release:
        raise FieldError("engine.release")


def _object_in(data: bytes) -> Any:
    """Parses the JSON object in a file, which may stand after a banner or in a code fence."""
    text = data.decode(json.detect_encoding(data))
    start = re.search(r"^[ \t]*(\{)", text, re.MULTILINE)
    return json.JSONDecoder().raw_decode(text, start.start(1) if start else 0)[0]

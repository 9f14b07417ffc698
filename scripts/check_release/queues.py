"""Checks vLLM's queues in /dev/shm, and all that the launcher's hook relies on."""

import ast
import re

from vllm_up._engine.features import CHECKS_QUEUE_SPACE, QUEUE_SIZE_VARIABLE
from vllm_up._hook.vllm_up_plugin.wrapping import RING
from vllm_up._memory.shm_need import BROADCAST_BYTES, GROUP_BYTES, RESPONSE_BYTES
from vllm_up._policy import shm
from vllm_up._units import MIB

from .plugin import check_loading, check_target, definition
from .subject import Findings, Subject, assignment, evaluate, unless
from .wheel import Wheel

_RING = RING.name.partition(".")[0]
_EXECUTOR = r"v1/executor/multiproc_executor\.py"


def check_queues(subject: Subject) -> Findings:
    wheel, situation = subject.wheel, subject.situation()
    if not shm._has_queues(situation, 2):
        return
    refuses = subject.engine.has(CHECKS_QUEUE_SPACE)
    ring = _method(wheel, _RING, "__init__")
    if ring:
        checks = "check_shm_free_space(" in ast.unparse(ring)
        now = "now checks" if checks else "no longer checks"
        yield unless(checks == refuses, f"a ring {now} the free space in /dev/shm")
    assumed = {
        "broadcast": BROADCAST_BYTES,
        "response": RESPONSE_BYTES,
        "group": GROUP_BYTES,
    }
    for name, (chunk_bytes, chunks) in _rings(wheel).items():
        if chunk_bytes is None or chunks is None:
            yield f"the size of the {name} queue cannot be found"
            continue
        # Where vLLM refuses by a size, the launcher foresees that by the same. Else it is a bound.
        size, most_chunks = (
            chunk_bytes * chunks,
            shm._GROUP_CHUNKS if name == "group" else shm._CHUNKS,
        )
        yield unless(
            size == assumed[name] if refuses else size <= assumed[name],
            f"the {name} queue takes {size / MIB:g} MiB, not {assumed[name] // MIB}",
        )
        yield unless(chunks <= most_chunks, f"the {name} queue has {chunks} chunks")
    if refuses or subject.engine.has(QUEUE_SIZE_VARIABLE):
        yield unless(_overflows(wheel), "a message larger than a chunk no longer goes by socket")
    if refuses:
        yield check_target(wheel, RING)
        yield from check_loading(wheel)
        handle = _method(wheel, _RING, "handle")
        tells = not ring or (handle and "self.max_chunk_bytes" in ast.unparse(handle))
        yield unless(tells, "readers no longer learn the chunk size from the ring")


def _method(wheel: Wheel, owner: str, name: str) -> ast.FunctionDef | None:
    return definition(wheel, RING.module, f"{owner}.{name}")


def _rings(wheel: Wheel) -> dict[str, tuple[float | None, float | None]]:
    """The size and the number of each queue's chunks."""
    rings: dict[str, tuple[float | None, float | None]] = dict.fromkeys(
        ("broadcast", "response", "group"), (None, None)
    )
    queue = _method(wheel, "MessageQueue", "__init__")
    names = [arg.arg for arg in queue.args.args] if queue else []
    defaults = dict(zip(names[::-1], queue.args.defaults[::-1] if queue else [], strict=False))
    variable = re.search(rf"{shm._QUEUE_VARIABLE}: int = (\d+)", wheel.text("envs.py"))
    from_variable = variable and wheel.paths(_EXECUTOR, f"envs.{shm._QUEUE_VARIABLE}")
    for target, call in map(assignment, wheel.nodes(_EXECUTOR)):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "MessageQueue":
            given = dict(zip(names[1:], call.args, strict=False))
            given |= {word.arg: word.value for word in call.keywords if word.arg}
            size, count = ({**defaults, **given}.get(n) for n in ("max_chunk_bytes", "max_chunks"))
            chunk_bytes = evaluate(size)
            if variable and from_variable and isinstance(size, ast.Name):
                chunk_bytes = int(variable[1]) * MIB
            rings["response" if "response" in target else "broadcast"] = (
                chunk_bytes,
                evaluate(count),
            )
    for target, call in map(assignment, wheel.nodes(r"distributed/parallel_state\.py")):
        if target == "mq_broadcaster" and isinstance(call, ast.Call) and len(call.args) > 2:
            rings["group"] = evaluate(call.args[1]), evaluate(call.args[2])
    return rings


def _overflows(wheel: Wheel) -> bool:
    """By the ring's own chunk size, which the hook sets, and not by the one that was asked for."""
    enqueue = _method(wheel, "MessageQueue", "enqueue")
    return any(
        isinstance(node, ast.If)
        and re.search(r">=? self\.buffer\.max_chunk_bytes", ast.unparse(node.test))
        and any("socket.send" in ast.unparse(line) for line in node.body)
        for node in (ast.walk(enqueue) if enqueue else ())
    )

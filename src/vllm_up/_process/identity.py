"""Whose another process is and what it runs, in words that are safe to print."""

import itertools
import os
import pwd
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePath

from vllm_up._process.tree import proc_is_ours, read_proc, stat_fields
from vllm_up._request.invocation import is_python
from vllm_up._request.secrets import mask, secrets_in_words

# The kernel's fixed number for the host's own PID namespace.
_HOST_NAMESPACE = "pid:[4026531836]"
_MAX_CHARS = 80
_MAX_DEPTH = 64


def lineage(pid: int) -> Iterator[int]:
    """A process, its parent, and so on upwards."""
    for _ in range(_MAX_DEPTH):
        if len(fields := stat_fields(pid)) < 2:
            return
        yield pid
        pid = int(fields[1])


def visible_gpu_users(pids: Collection[int]) -> set[int]:
    """Those of the driver's ids that mean the same processes here.

    A driver may give a container the host's ids, which other processes have in it. So there they
    count only if every one is a process that has loaded CUDA.
    """
    if not proc_is_ours():
        return set()
    maps = {pid: read_proc(pid, "maps") for pid in pids}
    sure = {pid for pid in pids if b"/libcuda.so" in maps[pid]}
    if str(Path("/proc/self/ns/pid").readlink()) != _HOST_NAMESPACE:
        return sure if len(sure) == len(maps) else set()
    # Another user's maps cannot be read.
    return sure | {pid for pid in pids if not maps[pid] and read_proc(pid)}


def owner_of(pid: int) -> str | None:
    if not (found := re.search(rb"\nUid:\s*(\d+)", read_proc(pid, "status"))):
        return None
    try:
        return shown(pwd.getpwuid(int(found[1])).pw_name)
    except KeyError:
        return f"user {int(found[1])}"


def command_of(pid: int) -> str | None:
    """What it runs. A process of vLLM's has only a title, so it goes by what started it."""
    lines = (read_proc(each) for each in lineage(pid) if each == pid or each > 1)
    line = next((it for it in lines if not it.startswith(b"VLLM::")), None) or read_proc(pid)
    return short_command(os.fsdecode(line).rstrip("\0").split("\0")) or None


def short_command(words: Sequence[str]) -> str:
    """The program, with Python's script or module, and the model that vLLM serves.

    No other argument is shown, since no rule knows which of a stranger's are secret.
    """
    # A process that has set its title has all of it in one word.
    program, *args = (words[0].split() if len(words) == 1 else words) or [""]
    parts = [PurePath(program).name]
    if is_python(program):
        args = list(itertools.dropwhile(re.compile(r"-[bBdEIOPqsSuv]+").fullmatch, args))
        if args[:1] == ["-m"]:
            parts += args[:2]
        elif args and not args[0].startswith("-"):
            parts.append(PurePath(args.pop(0)).name)
    if parts[-1] in ("vllm", "vllm-up"):
        parts += itertools.takewhile(lambda word: not re.match(r"-|\w+=", word), args[:3])
    return shown(mask(" ".join(parts), secrets_in_words(words)))


def shown(text: str) -> str:
    """Another's text as one short line, which cannot drive a terminal."""
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    return line if len(line) <= _MAX_CHARS else f"{line[: _MAX_CHARS - 3]}..."

"""A tmpfs of one process tree's own in place of /dev/shm, and whether there may be one."""

import ctypes
import functools
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from vllm_up._machine.host import SEGMENT_PREFIXES, read_text
from vllm_up._units import MIB

_CAP_SYS_ADMIN = 21
_CLONE_NEWNS = 0x20000
_MS_NOSUID, _MS_NODEV, _MS_REC, _MS_SLAVE = 2, 4, 1 << 14, 1 << 19
_PROBE_TIMEOUT_S = 5.0


def mounter(size_bytes: int) -> Callable[[], bool]:
    """What a child calls between fork and exec. The /dev/shm of others is never touched."""
    libc = ctypes.CDLL(None)
    unshare, mount = libc.unshare, libc.mount
    options = b"size=%d,mode=1777" % size_bytes

    def enter() -> bool:
        return not (
            unshare(_CLONE_NEWNS)
            # Without this step the mount would spread back to the namespace that we came from.
            or mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_SLAVE), None)
            or mount(b"shm", b"/dev/shm", b"tmpfs", ctypes.c_ulong(_MS_NOSUID | _MS_NODEV), options)
        )

    return enter


def is_replaceable() -> bool:
    """Whether a private /dev/shm can be mounted, and would hide nobody's files.

    Those may be a model, or the sockets of CUDA's MPS.
    """
    try:
        with os.scandir("/dev/shm") as entries:
            unused = all(
                entry.name.startswith((*SEGMENT_PREFIXES, "vllm-up.")) for entry in entries
            )
    except OSError:
        return False
    return unused and _may_mount()


@functools.cache
def _may_mount() -> bool:
    held = re.search(r"CapEff:\s*([0-9a-f]+)", read_text(Path("/proc/self/status")))
    if not held or not int(held[1], 16) >> _CAP_SYS_ADMIN & 1:
        return False
    # AppArmor or seccomp may refuse all the same. The child ends before it would exec.
    enter = mounter(MIB)
    try:
        done = subprocess.run(
            [sys.executable],
            preexec_fn=lambda: os._exit(0 if enter() else 1),
            timeout=_PROBE_TIMEOUT_S,
        )
    except (OSError, subprocess.SubprocessError):
        return False
    return done.returncode == 0

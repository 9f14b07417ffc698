"""Which folders outlast the container that this runs in."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from vllm_up._machine.host import read_text

_IN_MEMORY = ("tmpfs", "ramfs")


def is_in_container(env: Mapping[str, str]) -> bool:
    by_files = any(map(os.path.lexists, ("/.dockerenv", "/run/.containerenv")))
    return by_files or "KUBERNETES_SERVICE_HOST" in env


def is_on_volume(path: Path) -> bool:
    real, kinds = Path(os.path.realpath(path)), {}
    # "1432 1371 254:1 /volumes/a/_data /root/.cache/huggingface rw,relatime - ext4 /dev/vda1 rw"
    for line in read_text(Path("/proc/self/mountinfo")).splitlines():
        if found := re.match(r"(?:\S+ ){4}(\S+) .*? - (\S+)", line):
            kinds[Path(found[1].replace(r"\040", " "))] = found[2]
    mount = next((each for each in (real, *real.parents[:-1]) if each in kinds), None)
    return mount is not None and mount != mount.parent and kinds[mount] not in _IN_MEMORY

"""Where the override for a compose project is written."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from vllm_up._containers.line import UncertainError
from vllm_up._containers.project import Config
from vllm_up._files import read_head, write_atomically
from vllm_up._request.folders import user_cache

OVERRIDE = "compose.vllm-up.yaml"
_HEAD = "# Written by `vllm-up docker compose`, anew each time. Its paths are this machine's.\n"


def write_override(
    added: Mapping[str, Config],
    files: Sequence[str],
    project: Config,
    env: Mapping[str, str],
) -> Path:
    """Writes the override beside the first of `files`, or in our cache if that place is not ours.

    In a build context it would change the image, and so have its container made anew.
    """
    text = _HEAD + yaml.safe_dump({"services": dict(added)})
    beside = Path(files[0]).absolute().with_name(OVERRIDE)
    is_named = any(Path(file).name == OVERRIDE for file in files)
    builds = (service.get("build") for service in project.get("services", {}).values())
    contexts = [Path(build.get("context", ".")) for build in builds if build]
    with contextlib.suppress(OSError):
        is_built_in = any(beside.resolve().is_relative_to(each.resolve()) for each in contexts)
        if not (is_named or is_built_in) and _write_and_hold(beside, text):
            return beside
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    cached = user_cache(env).absolute() / "vllm-up" / f"compose.{digest}.yaml"
    try:
        write_atomically(cached, text)
    except OSError as error:
        raise UncertainError(f"{cached} cannot be written: {error.strerror}") from None
    return cached


def _write_and_hold(path: Path, text: str) -> bool:
    """Writes the file unless it is someone else's, and says whether it did.

    Compose inherits a lock on the file, so that another line in this folder leaves it alone.
    """
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    with os.fdopen(os.open(path, flags, 0o666), "w", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if read_head(path, len(_HEAD)) not in (b"", _HEAD.encode()):
            return False
        file.write(text)
        file.truncate()
        os.set_inheritable(os.dup(file.fileno()), True)
    return True

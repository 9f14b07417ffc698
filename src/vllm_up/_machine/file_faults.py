"""What is wrong with one file of a model or an adapter. Of weights, only the header is read."""

import json
from pathlib import Path
from typing import Any

from vllm_up._files import read_head
from vllm_up._machine.checkpoint import UnknownError, parse_object
from vllm_up._units import KIB, MIB

# safetensors' own limit for a header, which also holds any index or tokenizer.
_MAX_JSON_BYTES = 100 * MIB
# To parse more than this is not worth a launch's time or memory.
QUICK_JSON_BYTES = 512 * KIB
_TAIL_BYTES = 256
_LFS_POINTER = b"version https://git-lfs"
IS_POINTER = "is a git-lfs pointer, not the file itself"
IS_MISSING = "is missing"
LEADS_NOWHERE = "is missing: it is a link that leads nowhere"


def file_fault(path: Path, *, thorough: bool) -> str | None:
    """Unless `thorough`, long JSON is not parsed."""
    # Not at the top: it is slow to import, and the launch is not to wait for that.
    import zipfile

    most_bytes = _MAX_JSON_BYTES if thorough else QUICK_JSON_BYTES
    try:
        size = path.stat().st_size
        if is_pointer(path):
            return IS_POINTER
        if path.suffix == ".safetensors" and size < (whole := _stated_size(path, size, most_bytes)):
            return f"is cut short: it has {size} of {whole} bytes"
        if path.suffix == ".bin" and read_head(path, 2) == b"PK" and not zipfile.is_zipfile(path):
            return "is cut short"
        if path.suffix == ".json":
            _check_json(path, size, most_bytes)
    except FileNotFoundError:
        return LEADS_NOWHERE if path.is_symlink() else IS_MISSING
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    except (UnknownError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return "is not valid JSON" if path.suffix == ".json" else "is not a safetensors file"
    return None


def is_pointer(path: Path) -> bool:
    """A clone without Git LFS has a few lines of text in place of each large file."""
    return read_head(path, len(_LFS_POINTER)) == _LFS_POINTER


def header_end(path: Path) -> int:
    """A safetensors file is the length of its header, that header in JSON, and the tensors."""
    return 8 + int.from_bytes(read_head(path, 8), "little")


def read_tensors(path: Path) -> dict[str, dict[str, Any]]:
    """What a safetensors file's header says of each tensor. Raises UnknownError."""
    header = parse_object(read_head(path, header_end(path))[8:], path.name)
    header.pop("__metadata__", None)
    if not all(isinstance(entry, dict) for entry in header.values()):
        raise UnknownError(f"{path.name} is not a safetensors file")
    return header


def _check_json(path: Path, size: int, most_bytes: int) -> None:
    """Raises ValueError."""
    if size <= most_bytes:
        json.loads(read_head(path, size))
        return
    with path.open("rb") as file:
        file.seek(size - _TAIL_BYTES)
        if not file.read().rstrip().endswith(b"}"):
            raise ValueError


def _stated_size(path: Path, size: int, most_bytes: int) -> int:
    """How long a safetensors file should be, as far as its first `size` bytes tell."""
    start = header_end(path)
    if start > _MAX_JSON_BYTES:
        raise ValueError
    if size < start or start > most_bytes:
        return start
    ends = (entry["data_offsets"][1] for entry in read_tensors(path).values())
    return start + int(max(ends, default=0))

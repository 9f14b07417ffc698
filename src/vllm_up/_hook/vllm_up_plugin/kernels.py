"""Has Inductor and Triton look in shared folders, where vLLM gives them empty ones.

vLLM names new folders for each compile key, so another context compiles the same kernels again.
What it saves under a key loads without them. A key that was compiled with its own keeps those.
"""

import os
import sys
from pathlib import Path
from typing import Any

from .channel import stepping_aside

# The shared folders. The second is not set where the user has named one.
VARIABLE, TRITON_VARIABLE = "VLLMUP_SHARED_INDUCTOR", "VLLMUP_SHARED_TRITON"
_INDUCTOR, _TRITON = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"


def before_loading(original: Any, *args: Any, **kwargs: Any) -> Any:
    _share()
    return original(*args, **kwargs)


def after_choosing(original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    _share()
    return result


def _share() -> None:
    with stepping_aside("sharing kernels"):
        own = Path(os.environ.get(_INDUCTOR, ""))
        if own.name != "inductor_cache" or not own.is_dir():
            return
        # A plain start may since have put some of this key's kernels there, but not all.
        mark = Path(os.environ[VARIABLE], "keys", own.parent.name)
        if is_shared := mark.exists() or not _has_files(own):
            mark.mkdir(parents=True, exist_ok=True)
            os.environ[_INDUCTOR] = os.environ[VARIABLE]
        if shared := os.environ.get(TRITON_VARIABLE):
            os.environ[_TRITON] = shared if is_shared else str(_own_kernels(own) or shared)


def _own_kernels(inductor: Path) -> Path | None:
    device = sys.modules["torch"].cuda.current_device()
    places = (inductor / f"triton/{device}", inductor.parent / "triton_cache")
    return next((each for each in places if _has_files(each) and os.access(each, os.W_OK)), None)


def _has_files(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())

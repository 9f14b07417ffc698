"""Has Inductor and Triton look in shared folders, where vLLM gives them empty ones.

vLLM names new folders for each compile key, so another context compiles the same kernels again.
What it saves under that key is whole without them. A key that has kernels of its own keeps them.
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
        if not _has_files(own):
            os.environ[_INDUCTOR] = os.environ[VARIABLE]
        if shared := os.environ.get(TRITON_VARIABLE):
            device = sys.modules["torch"].cuda.current_device()
            places = (own / f"triton/{device}", own.parent / "triton_cache")
            usable = (each for each in places if _has_files(each) and os.access(each, os.W_OK))
            os.environ[_TRITON] = str(next(usable, shared))


def _has_files(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())

"""The spare: a parent that imports the engine's modules while the API server builds its config.

It is a copy of the ordinary parent, which takes over again if the spare turns out unfit. So no
engine comes from a process that has initialised CUDA, or holds half an import.
"""

import contextlib
import importlib.metadata
import os
import signal
import sys
from typing import NoReturn

from .guards import why_loader_differs, why_unsafe
from .imports import Imports
from .parent import fork

# Every engine on a GPU imports these. FlashInfer and vLLM's compiler would initialise CUDA.
_MODULES = (
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu_model_runner",
)
# Each hashes its own package for the keys of its cache, once in a process.
_DIGESTS = (("torch._inductor.codecache", "torch_key"), ("triton.runtime.cache", "triton_key"))
_OWN_PLUGINS = ("vllm.", "vllm_up_plugin")
_TIMEOUT_S = 60
# A job's descriptors have low numbers, which a library must not take for good.
_RESERVED_FDS = 100


def become_spare(imports: Imports) -> bool:
    """Returns True in the spare, and False in this process once the spare has given way."""
    if pid := fork():
        # Ctrl-C must not send this copy on into the API server's code.
        with contextlib.suppress(BaseException):
            if os.waitpid(pid, 0)[1]:
                return False
        os._exit(0)
    is_fit = False
    with contextlib.suppress(BaseException):
        signal.alarm(_TIMEOUT_S)
        is_fit = not _has_strange_plugins() and _import_engine(imports)
        signal.alarm(0)
    return is_fit or give_way()


def give_way() -> NoReturn:
    os._exit(1)


def _import_engine(imports: Imports) -> bool:
    """Imports what the engine would, and says whether this process may still be forked."""
    given = dict(os.environ)
    reserved = [os.open(os.devnull, os.O_RDONLY) for _ in range(_RESERVED_FDS)]
    imports.add(_MODULES)
    for module, function in _DIGESTS:
        with contextlib.suppress(Exception):
            getattr(sys.modules[module], function)()
    for fd in reserved:
        os.close(fd)
    return not (why_unsafe() or why_loader_differs(given))


def _has_strange_plugins() -> bool:
    """vLLM loads its plugins before these modules, so that they can patch what those import."""
    plugins = importlib.metadata.entry_points(group="vllm.general_plugins")
    return not all(each.value.startswith(_OWN_PLUGINS) for each in plugins)

"""Downloads a model's weights while vLLM is still importing. A program for vLLM's own Python.

It uses vLLM's own Hub client, so vLLM waits on that client's locks and each file comes once.
It takes a job as a line of JSON, prints the sizes, and goes on if it is then given another line.
It ends with its input. Any failure only leaves the download to vLLM.
"""

import contextlib
import fnmatch
import importlib.util
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

_INDEX, _CONSOLIDATED = "model.safetensors.index.json", "consolidated*.safetensors"
# Recent clients never resume these, and remove them only if they end in good order.
_NEVER_RESUMED = re.compile(r"\w+\.[0-9a-f]{8}\.incomplete")


def choose_files(
    names: Collection[str], load_format: str, read_index: Callable[[], Mapping[str, str]]
) -> list[str]:
    """Those of a repository's files that vLLM is certain to take, as its default loader chooses."""
    top = [name for name in names if "/" not in name]
    has_consolidated = any(fnmatch.fnmatch(Path(name).name, _CONSOLIDATED) for name in names)
    if load_format == "mistral" or (load_format == "auto" and has_consolidated):
        return sorted(fnmatch.filter(top, _CONSOLIDATED))
    # Without a config it is no model of vLLM's. With the other, its parts lie in folders.
    if "config.json" not in top or "model_index.json" in top:
        return []
    if _INDEX in top:
        listed = set(read_index().values()).intersection(names)
        return sorted(name for name in listed if not name.startswith("original/"))
    found = fnmatch.filter(top, "*.safetensors")
    if not found and load_format in ("auto", "hf"):
        found = fnmatch.filter(top, "*.bin")
    return sorted(found)


def main() -> None:
    job = json.loads(sys.stdin.readline())
    may_go_on = threading.Event()
    threading.Thread(target=_obey, args=(may_go_on,), daemon=True).start()
    hub = _import_client()
    how = {"repo_id": job["model"], "token": job["token"]}
    info = hub.HfApi().model_info(**how, revision=job["revision"], files_metadata=True)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings}
    if not info.sha:
        return
    if getattr(info, "gated", None) and _is_refused(hub, job, info.sha):
        print(json.dumps({"is_gated": True}), flush=True)
        return
    # By its commit, so that a name in the cache goes on to mean what is whole there.
    how |= {"revision": info.sha, "cache_dir": job["folder"]}

    def read_index() -> Any:
        index = Path(hub.hf_hub_download(**how, filename=_INDEX))
        return json.loads(index.read_bytes())["weight_map"]

    files = choose_files(sizes, job["format"], read_index)
    print(json.dumps({"total_bytes": sum(sizes[name] for name in files)}), flush=True)
    if files and may_go_on.wait():
        hub.snapshot_download(**how, allow_patterns=files)


def _is_refused(hub: Any, job: Mapping[str, str | None], commit: str) -> bool:
    """The Hub lists the files of a gated model for anyone."""
    url = hub.hf_hub_url(job["model"], "config.json", revision=commit)
    try:
        hub.get_hf_file_metadata(url, token=job["token"])
    except OSError as error:
        return type(error).__name__ == "GatedRepoError"
    return False


def _import_client() -> Any:
    """With the faster transfers that vLLM turns on."""
    hub: Any = importlib.import_module("huggingface_hub")
    constants: Any = importlib.import_module("huggingface_hub.constants")
    if hasattr(constants, "HF_XET_HIGH_PERFORMANCE"):
        if "HF_XET_HIGH_PERFORMANCE" not in os.environ:
            constants.HF_XET_HIGH_PERFORMANCE = True
    elif "HF_HUB_ENABLE_HF_TRANSFER" not in os.environ and importlib.util.find_spec("hf_transfer"):
        constants.HF_HUB_ENABLE_HF_TRANSFER = True
    return hub


def _obey(may_go_on: threading.Event) -> None:
    # Not by `sys.stdin`, whose lock would be held when Python ends.
    while os.read(0, 1):
        may_go_on.set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if _NEVER_RESUMED.fullmatch((path := link.readlink()).name):
                path.unlink()
    os._exit(0)

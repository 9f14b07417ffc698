"""What makes two launches the same thing: all that bears on memory, and no port or secret."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_up._engine.release import Engine
from vllm_up._machine.checkpoint import UnknownError
from vllm_up._machine.host import read_text
from vllm_up._machine.model_files import read_config
from vllm_up._memory.budget import pools
from vllm_up._request.config_file import config_settings
from vllm_up._request.folders import config_folder
from vllm_up._request.grammar import (
    KV_CACHE_BYTES,
    MAX_MODEL_LEN,
    UTILIZATION,
    find_model,
    split_flags,
)
from vllm_up._request.request import Request
from vllm_up._situation import Plan, Situation
from vllm_up._units import MIB

# Flags that only say how the server is reached, named or logged.
_IGNORED_FLAG = re.compile(
    r"port|host|uds|api-key|hf-token|ssl-[a-z-]+|served-model-name|root-path|allowed-[a-z]+"
    r"|uvicorn-log-level|(?:no-)?(?:enable|disable)-log-[a-z]+|config"
)
# Flags that change no compiled graph, or only in ways that Inductor's own key holds.
_SIZE_FLAGS = (MAX_MODEL_LEN, UTILIZATION, KV_CACHE_BYTES)
_VARIABLE = re.compile(r"(?:VLLM|NCCL|PYTORCH|TORCH|TRITON)_|MAX_JOBS$")
# Those of secrets and addresses, and those that Kubernetes sets for a Service.
_IGNORED_VARIABLE = re.compile(r"KEY|TOKEN$|SECRET|PASSWORD|_PORT|_HOST|_SERVICE_|_LOGGING_")


def launch_key(situation: Situation) -> str:
    request, machine, options = situation.request, situation.machine, situation.request.options
    parts = {
        "model": request.model,
        "config.json": _config_text(request.model),
        "flags": sorted(_flags(situation.args, request.model)),
        "config": _settings(request),
        "env": _variables(request.env),
        "vllm": situation.engine.version,
        "memory": [pool.total_bytes >> 28 for pool in pools(situation)],
        "gpus": [gpu.name for gpu in situation.gpus],
        "limit": machine.cgroup and machine.cgroup.limit_bytes,
        "shm": machine.shm and machine.shm.total_bytes,
        "levers": [sorted(options.keep), sorted(options.allow), situation.min_context],
        "budgets": [options.memory_bytes, options.reserve_bytes, options.floor_bytes],
        "stall": options.stall_timeout_s,
    }
    # Only where it is given, so that launches without it keep the names of their records.
    requests = {"requests": options.requests} if options.requests else {}
    return _digest(json.dumps(parts | requests, sort_keys=True))


def compile_digest(situation: Situation, plan: Plan) -> str:
    """A name for all of an attempt but its model, context and memory.

    Inductor's key holds a graph and vLLM's passes, but not each setting that those passes go by.
    """
    request = situation.request
    flags = {**dict(_flags(situation.args, request.model)), **plan.flags}
    parts = {
        "flags": {name: value for name, value in flags.items() if name not in _SIZE_FLAGS},
        "config": _settings(request),
        "env": _variables({**request.env, **plan.env}),
        "gpus": [gpu.name for gpu in situation.gpus],
    }
    return _digest(json.dumps(parts, sort_keys=True))[:16]


def gpu_places(situation: Situation) -> list[str]:
    """A name for each GPU in use, which no other GPU, host or boot has."""
    boot = read_text(Path("/proc/sys/kernel/random/boot_id"))
    return [_digest(boot + name) for name in _gpu_names(situation) or [""]]


def gpus_digest(situation: Situation) -> str:
    """A name for the GPUs in use, which stays the same after a reboot."""
    return _digest(" ".join(_gpu_names(situation)))


def build_digest(engine: Engine) -> str:
    """A name for this installation of vLLM, with its torch, Python and processor."""
    parts = (engine.version, engine.torch, engine.python_version, engine.folder, os.uname().machine)
    return _digest(repr(parts))[:16]


def model_digest(request: Request) -> str | None:
    """A name for the model's present files, since a name on the Hub can come to mean others.

    In the cache, the folder's name is their commit.
    """
    folder = config_folder(request)
    text = _config_text(str(folder)) if folder else ""
    return _digest(f"{folder.resolve().name} {text}") if folder and text else None


def _gpu_names(situation: Situation) -> list[str]:
    return [gpu.uuid or f"{gpu.name} {index}" for index, gpu in enumerate(situation.gpus)]


def _flags(args: Sequence[str], model: str | None) -> list[tuple[str, list[str]]]:
    """Each flag with its last values, in one spelling."""
    at, loose = find_model(args), None
    if at is not None:
        args, loose = (*args[:at], *args[at + 1 :]), args[at]
    found = {name.replace("_", "-"): values for _at, name, values in split_flags(args)}
    flags = [
        use for use in found.items() if not _is_ignored(use[0]) and use != ("--model", [model])
    ]
    if loose is not None and loose != model:
        flags.append(("", [loose]))
    if model is None:
        # It may be among the words that follow an ignored flag's own.
        flags += [
            ("", values[1:]) for name, values in found.items() if _is_ignored(name) and values[1:]
        ]
    return flags


def _settings(request: Request) -> dict[str, object]:
    found = config_settings(request.args)
    return {name: value for name, value in found.items() if not _is_ignored(name)}


def _variables(env: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in env.items()
        if _VARIABLE.match(name) and not _IGNORED_VARIABLE.search(name)
    }


def _is_ignored(name: str) -> bool:
    return _IGNORED_FLAG.fullmatch(name.lstrip("-").replace("_", "-")) is not None


def _config_text(model: str | None) -> str:
    """The first MiB of a folder's config.json: another model can come to have the same name."""
    try:
        return read_config(Path(model))[:MIB].decode(errors="replace") if model else ""
    except (UnknownError, ValueError):
        return ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]

"""What can be seen to be wrong with a line without loading anything.

Each is only a warning, since a fork of vLLM or a plugin may know better.
"""

import contextlib
import os
from collections.abc import Iterator

from vllm_up._engine.choices import has_plugins, read_choices
from vllm_up._engine.flags import describe_flag, nearest, refused_flags
from vllm_up._machine.checkpoint import UnknownError, parse_config
from vllm_up._machine.line_files import line_file_problems
from vllm_up._machine.model_files import model_problems, read_config, uses_modelscope
from vllm_up._machine.readings import Problem
from vllm_up._request.folders import config_folder
from vllm_up._request.request import Request
from vllm_up._situation import Situation

_MAX_CHOICES, _MAX_MODEL_FILES = 12, 3
# A plugin that is installed may have added to these.
_OPEN_LISTS = ("--quantization", "--load-format", "--tool-call-parser", "--reasoning-parser")
_PLUGINS = {
    "--tool-call-parser": "--tool-parser-plugin",
    "--reasoning-parser": "--reasoning-parser-plugin",
}
# vLLM only reads these, and the others it can also make while it loads.
_STORED_FORMATS = ("awq", "gptq", "compressed-tensors", "modelopt", "quark")
_FORMATS = (*_STORED_FORMATS, "fp8", "bitsandbytes")
_SIDE_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json", "params.json")
_OTHER_CONFIGS = ("--hf-overrides", "--hf-config-path")


def find_problems(situation: Situation) -> Iterator[Problem]:
    """The quickest to see come first."""
    request = situation.request
    if not request.is_omni:
        yield from _flags(situation)
        yield from _choices(situation)
    yield from _ranks(situation)
    yield from line_file_problems(request, situation.engine)
    yield from _quantization(request)
    yield from model_problems(request, thorough=False)[:_MAX_MODEL_FILES]


def _flags(situation: Situation) -> Iterator[Problem]:
    for flag in refused_flags(situation.args, situation.engine):
        problem, _, fix = describe_flag(flag, situation.engine).partition("; ")
        yield Problem("flag", problem, fix, flag)


def _choices(situation: Situation) -> Iterator[Problem]:
    typed = situation.request.typed
    for flag, value in typed.items():
        if not value or value.lower() in ("auto", "none") or _PLUGINS.get(flag) in typed:
            continue
        choices = read_choices(situation.engine, flag)
        if not choices or _folded(value) in map(_folded, choices):
            continue
        if flag in _OPEN_LISTS and has_plugins(situation.engine):
            continue
        fix = (
            f"it takes {', '.join(choices)}"
            if len(choices) <= _MAX_CHOICES
            else "see `vllm serve --help=all`"
        )
        if close := nearest(value, choices):
            fix = f"did you mean {close}?"
        yield Problem("choice", f"this vLLM has no {value} for {flag}", fix, flag)


def _folded(choice: str) -> str:
    """For several flags, vLLM takes either case, and dashes for underscores."""
    return choice.lower().replace("-", "_")


def _ranks(situation: Situation) -> Iterator[Problem]:
    request, gpus = situation.request, len(situation.machine.gpus)
    if 0 < gpus < request.workers and not (request.names_ray or request.names_other_nodes):
        sizes = [f"{flag} {request.count(flag)}" for flag in request.split_by]
        problem = f"{' times '.join(sizes)} needs {request.workers} GPUs, and vLLM sees {gpus}"
        fix = "lower that, or check `--gpus` and CUDA_VISIBLE_DEVICES"
        yield Problem("ranks", problem, fix)


def _quantization(request: Request) -> Iterator[Problem]:
    asked, folder = request.text("--quantization"), config_folder(request)
    if not (asked and folder) or uses_modelscope(request) or any(map(request.has, _OTHER_CONFIGS)):
        return
    if any(os.path.lexists(folder / name) for name in _SIDE_FILES):
        return
    with contextlib.suppress(UnknownError):
        config = parse_config(read_config(folder))
        parts = [config, *(part for part in config.values() if isinstance(part, dict))]
        keys = ("quantization_config", "compression_config")
        stored = next((part[key] for part in parts for key in keys if part.get(key)), None)
        method = str(stored.get("quant_method")) if isinstance(stored, dict) else None
        is_lacking = stored is None and _format(asked) in _STORED_FORMATS
        formats = {_format(asked), _format(method or "")}
        if is_lacking or (None not in formats and len(formats) > 1):
            has = f"is in {method}" if method else "is not quantized"
            fix = "take --quantization out, since vLLM reads it from the checkpoint"
            yield Problem(
                "quantization", f"--quantization is {asked}, but the checkpoint {has}", fix
            )


def _format(method: str) -> str | None:
    """`awq_marlin` and `auto_awq` are kernels for the same files."""
    name = method.lower().removeprefix("auto_").replace("_", "-")
    return next((each for each in _FORMATS if f"{name}-".startswith(f"{each}-")), None)

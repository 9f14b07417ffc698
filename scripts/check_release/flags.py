"""Checks the flags that the launcher passes or reads, their values, and vLLM's variables."""

import ast
import json
import re

from vllm_up._engine.features import (
    AUTO_LENGTH,
    NEWEST_RELEASE,
    OPTIONAL_FLAGS,
    OPTIONAL_VARIABLES,
    QUEUE_SIZE_VARIABLE,
)
from vllm_up._policy import shm
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.remedies import permitted
from vllm_up._request import grammar
from vllm_up._request.invocation import SERVER_MODULE
from vllm_up._situation import Cause, Detail, Failure, Plan

from .parser import Flag, read_flags
from .subject import Findings, Subject, launcher_nodes, unless

# Flags and variables that the launcher passes, where they have not always been there. Its own
# table has those of the flags that it looks for in an installation.
_PASSED = {
    **dict.fromkeys(
        (
            grammar.UTILIZATION,
            grammar.MAX_MODEL_LEN,
            grammar.MAX_NUM_SEQS,
            grammar.BATCHED_TOKENS,
            grammar.ENFORCE_EAGER,
            grammar.TENSOR_PARALLEL,
            grammar.NO_ALL_REDUCE,
            grammar.DTYPE,
            grammar.KV_CACHE_DTYPE,
            "--model",
        ),
        "all",
    ),
    grammar.MEDIA_LIMITS: "0.5.5+",
    "VLLM_CPU_KVCACHE_SPACE": "0.4.2+",
    "VLLM_DISABLE_COMPILE_CACHE": "0.6.5+",
    "VLLM_MQ_MAX_CHUNK_BYTES_MB": "0.9.1+",
    "VLLM_PLUGINS": "0.5.5+",
}
# The others it only reads from a user's line. An old release that lacks one refuses that line
# itself, so they are looked for in the newest alone, where a loss may be a new name. All but these.
_RETIRED = (
    "VLLM_TORCH_CUDA_PROFILE",
    "VLLM_TORCH_PROFILER_DIR",
    "--device",
    "--mamba-cache-mode",
    "--rope-scaling",
    "--speculative-model",
    "VLLM_USE_V1",
)
# argparse makes --help itself. The switch is there before its feature is.
_NOT_DECLARED, _EARLY = "--help", (grammar.CHUNKED_PREFILL, "0.4.0-0.4.1")
_ALIASES = {**grammar._SHORT, "--device-memory-utilization": grammar.UTILIZATION}


def check_flags(subject: Subject) -> Findings:
    declared = read_flags(subject.wheel)
    for name in (*grammar._SWITCHES, *grammar._VALUED, "--config"):
        flag = declared.get(name)
        if name == _NOT_DECLARED or (name == _EARLY[0] and subject.is_among(_EARLY[1])):
            continue
        if _is_expected(subject, name):
            yield unless(flag, f"{name} is gone")
        elif name in OPTIONAL_FLAGS:
            yield unless(not flag, f"{name} is here, in a release that is listed without it")
        if flag and name in grammar._SWITCHES:
            yield unless(flag.bare, f"{name} now needs a value")
        elif flag:
            yield unless(flag.valued, f"{name} now takes no value")
        if name in OPTIONAL_FLAGS:
            seen = subject.engine.has_flag(name)
            yield unless(seen == bool(flag), f"the launcher misreads whether there is {name}")
    for alias, name in _ALIASES.items():
        if name in declared and (alias in declared or _is_expected(subject, alias)):
            yield unless(alias in declared[name].spellings, f"{alias} no longer stands for {name}")
    yield from _check_prefixes(declared)
    yield from _check_auto(subject, declared.get(grammar.MAX_MODEL_LEN))
    yield from _check_values(subject, declared)
    module = SERVER_MODULE.removeprefix("vllm.").replace(".", "/") + ".py"
    yield unless(module in subject.wheel.files, f"the module {SERVER_MODULE} is gone")
    routes = subject.wheel.paths(r"entrypoints/.*", 'get("/health"')
    yield unless(routes, "the route /health is gone")


def check_variables(subject: Subject) -> Findings:
    for name in launcher_variables():
        is_set = name == shm._QUEUE_VARIABLE and subject.engine.has(QUEUE_SIZE_VARIABLE)
        if is_set or _is_expected(subject, name):
            read = re.compile(
                rf"""(?:getenv|environ\.get|environ|_choices)[(\[]\s*["']{name}["']"""
            )
            texts = (subject.wheel.text(path) for path in subject.wheel.paths(".*", name))
            yield unless(any(map(read.search, texts)), f"{name} is no longer read")


def launcher_variables() -> list[str]:
    texts = (node.value for _path, node in launcher_nodes() if isinstance(node, ast.Constant))
    return sorted(
        {t for t in texts if isinstance(t, str) and re.fullmatch(r"VLLM_[A-Z\d_]*[A-Z\d]", t)}
    )


def _is_expected(subject: Subject, name: str) -> bool:
    if name in OPTIONAL_FLAGS:
        return subject.is_among(OPTIONAL_FLAGS[name])
    if name in OPTIONAL_VARIABLES:
        return subject.is_among(OPTIONAL_VARIABLES[name])
    if name in _PASSED:
        return subject.is_among(_PASSED[name])
    return subject.release == NEWEST_RELEASE and name not in _RETIRED


def _check_prefixes(declared: dict[str, Flag]) -> Findings:
    """Checks that the launcher takes no flag of vLLM's for a prefix of another."""
    for spelling, flag in declared.items():
        if found := grammar.resolve(spelling):
            name, negated = found
            yield unless(
                negated or name in flag.spellings, f"the launcher takes {spelling} for {name}"
            )


def _check_auto(subject: Subject, length: Flag | None) -> Findings:
    arguments = subject.wheel.text("engine/arg_utils.py")
    converters = [
        node.name
        for node in subject.wheel.nodes(r"engine/arg_utils\.py|utils/argparse_utils\.py")
        if isinstance(node, ast.FunctionDef) and node.name.startswith("human_readable_int")
        if "== 'auto'" in ast.unparse(node)
    ]
    takes = length and any(re.search(rf"=\s*{name}\b", arguments) for name in converters)
    if subject.engine.has_auto_length or subject.is_among(AUTO_LENGTH):
        yield unless(takes, f"{grammar.MAX_MODEL_LEN} no longer takes `auto`")
    if takes:
        yield unless(subject.engine.has_auto_length, "the launcher misses that there is `auto`")


def _check_values(subject: Subject, declared: dict[str, Flag]) -> Findings:
    """Checks that vLLM takes the values that the launcher's remedies would give this release."""
    situation = subject.situation(allow="float16 fp8-kv text-only")
    figures = {"max_model_len": 8192, "estimated_max_len": 8000}
    failed = FailedAttempt(
        situation, Plan(), Failure(Cause.KV_TOO_SMALL, (), figures, frozenset([Detail.BFLOAT16]))
    )
    for remedy in (permitted.use_float16, permitted.use_fp8_cache, permitted.drop_media):
        for name, value in (remedy(failed) or Plan()).flags.items():
            if value is True or not (flag := declared.get(name)):
                continue
            if name == grammar.MEDIA_LIMITS:
                is_json = flag.kind.startswith("dict[") or flag.kind.endswith("DummyOptions")
                is_json &= "json.loads" in subject.wheel.text("engine/arg_utils.py")
                yield unless(is_json, f"{name} takes {flag.kind}, not the JSON {value}")
                for media in json.loads(str(value)):
                    known = subject.wheel.paths(r"multimodal/.*", f'"{media}"')
                    yield unless(known, f"{name} no longer knows the media `{media}`")
            else:
                choices = ", ".join(sorted(flag.choices)) or "values that cannot be read"
                yield unless(value in flag.choices, f"{name} takes {choices}, but not {value}")

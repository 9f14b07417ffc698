"""Checks the flags that the launcher passes or reads, their values, and vLLM's variables."""

import ast
import json
import re

from vllm_up._engine.release import _FLAG_RELEASES
from vllm_up._policy import shm
from vllm_up._policy.case import Case
from vllm_up._policy.failure import Failure
from vllm_up._policy.plan import Plan
from vllm_up._policy.remedies import permitted
from vllm_up._request import grammar
from vllm_up._request.invocation import SERVER_MODULE

from .parser import Flag, read_flags
from .subject import Findings, Subject, launcher_nodes, unless

# What the launcher only reads from a user's line and environment, or passes only where it is known
# to exist. Anything that is neither here nor in its own table is expected in every release.
_RELEASES = {
    grammar.ACTIVE_SEQS: "0.31+",
    grammar.KV_TRANSFER: "0.6.5+",
    grammar.LONG_PREFILL: "0.7.3+",
    grammar.MEDIA_LIMITS: "0.5.5+",
    "--async-scheduling": "0.10+",
    "--compilation-config": "0.6.5+",
    "--config": "0.6+",
    "--cudagraph-capture-sizes": "0.11.1+",
    "--data-parallel-rank": "0.9.2+",
    "--data-parallel-size": "0.8.3+",
    "--data-parallel-size-local": "0.9+",
    "--device": "to 0.9",
    "--device-ids": "0.24+",
    "--device-memory-utilization": "0.31+",
    "--distributed-executor-backend": "0.4.3+",
    "--enable-elastic-ep": "0.17+",
    "--enable-extensible-kv-cache": "0.34+",
    "--grpc": "0.18+",
    "--headless": "0.9+",
    "--hf-token": "0.8.4+",
    "--logging-config": "0.31+",
    "--nnodes": "0.11.1+",
    "--num-gpu-blocks-override": "0.4.1+",
    "--prefill-context-parallel-size": "0.12+",
    "--ssl-cert-reqs": "0.4+",
    "--uds": "0.10.1+",
    "-cc": "0.12+",
    "VLLM_CPU_KVCACHE_SPACE": "0.4.1+",
    "VLLM_DISABLE_COMPILE_CACHE": "0.6.5+",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0.6.4+",
    "VLLM_LOGGING_CONFIG_PATH": "0.4.2+",
    "VLLM_LOGGING_LEVEL": "0.4.3+",
    "VLLM_MQ_MAX_CHUNK_BYTES_MB": "0.9.1+",
    "VLLM_PLUGINS": "0.5.5+",
    "VLLM_TARGET_DEVICE": "0.4.2+",
    "VLLM_USE_V1": "0.6.4-0.10",
}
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
        elif name in _FLAG_RELEASES:
            yield unless(not flag, f"{name} is here, in a release that is listed without it")
        if flag:
            now = "takes no value" if flag.bare else "needs a value"
            yield unless(flag.bare == (name in grammar._SWITCHES), f"{name} now {now}")
        if name in _FLAG_RELEASES:
            seen = subject.engine.has_flag(name)
            yield unless(seen == bool(flag), f"the launcher misreads whether there is {name}")
    for alias, name in _ALIASES.items():
        if name in declared and subject.is_among(_RELEASES.get(alias, "all")):
            yield unless(alias in declared[name].spellings, f"{alias} no longer stands for {name}")
    yield from _check_auto(subject, declared.get(grammar.MAX_MODEL_LEN))
    yield from _check_values(subject, declared)
    module = SERVER_MODULE.removeprefix("vllm.").replace(".", "/") + ".py"
    yield unless(module in subject.wheel.files, f"the module {SERVER_MODULE} is gone")
    routes = subject.wheel.paths(r"entrypoints/.*", 'get("/health"')
    yield unless(routes, "the route /health is gone")


def check_variables(subject: Subject) -> Findings:
    for name in launcher_variables():
        is_set = name == shm._QUEUE_VARIABLE and shm._reads_variable(subject.situation())
        if is_set or subject.is_among(_RELEASES.get(name, "all")):
            read = re.compile(rf"""(?:getenv|environ\.get|environ)[(\[]\s*["']{name}["']""")
            texts = (subject.wheel.text(path) for path in subject.wheel.paths(".*", name))
            yield unless(any(map(read.search, texts)), f"{name} is no longer read")


def launcher_variables() -> list[str]:
    texts = (node.value for _path, node in launcher_nodes() if isinstance(node, ast.Constant))
    return sorted({t for t in texts if isinstance(t, str) and re.fullmatch(r"VLLM_[A-Z\d_]+", t)})


def _is_expected(subject: Subject, name: str) -> bool:
    if name in _FLAG_RELEASES:
        first, gone = _FLAG_RELEASES[name]
        return first <= subject.release < gone
    return subject.is_among(_RELEASES.get(name, "all"))


def _check_auto(subject: Subject, length: Flag | None) -> Findings:
    arguments = subject.wheel.text("engine/arg_utils.py")
    converters = [
        node.name
        for node in subject.wheel.nodes(r"engine/arg_utils\.py|utils/argparse_utils\.py")
        if isinstance(node, ast.FunctionDef) and node.name.startswith("human_readable_int")
        if "== 'auto'" in ast.unparse(node)
    ]
    takes = length and any(re.search(rf"=\s*{name}\b", arguments) for name in converters)
    if subject.engine.has_auto_length or subject.is_among("0.14+"):
        yield unless(takes, f"{grammar.MAX_MODEL_LEN} no longer takes `auto`")
    if takes:
        yield unless(subject.engine.has_auto_length, "the launcher misses that there is `auto`")


def _check_values(subject: Subject, declared: dict[str, Flag]) -> Findings:
    """The launcher's own remedies say which values they would give this release."""
    situation = subject.situation(allow="float16 fp8-kv text-only")
    figures = {"max_model_len": 8192, "estimated_max_len": 8000}
    case = Case(situation, Plan(), Failure("kv_too_small", (), figures, frozenset(["bfloat16"])))
    for remedy in (permitted.use_float16, permitted.use_fp8_cache, permitted.drop_media):
        for name, value in (remedy(case) or Plan()).flags.items():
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

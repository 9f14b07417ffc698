"""As much of vLLM's command-line grammar as the launcher needs to read a line and write it back.

The source is `FlexibleArgumentParser` in vLLM's `utils/argparse_utils.py`. Whatever is not
understood here is left for vLLM to accept or refuse.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# Flags that are only read from the line: those that take no value, and those that take one.
_SWITCHES = [
    "--async-scheduling",
    "--disable-hybrid-kv-cache-manager",
    "--disable-sliding-window",
    "--disable-log-stats",
    "--enable-elastic-ep",
    "--enable-extensible-kv-cache",
    "--enable-prefix-caching",
    "--enable-sleep-mode",
    "--grpc",
    "--headless",
    "--help",
]
_VALUED = [
    "--api-key",
    "--api-server-count",
    "--attention-config",
    "--block-size",
    "--cudagraph-capture-sizes",
    "--convert",
    "--data-parallel-backend",
    "--data-parallel-rank",
    "--data-parallel-size",
    "--data-parallel-size-local",
    "--decode-context-parallel-size",
    "--device",
    "--device-ids",
    "--distributed-executor-backend",
    "--download-dir",
    "--ec-transfer-config",
    "--hf-config-path",
    "--hf-overrides",
    "--hf-token",
    "--host",
    "--ignore-patterns",
    "--kernel-config",
    "--kv-cache-dtype-skip-layers",
    "--load-format",
    "--log-level",
    "--logging-config",
    "--mamba-cache-dtype",
    "--mamba-cache-mode",
    "--mamba-ssm-cache-dtype",
    "--master-port",
    "--model",
    "--nnodes",
    "--num-gpu-blocks-override",
    "--performance-mode",
    "--pipeline-parallel-size",
    "--port",
    "--prefill-context-parallel-size",
    "--profiler-config",
    "--quantization",
    "--revision",
    "--rope-scaling",
    "--runner",
    "--spec-method",
    "--spec-model",
    "--speculative-config",
    "--speculative-model",
    "--ssl-cert-reqs",
    "--ssl-certfile",
    "--uds",
    "--weight-transfer-config",
    "--worker-cls",
]

Value = str | int | float | bool


def _known(flag: str, kind: list[str] = _VALUED) -> str:
    kind.append(flag)
    return flag


UTILIZATION = _known("--gpu-memory-utilization")
MAX_MODEL_LEN = _known("--max-model-len")
KV_CACHE_BYTES = _known("--kv-cache-memory-bytes")
MAX_NUM_SEQS = _known("--max-num-seqs")
ENFORCE_EAGER = _known("--enforce-eager", _SWITCHES)
MAX_GRAPH_SIZE = _known("--max-cudagraph-capture-size")
GRAPH_SIZES = _known("--cuda-graph-sizes")
BATCHED_TOKENS = _known("--max-num-batched-tokens")
ACTIVE_SEQS = _known("--max-num-active-seqs")
LONG_PREFILL = _known("--long-prefill-token-threshold")
CHUNKED_PREFILL = _known("--enable-chunked-prefill", _SWITCHES)
TENSOR_PARALLEL = _known("--tensor-parallel-size")
NO_ALL_REDUCE = _known("--disable-custom-all-reduce", _SWITCHES)
DTYPE = _known("--dtype")
KV_CACHE_DTYPE = _known("--kv-cache-dtype")
KV_TRANSFER = _known("--kv-transfer-config")
CPU_OFFLOAD = _known("--cpu-offload-gb")
SWAP_SPACE = _known("--swap-space")
MEDIA_CACHE = _known("--mm-processor-cache-gb")
MEDIA_LIMITS = _known("--limit-mm-per-prompt")
NO_MEDIA = '{"image":0,"video":0,"audio":0}'
TEXT_ONLY = _known("--language-model-only", _SWITCHES)
COMPILATION = _known("--compilation-config")
ATTENTION = _known("--attention-backend")
ENCODER_ATTENTION = _known("--mm-encoder-attn-backend")
AUTOTUNE = _known("--enable-flashinfer-autotune", _SWITCHES)
LINEAR_BACKEND = _known("--linear-backend")
MOE_BACKEND = _known("--moe-backend")
QUIET_PATHS = _known("--disable-access-log-for-endpoints")

_SHORT = {
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": COMPILATION,
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpb": "--data-parallel-backend",
    "-dpl": "--data-parallel-size-local",
    "-dpn": "--data-parallel-rank",
    "-h": "--help",
    "-n": "--nnodes",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-tp": TENSOR_PARALLEL,
}
# Every long spelling, with the flag it sets and whether it switches that flag off.
_LONG = {
    **{flag: (flag, False) for flag in _SWITCHES + _VALUED},
    **{"--no-" + flag[2:]: (flag, True) for flag in _SWITCHES},
    "--device-memory-utilization": (UTILIZATION, False),
    **{"--dis" + flag[4:]: (flag, True) for flag in _SWITCHES if flag.startswith("--enable-")},
    **{"--en" + flag[5:]: (flag, True) for flag in _SWITCHES if flag.startswith("--disable-")},
    "--no-disable-extensible-kv-cache": ("--enable-extensible-kv-cache", False),
}
# How many words the flags that are not listed above take, as far as their names tell. Else one.
_LIKE_A_SWITCH = re.compile(
    r"--(?:enable|disable|no|trust|skip|allow|return|use)-(?!.*-for-)[\w-]+|-O\d"
)
_TAKES_LIST = re.compile(
    r"--(?:api-key|served-model-name|lora-(?:target-)?modules|allowed-media-domains|ignore-patterns"
    r"|cuda-?graph-(?:capture-)?sizes|logits-processors|[\w-]+-(?:layers|params|nodes|cpus|traces))"
)


@dataclass(frozen=True)
class Use:
    """One use of a flag that we know, at `args[start:end]`."""

    flag: str
    values: tuple[str, ...]
    on: bool = True
    start: int = 0
    end: int = 0
    # What follows the dot in `--flag.key=value`, which sets one key of a JSON flag.
    key: str = ""


def end_of_flags(args: Sequence[str]) -> int:
    """Where a bare `--` stands, or else the end. What follows it is positional."""
    return args.index("--") if "--" in args else len(args)


def split_flags(args: Sequence[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Every flag, known or not: its place, its spelling, and the words up to the next one."""
    starts = [at for at, word in enumerate(args) if re.match(r"--?[A-Za-z]", word)]
    for start, end in itertools.pairwise([*starts, len(args)]):
        spelling, equals, attached = args[start].partition("=")
        words = list(args[start + 1 : end])
        yield start, spelling, [attached, *words] if equals else words


def scan(args: Sequence[str]) -> Iterator[Use]:
    """Find the flags that we know, under any of their spellings, in order."""
    for start, spelling, words in split_flags(args[: end_of_flags(args)]):
        if not (found := resolve(spelling)):
            continue
        flag, negated = found
        # Old releases take `True` or `False` for this switch.
        if flag == CHUNKED_PREFILL and words and words[0].lower() == "false":
            negated = True
        values, end = words[:1], start + 1
        if args[start] == spelling:
            values = _values_after(flag, words)
            end += len(values)
        yield Use(flag, tuple(values), not negated, start, end, spelling.partition(".")[2])


def _values_after(flag: str, words: Sequence[str]) -> list[str]:
    """Those of the words after a flag that are its own."""
    if flag in _SWITCHES:
        return []
    return list(itertools.takewhile(_is_value, words if flag == "--api-key" else words[:1]))


def find_model(args: Sequence[str]) -> int | None:
    """The place of the model that is given by position: first, or the one word of no flag's."""
    if args and not args[0].startswith("-"):
        return 0
    loose: list[int] = []
    for start, spelling, words in split_flags(args):
        places = range(start + 1, start + 1 + len(words))
        if args[start] != spelling:
            loose += places[:-1]
        elif not _TAKES_LIST.fullmatch(name := spelling.replace("_", "-")):
            loose += places if _is_switch(name) else places[1:]
    loose = [at for at in loose if args[at] != "--"]
    return loose[0] if len(loose) == 1 else None


def _is_switch(name: str) -> bool:
    if found := resolve(name):
        return found[0] in _SWITCHES
    return _LIKE_A_SWITCH.fullmatch(name) is not None


def plain_flag(spelling: str) -> str:
    """With dashes for underscores, and without the key that may follow a dot."""
    return spelling.partition(".")[0].replace("_", "-")


def asks_for_help(args: Sequence[str]) -> bool:
    return any(use.flag == "--help" for use in scan(args))


def resolve(spelling: str) -> tuple[str, bool] | None:
    """The flag that a spelling sets and whether it is negated, if it is one that we know."""
    name = spelling.partition(".")[0]
    if name in _SHORT:
        return _SHORT[name], False
    # `-O` was short for `--compilation-config` up to 0.11. A bare level sets no graph sizes.
    if name.startswith("-O") and not re.fullmatch(r"-O\d", spelling):
        return COMPILATION, False
    if not name.startswith("--") or name == "--":
        return None
    name = name.replace("_", "-")
    if name in _LONG:
        return _LONG[name]
    # vLLM has more flags than these. A prefix that is ambiguous only there ends in its own error.
    matches = {meaning for long, meaning in _LONG.items() if long.startswith(name)}
    return matches.pop() if len(matches) == 1 else None


def parse_count(text: str) -> int:
    """Reads a size as vLLM does: `32k` is 32000, `32K` is 32768. Only lower case takes decimals."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)([kmgtKMGT])", text.strip())
    if not match:
        return int(text)
    power = "kmgt".index(match[2].lower()) + 1
    if match[2].islower():
        return int(float(match[1]) * 1000**power)
    return int(match[1]) << 10 * power


def _is_value(word: str) -> bool:
    return not word.startswith("-") or re.fullmatch(r"-\d*\.?\d+", word) is not None


def nested(key: str, value: Any) -> dict[str, Any]:
    first, dot, rest = key.partition(".")
    return {first: nested(rest, value) if dot else value}


def as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def flag_words(overrides: Mapping[str, Value]) -> list[str]:
    return [flag if value is True else f"{flag}={value}" for flag, value in overrides.items()]


def write_command(
    program: Sequence[str], args: Sequence[str], overrides: Mapping[str, Value]
) -> list[str]:
    """The user's words as they were, then our overrides."""
    end = end_of_flags(args)
    return [*program, *args[:end], *flag_words(overrides), *args[end:]]

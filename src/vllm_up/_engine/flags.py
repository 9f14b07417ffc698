"""Which flags a release of vLLM takes, and what to write in place of one that it refuses."""

import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from vllm_up._engine.features import (
    NEWEST_RELEASE,
    PAIRS_ENABLE_AND_DISABLE,
    Release,
    parse_release,
)
from vllm_up._engine.release import Engine
from vllm_up._request.grammar import end_of_flags, plain_flag, split_flags

# scripts/write-flags writes it from vLLM's wheels.
HISTORY_FILE = "flag_history.json"
_REPLACEMENTS = {
    "--cuda-graph-sizes": "pass --max-cudagraph-capture-size, or --cudagraph-capture-sizes",
    "--disable-log-requests": "take it out: requests are logged only with --enable-log-requests",
    "--disable-mm-preprocessor-cache": "pass --mm-processor-cache-gb=0",
    "--enable-reasoning": "take it out: --reasoning-parser alone is enough",
    "--guided-decoding-backend": "pass --structured-outputs-config.backend=NAME",
    "--guided-decoding-disable-any-whitespace": (
        "pass --structured-outputs-config.disable_any_whitespace=true"
    ),
    "--max-seq-len-to-capture": "take it out: graphs now cover every length",
    "--num-scheduler-steps": "take it out: --async-scheduling took its place",
    "--num-speculative-tokens": "pass --speculative-config.num_speculative_tokens=N",
    "--override-pooler-config": "pass --pooler-config",
    "--rope-scaling": """pass --hf-overrides='{"rope_parameters": {...}}'""",
    "--rope-theta": """pass --hf-overrides='{"rope_theta": N}'""",
    "--speculative-model": "pass --speculative-config.model=NAME",
    "--swap-space": "take it out: nothing is swapped, and --kv-offloading-size keeps cache in RAM",
    "--task": "pass --runner=generate, or --runner=pooling with --convert=embed or classify",
    "--worker-use-ray": "pass --distributed-executor-backend=ray",
}


@functools.cache
def _read_history() -> Any:
    """Reads the history by the package's loader, so that it is found in the single file too."""
    import pkgutil

    return json.loads(pkgutil.get_data(__name__, HISTORY_FILE) or b"")


def recorded_releases() -> list[Release]:
    """Those whose wheels the history was read from, oldest first."""
    return list(filter(None, map(parse_release, _read_history()["releases"])))


@functools.cache
def _history() -> dict[str, tuple[Release, Release | None]]:
    """The release that brought each flag, and the one that removed it."""
    return {
        flag: (parse_release(first) or (), parse_release(gone))
        for flag, (first, gone) in _read_history()["flags"].items()
    }


def flags_of(release: Release) -> frozenset[str]:
    """The long flags of that release's server."""
    return frozenset(
        flag
        for flag, (first, gone) in _history().items()
        if first <= release and (gone is None or release < gone)
    )


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a slip for, if any."""
    import difflib

    folded = {choice.lower(): choice for choice in sorted(choices)}
    return next(map(folded.get, difflib.get_close_matches(word.lower(), folded, 1, 0.7)), None)


def describe_flag(spelling: str, engine: Engine) -> str:
    """Says why this vLLM has refused a flag, and what to do."""
    flag = plain_flag(spelling)
    first, gone = _history().get(flag) or _history().get(_positive(flag)) or ((), None)
    if gone and gone <= engine.release:
        return f"{flag} was removed in vLLM {_show(gone)}; {_REPLACEMENTS.get(flag, 'take it out')}"
    if first > engine.release:
        return f"{flag} needs vLLM {_show(first)} or later; upgrade, or take it out"
    if close := nearest(flag, _taken_by(engine) - {flag}):
        return f"vLLM has no {flag}; did you mean {close}?"
    return f"this vLLM has no {flag}; take it out, or use the release that the line was written for"


def release_without(spellings: Iterable[str]) -> Release:
    """Guesses the release that refused these flags: the newest, unless that has one of them."""
    spans = (_history().get(plain_flag(spelling)) for spelling in spellings)
    firsts = [span[0] for span in spans if span and span[1] is None]
    return (*min(firsts)[:-1], min(firsts)[-1] - 1) if firsts else NEWEST_RELEASE


def refused_flags(args: Sequence[str], engine: Engine) -> list[str]:
    """The line's flags that no release near this one takes. A plugin or a fork may yet add any."""
    if engine.version is None:
        return []
    # One between two that were read may have the flags of either.
    later = (each for each in recorded_releases() if each >= engine.release)
    taken = _taken_by(engine) | flags_of(next(later, NEWEST_RELEASE)) | {"--help"}
    words = args[: end_of_flags(args)]
    given = (plain_flag(spelling) for _at, spelling, _values in split_flags(words))
    return [
        flag
        for flag in dict.fromkeys(given)
        if flag.startswith("--") and (flag in _history() or engine.release <= NEWEST_RELEASE)
        if not any(each.startswith((flag, _positive(flag))) for each in taken)
    ]


def is_flag(flag: str) -> bool:
    """Whether any release has had it."""
    return flag in _history() or _positive(flag) in _history()


def _taken_by(engine: Engine) -> frozenset[str]:
    flags = flags_of(engine.release) | {name for name in engine.declared if name.startswith("--")}
    if not engine.has(PAIRS_ENABLE_AND_DISABLE):
        return flags
    pairs = (("--enable-", "--disable-"), ("--disable-", "--enable-"))
    return flags | {flag.replace(one, other) for flag in flags for one, other in pairs}


def _positive(flag: str) -> str:
    return flag.replace("--no-", "--", 1)


def _show(release: Release) -> str:
    return ".".join(map(str, release)).removesuffix(".0")

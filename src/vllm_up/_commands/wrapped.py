"""A line that is not vLLM's server, and may yet start it: behind a wrapper, or in a script."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

from vllm_up._engine.locate import has_shim
from vllm_up._files import read_head
from vllm_up._helper import own_command
from vllm_up._request.invocation import find_server
from vllm_up._request.options import GivenOptions, is_disabled, split_options
from vllm_up._request.wrappers import (
    DISTANT,
    WRAPPERS,
    starts_server,
    unsupervised,
    why_shim_is_passed,
    why_shim_would_break,
)
from vllm_up._serve.reporter import Reporter
from vllm_up._units import KIB

_MAX_SCRIPT_BYTES = 256 * KIB
_SHELLS = ("sh", "bash", "dash", "zsh", "sbatch")
# Its arguments are the launcher's two words, and then its options up to a `--`.
_IF_THERE = (
    'if [ -x "$1" ] && [ -r "$2" ]; then exec "$@"; fi; '
    'echo "vllm-up: warning: the launcher cannot be reached from here, so vLLM runs without it; '
    'install it where vLLM is" >&2; while [ "$1" != -- ]; do shift; done; shift; exec "$@"'
)


def with_launcher_inside(
    words: Sequence[str], given: GivenOptions, env: Mapping[str, str]
) -> tuple[str, ...] | None:
    """The line with the launcher behind its wrapper, or None if it has no such wrapper.

    There the launcher sees the GPUs and limits that vLLM will.
    """
    at = find_server(words)
    names = [PurePath(word).name for word in words[:at]]
    if not at or names[0] not in WRAPPERS or "vllm-up" in names:
        return None
    among, server = split_options(words[at:])
    if is_disabled(env):
        return (*words[:at], *server)
    options = [flag if text is None else f"{flag}={text}" for flag, text in (*given, *among)]
    guard = ("sh", "-c", _IF_THERE, "sh") if DISTANT.intersection(names) else ()
    return (*words[:at], *guard, *own_command(), *options, "--", *server)


def shell_text(words: Sequence[str]) -> str:
    """The line, and the scripts that it runs."""
    texts = [" ".join(words)]
    program = _read_script(shutil.which(words[0]) or words[0])
    if program.partition("\n")[0].rstrip().endswith("sh"):
        texts.append(program)
    arguments = [word for word in words[1:] if not word.startswith("-")]
    if PurePath(words[0]).name in _SHELLS and arguments:
        texts.append(_read_script(arguments[0]))
    return "\n".join(filter(None, texts))


def _read_script(name: str) -> str:
    try:
        return read_head(Path(name), _MAX_SCRIPT_BYTES).decode(errors="replace")
    except (OSError, ValueError):
        return ""


def warn_if_unsupervised(words: Sequence[str], env: Mapping[str, str], reporter: Reporter) -> None:
    if is_disabled(env) or not starts_server(text := shell_text(words)):
        return
    if why := why_shim_is_passed(text) or (not has_shim(env) and why_shim_would_break(text)):
        reporter.warn(unsupervised(why))
    elif not has_shim(env):
        edit = "write `vllm-up` directly before `vllm serve`, or run a script by `vllm-up run --`"
        reporter.warn(unsupervised(f"{PurePath(words[0]).name} is what starts it", edit))

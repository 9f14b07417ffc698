"""What a line asks for: vLLM's server, in one of its spellings, or another program."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from vllm_up._request.grammar import scan
from vllm_up._request.wrappers import WRAPPERS

SERVER_MODULE = "vllm.entrypoints.openai.api_server"
# The first goes in vLLM 0.37.
SERVER_MODULES = (SERVER_MODULE, "vllm.entrypoints.launchers.api_server.entry")
_CLI_MODULE = "vllm.entrypoints.cli.main"


@dataclass(frozen=True)
class Invocation:
    """A start of vLLM's server: `program`, then `args`."""

    # The words up to `serve` or the server module. Empty when the launcher is to find vLLM.
    program: tuple[str, ...]
    args: tuple[str, ...]


def is_python(program: str) -> bool:
    return re.fullmatch(r"python[\d.]*t?", PurePath(program).name) is not None


def read_invocation(words: Sequence[str]) -> Invocation | None:
    """The server start that `words` ask for, or None if they name another program."""
    first = words[0] if words else ""
    if first == "serve":
        return _serve((), words[1:])
    if PurePath(first).name == "vllm" and tuple(words[1:2]) == ("serve",):
        return _serve(() if first == "vllm" else (first, "serve"), words[2:])
    if is_python(first):
        return _module(words)
    # On volumes from Windows every file is executable, models too.
    if first in ("vllm", *WRAPPERS) or (
        shutil.which(first) and not first.lower().endswith(".gguf")
    ):
        return None
    return Invocation((), tuple(words))


def names_server(words: Sequence[str]) -> bool:
    """Whether `words` spell out vLLM's server. This looks at no file, so they may be an image's."""
    if len(words) < 2:
        return False
    if is_python(words[0]):
        return _module(words) is not None
    return PurePath(words[0]).name == "vllm" and words[1] == "serve"


def find_server(words: Sequence[str]) -> int | None:
    """Where among `words` vLLM's server is spelled out."""
    return next((at for at in range(len(words)) if names_server(words[at:])), None)


def split_variables(words: Sequence[str]) -> tuple[dict[str, str], tuple[str, ...]]:
    """Takes off the variables that stand before a command, as for a shell.

    A model's folder may be named like one, and stays.
    """
    at = 0
    while at < len(words) and re.match(r"[A-Za-z_]\w*=", words[at], re.ASCII):
        if os.path.lexists(words[at]):
            break
        at += 1
    return dict(word.split("=", 1) for word in words[:at]), tuple(words[at:])


def _serve(program: tuple[str, ...], args: Sequence[str]) -> Invocation:
    # Model cards put `vllm serve` after images whose entrypoint already says it.
    if tuple(args[:2]) == ("vllm", "serve"):
        args = args[2:]
    return Invocation(program, tuple(args))


def _module(words: Sequence[str]) -> Invocation | None:
    index = 1
    while index < len(words) and re.fullmatch(r"-(?:[bBdEIOPqsSuv]+|[WX].*)", words[index]):
        index += 2 if words[index] in ("-W", "-X") else 1
    for entry in (*(("-m", name) for name in SERVER_MODULES), ("-m", _CLI_MODULE, "serve")):
        end = index + len(entry)
        if tuple(words[index:end]) == entry:
            return Invocation(tuple(words[:end]), tuple(words[end:]))
    return None


def place_model(
    program: Sequence[str], args: Sequence[str], *, serve_takes_model_flag: bool
) -> tuple[str, ...]:
    """Respell the model where this entry point would refuse the user's spelling."""
    positional = bool(args) and not args[0].startswith("-")
    if program[-1] in SERVER_MODULES:
        return ("--model", *args) if positional else tuple(args)
    named = [use for use in scan(args) if use.flag == "--model" and use.values]
    if serve_takes_model_flag or positional or len(named) != 1:
        return tuple(args)
    use = named[0]
    # In first place, a name that begins with a dash would be taken for a flag.
    if use.key or use.values[0].startswith("-"):
        return tuple(args)
    return (use.values[0], *args[: use.start], *args[use.end :])

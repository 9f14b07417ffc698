"""Programs that stand in front of `vllm serve`, and shell text that holds it. Pure."""

import re

# These run the rest of their line on another machine. srun looks the program up on this one.
_TO_OTHER_NODE = ("srun", "mpirun", "mpiexec")
# And these as another user.
DISTANT = frozenset([*_TO_OTHER_NODE, "sudo", "runuser", "setpriv", "gosu", "su-exec"])
WRAPPERS = DISTANT | frozenset(
    [
        "env",
        "taskset",
        "numactl",
        "nice",
        "ionice",
        "chrt",
        "prlimit",
        "nohup",
        "setsid",
        "stdbuf",
        "time",
        "timeout",
        "flock",
        "tini",
        "dumb-init",
        "catatonit",
        "uv",
        "poetry",
        "pipenv",
        "pdm",
        "hatch",
        "pixi",
        "conda",
        "mamba",
        "micromamba",
    ]
)

_COMMENT = re.compile(r"(?m)(?:^|(?<=\s))#.*")
_SERVER = re.compile(
    r"(?P<path>/)?(?<![\w.-])vllm[\"']?\s+serve\b"
    r"|(?P<module>-m\s+vllm\.entrypoints\.(?:openai\.api_server|launchers\.api_server|cli\.main))"
)
_CHANGES_PATH = re.compile(r"\bactivate\b|(?<!\w)PATH=(?![\"']?\$\{?PATH\b)|\b(?:uv|conda) run\b")
_LOOKUP = re.compile(r"(?:\$\(|`)\s*(?:which|command -v|type -[pP])\s+vllm\b[^)`\n]{0,40}[)`]")
# It stands for the path that such a lookup gives.
_FOUND = "<vllm>"
_KEYWORDS = frozenset(["if", "elif", "while", "until", "then", "else", "do", "!", "{", "exec"])
# These run that path, show it or test it, or give it to a variable.
_USES_AT_ONCE = re.compile(rf"{_FOUND}|python[\d.]*|echo|printf|test|\[\[?|export|local|readonly")


def starts_server(text: str) -> bool:
    """Whether shell text seems to start vLLM's server without the launcher."""
    return _find(text) is not None


def why_shim_is_passed(text: str) -> str | None:
    """Why shell text would start the server past the shim, if it would.

    The `vllm` shim on PATH catches only a bare `vllm`, and only while it stands first.
    """
    if (found := _find(text)) is None:
        return None
    if found["module"]:
        return "it is started by `python -m`"
    if found["path"]:
        return "it is started by its path"
    if _CHANGES_PATH.search(found.string, 0, found.start()):
        return "PATH is changed before it"
    return None


def why_shim_would_break(text: str) -> str | None:
    """Why a shim would break this script, if it would.

    A temporary shim is good only for being run, on this machine and by this script.
    """
    for command in re.split(r"[\n;&|(`]", _with_lookups_marked(text)):
        words = [word.strip("'\")") for word in command.split() if word not in _KEYWORDS]
        names = [word.rpartition("/")[2] for word in words if "=" not in word]
        if "vllm-up" in names:
            continue
        has_path = _FOUND in command
        sender = next((name for name in names if name in _TO_OTHER_NODE), None)
        if sender and (has_path or "vllm" in words):
            return f"{sender} may start it on another machine"
        is_kept = names and names[0] not in WRAPPERS and not _USES_AT_ONCE.fullmatch(names[0])
        if (has_path and is_kept) or f"{_FOUND}%" in command:
            return "the script needs the true path of `vllm`"
    return None


def _with_lookups_marked(text: str) -> str:
    """The text without comments, and with `_FOUND` for `$(which vllm)` and variables set to it."""
    text = _LOOKUP.sub(_FOUND, _COMMENT.sub("", text.replace("\\\n", " ")))
    holders = set(re.findall(rf"\b(\w+)=\S{{0,100}}{_FOUND}", text))
    return re.sub(r"\$\{?(\w+)\}?", lambda use: _FOUND if use[1] in holders else use[0], text)


def _find(text: str) -> re.Match[str] | None:
    text = _with_lookups_marked(text).replace(_FOUND, "vllm")
    for found in _SERVER.finditer(text):
        command = re.split(r"[\n;&|]", text[: found.start()][-1000:])[-1]
        if not re.search(r"\b(?:vllm-up|echo|printf|grep|pgrep|pkill)\s", command):
            return found
    return None

"""Programs that stand in front of `vllm serve`, and shell text that holds it. Pure."""

import re

# These run the rest of their line, on another machine or as another user.
DISTANT = frozenset(["srun", "mpirun", "mpiexec", "sudo", "runuser", "setpriv", "gosu", "su-exec"])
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
    r"(?<![\w.-])(?P<path>[^\s;&|()'\"=]*/)?vllm[\"']?\s+serve\b"
    r"|(?P<module>-m\s+vllm\.entrypoints\.(?:openai\.api_server|launchers\.api_server|cli\.main))"
)
_CHANGES_PATH = re.compile(r"\bactivate\b|(?<!\w)PATH=(?![\"']?\$\{?PATH\b)|\b(?:uv|conda) run\b")


def starts_server(text: str) -> bool:
    """Whether shell text seems to start vLLM's server without the launcher."""
    return _find(text) is not None


def why_shim_is_passed(text: str) -> str | None:
    """The `vllm` shim on PATH catches only a bare `vllm`, and only while it stands first."""
    if (found := _find(text)) is None:
        return None
    if found["module"]:
        return "it is started by `python -m`"
    if found["path"]:
        return "it is started by its path"
    return (
        "PATH is changed before it"
        if _CHANGES_PATH.search(found.string, 0, found.start())
        else None
    )


def _find(text: str) -> re.Match[str] | None:
    text = _COMMENT.sub("", text.replace("\\\n", " "))
    for found in _SERVER.finditer(text):
        command = re.split(r"[\n;&|]", text[: found.start()][-1000:])[-1]
        if not re.search(r"\b(?:vllm-up|echo|printf|grep|pgrep|pkill)\s", command):
            return found
    return None


def unsupervised(why: str, edit: str = "write `vllm-up` directly before that command") -> str:
    return f"this seems to start vLLM without the launcher, because {why}; {edit}"

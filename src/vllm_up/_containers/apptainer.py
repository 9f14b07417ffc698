"""Adds the launcher to an `apptainer exec` or `run` line."""

from collections.abc import Mapping, Sequence

from vllm_up._containers.client import ask, ask_switches, last_words
from vllm_up._containers.line import UncertainError, read_client, read_options, skip, word_at
from vllm_up._containers.rewrite import (
    FOLDER,
    LAUNCHER,
    Rewritten,
    launchers_place,
    require_shim_catches,
)
from vllm_up._situation import Change

_SWITCHES = frozenset(
    ["-d", "-q", "-s", "-v", "--debug", "--nocolor", "--quiet", "--silent", "--verbose"]
)
# Those of `exec` and `run`. The program's own --help has the rest.
_USUAL_SWITCHES = frozenset(
    [*(f"-{letter}" for letter in "Ccefhinpuw"), "--cleanenv", "--nv", "--rocm", "--writable"]
)
# With these, a trial run would ask the user, fetch the image twice, or start a shared instance.
_NOT_TRIED = ("--disable-cache", "--docker-login", "--passphrase", "--sharens")
_TRIAL = f"{LAUNCHER} --version && command -v vllm && {{ cat /.singularity.d/runscript || true; }}"


def find_verb(words: Sequence[str]) -> int | None:
    """Where `exec` or `run` stands in a line of Apptainer's. None for any other line."""
    _options, at = read_client(words, ("apptainer", "singularity"), _SWITCHES)
    return at if at and word_at(words, at) in ("exec", "run") else None


def rewrite_apptainer(
    words: Sequence[str],
    verb: int,
    folder: str,
    ours: Mapping[str, str],
    env: Mapping[str, str],
    *,
    may_run: bool,
) -> Rewritten:
    """The line with the launcher mounted, and nothing else.

    Apptainer shares the host's /dev/shm, and GPUs are the line's own business.
    """
    client, is_exec = words[:verb], words[verb] == "exec"
    listed = ask_switches(words[: verb + 1], env)
    options, end = read_options(words, verb + 1, listed | _USUAL_SWITCHES)
    at = skip(words, end, "--")
    if {"-h", "--help"} & dict(options).keys() or at >= len(words):
        return Rewritten(tuple(words))
    _require_new_mount(words[at], dict(options), env)
    command = list(words[at + 1 :])
    if is_exec and (place := launchers_place(command, 0)) is not None:
        command.insert(place, LAUNCHER)
    else:
        require_shim_catches(" ".join(command))
    # A variable's value is CSV here too.
    variables = {"PREPEND_PATH": _in_front(options, env), **ours}.items()
    added = [f'--env="{n}={v}"' if "," in v else f"--env={n}={v}" for n, v in variables]
    # Of two values for a variable the later counts.
    start = (*words[verb + 1 : end], f"--bind={folder}:{FOLDER}:ro", *added, *words[end : at + 1])
    if may_run:
        runscript = _try_launcher(
            (*client, "exec", *start), env, needs_shim=LAUNCHER not in command
        )
        if not is_exec:
            # That of an image from Docker has each word in quotes.
            require_shim_catches(runscript.replace('"', ""))
    change = Change("--bind", None, FOLDER, "the launcher and a `vllm` shim, first on PATH")
    return Rewritten((*client, words[verb], *start, *command), (change,))


def _require_new_mount(image: str, options: Mapping[str, str], env: Mapping[str, str]) -> None:
    if image.startswith("instance://"):
        raise UncertainError("a running instance takes no new mount; install the launcher in it")
    by_variable = env.get("APPTAINER_WRITABLE") or env.get("SINGULARITY_WRITABLE") or "false"
    if options.get("-w", options.get("--writable", by_variable)).lower() not in ("false", "0"):
        raise UncertainError("a writable image takes no new mount; install the launcher in it")
    if untried := [name for name in _NOT_TRIED if name in options]:
        raise UncertainError(f"with {untried[0]} the launcher cannot be tried in the image first")


def _in_front(options: Sequence[tuple[str, str]], env: Mapping[str, str]) -> str:
    """Our folder, and then what the user puts in front of the image's PATH."""
    if any(name == "--env" and "PREPEND_PATH=" in value for name, value in options):
        raise UncertainError("the line sets PREPEND_PATH, which the launcher's shim needs")
    own = env.get("APPTAINERENV_PREPEND_PATH") or env.get("SINGULARITYENV_PREPEND_PATH")
    return f"{FOLDER}:{own}" if own else FOLDER


def _try_launcher(start: Sequence[str], env: Mapping[str, str], *, needs_shim: bool) -> str:
    """Raises unless the launcher runs in the image. Returns the image's runscript."""
    # The first use of a URL fetches the image, and its progress is to be seen.
    if "://" in start[-1] and ask((*start, "/bin/sh", "-c", ":"), env, shown=True).returncode:
        raise UncertainError(f"no container of {start[-1]} could be started")
    done = ask((*start, "/bin/sh", "-c", _TRIAL if needs_shim else f"{LAUNCHER} --version"), env)
    if done.returncode:
        raise UncertainError(f"a trial run in {start[-1]} failed: {last_words(done)}")
    if needs_shim and f"{FOLDER}/vllm" not in done.stdout.splitlines():
        raise UncertainError("the launcher's shim would not be the first `vllm` on PATH")
    return done.stdout

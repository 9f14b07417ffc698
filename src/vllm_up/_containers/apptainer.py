"""Adds the launcher to an `apptainer exec` or `run` line. Pure."""

from collections.abc import Mapping, Sequence

from vllm_up._containers.line import read_client
from vllm_up._containers.rewrite import FOLDER, LAUNCHER, Rewritten
from vllm_up._request.invocation import find_server
from vllm_up._request.wrappers import unsupervised, why_shim_is_passed
from vllm_up._situation import Change

_SWITCHES = frozenset(
    ["-d", "-q", "-s", "-v", "--debug", "--nocolor", "--quiet", "--silent", "--verbose"]
)


def find_verb(words: Sequence[str]) -> int | None:
    """None if `words` are no such line."""
    _options, at = read_client(words, ("apptainer", "singularity"), _SWITCHES)
    return at if at and tuple(words[at : at + 1]) in (("exec",), ("run",)) else None


def rewrite_apptainer(
    words: Sequence[str], verb: int, folder: str, ours: Mapping[str, str]
) -> Rewritten:
    """Apptainer shares the host's /dev/shm, and GPUs are the line's own business."""
    rest = list(words[verb + 1 :])
    if {"-w", "--writable"}.intersection(rest[: find_server(rest)]):
        warning = unsupervised("a writable image takes no new mount", "install the launcher in it")
        return Rewritten(tuple(words), (), (), (), warning)
    # A variable's value is CSV here too.
    variables = {"PREPEND_PATH": FOLDER, **ours}.items()
    added = [f'--env="{n}={v}"' if "," in v else f"--env={n}={v}" for n, v in variables]
    why = None
    if words[verb] == "exec" and (at := find_server(rest)) and "vllm-up" not in rest[at - 1]:
        rest.insert(at, LAUNCHER)
    else:
        why = why_shim_is_passed(" ".join(rest))
    new = (*words[: verb + 1], f"--bind={folder}:{FOLDER}:ro", *added, *rest)
    change = Change("--bind", None, FOLDER, "the launcher and a `vllm` shim, first on PATH")
    return Rewritten(new, (change,), (), (), why and unsupervised(why))

"""What a row of the table of causes holds."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm_up._diagnosis.signature import Signature
from vllm_up._errors import EXIT_NO_RETRY
from vllm_up._situation import FailedAttempt


class Holds(enum.Enum):
    """What has to be as it was for a later launch to see that a remembered cause is still there."""

    LINE = "the line, vLLM and the kind of GPU"
    MEMORY = "also the free memory and the model's files"
    HOST = "also this boot and these GPUs"
    SHM = "also the free space in /dev/shm"
    FOLDER = "also the model's config, which only a folder shows in advance"
    # It can end where the launcher does not look: in a token, a network, a disk, a package.
    NEVER = "nothing shows it"


@dataclass(frozen=True)
class Cause:
    name: str
    summary: str
    signatures: tuple[Signature, ...]
    advice: str | Callable[[FailedAttempt], str]
    # Functions of `_policy/remedies/`, gentlest first. The last resorts come when none is left.
    remedies: tuple[str, ...] = ()
    last_resorts: tuple[str, ...] = ()
    # The surest remedy is all of them together, not the last.
    adds_up: bool = False
    # The command that failed may be run again, after this long at first and twice that each time.
    may_repeat: bool = False
    pause_s: float = 0
    # The details with which it ends by itself, so that whoever restarts the launcher should.
    passing: tuple[str, ...] = ()
    # The packages and the model's files are looked at after it.
    inspects: bool = False
    holds: Holds = Holds.LINE
    # A higher fraction helps, so a cap of the launcher's may have been the cause.
    wants_cache: bool = False
    # It is also how vLLM refuses a flag that the launcher added.
    may_be_our_flag: bool = False
    # A fork can fail so too, and so can compiled code that is damaged or stale.
    may_be_our_fork: bool = False
    may_be_kept_code: bool = False
    # Any program can fail so, with no vLLM involved.
    not_only_vllm: bool = False
    # It can end a server that has begun to listen. Other errors then are those of single requests.
    ends_a_server: bool = False
    # Once it serves, only a single request fails so, and the server goes on.
    of_requests: bool = False
    # None keeps vLLM's own.
    exit_code: int | None = EXIT_NO_RETRY
    # Rows that share a signature are told apart by its traceback, in the order of the table: by the
    # frames that are theirs alone, then by those that others run under too. Else by the phase.
    frames: tuple[str, ...] = ()
    outer_frames: tuple[str, ...] = ()
    phases: tuple[str, ...] = ()
    # Where no message is known, the frames of an error or a fatal signal still tell the cause.
    raised_in: tuple[str, ...] = ()
    signal: int | None = None


def cause(name: str, summary: str, *signatures: Signature, **traits: Any) -> Cause:
    return Cause(name, summary, signatures, **traits)

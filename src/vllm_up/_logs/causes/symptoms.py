"""How a cause shows in a log."""

from dataclasses import dataclass

from vllm_up._logs.signature import Signature
from vllm_up._situation import Cause


@dataclass(frozen=True)
class Symptoms:
    cause: Cause
    signatures: tuple[Signature, ...] = ()
    # It can end a server that has begun to listen. Other errors then are those of single requests.
    ends_a_server: bool = False
    # Once it serves, only a single request fails so, and the server goes on.
    of_requests: bool = False
    # Rows that share a signature are told apart by its traceback, in the order of the table: by the
    # frames that are theirs alone, then by those that others run under too. Else by the phase.
    frames: tuple[str, ...] = ()
    outer_frames: tuple[str, ...] = ()
    phases: tuple[str, ...] = ()
    # Where no message is known, the frames of an error or a fatal signal still tell the cause.
    raised_in: tuple[str, ...] = ()
    signal: int | None = None

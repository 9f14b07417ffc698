"""Threads, and the rule that a fault in our own code costs one feature and never the server."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from vllm_up._errors import StoppedError


class _Faults:
    """Where faults are reported, and which have been. The process has one, as it has one stderr."""

    def __init__(self) -> None:
        self.warn: Callable[[str], None] = lambda _message: None
        self.reported: set[str] = set()


_faults = _Faults()


def report_faults_to(warn: Callable[[str], None]) -> None:
    _faults.warn, _faults.reported = warn, set()


@contextlib.contextmanager
def contained(feature: str) -> Iterator[None]:
    """Ends a block at its fault, with one warning for each feature. A stop is no fault."""
    try:
        yield
    except StoppedError:
        raise
    except Exception as error:  # noqa: BLE001
        if feature not in _faults.reported:
            _faults.reported.add(feature)
            # The fault may be in the reporting itself.
            with contextlib.suppress(Exception):
                fault = describe_fault(error)
                _faults.warn(f"{feature} met a bug in the launcher ({fault}); vLLM goes on")


def start_thread(feature: str, work: Callable[[], object]) -> threading.Thread:
    """Runs `work` beside the caller. A loop that has to outlast a fault contains each round too."""

    def run() -> None:
        with contained(feature):
            work()

    thread = threading.Thread(target=run, name=feature, daemon=True)
    thread.start()
    return thread


def describe_fault(error: Exception) -> str:
    """An error's type and place. Its message is left out, since it may quote a prompt or a key."""
    trace, place = error.__traceback__, ""
    while trace:
        file = trace.tb_frame.f_code.co_filename.rpartition("/")[2]
        place = f" at {file}:{trace.tb_lineno}"
        trace = trace.tb_next
    return f"{type(error).__name__}{place}"

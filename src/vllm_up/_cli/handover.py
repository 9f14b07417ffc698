"""Replaces the launcher by another program, as an image's entrypoint must."""

import os
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

from vllm_up._errors import SpawnError
from vllm_up._state.status import HANDED_OVER, StatusFile


def hand_over(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    StatusFile(env).update(state="ready", phase=HANDED_OVER)
    replace_by(command, env)


def replace_by(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    # Python ignores these, and a program inherits what is ignored.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        raise SpawnError(command[0], error) from None

"""The launcher's side of the early download. `_hook/vllm_up_download.py` is the other."""

import contextlib
import json
import subprocess
from collections.abc import Mapping
from pathlib import Path

from vllm_up._helper import hook_command

_END_TIMEOUT_S = 0.5


class Download:
    def __init__(self, python: str, env: Mapping[str, str], job: Mapping[str, str | None]) -> None:
        """Asks the Hub which files there are to take. Raises OSError."""
        self._process = subprocess.Popen(
            hook_command(python, "vllm_up_download", head=str(Path(python).parent)),
            env=env,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.pid = self._process.pid
        # Not as an argument, since it may hold a token.
        self._tell(json.dumps(job))

    def answer(self) -> dict[str, int]:
        """Waits for `total_bytes` of those files, or `is_gated`. Empty if the Hub has not told."""
        with contextlib.suppress(OSError, ValueError):
            if output := self._process.stdout:
                with output:
                    return dict(json.loads(output.readline()))
        return {}

    def go_on(self) -> None:
        self._tell("")

    def end(self) -> None:
        """Afterwards it holds none of the client's locks."""
        if self._process.stdin:
            self._process.stdin.close()
        try:
            self._process.wait(_END_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _tell(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            if self._process.stdin:
                self._process.stdin.write(f"{line}\n".encode())

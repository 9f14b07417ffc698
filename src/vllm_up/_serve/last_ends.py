"""Hands the last death and failed start on to the next launcher, whose scraper then sees them.

A launcher exits as soon as its server has ended, which is before any scrape. No plan goes by this.
"""

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from vllm_up._files import remove_older, write_atomically
from vllm_up._request.folders import state_folder
from vllm_up._request.request import Request
from vllm_up._serve.status import LastEnd, StatusFile
from vllm_up._store import stored

_NAME = r"vllm-up\.[0-9a-f]{16}\.ends"
_LIFE_S = 7 * 24 * 3600


@dataclass(frozen=True)
class _Ends:
    last_death: LastEnd | None = None
    last_failed_start: LastEnd | None = None


class LastEnds:
    """Those of one target of a scraper: a host's name and a status port."""

    def __init__(self, request: Request, status: StatusFile) -> None:
        target = f"{os.uname().nodename} {request.options.status_port}"
        digest = hashlib.sha256(os.fsencode(target)).hexdigest()[:16]
        # A pod's /dev/shm outlasts its containers, and goes with it. It may have no volume.
        in_pod = "KUBERNETES_SERVICE_HOST" in request.env
        folder = Path("/dev/shm") if in_pod else state_folder(request)
        self._path, self._status, self._known = folder / f"vllm-up.{digest}.ends", status, _Ends()

    def load(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._known = known = stored.from_json(_Ends, stored.read_json(self._path))
            now = vars(self._present())
            self._status.update(**{name: now[name] or end for name, end in vars(known).items()})

    def save(self) -> None:
        if (ends := self._present()) == self._known:
            return
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, json.dumps({"format": 1, **stored.to_json(ends)}))
            remove_older(self._path.parent, _NAME, rb'\{"format": 1, .*', _LIFE_S)

    def _present(self) -> _Ends:
        return _Ends(self._status.current.last_death, self._status.current.last_failed_start)

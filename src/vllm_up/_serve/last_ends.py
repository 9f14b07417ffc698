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
        self._path, self._status = folder / f"vllm-up.{digest}.ends", status

    def load(self) -> None:
        known, own = self._read(), self._status.current
        self._status.update(
            **{name: end for name, end in vars(known).items() if end and not getattr(own, name)}
        )

    def save(self) -> None:
        """It reads the file again, since a start may fail before `load` is done."""
        if (ends := self._with_own(known := self._read())) == known:
            return
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, json.dumps({"format": 1, **stored.to_json(ends)}))
            remove_older(self._path.parent, _NAME, rb'\{"format": 1, .*', _LIFE_S)

    def _read(self) -> _Ends:
        with contextlib.suppress(OSError, ValueError):
            return stored.from_json(_Ends, stored.read_json(self._path))
        return _Ends()

    def _with_own(self, known: _Ends) -> _Ends:
        own = self._status.current
        return _Ends(
            own.last_death or known.last_death, own.last_failed_start or known.last_failed_start
        )

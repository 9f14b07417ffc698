"""Who holds how much of the simulated GPU's memory. The fake driver reads the same files.

Each engine has a file in `held/`: "bytes gpus linger_ms". It counts while its engine has it locked,
and for linger_ms after it was last touched.
"""

import fcntl
import json
import os
import time


class Entry:
    def __init__(self, folder, linger_s):
        self._folder, self._linger_ms = folder, int(linger_s * 1000)
        self.path = folder / "held" / os.urandom(16).hex()
        self._fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(self._fd, fcntl.LOCK_EX)

    def write(self, size, gpus):
        os.pwrite(self._fd, f"{int(size):20} {gpus:2} {self._linger_ms:12}".encode(), 0)
        show_meminfo(self._folder)

    def touch(self):
        os.utime(self._fd)


def held_bytes(folder, but=None):
    return sum(_size(path) for path in (folder / "held").iterdir() if path != but)


def show_meminfo(folder):
    """Brings a board's /proc/meminfo up to date, and notes the least that was ever available."""
    if not (folder / "board.json").exists():
        return
    board = json.loads((folder / "board.json").read_text())
    with (folder / "meminfo").open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        available = max(0, board["available"] - held_bytes(folder))
        sizes = {
            "MemTotal": board["total"],
            "MemFree": max(0, available - board["page_cache"]),
            "MemAvailable": available,
            "AnonPages": board["total"] - board["available"] - board["unowned"],
            **board["more"],
        }
        # In place and always as long, since it is mounted and may be read at any moment.
        file.write("".join(f"{name}: {size // 1024:12} kB\n" for name, size in sizes.items()))
        file.flush()
        least = folder / "least"
        if not least.exists() or available < int(least.read_text() or 1 << 60):
            least.write_text(str(available))


def _size(path):
    try:
        with path.open() as file:
            size, _gpus, linger_ms = map(int, file.read().split())
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return size
            return size if time.time() - path.stat().st_mtime < linger_ms / 1000 else 0
    except (OSError, ValueError):
        return 0

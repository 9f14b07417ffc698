"""A message ring: a sparse file on the real /dev/shm, which fills only as it is used."""

import os


class ShmRingBuffer:
    def __init__(self, n_reader, max_chunk_bytes, max_chunks, name=None):
        self.size = (max_chunk_bytes + 1 + n_reader) * max_chunks
        self._fd = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR)

    def fill(self):
        os.posix_fallocate(self._fd, 0, self.size)

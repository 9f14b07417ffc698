"""NCCL's use of /dev/shm on GPUs without P2P. It really takes the space, on a real tmpfs."""

import os
import signal
import sys
from importlib.metadata import version

MIB = 1 << 20
COMMUNICATORS = 3
POOL_MIB = {18: 4, 20: 5.5, 21: 7, 26: 31.5, 27: 31.5}


def connect(ranks, release, has_cumem_host):
    minor = int(version("nvidia-nccl-cu12").split(".")[1])
    eager = minor <= 21 or (0, 4, 3) <= release <= (0, 10, 1)
    buffer = int(os.environ.get("NCCL_BUFFSIZE", 4 * MIB)) + 4_915_200 + 524_288 + 4096
    channels = min(2, int(os.environ.get("NCCL_MAX_NCHANNELS", "2")))
    pools = POOL_MIB[minor] * MIB * ranks
    if has_cumem_host and not eager and os.environ.get("NCCL_CUMEM_HOST_ENABLE") != "0":
        return
    if os.environ.get("NCCL_SHM_DISABLE") == "1":
        need = pools
    elif eager:
        need = buffer * channels * (2 if ranks == 2 else 2 * ranks - 1) + pools
    else:
        need = buffer * channels * ranks
    fd = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR)
    try:
        os.posix_fallocate(fd, 0, int(need * COMMUNICATORS))
    except OSError:
        if minor > 18:
            print("NCCL WARN Error: failed to extend /dev/shm/nccl-Ab12Cd to 9637892 bytes")
            raise RuntimeError("NCCL error: unhandled system error") from None
        print("*** SIGBUS received at time=1700000000 on cpu 3 ***", file=sys.stderr)
        print("PC: @ 0x7f0000001a37 (unknown) ncclShmOpen()", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGBUS)

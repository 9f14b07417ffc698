"""What the probes found. An unknown reading is None, never zero."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_up._units import show_bytes

# Marks a field that is never written to a file, nor read from one: it tells of other people.
_UNSTORED = {"is_stored": False}


@dataclass(frozen=True)
class Holder:
    """A process on a GPU. Its id may be of another PID namespace, so it is for messages only."""

    pid: int
    used_bytes: int | None = None
    # Known only where the id surely means that process here.
    owner: str | None = field(default=None, metadata=_UNSTORED)
    command: str | None = field(default=None, metadata=_UNSTORED)
    # The id of the launcher whose server it is a part of.
    launcher: int | None = field(default=None, metadata=_UNSTORED)

    def __str__(self) -> str:
        who = ": ".join(filter(None, (self.owner, self.command)))
        size = show_bytes(self.used_bytes) if self.used_bytes else None
        facts = ", ".join(filter(None, (size, who)))
        return f"process {self.pid} ({facts})" if facts else f"process {self.pid}"


@dataclass(frozen=True)
class Server:
    """Another server that a launcher runs on this machine."""

    model: str
    address: str | None = None
    # Its launcher's id, or None where that cannot be seen from this container.
    pid: int | None = None
    used_bytes: int | None = None
    # Only if it differs from ours, as a container's may.
    hostname: str | None = None
    # Its `--up-requests` or `--up-memory`, with the value.
    limit: str | None = None
    in_container: bool = False

    def __str__(self) -> str:
        facts = (
            f"pid {self.pid}" if self.pid else "outside this container",
            "in a container" if self.pid and self.in_container else None,
            self.hostname and f"hostname {self.hostname}",
            show_bytes(self.used_bytes) if self.used_bytes else None,
        )
        where = f" on {self.address}" if self.address else ""
        return f"the vllm-up server {self.model}{where} ({', '.join(filter(None, facts))})"


@dataclass(frozen=True)
class Gpu:
    """A GPU or MIG slice. An integrated one has no memory of its own: see `Machine.ram`."""

    name: str
    # The total that CUDA reports and that vLLM multiplies its fraction by.
    total_bytes: int | None = None
    free_bytes: int | None = None
    integrated: bool = False
    capability: tuple[int, int] | None = None
    uuid: str | None = None
    vendor: str = "nvidia"
    # None where the driver does not tell. In a container it may list none although there are some.
    holders: tuple[Holder, ...] | None = None
    # Its number in PCI order, where that is the same to the driver and to CUDA.
    index: int | None = None
    # Those of ours that use it, whether or not the driver lists their processes.
    servers: tuple[Server, ...] = field(default=(), metadata=_UNSTORED)


@dataclass(frozen=True)
class Ram:
    total_bytes: int
    # MemFree, which counts the page cache as used, and MemAvailable, which does not.
    free_bytes: int
    available_bytes: int
    # What the kernel lists as in use by processes and by itself.
    listed_bytes: int | None = None


@dataclass(frozen=True)
class Cgroup:
    """The tightest memory limit above this process."""

    limit_bytes: int
    used_bytes: int
    reclaimable_bytes: int
    # vLLM reads only the top of /sys/fs/cgroup, which is where a container finds its own limit.
    at_top: bool

    @property
    def headroom_bytes(self) -> int:
        return max(0, self.limit_bytes - self.used_bytes + self.reclaimable_bytes)


@dataclass(frozen=True)
class Shm:
    total_bytes: int
    free_bytes: int
    # The engine may be given a tmpfs of its own in its place.
    replaceable: bool = False


@dataclass(frozen=True)
class Machine:
    # The GPUs that CUDA shows to vLLM, in CUDA's order.
    gpus: tuple[Gpu, ...] = ()
    ram: Ram | None = None
    # The NUMA nodes that this process may allocate from.
    nodes: tuple[Ram, ...] = ()
    cgroup: Cgroup | None = None
    shm: Shm | None = None
    cpus: int | None = None
    wsl: bool = False
    # Whether the driver lets the first two GPUs read each other's memory.
    peer_access: bool | None = None
    warnings: tuple[str, ...] = ()
    # The newest CUDA that the driver runs.
    driver_cuda: tuple[int, ...] | None = None
    # The CUDA toolkit's assembler, and this user's id if /etc/passwd has no name for it.
    ptxas: str | None = None
    nameless_uid: int | None = None


@dataclass(frozen=True)
class Vendor:
    name: str
    # What stands in the version of a vLLM or a torch that is built for it alone, if anything.
    build_tag: str | None
    # Reads the GPUs that vLLM will see, from the environment, `--device-ids` and the root. It
    # gives a machine with nothing else filled in, or None where there is no such GPU.
    read: Callable[[Mapping[str, str], str | None, Path], Machine | None]
    # The command that shows its GPUs, and what to check where it shows none.
    tool: str
    advice: str
    # A pattern for its device files, and what gives a container its GPUs, by `docker info`.
    devices: str
    docker_options: Callable[[Sequence[Gpu], Mapping[str, Any]], tuple[str, ...]]


@dataclass(frozen=True)
class Problem:
    """Something that a look at the machine has found."""

    # A fixed word, for programs.
    name: str
    problem: str
    fix: str
    # The package or file that it is about.
    subject: str = ""

    def __str__(self) -> str:
        return f"{self.problem}: {self.fix}"

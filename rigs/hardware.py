"""The simulated GPUs, boards and models. Capacities are those of public `nvidia-smi` output."""

from dataclasses import dataclass, replace

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@dataclass(frozen=True)
class Card:
    name: str
    total_mib: int
    reserved_mib: int
    capability: tuple
    used_gib: float = 0
    kind: str = "card"
    parent: int = -1

    def using(self, gib):
        return replace(self, used_gib=gib)

    @property
    def total(self):
        return (self.total_mib - self.reserved_mib) * MIB

    @property
    def free(self):
        return self.total - int(self.used_gib * GIB)


@dataclass(frozen=True)
class Board:
    """A machine with unified memory."""

    name: str
    capability: tuple
    total_gib: float
    available_gib: float
    # What vLLM's own processes take before its check.
    outside_gib: float
    page_cache_gib: float = 0

    @property
    def card(self):
        return Card(self.name, 0, 0, self.capability, kind="integrated")


T4 = Card("Tesla T4", 15360, 388, (7, 5))
L4 = Card("NVIDIA L4", 23034, 455, (8, 9))
RTX_4090 = Card("NVIDIA GeForce RTX 4090", 24564, 483, (8, 9))
A6000 = Card("NVIDIA RTX A6000", 46068, 560, (8, 6))
A100 = Card("NVIDIA A100-SXM4-80GB", 81920, 869, (8, 0))
H100 = Card("NVIDIA H100 80GB HBM3", 81559, 440, (9, 0))
THOR = Board("NVIDIA Thor", (11, 0), 122.82, 83.29, 3, page_cache_gib=50)
SPARK = Board("NVIDIA GB10", (12, 1), 121.69, 113.07, 3, page_cache_gib=40)
ORIN_NANO = Board("Orin (nvgpu)", (8, 7), 7.44, 6.3, 1.3, page_cache_gib=2)


def model(weights_gib, token_kib, context, peak_gib=1.0, graphs_gib=1.0, **more):
    """`sampler` and `state` are bytes for each sequence; `encoder` is weights for media."""
    plain = {"heads": 32, "sampler": 0, "state": 0, "encoder": 0, "media_tokens": 0}
    assert set(more) <= set(plain)
    return {
        **plain,
        **more,
        "weights": int(weights_gib * GIB),
        "token_bytes": int(token_kib * KIB),
        "context": context,
        "peak": int(peak_gib * GIB),
        "graphs": int(graphs_gib * GIB),
    }


SMALL = model(3, 32, 32768)
LLAMA_8B = model(15, 128, 131072)
MIXTRAL_AWQ = model(22.9, 128, 32768, peak_gib=2.4)
GEMMA_31B = model(31, 48, 262144, peak_gib=2.5, graphs_gib=2)

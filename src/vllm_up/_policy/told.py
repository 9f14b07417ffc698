"""The figures that the engine's processes have reported during an attempt."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

Figures = Mapping[str, float]

# Of these the largest over all ranks counts. Of the others it is the least.
_LARGEST = ("peak_gib", "graphs_gib", "overrun_gib", "layers", "request_gib", "no_batch_fits")


@dataclass(frozen=True)
class Told:
    by_process: Mapping[int, Figures] = field(default_factory=dict)
    # The free bytes that each worker has seen, each time that it was asked to look again.
    looks: Mapping[int, tuple[float, ...]] = field(default_factory=dict)

    def adding(self, pid: int, figures: Figures) -> "Told":
        own = {**self.by_process.get(pid, {}), **figures}
        return replace(self, by_process={**self.by_process, pid: own})

    @property
    def workers(self) -> list[Figures]:
        return [figures for figures in self.by_process.values() if "device_gib" in figures]

    @property
    def figures(self) -> dict[str, float]:
        """Those of the whole engine, which its tightest rank limits."""
        merged: dict[str, float] = {}
        for figures in self.by_process.values():
            for name, value in figures.items():
                choose = max if name.endswith(_LARGEST) else min
                merged[name] = choose(value, merged.get(name, value))
        if self.workers:
            fullest = min(self.workers, key=lambda it: it["start_free_gib"] / it["device_gib"])
            merged |= {name: fullest[name] for name in ("start_free_gib", "device_gib")}
        return merged

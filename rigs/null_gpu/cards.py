"""The cards that can be emulated, and the variables that put a process on them."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from rigs import hardware
from rigs.hardware import GIB, MIB, Board, Card


@dataclass(frozen=True)
class Gpu:
    card: Card
    # A guess at what a CUDA context takes.
    context_mib: int
    multiprocessors: int

    @property
    def is_unified(self) -> bool:
        return self.card.kind == "integrated"


def card_of(board: Board) -> Card:
    total_mib = round(board.total_gib * GIB / MIB)
    return replace(board.card, total_mib=total_mib, used_gib=board.total_gib - board.available_gib)


GPUS = {
    "t4": Gpu(hardware.T4, 102, 40),
    "l4": Gpu(hardware.L4, 186, 58),
    "4090": Gpu(hardware.RTX_4090, 386, 128),
    "a100": Gpu(hardware.A100, 416, 108),
    "h100": Gpu(hardware.H100, 520, 132),
    "thor": Gpu(card_of(hardware.THOR), 200, 20),
    "spark": Gpu(card_of(hardware.SPARK), 200, 48),
    "orin-nano": Gpu(card_of(hardware.ORIN_NANO), 200, 8),
}


def plug(ledger: Path, gpu: Gpu, count: int) -> None:
    """Lists the cards in the ledger, as src/core.c reads them."""
    card = gpu.card
    sizes = (card.total_mib, card.reserved_mib, round(card.used_gib * GIB / MIB), gpu.context_mib)
    columns = (card.name, *sizes, *card.capability, gpu.multiprocessors, int(gpu.is_unified))
    (ledger / "held").mkdir(parents=True, exist_ok=True)
    text = ("|".join(map(str, columns)) + "\n") * count
    if not (ledger / "gpus").exists():
        (ledger / "gpus").write_text(text)
    elif (ledger / "gpus").read_text() != text:
        raise ValueError(f"{ledger} is the ledger of other cards")


def variables(environment: Path, ledger: Path) -> dict[str, str]:
    """This process's variables, with the environment's vLLM and the ledger's cards."""
    libraries = environment / "emulator"
    # Where it finds nvcc, FlashInfer would build its sampler.
    env = {"VLLM_USE_FLASHINFER_SAMPLER": "0", **os.environ, "NULLGPU_DIR": str(ledger)}
    preloaded = [str(libraries / name) for name in (libraries / "preload").read_text().split()]
    for name, first in (
        ("PATH", str(environment / "bin")),
        ("LD_LIBRARY_PATH", str(libraries)),
        ("LD_PRELOAD", ":".join(preloaded)),
    ):
        env[name] = f"{first}:{env[name]}" if env.get(name) else first
    # Triton looks for the driver in ldconfig's cache.
    env["TRITON_LIBCUDA_PATH"] = str(libraries)
    if (cute := libraries / "libnullgpu-cute.so").exists():
        env["CUTE_DSL_LIBS"] = str(cute)
    return env

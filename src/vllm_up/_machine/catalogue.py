"""Common GPUs by name, for planning without one. Each figure has its source."""

import re
from dataclasses import dataclass

from vllm_up._machine.readings import Gpu, Machine, Ram
from vllm_up._units import GIB, MIB

# A data sheet's GB are GiB, of which ECC and the driver keep a part: 8% of an L4, 1% of an H100.
_GDDR, _HBM = 0.92, 0.97
_SHEET = "the maker's data sheet, less {:.0%}"

_MAX_COUNT = 64


@dataclass(frozen=True)
class Card:
    name: str
    title: str
    # The total that CUDA or HIP reports. On a board, all RAM, and what an idle one has available.
    total_gib: float
    capability: tuple[int, int] | None
    source: str
    available_gib: float | None = None
    # How many can serve one model.
    most: int = _MAX_COUNT

    def machine(self, count: int = 1) -> Machine:
        """An idle machine with that many. Each board is a machine of its own."""
        total = int(self.total_gib * GIB) // MIB * MIB
        if self.available_gib:
            ram = Ram(total, int(self.available_gib * GIB), int(self.available_gib * GIB))
            return Machine((Gpu(self.title, integrated=True, capability=self.capability),), ram)
        vendor = "nvidia" if self.capability else "amd"
        return Machine(
            (Gpu(self.title, total, total, False, self.capability, vendor=vendor),) * count
        )


def _by_sheet(
    name: str, title: str, gb: float, share: float, capability: tuple[int, int] | None
) -> Card:
    return Card(
        name, title, round(gb * share, 1), capability, f"{gb:g} GB by {_SHEET.format(1 - share)}"
    )


_TELEGRAF = "`nvidia-smi` output in Telegraf's samples"
_LOGS = "CUDA's total in public logs"
CARDS = (
    Card("t4", "Tesla T4", 14.62, (7, 5), _TELEGRAF),
    Card("l4", "NVIDIA L4", 22.05, (8, 9), "pytorch/pytorch issue 175666"),
    Card("a10g", "NVIDIA A10G", 22.06, (8, 6), _TELEGRAF),
    Card(
        "3090", "NVIDIA GeForce RTX 3090", 23.56, (8, 6), "vllm-project/vllm issue 16343, club-3090"
    ),
    Card("4090", "NVIDIA GeForce RTX 4090", 23.52, (8, 9), "vllm-project/vllm issue 7553"),
    Card(
        "5090", "NVIDIA GeForce RTX 5090", 31.36, (12, 0), "club-3090, TrajectoryCrafter issue 20"
    ),
    Card("a100-40gb", "NVIDIA A100-SXM4-40GB", 39.49, (8, 0), _LOGS),
    _by_sheet("a40", "NVIDIA A40", 48, _GDDR, (8, 6)),
    Card("a6000", "NVIDIA RTX A6000", 44.43, (8, 6), f"{_LOGS}; 47.43 without ECC"),
    Card("l40", "NVIDIA L40", 44.39, (8, 9), "Qi-Zhangyang/GPT4Scene-and-VLN-R1 issue 49"),
    _by_sheet("l40s", "NVIDIA L40S", 48, _GDDR, (8, 9)),
    Card("a100", "NVIDIA A100-SXM4-80GB", 79.15, (8, 0), _TELEGRAF),
    Card("h100", "NVIDIA H100 80GB HBM3", 79.22, (9, 0), "vllm-project/vllm issue 55169"),
    Card("rtx-pro-6000", "NVIDIA RTX PRO 6000 Blackwell", 94.97, (12, 0), _LOGS),
    # Its name counts the CPU's RAM, which vLLM does not use.
    Card("gh200", "NVIDIA GH200 480GB", 95.0, (9, 0), "a benchmark in mredenti/PowerCapping"),
    Card("h200", "NVIDIA H200", 139.7, (9, 0), _LOGS),
    _by_sheet("b200", "NVIDIA B200", 180, _HBM, (10, 0)),
    Card("b300", "NVIDIA B300 SXM6 AC", 267.69, (10, 3), _LOGS),
    _by_sheet("7900xtx", "AMD Radeon RX 7900 XTX", 24, _HBM, None),
    Card("mi300x", "AMD Instinct MI300X", 191.98, None, "AMD SMI's unit tests"),
    _by_sheet("mi325x", "AMD Instinct MI325X", 256, _HBM, None),
    _by_sheet("mi355x", "AMD Instinct MI355X", 288, _HBM, None),
    Card("orin-nano", "Orin Nano", 7.44, (8, 7), "ODS issue 1479; 85% taken as available", 6.3, 1),
    Card("agx-orin", "AGX Orin", 61.4, (8, 7), "ollama/ollama issue 3406", 51.6, 1),
    Card("thor", "NVIDIA Thor", 122.82, (11, 0), "a user's log; 93% taken as available", 114.2, 1),
    # Two are joined by a cable, and more by a switch.
    Card("spark", "NVIDIA GB10", 121.69, (12, 1), "XuehaiPan/nvitop issue 208", 113.07, 8),
)
_ALIASES = {
    "a10": "a10g",
    "a10080gb": "a100",
    "gb10": "spark",
    "dgxspark": "spark",
    "orin": "agx-orin",
}


def find_card(text: str) -> tuple[Card, int] | None:
    """The card of this name, and how many. `h100`, `2xL4`, `RTX 4090` and `24G` are understood."""
    found = re.fullmatch(r"(?:([1-9]\d?)x)?(?:nvidia|amd|jetson)?(.+)", _squeezed(text))
    if not found:
        return None
    count, name = int(found[1] or 1), _squeezed(_ALIASES.get(found[2], found[2]))
    names = (name, name.removeprefix("rtx"), name.removeprefix("agx"))
    card = next((card for card in CARDS if _squeezed(card.name) in names), _of_size(name))
    return (card, count) if card and count <= card.most else None


def _of_size(name: str) -> Card | None:
    """An NVIDIA card that is sold with this much memory."""
    if not (found := re.fullmatch(r"([1-9]\d{0,3}(?:\.\d{1,2})?)g(?:i?b|i)?", name)):
        return None
    gb = float(found[1])
    return _by_sheet(name, f"a card of {gb:g} GB", gb, _GDDR if gb <= 48 else _HBM, (8, 9))


def _squeezed(text: str) -> str:
    return re.sub(r"[\s_-]", "", text.lower())

"""NVIDIA's GPUs, from the driver's answer to a helper process."""

import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_up._errors import ProbeError
from vllm_up._helper import ask, module_command
from vllm_up._machine.host import is_jetson, is_wsl
from vllm_up._machine.readings import Gpu, Holder, Machine, Vendor

Device = Mapping[str, Any]

ORIN, THOR, SPARK = (8, 7), (11, 0), (12, 1)
# Grace Hopper is not one: it has its own memory, which NVML reports.
_INTEGRATED_CAPABILITIES = (ORIN, THOR, SPARK)
_INTEGRATED_NAME = re.compile(r"\b(?:Orin|Thor|GB10)\b")
_P2P_OK = 0
# Without persistence mode the driver sets up each GPU anew, which can take a second or two apiece.
_DRIVER_TIMEOUT_S = 20.0
DRIVER_PROBE = "vllm_up._machine.vendors.nvidia_driver"


def _read(env: Mapping[str, str], device_ids: str | None, root: Path) -> Machine:
    try:
        answer = ask(module_command(DRIVER_PROBE), timeout_s=_DRIVER_TIMEOUT_S)
    except ProbeError as error:
        answer = {"nvml": [], "cuda": None, "problem": f"the driver probe {error}"}
    cards: list[Device] = answer["nvml"]
    if all(cards):
        cards = [{**card, "index": index} for index, card in enumerate(cards)]
    listed = env.get("CUDA_VISIBLE_DEVICES")
    warnings = []
    if answer["cuda"]:
        seen = [_join(device, cards) for device in answer["cuda"]]
    else:
        if not cards and is_jetson(root):
            cards = [{"name": "Jetson", "integrated": True}]
        seen = _listed(cards, listed)
        mixed = len({card["name"] for card in cards if card}) > 1
        by_uuid = (listed or "").startswith(("GPU-", "MIG-"))
        if mixed and not by_uuid and env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            warnings.append(
                "the GPUs differ and CUDA did not tell its order, so they are taken in PCI order; "
                "set CUDA_DEVICE_ORDER=PCI_BUS_ID to be sure"
            )
    if device_ids:
        # Without CUDA_VISIBLE_DEVICES, vLLM takes these for NVML's indices.
        seen = _listed(seen if listed else cards, device_ids)
    gpus = tuple(_gpu(device, wsl=is_wsl(root)) for device in seen)
    if not gpus:
        why = answer["problem"] or ("none is visible" if cards else "the driver lists none")
        warnings.append(f"no NVIDIA GPU was found ({why}), so no memory is measured")
    elif any(gpu.free_bytes is None and not gpu.integrated for gpu in gpus):
        warnings.append("the driver did not tell the free memory of every GPU")
    # 12080 is 12.8.
    version = divmod(number // 10, 100) if (number := answer.get("version")) else None
    peer_access = _peer_access(seen, cards)
    return Machine(gpus, peer_access=peer_access, warnings=tuple(warnings), driver_cuda=version)


def _with_slices(cards: list[Device]) -> list[Device]:
    slices = [
        {**part, "name": part["name"] or card["name"], "capability": card["capability"]}
        for card in cards
        for part in card.get("slices", ())
    ]
    return [*cards, *slices]


def _join(cuda: Device, cards: list[Device]) -> Device:
    """A CUDA device, with NVML's figures for it."""
    for device in _with_slices(cards):
        if (device.get("uuid") or "").lower().endswith(cuda["uuid"]):
            return {**_first_slice(device), "integrated": cuda["integrated"]}
    return cuda


def _first_slice(device: Device) -> Device:
    # A process uses one slice: the first, unless another is named.
    return _with_slices([device])[1] if device.get("slices") else device


def _listed(cards: list[Device], listed: str | None) -> list[Device]:
    """The devices that CUDA_VISIBLE_DEVICES names. The list ends at its first invalid entry."""
    # A card that NVML counts but may not open is not one that CUDA counts.
    cards = [card for card in cards if card]
    if listed is None:
        # Where any card is partitioned, CUDA shows one slice and nothing else.
        partitioned = [card for card in cards if card.get("slices")]
        return [_first_slice(partitioned[0])] if partitioned else cards
    chosen: list[Device] = []
    for entry in listed.split(","):
        device = _named(cards, entry.strip())
        if device is None:
            break
        if any(device is earlier for earlier in chosen):
            return []
        chosen.append(device)
    return [_first_slice(device) for device in chosen]


def _named(cards: list[Device], entry: str) -> Device | None:
    if entry.startswith("MIG-GPU-"):
        # The old form names a slice by instance numbers, which only libcuda resolves.
        return {"name": "MIG slice"}
    if entry.startswith(("GPU-", "MIG-")):
        matches = [d for d in _with_slices(cards) if (d.get("uuid") or "").startswith(entry)]
        return matches[0] if len(matches) == 1 else None
    index = re.match(r"\+?\d{1,4}", entry)
    return cards[int(index[0])] if index and int(index[0]) < len(cards) else None


def _gpu(device: Device, *, wsl: bool) -> Gpu:
    name = device.get("name") or "GPU"
    numbers = device.get("capability")
    capability = (numbers[0], numbers[1]) if numbers else None
    integrated = device.get("integrated")
    if integrated is None:
        integrated = (
            capability in _INTEGRATED_CAPABILITIES
            or _INTEGRATED_NAME.search(name) is not None
            or device.get("no_own_memory", False)
        )
    listed = device.get("holders")
    holders = None if listed is None else tuple(Holder(pid, used) for pid, used in listed)
    gpu = Gpu(
        name,
        capability=capability,
        uuid=device.get("uuid"),
        holders=holders,
        index=device.get("index"),
    )
    # Under WSL the guest's RAM says nothing about what CUDA can allocate.
    if integrated and not wsl:
        return replace(gpu, integrated=True)
    if not device.get("total"):
        return gpu
    total = device["total"] - (0 if wsl else device["reserved"])
    return replace(gpu, total_bytes=total, free_bytes=device["free"])


def _peer_access(seen: list[Device], cards: list[Device]) -> bool | None:
    uuids = [card.get("uuid") for card in cards]
    if len(seen) < 2 or "p2p" not in seen[0] or seen[1].get("uuid") not in uuids:
        return None
    status = seen[0]["p2p"][uuids.index(seen[1].get("uuid"))]
    return None if status is None else bool(status == _P2P_OK)


def _docker_options(gpus: Sequence[Gpu], info: Mapping[str, Any]) -> tuple[str, ...]:
    """What gives a container its GPUs. Each way needs its part of NVIDIA's container toolkit."""
    has_runtime = "nvidia" in (info.get("Runtimes") or ())
    if info.get("DefaultRuntime") == "nvidia":
        return ()
    if is_jetson(Path("/")) or any("Orin" in gpu.name or "Thor" in gpu.name for gpu in gpus):
        return ("--runtime=nvidia",) if has_runtime else ()
    listed = {device.get("ID") for device in info.get("DiscoveredDevices") or ()}
    if "nvidia.com/gpu=all" in listed and not has_runtime:
        return ("--device=nvidia.com/gpu=all",)
    return ("--gpus=all",) if has_runtime or shutil.which("nvidia-container-runtime-hook") else ()


NVIDIA = Vendor(
    name="nvidia",
    build_tag=None,
    read=_read,
    tool="nvidia-smi",
    advice="CUDA_VISIBLE_DEVICES; give a container `--gpus all`, or on Jetson `--runtime nvidia`",
    devices="/dev/(?:nvidia|dxg)",
    docker_options=_docker_options,
)

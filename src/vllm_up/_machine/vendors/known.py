"""The makers of GPUs, and which of them a machine or a build of vLLM is of."""

from collections.abc import Sequence

from vllm_up._machine.readings import Gpu, Vendor
from vllm_up._machine.vendors import amd, nvidia

# In the order in which they are asked.
VENDORS = (nvidia.NVIDIA, amd.AMD)


def built_for(build: str) -> Vendor | None:
    return next((each for each in VENDORS if each.build_tag and each.build_tag in build), None)


def vendor_of(gpus: Sequence[Gpu], build: str = "") -> Vendor:
    present = (each for each in VENDORS if any(gpu.vendor == each.name for gpu in gpus))
    return built_for(build) or next(present, VENDORS[0])

"""Visible GPUs that have more free than those which vLLM takes, the first ones."""

from dataclasses import dataclass, replace

from vllm_up._situation.plan import Change
from vllm_up._situation.situation import Situation
from vllm_up._units import show_bytes

VARIABLE = "CUDA_VISIBLE_DEVICES"
# Less of a difference than this share of a GPU is not worth a move.
_WORTHWHILE_SHARE = 0.05


@dataclass(frozen=True)
class OtherGpus:
    # The situation on them.
    situation: Situation
    change: Change

    @property
    def advice(self) -> str:
        how = f"set {VARIABLE}={self.change.new}, or pass --up-allow other-gpus"
        return f"{self.change.reason}: {how}"


def emptier_gpus(situation: Situation) -> OtherGpus | None:
    request, gpus, taken = situation.request, situation.machine.gpus, situation.gpus
    is_measured = all(gpu.free_bytes is not None and gpu.total_bytes for gpu in gpus)
    if _is_placed(situation) or not taken or not is_measured:
        return None
    free, total = [gpu.free_bytes or 0 for gpu in gpus], min(gpu.total_bytes or 0 for gpu in taken)
    # Several ranks have to be on GPUs of one kind.
    alike = [at for at, gpu in enumerate(gpus) if gpu.name == taken[0].name or len(taken) == 1]
    chosen = sorted(sorted(alike, key=lambda at: -free[at])[: len(taken)])
    now, then = min(free[: len(taken)]), min(free[at] for at in chosen)
    if len(chosen) < len(taken) or min(then, total) - now < _WORTHWHILE_SHARE * total:
        return None
    listed = request.env.get(VARIABLE)
    value = ",".join(listed.split(",")[at].strip() if listed else str(at) for at in chosen)
    which = f"GPUs {value} each have" if len(chosen) > 1 else f"GPU {value} has"
    change = Change(
        VARIABLE, listed, value, f"{which} {show_bytes(then)} free, against {show_bytes(now)}"
    )
    there = replace(
        situation,
        request=replace(request, env={**request.env, VARIABLE: value}),
        machine=replace(situation.machine, gpus=tuple(gpus[at] for at in chosen)),
        moved=change,
    )
    return OtherGpus(there, change)


def _is_placed(situation: Situation) -> bool:
    """Whether something else than CUDA_VISIBLE_DEVICES decides which GPUs vLLM takes."""
    request = situation.request
    return (
        request.names_ray
        or request.has("--device-ids")
        or "HIP_VISIBLE_DEVICES" in request.env
        or request.maps_held_weights
        or not request.is_server
        or situation.one_of_several_nodes
    )


def on_permitted_gpus(situation: Situation) -> Situation:
    other = "other-gpus" in situation.request.options.allow and emptier_gpus(situation)
    return other.situation if other else situation

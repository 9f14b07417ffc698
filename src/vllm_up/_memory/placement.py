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
    gpus, taken = situation.machine.gpus, situation.gpus
    is_measured = all(gpu.free_bytes is not None and gpu.total_bytes for gpu in gpus)
    if _is_placed(situation) or not taken or not is_measured:
        return None
    free, total = [gpu.free_bytes or 0 for gpu in gpus], min(gpu.total_bytes or 0 for gpu in taken)
    if not situation.request.is_server:
        return _emptiest_first(situation, free, _WORTHWHILE_SHARE * total)
    # Several ranks have to be on GPUs of one kind.
    alike = [at for at, gpu in enumerate(gpus) if gpu.name == taken[0].name or len(taken) == 1]
    chosen = sorted(sorted(alike, key=lambda at: -free[at])[: len(taken)])
    now, then = min(free[: len(taken)]), min(free[at] for at in chosen)
    if len(chosen) < len(taken) or min(then, total) - now < _WORTHWHILE_SHARE * total:
        return None
    names = _names(situation, chosen)
    which = f"GPUs {names} each have" if len(chosen) > 1 else f"GPU {names} has"
    return _moved(situation, chosen, f"{which} {show_bytes(then)} free, against {show_bytes(now)}")


def _emptiest_first(situation: Situation, free: list[int], step: float) -> OtherGpus | None:
    """For a program, which may take any number of GPUs: all stay visible, in another order.

    Only those of one kind trade places, so that several ranks get the kinds that they would have.
    """
    gpus = situation.machine.gpus
    alike = [at for at, gpu in enumerate(gpus) if gpu.name == gpus[0].name]
    most = max(free[at] for at in alike)
    by_use = iter(sorted(alike, key=lambda at: (most - free[at]) // step))
    order = [next(by_use) if at in alike else at for at in range(len(gpus))]
    first = next((at for at, chosen in enumerate(order) if chosen != at), None)
    # Most programs take one GPU, and need not hear of a busy second one.
    if first is None or (first > 0 and "other-gpus" not in situation.request.options.allow):
        return None
    name, then, now = _names(situation, [order[first]]), free[order[first]], free[first]
    return _moved(
        situation, order, f"GPU {name} has {show_bytes(then)} free, against {show_bytes(now)}"
    )


def _names(situation: Situation, chosen: list[int]) -> str:
    listed = situation.request.env.get(VARIABLE)
    return ",".join(listed.split(",")[at].strip() if listed else str(at) for at in chosen)


def _moved(situation: Situation, chosen: list[int], reason: str) -> OtherGpus:
    request, gpus, value = situation.request, situation.machine.gpus, _names(situation, chosen)
    change = Change(VARIABLE, request.env.get(VARIABLE), value, reason)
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
        or situation.one_of_several_nodes
    )


def on_permitted_gpus(situation: Situation) -> Situation:
    other = "other-gpus" in situation.request.options.allow and emptier_gpus(situation)
    return other.situation if other else situation

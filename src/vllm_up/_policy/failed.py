"""A failed attempt, with all that is known when the next one is chosen."""

import functools
import re
from dataclasses import dataclass, replace

from vllm_up._engine import features
from vllm_up._engine.release import Regime
from vllm_up._memory import defaults
from vllm_up._memory.budget import MIN_FRACTION, Budget, graph_bytes, read_budget, round_down
from vllm_up._memory.floor import reserve_bytes
from vllm_up._policy.threshold import least_with_same_answers, threshold_under
from vllm_up._request import grammar
from vllm_up._request.request import Request
from vllm_up._situation import Cause, Detail
from vllm_up._situation.failure import Failure, Incident
from vllm_up._situation.plan import Plan
from vllm_up._situation.situation import LLAMA_4, Situation, Threshold
from vllm_up._units import GIB, MIB

# V0 counts its cache in blocks of this many tokens, unless told otherwise.
_BLOCK_TOKENS = 16
# vLLM's figures are rounded to 0.01 GiB, and its profile moves a little from start to start.
JITTER_BYTES = 64 * MIB


# What a process holds on a GPU for its CUDA context alone, where nothing has measured that.
CONTEXT_BYTES = 512 * MIB
# The least batch of text takes far less.
_ENCODER_BYTES = 512 * MIB
# Free memory moves between a failed check and the next one; host RAM moves most.
_DRIFT_BYTES = 256 * MIB
_RAM_DRIFT_BYTES = 768 * MIB
_ALSO_IN_EAGER_MODE = ("sampler", "encoder_attention", "deep_gemm")
# A context stays this far under what fits, for a later start. The engine's own figure needs less.
_ESTIMATE_SHARE, EXACT_SHARE = 0.99, 0.996


def just_under(tokens: float, share: float = _ESTIMATE_SHARE) -> int:
    return int(tokens * share) // 16 * 16


@dataclass(frozen=True)
class Tried:
    """A failure of a start, and the plan that met it."""

    plan: Plan
    incident: Incident
    # vLLM refused a flag of ours, so the failure before this one was answered anew.
    was_refusal: bool = False

    @property
    def failure(self) -> Failure:
        return self.incident.failure


@dataclass(frozen=True)
class FailedAttempt:
    situation: Situation
    plan: Plan
    failure: Failure
    earlier: tuple[Tried, ...] = ()
    # The next attempt is the last, so it takes no chances.
    last: bool = False

    def with_plan(self, plan: Plan | None) -> "FailedAttempt":
        """The same failure with one remedy applied, if there was one, for another to build on."""
        return replace(self, plan=plan) if plan else self

    @functools.cached_property
    def line(self) -> Request:
        """The user's line with the plan's flags."""
        return self.situation.with_flags(self.plan.flags).request

    @property
    def repeats(self) -> int:
        """How many earlier attempts failed of the same cause."""
        return self.failures_of(self.failure.cause)

    def failures_of(self, cause: Cause) -> int:
        return sum(each.failure.cause == cause for each in self.earlier)

    @property
    def budget(self) -> Budget | None:
        return read_budget(self.situation)

    @property
    def fraction(self) -> float:
        """The fraction that the failed attempt ran with. Some releases round it in their log."""
        return self.line.utilization or self.figure("utilization") or self.situation.asked_fraction

    @property
    def total_bytes(self) -> float | None:
        if budget := self.budget:
            return budget.tightest.total_bytes
        return self.figure_bytes("total_gib") or None

    @property
    def eager(self) -> bool:
        return bool(self.line.switch(grammar.ENFORCE_EAGER))

    @property
    def fails_in_eager_mode_too(self) -> bool:
        """Whether a kernel has failed that is built and run without compiling or graphs as well."""
        component, place = self.failure.component or "", self.failure.raised_in or ""
        is_not_built = self.failure.cause == Cause.COMPILE and not place.startswith("torch/")
        is_of_attention = component.endswith("attention") and is_not_built
        return self.shows(Detail.NVCC) or component in _ALSO_IN_EAGER_MODE or is_of_attention

    @property
    def knows_line(self) -> bool:
        """Whether a flag that is not in `line` was not given."""
        return not self.shows(Detail.NO_LINE)

    @property
    def compilation(self) -> str:
        """All that the line says of its compilation config, to be searched."""
        uses = (use for use in self.line.uses if use.flag == grammar.COMPILATION)
        return " ".join(f"{use.key} {use.values}" for use in uses).replace("-", "_")

    @property
    def has_full_graphs(self) -> bool:
        """Graphs around attention too, which is where most faults of graphs are."""
        is_less = re.search(
            r"(?i)cudagraph_mode\W+(?:CUDAGraphMode\.)?(?:piecewise|none)", self.compilation
        )
        has_them = self.situation.engine.has(features.FULL_GRAPHS) and not self.situation.on_cpu
        return has_them and not self.eager and not is_less

    @property
    def may_hide_v0(self) -> bool:
        """Only its progress lines show that vLLM runs on V0, and whether that chunks prefill."""
        return self.situation.engine.has(features.V0) and not self.line.logs_progress

    @property
    def context(self) -> int | None:
        length = self.line.count(grammar.MAX_MODEL_LEN) or self.figure("max_model_len")
        return int(length) if length and length > 0 else None

    @property
    def longest_context(self) -> float | None:
        """The longest context that would fit, by vLLM's figures."""
        if longest := self.figure("estimated_max_len") or self.figure("kv_tokens"):
            return longest
        have, need = self.figure("available_gib"), self.figure("needed_gib")
        if not (self.context and have and need and self.failure.cause == Cause.KV_TOO_SMALL):
            return None
        # Both are rounded to two decimals.
        return self.context * max(0, have - 0.005) / (need + 0.005) if need > 0 else None

    @property
    def cache_bytes(self) -> float | None:
        """The memory that was left for the cache. It is negative where there was none."""
        if (told := self.figure_bytes("available_gib")) is not None:
            return told
        blocks, swapped = self.figure("kv_blocks"), self.figure("cpu_blocks")
        swap_gib = self.line.number(grammar.SWAP_SPACE) or defaults.SWAP_GIB
        # Old releases count blocks only, but also say how many fill the swap space.
        return blocks * swap_gib * GIB / swapped if blocks and swapped else None

    @property
    def has_cache(self) -> bool:
        return self.failure.phase in ("cache", "graphs", "warm-up") or self.shows(Detail.WARM_UP)

    @property
    def fixed_cache_bytes(self) -> int | None:
        return self.line.count(grammar.KV_CACHE_BYTES)

    @property
    def is_measured(self) -> bool:
        """The plugin has measured what batches take."""
        return bool(self.figure("both_peak_gib") or self.figure("no_batch_fits"))

    @property
    def batches_are_known(self) -> bool:
        """They are measured, and no media encoder, which the trials cannot shrink, hides them."""
        if self.figure("no_batch_fits"):
            # The buffers and the encoder's budget that were made for a huge batch are still there.
            is_huge = (self.figure("max_num_batched_tokens") or 0) > defaults.LARGE_TOKENS
            return not is_huge and not self.shows(Detail.MEDIA)
        return self.is_measured and (self.figure_bytes("least_peak_gib") or 0) < _ENCODER_BYTES

    @property
    def room_bytes(self) -> float | None:
        """What the weights have left for batches, graphs and the cache."""
        room, weights = self.figure_bytes("room_gib"), self.figure_bytes("weights_gib")
        if room is None and weights and (budget := self.budget):
            outside = budget.allowance_bytes if self.situation.unified else CONTEXT_BYTES
            return budget.tightest.spare_bytes - weights - outside
        return room

    @property
    def ran_out_compiling(self) -> bool:
        """The compiler's tuning copies weights, so it takes as much for any ordinary batch."""
        text = " ".join([*self.failure.evidence, self.failure.exception or ""])
        is_ordinary = (self.line.count(grammar.BATCHED_TOKENS) or 0) <= defaults.LARGE_TOKENS
        return is_ordinary and re.search(r"Inductor|autotuning|CompilerFailed", text) is not None

    @property
    def is_in_place(self) -> bool:
        """The engine is still running and knows its memory, so a step can be tried at no cost."""
        return self.shows(Detail.IN_PLACE) and self.situation.reading is not None

    @property
    def requests_cached(self) -> float | None:
        """How many requests of the full context the cache could hold."""
        blocks, length = self.figure("kv_blocks"), self.context
        tokens = self.figure("kv_tokens") or (blocks and blocks * _BLOCK_TOKENS)
        return self.figure("concurrency") or (tokens / length if tokens and length else None)

    @property
    def threshold(self) -> Threshold | None:
        """Where a shorter context would change the answers."""
        return threshold_under(self.situation, self.context, self.failure.figures)

    @property
    def least_with_same_answers(self) -> int:
        return least_with_same_answers(self.situation, self.threshold)

    @property
    def least_context(self) -> int:
        """The user's minimum, the model's, and those that vLLM sets by other flags."""
        # On V0 batched tokens follow the context, and may not fall below the sequences.
        seqs = self.line.count(grammar.MAX_NUM_SEQS) if self.situation.uses_v0 else None
        by_flags = max(self.line.count(grammar.LONG_PREFILL) or 0, seqs or 0)
        return max(self.situation.min_context, self.least_with_same_answers, by_flags)

    @property
    def seen_free_bytes(self) -> float | None:
        """What vLLM's own check found free, less what may go before the next one."""
        free = self.figure_bytes("free_gib")
        drift = _RAM_DRIFT_BYTES if self.situation.on_cpu else _DRIFT_BYTES
        return None if free is None else free - drift * (4 if self.last else 1)

    @property
    def fitting_fractions(self) -> tuple[float, float] | None:
        """By vLLM's own figures: the fraction to run with, and the highest that could work."""
        room, total = self.seen_free_bytes, self.figure_bytes("total_gib")
        if room is None or not total:
            return None
        # The CPU backend compares only the cache: what the worker holds is already out of `free`.
        if (cache := self.figure_bytes("cache_gib")) is not None:
            room += (self.figure_bytes("needed_gib") or cache) - cache
        # vLLM asked only for that part of its fraction which the preloaded weights leave.
        elif self.line.maps_held_weights and (needed := self.figure_bytes("needed_gib")):
            room += self.fraction * total - needed
        reserve, kept = reserve_bytes(self.situation)
        limit = min(round_down((room - kept) / total), round_down(self.fraction - 0.001))
        fraction = min(limit, round_down((room - reserve - graph_bytes(self.situation)) / total))
        return (fraction if fraction >= MIN_FRACTION else limit, limit)

    @property
    def is_first_estimate(self) -> bool:
        """An extensible cache is checked twice, at first against more than it will get."""
        return self.situation.regime is Regime.MEASURES and not self.shows(Detail.CAPTURED)

    @property
    def calls_for_auto(self) -> bool:
        """Only vLLM can choose the length, since its figure is but a first estimate."""
        return self.is_first_estimate and self.may_use_auto and not self.shows(Detail.IN_PLACE)

    @property
    def may_use_auto(self) -> bool:
        """With `auto`, a LongRoPE model gets no more than its original length, whatever fits."""
        return self.situation.engine.has_safe_auto_length and self.threshold in (None, LLAMA_4)

    def shortfall_bytes(self, length: float | None = None) -> float | None:
        """What the cache lacks for `length` tokens, or for the full context."""
        have, need = self.cache_bytes, self.figure_bytes("needed_gib")
        full, longest = self.context, self.longest_context
        if have is None or have <= 0:
            return None
        if need is None and full and longest:
            need = have * full / longest
        if need is not None and length and full:
            need *= length / full
        return None if need is None else max(0, need - have)

    def can_pass(self, flag: str) -> bool:
        """The user lets us change it, and this vLLM takes it."""
        is_taken = self.situation.engine.has_flag(flag) and flag not in self.plan.refused
        return is_taken and self.situation.request.may_change(flag)

    def with_default(self, name: str, value: str, reason: str) -> Plan | None:
        """None if the user or the plan has set this variable, or if this vLLM does not read it."""
        plan = self.plan.with_default(self.situation.request.env, name, value, reason)
        return plan if plan is not self.plan and self.situation.engine.has_variable(name) else None

    def at_fraction(self, fraction: float, reason: str) -> Plan:
        return self.plan.with_flag(grammar.UTILIZATION, self.fraction, fraction, reason)

    def shows(self, *details: Detail | None) -> bool:
        return not self.failure.details.isdisjoint(details)

    def figure(self, name: str) -> float | None:
        return self.failure.figures.get(name)

    def figure_bytes(self, name: str) -> float | None:
        gib = self.figure(name)
        return None if gib is None else gib * GIB

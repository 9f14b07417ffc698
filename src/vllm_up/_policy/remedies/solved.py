"""Remedies that are solved from what the engine has measured, so that one retry is enough."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from vllm_up._engine.release import Regime
from vllm_up._hook.vllm_up_plugin.batches import LEAST_SEQS, LEAST_TOKENS
from vllm_up._memory.budget import ENGINE_MARGIN_BYTES, ENGINE_MARGIN_SHARE, GRAPH_BYTES
from vllm_up._memory.defaults import SMALL_SEQS, SMALL_TOKENS
from vllm_up._policy.failed import JITTER_BYTES, FailedAttempt
from vllm_up._policy.remedies.batches import WORTH_SHARE, least_seqs
from vllm_up._policy.remedies.cache import ceiling
from vllm_up._policy.remedies.graphs import go_eager
from vllm_up._request.grammar import BATCHED_TOKENS, ENFORCE_EAGER, MAX_NUM_SEQS
from vllm_up._situation import Cause, Detail, Plan
from vllm_up._units import GIB, show_bytes

Batch = tuple[int, int]
# Batches are cut below a small GPU's defaults only to reach the minimum context.
_FLOORS = ((SMALL_TOKENS, SMALL_SEQS), (LEAST_TOKENS, 16))
# The measurements are of smaller batches, and of an allocator that has not been in use for long.
_PEAK_SLACK = 1.1
# Each smaller size that is considered is this much of the one before.
_STEP = 0.97
_LEAST_GRAPH_SHARE = 0.25


@dataclass(frozen=True)
class Peaks:
    """Tokens take activations in the layers, and sequences take logits in the sampler.

    The two come one after the other, so the smaller adds only a part of itself to the larger.
    """

    least_bytes: float
    token_bytes: float
    seq_bytes: float
    overlap: float

    def of_tokens(self, tokens: int) -> float:
        return max(0, tokens - LEAST_TOKENS) * self.token_bytes

    def of_seqs(self, seqs: int) -> float:
        return max(0, seqs - LEAST_SEQS) * self.seq_bytes

    def total(self, tokens: int, seqs: int) -> float:
        smaller, larger = sorted((self.of_tokens(tokens), self.of_seqs(seqs)))
        return self.least_bytes + larger + self.overlap * smaller


def read_peaks(figures: Mapping[str, float]) -> Peaks | None:
    names = ("least_peak_gib", "tokens_peak_gib", "seqs_peak_gib", "both_peak_gib")
    if not figures.keys() >= {*names, "trial_tokens", "trial_seqs"}:
        return None
    least = figures[names[0]] * GIB
    of_tokens, of_seqs, of_both = (max(0, figures[name] * GIB - least) for name in names[1:])
    smaller, larger = sorted((of_tokens, of_seqs))
    return Peaks(
        least,
        of_tokens / max(1, figures["trial_tokens"] - LEAST_TOKENS),
        of_seqs / max(1, figures["trial_seqs"] - LEAST_SEQS),
        min(1, max(0, of_both - larger) / smaller) if smaller else 1,
    )


def may_measure(failed: FailedAttempt) -> bool:
    """Whether measuring the batches could lead to a remedy."""
    situation = failed.situation
    may_cut = failed.can_pass(BATCHED_TOKENS) and failed.can_pass(MAX_NUM_SEQS)
    is_fixed = situation.cache_is_fixed and failed.failure.cause == Cause.KV_TOO_SMALL
    is_of_use = bool(failed.figure("is_chunked")) and not (is_fixed or failed.ran_out_compiling)
    return may_cut and is_of_use and not failed.is_measured


def has_large_batches(failed: FailedAttempt) -> bool:
    tokens, seqs = _batch(failed)
    return tokens > SMALL_TOKENS or seqs > SMALL_SEQS


def cut_measured_batches(failed: FailedAttempt) -> Plan | None:
    """Where the plugin has measured them, the largest batches that leave the context its cache."""
    peaks, wanted = read_peaks(failed.failure.figures), _wanted_bytes(failed)
    if peaks is None or wanted is None:
        return None
    now, has_cache = _batch(failed), failed.failure.cause == Cause.KV_TOO_SMALL
    least = _least_bytes(failed, wanted)
    before = _cache_bytes(failed, peaks, now) if failed.failure.cause != Cause.OOM_PROFILE else 0
    for floor in _FLOORS:
        batches = _ever_smaller(failed, peaks, now, floor)
        caches = {batch: _cache_bytes(failed, peaks, batch) for batch in batches if batch != now}
        goal = min(wanted, max(caches.values(), default=0))
        if caches and goal >= least:
            is_worth_it = goal >= wanted or goal >= (1 + WORTH_SHARE) * before
            if has_cache and before >= least and not is_worth_it:
                return None
            return _with_batch(failed, peaks, next(it for it in caches if caches[it] >= goal))
        if has_cache and (failed.longest_context or 0) >= failed.least_context and least < wanted:
            return None
    return None


def cut_to_the_least(failed: FailedAttempt) -> Plan | None:
    """The least batches in eager mode, if the measurements leave that a chance."""
    peaks, wanted = read_peaks(failed.failure.figures), _wanted_bytes(failed)
    if peaks is None or wanted is None:
        return None
    margin = ENGINE_MARGIN_BYTES if failed.situation.regime is Regime.MEASURES else 0
    graphs = GRAPH_BYTES if failed.shows(Detail.CAPTURED) and not failed.eager else 0
    if (failed.room_bytes or 0) + graphs - margin < _least_bytes(failed, wanted):
        return None
    batch = _ever_smaller(failed, peaks, _batch(failed), _FLOORS[-1])[-1]
    smaller = failed.with_plan(_with_batch(failed, peaks, batch))
    return (failed.can_pass(ENFORCE_EAGER) and go_eager(smaller)) or smaller.plan


def _least_bytes(failed: FailedAttempt, wanted: float) -> float:
    """The cache of the shortest context that may be served."""
    if failed.situation.request.keeps("context") or not failed.context:
        return wanted
    return wanted * min(1, failed.least_context / failed.context)


def _batch(failed: FailedAttempt) -> Batch:
    tokens, seqs = failed.figure("max_num_batched_tokens"), failed.figure("max_num_seqs")
    return max(1, int(tokens or 0)), max(1, int(seqs or 0))


def _wanted_bytes(failed: FailedAttempt) -> float | None:
    """The cache that the whole context needs, or that the line asks for."""
    if failed.fixed_cache_bytes:
        return failed.fixed_cache_bytes
    if failed.failure.cause == Cause.KV_TOO_SMALL and (needed := failed.figure_bytes("needed_gib")):
        return needed
    size, tokens = failed.figure_bytes("request_gib"), failed.figure("request_tokens")
    return size * (failed.context or tokens) / tokens if size and tokens else None


def _cache_bytes(failed: FailedAttempt, peaks: Peaks, batch: Batch) -> float:
    """The cache that these batches leave, at the highest fraction that may be used."""
    regime, total = failed.situation.regime, failed.total_bytes or 0
    free, room = (failed.figure_bytes(name) or 0 for name in ("start_free_gib", "room_gib"))
    peak = peaks.total(*batch) * _PEAK_SLACK + JITTER_BYTES
    graphs = 0.0 if failed.eager else failed.figure_bytes("graphs_gib") or GRAPH_BYTES
    # vLLM captures graphs for batches of up to twice the sequences.
    graphs *= max(
        _LEAST_GRAPH_SHARE, min(batch[1], SMALL_SEQS) / min(_batch(failed)[1], SMALL_SEQS)
    )
    # The measured peaks include what the engine takes beyond vLLM's count.
    reading = failed.situation.reading
    reading = reading and replace(reading, graph_bytes=graphs, overrun_bytes=0)
    anew = replace(failed, situation=replace(failed.situation, reading=reading))
    usable = (ceiling(anew) or failed.fraction) * total
    if regime is Regime.MEASURES:
        usable = min(usable, free - max(ENGINE_MARGIN_BYTES, ENGINE_MARGIN_SHARE * peak))
        # After the warm-up the graphs are there, and out of the room.
        graphs = 0 if failed.figure("peak_gib") else graphs
    if failed.fixed_cache_bytes:
        return room - peak - graphs
    return usable - (free - room) - peak - (0 if regime.graphs_on_top else graphs)


def _ever_smaller(failed: FailedAttempt, peaks: Peaks, now: Batch, floor: Batch) -> list[Batch]:
    """Batches from `now` down to `floor`. Whichever limit takes more memory is lowered first."""
    least_tokens = max(floor[0], failed.plan.least_batched_tokens)
    fewest_seqs = max(floor[1], least_seqs(failed))
    batches = [now]
    while True:
        tokens, seqs = batches[-1]
        fewer_tokens = max(_rounded(tokens * _STEP), least_tokens, fewest_seqs)
        options = {}
        if fewer_tokens < tokens:
            # vLLM wants a token for each sequence.
            options[fewer_tokens, min(seqs, fewer_tokens)] = peaks.of_tokens(tokens)
        if (fewer_seqs := max(_rounded(seqs * _STEP), fewest_seqs)) < seqs:
            options[tokens, fewer_seqs] = peaks.of_seqs(seqs)
        if not options:
            return batches
        batches.append(max(options, key=options.__getitem__))


def _rounded(size: float) -> int:
    """Down, to a number with four leading bits, such as 1536 or 1920."""
    unit = 1 << max(0, int(size).bit_length() - 4)
    return int(size) // unit * unit


def _with_batch(failed: FailedAttempt, peaks: Peaks, batch: Batch) -> Plan:
    plan, (tokens, seqs) = failed.plan, _batch(failed)
    if batch[0] < tokens:
        taken = show_bytes(peaks.of_tokens(tokens))
        reason = f"{tokens} tokens at once take {taken}; long prompts are slower"
        plan = plan.with_flag(BATCHED_TOKENS, tokens, batch[0], reason)
    if batch[1] < seqs:
        reason = f"{seqs} sequences take {show_bytes(peaks.of_seqs(seqs))}; fewer run at once"
        plan = plan.with_flag(MAX_NUM_SEQS, seqs, batch[1], reason)
    return plan

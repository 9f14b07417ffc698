"""What `plan` shows: the first attempt and the forecast, as text or JSON."""

import shlex
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from vllm_up import __version__
from vllm_up._commands.plan.alternatives import CHECKPOINT, Alternative
from vllm_up._commands.plan.preview import Preview
from vllm_up._commands.table import Row, table, wrapped
from vllm_up._engine.release import Regime
from vllm_up._memory.forecast.forecast import Forecast, Load
from vllm_up._memory.placement import emptier_gpus
from vllm_up._policy.actions import Recalled
from vllm_up._policy.threshold import least_with_same_answers, threshold_under
from vllm_up._request.grammar import UTILIZATION, flag_words
from vllm_up._serve.events import change_as_json, changed, measured, recalled
from vllm_up._store.stored import pick
from vllm_up._units import show_bytes

_BAR_CHARS = 60
_MARKS = "WOK.r"
_UNKNOWN = "unknown"
_SIZES = ("total", "free", "reserve", "usable", "weights", "kv", "overhead", "cache_room")
_LOAD_FIELDS = (*(f"{name}_bytes" for name in _SIZES), "max_context")


def preview_as_json(preview: Preview) -> dict[str, Any]:
    found, ways, held = preview.forecast, preview.alternatives, preview.holding
    other = emptier_gpus(preview.situation)
    return {
        "argv": list(preview.argv),
        "env": dict(preview.plan.env),
        "unset": sorted(preview.plan.dropped),
        "remembered": preview.recalled and preview.recalled.outcome.value,
        "changes": list(map(change_as_json, preview.plan.changes)),
        "refusals": list(preview.refusals),
        "vllm_version": preview.situation.engine.version,
        "image": preview.image,
        "emptier_gpus": other and other.change.new,
        "forecast": {
            **pick(found, "kv_bytes_per_gpu", "weights_bytes_per_gpu", "max_context", "fits"),
            "context": found.need.context,
            "held_bytes_per_gpu": held and held.total_bytes,
            "cache_bytes_per_gpu": held and max(held.cache_bytes),
            "requests": held and held.requests,
            "verdict": _describe_fit(preview),
            "gpus": [pick(load, "name", *_LOAD_FIELDS) for load in found.loads],
            "alternatives": [pick(way, "setting", "value", "effect", "also") for way in ways],
            "notes": list(found.need.notes),
        },
    }


def preview_as_text(preview: Preview) -> str:
    plan, found = preview.plan, preview.forecast
    changes = wrapped(*(changed(change).message for change in plan.changes))
    other = emptier_gpus(preview.situation)
    attempt: list[Row] = [
        ("image", [preview.image] if preview.image else []),
        ("machine", wrapped(_describe_machine(preview))),
        ("emptier", wrapped(other.advice) if other else []),
        ("command", [shlex.join(preview.argv)]),
        ("env", [shlex.quote(word) for word in flag_words(plan.env)]),
        ("unset", sorted(plan.dropped)),
        ("changes", changes or ["none"]),
        ("earlier", _earlier(preview.recalled) if preview.recalled else []),
    ]
    ways = list(map(_describe_way, preview.alternatives))
    longest = found.max_context
    own_limit = ", the model's own limit" if longest and longest == found.need.limit else ""
    conclusion: list[Row] = [
        ("verdict", wrapped(_describe_fit(preview))),
        ("longest", [f"{_tokens(longest)} of context should fit{own_limit}"] if longest else []),
        ("holds", wrapped(_describe_holding(preview))),
        ("fits if", wrapped(*ways[:1], *(f"or {way}" for way in ways[1:]))),
        ("note", wrapped(*found.need.notes)),
    ]
    return "\n\n".join(filter(None, map(table, [attempt, *_memory_rows(preview), conclusion])))


def _describe_machine(preview: Preview) -> str:
    """What a start reports first, less the launcher's own version."""
    return measured(preview.situation).message.removeprefix(f"version {__version__}; ")


def _describe_way(way: Alternative) -> str:
    """Its settings as they are typed: variables, and then flags."""
    settings = {way.setting: way.value, **way.also}
    other = settings.pop(CHECKPOINT, None)
    words = [f"{name}={value}" for name, value in settings.items() if not name.startswith("-")]
    words += [f"{name} {value}" for name, value in settings.items() if name.startswith("-")]
    if other is None:
        return f"{' '.join(words)} ({way.effect})"
    beside = f" with {' '.join(words)}" if words else ""
    return f"a {other} checkpoint{beside} ({way.effect})"


def _describe_holding(preview: Preview) -> str:
    situation, found, held = preview.situation, preview.forecast, preview.holding
    if held is None or not found.fits or preview.refusals:
        return ""
    text = f"about {show_bytes(held.total_bytes)}{' on each GPU' if len(found.loads) > 1 else ''}"
    if held.requests:
        text += (
            f", with {show_bytes(max(held.cache_bytes))} of cache for {_requests(held.requests)}"
        )
        text += f" of {_tokens(found.need.context)}"
    if situation.unified:
        text += ", and a few GiB more for vLLM's processes"
    if (held.requests or 0) > 1 and not (
        situation.request.options.requests or situation.cache_is_fixed
    ):
        text += "; --up-requests N takes only the cache for N"
    return text


def _requests(count: int) -> str:
    return "one request" if count == 1 else f"{count} requests"


def _earlier(earlier: Recalled) -> list[str]:
    fix = f"fix: {earlier.verdict.fix}".split("\n") if earlier.verdict else []
    return wrapped(recalled(earlier).message, *fix)


def _memory_rows(preview: Preview) -> list[list[Row]]:
    found = preview.forecast
    if not (found.weights_bytes_per_gpu or found.kv_bytes_per_gpu):
        return []
    head: Row = ("model", [f"{preview.situation.request.model}, read from {preview.source}"])
    loads, held, count = found.loads, preview.holding, 1
    if held and held.is_limited:
        pairs = zip(loads, held.cache_bytes, strict=True)
        loads, count = (
            tuple(replace(load, kv_bytes=size) for load, size in pairs),
            held.requests or 1,
        )
    context = found.need.context
    request = f"for {_requests(count)} of {_tokens(context)}" if context else ""
    if not found.loads:
        weights: Row = ("weights", [f"{_size(found.weights_bytes_per_gpu)} on each GPU"])
        return [[head, weights, ("cache", [f"{_size(found.kv_bytes_per_gpu)} {request}"])]]
    # GPUs that are alike share a drawing.
    alike: dict[Load, list[str]] = {}
    for load in loads:
        alike.setdefault(replace(load, name=""), []).append(load.name)
    bars: list[list[Row]] = [
        [("memory", [*wrapped(", ".join(names)), _bar(load), *_legend(load, request)])]
        for load, names in alike.items()
    ]
    return [[head], *bars]


def _parts(load: Load) -> list[int]:
    """Weights, overhead, cache, what is spare, and what is free but not for these."""
    spare = max(0, load.usable_bytes - load.needed_bytes)
    needs = (load.weights_bytes, load.overhead_bytes, load.kv_bytes)
    return [*(size or 0 for size in needs), spare, max(0, load.free_bytes - load.usable_bytes)]


def _bar(load: Load) -> str:
    """Draws a GPU's free memory in brackets, and what does not fit outside them."""
    *needs, spare, kept = _parts(load)
    sizes = [*needs, spare]
    scale = _BAR_CHARS / max(1, sum(sizes) + kept)
    edges = [round(edge * scale) for edge in accumulate(sizes, initial=0)]
    drawn = "".join(
        mark * (end - start) for mark, (start, end) in zip(_MARKS, pairwise(edges), strict=False)
    )
    inside = round(load.usable_bytes * scale)
    return f"[{_MARKS[-1] * (_BAR_CHARS - len(drawn))}{drawn[:inside]}]{drawn[inside:]}"


def _legend(load: Load, request: str) -> list[str]:
    *_needs, spare, kept = _parts(load)
    short = load.needed_bytes - load.usable_bytes
    known = load.weights_bytes is not None and load.kv_bytes is not None
    why = "kept free for others" if load.reserve_bytes else "a safety margin"
    rows = [
        ("r reserve", kept, f"{why}, and what vLLM needs beyond its utilization"),
        ("W weights", load.weights_bytes, ""),
        ("O overhead", load.overhead_bytes, "an estimate"),
        ("K KV cache", load.kv_bytes, request),
        ("  short by", short, "" if known else "at least")
        if short > 0
        else (". spare", spare, "" if known else "at most"),
        ("  free now", load.free_bytes, f"of {show_bytes(load.total_bytes)}"),
    ]
    return [f"{name:12}{_size(size):>11}  {remark}" for name, size, remark in rows]


def _describe_fit(preview: Preview) -> str:
    """The `verdict` field: whether the line should start, and if not, why."""
    found, need = preview.forecast, preview.forecast.need
    if preview.refusals:
        return f"will not start: {'. '.join(preview.refusals)}"
    if found.obstacle:
        return f"does not fit: {found.obstacle}"
    if need.context and need.limit and need.context > need.limit:
        return f"does not fit: vLLM accepts at most {_tokens(need.limit)} for this model"
    if found.fits is None:
        measurable = found.loads or not (found.weights_bytes_per_gpu or found.kv_bytes_per_gpu)
        why = "see the note" if measurable else "no memory was measured; see --machine"
        return f"{_UNKNOWN}: {why}"
    if found.fits:
        return f"should fit{_with_other_fraction(preview)}"
    if load := found.weights_overflow:
        return f"does not fit: the weights alone are too large for {load.name}"
    if load := found.oversized:
        asked, room = _size(load.oversized_bytes), _size(load.cache_room_bytes)
        return f"does not fit: the line asks for {asked} of cache, and the weights leave {room}"
    if found.max_context is None and need.cache:
        return f"does not fit with {_tokens(need.context)}{_cache_limit(found)}"
    if not found.max_context:
        return "does not fit: too little is left for the cache"
    then = _what_the_launcher_would_do(preview)
    return f"does not fit with {_tokens(need.context)}{_cache_limit(found)}; {then}"


def _with_other_fraction(preview: Preview) -> str:
    situation = preview.situation
    is_lowered = situation.fraction(preview.plan) > (preview.forecast.fraction or 1)
    # A vLLM that measures its memory takes what is free, whatever the fraction allows.
    is_lowered &= situation.regime is not Regime.MEASURES
    if not (preview.needs_retry or is_lowered):
        return ""
    in_place = situation.is_mended_at_the_cache and not situation.on_cpu
    when = "in place," if in_place else "on a second attempt"
    return f", {when} with {UTILIZATION} {'lowered' if is_lowered else 'raised'}"


def _cache_limit(found: Forecast) -> str:
    """Names the cache's size where that is what is short, since the bar shows memory to spare."""
    if any(load.needed_bytes > load.usable_bytes for load in found.loads):
        return ""
    return f" in a cache of {show_bytes(min(load.cache_room_bytes or 0 for load in found.loads))}"


def _what_the_launcher_would_do(preview: Preview) -> str:
    situation = preview.situation
    if situation.request.keeps("context") or situation.one_of_several_nodes:
        return "the launcher may not shorten the context"
    longest = preview.forecast.max_context or 0
    if longest < situation.min_context:
        return f"the launcher does not go below {_tokens(situation.min_context)}"
    threshold = threshold_under(situation, preview.forecast.need.context, {})
    if longest < least_with_same_answers(situation, threshold):
        return f"{threshold}, so the launcher goes there only with --up-min-context"
    if situation.is_mended_at_the_cache:
        return "the launcher would serve a shorter context"
    return "the launcher would retry with a shorter context"


def _size(size: int | None) -> str:
    return _UNKNOWN if size is None else show_bytes(size)


def _tokens(count: int | None) -> str:
    return f"{count} tokens"

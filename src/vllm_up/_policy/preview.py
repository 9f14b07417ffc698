"""What `plan` finds: the first attempt of a line, and the forecast for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_up._forecast.checkpoint import Checkpoint
from vllm_up._forecast.forecast import Forecast, forecast, read_need
from vllm_up._policy.alternatives import Alternative, alternatives
from vllm_up._policy.recall import Recalled
from vllm_up._request.grammar import MAX_MODEL_LEN, UTILIZATION
from vllm_up._situation.plan import Plan
from vllm_up._situation.situation import Situation


@dataclass(frozen=True)
class Preview:
    situation: Situation
    # Already masked: quoting for a shell could disguise a secret.
    argv: Sequence[str]
    plan: Plan
    # The earlier launch that the plan comes from.
    recalled: Recalled | None
    forecast: Forecast
    source: str | None = None
    alternatives: Sequence[Alternative] = ()
    # The context fits only at a higher fraction than the first attempt's.
    needs_retry: bool = False


def preview_of(shown: Preview, checkpoint: Checkpoint) -> Preview:
    """`shown`, with the forecast for its command."""
    situation, plan = shown.situation, shown.plan
    if shown.recalled:
        # The forecast reads the fraction and `auto` from the plan, and the rest from the line.
        learned = dict(plan.flags.items() - {(MAX_MODEL_LEN, "auto")})
        learned.pop(UTILIZATION, None)
        situation = situation.with_flags(learned)
    need = read_need(situation, checkpoint)
    found = forecast(situation, plan, need)
    ways = alternatives(situation, checkpoint, found)
    needs_retry = not forecast(situation, plan, need, situation.fraction(plan)).fits
    return Preview(
        situation, shown.argv, plan, shown.recalled, found, checkpoint.source, ways, needs_retry
    )

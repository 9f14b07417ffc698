"""What `plan` finds: the first attempt of a line, and the forecast for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_up._commands.plan.alternatives import Alternative, alternatives, neighbours_note
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._memory.forecast.forecast import Forecast, forecast, read_need
from vllm_up._memory.forecast.holding import Holding, holding, requests_note
from vllm_up._policy.actions import Recalled
from vllm_up._policy.threshold import with_threshold
from vllm_up._request.grammar import MAX_MODEL_LEN, UTILIZATION
from vllm_up._situation import Plan, Situation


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
    # Why vLLM would not start, whatever the memory.
    refusals: Sequence[str] = ()
    holding: Holding | None = None
    image: str | None = None

    def noting(self, *notes: str | None) -> "Preview":
        need = self.forecast.need
        need = replace(need, notes=(*need.notes, *filter(None, notes)))
        return replace(self, forecast=replace(self.forecast, need=need))


def with_forecast(shown: Preview, checkpoint: Checkpoint, boards: int) -> Preview:
    """`shown`, with the forecast for its command."""
    situation, plan = with_threshold(shown.situation, checkpoint), shown.plan
    if shown.recalled:
        # The forecast reads the fraction and `auto` from the plan, and the rest from the line.
        learned = dict(plan.flags.items() - {(MAX_MODEL_LEN, "auto")})
        learned.pop(UTILIZATION, None)
        situation = situation.with_flags(learned)
    need = read_need(situation, checkpoint)
    found = forecast(situation, plan, need)
    held = holding(situation, plan, found)
    return replace(
        shown,
        situation=situation,
        forecast=found,
        source=checkpoint.source,
        alternatives=alternatives(situation, checkpoint, found, boards),
        needs_retry=not forecast(situation, plan, need, situation.fraction(plan)).fits,
        holding=held,
    ).noting(requests_note(situation, found, held), neighbours_note(situation, checkpoint, found))

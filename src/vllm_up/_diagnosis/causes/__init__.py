"""The table of causes: every `Cause` in these modules. docs/causes.md is written from it."""

from vllm_up._diagnosis import fixes
from vllm_up._diagnosis.causes import host, memory, model, runtime, software
from vllm_up._diagnosis.causes.cause import Cause
from vllm_up._diagnosis.log import make_rules
from vllm_up._situation import FailedAttempt

_ROWS = (
    row for module in (memory, runtime, software, model, host) for row in vars(module).values()
)
CAUSES = tuple(row for row in _ROWS if isinstance(row, Cause))
BY_NAME = {cause.name: cause for cause in CAUSES}
SIGNATURES = tuple(dict.fromkeys(each for cause in CAUSES for each in cause.signatures))

_FRAMES = (
    *(frame for row in CAUSES for frame in (*row.frames, *row.outer_frames, *row.raised_in)),
    *(frame for signature in SIGNATURES for frame in signature.within),
    *memory.DETAIL_FRAMES,
)
RULES = make_rules(SIGNATURES, dict.fromkeys(_FRAMES))


def advice_for(failed: FailedAttempt) -> str:
    """What a look at the machine found, what is known of this kind of the cause, and the rest."""
    cause = BY_NAME[failed.failure.cause]
    known = [each.advice for each in cause.signatures if failed.shows(each.detail)]
    general = cause.advice if isinstance(cause.advice, str) else cause.advice(failed)
    found = [f"{each.problem}: {each.fix}" for each in failed.failure.problems]
    return "\n".join(filter(None, [*found, fixes.component_fix(failed), *known, general]))

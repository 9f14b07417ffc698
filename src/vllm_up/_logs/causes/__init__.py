"""The table of symptoms, by which a log tells its cause."""

from vllm_up._logs.causes import host, memory, model, runtime, software
from vllm_up._logs.causes.symptoms import Symptoms
from vllm_up._logs.log import make_rules
from vllm_up._situation import Cause

SYMPTOMS = (*memory.ROWS, *runtime.ROWS, *software.ROWS, *model.ROWS, *host.ROWS)
SIGNATURES = tuple(dict.fromkeys(each for row in SYMPTOMS for each in row.signatures))

_FRAMES = (
    *(frame for row in SYMPTOMS for frame in (*row.frames, *row.outer_frames, *row.raised_in)),
    *(frame for signature in SIGNATURES for frame in signature.within),
    *memory.DETAIL_FRAMES,
)
RULES = make_rules(SIGNATURES, dict.fromkeys(_FRAMES))


def symptoms_of(cause: Cause) -> Symptoms:
    return next((row for row in SYMPTOMS if row.cause == cause), Symptoms(cause))

"""Whether the context that a server offers its clients is the one that its engine holds.

A prompt between the two is accepted and never scheduled, and all others wait behind it.
"""

from vllm_up._policy.decide import decide
from vllm_up._policy.state import Launch
from vllm_up._situation import Cause, Failure, Plan
from vllm_up._situation.history import Incident


def offered_too_much(launch: Launch, offered_tokens: float | None) -> Failure | None:
    """The failure for which to end the attempt, if that is our doing and a retry can mend it."""
    situation, held = launch.situation, launch.held_tokens
    if not (held and offered_tokens and offered_tokens > held):
        return None
    evidence = f"the engine holds {held} tokens, and the API server offers {offered_tokens:.0f}"
    figures = {**launch.log.figures, "max_model_len": offered_tokens, "fitted_len": held}
    failure = Failure(Cause.CONTEXT_MISMATCH, (evidence,), figures, phase=launch.log.phase)
    incident = Incident(failure, attempts_left=launch.attempts_left)
    decision = decide(situation, launch.plan, incident, launch.course.answered)
    return failure if isinstance(decision, Plan) else None


def mismatch_warning(launch: Launch, offered_tokens: int | None) -> str | None:
    held = launch.held_tokens
    if not (held and offered_tokens) or offered_tokens == held:
        return None
    if offered_tokens < held:
        return f"vLLM gives its clients a context of {offered_tokens} tokens, not {held}"
    return (
        f"vLLM offers its clients {offered_tokens} tokens, but its engine holds {held}: a longer "
        f"prompt hangs, and all others behind it; pass --max-model-len={held}"
    )

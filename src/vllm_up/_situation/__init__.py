"""Data only: request, machine and engine together, a plan, and a history of failures."""

from vllm_up._situation.causes import Cause, Detail
from vllm_up._situation.failure import Ending, Failure
from vllm_up._situation.plan import Change, Plan
from vllm_up._situation.situation import Situation

__all__ = ["Cause", "Change", "Detail", "Ending", "Failure", "Plan", "Situation"]

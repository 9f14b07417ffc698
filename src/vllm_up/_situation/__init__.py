"""What every decision rests on: request, machine and engine together, and the plan so far."""

from vllm_up._situation.failed import FailedAttempt
from vllm_up._situation.failure import Death, Ending, Failure, Problem
from vllm_up._situation.plan import Change, Plan
from vllm_up._situation.situation import Situation

__all__ = ["Change", "Death", "Ending", "FailedAttempt", "Failure", "Plan", "Problem", "Situation"]

"""When compiled code that the launcher keeps is suspected of a failure, and when that is proved.

It is only ever set aside on a suspicion, and deleted once a start without it has worked.
"""

import itertools
import re
from dataclasses import replace

from vllm_up._errors import EXIT_NO_FIT, EXIT_NO_RETRY
from vllm_up._policy.decide import Verdict
from vllm_up._policy.responses import RESPONSES
from vllm_up._situation import Cause, Detail, Ending, Failure, Plan

# What Python, the loader and CUDA say of a file of code that is cut off or made for something else.
_DAMAGE = (
    r"marshal data|Non-code object|EOF read where|file too short|invalid ELF header"
    r"|undefined symbol|kernel image"
)


def names_kept_code(failure: Failure, ending: Ending) -> bool:
    """Whether the failure itself points at it."""
    if ending.caches is None:
        return False
    text = " ".join([*failure.evidence, failure.exception or ""])
    if ending.caches in text or failure.cause == Cause.DISK_FULL:
        return True
    shows_damage = Detail.DAMAGED_CACHE in failure.details or re.search(_DAMAGE, text) is not None
    return ending.had_kept_code and shows_damage


def suspects_kept_code(failure: Failure, ending: Ending) -> bool:
    could_be = RESPONSES[failure.cause].may_be_kept_code and Detail.HARDWARE not in failure.details
    return names_kept_code(failure, ending) or (ending.had_kept_code and could_be)


def is_cleared(plan: Plan) -> bool:
    """Whether an attempt without it has failed as the one with it did."""
    failures = [failure for _plan, failure in plan.history]
    return any(
        failure.cause == Cause.KEPT_CODE and later.cause in failure.details
        for failure, later in itertools.combinations(failures, 2)
    )


def for_next_start(verdict: Verdict) -> Verdict:
    """Of a launch that ends with the code set aside. Whoever restarts it has a reason to."""
    fix = "start again: compiled code that was kept may be at fault, and is now set aside"
    code = EXIT_NO_FIT if verdict.exit_code == EXIT_NO_RETRY else verdict.exit_code
    return replace(verdict, fix=f"{fix}\nelse {verdict.fix}", exit_code=code)

"""When a shortcut, forking or kept code, is suspected of a failure, and when it is cleared.

Kept code is only ever set aside on a suspicion, and deleted once a start without it has worked.
"""

import re
from dataclasses import replace

from vllm_up._errors import EXIT_NO_FIT, EXIT_NO_RETRY
from vllm_up._policy.decide import Verdict
from vllm_up._policy.responses import RESPONSES
from vllm_up._situation import Cause, Detail, Ending, Failure
from vllm_up._situation.failure import History, Incident

# What Python, the loader and CUDA say of a file of code that is cut off or made for something else.
_DAMAGE = (
    r"marshal data|Non-code object|EOF read where|file too short|invalid ELF header"
    r"|undefined symbol|kernel image"
)
# What a host lacks, however a process is started on it.
_OF_THE_HOST = (
    Detail.CCL,
    Detail.NO_USER,
    Detail.TIMEOUT,
    Detail.UUID,
    Detail.UVA,
    Detail.VOCABULARY,
)


def _names_kept_code(failure: Failure, ending: Ending) -> bool:
    """Whether the failure itself points at it."""
    if ending.caches is None:
        return False
    text = " ".join([*failure.evidence, failure.exception or ""])
    may_fill_disk = ending.had_kept_code or not ending.kept_only_kernels
    if ending.caches in text or (failure.cause == Cause.DISK_FULL and may_fill_disk):
        return True
    shows_damage = Detail.DAMAGED_CACHE in failure.details or re.search(_DAMAGE, text) is not None
    return _may_have_run_kept_code(failure, ending) and shows_damage


def _may_have_run_kept_code(failure: Failure, ending: Ending) -> bool:
    """A component brings kernels of its own, which are not among the shared ones."""
    return ending.had_kept_code and not (ending.kept_only_kernels and failure.component)


def suspects_kept_code(failure: Failure, ending: Ending) -> bool:
    could_be = (
        Cause.KEPT_CODE in RESPONSES[failure.cause].may_be_shortcut
        and Detail.HARDWARE not in failure.details
        and _may_have_run_kept_code(failure, ending)
    )
    return could_be or _names_kept_code(failure, ending)


def suspects_kept_code_of_death(failure: Failure, ending: Ending) -> bool:
    """Not for a death with no error of its own, which is most often a kill.

    Shared kernels that have served are as sound as vLLM's own, unless the error points at them.
    """
    if ending.kept_only_kernels or Detail.SILENT in failure.details:
        return _names_kept_code(failure, ending)
    return suspects_kept_code(failure, ending)


def _suspects_fork(failure: Failure, ending: Ending) -> bool:
    """Not where a component has failed, or an error names its cure, nor for a compiler's error."""
    shortcuts = RESPONSES[failure.cause].may_be_shortcut
    could_be = Cause.FORKING in shortcuts or (shortcuts and Detail.UNNAMED in failure.details)
    is_of_host = (
        failure.component or failure.named_switch or not failure.details.isdisjoint(_OF_THE_HOST)
    )
    return ending.forked and bool(could_be) and not is_of_host


def for_next_start(verdict: Verdict) -> Verdict:
    """Of a launch that ends with the code set aside. Whoever restarts it has a reason to."""
    fix = "start again: compiled code that was kept may be at fault, and is now set aside"
    code = EXIT_NO_FIT if verdict.exit_code == EXIT_NO_RETRY else verdict.exit_code
    return replace(verdict, fix=f"{fix}\nelse {verdict.fix}", exit_code=code)


def blame_shortcut(failure: Failure, ending: Ending) -> Failure | None:
    """The same failure with a shortcut as its cause, if one that was taken could explain it."""
    response = RESPONSES[failure.cause]
    if not failure.details.isdisjoint(response.passing):
        return None
    if _suspects_fork(failure, ending) and not _names_kept_code(failure, ending):
        cause = Cause.FORKING
    elif suspects_kept_code(failure, ending):
        cause = Cause.KEPT_CODE
    else:
        return None
    blamed = replace(failure, cause=cause, stands_for=failure.cause)
    return replace(blamed, details=frozenset(), component=None)


def is_cleared(incident: Incident, history: History) -> bool:
    """Whether a shortcut was blamed for it, and a start without that has failed alike."""
    later = [each.failure.cause for each in history[history.index(incident) + 1 :]]
    return Detail.CLEARED in incident.failure.details or incident.failure.stands_for in later


def is_code_at_fault(history: History) -> bool:
    suspicions = (each for each in history if each.failure.cause == Cause.KEPT_CODE)
    return any(not is_cleared(each, history) for each in suspicions)

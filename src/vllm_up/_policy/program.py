"""Plans and advice for a program that calls `LLM(...)`, whose arguments we cannot see or change."""

import re
import shlex
from collections.abc import Iterator

from vllm_up._engine.features import PLUGINS_BEFORE_CONFIG
from vllm_up._logs.diagnose import diagnose_attempt
from vllm_up._logs.events import Ended
from vllm_up._policy.decide import Verdict, remedies_for
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.first import prepare_host
from vllm_up._policy.responses import RESPONSES, advice_for
from vllm_up._request.grammar import TENSOR_PARALLEL, flag_words
from vllm_up._request.options import OPTIONS, Options
from vllm_up._situation import Cause, Plan, Situation

# vLLM's flags in our advice. `--up-` ones are ours, and those in backticks other programs'.
_FLAG = re.compile(r"`[^`]*`|--((?!up-|shm-size)[a-z-]+)")
_HONOURED = ("keep", "min_context", "memory_bytes", "reserve_bytes", "floor_bytes", "log_format")


def plan_program(situation: Situation) -> Plan:
    # The program may use every visible GPU. If it uses one, these variables do nothing.
    return prepare_host(situation, len(situation.machine.gpus), may_retry=False)


def program_warnings(situation: Situation, starts_server: bool) -> Iterator[str]:
    options, usual = situation.request.options, Options()
    given = [each for each in OPTIONS if getattr(options, each.field) != getattr(usual, each.field)]
    if (idle := [each.flag for each in given if each.field not in _HONOURED]) and not starts_server:
        yield f"{', '.join(idle)}: only a `vllm serve` gets this from `run`, and LLM(...) does not"
    may_cap = situation.engine.has(PLUGINS_BEFORE_CONFIG) and situation.engine.version
    needs_cap = options.memory_bytes or options.reserve_bytes or situation.unified
    if needs_cap and not starts_server and (not may_cap or "VLLM_PLUGINS" in situation.request.env):
        why = "VLLM_PLUGINS is set" if may_cap else "this vLLM is too old, or was not found"
        yield f"LLM(...) cannot be capped, because {why}; give it a gpu_memory_utilization"


def verdict_for_program(situation: Situation, plan: Plan, ended: Ended) -> Verdict | None:
    """The surest remedy, in the words of `LLM(...)`. The program's own failures get no comment."""
    summary, failure = ended.summary, diagnose_attempt(ended.summary, ended.ending)
    in_vllm = summary.core_began or failure.figures or ended.ending.guard
    is_named = failure.cause != Cause.OTHER and (
        in_vllm or not RESPONSES[failure.cause].not_only_vllm
    )
    # A launcher inside the program has had its own last words.
    if not (summary.fatal or is_named) or summary.launcher_said:
        return None
    failure = failure.quoted(situation.request.secrets)
    ranks = int(failure.figures.get("tensor_parallel_size", len(situation.machine.gpus)))
    # This is advice, so it need not stop at a minimum context.
    situation = situation.with_min_context(situation.request.options.min_context or 1)
    failed = FailedAttempt(situation.with_flags({TENSOR_PARALLEL: ranks}), plan, failure, last=True)
    fix = advice_for(failed)
    if (remedy := next(remedies_for(failed), None)) and remedy.flags:
        values = {flag: -1 if value == "auto" else value for flag, value in remedy.flags.items()}
        arguments = ", ".join(f"{flag}={value!r}" for flag, value in values.items())
        fix = f"pass {arguments} to LLM(...)"
    if remedy and (variables := dict(remedy.env.items() - plan.env.items())):
        words = shlex.join(sorted(flag_words(variables)))
        fix += f"\n{'and' if remedy.flags else 'or'} try with {words}"
    fix = _FLAG.sub(lambda flag: flag[1].replace("-", "_") if flag[1] else flag[0], fix)
    return Verdict(failure, fix, ended.ending.exit_code or 0)

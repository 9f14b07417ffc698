"""Plans and advice for a program that calls `LLM(...)`. It gets one start, and no retry."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from vllm_up._engine.features import PLUGINS_BEFORE_CONFIG
from vllm_up._logs.diagnose import diagnose_attempt
from vllm_up._logs.events import Ended
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._memory.placement import emptier_gpus
from vllm_up._policy.actions import Action, Began
from vllm_up._policy.decide import Verdict, remedies_for
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.first import prepare_host
from vllm_up._policy.recall import is_of_memory
from vllm_up._policy.responses import RESPONSES, advice_for
from vllm_up._policy.state import Launch, Stage, Transition, report_ready
from vllm_up._request.grammar import MAX_MODEL_LEN, TENSOR_PARALLEL, UTILIZATION, flag_words
from vllm_up._request.options import DEFAULT_ATTEMPTS, OPTIONS, Options
from vllm_up._situation import Cause, Plan, Situation
from vllm_up._situation.situation import UP_PHASES

# vLLM's flags in our advice. `--up-` ones are ours, and those in backticks other programs'.
_FLAG = re.compile(r"`[^`]*`|--((?!up-|shm-size)[a-z-]+)")
# A remark on what a retry could do by itself.
_PERMISSION = re.compile(r" \(--up-allow [a-z0-9-]+\)")
_HONOURED = (
    "keep",
    "min_context",
    "memory_bytes",
    "requests",
    "reserve_bytes",
    "floor_bytes",
    "log_format",
    "observe",
)
# The other permissions take a retry.
_PERMISSIONS = frozenset(["other-gpus"])


def plan_program(situation: Situation) -> Plan:
    # The program may use every visible GPU. If it uses one, these variables do nothing.
    return prepare_host(situation, len(situation.machine.gpus), may_retry=False)


def keeping_context(situation: Situation) -> Situation:
    """For a program that catches a failed start. It may have a better way out than a cut."""
    options = situation.request.options
    options = replace(options, keep=options.keep | {"context"})
    return replace(situation, request=replace(situation.request, options=options))


def begin_program(situation: Situation, checkpoint: Checkpoint | None) -> Transition:
    """The start of one `LLM(...)`, as a last attempt that only mends can help."""
    # With one attempt the first plan counts on no remedy, and the context is never cut.
    attempts = DEFAULT_ATTEMPTS if situation.is_mended_at_the_cache else 1
    options = replace(situation.request.options, attempts=attempts)
    situation = replace(situation, request=replace(situation.request, options=options))
    launch = Launch(situation, Stage.STARTING, Began(checkpoint=checkpoint), starts=attempts)
    launch = launch.with_history(())
    # `run` has seen to the rest of the plan.
    caps: list[Action] = [it for it in launch.plan.changes if it.setting == UTILIZATION]
    return replace(launch, said=launch.plan), caps


def finish_program(launch: Launch) -> list[Action]:
    """What is left to say once the engine has come up."""
    return report_ready(launch)[1]


def as_arguments(text: str) -> str:
    """Our words, with the arguments of `LLM(...)` in place of vLLM's flags."""
    text = _PERMISSION.sub("", text)
    return _FLAG.sub(lambda flag: flag[1].replace("-", "_") if flag[1] else flag[0], text)


def program_warnings(situation: Situation, starts_server: bool) -> Iterator[str]:
    options, usual = situation.request.options, Options()
    given = [each for each in OPTIONS if getattr(options, each.field) != getattr(usual, each.field)]
    idle = [each.flag for each in given if each.field not in (*_HONOURED, "allow")]
    idle += [f"--up-allow {name}" for name in sorted(options.allow - _PERMISSIONS)]
    if idle and not starts_server:
        yield f"{', '.join(idle)}: only a `vllm serve` gets this from `run`, and LLM(...) does not"
    may_cap = situation.engine.has(PLUGINS_BEFORE_CONFIG) and situation.engine.version
    needs_cap = options.memory_bytes or options.reserve_bytes or situation.unified
    if needs_cap and not starts_server and (not may_cap or "VLLM_PLUGINS" in situation.request.env):
        why = "VLLM_PLUGINS is set" if may_cap else "this vLLM is too old, or was not found"
        yield f"LLM(...) cannot be capped, because {why}; give it a gpu_memory_utilization"
    elif options.requests and not starts_server and not situation.may_be_mended:
        yield "--up-requests is not applied to this vLLM's LLM(...); give --up-memory instead"


def verdict_for_program(situation: Situation, plan: Plan, ended: Ended) -> Verdict | None:
    """The surest remedy, in the words of `LLM(...)`. The program's own failures get no comment."""
    summary, failure = ended.summary, diagnose_attempt(ended.summary, ended.ending)
    in_vllm = summary.core_began or failure.figures or ended.ending.guard
    is_named = failure.cause != Cause.OTHER and (
        bool(in_vllm) or not RESPONSES[failure.cause].not_only_vllm
    )
    # A program may go on from a failed start. And some releases call their engine's end a death
    # when the program exits on an error of its own.
    if summary.came_up:
        is_of_vllm = is_named and failure.phase in UP_PHASES
    else:
        is_of_vllm = is_named or bool(summary.fatal)
    # A launcher inside the program has had its own last words.
    if not is_of_vllm or summary.launcher_said:
        return None
    failure = failure.quoted(situation.request.secrets)
    other = emptier_gpus(situation) if is_of_memory(failure) else None
    ranks = int(failure.figures.get("tensor_parallel_size", len(situation.machine.gpus)))
    # This is advice, so it need not stop at a minimum context.
    situation = situation.with_min_context(situation.request.options.min_context or 1)
    failed = FailedAttempt(situation.with_flags({TENSOR_PARALLEL: ranks}), plan, failure, last=True)
    fix = advice_for(failed)
    if (remedy := next(remedies_for(failed), None)) and remedy.flags:
        values = {flag: -1 if value == "auto" else value for flag, value in remedy.flags.items()}
        arguments = ", ".join(f"{flag}={value!r}" for flag, value in values.items())
        fix = f"pass {arguments} to LLM(...)"
        length, threshold = remedy.flags.get(MAX_MODEL_LEN), failed.threshold
        if threshold and isinstance(length, int) and length <= threshold.tokens:
            fix += f", though {threshold}"
    if remedy and (variables := dict(remedy.env.items() - plan.env.items())):
        words = shlex.join(sorted(flag_words(variables)))
        fix += f"\n{'and' if remedy.flags else 'or'} try with {words}"
    if other and other.advice not in fix:
        fix = f"{other.advice}\nor {fix}"
    return Verdict(failure, as_arguments(fix), ended.ending.exit_code or 0)

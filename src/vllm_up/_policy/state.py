"""All that a launch knows between two events."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vllm_up._logs.events import Ended
from vllm_up._logs.log import LogSummary
from vllm_up._machine.readings import Machine, Problem
from vllm_up._memory.budget import pools
from vllm_up._policy.actions import Action, Began, Warn
from vllm_up._policy.disproof import is_disproved
from vllm_up._policy.failed import FailedAttempt, Tried
from vllm_up._policy.lessons import is_of_switch
from vllm_up._policy.recall import is_shortage, without_in_vain, worth_remembering
from vllm_up._policy.remedies.context import LONGER_IS_REFUSED
from vllm_up._policy.replay import Course, replay
from vllm_up._policy.requests import requests_warnings, with_kept_requests
from vllm_up._policy.threshold import with_threshold
from vllm_up._request.grammar import KV_CACHE_BYTES, MAX_MODEL_LEN, UTILIZATION, Value
from vllm_up._situation import Cause, Change, Failure, Plan, Situation
from vllm_up._situation.failure import History, Outcome, Record, Seen

Figures = Mapping[str, float]
# Of these the largest over all ranks counts. Of the others it is the least.
_LARGEST = ("peak_gib", "graphs_gib", "overrun_gib", "layers", "request_gib", "no_batch_fits")


class Stage(enum.Enum):
    NEW = enum.auto()
    # Its only start is put off, in case a neighbour is about to leave.
    WAITING = enum.auto()
    STARTING = enum.auto()
    # The attempt is being ended, or has been, since its plan rests on something outdated.
    REPLANNING = enum.auto()
    INSPECTING = enum.auto()
    RECOVERING = enum.auto()
    SERVING = enum.auto()
    DEAD = enum.auto()
    RESTARTING = enum.auto()


@dataclass(frozen=True)
class Told:
    """The figures that the engine's processes have reported during an attempt."""

    by_process: Mapping[int, Figures] = field(default_factory=dict)
    # The free bytes that each worker has seen, each time that it was asked to look again.
    looks: Mapping[int, tuple[float, ...]] = field(default_factory=dict)

    def adding(self, pid: int, figures: Figures) -> "Told":
        own = {**self.by_process.get(pid, {}), **figures}
        return replace(self, by_process={**self.by_process, pid: own})

    @property
    def workers(self) -> list[Figures]:
        return [figures for figures in self.by_process.values() if "device_gib" in figures]

    @property
    def figures(self) -> dict[str, float]:
        """Those of the whole engine, which its tightest rank limits."""
        merged: dict[str, float] = {}
        for figures in self.by_process.values():
            for name, value in figures.items():
                choose = max if name.endswith(_LARGEST) else min
                merged[name] = choose(value, merged.get(name, value))
        if self.workers:
            fullest = min(self.workers, key=lambda it: it["start_free_gib"] / it["device_gib"])
            merged |= {name: fullest[name] for name in ("start_free_gib", "device_gib")}
        return merged


@dataclass(frozen=True)
class Launch:
    situation: Situation
    stage: Stage = Stage.NEW
    began: Began = field(default_factory=Began)
    # Only `with_history` sets these two, so that the plan is always the history's replay.
    history: History = ()
    course: Course = field(default_factory=Course)
    # How often vLLM has been started. That is more often than it has failed, after a new plan.
    starts: int = 0
    # The Unix time of each restart.
    restarts: tuple[float, ...] = ()
    # The plan and the context that have been reported.
    said: Plan = field(default_factory=Plan)
    said_tokens: Value | None = None
    # What the log and the plugin have told of the present attempt.
    log: LogSummary = field(default_factory=LogSummary)
    told: Told = field(default_factory=Told)
    # Others held memory before vLLM's imports, and that reading has yet to be repeated.
    awaits_reading: bool = False
    # How often a log that shows no progress has been looked at meanwhile.
    quiet_ticks: int = 0
    # What was seen to be wrong with the line. It decides nothing, and is told again in a verdict.
    findings: tuple[Problem, ...] = ()
    # A failure that waits for its attempt to end, or for a look at the machine, and that end.
    failure: Failure | None = None
    ended: Ended | None = None

    def with_history(self, history: History) -> "Launch":
        course = replay(self.situation, self.began.checkpoint, without_in_vain(history))
        situation = with_threshold(self.situation, self.began.checkpoint)
        return replace(self, situation=situation, history=history, course=course)

    def with_machine(self, machine: Machine) -> "Launch":
        return replace(self, situation=replace(self.situation, machine=machine))

    def seen(self, time: float | None = None) -> Seen:
        """The surroundings of the present attempt, by default as of the launch's beginning."""
        seen, shm = self.began.seen, self.situation.machine.shm
        return replace(
            seen,
            time=time or seen.time,
            memory=tuple((pool.free_bytes, pool.spare_bytes) for pool in pools(self.situation)),
            shm_free_bytes=shm.free_bytes if shm else None,
        )

    def record(self, outcome: Outcome) -> Record:
        """What a later launch may take up of this one."""
        # Nodes have to match, so none may go by what it alone has learned.
        if self.situation.one_of_several_nodes:
            return Record()
        history = without_in_vain(self.history)
        if outcome is Outcome.WORKED and self.cut_is_disproved:
            history = tuple(each for each in history if not is_shortage(each))
        return worth_remembering(history, outcome)

    @property
    def plan(self) -> Plan:
        """Once it serves, with a number for `auto`, so that its flags give that server again."""
        if self.stage is not Stage.SERVING:
            return self.course.plan
        figures = self.summary.figures
        plan = with_kept_requests(self.course.plan, figures)
        if plan.flags.get(MAX_MODEL_LEN) != "auto":
            return plan
        if "fitted_len" not in figures:
            flags = {flag: value for flag, value in plan.flags.items() if flag != MAX_MODEL_LEN}
            return replace(plan, flags=flags)
        reason = f"vLLM chose the longest that fits; {LONGER_IS_REFUSED}"
        return plan.with_flag(MAX_MODEL_LEN, "auto", int(figures["fitted_len"]), reason)

    @property
    def tried(self) -> list[Tried]:
        """The attempts of this launch that have failed."""
        ended = (each for each in self.course.tried if each.incident.ended_attempt)
        return [each for each in ended if not each.incident.is_remembered]

    @property
    def attempt(self) -> int:
        return len(self.tried) + 1

    @property
    def attempts_left(self) -> int:
        return self.situation.request.options.attempts - self.starts

    @property
    def forks(self) -> bool:
        return self.situation.wants_forking and self.plan.may_fork

    @property
    def uses_kept_code(self) -> bool:
        """Not in the last of several starts, if nothing has shown that plain vLLM would fail."""
        is_last = self.starts > 1 and self.attempts_left == 0
        has_failed = any(each.failure.cause != Cause.FORKING for each in self.tried)
        return self.plan.may_use_caches and (has_failed or not is_last)

    @property
    def was_mended(self) -> bool:
        return any(each.is_in_place and not each.is_remembered for each in self.history[-1:])

    @property
    def has_learned_less_cache(self) -> bool:
        """Another kernel may leave less too, which counts if the context had been whole."""
        was_whole = any("fitted_len" not in each.figures for each in self.learned_switches)
        return was_whole or not self.course.learned.isdisjoint([UTILIZATION, KV_CACHE_BYTES])

    @property
    def learned_switches(self) -> list[Failure]:
        """The deaths for which the plan does without a part."""
        return [it.failure for it in self.history if is_of_switch(it) and self.course.learned]

    @property
    def summary(self) -> LogSummary:
        return self.with_told(self.log)

    def with_told(self, log: LogSummary) -> LogSummary:
        """The engine's own figures go before its log's, which a mend has outdated."""
        return replace(log, figures={**log.figures, **self.told.figures})

    @property
    def least_tokens(self) -> int:
        """The least length that vLLM may choose for itself: `auto` has no minimum of its own."""
        if self.course.plan.flags.get(MAX_MODEL_LEN) == "auto":
            failed = (
                FailedAttempt(self.situation, it.plan, it.failure) for it in self.course.tried
            )
            return max([self.situation.min_context, *(it.least_with_same_answers for it in failed)])
        return self.situation.request.options.min_context or 0

    @property
    def held_tokens(self) -> int | None:
        """The context of the present attempt, where vLLM or the launcher has shortened it."""
        length = self.summary.figures.get("fitted_len") or self.plan.flags.get(MAX_MODEL_LEN)
        return int(length) if isinstance(length, int | float) else None

    @property
    def cut_is_disproved(self) -> bool:
        return is_disproved(self.situation, self.course, self.log.figures)

    def gave_up_after(self, failure: Failure) -> bool:
        """Whether the last launch went on from this very failure, and that led nowhere."""
        in_vain = [each for each in self.history if each.was_in_vain]
        return len(in_vain) > 1 and in_vain[0].failure.cause == failure.cause


Transition = tuple[Launch, list[Action]]


def report_changes(launch: Launch, *, with_context: bool = True) -> Transition:
    """Reports how the plan differs from what has been said. The context's steps count as one."""
    said, plan = launch.said, launch.plan
    new = [change for change in plan.changes if change not in said.changes]
    undone = [
        Change(setting, value, None, "no longer needed")
        for setting, value in said.settings.items()
        if setting not in plan.settings and all(change.setting != setting for change in new)
    ]
    changes: list[Action] = [it for it in (*undone, *new) if it.setting != MAX_MODEL_LEN]
    context, tokens = plan.context_change, launch.said_tokens
    if with_context and context and context.new != tokens:
        changes.append(context)
        tokens = context.new
    elif with_context and tokens and MAX_MODEL_LEN not in plan.flags:
        changes.append(Change(MAX_MODEL_LEN, tokens, None, "no longer needed"))
        tokens = None
    return replace(launch, said=plan, said_tokens=tokens), changes


def report_ready(launch: Launch) -> Transition:
    """Reports what is known only once the engine has come up."""
    launch, changes = report_changes(replace(launch, stage=Stage.SERVING))
    warnings = requests_warnings(launch.situation, launch.plan, launch.summary.figures)
    return launch, [*changes, *map(Warn, warnings)]

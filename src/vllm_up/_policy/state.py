"""All that a launch knows between two events."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vllm_up._logs.log import LogSummary
from vllm_up._policy.decide import Verdict
from vllm_up._policy.events import Began
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.lost import LostMemory
from vllm_up._policy.recall import HOPELESS, MAX_STEPS, WORKED, Recalled, Record, Step, is_of_memory
from vllm_up._policy.responses import RESPONSES, Holds
from vllm_up._policy.told import Told
from vllm_up._request.command import Value
from vllm_up._request.grammar import KV_CACHE_BYTES, MAX_MODEL_LEN, UTILIZATION
from vllm_up._situation import Cause, Ending, Failure, Plan, Situation

# A cut leaves a cache for 1.01 requests, and a little more once margins are spent.
_SPARE_REQUESTS = 1.15


class Stage(enum.Enum):
    NEW = enum.auto()
    STARTING = enum.auto()
    # The attempt is being ended, or has been, since its plan rests on something outdated.
    REPLANNING = enum.auto()
    INSPECTING = enum.auto()
    RECOVERING = enum.auto()
    SERVING = enum.auto()
    RESTARTING = enum.auto()


@dataclass(frozen=True)
class Launch:
    situation: Situation
    stage: Stage = Stage.NEW
    began: Began = field(default_factory=Began)
    plan: Plan = field(default_factory=Plan)
    # The present attempt's log, and the attempts before it that count against the limit.
    log: LogSummary = field(default_factory=LogSummary)
    tried: tuple[tuple[Plan, Failure], ...] = ()
    # What a record of this launch holds: its failures, and the memory that its plans rest on.
    steps: tuple[Step, ...] = ()
    memory: tuple[tuple[int, int], ...] = ()
    # The earlier launch that the plan comes from, until an attempt of this one has failed.
    recalled: Recalled | None = None
    # What the plugin has told of the present attempt, and each worker's looks at its free bytes.
    told: Told = field(default_factory=Told)
    looks: Mapping[int, tuple[float, ...]] = field(default_factory=dict)
    # Others held memory before vLLM's imports, and that reading has yet to be repeated.
    awaits_reading: bool = False
    replans: int = 0
    # The context that has been reported.
    said_tokens: Value | None = None
    # Others took memory during an attempt, so its failure says nothing of a later launch.
    disturbed: bool = False
    lost: LostMemory = field(default_factory=LostMemory)
    # The failure that is being looked into, and how its attempt ended.
    inspecting: tuple[Failure, Ending] | None = None
    # The attempt is being ended for this, although vLLM itself has not failed.
    rejected: Failure | None = None
    # It stands unless a last reading shows more memory free.
    verdict: Verdict | None = None
    # The attempt was mended while it ran.
    was_fitted: bool = False
    # The settings that earlier deaths have changed, and the Unix time of each restart.
    learned: frozenset[str] = frozenset()
    restarts: tuple[float, ...] = ()

    @property
    def attempt(self) -> int:
        return len(self.tried) + 1

    @property
    def attempts_left(self) -> int:
        return self.situation.request.options.attempts - self.attempt

    @property
    def failures_ahead(self) -> list[Failure]:
        """What followed from this plan on, in the earlier launch that gave up."""
        tried = self.recalled.tried if self.recalled else ()
        return [failure for _plan, failure in tried[len(self.plan.history) :]]

    @property
    def has_learned_less_cache(self) -> bool:
        return not self.learned.isdisjoint([UTILIZATION, KV_CACHE_BYTES])

    @property
    def summary(self) -> LogSummary:
        return self.with_told(self.log)

    def with_told(self, log: LogSummary) -> LogSummary:
        """The engine's own figures go before its log's, which a mend has outdated."""
        return replace(log, figures={**log.figures, **self.told.figures})

    @property
    def least_tokens(self) -> int:
        """The least length that vLLM may choose for itself: `auto` has no minimum of its own."""
        if self.plan.flags.get(MAX_MODEL_LEN) == "auto":
            return self.situation.min_context
        return self.situation.request.options.min_context or 0

    @property
    def held_tokens(self) -> int | None:
        """The context of the present attempt, where vLLM or the launcher has shortened it."""
        length = self.summary.figures.get("fitted_len") or self.plan.flags.get(MAX_MODEL_LEN)
        return int(length) if isinstance(length, int | float) else None

    @property
    def cut_is_disproved(self) -> bool:
        """The context was cut to fit the cache, and this one holds all of it, or far more."""
        length = self.plan.flags.get(MAX_MODEL_LEN)
        cuts = [each for each in self.plan.history if each[1].cause == Cause.KV_TOO_SMALL]
        if not isinstance(length, int) or not cuts:
            return False
        whole = FailedAttempt(self.situation, *cuts[0]).context or math.inf
        attempt = FailedAttempt(
            self.situation, self.plan, Failure(Cause.OTHER, (), self.log.figures)
        )
        return (attempt.requests_cached or 0) >= min(_SPARE_REQUESTS, whole / length)

    def record(self, outcome: str) -> Record | None:
        """What a later launch may take up of this one."""
        is_doubtful = self.disturbed or (outcome == WORKED and self.cut_is_disproved)
        # What was mended in place since the last failed attempt is mended again, at no cost.
        failed = [at for at, step in enumerate(self.steps) if not step.is_in_place]
        steps = tuple(
            step
            for step in self.steps[: max(failed, default=-1) + 1]
            if RESPONSES[step.failure.cause].holds is not Holds.NEVER
            and not (is_doubtful and is_of_memory(step.failure))
            and not (step.guessed and outcome == WORKED)
        )
        # Nodes have to match, so none may go by what it alone has learned.
        if self.situation.one_of_several_nodes or not 0 < len(steps) <= MAX_STEPS:
            return None
        if outcome == HOPELESS and steps[-1] is not self.steps[-1]:
            return None
        now, shm = self.began.present, self.situation.machine.shm
        free = shm.free_bytes if shm else None
        return Record(outcome, steps, self.memory, now.place, now.time, now.model, free)

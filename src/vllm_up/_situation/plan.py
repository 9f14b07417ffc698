"""What one attempt adds to the user's line, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vllm_up._request.grammar import MAX_MODEL_LEN, QUIET_PATHS, Value, flag_words


@dataclass(frozen=True)
class Change:
    # A flag, with its dashes, a variable, or /dev/shm.
    setting: str
    old: Value | None
    # None where a flag of ours is withdrawn, or a variable dropped.
    new: Value | None
    reason: str


@dataclass(frozen=True)
class Plan:
    flags: Mapping[str, Value] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    # Variables that the engine does not inherit.
    dropped: frozenset[str] = frozenset()
    # The size of a tmpfs that the engine gets in place of /dev/shm.
    shm_bytes: int | None = None
    # It may be forked from one import, and may use the compiled code that the launcher keeps.
    may_fork: bool = True
    may_use_caches: bool = True
    # Every change so far, oldest first, including those that a later one replaced.
    changes: tuple[Change, ...] = ()
    # What failed attempts showed: a higher fraction fails, and vLLM refuses these flags, or fewer
    # batched tokens than this.
    fraction_limit: float = 1.0
    refused: frozenset[str] = frozenset()
    least_batched_tokens: int = 0
    # A server ran out of memory above this, so it is not raised further for a part of its context.
    serving_limit: float = 1.0
    # The fraction before spare cache was first given up to make room for graphs.
    fraction_before_graphs: float | None = None
    # The fraction and the context that fitted before our margins were spent on more context.
    with_margins: tuple[float, int] | None = None

    @property
    def settings(self) -> dict[str, Value]:
        return {**self.env, **self.flags}

    @property
    def changes_engine(self) -> bool:
        """Whether any of its flags is for more than the API server's log."""
        return bool(self.flags.keys() - {QUIET_PATHS})

    @property
    def words(self) -> list[str]:
        """The variables and flags as a user would type them."""
        return flag_words(self.settings)

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        kept = {name: value for name, value in inherited.items() if name not in self.dropped}
        return {**kept, **self.env}

    def runs_like(self, other: "Plan") -> bool:
        return self._start == other._start

    @property
    def _start(self) -> tuple[object, ...]:
        return self.flags, self.env, self.shm_bytes, self.may_fork, self.may_use_caches

    @property
    def context_change(self) -> Change | None:
        """From what the user had to the number that this plan has, however many steps it took."""
        steps = [change for change in self.changes if change.setting == MAX_MODEL_LEN]
        if not steps or not isinstance(self.flags.get(MAX_MODEL_LEN), int):
            return None
        return replace(steps[-1], old=steps[0].old)

    @property
    def net_changes(self) -> list[Change]:
        """The changes as they are reported: the context's steps as one, and last."""
        others = [change for change in self.changes if change.setting != MAX_MODEL_LEN]
        return [*others, self.context_change] if self.context_change else others

    def changes_since(self, earlier: "Plan") -> tuple[Change, ...]:
        return self.changes[len(earlier.changes) :]

    def noting(self, *changes: Change) -> "Plan":
        real = (change for change in changes if change.old != change.new)
        return replace(self, changes=(*self.changes, *real))

    def with_flag(self, flag: str, old: Value | None, new: Value, reason: str) -> "Plan":
        return replace(self.noting(Change(flag, old, new, reason)), flags={**self.flags, flag: new})

    def with_variable(self, name: str, value: str, reason: str, old: str | None = None) -> "Plan":
        change = Change(name, self.env.get(name, old), value, reason)
        return replace(self.noting(change), env={**self.env, name: value})

    def with_default(self, env: Mapping[str, str], name: str, value: str, reason: str) -> "Plan":
        """A variable that neither the user, in `env`, nor this plan has set."""
        return self if name in env or name in self.env else self.with_variable(name, value, reason)

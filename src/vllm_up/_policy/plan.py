"""What one attempt adds to the user's line, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vllm_up._request.command import Value, flag_words


@dataclass(frozen=True)
class Change:
    # A flag, with its dashes, or a variable.
    setting: str
    old: Value | None
    new: Value
    reason: str

    def as_json(self) -> dict[str, Value | None]:
        return {"setting": self.setting, "from": self.old, "to": self.new, "reason": self.reason}


@dataclass(frozen=True)
class Plan:
    flags: Mapping[str, Value] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    # Every change so far, oldest first, including those that a later one replaced.
    changes: tuple[Change, ...] = ()
    # The causes of the attempts before this one.
    after: tuple[str, ...] = ()
    # Those attempts showed that a higher fraction fails.
    fraction_limit: float = 1.0
    # The fraction before spare cache was first given up to make room for graphs.
    fraction_before_graphs: float | None = None

    @property
    def words(self) -> list[str]:
        """The variables and flags as a user would type them."""
        return flag_words({**self.env, **self.flags})

    def with_flag(self, flag: str, old: Value | None, new: Value, reason: str) -> "Plan":
        changes = (*self.changes, Change(flag, old, new, reason))
        return replace(self, flags={**self.flags, flag: new}, changes=changes)

    def changes_since(self, earlier: "Plan") -> tuple[Change, ...]:
        return self.changes[len(earlier.changes) :]

    def with_variable(self, name: str, value: str, reason: str) -> "Plan":
        changes = (*self.changes, Change(name, self.env.get(name), value, reason))
        return replace(self, env={**self.env, name: value}, changes=changes)

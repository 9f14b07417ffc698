"""Starts an attempt with all that saves it time, as far as its plan allows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vllm_up._process.channel import Channel
from vllm_up._process.parent import Parent
from vllm_up._process.supervisor import Supervisor
from vllm_up._situation import Ending, Plan, Situation


@dataclass(frozen=True)
class Shortcuts:
    parent: Parent | None = None
    channel: Channel | None = None
    # The variables that lead to kept code, its folder, and whether that held any before.
    cache_env: Mapping[str, str] = field(default_factory=dict)
    caches: str | None = None
    is_warm: bool = False

    def start(
        self, supervisor: Supervisor, situation: Situation, plan: Plan, stdout: int, stderr: int
    ) -> int:
        env = {**self.cache_env, **plan.environment(situation.request.env)}
        env = self.channel.with_plugin(env) if self.channel else env
        if self.parent:
            return self.parent.start(situation, plan, env, stdout, stderr)
        # The kernel does not see GPU memory, so it might take sshd instead.
        return supervisor.spawn(
            situation.command(plan),
            env,
            stdout,
            stderr,
            shm_bytes=plan.shm_bytes,
            dies_first=situation.unified,
        )

    def noted_in(self, ending: Ending) -> Ending:
        return replace(
            ending, forked=self.has_forked(), caches=self.caches, had_kept_code=self.is_warm
        )

    def has_forked(self) -> bool:
        if self.parent:
            self.parent.listen()
        return bool(self.parent and self.parent.imports_s)

"""Starts an attempt with all that saves it time, as far as its plan allows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vllm_up._process.channel import Channel
from vllm_up._process.parent import Parent
from vllm_up._process.supervisor import Supervisor
from vllm_up._situation import Ending, Plan, Situation


@dataclass(frozen=True)
class Kept:
    """What an attempt has of the kept code."""

    # The variables that lead vLLM and its libraries there.
    env: Mapping[str, str] = field(default_factory=dict)
    folder: str | None = None
    # It held code before this start.
    is_warm: bool = False


@dataclass(frozen=True)
class Shortcuts:
    parent: Parent | None = None
    channel: Channel | None = None
    kept: Kept = field(default_factory=Kept)

    def start(
        self, supervisor: Supervisor, situation: Situation, plan: Plan, stdout: int, stderr: int
    ) -> int:
        env = {**self.kept.env, **plan.environment(situation.request.env)}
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

    def finish(self, situation: Situation, ending: Ending) -> Ending:
        """The ending of an attempt, with the shortcuts that it took."""
        if self.parent:
            self.parent.listen()
            # On unified memory a parent would be taken for memory that the driver has kept.
            if situation.unified:
                self.parent.close()
        forked = bool(self.parent and self.parent.imports_s)
        kept = self.kept
        return replace(ending, forked=forked, caches=kept.folder, had_kept_code=kept.is_warm)

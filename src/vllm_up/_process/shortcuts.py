"""Starts an attempt with all that saves it time, as far as its plan allows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from vllm_up._helper import with_hooks
from vllm_up._hook.vllm_up_plugin import collector, tokenizer, uploads
from vllm_up._logs.log import LogSummary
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
    # Those for the plugin, which leads vLLM's compilers to the shared kernels.
    plugin_env: Mapping[str, str] = field(default_factory=dict)
    # It held code before this start.
    is_warm: bool = False
    only_kernels: bool = False

    def noted_in(self, ending: Ending) -> Ending:
        return replace(
            ending,
            caches=self.folder,
            had_kept_code=self.is_warm,
            kept_only_kernels=self.only_kernels,
        )


class Fetching(Protocol):
    """Work on the weights that goes on beside an attempt."""

    @property
    def pids(self) -> set[int]: ...

    def start(self, env: Mapping[str, str]) -> None: ...

    def note_load(self) -> None: ...

    def end(self) -> None: ...


@dataclass(frozen=True)
class Shortcuts:
    parent: Parent | None = None
    channel: Channel | None = None
    kept: Kept = field(default_factory=Kept)
    weights: Fetching | None = None

    def start(
        self, supervisor: Supervisor, situation: Situation, plan: Plan, stdout: int, stderr: int
    ) -> int:
        env = {**self.kept.env, **plan.environment(situation.request.env)}
        if self.channel:
            env = (
                with_hooks(env) | self.channel.variables(situation) | self._plugin_parts(situation)
            )
        pid = self._spawn(supervisor, situation, plan, env, (stdout, stderr))
        if self.weights:
            self.weights.start(env)
        return pid

    def _plugin_parts(self, situation: Situation) -> dict[str, str]:
        """The variables for those that only save time. An ordinary start has only kept code's."""
        env, request = dict(self.kept.plugin_env), situation.request
        if self.parent is None:
            return env
        if not request.names_ray:
            env[tokenizer.VARIABLE] = "1"
        # Another worker may never come to the warm-up that ends the hold.
        if not (situation.on_cpu or request.has("--worker-cls")):
            env[collector.VARIABLE] = "1"
        if situation.unified and "GB10" in situation.gpus[0].name:
            env[uploads.VARIABLE] = "1"
        return env

    def _spawn(
        self,
        supervisor: Supervisor,
        situation: Situation,
        plan: Plan,
        env: Mapping[str, str],
        outputs: tuple[int, int],
    ) -> int:
        if self.parent:
            return self.parent.start(situation, plan, env, *outputs)
        # The kernel does not see GPU memory, so it might take sshd instead.
        return supervisor.spawn(
            situation.command(plan),
            env,
            *outputs,
            shm_bytes=plan.shm_bytes,
            dies_first=situation.unified,
        )

    def follow(self, summary: LogSummary) -> None:
        if self.weights and "load" in summary.reached:
            self.weights.note_load()

    def finish(self, ending: Ending) -> Ending:
        """The ending of an attempt, with the shortcuts that it took."""
        if self.weights:
            self.weights.end()
        if self.parent:
            self.parent.finish_start()
            if (first := ending.first_exit) and first.exit_code is None:
                first = replace(first, exit_code=self.parent.exit_codes.get(first.pid))
                ending = replace(ending, first_exit=first)
        forked = bool(self.parent and self.parent.imports_s)
        return self.kept.noted_in(replace(ending, forked=forked))

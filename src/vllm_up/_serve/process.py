"""vLLM's real processes, with what makes them start sooner: forks and the plugin."""

from vllm_up._process.attempt import Attempt
from vllm_up._process.channel import Channel
from vllm_up._process.parent import Parent, why_not_forkable
from vllm_up._process.shortcuts import Kept, Shortcuts
from vllm_up._process.supervisor import Supervisor, trim_heap
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import Saved
from vllm_up._situation import Plan, Situation


class VllmProcess:
    def __init__(self, situation: Situation, supervisor: Supervisor, reporter: Reporter) -> None:
        self._situation, self._supervisor, self._outputs = situation, supervisor, reporter.outputs
        self._obstacle = why_not_forkable(situation)
        if self._obstacle and situation.request.options.fast == "on":
            reporter.warn(f"--up-fast is not applied, because {self._obstacle}")
        self._parent: Parent | None = None
        self._channel: Channel | None = None

    def prepare(self, situation: Situation, plan: Plan, kept: Kept, *, forks: bool) -> Attempt:
        if forks and not self._obstacle:
            self._parent = self._parent or Parent(self._supervisor)
        elif self._parent:
            self._parent.close()
            self._parent = None
        if situation.may_be_mended:
            self._channel = self._channel or Channel()
        shortcuts = Shortcuts(self._parent, self._channel, kept)
        return Attempt(self._supervisor, self._outputs, situation, plan, shortcuts)

    def finish_start(self) -> Saved:
        parent, channel = self._parent, self._channel
        self._parent = self._channel = None
        if channel:
            channel.close()
        trim_heap()
        if parent is None:
            return Saved(note=self._hint())
        parent.close()
        note = (
            f"not every process was forked, since {parent.declined[0]}" if parent.declined else None
        )
        return Saved(parent.forks, round(parent.imports_s or 0, 1), note=note)

    def _hint(self) -> str | None:
        situation = self._situation
        if situation.request.options.fast != "auto" or situation.on_cpu or self._obstacle:
            return None
        return "--up-fast on imports vLLM once and may start sooner; it has not run on a GPU yet"

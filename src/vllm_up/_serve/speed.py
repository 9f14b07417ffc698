"""All that a launch does to start sooner than plain vLLM, until it serves."""

from vllm_up._process.channel import Channel
from vllm_up._process.parent import Parent, why_not_forkable
from vllm_up._process.shortcuts import Shortcuts
from vllm_up._process.supervisor import Supervisor
from vllm_up._serve.caches import Caches, image_bytecode
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import Saved
from vllm_up._situation import Plan, Situation


class Speed:
    def __init__(self, situation: Situation, supervisor: Supervisor, reporter: Reporter) -> None:
        self._situation, self._supervisor, self._reporter = situation, supervisor, reporter
        self.caches = Caches(situation, reporter)
        self._obstacle = why_not_forkable(situation)
        if self._obstacle and situation.request.options.fast == "on":
            reporter.warn(f"--up-fast is not applied, because {self._obstacle}")
        self.current = Shortcuts()

    def prepare(self, plan: Plan) -> Shortcuts:
        situation, parent, channel = self._situation, self.current.parent, self.current.channel
        kept = self._supervisor.perform(lambda: self.caches.for_attempt(plan))
        if situation.wants_forking and plan.may_fork and not self._obstacle:
            parent = parent or Parent(self._supervisor)
        elif parent:
            parent.close()
            parent = None
        channel = channel or (Channel() if situation.may_be_mended else None)
        env = {**kept.env, **image_bytecode(situation.request)}
        self.current = Shortcuts(parent, channel, env, kept.folder, kept.is_warm)
        return self.current

    def after_failure(self) -> None:
        """On unified memory a parent would be taken for memory that the driver has kept."""
        if self.current.parent and self._situation.unified:
            self.current.parent.close()

    def finish(self, plan: Plan, *, was_fitted: bool) -> Saved:
        """The server is ready. A restart begins anew."""
        parent, channel, is_warm = self.current.parent, self.current.channel, self.current.is_warm
        self.current = Shortcuts()
        if parent:
            parent.close()
        if channel:
            channel.close()
        self._supervisor.in_background(self.caches.after_start(plan), wait_s=0)
        forks, imports_s = (parent.forks, parent.imports_s or 0) if parent else (0, 0)
        return Saved(forks, round(imports_s, 1), was_fitted, is_warm, self._hint(parent))

    def _hint(self, parent: Parent | None) -> str | None:
        if parent and parent.declined:
            return f"not every process was forked, since {parent.declined[0]}"
        situation = self._situation
        if situation.request.options.fast == "auto" and not situation.on_cpu and not self._obstacle:
            return (
                "--up-fast on imports vLLM once and may start sooner; it has not run on a GPU yet"
            )
        return None

"""All that a launch does to start sooner than plain vLLM, until it serves."""

from vllm_up._launch.caches import image_bytecode, open_caches
from vllm_up._report import events
from vllm_up._report.reporter import Reporter
from vllm_up._situation import Plan, Situation
from vllm_up._state.status import Saved
from vllm_up._supervisor.fitting import Fitting
from vllm_up._supervisor.parent import Parent, why_not_forkable
from vllm_up._supervisor.shortcuts import Shortcuts
from vllm_up._supervisor.supervisor import Supervisor


class Speed:
    def __init__(self, situation: Situation, supervisor: Supervisor, reporter: Reporter) -> None:
        self._situation, self._supervisor, self._reporter = situation, supervisor, reporter
        self._kept, self._cache_env = open_caches(situation, reporter)
        if self._kept:
            reporter.emit(
                events.caches(str(self._kept.folder), self._cache_env, self._kept.is_warm)
            )
        self._obstacle = why_not_forkable(situation)
        if self._obstacle and situation.request.options.fast == "on":
            reporter.warn(f"--up-fast is not applied, because {self._obstacle}")
        self.current = Shortcuts()

    def prepare(self, plan: Plan) -> Shortcuts:
        situation, parent, fitting = self._situation, self.current.parent, self.current.fitting
        if self._kept and not plan.may_use_caches:
            self._supervisor.perform(self._kept.discard)
            self._kept, self._cache_env = None, {}
        if situation.wants_forking and plan.may_fork and not self._obstacle:
            parent = parent or Parent(self._supervisor)
        elif parent:
            parent.close()
            parent = None
        fitting = fitting or (Fitting() if situation.may_fit_in_place else None)
        env = {**self._cache_env, **image_bytecode(situation.request)}
        folder = str(self._kept.folder) if self._kept else None
        self.current = Shortcuts(parent, fitting, env, folder, self._is_warm)
        return self.current

    def after_failure(self) -> None:
        """On unified memory a parent would be taken for memory that the driver has kept."""
        if self.current.parent and self._situation.unified:
            self.current.parent.close()

    def finish(self, *, was_fitted: bool) -> Saved:
        """The server is ready. A restart begins anew."""
        parent, fitting, self.current = self.current.parent, self.current.fitting, Shortcuts()
        if parent:
            parent.close()
        if fitting:
            fitting.close()
        if self._kept:
            self._supervisor.in_background(self._kept.evict, wait_s=0)
        forks, imports_s = (parent.forks, parent.imports_s or 0) if parent else (0, 0)
        return Saved(forks, round(imports_s, 1), was_fitted, self._is_warm, self._hint(parent))

    @property
    def _is_warm(self) -> bool:
        return bool(self._kept and self._kept.is_warm)

    def _hint(self, parent: Parent | None) -> str | None:
        if parent and parent.declined:
            return f"not every process was forked, since {parent.declined[0]}"
        situation = self._situation
        if situation.request.options.fast == "auto" and not situation.on_cpu and not self._obstacle:
            return (
                "--up-fast on imports vLLM once and may start sooner; it has not run on a GPU yet"
            )
        return None

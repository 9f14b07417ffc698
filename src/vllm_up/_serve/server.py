"""Serves a line on this machine: takes its address, measures, and hands over to the runner."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from vllm_up._errors import (
    ConfigError,
    EngineMissingError,
    LauncherError,
    SpawnError,
    StoppedError,
    UnobservedError,
    UsageError,
)
from vllm_up._helper import drop_early
from vllm_up._memory.placement import on_permitted_gpus
from vllm_up._process.attempt import Attempt
from vllm_up._process.channel import Channel
from vllm_up._process.endpoint import AddressTakenError, Offer, read_offer
from vllm_up._process.parent import Parent, why_not_forkable
from vllm_up._process.shortcuts import Kept, Shortcuts
from vllm_up._process.supervisor import Supervisor, trim_heap
from vllm_up._request.invocation import Invocation
from vllm_up._request.options import Options
from vllm_up._request.request import Request, read_endpoint
from vllm_up._serve.address import await_address
from vllm_up._serve.findings import Findings
from vllm_up._serve.observe import HostProbes, observe_line, read_line
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.runner import Runner
from vllm_up._serve.status import ACTIVE, OBSERVING, LastEnd, Saved, StatusFile, status_address
from vllm_up._serve.systemd import Notifier
from vllm_up._serve.weights import EarlyWeights
from vllm_up._situation import Cause, Plan, Situation
from vllm_up._threads import describe_fault

# The cause of a start that ends in an error of the launcher's own.
_CAUSES: Mapping[type[Exception], Cause] = {
    AddressTakenError: Cause.PORT_IN_USE,
    ConfigError: Cause.BAD_ARGS,
    UsageError: Cause.BAD_ARGS,
    EngineMissingError: Cause.BROKEN_INSTALL,
    SpawnError: Cause.BROKEN_INSTALL,
}


def serve(
    line: Invocation,
    options: Options,
    env: Mapping[str, str],
    reporter: Reporter,
    plain_command: Callable[[], Sequence[str]],
) -> int:
    """`plain_command` gives what would run without the launcher."""
    with contextlib.ExitStack() as stack:
        supervisor = stack.enter_context(contextlib.closing(Supervisor(reporter.warn)))
        notifier = Notifier(env)
        status = StatusFile(env, notifier.tell)
        if not status.update(mode=OBSERVING if options.observe else ACTIVE):
            reporter.warn("the temporary directory is not writable, so `vllm-up status` will fail")
        try:
            with _unobserved_at_a_fault() if options.observe else contextlib.nullcontext():
                stack.enter_context(_last_ends(Request(options, env), supervisor, status))
                request = supervisor.perform(lambda: read_line(line, options, env, reporter))
                reporter = reporter.hiding(request.secrets)
                status.update(model=reporter.masked(request.model), endpoint=read_endpoint(request))
                _open_status_port(request, supervisor, reporter, status)
                if status.current.endpoint and not options.observe:
                    await_address(status.current.endpoint, request, supervisor, reporter, status)
                situation = supervisor.perform(
                    lambda: observe_line(line.program, request, reporter)
                )
                drop_early()
                if options.observe:
                    from vllm_up._serve.observer import Observer

                    tools = (supervisor, reporter, status, notifier)
                    run = Observer(situation, plain_command(), *tools).run
                else:
                    run = _runner(situation, supervisor, reporter, status, notifier).run
            return run()
        except Exception as error:
            _note_error(error, status)
            raise


def _note_error(error: Exception, status: StatusFile) -> None:
    """Any error that ends a start is a failed start, unless it is a stop or vLLM runs after all."""
    if isinstance(error, StoppedError):
        status.update(state="stopped")
    elif isinstance(error, UnobservedError) or status.current.state != "starting":
        status.update(state="failed")
    else:
        cause = _CAUSES.get(type(error), Cause.OTHER)
        status.update(state="failed", last_failed_start=LastEnd.now(cause.value))


def _runner(
    situation: Situation,
    supervisor: Supervisor,
    reporter: Reporter,
    status: StatusFile,
    notifier: Notifier,
) -> Runner:
    if (situation := on_permitted_gpus(situation)).moved:
        # The probes go by this process's own.
        os.environ[situation.moved.setting] = str(situation.moved.new)
    process = VllmProcess(situation, supervisor, reporter)
    return Runner(situation, supervisor, HostProbes(), process, reporter, status, notifier)


@contextlib.contextmanager
def _unobserved_at_a_fault() -> Iterator[None]:
    try:
        yield
    except (StoppedError, EngineMissingError):
        raise
    except LauncherError as error:
        raise UnobservedError(f"the launcher would have refused this line: {error}") from None
    except Exception as error:  # noqa: BLE001
        raise UnobservedError(f"the launcher met a bug ({describe_fault(error)})") from None


@contextlib.contextmanager
def _last_ends(request: Request, supervisor: Supervisor, status: StatusFile) -> Iterator[None]:
    """Leaves word of a failure for the next launcher's status port, if there is one."""
    if not request.options.status_port:
        yield
        return
    from vllm_up._serve.last_ends import LastEnds

    ends = LastEnds(request, status)
    supervisor.in_background(ends.load, 0)
    try:
        yield
    finally:
        supervisor.in_background(ends.save)


def _open_status_port(
    request: Request, supervisor: Supervisor, reporter: Reporter, status: StatusFile
) -> None:
    if not request.options.status_port:
        return
    from vllm_up._serve.port import serve_status

    try:
        if address := status_address(request):
            supervisor.perform(lambda: serve_status(*address, lambda: status.current))
    except LauncherError as error:
        if isinstance(error, StoppedError) or not request.options.observe:
            raise
        reporter.warn(f"{error}; without --up-observe that would end the launch")


class VllmProcess:
    def __init__(self, situation: Situation, supervisor: Supervisor, reporter: Reporter) -> None:
        self._situation, self._supervisor, self._reporter = situation, supervisor, reporter
        self._obstacle = why_not_forkable(situation)
        if self._obstacle and situation.request.options.fast == "on":
            reporter.warn(f"--up-fast is not applied, because {self._obstacle}")
        self._parent: Parent | None = None
        self._channel: Channel | None = None
        self._weights: EarlyWeights | None = None
        self._has_started = False
        self.findings = Findings(reporter.warn)

    def prepare(self, situation: Situation, plan: Plan, kept: Kept, *, forks: bool) -> Attempt:
        if forks and not self._obstacle:
            self._parent = self._parent or Parent(self._supervisor)
        elif self._parent:
            self._parent.close()
            self._parent = None
        if situation.may_be_mended:
            self._channel = self._channel or Channel()
        # A retry comes to the weights in a moment, and may be for trouble with the Hub.
        is_early = situation.fetches_weights_early and not self._has_started
        tell = (self._reporter.warn, self.findings.note)
        self._weights = EarlyWeights(situation, *tell) if is_early else None
        self._has_started = True
        shortcuts = Shortcuts(self._parent, self._channel, kept, self._weights)
        return Attempt(self._supervisor, self._reporter.outputs, situation, plan, shortcuts)

    def offer(self, *, with_cache: bool) -> Offer:
        request = self._situation.request
        return read_offer(read_endpoint(request), request.api_key, with_cache=with_cache)

    def finish_start(self, plan: Plan) -> Saved:
        if self._channel:
            self._channel.close()
        self._channel = None
        if self._weights:
            self._weights.end()
        trim_heap()
        if (parent := self._parent) is None:
            return Saved()
        # A private /dev/shm would last with it, and so would all that a dead server has left there.
        if self._situation.keeps_parent and not plan.shm_bytes:
            parent.finish_start()
        else:
            parent.close()
        note = (
            f"not every process was forked, since {parent.declined[0]}" if parent.declined else None
        )
        return Saved(parent.forks, round(parent.imports_s or 0, 1), note=note)

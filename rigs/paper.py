"""Whole launches in this process: the product's runner, given a simulated clock, probes and vLLM.

Its files are real, in a temporary folder. No time passes, so a test can try thousands of starts.
"""

import contextlib
import functools
import io
import json
import shutil
import signal
import tempfile
import traceback
import weakref
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

from rigs.hardware import GIB, L4, SMALL, Board
from rigs.sim.vllm.arguments import make_parser
from rigs.sim.vllm.core import Core
from rigs.sim.vllm.serving import run_step
from rigs.sim.vllm.world import HungError, KilledError, World
from rigs.simulation import BEHAVIOUR, facts_of_board, facts_of_cards
from rigs.situations import machine_of, on, ram, read, situation
from vllm_up._logs.events import Ended, Logged, Ready
from vllm_up._policy.actions import Inspected
from vllm_up._process.endpoint import Offer
from vllm_up._request.grammar import flag_words
from vllm_up._request.options import split_options
from vllm_up._serve.findings import Findings
from vllm_up._serve.line_check import find_problems
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.runner import Runner
from vllm_up._serve.status import Saved, Status, StatusFile
from vllm_up._serve.systemd import Notifier
from vllm_up._situation import Cause, Ending, Failure, Situation

DAY_S = 24 * 3600
# The second at which plain vLLM gets to each. What has not come when an attempt ends comes then.
MOMENTS = {"import_s": 8, "connect_s": 10, "load_s": 12, "compile_s": 14, "end": 16}
_KERNEL_KILLED = "the kernel killed a process of this container for lack of RAM"


@dataclass
class Start:
    log: str
    # What the engine says of itself, if it came up.
    served: dict | None = None
    exit_code: int | None = None
    hung: bool = False
    # The log, and the bytes that others and the engine held, at each moment.
    glimpses: list = field(default_factory=list)
    core: Core | None = None


@dataclass
class Launch:
    """All that a launch did and said."""

    exit_code: int | None = None
    notices: list = field(default_factory=list)
    # For each start of vLLM its plan and its variables, and for each server what it says of itself.
    plans: list = field(default_factory=list)
    envs: list = field(default_factory=list)
    servers: list = field(default_factory=list)
    # The seconds that it has waited.
    slept_s: float = 0
    # As it was at the end.
    status: Status | None = None

    def events(self, name):
        found = (notice for notice in self.notices if notice.name == name)
        return [json.loads(json.dumps({"message": it.message, **it.fields})) for it in found]

    def ready(self):
        (event,) = self.events("ready")
        return event

    @property
    def served(self):
        return self.servers[-1] if self.servers else None

    @property
    def warnings(self):
        return [event["message"] for event in self.events("warning")]

    @property
    def verdict(self):
        return next((SimpleNamespace(**event) for event in self.events("gave_up")), None)

    @property
    def causes(self):
        """Of the attempts that failed."""
        failed = self.verdict.tried if self.verdict else self.events("attempt_failed")
        return [attempt["cause"] for attempt in failed]

    @property
    def remedied(self):
        """The causes, without the repeat that a failure after a fork may get first."""
        return [cause for cause in self.causes if cause != "forking"]

    @property
    def words(self):
        """What each start added to the line."""
        return [" ".join(plan.words) for plan in self.plans]


class Neighbour:
    """Holds `gib` of each GPU at first, and from each named moment on what that name is given."""

    def __init__(self, gib=0, **later):
        assert set(later) <= set(MOMENTS)
        self.bytes, self._later = gib * GIB, later

    def reach(self, moment):
        for name, at_s in MOMENTS.items():
            if at_s <= MOMENTS[moment]:
                self.bytes = self._later.pop(name, self.bytes / GIB) * GIB


@dataclass
class Fate:
    """How a server ends: by a request, as `run_step` takes it, or by a signal from outside."""

    request: dict | None = None
    signal: int | None = None
    # The watchdog finds it hung.
    hangs: bool = False
    # A neighbour takes this much just before, and keeps it.
    neighbour_gib: float = 0
    # Meanwhile the kernel has killed some other process for lack of RAM.
    beside_oom_kill: bool = False


class _SharedWorld(World):
    def __init__(self, neighbour, *args):
        super().__init__(*args)
        self.neighbour, self.held, self.glimpses = neighbour, 0, []

    def spend(self, name):
        self.neighbour.reach(name)
        self.glimpses.append(("\n".join(self.lines), self.neighbour.bytes + self.held))

    def others_bytes(self):
        return self.neighbour.bytes

    def hold(self, size, gpus):
        self.held = size


class Paper:
    """A machine with a vLLM, a model, and a volume that lasts from one launch to the next."""

    def __init__(self, version="0.19.0", model=SMALL, machine=(L4,), env=None, **behaviour):
        self.version, self.env, self.hardware = version, env or {}, machine
        unified = isinstance(machine, Board)
        hardware = facts_of_board(machine) if unified else facts_of_cards(machine)
        self.facts = {**BEHAVIOUR, **hardware, "model": model}
        self.change(**behaviour)
        # The boot that launches run in, and the Unix time.
        self.place, self.time = "first", 1_800_000_000.0
        # What stands for the model's files, if not the model.
        self.digest = None
        # The model's config, if the launcher is to find one on this machine.
        self.checkpoint = None
        # What a look at the installation finds, and other readings of the machine.
        self.inspected, self.readings = Inspected(), {}

    @functools.cached_property
    def folder(self):
        folder = Path(tempfile.mkdtemp(prefix="paper-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    @property
    def state(self):
        return self.folder / "vllm-up"

    def change(self, **facts):
        assert set(facts) <= {*BEHAVIOUR, "model"}
        self.facts |= facts
        return self

    def wait(self, days):
        self.time += days * DAY_S
        return self

    def start(self, words, env=None, earlier=0, neighbour=None, *, forked=False):
        """Plain vLLM's start."""
        env, neighbour = {**self.env, **(env or {})}, neighbour or Neighbour()
        world = _SharedWorld(neighbour, self.facts, self.version, env, earlier)
        parser = make_parser(world.release, False, tuple(world["lacks_flags"]))
        start, errors = Start("", glimpses=world.glimpses), io.StringIO()
        try:
            with contextlib.redirect_stderr(errors):
                world.spend("import_s")
                if world["child"] == "fails" or (forked and world["child"] == "fails_in_a_fork"):
                    raise RuntimeError("a library has lost its state")
                start.core = Core(parser.parse_args(words), world)
                start.served = start.core.start()
        except SystemExit as stop:
            start.exit_code = stop.code
        except KilledError:
            start.exit_code = 128 + signal.SIGKILL
        except HungError:
            start.hung = True
        except (AssertionError, AttributeError, OSError, RuntimeError, ValueError):
            traceback.print_exc(file=errors)
            start.exit_code = 1
        neighbour.reach("end")
        start.log = "\n".join([*world.lines, errors.getvalue()])
        return start

    def machine(self, taken=0):
        """The readings while this many bytes of each GPU are taken, as `situation` takes them."""
        if isinstance(board := self.hardware, Board):
            available = max(0, board.available_gib - taken / GIB)
            cached = min(available, board.page_cache_gib)
            machine = on(replace(board, available_gib=available, page_cache_gib=cached))
        else:
            cards = [c.using(min(c.total, c.total - c.free + taken) / GIB) for c in self.hardware]
            machine = {"cards": cards, "ram": ram(self.facts["ram"] / GIB, self.facts["ram"] / GIB)}
        return {"cpus": 16, **machine, **self.readings}

    def launch(self, line="", neighbour=None, *, interrupted=0, killed=None, fates=()):
        """Runs a launcher until it ends, or until a server that has no fate is stopped.

        As it compiles, the start numbered `interrupted` gets Ctrl-C by way of the launcher, and the
        first gets the signal `killed` from outside.
        """
        stage = _Stage(self, line, neighbour or Neighbour(), interrupted, killed, list(fates))
        folders = dict.fromkeys(("HOME", "HF_HOME", "TMPDIR"), str(self.folder))
        env = {"VLLMUP_CACHE_DIR": "off", **folders, **self.env}
        case = situation(line, self.version, env=env, **self.machine(stage.neighbour.bytes))
        reporter = _Collector(stage.launch.notices, frozenset())
        stage.findings = Findings(reporter.warn)
        status = StatusFile(env)
        runner = Runner(case, stage, stage, stage, reporter, status, Notifier({}))
        stage.launch.exit_code, stage.launch.status = runner.run(), status.current
        return stage.launch

    def longest_context(self, words=()):
        """Found by trial: the longest that starts at any fraction up to the line's own."""
        plain = Core(
            make_parser(World({}, self.version, {}).release, False).parse_args(words),
            World(self.facts, self.version, self.env),
        )
        best = 0
        for permille in range(int(plain.fraction * 1000), 0, -2):
            low, high = best, plain.length + 1
            while high - low > 16:
                # Most fractions are no better than the best so far, which one start shows.
                middle = low + 16 if low == best and best else (low + high) // 2
                flags = [f"--gpu-memory-utilization={permille / 1000}", f"--max-model-len={middle}"]
                low, high = (middle, high) if self._starts([*words, *flags]) else (low, middle)
            best = low
        return best

    def _starts(self, words):
        world = World(self.facts, self.version, self.env)
        with contextlib.suppress(RuntimeError, ValueError):
            return Core(make_parser(world.release, False).parse_args(words), world).start()
        return None


class _Collector(Reporter):
    """Its `outputs` is a list."""

    def emit(self, event):
        self.outputs.append(event)


class _Stage:
    """The clock, the probes and the process of one launch."""

    def __init__(self, paper, line, neighbour, interrupted, killed, fates):
        self.paper, self.words, self.neighbour = paper, split_options(line.split())[1], neighbour
        self.interrupted, self.killed, self.fates = interrupted, killed, fates
        self.launch, self.attempt = Launch(), None

    def time(self):
        return self.paper.time

    monotonic = time

    def sleep(self, duration_s):
        self.paper.time += duration_s
        self.launch.slept_s += duration_s
        for moment, at_s in MOMENTS.items():
            if not self.launch.plans and self.launch.slept_s >= at_s:
                self.neighbour.reach(moment)

    def perform(self, work):
        return work()

    def in_background(self, work, wait_s=0):
        work()

    def observe(self, request, engine):
        return Situation(request, self.measure(None), engine)

    def measure(self, _situation):
        taken = self.attempt.taken if self.attempt else self.neighbour.bytes
        return machine_of(**self.paper.machine(taken))

    def inspect(self, _situation):
        return self.paper.inspected

    def find_problems(self, situation):
        return find_problems(situation)

    def places(self, _situation):
        return [self.paper.place]

    def model_digest(self, _request):
        return self.paper.digest or str(self.paper.facts["model"])

    def checkpoint(self, _situation):
        return self.paper.checkpoint

    def offer(self, *, with_cache):
        served = self.attempt.start.served
        return Offer("org/model", served["offered"], served["cache"] if with_cache else None)

    def prepare(self, _situation, plan, kept, *, forks):
        self.attempt = _Attempt(self, plan, kept, forks)
        return self.attempt

    def finish_start(self, _plan):
        self.launch.servers.append(self.attempt.start.served)
        return Saved()


class _Attempt:
    silent_s = 0

    def __init__(self, stage, plan, kept, forks):
        self.stage, self.plan, self.is_aborted = stage, plan, False
        self.ending = kept.noted_in(Ending(forked=forks))
        env, launch = {**kept.env, **plan.env}, stage.launch
        words, earlier = [*stage.words, *flag_words(plan.flags)], len(launch.plans)
        self.start = stage.paper.start(words, env, earlier, stage.neighbour, forked=forks)
        self.taken = 0
        launch.plans.append(plan)
        launch.envs.append(env)

    def idle_s(self):
        return 0

    def abort(self):
        self.is_aborted = True

    def run(self):
        start, stage, number = self.start, self.stage, len(self.stage.launch.plans)
        for text, self.taken in start.glimpses:
            # Its second look finds what has been measured beside the first.
            for _ in range(2):
                yield Logged(log := read(text))
                if self.is_aborted:
                    yield self._ended(log, None)
        if number == stage.interrupted:
            yield replace(self._ended(read(""), 1), stopped_by=signal.SIGINT)
        if number == 1 and stage.killed:
            yield self._ended(log, 128 + stage.killed)
        yield Logged(log := read(start.log))
        if start.served and not self.is_aborted:
            yield Ready(log)
        if self.is_aborted:
            yield self._ended(log, None)
        if not start.served:
            sign = _KERNEL_KILLED if start.exit_code == 128 + signal.SIGKILL else None
            yield self._ended(log, start.exit_code, stalled=start.hung, lack_of_ram=sign)
        yield replace(self._serve(log), was_ready=True)

    def _serve(self, log):
        """Until it meets a fate that ends it, or else is stopped."""
        world = self.start.core.world
        while self.stage.fates:
            fate = self.stage.fates.pop(0)
            self.stage.paper.time += 60
            self.stage.neighbour.bytes += fate.neighbour_gib * GIB
            sign = _KERNEL_KILLED if fate.beside_oom_kill else None
            if fate.hangs:
                return self._ended(log, None, hang=Failure(Cause.HANG, ("no steps",)))
            if fate.signal:
                return self._ended(log, 128 + fate.signal, lack_of_ram=sign)
            world.lines.clear()
            if not run_step(self.start.core, fate.request):
                tail = "\n".join([*world.lines, ""]).encode()
                return replace(self._ended(log, 0, lack_of_ram=sign), tail=tail)
        return replace(self._ended(log, 0), stopped_by=signal.SIGTERM)

    def _ended(self, log, exit_code, **seen):
        self.stage.attempt = None
        self.stage.paper.time += MOMENTS["end"]
        return Ended(log, replace(self.ending, exit_code=exit_code, **seen), at=self.stage.time())

"""Whole launches in this process: the product's state machine before the simulated engine."""

import contextlib
import io
import signal
import traceback
from dataclasses import dataclass, field, replace

from rigs.hardware import GIB, L4, SMALL, Board
from rigs.sim.vllm.arguments import make_parser
from rigs.sim.vllm.core import Core
from rigs.sim.vllm.world import HungError, KilledError, World
from rigs.simulation import BEHAVIOUR, facts_of_board, facts_of_cards
from rigs.situations import on, ram, read, situation
from vllm_up._logs.events import Ended, Logged, Ready
from vllm_up._policy.actions import Do, Exit, Remember
from vllm_up._policy.decide import Verdict
from vllm_up._policy.events import Began, Inspected, Measured
from vllm_up._policy.launch import step
from vllm_up._policy.recall import Present
from vllm_up._policy.state import Launch as State
from vllm_up._request.command import flag_words
from vllm_up._request.options import split_options
from vllm_up._situation import Ending
from vllm_up._store.key import launch_key

# In the order of a start. What has not come by the end of the first attempt comes then.
MOMENTS = ("import_s", "connect_s", "load_s", "compile_s", "end")


@dataclass
class Start:
    log: str
    # What the engine says of itself, if it came up.
    served: dict | None = None
    exit_code: int | None = None
    hung: bool = False
    # The log, and the bytes that others and the engine held, at each moment.
    glimpses: list = field(default_factory=list)


@dataclass
class Launch:
    plans: list = field(default_factory=list)
    causes: list = field(default_factory=list)
    actions: list = field(default_factory=list)
    served: dict | None = None
    verdict: Verdict | None = None


class Neighbour:
    """Holds `gib` of each GPU at first, and from each named moment on what that name is given."""

    def __init__(self, gib=0, **later):
        assert set(later) <= set(MOMENTS)
        self.bytes, self._later = gib * GIB, later

    def reach(self, moment):
        for name in MOMENTS[: MOMENTS.index(moment) + 1]:
            self.bytes = self._later.pop(name, self.bytes / GIB) * GIB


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
    def __init__(self, version="0.19.0", model=SMALL, machine=(L4,), env=None, **behaviour):
        self.version, self.env, self.hardware = version, env or {}, machine
        unified = isinstance(machine, Board)
        hardware = facts_of_board(machine) if unified else facts_of_cards(machine)
        self.facts = {**BEHAVIOUR, **hardware, "model": model}
        self.change(**behaviour)
        # What launches have left on the cache volume, and the boot that they run in.
        self.records, self.place = {}, "first"
        # What stands for the model's files, if not the model.
        self.digest = None
        # What a look at the installation finds, and other readings of the machine.
        self.inspected, self.readings = Inspected(), {}

    def change(self, **facts):
        assert set(facts) <= {*BEHAVIOUR, "model"}
        self.facts |= facts
        return self

    def start(self, words, env=None, earlier=0, neighbour=None):
        env, neighbour = {**self.env, **(env or {})}, neighbour or Neighbour()
        world = _SharedWorld(neighbour, self.facts, self.version, env, earlier)
        parser = make_parser(world.release, False, tuple(world["lacks_flags"]))
        served, exit_code, hung, errors = None, None, False, io.StringIO()
        try:
            with contextlib.redirect_stderr(errors):
                world.spend("import_s")
                served = Core(parser.parse_args(words), world).start()
        except SystemExit as stop:
            exit_code = stop.code
        except KilledError:
            exit_code = 137
        except HungError:
            hung = True
        except (AssertionError, OSError, RuntimeError, ValueError):
            traceback.print_exc(file=errors)
            exit_code = 1
        neighbour.reach("end")
        log = "\n".join([*world.lines, errors.getvalue()])
        return Start(log, served, exit_code, hung, world.glimpses)

    def situation(self, line="", taken=0):
        if isinstance(board := self.hardware, Board):
            available = max(0, board.available_gib - taken / GIB)
            cached = min(available, board.page_cache_gib)
            machine = on(replace(board, available_gib=available, page_cache_gib=cached))
        else:
            cards = [c.using(min(c.total, c.total - c.free + taken) / GIB) for c in self.hardware]
            machine = {"cards": cards, "ram": ram(self.facts["ram"] / GIB, self.facts["ram"] / GIB)}
        return situation(line, self.version, env=self.env, cpus=16, **machine, **self.readings)

    def launch(self, line="", neighbour=None, interrupted=0):
        """Carries out the actions. The attempt numbered `interrupted` gets Ctrl-C as it loads."""
        neighbour, launch = neighbour or Neighbour(), Launch()
        state = State(self.situation(line, neighbour.bytes))
        key = launch_key(state.situation)
        present = Present(self.place, 0, self.digest or str(self.facts["model"]), True)
        words, events = split_options(line.split())[1], [Began(self.records.get(key), present)]
        measures, start = False, None
        while events:
            if isinstance(event := events.pop(0), Measured) and not measures:
                continue
            measures &= not isinstance(event, Measured | Ended)
            state, actions = step(state, event)
            launch.actions += actions
            for action in actions:
                if action is Do.START:
                    flags, earlier = flag_words(state.plan.flags), len(launch.plans)
                    start = self.start([*words, *flags], state.plan.env, earlier, neighbour)
                    launch.plans.append(state.plan)
                    events = self._events(line, start, len(launch.plans) == interrupted)
                elif action is Do.ABORT:
                    events = [Ended(state.log, Ending())]
                elif action in (Do.MEASURE, Do.AWAIT_MEMORY):
                    measures = True
                    events = events or [Measured(self.situation(line, neighbour.bytes).machine)]
                elif action is Do.INSPECT:
                    events = [self.inspected]
                else:
                    self._note(action, launch, key, start)
        launch.causes = [failure.cause for _plan, failure in state.tried]
        return launch

    def _note(self, action, launch, key, start):
        if action is Do.SERVE:
            launch.served = start.served
        elif isinstance(action, Remember):
            self.records[key] = action.record
        elif isinstance(action, Exit):
            launch.verdict = action.why

    def _events(self, line, start, is_interrupted):
        events = []
        for log, taken in start.glimpses:
            events += [Logged(read(log)), Measured(self.situation(line, taken).machine)]
        log, ending = read(start.log), Ending(start.exit_code, start.hung)
        if is_interrupted:
            return [*events, Ended(read(""), Ending(1), stopped_by=signal.SIGINT)]
        last = Ready(log, start.served["offered"]) if start.served else Ended(log, ending)
        return [*events, Logged(log), last]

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

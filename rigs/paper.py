"""Whole launches in this process: the product's state machine before the simulated engine."""

import contextlib
import io
import traceback
from dataclasses import dataclass

from rigs.hardware import GIB, L4, SMALL, Board
from rigs.sim.vllm.arguments import make_parser
from rigs.sim.vllm.core import Core
from rigs.sim.vllm.world import HungError, KilledError, World
from rigs.simulation import BEHAVIOUR, facts_of_board, facts_of_cards
from rigs.situations import on, ram, read, situation
from vllm_up._policy import launch as policy
from vllm_up._policy.actions import Do, Exit
from vllm_up._policy.decide import Verdict
from vllm_up._policy.events import Began, Ended, Logged, Measured, Ready
from vllm_up._request.command import flag_words
from vllm_up._request.options import split_options
from vllm_up._situation import Ending


@dataclass
class Start:
    log: str
    # What the engine says of itself, if it came up.
    served: dict | None = None
    exit_code: int | None = None
    hung: bool = False


@dataclass
class Launch:
    plans: list
    causes: list
    served: dict | None = None
    verdict: Verdict | None = None


class Paper:
    def __init__(self, version="0.19.0", model=SMALL, machine=(L4,), env=None, **behaviour):
        assert set(behaviour) <= set(BEHAVIOUR)
        self.version, self.env = version, env or {}
        unified = isinstance(machine, Board)
        hardware = facts_of_board(machine) if unified else facts_of_cards(machine)
        self.facts = {**BEHAVIOUR, **behaviour, **hardware, "model": model}
        host = ram(self.facts["ram"] / GIB, self.facts["ram"] / GIB)
        self.machine = on(machine) if unified else {"cards": machine, "ram": host}

    def start(self, words, env=None, earlier=0):
        world = World(self.facts, self.version, {**self.env, **(env or {})}, earlier)
        parser = make_parser(world.release, False, tuple(world["lacks_flags"]))
        served, exit_code, hung, errors = None, None, False, io.StringIO()
        try:
            with contextlib.redirect_stderr(errors):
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
        return Start("\n".join([*world.lines, errors.getvalue()]), served, exit_code, hung)

    def launch(self, line=""):
        """Carries out the actions that need an engine, and notes the others."""
        state = policy.Launch(situation(line, self.version, env=self.env, cpus=16, **self.machine))
        words, launch, events = split_options(line.split())[1], Launch([], []), [Began()]
        while events:
            state, actions = policy.step(state, events.pop(0))
            for action in actions:
                if action is Do.START:
                    flags, earlier = flag_words(state.plan.flags), len(launch.plans)
                    start = self.start([*words, *flags], state.plan.env, earlier)
                    launch.plans.append(state.plan)
                    log, ending = read(start.log), Ending(start.exit_code, start.hung)
                    events = [Logged(log), Ready(log) if start.served else Ended(log, ending)]
                elif action is Do.ABORT:
                    events = [Ended(log, Ending())]
                elif action is Do.AWAIT_MEMORY:
                    events = [Measured(state.situation.machine)]
                elif action is Do.SERVE:
                    launch.served = start.served
                elif isinstance(action, Exit):
                    launch.verdict = action.why
        launch.causes = [failure.cause for _plan, failure in state.tried]
        return launch

    def longest_context(self, words=()):
        """Found by trial: the longest that starts at any fraction up to the line's own."""
        plain = Core(
            make_parser(World({}, self.version, {}).release, False).parse_args(words),
            World(self.facts, self.version, self.env),
        )
        best = 0
        for step in range(int(plain.fraction * 1000), 0, -2):
            low, high = best, plain.length + 1
            while high - low > 16:
                # Most fractions are no better than the best so far, which one start shows.
                middle = low + 16 if low == best and best else (low + high) // 2
                flags = [f"--gpu-memory-utilization={step / 1000}", f"--max-model-len={middle}"]
                low, high = (middle, high) if self._starts([*words, *flags]) else (low, middle)
            best = low
        return best

    def _starts(self, words):
        world = World(self.facts, self.version, self.env)
        with contextlib.suppress(RuntimeError, ValueError):
            return Core(make_parser(world.release, False).parse_args(words), world).start()
        return None

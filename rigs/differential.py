"""Plain vLLM against the launcher, on the same machine after the same history."""

import random
from dataclasses import dataclass, replace

from rigs.hardware import A100, A6000, GIB, H100, KIB, L4, MIB, ORIN_NANO, SPARK, T4, THOR, model
from rigs.paper import MOMENTS, Neighbour, Paper

VERSIONS = "0.4.3 0.6.6 0.8.5 0.9.1 0.10.2 0.11.0 0.14.0 0.19.0 0.27.0 0.30.0 0.34.0 0.35.0"
RESERVE_SHARE = 0.1
# Each is there for one earlier launch, and then gone.
_FAULTS = (
    {"compiler": "broken"},
    {"compiler": "damaged"},
    {"crash_unless_eager": True},
    {"error": "503 Server Error: Service Unavailable"},
    {"late_neighbour": 99 * GIB},
    {"neighbours_leaving": 1},
    {"neighbours_leaving": 99},
    {"p2p": "refused"},
    {"p2p": "hangs"},
)


@dataclass
class Comparison:
    story: str
    plain: dict
    launch: object

    @property
    def is_worse(self):
        served = self.launch.served
        return not served or any(served[k] < self.plain[k] for k in ("max_model_len", "graphs"))


def compare(seed):
    """Draws until plain vLLM serves, and leaves a unified host its reserve."""
    draw = random.Random(seed)
    while True:
        paper, room_gib, words = _setting(draw)
        present = _neighbour(draw, room_gib)
        if plain := _near_the_limit(draw, paper, words, present):
            break
    line = " ".join([*words, *draw.choice([[]] * 6 + [["--up-attempts", n] for n in "123"])])
    history = [_earlier_launch(draw, paper, line, room_gib) for _ in range(draw.randint(0, 3))]
    launch = paper.launch(line, Neighbour(**present))
    story = (
        f"seed {seed}: {paper.version} {paper.hardware} {paper.env} {paper.facts['model']}\n"
        f"{line}\nbefore: {history}\nnow: {present}\n{launch.causes}\n"
        f"{[plan.words for plan in launch.plans]}\nplain {plain}\nlauncher {launch.served}"
    )
    return Comparison(story, plain, launch)


def _setting(draw):
    version, words, facts = draw.choice(VERSIONS.split()), [], {}
    if draw.random() < 0.3:
        board = draw.choice([THOR, SPARK, ORIN_NANO])
        machine = replace(board, available_gib=board.available_gib * draw.choice([1, 1, 0.8]))
        room_gib, ranks = machine.available_gib, 1
    else:
        card, ranks = draw.choice([T4, L4, A6000, A100, H100]), draw.choice([1, 1, 2, 4])
        busy = card.using(draw.choice([0, 0, 0.3, 0.3, 1, 4]))
        machine, room_gib = (busy, *[card] * (ranks - 1)), busy.free / GIB
        words += ["-tp", str(ranks)]
        facts |= {"falls_back_to_v0": card.capability < (8, 0)}
        facts |= {"nccl_gpu": draw.choice([0.3, 1.45]) * GIB}
    if draw.random() < 0.2:
        facts |= {"no_extensible_cache": True}
    scale = min(1, room_gib / 20)
    shape = model(
        room_gib * ranks * draw.uniform(0.2, 0.85),
        draw.choice([32, 128, 512]),
        draw.choice([32768, 131072, 1 << 20]),
        peak_gib=draw.choice([0.3, 1, 3]) * scale,
        graphs_gib=draw.choice([0.2, 1, 3]) * scale,
        sampler=draw.choice([0, 256 * KIB, MIB]),
    )
    if fraction := draw.choice([None, None, round(draw.uniform(0.5, 0.99), 2), 0.93, 0.95, 0.97]):
        words += ["--gpu-memory-utilization", str(fraction)]
    words += draw.choice([[]] * 5 + [["--enforce-eager"], ["--max-num-seqs", "32"]])
    env = draw.choice([{}] * 5 + [{"VLLM_LOGGING_LEVEL": "WARNING"}])
    return Paper(version, shape, machine, env, **facts), room_gib, words


def _neighbour(draw, room_gib):
    """One that leaves during the start, comes during it, or is there throughout the launch."""
    gib, moment = room_gib * draw.choice([0.02, 0.1, 0.3, 0.9]), draw.choice(MOMENTS[:-1])
    kinds = [{}, {}, {"gib": gib, "import_s": 0}, {"gib": gib, moment: 0}, {moment: gib}]
    return draw.choice([*kinds, {"gib": gib}])


def _near_the_limit(draw, paper, words, present):
    """Adds a length close to the longest that plain vLLM serves, if the model's is too long."""

    def serves(*more):
        served = paper.start([*words, *more], neighbour=Neighbour(**present)).served
        is_safe = not paper.facts["unified"] or (
            served and served["left"] >= RESERVE_SHARE * paper.facts["memory"][0][0]
        )
        return served if is_safe else None

    if (served := serves()) or not serves("--max-model-len", "256"):
        return served
    low, high = 256, paper.facts["model"]["context"]
    while high - low > 64:
        middle = (low + high) // 2
        low, high = (middle, high) if serves("--max-model-len", str(middle)) else (low, middle)
    length = str(int(low * draw.choice([1, 1, 0.99, 0.9, 0.5])))
    may_be_auto = tuple(map(int, paper.version.split("."))) >= (0, 14)
    words += ["--max-model-len", "auto" if may_be_auto and draw.random() < 0.1 else length]
    return serves()


def _earlier_launch(draw, paper, line, room_gib):
    shorter = {"model": {**paper.facts["model"], "context": 4096}}
    fault = draw.choice([{}] * 8 + [*_FAULTS, shorter])
    neighbour, interrupted = _neighbour(draw, room_gib), draw.choice([0, 0, 1, 2])
    sound = {name: paper.facts[name] for name in fault}
    paper.change(**fault).launch(line, Neighbour(**neighbour), interrupted)
    paper.change(**sound).place += draw.choice(["", "", " rebooted"])
    return {**fault, **neighbour, "interrupted": interrupted}

"""Plain vLLM against the launcher, on the same machine after the same history."""

import random
import signal
from dataclasses import dataclass, field, replace

from rigs.hardware import A100, A6000, GIB, H100, KIB, L4, MIB, ORIN_NANO, SPARK, T4, THOR, model
from rigs.paper import MOMENTS, Fate, Neighbour, Paper

VERSIONS = "0.4.3 0.6.6 0.8.5 0.9.1 0.10.2 0.11.0 0.14.0 0.19.0 0.27.0 0.30.0 0.34.0 0.35.0"
RESERVE_SHARE = 0.1
UNIFIED_SHARE = 0.3
_SIZES = ("max_model_len", "graphs", "cache", "seqs", "tokens")
_GRAPH_FAULT = Fate({"does": "fault_in_any_graph"})
_OVERLOAD = Fate({"scratch_bytes": 999 * GIB})


@dataclass(frozen=True)
class Episode:
    """What goes wrong in one earlier launch. It is over when that launch ends."""

    facts: dict = field(default_factory=dict)
    fates: tuple = ()
    killed: int | None = None
    # The kept code is stale, or a neighbour comes during the start and goes with its end.
    is_stale: bool = False
    has_visitor: bool = False
    # Nothing shows the launcher that it is over, so its loss may last for the week that is allowed.
    ends_unseen: bool = False


_EPISODES = (
    Episode({"compiler": "broken"}),
    Episode({"compiler": "damaged"}),
    Episode({"crash_unless_eager": True}),
    Episode({"error": "503 Server Error: Service Unavailable"}),
    Episode({"late_neighbour": 99 * GIB}),
    Episode({"neighbours_leaving": 1}),
    Episode({"neighbours_leaving": 99}),
    Episode({"broken": ("attention",)}),
    Episode({"broken": ("sampler", "full_graphs")}),
    Episode({"p2p": "vague"}),
    Episode({"child": "fails_in_a_fork"}),
    Episode(is_stale=True),
    Episode(killed=signal.SIGKILL),
    Episode(killed=signal.SIGTERM),
    Episode(fates=(Fate(signal=signal.SIGKILL),)),
    Episode(fates=(Fate(signal=signal.SIGTERM, beside_oom_kill=True),)),
    Episode(fates=(Fate(hangs=True),)),
    Episode(fates=(replace(_OVERLOAD, neighbour_gib=5),)),
    Episode({"p2p": "refused"}, ends_unseen=True),
    Episode({"p2p": "hangs"}, ends_unseen=True),
    Episode(fates=(_OVERLOAD,), ends_unseen=True),
    Episode(fates=(_GRAPH_FAULT,) * 3, ends_unseen=True),
    Episode(fates=(Fate({"fails_in": "attention"}),), ends_unseen=True),
    Episode(has_visitor=True, ends_unseen=True),
)


@dataclass
class Comparison:
    story: str
    plain: dict
    launch: object
    # The cache that a cap may cost which has to come first, in tokens.
    allowed_tokens: float = 0

    @property
    def losses(self):
        if not (served := self.launch.served):
            return ["the server"]
        served = {**served, "cache": served["cache"] + self.allowed_tokens}
        smaller = [name for name in _SIZES if served[name] < self.plain[name]]
        return smaller + [name for name in self.plain["kernels"] if name not in served["kernels"]]

    @property
    def is_worse(self):
        return bool(self.losses)


def compare(seed, unified_share=UNIFIED_SHARE):
    """Draws until plain vLLM serves, and leaves a unified host its reserve.

    On unified memory it seldom does, so far fewer than `unified_share` of the results are there.
    """
    draw = random.Random(seed)
    while True:
        paper, room_gib, words = _setting(draw, unified_share)
        present = _neighbour(draw, room_gib)
        if plain := _near_the_limit(draw, paper, words, present):
            break
    attempts = draw.choice([[]] * 6 + [["--up-attempts", count] for count in "123"])
    words += attempts
    words += draw.choice([[], [], ["--up-fast", "on"]])
    # This stands for a container, which keeps code unless there is only one attempt.
    if draw.random() < 0.3 and attempts != ["--up-attempts", "1"]:
        words += ["--up-cache-dir", str(paper.folder / "kept")]
    words += draw.choice([[], ["--up-restarts", "3"]])
    line = " ".join(words)
    history = [_earlier_launch(draw, paper, line, room_gib) for _ in range(draw.randint(0, 3))]
    launch = paper.launch(line, Neighbour(**present))
    story = (
        f"seed {seed}: {paper.version} {paper.hardware} {paper.env} {paper.facts['model']}\n"
        f"{line}\nbefore: {history}\nnow: {present}\n{launch.causes}\n"
        f"{launch.words}\nplain {plain}\nlauncher {launch.served}"
    )
    return Comparison(story, plain, launch, _allowed_tokens(paper))


def _allowed_tokens(paper):
    """On unified memory the cap comes first, by the estimate in docs/how-it-works.md."""
    if not paper.facts["unified"]:
        return 0
    total = paper.facts["memory"][0][0]
    allowance = min(4 * GIB, total / 5) + min(2 * GIB, total / 50)
    return allowance / paper.facts["model"]["token_bytes"]


def _setting(draw, unified_share):
    version, words, facts = draw.choice(VERSIONS.split()), [], {}
    if draw.random() < unified_share:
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
    gib, moment = room_gib * draw.choice([0.02, 0.1, 0.3, 0.9]), draw.choice(list(MOMENTS)[:-1])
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
    shorter = Episode({"model": {**paper.facts["model"], "context": 4096}})
    episode = draw.choice([*[Episode()] * 10, *_EPISODES, shorter])
    neighbour, interrupted = _neighbour(draw, room_gib), draw.choice([0, 0, 0, 1, 2])
    if episode.has_visitor:
        neighbour = {draw.choice(list(MOMENTS)[:-1]): room_gib * draw.uniform(0, 0.5), "end": 0}
    if episode.is_stale:
        for build in paper.folder.glob("kept/build-*"):
            (build / "vllm_cache_root").mkdir(exist_ok=True)
            (build / "vllm_cache_root/artifact").write_text("stale")
    sound = {name: paper.facts[name] for name in episode.facts}
    how = {"interrupted": interrupted, "killed": episode.killed, "fates": episode.fates}
    paper.change(**episode.facts).launch(line, Neighbour(**neighbour), **how)
    days = draw.choice([8, 90, 700] if episode.ends_unseen else [0, 0, 0, 1, 90])
    paper.change(**sound).wait(days).place += draw.choice(["", "", " rebooted"])
    return episode, neighbour, f"interrupted {interrupted}", f"{days} days"

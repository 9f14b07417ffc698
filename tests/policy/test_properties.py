"""What holds for every launch, over random machines, models, releases, faults and flags."""

import itertools

import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from rigs.hardware import A100, GIB, H100, L4, MIB, ORIN_NANO, SPARK, THOR, model
from rigs.paper import Paper
from rigs.sim.vllm.arguments import make_parser
from rigs.sim.vllm.config import Config
from rigs.sim.vllm.world import World
from rigs.situations import LEVER_SETTINGS, PERMITTED
from vllm_up._request.grammar import flag_words

U, LEN = "--gpu-memory-utilization", "--max-model-len"
SEQS, TOKENS = "--max-num-seqs", "--max-num-batched-tokens"
VERSIONS = "0.3.2 0.4.3 0.5.5 0.6.6 0.8.5 0.9.1 0.10.2 0.11.0 0.14.0 0.19.0 0.27.0 0.32.0 0.35.0"
# All else that a launch may set. None of it changes an answer by more than rounding.
NEUTRAL = {
    *["--enable-chunked-prefill", "--disable-custom-all-reduce", "--swap-space"],
    *["--mm-processor-cache-gb", "MAX_JOBS", "NCCL_P2P_DISABLE", "VLLM_DISABLE_COMPILE_CACHE"],
}


def one_of(*values):
    return st.sampled_from(values)


def rarely(*values):
    return one_of(*[None] * 3 * len(values), *values)


@st.composite
def launches(draw):
    version = draw(one_of(*VERSIONS.split()))
    release = tuple(map(int, version.split(".")))
    if board := draw(rarely(THOR, SPARK, ORIN_NANO)):
        machine, gib, ranks = board, board.available_gib, 1
    else:
        card, count = draw(one_of(L4, A100, H100)), draw(one_of(1, 2, 4))
        card = card.using(card.total / GIB * draw(one_of(0, 0, 0.1, 0.5)))
        machine, ranks = (card,) * count, draw(one_of(1, count))
        gib = card.free / GIB * ranks
    shape = model(
        gib * draw(one_of(0.1, 0.5, 0.7, 0.8, 0.9, 1.3)),
        draw(one_of(16, 128, 512)),
        draw(one_of(2048, 32768, 131072)),
        peak_gib=draw(one_of(0.3, 1, 4, 12)),
        graphs_gib=draw(one_of(0.2, 1, 3, 9)),
        sampler=draw(one_of(0, MIB, 16 * MIB)),
        state=draw(rarely(64 * MIB)) or 0,
        encoder=draw(rarely(2 * GIB)) or 0,
    )
    faults = {
        "build_job_bytes": draw(rarely(6 * GIB, 99 * GIB)),
        "compiler": draw(rarely("broken", "damaged")),
        "p2p": draw(rarely("no_ipc", "refused", "hangs")),
        "late_neighbour": draw(rarely(2 * GIB)),
        "neighbours_leaving": draw(rarely(1, 99)),
        "no_bfloat16": draw(rarely(True)),
        "warm_up_bytes_per_seq": draw(rarely(8 * MIB)),
        "falls_back_to_v0": draw(rarely(True)),
    }
    flags = {
        "--tensor-parallel-size": ranks,
        U: draw(rarely(0.4, 0.8, 0.98)),
        LEN: draw(rarely(2048, 16384, 65536)),
        SEQS: draw(rarely(2, 48, 512)),
        TOKENS: draw(rarely(1024, 131072)),
        "--enforce-eager": draw(rarely(True)),
        "--kv-cache-memory-bytes": draw(rarely(2 * GIB)) if release >= (0, 10, 2) else None,
        "--long-prefill-token-threshold": draw(rarely(2048, 20000)) if release >= (0, 8) else None,
        "--no-enable-chunked-prefill": draw(rarely(True)) if release >= (0, 9) else None,
        "--max-num-active-seqs": draw(rarely(2, 200)) if release >= (0, 31) else None,
    }
    options = {
        "--up-attempts": draw(rarely(1, 2, 3, 20)),
        "--up-min-context": draw(rarely(512, 24000)),
        "--up-keep": ",".join(draw(st.lists(one_of(*LEVER_SETTINGS), max_size=2))),
        "--up-allow": ",".join(draw(st.lists(one_of(*PERMITTED), max_size=4))),
    }
    faults, flags, options = (
        {name: value for name, value in group.items() if value}
        for group in (faults, flags, options)
    )
    env = {"VLLM_LOGGING_LEVEL": draw(rarely("WARNING", "ERROR")) or "INFO"}
    return Paper(version, shape, machine, env, **faults), flags, options


def config_of(paper, flags):
    """Raises SystemExit for a flag that this release lacks, and ValueError for a floor."""
    world = World(paper.facts, paper.version, {})
    return Config(make_parser(world.release, False).parse_args(flag_words(flags)), world)


@given(launches())
def test_every_launch_ends_within_the_users_limits_on_valid_and_new_commands(drawn):
    paper, flags, options = drawn

    launch = paper.launch(" ".join(flag_words({**flags, **options})))

    note(f"{vars(paper)}\n{launch.causes}\n{[plan.words for plan in launch.plans]}")
    assert len(launch.plans) <= options.get("--up-attempts", 6)
    if not launch.served:
        # A hang ends as a crash does, so that a restart policy acts on it.
        codes = (1,) if launch.verdict.cause == "hang" else ()
        assert launch.verdict.exit_code in (75, 78, *codes)
        assert launch.verdict.fix
    kept, allowed = (options.get(name, "").split(",") for name in ("--up-keep", "--up-allow"))
    may_set = NEUTRAL.union(
        *(settings for lever, settings in LEVER_SETTINGS.items() if lever not in kept),
        *(settings for lever, settings in PERMITTED.items() if lever in allowed),
    )
    limit = paper.facts["model"]["context"]
    floor = options.get("--up-min-context") or min(4096, flags.get(LEN, 4096), limit)
    for plan in launch.plans:
        assert {*plan.flags, *plan.env} <= may_set
        assert plan.flags.get(LEN, "auto") == "auto" or plan.flags[LEN] >= floor
        for flag in (U, LEN, "--kv-cache-memory-bytes"):
            value = plan.flags.get(flag, 0)
            assert flag not in flags or value == "auto" or value <= flags[flag]
    if launch.served and LEN in flags:
        assert floor <= launch.served["max_model_len"] <= flags[LEN] or LEN not in plan.flags
    _check_commands(paper, flags, launch)


def _check_commands(paper, flags, launch):
    failed, before = [], None
    for plan, cause in zip(launch.plans, [*launch.causes, None], strict=False):
        assert (plan.flags, plan.env, plan.may_fork) not in failed
        if cause != "memory_changed":
            failed.append((plan.flags, plan.env, plan.may_fork))
        try:
            config = config_of(paper, {**flags, **plan.flags})
        except ValueError:
            # The user's own line may be wrong, but we never make a valid one so.
            assert before is None
            continue
        if before and SEQS in plan.flags:
            assert config.seqs <= before.seqs
        if before and TOKENS in plan.flags:
            assert config.tokens <= before.tokens
        before = config


@pytest.mark.parametrize("version", ["0.6.6", "0.8.5", "0.9.1", "0.10.2"])
@pytest.mark.parametrize("line", ["", f"{SEQS} 512", f"{TOKENS} 131072", "--up-attempts 2"])
def test_a_quiet_v0_refuses_no_flag_of_the_launchers(version, line):
    quiet = {"VLLM_LOGGING_LEVEL": "WARNING"}
    for context, peak_gib in itertools.product((2048, 16384, 32768, 131072), (4, 12, 40)):
        shape = model(13, 32, context, peak_gib=peak_gib)

        launch = Paper(version, shape, env=quiet, falls_back_to_v0=True).launch(line)

        assert "bad_args" not in launch.causes, [plan.words for plan in launch.plans]

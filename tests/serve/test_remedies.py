"""One failing start for each cause: what cures it, how soon, and what is kept."""

import pytest

from rigs.failing_starts import (
    CHUNKED,
    CURABLE,
    EAGER,
    LEN,
    NO_ALL_REDUCE,
    TOKENS,
    TWO,
    U,
)
from rigs.hardware import A100, GIB, H100, L4, LLAMA_8B, SMALL, model
from rigs.paper import Paper

IDS = [f"{row[0]}-{number}" for number, row in enumerate(CURABLE)]


def set_up(sim, version="0.19.0", model=SMALL, machine=(L4,), **behaviour):
    sim.plug(machine)
    if len(machine) > 1:
        sim.limit_shm("8g")
    sim.install(version, model, **behaviour)


@pytest.mark.parametrize(("cause", "line", "world", "attempts", "settings"), CURABLE, ids=IDS)
def test_a_curable_cause_is_cured_by_what_it_calls_for(cause, line, world, attempts, settings):
    launch = Paper(**world).launch(line)

    # Only what a fork could explain is first repeated the ordinary way.
    repeats = launch.causes.count("forking")
    assert repeats <= (cause in ("p2p", "engine_bug", "other"))
    assert 1 < launch.ready()["attempt"] <= attempts + repeats
    assert launch.remedied[0] == cause
    assert {change["setting"] for change in launch.events("change")} - {"--up-fast"} <= settings
    assert launch.served["graphs"] > 0 or EAGER in settings
    if LEN not in settings or cause == "context_over_model":
        assert launch.served["max_model_len"] == world.get("model", SMALL)["context"]


def test_ranks_that_hang_as_they_connect_are_ended_and_do_without_p2p(sim):
    set_up(sim, **TWO, p2p="hangs")

    run = sim.serve("-tp", "2", "--up-stall-timeout=1")

    assert (run.ready(60)["attempt"], run.ready()["env"]) == (2, {"NCCL_P2P_DISABLE": "1"})
    assert run.events("attempt_failed")[0]["cause"] == "p2p"


@pytest.mark.parametrize("version", ["0.6.6", "0.8.5", "0.11.0", "0.19.0", "0.32.0", "0.35.0"])
@pytest.mark.parametrize(
    ("line", "card", "shape"),
    [
        ("", L4, LLAMA_8B),
        (f"{U} 0.85", L4, LLAMA_8B),
        ("", L4.using(4), model(9, 128, 131072)),
        ("", A100.using(40), model(28, 256, 131072)),
        ("", H100, model(62, 256, 262144)),
    ],
)
def test_a_shortened_context_is_within_5_percent_of_the_longest_that_starts(
    version, line, card, shape
):
    # In V0 the best start would have to ask for chunked prefill as well.
    paper = Paper(version, shape, (card,))
    words = [*line.split(), *[CHUNKED] * (version == "0.6.6")]

    launch = paper.launch(line)

    assert launch.served["max_model_len"] >= 0.95 * paper.longest_context(words) > 0
    assert launch.served["graphs"] > 0
    # Beside a neighbour, the line's own fraction may fail first.
    assert launch.causes[-1] == "kv_too_small"
    assert len(launch.causes) <= (2 if card.used_gib else 1)


@pytest.mark.parametrize(
    ("cause", "exit_code", "line", "world", "fix"),
    [
        ("auth", 78, "", {"error": "You are trying to access a gated repo."}, "HF_TOKEN"),
        ("model_not_found", 78, "", {"error": "Cannot find any model weights with `m`"}, "name"),
        (
            "unsupported_model",
            78,
            "",
            {"error": "Model architectures ['X'] are not supported for now."},
            "card",
        ),
        (
            "remote_code",
            78,
            "",
            {"error": "It contains custom code which must be executed"},
            "--trust-remote-code",
        ),
        ("driver", 78, "", {"error": "No CUDA GPUs are available"}, "--gpus all"),
        ("disk_full", 78, "", {"error": "[Errno 28] No space left on device: '/cache'"}, "HF_HOME"),
        ("port_in_use", 78, "", {"error": "[Errno 98] Address already in use"}, "another --port"),
        ("parallel_layout", 78, "-tp 3", {"machine": (L4,) * 3}, "--tensor-parallel-size=2"),
        ("bad_args", 78, f"{TOKENS} 64", {}, f"{TOKENS}=256"),
        ("dtype", 78, "", {"no_bfloat16": True}, "--up-allow float16"),
        ("context_over_model", 78, f"{LEN} 100000 --up-keep context", {}, f"{LEN}=32768"),
        ("oom_weights", 75, "", {"model": model(26, 16, 8192), "machine": (L4, L4)}, "would fit"),
        ("no_kv_memory", 75, f"{U} 0.5", {"model": LLAMA_8B}, f"raise your {U}"),
        ("oom_unknown", 75, "", {"machine": (L4.using(21.9),)}, "21.90 GiB in use"),
    ],
)
def test_what_no_retry_can_cure_ends_after_one_attempt(cause, exit_code, line, world, fix):
    launch = Paper(**world).launch(line)

    assert launch.exit_code == exit_code
    assert (launch.verdict.cause, launch.remedied) == (cause, [cause])
    assert len(launch.plans) == (2 if cause == "driver" else 1)
    assert fix in launch.verdict.fix


def test_several_faults_in_a_row_are_each_cured_and_the_cures_kept():
    faults = {"p2p": "no_ipc", "compiler": "damaged", "late_neighbour": 30 * GIB}
    paper = Paper("0.32.0", model(80, 320, 131072), (A100, A100), **faults)

    launch = paper.launch(f"-tp 2 {LEN} 200000 --up-fast off")

    assert launch.causes == ["context_over_model", "p2p", "free_memory", "compile", "kv_too_small"]
    assert set(launch.plans[-1].flags) == {LEN, NO_ALL_REDUCE, U}
    assert launch.served["graphs"] > 0


def test_a_flag_of_ours_that_vllm_lacks_is_withdrawn_and_the_next_remedy_tried():
    smaller = "--max-cudagraph-capture-size"
    paper = Paper(model=model(14.7, 128, 32768, graphs_gib=2.8), lacks_flags=[smaller])

    launch = paper.launch()

    assert launch.ready()["flags"] == [EAGER]
    changes = [(change["setting"], change["to"]) for change in launch.events("change")]
    assert changes == [(smaller, 64), (smaller, None), (EAGER, True)]


def test_more_gpus_that_the_heads_do_not_divide_by_leave_the_first_cause():
    paper = Paper(model=model(26, 16, 8192, heads=9), machine=(L4, L4))

    launch = paper.launch("--up-allow more-gpus")

    assert launch.causes == ["oom_weights", "parallel_layout"]
    assert (launch.verdict.cause, launch.verdict.exit_code) == ("oom_weights", 75)


def test_a_floor_that_only_vllm_knows_is_learned_from_its_refusal():
    paper = Paper(model=model(10, 16, 8192, peak_gib=12, media_tokens=1400))

    launch = paper.launch()

    assert launch.causes == ["oom_profile", "bad_args"]
    assert launch.served["tokens"] == 1400


def test_margins_that_were_spent_on_context_come_back_before_the_graphs_go():
    paper = Paper(model=model(13, 128, 131072, graphs_gib=2.4), machine=(L4.using(3),))

    # This has it capped at once.
    launch = paper.launch("--up-reserve 1M")

    assert launch.causes == ["kv_too_small", "oom_graphs", "oom_graphs"]
    assert launch.plans[-1].flags[U] == launch.plans[0].flags[U] < launch.plans[1].flags[U]
    assert launch.served["graphs"] > 0


@pytest.mark.parametrize("slow", ["load_s", "compile_s"])
def test_a_slow_load_or_compile_is_no_hang(sim, slow):
    set_up(sim, **TWO, **{slow: 3})

    assert sim.serve("-tp", "2", "--up-stall-timeout=1").ready()["attempt"] == 1


def test_ranks_that_move_data_are_not_hung_however_long_they_take(sim):
    set_up(sim, **TWO)
    sim.script(
        "vllm",
        "import pathlib, time\n"
        "print('vLLM is using nccl==2.20.5', flush=True)\n"
        "for _ in range(24):\n"
        "    pathlib.Path('shard').write_bytes(bytes(8 << 20))\n"
        "    time.sleep(0.25)\n"
        "raise SystemExit('No CUDA GPUs are available')",
    )

    run = sim.serve("-tp", "2", "--up-stall-timeout=3")

    assert run.wait() == 78
    assert [attempt["cause"] for attempt in run.events("gave_up")[0]["tried"]] == ["driver"]


def test_a_hang_that_nothing_cures_ends_and_names_the_timeout(sim):
    set_up(sim, **TWO, connect_s=600)

    run = sim.serve("-tp", "2", "--up-stall-timeout=0.5")

    assert run.wait() == 78
    assert len(sim.records("starts")) == 2
    assert "--up-stall-timeout" in run.events("gave_up")[0]["fix"]

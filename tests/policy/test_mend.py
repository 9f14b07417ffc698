"""The policy's answers to the plugin. The figures are those of an 8B model on an emulated 4090."""

from dataclasses import replace

import pytest

from rigs.hardware import RTX_4090, SPARK
from rigs.situations import on, read, situation
from vllm_up._hook.vllm_up_plugin.channel import CACHE, CHECK, EARLY_CACHE, NOTE, SERVER, TRIAL
from vllm_up._logs.events import Ended, Ready, Reported
from vllm_up._policy.actions import Answer, Began, Measured, Recalled, Remember
from vllm_up._policy.launch import step
from vllm_up._policy.state import Launch
from vllm_up._situation import Cause, Change, Ending, Failure
from vllm_up._situation.failure import Incident, Record

U, LEN = "--gpu-memory-utilization", "--max-model-len"
TOKENS, SEQS = "--max-num-batched-tokens", "--max-num-seqs"
TOTAL, WEIGHTS, WHOLE = 23.52, 15.14, 131072
ALL = ("length", "fraction", "measure")
TRIALS = {
    "trial_tokens": 8192,
    "trial_seqs": 512,
    "least_peak_gib": 0.05,
    "tokens_peak_gib": 1.0,
    "seqs_peak_gib": 0.94,
    "both_peak_gib": 1.0,
}


class Engine:
    """Reports to a launch as the plugin does."""

    def __init__(self, line="", version="0.19.0", began=None, mode="--enforce-eager", **machine):
        case = situation(f"{mode} {line}", version, **(machine or {"cards": (RTX_4090,)}))
        self.launch = Launch(replace(case, engine=replace(case.engine, may_be_mended=True)))
        self.actions = []
        self.take(began or Began())

    @property
    def flags(self):
        return self.launch.plan.flags

    def take(self, event):
        self.launch, actions = step(self.launch, event)
        self.actions += actions
        return next((action.values for action in actions if isinstance(action, Answer)), {})

    def check(self, free, pid=1, fraction=0.9, can=("fraction",)):
        error = (
            f"ValueError: Free memory on device cuda:0 ({free}/{TOTAL} GiB) on startup is less "
            f"than desired GPU memory utilization ({fraction}, {fraction * TOTAL:.2f} GiB)."
        )
        figures = {"start_free_gib": free, "device_gib": TOTAL, "utilization": fraction}
        return self.take(Reported(pid, CHECK, figures, error, can))

    def note(self, **figures):
        self.take(Reported(1, NOTE, figures))

    def loaded(self, free=23.14, total=TOTAL, tokens=2048, seqs=256, **more):
        fraction = self.launch.situation.fraction(self.launch.plan)
        self.note(start_free_gib=free, device_gib=total, utilization=fraction, layers=32)
        self.note(room_gib=free - WEIGHTS, max_num_batched_tokens=tokens, max_num_seqs=seqs)
        self.note(max_model_len=WHOLE, is_chunked=1, **more)
        return self

    def short(self, have, length=WHOLE, place=CACHE, server_asks=1):
        figures = {"max_model_len": length, "server_asks": server_asks}
        return self.take(Reported(2, place, figures, too_small(have, length), ALL))

    def end(self, error):
        self.take(Ended(read(f"{error}\n"), Ending(1)))
        self.take(Measured(self.launch.situation.machine))

    def said(self, setting):
        changes = (it for it in self.actions if isinstance(it, Change) and it.setting == setting)
        return [(change.old, change.new) for change in changes]


def after_deaths(*failures):
    return Began(Record(tuple(Incident(failure, is_death=True) for failure in failures)))


def too_small(have, length=WHOLE):
    return (
        f"ValueError: To serve at least one request with the model's max seq len ({length}), "
        f"({length / 8192} GiB KV cache is needed, which is larger than the available KV cache "
        f"memory ({have} GiB). Based on the available memory, the estimated maximum model length "
        f"is {int(have * 8192) // 16 * 16}."
    )


def test_a_fraction_that_is_not_free_is_capped_once_memory_is_steady():
    engine = Engine()

    answers = [engine.check(17.14, can=("fraction", "wait_s")) for _ in range(3)]

    assert answers == [{"wait_s": 1}, {"wait_s": 1}, {"fraction": 0.707}]
    assert (engine.launch.attempt, engine.said(U)) == (1, [(0.9, 0.707)])


def test_memory_that_is_coming_back_is_waited_for_but_not_for_ever():
    engine = Engine()

    answers = [engine.check(5 + look / 4, can=("fraction", "wait_s")) for look in range(30)]

    assert [list(answer) for answer in answers] == [["wait_s"]] * 29 + [["fraction"]]


@pytest.mark.parametrize(
    "line", ["-tp 2 --nnodes 2", "-dp 2", "--distributed-executor-backend ray", "--up-attempts 1"]
)
def test_the_cap_comes_in_place_also_where_no_context_may_be_cut(line):
    engine = Engine(line)

    assert engine.flags == {}
    assert engine.check(17.14) == {"fraction": 0.707}
    assert "length" not in engine.loaded(17.14).short(1.05)
    assert "length" not in engine.short(1.4)


def test_a_gpu_that_nothing_else_could_measure_is_capped_and_never_raised_beyond_the_line():
    engine = Engine(cards=())

    assert engine.check(17.14) == {"fraction": 0.707}
    assert "length" in Engine(cards=()).loaded().short(5.59)


def test_each_rank_gets_a_fraction_that_fits_it_and_the_flag_is_the_lowest():
    engine = Engine("-tp 3", cards=(RTX_4090,) * 3)

    answers = [engine.check(free, pid) for pid, free in enumerate((17.14, 20.0, 12.0))]

    assert [answer["fraction"] for answer in answers] == [0.707, 0.707, 0.488]
    assert engine.flags == {U: 0.488}


def test_a_kept_fraction_is_left_to_fail():
    assert Engine("--up-keep utilization").check(17.14) == {}


def test_margins_go_first_and_the_context_is_reported_once_as_it_is_served():
    engine = Engine().loaded()

    assert engine.short(5.59) == {"fraction": 0.981}
    length = engine.short(7.49)["length"]
    assert engine.take(Reported(3, SERVER, {}, "", ("length",))) == {"length": length}
    assert engine.said(LEN) == []
    engine.take(Ready(read(""), length))

    assert 0.995 * 7.49 * 8192 < length <= 7.49 * 8192
    assert engine.said(LEN) == [(WHOLE, length)]
    assert (engine.launch.attempt, engine.flags) == (1, {U: 0.981, LEN: length})
    assert [it.record.history for it in engine.actions if isinstance(it, Remember)] == [()]


@pytest.mark.parametrize("line", ["--up-keep context", "--up-min-context 100k"])
def test_a_limit_of_the_users_holds_in_place_too(line):
    engine = Engine(f"{U} 0.9 {line}").loaded(**TRIALS, request_gib=16, request_tokens=WHOLE)

    assert engine.short(5.59) == {}
    assert engine.flags == {}


@pytest.mark.parametrize(("version", "is_cut"), [("0.19.0", False), ("0.20.0", True)])
def test_no_context_is_cut_in_place_unless_the_api_server_will_learn_of_it(version, is_cut):
    engine = Engine(f"{U} 0.9", version).loaded()

    assert ("length" in engine.short(5.59, server_asks=0)) == is_cut


def test_a_first_estimate_changes_nothing_and_the_check_after_the_warm_up_decides():
    engine = Engine(version="0.36.0").loaded()

    assert engine.short(8.2, place=EARLY_CACHE) == {"length": 67168}
    assert engine.flags == {}
    assert 52000 < engine.short(6.39)["length"] == engine.flags[LEN] < 52400


def test_many_sequences_are_measured_and_cut_no_further_than_the_context_needs():
    line = f"{U} 0.9 {LEN} 8192 {SEQS} 4096 {TOKENS} 8192"
    engine = Engine(line).loaded(tokens=8192, seqs=4096)

    assert engine.short(0.2, 8192) == {"measure": 1}
    engine.note(**TRIALS, request_gib=1, request_tokens=8192)
    assert engine.short(0.2, 8192) == {}
    engine.end(too_small(0.2, 8192))

    # Each sequence takes 1.8 MiB of the 5 GiB that the context leaves.
    assert list(engine.flags) == [SEQS]
    assert 2300 <= engine.flags[SEQS] <= 2850


@pytest.mark.parametrize("attempts", [2, 6])
def test_a_trial_that_runs_out_by_its_tokens_keeps_its_sequences(attempts):
    error = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 7.00 GiB."
    engine = Engine(f"{TOKENS} 131072 --up-attempts {attempts}").loaded(tokens=WHOLE)

    assert engine.take(Reported(1, TRIAL, {}, error, ("measure",))) == {"measure": 1}
    engine.note(**TRIALS, request_gib=16, request_tokens=WHOLE)
    engine.end(f"Model loading took 14.99 GiB\n{error}")

    assert list(engine.flags) == [TOKENS]
    assert 2048 <= engine.flags[TOKENS] <= 4096


def test_the_last_attempt_takes_what_can_be_done_in_place():
    engine = Engine(f"{U} 0.9 {TOKENS} 32768 --up-attempts 2")
    engine.end("AssertionError: Error in memory profiling.")

    assert "length" in engine.loaded(tokens=32768).short(2.0)


@pytest.mark.parametrize(
    ("line", "flag"), [("--up-allow cpu-offload", "--cpu-offload-gb"), ("", "--enforce-eager")]
)
def test_a_compiler_that_runs_out_beside_the_weights_costs_no_batches(line, flag):
    error = "InductorError: Failed to run autotuning code block: CUDA out of memory."
    case = situation(line, cards=(RTX_4090.using(7.5),), ram=on(SPARK)["ram"])
    launch, _actions = step(Launch(case), Began())

    launch, _actions = step(
        launch, Ended(read(f"Model loading took 14.99 GiB\n{error}\n"), Ending(1))
    )

    assert list(launch.plan.flags) == [flag]


def test_a_warm_up_that_runs_out_takes_back_a_little_of_the_margin_and_no_batches():
    engine = Engine().loaded()
    engine.short(5.59), engine.short(7.49)

    engine.end(
        "GPU KV cache size: 61,248 tokens\nRuntimeError: CUDA out of memory occurred when warming "
        "up sampler with 256 dummy requests."
    )

    assert set(engine.flags) == {U, LEN}
    assert 0.96 < engine.flags[U] < 0.975
    assert engine.said(LEN) == [(WHOLE, engine.flags[LEN])]


@pytest.mark.parametrize(("length", "fraction"), [(WHOLE, 0.959), (60000, 0.977)])
def test_after_a_death_for_memory_the_margin_is_spent_only_on_a_whole_context(length, fraction):
    figures = {"utilization": 0.981, "concurrency": 1.0, "available_gib": 7.49}
    engine = Engine(began=after_deaths(Failure(Cause.OOM_UNKNOWN, figures=figures)))

    assert engine.flags == {}
    assert engine.loaded().short(5.59, length) == {"fraction": fraction}


def test_a_lesson_about_graphs_outlasts_a_context_that_is_mended_at_each_start():
    faults = [Failure(Cause.GPU_FAULT)] * 2
    engine = Engine(f"{U} 0.9", began=after_deaths(*faults), mode="")

    assert "length" in engine.loaded().short(5.59)
    assert "PIECEWISE" in engine.flags["--compilation-config"]


@pytest.mark.parametrize(
    ("error", "is_capped"),
    [
        (
            "ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8",
            True,
        ),
        ("Starting to load model\ntorch.OutOfMemoryError: CUDA out of memory.", False),
    ],
)
def test_a_launch_that_gave_up_withholds_the_cap_only_if_that_did_not_help(error, is_capped):
    card = RTX_4090.using(6)
    first = Engine(cards=(card,))
    if not is_capped:
        first.check(17.14)
    first.end(error)
    *_, record = (it.record for it in first.actions if isinstance(it, Remember))

    second = Engine(began=Began(record), cards=(card,))

    assert next(it for it in second.actions if isinstance(it, Recalled)).verdict
    assert ("fraction" in second.check(17.14)) == is_capped


def test_a_huge_batch_whose_trials_all_run_out_is_still_lowered():
    engine = Engine(f"{TOKENS} 262144").loaded(tokens=262144, no_batch_fits=1)

    engine.end("Model loading took 14.99 GiB\ntorch.OutOfMemoryError: CUDA out of memory.")

    assert engine.flags[TOKENS] < 262144


@pytest.mark.parametrize(("requests", "left_gib"), [(100, 12.17), (1, 1.1)])
def test_a_cache_of_a_given_size_takes_a_hosts_reserve_only_for_the_context(requests, left_gib):
    engine = Engine("--kv-cache-memory-bytes 100G", **on(SPARK))
    engine.loaded(110, SPARK.total_gib, peak_gib=0.5, concurrency=requests)

    engine.end("GPU KV cache size: 819,200 tokens\ntorch.OutOfMemoryError: CUDA out of memory.")

    size_gib = engine.flags["--kv-cache-memory-bytes"] / (1 << 30)
    assert 110 - WEIGHTS - 0.75 - size_gib == pytest.approx(left_gib, abs=0.01)


def test_on_a_spark_the_lines_own_auto_is_never_raised_beyond_what_plain_vllm_takes():
    engine = Engine(f"{LEN} auto", **on(SPARK)).loaded(116, SPARK.total_gib, available_gib=14)
    figures = {"max_model_len": 1 << 20, "estimated_max_len": 14 * 8192}

    assert engine.take(Reported(2, CACHE, figures, "", ("fraction",))) == {"fraction": 0.9}


def test_on_a_spark_the_lines_own_auto_is_not_capped_where_no_mend_could_undo_that():
    line = f"{U} 0.86 {LEN} auto --distributed-executor-backend ray"

    assert Engine(line, **on(SPARK)).flags == {}


@pytest.mark.parametrize(("length", "least_left_gib"), [(196608, 8.5), (1 << 20, 1.1)])
def test_a_hosts_reserve_is_given_up_as_far_as_the_context_needs(length, least_left_gib):
    engine = Engine(**on(SPARK)).loaded(110, SPARK.total_gib)

    left_gib = 110 - engine.short(20, length)["fraction"] * SPARK.total_gib

    assert least_left_gib < left_gib < least_left_gib + 1


def test_a_reserve_that_the_user_gave_stays_whole():
    engine = Engine("--up-reserve 10G", **on(SPARK)).loaded(110, SPARK.total_gib)

    assert 110 - engine.short(20, 1 << 20)["fraction"] * SPARK.total_gib > 10


@pytest.mark.parametrize(
    ("machine", "free", "total"), [(on(SPARK), 110, 121.69), ({}, 23.14, TOTAL)]
)
def test_the_lines_own_auto_gets_back_only_what_a_cap_of_ours_took(machine, free, total):
    engine = Engine(f"{LEN} auto", **machine).loaded(free, total, available_gib=14)
    figures = {"max_model_len": WHOLE, "estimated_max_len": 14 * 8192}

    answer = engine.take(Reported(2, CACHE, figures, "", ("fraction",)))

    assert ("fraction" in answer) == bool(machine)

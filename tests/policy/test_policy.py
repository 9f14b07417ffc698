"""The pure decisions."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigs.hardware import A100, GIB, L4, ORIN_NANO, SPARK, T4, THOR
from rigs.situations import LEVER_SETTINGS, PERMITTED, on, ram, situation
from vllm_up._engine.release import describe_engine
from vllm_up._machine.readings import Cgroup
from vllm_up._policy.decide import Verdict, decide
from vllm_up._policy.failed import Tried
from vllm_up._policy.first import first_plan
from vllm_up._policy.replay import replay
from vllm_up._request.levers import KEEPABLE
from vllm_up._serve.events import gave_up
from vllm_up._situation import Cause, Failure, Plan
from vllm_up._situation.failure import Incident

U, LEN = "--gpu-memory-utilization", "--max-model-len"
BUSY = (L4.using(10),)
CPU = {"cards": (), "env": {"VLLM_TARGET_DEVICE": "cpu"}, "version": "0.35.0"}
VERSIONS = ["0.3.2", "0.6.6", "0.8.5", "0.9.1", "0.11.0", "0.19.0", "0.32.0", "0.35.0"]


def after(case, cause, plan=None, attempts_left=5, **figures):
    failure = Failure(Cause(cause), figures=figures)
    return decide(case, plan or first_plan(case), Incident(failure, attempts_left=attempts_left))


@pytest.mark.parametrize(
    ("line", "setup", "fraction"),
    [
        # 12.05 of 22.05 GiB is free. The context gets 1 GiB, and graphs 1 where they come on top.
        ("", {"version": "0.3.2", "cards": BUSY}, 0.455),
        ("", {"version": "0.8.5", "cards": BUSY}, None),
        ("", {"version": "0.8.5", "cards": BUSY, "env": {"VLLM_USE_V1": "0"}}, 0.455),
        ("", {"version": "0.8.5", "cards": (T4.using(4),)}, 0.589),
        ("", {"version": "0.19.0", "cards": BUSY}, 0.455),
        ("--enforce-eager", {"version": "0.19.0", "cards": BUSY}, 0.501),
        ("", {"version": "0.32.0", "cards": BUSY}, 0.501),
        ("", {"version": "0.35.0", "cards": BUSY}, None),
        ("--kv-cache-memory 2G", {"version": "0.35.0", "cards": BUSY}, 0.501),
        ("--disable-extensible-kv-cache", {"version": "0.35.0", "cards": BUSY}, 0.501),
        ("--up-reserve 4G", {"version": "0.35.0", "cards": BUSY}, 0.319),
        ("-tp 2", {"version": "0.32.0", "cards": (L4, *BUSY)}, 0.433),
        ("", {"version": "0.32.0", "cards": (A100.using(10),), "wsl": True}, 0.829),
        (f"{U} 0.5", {"cards": BUSY}, None),
        (f"{U} 0.98", {}, None),
        (f"{U} 1.0", {}, 0.909),
        (f"{U} 1.0", {"version": "0.6.6"}, 0.909),
        (f"{U} ninety", {"cards": BUSY}, None),
        ("", {"cards": (L4.using(1),)}, None),
        ("", {"cards": (L4.using(22),)}, None),
        ("--up-keep utilization", {"cards": BUSY}, None),
        ("-tp 2 --distributed-executor-backend ray", {"cards": BUSY}, None),
        ("", {"cards": ()}, None),
        # Unified: less 10% of RAM, 4 GiB for processes and 2 for graphs.
        (f"{U} 0.8", on(THOR), 0.529),
        (f"{U} 0.5", on(THOR), None),
        (f"{U} 0.8 --up-reserve 0", on(THOR), 0.629),
        (f"{U} 0.8", {**on(THOR), "version": "0.11.0"}, 0.222),
        (f"{U} 0.8", {**on(THOR), "cgroup": Cgroup(8 * GIB, 0, 0, True)}, 0.529),
        ("", {**on(ORIN_NANO), "cgroup": Cgroup(4 * GIB, 0, 0, True)}, 0.317),
        ("", {**on(SPARK), "version": "0.35.0"}, 0.796),
        # The CPU backend: less 2.25 GiB for processes.
        ("", {**CPU, "ram": ram(24, 15)}, 0.531),
        ("", {**CPU, "ram": ram(24, 23.5)}, None),
        ("-tp 3", {**CPU, "ram": ram(24, 23.25)}, 0.291),
        ("--kv-cache-memory-bytes 1G", {**CPU, "ram": ram(24, 15)}, None),
        ("", {**CPU, "ram": ram(24, 23), "cgroup": Cgroup(8 * GIB, 0, 0, True)}, 0.718),
        ("", {**CPU, "ram": ram(24, 23), "cgroup": Cgroup(8 * GIB, 0, 0, False)}, 0.239),
        ("", {"cards": (), "version": "0.32.0+cpu", "ram": ram(24, 15)}, 0.531),
    ],
)
def test_the_cap_that_is_estimated(line, setup, fraction):
    case = situation(line, **setup)
    # On a discrete GPU it comes first only where nothing could follow a failure.
    alone = case if case.is_capped_first else situation(f"{line} --up-attempts 1", **setup)

    assert first_plan(alone).flags.get(U) == fraction


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("line", ["", f"{U} 1.0", "--kv-cache-memory 2G", "-tp 2", f"{LEN} auto"])
def test_on_a_discrete_gpu_the_first_attempt_is_as_typed(line, version):
    assert first_plan(situation(line, version, BUSY * 2)).flags == {}


def test_a_vendors_old_build_that_reads_mem_available_is_capped_by_that():
    source = {"v1/worker/gpu_worker.py": "free = psutil.virtual_memory().available"}
    case = situation(f"{U} 0.8", "0.11.0", **on(THOR))

    vendors = replace(case, engine=describe_engine("0.11.0+nv25.11", None, source.get))

    assert (first_plan(case).flags[U], first_plan(vendors).flags[U]) == (0.222, 0.529)


def test_a_value_that_stays_is_not_reported_as_a_change():
    assert Plan().with_flag(U, 1.0, 1.0, "to keep more context").changes == ()


def test_an_old_cpu_release_is_capped_by_its_variable():
    plan = first_plan(situation(**{**CPU, "version": "0.19.0", "ram": ram(64, 20)}))

    assert (plan.flags, plan.env) == ({}, {"VLLM_CPU_KVCACHE_SPACE": "8"})


@pytest.mark.parametrize(
    ("line", "version", "nccl", "shm_mib", "env", "names"),
    [
        ("", "0.3.2", "2.18.1", 64, {}, ""),
        ("-tp 4", "0.3.2", "2.18.1", 1024, {}, ""),
        ("-tp 4", "0.3.2", "2.18.1", 64, {}, "NCCL_SHM_DISABLE NCCL_DEBUG"),
        ("-tp 4", "0.3.2", None, 64, {"NCCL_DEBUG": "INFO"}, "NCCL_SHM_DISABLE"),
        ("-tp 4", "0.3.2", "2.18.1", 64, {"NCCL_SHM_DISABLE": "0"}, ""),
        ("-tp 4 --up-keep shm", "0.3.2", "2.18.1", 64, {}, ""),
        ("-tp 2", "0.9.0", "2.26.2", 64, {}, ""),
        ("-tp 2", "0.9.0", "2.26.2", 256, {}, "NCCL_SHM_DISABLE NCCL_DEBUG"),
        ("-tp 2", "0.19.0", "2.27.5", 64, {}, "VLLM_MQ_MAX_CHUNK_BYTES_MB"),
        ("-tp 2", "0.35.0", "2.29.7", 64, {}, "VLLMUP_QUEUE_CHUNK_BYTES PYTHONPATH"),
        ("-tp 2", "0.35.0", "2.29.7", 256, {}, ""),
        ("", "0.35.0", "2.29.7", 64, {}, ""),
        (
            "-dp 2",
            "0.27.0",
            None,
            64,
            {"VLLM_PLUGINS": "a"},
            "VLLMUP_QUEUE_CHUNK_BYTES PYTHONPATH VLLM_PLUGINS",
        ),
    ],
)
def test_shm_variables_are_set_only_where_they_help(line, version, nccl, shm_mib, env, names):
    case = situation(line, version, (L4,) * 4, env, nccl, shm_mib)

    assert list(first_plan(case).env) == names.split()


SHORT = {"max_model_len": 32768, "estimated_max_len": 8000, "available_gib": 1, "needed_gib": 4}


def test_under_kubernetes_the_length_that_was_given_is_the_floor():
    env = {"KUBERNETES_SERVICE_HOST": "k8s"}

    assert isinstance(after(situation(f"{LEN} 32K", env=env), "kv_too_small", **SHORT), Verdict)
    assert after(situation(f"{U} 0.9", env=env), "kv_too_small", **SHORT).flags == {LEN: 7920}


def test_a_floor_just_under_the_estimate_is_used_as_it_is():
    case = situation(f"{U} 0.9 --up-min-context 7999")

    assert after(case, "kv_too_small", **SHORT).flags == {LEN: 7999}


def test_half_the_default_reserve_is_given_up_to_avoid_a_loss_but_none_of_a_given_one():
    figures = {**SHORT, "needed_gib": 6}
    default = after(situation(f"{U} 0.8 {LEN} 32K", **on(THOR)), "kv_too_small", **figures)
    given = situation(f"{U} 0.8 {LEN} 32K --up-reserve 12G", **on(THOR))

    assert default.flags == {U: 0.571}
    assert LEN in after(given, "kv_too_small", **figures).flags


def test_the_reserve_is_given_up_down_to_the_floor_and_no_further():
    case = situation(f"{U} 0.8 --up-keep concurrency", **on(THOR))

    raised = after(case, "no_kv_memory")

    assert raised.flags[U] == 0.62
    assert isinstance(after(case, "no_kv_memory", raised), Verdict)


def test_page_cache_that_an_old_vllm_counts_as_used_is_named_in_the_fix():
    old, new = (situation(version=version, **on(THOR)) for version in ("0.11.0", "0.19.0"))

    assert "50.00 GiB of page cache" in after(old, "oom_weights").fix
    assert "page cache" not in after(new, "oom_weights").fix


def test_the_last_words_stay_under_15_lines_after_many_attempts():
    case = situation(f"{U} 0.3", "0.11.0", **on(THOR))
    verdict = after(case, "kv_too_small", attempts_left=0, **SHORT)

    event = gave_up(verdict, [Tried(Plan(), Incident(verdict.failure))] * 100)

    assert len(event.message.splitlines()) == 14
    assert len(event.fields["tried"]) == 100


def test_a_cache_size_in_a_flag_is_lowered_but_one_in_a_variable_is_not():
    figures = {"free_gib": 10, "total_gib": 24, "cache_gib": 40}
    flag = situation("--kv-cache-memory-bytes 40G", **CPU, ram=ram(24, 12))
    variable = situation(**{**CPU, "env": {**CPU["env"], "VLLM_CPU_KVCACHE_SPACE": "40"}})

    assert after(flag, "free_memory", **figures).flags == {"--kv-cache-memory-bytes": 9.25 * GIB}
    assert "VLLM_CPU_KVCACHE_SPACE" in after(variable, "free_memory", **figures).fix


def test_a_kill_lowers_the_fraction_only_where_the_cache_is_in_ram():
    unified = situation(f"{U} 0.5", **on(THOR))

    assert after(unified, "host_oom").flags[U] < 0.5
    assert U not in after(situation(), "host_oom").flags


def test_a_variable_of_the_users_is_not_overridden_even_to_cure():
    env = {"NCCL_P2P_DISABLE": "0"}
    case = situation("-tp 2 --disable-custom-all-reduce", cards=(L4, L4), env=env)

    assert isinstance(after(case, "p2p"), Verdict)


def test_the_users_own_graph_sizes_are_not_contradicted():
    case = situation("-cc.cudagraph_capture_sizes [1,512]", "0.35.0")

    assert after(case, "oom_graphs").flags == {"--enforce-eager": True}


def test_measured_batches_that_cannot_be_smaller_are_left():
    peaks = dict.fromkeys(TOLD.split(), 0) | {"request_gib": -1, "request_tokens": 0.01}

    assert after(situation(), "kv_too_small", **peaks).flags == {"--enforce-eager": True}


FIGURE = st.sampled_from([0, 0.01, 1, 7.5, 22.05, 5000, 131072, 1e17, -1])
NAMES = "free_gib total_gib cache_gib needed_gib available_gib max_model_len estimated_max_len"
MORE_NAMES = (
    "kv_tokens kv_blocks cpu_blocks concurrency weights_gib tried_gib mamba_slots model_limit"
)
# The plugin's figures come together, or not at all.
TOLD = """start_free_gib device_gib room_gib overrun_gib graphs_gib layers max_num_batched_tokens
trial_tokens trial_seqs least_peak_gib tokens_peak_gib seqs_peak_gib both_peak_gib request_gib
request_tokens"""
# A shortcut is blamed only where another attempt can follow.
LOGGED_CAUSES = [it for it in Cause if it not in (Cause.FORKING, Cause.KEPT_CODE)]
LOGGED = dict.fromkeys([*NAMES.split(), *MORE_NAMES.split()], FIGURE)
FIGURES = st.fixed_dictionaries({}, optional=LOGGED) | st.fixed_dictionaries(
    dict.fromkeys(TOLD.split(), FIGURE), optional=LOGGED
)


@given(
    version=st.sampled_from(VERSIONS),
    setup=st.sampled_from([{}, {"cards": BUSY}, {"cards": ()}, on(THOR), on(ORIN_NANO)]),
    asked=st.sampled_from([None, 0.3, 0.9, 1.0]),
    kept=st.sets(st.sampled_from(KEEPABLE)),
    failures=st.lists(st.tuples(st.sampled_from(LOGGED_CAUSES), FIGURES), min_size=4, max_size=4),
)
def test_whatever_vllm_reports_no_limit_is_crossed_and_the_attempts_end(
    version, setup, asked, kept, failures
):
    line = " ".join([f"{U} {asked}" if asked else "", *(f"--up-keep {lever}" for lever in kept)])
    case = situation(line, version, **setup)
    forbidden = set().union(*(LEVER_SETTINGS[lever] for lever in kept), *PERMITTED.values())
    plan, history = first_plan(case), ()
    for attempts_left, (cause, figures) in zip((3, 2, 1, 0), failures, strict=True):
        assert forbidden.isdisjoint(plan.flags)
        assert 0 < plan.flags.get(U, 0.01) <= (asked or 1)
        assert plan.flags.get(LEN, "auto") == "auto" or plan.flags[LEN] >= 4096
        history += (Incident(Failure(cause, figures=figures), attempts_left=attempts_left),)
        course = replay(case, None, history)
        plan = course.verdict or course.plan
        if not isinstance(plan, Plan):
            break
    assert plan.exit_code in (1, 75, 78)
    assert plan.fix

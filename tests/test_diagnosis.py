"""From a log to its cause. tests/logs holds the output of real vLLM on a CPU."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rigs.situations import read
from vllm_up._engine.log import MAX_LINE_BYTES, Lines
from vllm_up._policy.causes import BY_NAME, SIGNS
from vllm_up._policy.diagnose import diagnose

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB."
FREE = (
    "ValueError: Free memory on device cuda:{} ({}/22.05 GiB) on startup is less than desired GPU "
    "memory utilization (0.9, 19.85 GiB). Decrease GPU memory utilization"
)


def real(name):
    return (Path(__file__).parent / "logs" / f"{name}.log").read_text(encoding="utf-8")


def frames(*names, prefix=""):
    lines = ["Traceback (most recent call last):"]
    lines += [f'  File "worker.py", line 7, in {name}' for name in names]
    return "".join(f"{prefix}{line}\n" for line in lines)


LOGS = [
    ("free_memory", FREE.format(0, 9.5), {"free_gib": 9.5, "total_gib": 22.05, "utilization": 0.9}),
    ("free_memory", f"{FREE.format(0, 19)}\n{FREE.format(1, 7)}", {"free_gib": 7}),
    ("free_memory", real("0.32.0-memory-low"), {"free_gib": 14.11, "utilization": 0.92}),
    ("free_memory", real("0.35.0-memory-low"), {"cache_gib": 20.51, "needed_gib": 21.65}),
    ("free_memory", real("0.35.0-kvcache-space"), {"cache_gib": 40}),
    (
        "kv_too_small",
        real("0.35.0-kv-too-small"),
        {"max_model_len": 8192, "available_gib": 0.09, "estimated_max_len": 2048},
    ),
    (
        "kv_too_small",
        "The model's max seq len (900) is larger than the maximum number of tokens that can be "
        "stored in KV cache (640). Try increasing",
        {"max_model_len": 900, "kv_tokens": 640},
    ),
    (
        "no_kv_memory",
        "Available KV cache memory: -1.5 GiB\nNo available memory for the cache blocks.",
        {"available_gib": -1.5},
    ),
    ("no_kv_memory", "ValueError: Cannot auto-fit max_model_len: not enough GPU memory", {}),
    ("no_kv_memory", real("0.35.0-utilization-too-low"), {}),
    (
        "oom_weights",
        frames("load_model") + "RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED",
        {},
    ),
    ("oom_profile", frames("determine_available_memory", "profile_run") + OOM, {}),
    ("oom_profile", f"Model loading took 3 GiB\n{OOM}", {}),
    ("oom_graphs", frames("initialize_from_config", "compile_or_warm_up_model") + OOM, {}),
    ("oom_graphs", "Capturing CUDA graphs:  5%\rHIP out of memory.", {}),
    ("oom_graphs", frames("load_model") + frames("capture_model") + OOM, {}),
    (
        "oom_graphs",
        frames("capture_model", prefix="(Worker_TP0 pid=1) ")
        + frames("recv", prefix="(Worker_TP1 pid=2) ")
        + f"\x1b[1;36m(Worker_TP0 pid=1)\x1b[0;0m {OOM}",
        {},
    ),
    ("oom_kv_alloc", frames("initialize_from_config") + OOM, {}),
    ("oom_unknown", f"{OOM} GPU 0 has a total capacty of 44.43 GiB", {"total_gib": 44.43}),
    ("shm", real("0.35.0-shm-64m"), {"required_mib": 160}),
    ("shm", "(RayWorker pid=8) *** SIGBUS received at time=1 on cpu 2 ***", {}),
    ("shm", "h:1:1 [0] NCCL WARN Error: failed to extend /dev/shm/nccl-a to 9637892 bytes", {}),
    ("shm", "Error while creating shared memory segment /dev/shm/nccl-a (size 9637888)", {}),
    ("port_in_use", real("0.35.0-port-in-use"), {}),
    ("other", f"WARNING 01-02 03:04:05 [tuner.py:1] skipping a tactic: {OOM}", {}),
]


@pytest.mark.parametrize(("cause", "log", "figures"), LOGS, ids=[row[0] for row in LOGS])
def test_the_cause_is_named_with_its_figures(cause, log, figures):
    failure = diagnose(read(log), 1)

    assert failure.cause == cause
    assert {name: failure.figures.get(name) for name in figures} == figures


def test_every_cause_and_sign_has_a_log_above():
    assert {cause for cause, _, _ in LOGS} == set(BY_NAME)
    assert {seen.sign for _, log, _ in LOGS for seen in read(log).sightings} == set(SIGNS)


@pytest.mark.parametrize("name", ["0.32.0-healthy", "0.35.0-healthy", "0.35.0-kv-too-small-auto"])
def test_a_healthy_start_is_no_failure_for_all_its_tracebacks(name):
    reading = read(real(name))

    assert (reading.fatal, reading.sightings, reading.phase) == (False, (), "listening")


@pytest.mark.parametrize(
    ("name", "core_began", "evidence"),
    [
        ("0.35.0-unknown-flag", False, "unrecognized arguments: --no-such-flag"),
        ("0.35.0-max-len-over-limit", False, "is greater than the derived max_model_len"),
        ("0.35.0-worker-killed-starting", True, "vLLM exited with code 1"),
    ],
)
def test_an_unnamed_failure_quotes_its_own_error_and_no_harmless_one(name, core_began, evidence):
    failure = diagnose(read(real(name)), 1)

    assert (failure.cause, failure.core_began) == ("other", core_began)
    assert evidence in failure.evidence[0]


def test_the_evidence_is_the_message_and_not_the_source_that_raises_it():
    message = "No available memory for the cache blocks. Try more."
    log = f'    raise ValueError("{message[:-9]}"\nValueError: {message}'

    assert diagnose(read(log), 1).evidence == (message,)


def test_a_silent_death_is_told_by_its_signal():
    assert diagnose(read(""), 135).cause == "shm"
    assert diagnose(read("KeyError: harmless"), 137).evidence == ("vLLM was ended by SIGKILL",)


def test_only_the_final_length_of_auto_counts():
    provisional = (
        "Auto-fit max_model_len: reduced from 8192 to 1000 to fit in available KV cache memory "
        "(1 GiB); the final length is set after CUDA graph capture and warmup"
    )

    assert "fitted_len" not in read(provisional).figures
    assert read(real("0.35.0-kv-too-small-auto")).figures["fitted_len"] == 2048


@given(st.lists(st.binary(min_size=1) | st.sampled_from([b"\n", b"\r", b"\xc3", b"\xa9"])))
def test_lines_do_not_depend_on_how_the_bytes_arrive(chunks):
    apart, whole = Lines(), Lines()

    lines = [line for chunk in [*chunks, b""] for line in apart.feed(chunk)]

    assert lines == whole.feed(b"".join(chunks) + b"\n")


def test_only_the_start_of_an_endless_line_is_kept():
    lines = Lines()
    for _ in range(100):
        assert lines.feed(b"x" * MAX_LINE_BYTES) == []

    assert lines.feed(b"\nnext\n") == ["x" * MAX_LINE_BYTES, "next"]

"""From a log to its cause, as the supervisor reads it while vLLM runs."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigs.logs import CASES, MESSAGES, REAL, REPORTS, WHOLE_LOGS, real, traceback
from rigs.situations import read
from vllm_up._logs.causes import RULES, SIGNATURES
from vllm_up._logs.diagnose import diagnose
from vllm_up._logs.log import LogSummary
from vllm_up._logs.markers import Marker
from vllm_up._logs.origins import BROAD_ORIGINS, SURE_ORIGINS
from vllm_up._logs.reader import LogReader, read_on
from vllm_up._logs.scan import Scanner
from vllm_up._situation import Cause

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB."
NO_SPACE = "OSError: [Errno 28] No space left on device"
CUT_PICKLE = "_pickle.UnpicklingError: pickle data was truncated"
NCCL = "RuntimeError: NCCL error: unhandled"
FREE = (
    "ValueError: Free memory on device cuda:{} ({}/22.05 GiB) on startup is less than desired GPU "
    "memory utilization (0.9, 19.85 GiB). Decrease GPU memory utilization"
)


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
    ("oom_weights", frames("__init__").replace("worker", "vllm/model_executor/models/a") + OOM, {}),
    ("oom_profile", frames("compile_or_warm_up_model", "_dummy_sampler_run") + OOM, {}),
    ("oom_graphs", frames("determine_available_memory", "profile_cudagraph_memory") + OOM, {}),
    (
        "oom_kv_alloc",
        f"{OOM}\nFile /a/gpu_model_runner.py:7, in Runner.initialize_kv_cache(self)",
        {},
    ),
    ("shm", frames("_make").replace("worker", "multiprocessing/synchronize") + NO_SPACE, {}),
    ("compile", frames("load").replace("worker", "vllm/compilation/backends") + CUT_PICKLE, {}),
    ("model_files", frames("load_weights", "pt_weights_iterator") + CUT_PICKLE, {}),
    ("other", frames("current_memory_usage") + "UnboundLocalError: cannot access 'mem'", {}),
    # The exact cause wins over what wraps it and over what echoes it, wherever those stand.
    ("disk_full", f"torch._inductor.exc.InductorError: a build\n{NO_SPACE}", {}),
    ("oom_unknown", f"{NCCL} cuda error\n{OOM}", {}),
    (
        "other",
        f"KeyError: 'rope'\n{NCCL} system error\nWorker proc 1 died unexpectedly (exit code: -9)",
        {},
    ),
    ("host_oom", "RuntimeError: Connection closed by peer\nFailed core proc(s): {'A': -9}", {}),
    ("model_not_found", "401 Client Error: Unauthorized for url\nRepositoryNotFoundError: 401", {}),
    # An error that the start went on from is not its cause.
    ("other", f"{OOM} Ignoring this choice.\nModel loading took 3 GiB\nKeyError: 'rope'", {}),
    # Messages that are new, or cut off.
    ("free_memory", frames("init_device", "request_memory") + "ValueError: new words", {}),
    ("kv_too_small", "ValueError: To serve at least one req", {}),
    ("other", f"WARNING 01-02 03:04:05 [tuner.py:1] skipping a tactic: {OOM}", {}),
]

LOGS += [(cause, log, {}) for cause, log in MESSAGES]
LOGS += [
    (
        "unsupported_model",
        "ValidationError: 1 validation error for ModelConfig\n  Value error, Unknown checkpoint\n",
        {},
    ),
    (
        "compile",
        traceback("triton/compiler/compiler.py", "load", '  File "json/decoder.py", line 7, in a')
        + "\njson.decoder.JSONDecodeError: Expecting value",
        {},
    ),
    (
        "other",
        "NCCL WARN Cuda failure 1 'invalid argument'\nError while creating shared memory segment",
        {},
    ),
    (
        "parallel_layout",
        "WARNING 01-02 03:04:05 a.py:1] Waiting for creating a placement group",
        {},
    ),
]


@pytest.mark.parametrize(("cause", "log", "figures"), LOGS, ids=[row[0] for row in LOGS])
def test_the_cause_is_named_with_its_figures(cause, log, figures):
    failure = diagnose(read(log), 1)

    assert failure.cause == cause
    assert {name: failure.figures.get(name) for name in figures} == figures


# Lines that name no cause, and what each must change in the summary.
MARKERS = [
    ("Using model weights format ['*.safetensors']", "phase", "load"),
    ("Time spent downloading weights for org/model: 9.1 seconds", "phase", "load"),
    ("Dynamo bytecode transform time: 4.2 s", "phase", "profile"),
    ("# rocm blocks: 900, # CPU blocks: 64", "figures", {"kv_blocks": 900, "cpu_blocks": 64}),
    ("Memory after warmup: 3 GiB free", "phase", "cache"),
    ("Profiling CUDA graph memory: FULL=51", "phase", "graphs"),
    ("Avg prompt throughput: 0.0 tokens/s", "phase", "listening"),
    ("Desired GPU memory utilization is (0.8, 17.6 GiB).", "figures", {"utilization": 0.8}),
    ("Resolved architecture: Llama4ForCausalLM", "figures", {"llama_generation": 4}),
    (
        (
            "Using LongRoPE scaling factors. This enables longer contexts (131072 tokens vs "
            "original 4096 tokens) at the cost of some performance degradation"
        ),
        "figures",
        {"long_rope_above": 4096},
    ),
    ("with config: kv_cache_dtype=fp8_e4m3,", "figures", {"kv_cache_bits": 8}),
    ("Using fp8_e5m2 data type to store kv cache.", "figures", {"kv_cache_bits": 8}),
    (
        "Auto-fit max_model_len: reduced from 900 to 640 to fit",
        "figures",
        {"max_model_len": 900, "fitted_len": 640},
    ),
    ("with config: device_config=cpu,", "on_cpu", True),
    ("vLLM is using nccl==2.20.5\nUsing Flash Attention backend.", "connecting", None),
    ("Exception ignored in: <function a>\nKeyError: 'b'", "exception", None),
    ("KeyError: 'b'\nvllm-up: starting vLLM, attempt 2 of 6", "exception", None),
    ("vllm-up: stopped before vLLM was ready", "stopped", True),
    ("vllm-up: giving up: why (shm)", "launcher_said", ("shm", "vllm-up: giving up: why (shm)")),
    *(
        (line, "fatal", line)
        for line in (
            "EngineCore encountered a fatal error.",
            "EngineCore hit an exception:",
            "RayWorkerProc failed.",
            "MQLLMEngine is already dead, terminating server process",
            "Engine process (pid 7) died.",
            "Engine background task failed",
            "Error executing method 'load_model'.",
        )
    ),
]
TUNING = "flashinfer.jit: [Autotuner]: Autotuning process starts ..."
MARKERS += [
    ("Directly load the compiled graph(s) for dynamic shape", "has_cached_graphs", True),
    ("Directly load AOT compilation from path /cache/model", "has_cached_graphs", True),
    (f"{TUNING}\n[AutoTuner]: Tuning gemm: 50%", "tuning", 2),
    (f"{TUNING}\n[Autotuner]: Autotuning process ends", "tuning", 0),
    ('File "/site-packages/vllm/v1/worker/xpu_worker.py"', "platform", {"xpu"}),
    *(
        (line, "platform", {detail})
        for line, detail in {
            'File "/site-packages/intel_extension_for_pytorch/a.py"': "xpu",
            "Automatically detected platform xpu.": "xpu",
            "with config: device_config=xpu,": "xpu",
            "Automatically detected platform rocm.": "rocm",
            'File "/site-packages/vllm_ascend/worker.py"': "npu",
            "with config: device_config=npu,": "npu",
            "/usr/lib/aarch64-linux-gnu/tegra/libcuda.so.1": "tegra",
            "Config file not found at device_name=NVIDIA_GB10.json": "unified",
            "Found GPU0 which is of cuda capability 12.1.": "unified",
            "FlashInfer resolved query dtypes: arch=sm121": "unified",
            "Using 'MARLIN' NvFp4 MoE backend": "fp4",
            "with config: quantization=modelopt_fp4,": "fp4",
        }.items()
    ),
    ("slurmstepd: *** JOB 7 CANCELLED AT 2026-01-02T03:04:05 ***", "stopped", True),
    ("Assertion failed, the size is odd", "exception", "Assertion failed, the size is odd"),
    ("what():  the ring is closed", "exception", "what():  the ring is closed"),
    ("!!!!!!! Segfault encountered !!!!!!!", "exception", "Segfault encountered"),
]
CAUSE = "\n\nThe above exception was the direct cause of the following exception:\n\n"
DURING = "\n\nDuring handling of the above exception, another exception occurred:\n\n"
IMPORT = traceback("/site-packages/timm/__init__.py", "<module>", "ImportError: no name 'a'")
CHAINS = [
    (IMPORT + CAUSE + traceback("vllm/a.py", "f", "RuntimeError: b"), "timm/__init__.py:<module>"),
    (
        IMPORT + DURING + traceback("vllm/a.py", "f", "AttributeError: b"),
        "timm/__init__.py:<module>",
    ),
    (traceback("os.py", "get", "KeyError: 'a'") + DURING + IMPORT, "timm/__init__.py:<module>"),
    (
        traceback("vllm/a.py", "f", f"RuntimeError: Error raised in subprocess:\n{IMPORT}\n")
        + traceback("vllm/b.py", "g", "ValidationError: 1 validation error for ModelConfig\n")
        + "  Value error, Model architectures ['A'] failed to be inspected.",
        "timm/__init__.py:<module>",
    ),
    (
        "Fatal Python error: Illegal instruction\n\nCurrent thread (most recent call first):\n"
        '  File "/site-packages/torch/_ops.py", line 7 in load\n  File "a.py", line 1 in <module>',
        "torch/_ops.py:load",
    ),
]
SAVED = [
    *(log for log, _place in CHAINS),
    "Avg generation throughput: 0.0 tokens/s, Running: 0 reqs",
]
DETAILS = [
    (traceback("vllm/v1/sample/sampler.py", "forward", OOM), "sampler"),
    (frames("embed_multimodal") + OOM, "media"),
    (frames("get_multimodal_embeddings") + OOM, "media"),
]


@pytest.mark.parametrize(("log", "name", "value"), MARKERS)
def test_a_line_that_names_no_cause_is_noted(log, name, value):
    assert getattr(read(log), name) == value
    assert getattr(read(log.rpartition("\n")[0 if "ignored" not in log else 2]), name) != value


@pytest.mark.parametrize(("log", "detail"), DETAILS)
def test_a_frame_tells_which_kind_of_its_cause_it_is(log, detail):
    assert detail in diagnose(read(log), 1).details


@pytest.mark.parametrize(("log", "place"), CHAINS)
def test_a_chain_is_followed_to_its_root(log, place):
    failure = diagnose(read(log), 1)

    assert (failure.cause, failure.raised_in) == ("broken_install", place)


def test_every_origin_fits_a_log():
    logs = [*(log for _, log, _ in LOGS), *(case["log"] for case in (*REPORTS, *WHOLE_LOGS))]
    roots = [reading.raised for reading in map(read, logs) if reading.raised]

    origins = (*SURE_ORIGINS, *BROAD_ORIGINS)
    assert [o for o in origins if not any(o.fits(root, root.trace) for root in roots)] == []


def test_every_pattern_matches_a_log():
    logs = [*(row[1] for row in LOGS), *(row[0] for row in MARKERS + DETAILS)]
    logs += [*(case["log"] for case in (*CASES, *REPORTS, *WHOLE_LOGS)), *map(real, REAL), *SAVED]
    rules = [replace(rule, meaning=rule, repeats=False) for rule in RULES]

    seen = {hit.meaning for log in logs for hit in Scanner(rules).feed(f"{log}\n".encode())}

    assert [rule.pattern for rule in RULES if rule not in seen] == []


def test_every_cause_and_signature_has_a_log():
    logs = [
        *(log for _, log, _ in LOGS),
        *(case["log"] for case in (*CASES, *REPORTS, *WHOLE_LOGS)),
        *map(real, REAL),
    ]
    readings = list(map(read, logs))

    seen_by_the_launcher = {"node_lost", "kept_code", "forking", "killed"}
    seen_by_the_launcher |= {"context_mismatch", "spare_cache"}
    assert {diagnose(each, 1).cause for each in readings} == set(Cause) - seen_by_the_launcher
    seen = {seen.signature for reading in readings for seen in reading.matches}
    assert [signature.patterns for signature in SIGNATURES if signature not in seen] == []


@pytest.mark.parametrize("name", ["0.32.0-healthy", "0.35.0-healthy", "0.35.0-kv-too-small-auto"])
def test_a_healthy_start_is_no_failure_for_all_its_tracebacks(name):
    reading = read(real(name))

    assert (reading.fatal, reading.matches, reading.phase) == (None, (), "listening")


@pytest.mark.parametrize(
    ("name", "core_began", "evidence"),
    [
        ("0.35.0-unknown-flag", False, "unrecognized arguments: --no-such-flag"),
        ("0.35.0-max-len-over-limit", False, "is greater than the derived max_model_len"),
        ("0.35.0-worker-killed-starting", True, "EngineCore failed to start"),
    ],
)
def test_a_failure_quotes_its_own_error_and_no_harmless_one(name, core_began, evidence):
    failure = diagnose(read(real(name)), 1)

    assert failure.core_began == core_began
    assert evidence in failure.evidence[0]


def test_the_evidence_is_the_message_and_not_the_source_that_raises_it():
    message = "No available memory for the cache blocks. Try more."
    log = f'    raise ValueError("{message[:-9]}"\nValueError: {message}'

    assert diagnose(read(log), 1).evidence == (f"ValueError: {message}",)


def test_a_whole_message_is_not_taken_for_the_start_of_another():
    log = "ImportError: libm.so.9: cannot open shared object file: No such file or directory\n"

    assert diagnose(read(f"Traceback (most recent call last):\n{log}"), 1).cause == "broken_install"


def test_a_silent_death_is_told_by_its_signal():
    assert diagnose(read(""), 135).cause == "shm"
    killed = diagnose(read("KeyError: harmless"), 137)
    assert (killed.cause, killed.evidence) == ("host_oom", ("vLLM was ended by SIGKILL",))


def test_autos_provisional_length_stands_until_it_is_shortened_again():
    provisional = (
        "Auto-fit max_model_len: reduced from 8192 to 1000 to fit in available KV cache memory "
        "(1 GiB); the final length is set after CUDA graph capture and warmup"
    )
    final = "--max-model-len auto reduced max_model_len from 1000 to 900 (0.9 GiB left)."

    assert read(provisional).figures == {"max_model_len": 8192, "fitted_len": 1000}
    assert read(f"{provisional}\n{final}").figures == {"max_model_len": 8192, "fitted_len": 900}
    assert read(real("0.35.0-kv-too-small-auto")).figures["fitted_len"] == 2048


@given(st.sampled_from([case["log"] for case in CASES]), st.integers(1, 400))
def test_the_result_does_not_depend_on_how_the_bytes_arrive(log, size):
    reader, scanner, data = LogReader(), Scanner(RULES), log.encode()

    for chunk in [*(data[at : at + size] for at in range(0, len(data), size)), b""]:
        for hit in scanner.feed(chunk):
            reader.take(hit)

    apart, whole = diagnose(reader.summary, 1), diagnose(read(log), 1)
    assert (apart.cause, apart.figures) == (whole.cause, whole.figures)


@pytest.mark.parametrize(("level", "cause"), [("ERROR", "oom_weights"), ("WARNING", "other")])
def test_a_json_logger_of_vllms_is_read_with_its_level(level, cause):
    record = {"levelname": level, "message": "failed", "exc_info": frames("load_model") + OOM}
    hits = Scanner(RULES, live=True).feed(f"{json.dumps(record)}\n".encode())

    assert diagnose(read_on(LogSummary(), hits), 1).cause == cause


def test_a_flood_of_statistics_is_one_hit_of_each_kind_until_another_comes():
    busy = b"Avg prompt throughput: 7.0 tokens/s, Running: 3 reqs\n" * 500
    stuck = b"No available shared memory broadcast block found in 60 seconds\n"

    hits = Scanner(RULES, live=True).feed(busy + stuck + busy)

    markers = [hit.meaning for hit in hits if isinstance(hit.meaning, Marker)]
    assert markers == [Marker.TOKENS, Marker.WAITING, Marker.TOKENS]

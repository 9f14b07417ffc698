"""Evidence belongs to its failure, and the launcher reads a log as `explain` does."""

import re

import pytest

from rigs.logs import REPORTS, WHOLE_LOGS, real, traceback
from rigs.situations import read
from tests.commands.test_explain import FORMS, explain
from vllm_up._logs.death import diagnose_death
from vllm_up._logs.diagnose import diagnose
from vllm_up._situation import Ending

READY = "Application startup complete.\n"
OOM = "torch.OutOfMemoryError: CUDA out of memory."
GONE = (
    "(APIServer pid=1) ERROR 01-02 03:04:09 [async_llm.py:7] vllm.v1.engine.exceptions."
    "EngineDeadError: EngineCore encountered an issue. See stack trace (above).\n"
)
STILL = (
    "INFO 01-02 03:00:00 [a.py:1] Avg prompt throughput: 0.0 tokens/s, "
    "Avg generation throughput: 0.0 tokens/s, Running: 2"
)
DEATHS = [
    *(row["log"] for row in (*WHOLE_LOGS, *REPORTS) if READY in row["log"]),
    real("0.32.0-engine-killed-ready"),
    real("0.35.0-engine-killed-ready"),
]


def live_death(log):
    start, _, tail = log.partition(READY)
    return diagnose_death(read(start + READY), tail.encode(), Ending(0), is_node=False)


@pytest.mark.parametrize("row", WHOLE_LOGS, ids=lambda row: row["id"])
@pytest.mark.parametrize("form", ["as it is", "docker logs -t", "compose", "Docker's JSON", "CRLF"])
def test_each_whole_log_gets_its_cause_and_advice_that_mends(row, form):
    found = explain(FORMS[form](row["log"]))

    assert found.cause in row["causes"]
    assert re.search(row["advice"], found.advice)


def test_the_launcher_and_explain_agree_on_every_death():
    pairs = [(explain(log), live_death(log)) for log in DEATHS]
    deaths = [(saved, live) for saved, live in pairs if saved.cause not in (None, "hang")]

    assert len(deaths) > 5
    for saved, live in deaths:
        assert (live.cause, live.quoted(()).evidence) == (saved.cause, saved.evidence)


@pytest.mark.parametrize(
    "line",
    [
        "INFO 01-02 03:04:05 [wrapper.py:7] got a prompt: {}",
        "(APIServer pid=1) ERROR 01-02 03:04:05 [server.py:7] ValueError: bad input: {}",
        "(APIServer pid=1) {}",
        "ERROR 01-02 03:04:05 [serving_chat.py:7] {}",
        "ERROR 01-02 03:04:05 [hermes_tool_parser.py:7] {}",
    ],
)
@pytest.mark.parametrize("text", [OOM, "Bus error", "EngineCore encountered a fatal error."])
def test_what_a_client_wrote_is_neither_a_cause_nor_quoted(line, text):
    log = f"{READY}{line.format(f'{text} my secret')}\n"

    assert explain(log).cause is None
    for found in (explain(log + GONE), live_death(log + GONE)):
        assert found.cause == "other"
        assert "secret" not in str(found.evidence)


def test_a_client_cannot_say_that_the_server_shuts_down():
    quoted = "(APIServer pid=1) ERROR 01-02 03:04:05 [serving.py:7] No model `Shutdown initiated`"
    log = f"{READY}{quoted}\nEngineCore encountered a fatal error.\n{OOM}\n"

    assert explain(log).cause == live_death(log).cause == "oom_unknown"


def test_the_api_servers_own_last_error_is_heard():
    error = "OSError: [Errno 98] Address already in use"
    lines = traceback("vllm/entrypoints/launcher.py", "serve_http", error).split("\n")
    log = READY + "".join(f"(APIServer pid=1) {line}\n" for line in lines)

    assert explain(log).cause == live_death(log).cause == "port_in_use"


@pytest.mark.parametrize("other", ["", ", 'language_model.lm_head.weight'"])
def test_a_checkpoint_lacks_only_its_encoder_if_no_other_weight_is_missing(other):
    names = ", ".join(f"'vision_tower.layers.{n}.norm.weight'" for n in range(40))
    error = (
        f"ValueError: Following weights were not initialized from checkpoint: {{{names}{other}}}"
    )

    details = diagnose(read(traceback("vllm/a.py", "load_weights", error)), 1).details

    assert details & {"absent", "no_encoder"} == {"absent" if other else "no_encoder"}


def test_an_error_that_a_server_went_on_from_is_not_why_it_died():
    fatal = traceback("vllm/v1/core/sched/scheduler.py", "schedule", "KeyError: 'a'")
    log = f"{READY}{OOM}\nEngineCore encountered a fatal error.\n{fatal}\n"

    assert explain(log).cause == live_death(log).cause == "engine_bug"


def test_an_error_of_another_rank_in_a_past_phase_is_not_why_a_start_failed():
    caught = "(Worker_TP1 pid=3) Max retries exceeded with url: /api/models/a/b"
    later = ["Model loading took 3 GiB", "WorkerProc failed to start."]
    later += traceback("vllm/a.py", "f", "KeyError: 'a'").split("\n")
    log = "\n".join(
        ["Starting to load model", caught, *(f"(Worker_TP0 pid=2) {it}" for it in later)]
    )

    assert explain(log).cause == "engine_bug"


def test_an_engine_that_was_forked_from_the_api_server_is_still_heard():
    both = "(APIServer pid=1) (EngineCore_0 pid=2) "

    assert (
        explain(f"{READY}{both}EngineCore encountered a fatal error.\n{both}{OOM}").cause
        == "oom_unknown"
    )


@pytest.mark.parametrize(
    "noise",
    [
        traceback("/srv/run.py", "main", "FileNotFoundError: [Errno 2] No such file: 'a.json'"),
        traceback("vllm/usage/usage_lib.py", "_report_usage_worker", "PermissionError: [Errno 13]"),
        "[rank1]:[W505 09:33:53.7 TCPStore.cpp:125] [c10d] failed with error: Broken thing",
    ],
)
def test_an_error_beside_vllm_is_no_failure_and_hides_none(noise):
    error = traceback("vllm/v1/worker/a.py", "check", "KeyError: 'mine'")

    assert explain(f"init engine (profile, create kv cache) took 3 s\n{noise}").cause is None
    assert explain(f"{error}\n{noise}").evidence == ("KeyError: 'mine'",)


def test_an_engine_that_ends_with_its_program_has_not_failed():
    done = "init engine (profile, create kv cache) took 3 s\nEngine core proc A died unexpectedly\n"

    assert explain(done).cause is None
    assert explain(done + traceback("vllm/a.py", "f", "EngineDeadError: gone")).cause == "other"


def test_a_stop_explains_what_follows_it_and_nothing_before():
    stop = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 ***\n"
    error = traceback("vllm/v1/worker/a.py", "check", "KeyError: 'mine'\n")

    assert explain(f"Starting to load model a\n{stop}{error}").cause is None
    assert explain(f"Starting to load model a\n{error}{stop}").cause == "engine_bug"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("No available shared memory broadcast block\n" * 2 + "KeyboardInterrupt", "hang"),
        ("vLLM is using nccl==2.27.3\nKeyboardInterrupt", "p2p"),
        (
            f"{STILL}\nINFO 01-02 03:20:00 [a.py:1] shutdown triggered",
            "hang",
        ),
        (
            f"{STILL}\nINFO 01-02 03:00:09 [a.py:1] shutdown triggered",
            None,
        ),
    ],
)
def test_a_log_that_stands_still_until_someone_gives_up_is_a_failure(log, cause):
    assert explain(log).cause == cause


@pytest.mark.parametrize(
    ("inner", "component"),
    [
        ("flashinfer/autotuner.py:choose_one", "autotuner"),
        ("flashinfer/autotuner/autotuner.py:__call__", "flashinfer_moe"),
        ("flashinfer/autotuner.py:choose_one flashinfer/jit/core.py:build", "flashinfer_moe"),
    ],
)
def test_the_autotuner_is_blamed_only_for_its_tuning(inner, component):
    places = f"flashinfer/fused_moe/core.py:forward {inner}".split()
    frames = "".join('  File "{}", line 7, in {}\n'.format(*it.split(":")) for it in places)

    assert diagnose(read(f"{frames}RuntimeError: new words\n"), 1).component == component


@pytest.mark.parametrize(
    ("inner", "cause"),
    [
        ("Model architectures ['A'] failed to be inspected.", "broken_install"),
        ("This checkpoint's model type is not supported", "unsupported_model"),
        ("Expecting value: line 1 column 1 (char 0)", "model_files"),
        ("too many values to unpack (expected 2)", "engine_bug"),
        ("max_logprobs must be at least -1", "bad_args"),
    ],
)
def test_an_error_inside_pydantics_is_read_for_itself(inner, cause):
    error = f"ValidationError: 1 validation error for ModelConfig\n  Value error, {inner}"
    log = traceback("pydantic/_internal/_dataclasses.py", "__init__", error)

    assert diagnose(read(log), 1).cause == cause

"""A server never offers its clients more context than its engine holds."""

import pytest

from rigs.hardware import L4, LLAMA_8B, THOR, model
from rigs.paper import Paper
from rigs.process import fetch
from rigs.situations import read, situation
from vllm_up._engine.release import describe_engine
from vllm_up._logs.events import Logged
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.launch import step
from vllm_up._policy.replay import Course, replay
from vllm_up._policy.responses import advice_for
from vllm_up._policy.state import Launch, Stage
from vllm_up._situation import Cause, Failure, Plan
from vllm_up._situation.failure import Incident

LEN = "--max-model-len"
TOO_LONG_FOR_THOR = model(40, 512, 1 << 20)
CLIENT = "v1/engine/core_client.py"


@pytest.mark.parametrize("version", ["0.14.0", "0.17.1", "0.19.0", "0.19.1"])
def test_auto_is_not_passed_where_the_api_server_is_not_told(version):
    launch = Paper(version, TOO_LONG_FOR_THOR, THOR).launch()

    assert all(plan.flags.get(LEN) != "auto" for plan in launch.plans)
    assert launch.served["offered"] == launch.served["max_model_len"] < 1 << 20


@pytest.mark.parametrize(("version", "is_advised"), [("0.19.1", False), ("0.20.0", True)])
def test_nor_is_it_advised_there(version, is_advised):
    failed = FailedAttempt(situation("", version), Plan(), Failure(Cause.KV_TOO_SMALL))

    assert (f"{LEN}=auto" in advice_for(failed)) == is_advised


@pytest.mark.parametrize(
    ("version", "client", "is_safe"),
    [
        ("0.20.0.dev7", "class MPClient: ...", False),
        ("0.19.0+vendor", "vllm_config.model_config.max_model_len = min(", True),
    ],
)
def test_an_installations_own_files_beat_its_number(version, client, is_safe):
    assert describe_engine(version, None, {CLIENT: client}.get).has_safe_auto_length == is_safe


def test_the_users_own_auto_becomes_a_number_under_our_cap_and_that_is_remembered():
    paper = Paper("0.19.0", TOO_LONG_FOR_THOR, THOR)

    first, second = paper.launch(f"{LEN} auto"), paper.launch(f"{LEN} auto")

    assert set(first.causes) == {"context_mismatch"}
    assert first.served["offered"] == first.served["max_model_len"]
    assert (len(second.plans), second.served) == (1, first.served)


def test_a_line_that_can_run_as_typed_again_gets_no_number_from_the_past():
    case = situation(f"{LEN} auto")
    failure = Failure(
        Cause.CONTEXT_MISMATCH, figures={"max_model_len": 131072, "fitted_len": 30000}
    )

    course = replay(case, None, (Incident(failure),))

    assert (course.plan, course.answered) == (Plan(), ())


@pytest.mark.parametrize(
    ("machine", "more"), [((L4,), ""), (THOR, "--up-attempts 1"), (THOR, "--up-keep context")]
)
def test_what_ran_as_typed_or_cannot_be_retried_is_served_with_the_number(machine, more):
    shape = TOO_LONG_FOR_THOR if machine is THOR else LLAMA_8B

    launch = Paper("0.19.0", shape, machine).launch(f"{LEN} auto {more}")

    assert launch.served["offered"] > launch.served["max_model_len"]
    assert launch.warnings[-1].endswith(f"pass {LEN}={launch.served['max_model_len']}")


def test_a_draft_models_own_length_is_not_what_the_server_offers():
    launch = Launch(situation("", "0.19.0"), Stage.STARTING, course=Course(Plan({LEN: 30000})))
    log = read("INFO Using max model len 30000\nINFO Using max model len 131072\n")

    assert step(launch, Logged(log))[1] == []


def test_a_server_that_was_not_told_after_all_is_started_again_with_a_number(sim):
    sim.install("0.35.0", LLAMA_8B, hides_fitted_length=True)
    run = sim.serve("--api-key", "a-key-for-clients")

    ready = run.ready()

    assert run.events("attempt_failed")[-1]["cause"] == "context_mismatch"
    offered = fetch(sim.port, "/v1/models")["data"][0]["max_model_len"]
    assert offered == sim.served["max_model_len"]
    assert f"{LEN}={offered}" in ready["flags"]
    assert {"path": "/v1/models", "key": "Bearer a-key-for-clients"}.items() <= next(
        each for each in sim.records("asked") if each["path"] == "/v1/models"
    ).items()

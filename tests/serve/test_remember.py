"""What one launch leaves for the next."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest

from rigs.hardware import L4, LLAMA_8B, SMALL
from rigs.paper import Neighbour, Paper
from rigs.process import free_port, wait_for
from rigs.situations import situation
from vllm_up._errors import StateError
from vllm_up._store import records
from vllm_up._store.key import launch_key

STORED = Path(__file__).parents[1] / "stored/launch-format-1.json"


def attempts(sim, *flags, **how):
    """How many starts it takes to be ready. The server is then stopped."""
    sim.forget()
    run = sim.serve(*flags, **how)
    run.ready()
    run.end()
    return len(sim.records("starts"))


def starts_before_failing(sim, *flags):
    sim.forget()
    assert sim.serve(*flags).wait() in (1, 75, 78)
    return len(sim.records("starts"))


def stored(sim):
    (path,) = sim.state.glob("*.json")
    return path


@pytest.fixture
def learned(sim):
    """The context that took two attempts to find."""
    sim.install(model=LLAMA_8B)
    assert attempts(sim, "--api-key=very-secret") == 2
    return sim.served["max_model_len"]


def test_the_next_start_takes_one_attempt_on_any_port_and_with_any_key(sim, learned):
    assert "very-secret" not in "".join(path.read_text() for path in sim.state.iterdir())
    sim.port = free_port()
    sim.reboot()

    assert attempts(sim, "--api-key", "another") == 1
    assert sim.served["max_model_len"] == learned
    assert attempts(sim, "--up-fresh") == 2


def test_the_context_comes_back_when_the_neighbour_has_gone():
    paper = Paper(model={**SMALL, "token_bytes": 1 << 17})
    paper.launch("", Neighbour(17))
    beside = paper.launch("", Neighbour(17))
    assert len(beside.plans) == 1
    assert beside.served["max_model_len"] < SMALL["context"]

    alone = paper.launch()

    assert (len(alone.plans), alone.served["max_model_len"]) == (1, SMALL["context"])


def test_the_context_comes_back_with_a_vllm_that_needs_less():
    paper = Paper(model=LLAMA_8B)
    paper.digest = "the same files"
    learned = paper.launch().served["max_model_len"]
    paper.change(model={**LLAMA_8B, "token_bytes": 1 << 14}).version = "0.19.1"

    launch = paper.launch()

    assert len(launch.plans) == 1
    assert launch.served["max_model_len"] == LLAMA_8B["context"] > learned


def test_a_remembered_plan_crosses_no_limit_of_the_users():
    paper = Paper(model=LLAMA_8B)
    paper.launch()

    launch = paper.launch("--up-keep=context")

    assert launch.exit_code == 75
    assert not any("--max-model-len" in words for words in launch.words)


def test_a_launcher_that_was_killed_in_mid_retry_resumes(sim):
    sim.install(model=LLAMA_8B)
    with sim.paused():
        run = sim.serve()
        wait_for(lambda: sim.records("cores"))
        # The first engine has read its world, so this is for the retry.
        sim.install(model=LLAMA_8B, load_s=600)
    wait_for(lambda: len(sim.records("starts")) == 2)
    run.send(signal.SIGKILL)
    run.wait()
    wait_for(sim.is_idle)
    sim.install(model=LLAMA_8B)

    assert attempts(sim, "--up-attempts=2") == 1


def test_being_stopped_uses_up_no_attempt():
    paper = Paper(model=LLAMA_8B)
    for _ in range(3):
        assert paper.launch("--up-attempts=2", interrupted=1).exit_code == 130

    assert paper.launch("--up-attempts=2").ready()["attempt"] == 2


def test_the_eager_guess_is_not_remembered():
    paper = Paper(crash_unless_eager=True)
    assert paper.launch().words == ["", "", "--enforce-eager"]

    launch = paper.change(crash_unless_eager=False).launch()

    assert len(launch.plans) == 1
    assert launch.served["graphs"] > 0


def test_a_hopeless_start_ends_after_one_attempt_with_the_same_words(sim):
    sim.plug([L4.using(12)])
    sim.install(model=LLAMA_8B)
    first = sim.serve()
    assert first.wait() == 75
    sim.forget()

    second = sim.serve()

    assert second.wait() == 75
    assert len(sim.records("starts")) == 1
    for name in ("cause", "evidence", "tried", "fix"):
        assert second.events("gave_up")[0][name] == first.events("gave_up")[0][name]
    assert "--up-fresh" in second.events("recalled")[0]["message"]
    assert starts_before_failing(sim, "--up-fresh") == 2


@pytest.mark.parametrize("change", ["time", "boot", "memory"])
def test_hopeless_holds_only_for_a_while_on_this_boot_and_this_memory(change):
    paper = Paper(model=LLAMA_8B)
    paper.launch("", Neighbour(12))
    assert len(paper.launch("", Neighbour(12)).plans) == 1

    if change == "time":
        paper.time += 601
    elif change == "boot":
        paper.place = "another"
    launch = paper.launch("", Neighbour(11.7 if change == "memory" else 12))

    assert (len(launch.plans), launch.exit_code) == (2, 75)


@pytest.mark.parametrize(
    "error",
    [
        "Cannot access gated repo for url https://hub.invalid/org/model/config.json.",
        "[Errno 28] No space left on device",
        "something that nobody has seen before",
    ],
)
def test_what_can_heal_outside_our_sight_is_always_tried_again(error):
    paper = Paper(error=error)
    assert paper.launch().exit_code in (1, 75, 78)

    launch = paper.change(error=None).launch()

    assert len(launch.plans) == 1
    assert launch.served["graphs"] > 0


def edit(change):
    return lambda path: path.write_text(json.dumps(change(json.loads(path.read_text()))))


def replace_by(make):
    return lambda path: (path.unlink(), make(path))


DAMAGE = {
    "empty": lambda path: path.write_text(""),
    "cut": lambda path: path.write_text(path.read_text()[:200]),
    "binary": lambda path: path.write_bytes(b"\xff\0" * 999),
    "deep": lambda path: path.write_text("[" * 100_000),
    "foreign": edit(lambda _data: ["another program's"]),
    "newer": edit(lambda data: {**data, "format": 2}),
    "cause": edit(lambda data: {**data, "steps": [{**data["steps"][0], "cause": "$(reboot)"}]}),
    "figure": edit(lambda data: {**data, "memory": [[1e300, "x"]]}),
    "folder": replace_by(Path.mkdir),
    "pipe": replace_by(os.mkfifo),
    "link": replace_by(lambda path: path.symlink_to("/dev/zero")),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_record_that_cannot_be_used_is_refused(tmp_path, kind):
    path = Path(shutil.copy(STORED, tmp_path))
    assert records.load_starts(path).history
    DAMAGE[kind](path)

    with pytest.raises(StateError, match=STORED.name):
        records.load_starts(path)


@pytest.mark.parametrize("kind", ["cut", "newer", "folder", "pipe"])
def test_state_that_cannot_be_used_is_a_warning(sim, learned, kind):
    DAMAGE[kind](stored(sim))

    assert attempts(sim) == 2
    assert "nothing is remembered" in sim.running[-1].events("warning")[0]["message"]
    if kind == "newer":
        assert json.loads(stored(sim).read_text())["format"] == 2


def test_state_cannot_name_a_flag(sim, learned):
    edit(lambda data: {**data, "flags": ["--trust-remote-code"], "env": {"A": "b"}})(stored(sim))

    assert attempts(sim) == 1
    assert "--trust-remote-code" not in sim.records("starts")[0]["argv"]


def test_a_folder_that_cannot_be_written_is_one_warning(sim):
    sim.install(model=LLAMA_8B)

    assert attempts(sim, "--up-state-dir=/proc/nowhere") == 2
    (warning,) = sim.running[-1].events("warning")
    assert "--up-state-dir" in warning["message"]


@pytest.mark.parametrize(
    "saved", [bytes, lambda raw: b"\xef\xbb\xbf" + raw.replace(b"\n", b"\r\n")]
)
def test_a_file_of_format_1_is_still_used(sim, learned, saved):
    """Users have such files, so this one is never rewritten."""
    # It is of a day that is long past, by when all in it has lapsed.
    recent = STORED.read_bytes().replace(b"1798200862.132675", b"%f" % time.time())
    stored(sim).write_bytes(saved(recent))

    assert attempts(sim) == 1
    assert sim.served["max_model_len"] == learned


def test_a_launch_keeps_the_name_that_format_1_gave_it():
    line = "org/model --max-num-seqs 8 --up-keep graphs"

    key = launch_key(situation(line, env={"NCCL_DEBUG": "INFO"}))

    assert key == "c438537e825e5876fc34442c01087607"


def test_after_a_kill_at_any_moment_the_state_loads_and_the_next_start_works(sim):
    """Twenty kills. Half are timed by the engine's failure, when state is written."""
    chance = random.Random(0)
    sim.install(model=LLAMA_8B)
    began = time.monotonic()
    attempts(sim)
    span_s = time.monotonic() - began
    found = set()
    for kill in range(20):
        sim.forget()
        run = sim.serve(*["--up-fresh"] * (kill % 2))
        if kill % 2:
            wait_for(lambda run=run: "failed to start" in run.stdout, every_s=0.002)
        if kill == 1:
            # At least one falls between two attempts, however busy the machine is.
            wait_for(lambda run=run: run.events("attempt_failed"), every_s=0.002)
        else:
            time.sleep(chance.uniform(0, span_s * chance.choice([0.03, 0.5])))
        run.send(signal.SIGKILL)
        assert run.wait() == -signal.SIGKILL, run.output
        assert not run.events("warning")
        wait_for(sim.is_idle)
        found |= {records.load_starts(path).outcome for path in sim.state.glob("*.json")}
        if kill % 10 == 9:
            assert attempts(sim) <= 2
            shutil.rmtree(sim.state)
    assert "trying" in found

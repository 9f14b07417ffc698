"""Every field of the public JSON, with its type. Fields are only ever added to these tables."""

import json
import os
import signal

import pytest

from rigs.hardware import L4, LLAMA_8B
from rigs.installs import ROOT
from rigs.logs import real
from rigs.models import SNAPSHOT, printed_json, write_model
from rigs.process import free_port, wait_for

NULL, NUMBER = type(None), (int, float)
VALUE = (str, int, float, bool, NULL)
CHANGE = {"setting": str, "from": VALUE, "to": VALUE, "reason": str}
FAILURE = {"cause": str, "evidence": [str], "figures": {str: NUMBER}}
ORIGIN = dict.fromkeys(("exception", "raised_in", "phase", "component"), (str, NULL))
EVENT = {"event": str, "level": str, "message": str, "timestamp": str, "version": str}
SAVED = {"forks": int, "imports_s": NUMBER, "note": (str, NULL)}
SAVED |= dict.fromkeys(("fitted_in_place", "compiled_code"), bool)
TIMES = {"phases_s": {str: float}, "saved": SAVED}
SERVER = dict.fromkeys(
    ("context_tokens", "asked_tokens", "cache_tokens", "held_bytes"), (int, NULL)
)
SERVER |= dict.fromkeys(("url", "curl"), (str, NULL))
LAST_END = ({"cause": str, "at": float}, NULL)
EVENTS = {
    "caches": {"folder": str, "env": {str: str}, "warm": bool},
    "measured": {
        "vllm_version": str,
        "memory": [{"name": str, "free_bytes": int, "total_bytes": int}],
        "shm_free_bytes": int,
    },
    "change": {**CHANGE, "loss": (str, NULL)},
    "waiting": {"holder": str},
    "recalled": {"outcome": str},
    "attempt": {"attempt": int, "plugin": bool},
    "heartbeat": {"phase": str, "silent_s": int, "elapsed_s": int, "downloaded_bytes": (int, NULL)},
    "attempt_failed": {"attempt": int, **FAILURE, **ORIGIN},
    "ready": {
        "attempt": int,
        "address": str,
        "elapsed_s": float,
        "flags": [str],
        "env": {str: str},
        **TIMES,
        **SERVER,
    },
    "gave_up": {
        **FAILURE,
        **ORIGIN,
        "tried": [{"flags": [str], "env": {str: str}, "cause": str}],
        "fix": str,
        "exit_code": int,
    },
    "engine_died": {**FAILURE, **ORIGIN, "fix": str, "exit_code": int, "restart_in_s": (int, NULL)},
    "hang_suspected": {"sign": str},
    "hang_cleared": {},
    "stopped": {"exit_code": int},
    "error": {"exit_code": int},
    "warning": {},
    "not_done": {"action": str, "changes": [CHANGE]},
}
STATUS = {
    "state": str,
    "phase": str,
    "attempt": int,
    "changes": [CHANGE],
    "waiting_for": (str, NULL),
    "downloaded_bytes": (int, NULL),
    "elapsed_s": float,
    "phase_elapsed_s": NUMBER,
    **dict.fromkeys(("model", "address", "cause", "fix"), (str, NULL)),
    "pid": int,
    "evidence": [str],
    "restarts": {str: int},
    "hangs": {str: int},
    **TIMES,
    **SERVER,
    **dict.fromkeys(("version", "vllm_version", "mode"), str),
    "losses": [str],
    "not_done": [{"action": str, "message": str}],
    "last_death": LAST_END,
    "last_failed_start": LAST_END,
}
LOAD = ("total", "free", "reserve", "usable", "weights", "kv", "overhead", "cache_room")
SETTING = {"setting": str, "value": (str, int), "also": {str: (str, int)}}
PLAN = {
    "argv": [str],
    "env": {str: str},
    "unset": [str],
    "remembered": (str, NULL),
    "changes": [CHANGE],
    "refusals": [str],
    "vllm_version": str,
    "image": (str, NULL),
    "emptier_gpus": (str, NULL),
    "forecast": {
        "kv_bytes_per_gpu": int,
        "weights_bytes_per_gpu": int,
        "max_context": int,
        "fits": bool,
        "context": int,
        "verdict": str,
        "gpus": [{"name": str, "max_context": int, **{f"{name}_bytes": int for name in LOAD}}],
        **dict.fromkeys(("held_bytes_per_gpu", "cache_bytes_per_gpu", "requests"), int),
        "alternatives": [{**SETTING, "effect": str}],
        "notes": [str],
    },
}
RAM = {"total_bytes": int, "free_bytes": int, "available_bytes": int, "listed_bytes": (int, NULL)}
DISK = {"path": str, "total_bytes": int, "free_bytes": int, "writable": bool}
GPU = {
    "name": str,
    "total_bytes": int,
    "free_bytes": int,
    "integrated": bool,
    "capability": [int],
    "uuid": str,
    "vendor": str,
    "holders": [{"pid": int, "used_bytes": int}],
}
CGROUP = {"limit_bytes": int, "used_bytes": int, "reclaimable_bytes": int, "at_top": bool}
DOCTOR = {
    "format_version": int,
    "launcher": str,
    "machine": {
        "gpus": [GPU],
        "ram": RAM,
        "nodes": [RAM],
        "cgroup": (CGROUP, NULL),
        "shm": {"total_bytes": int, "free_bytes": int, "replaceable": bool},
        "cpus": int,
        "wsl": bool,
        "peer_access": bool,
        "warnings": [str],
    },
    "engine": {
        "version": str,
        "release": [int],
        "optional_flags": [str],
        "has_auto_length": bool,
        "reads_fitted_length": (bool, NULL),
        "may_be_mended": bool,
        "reads_mem_available": bool,
        "nccl": [int],
        "torch": (str, NULL),
    },
    "program": [str],
    "env": {str: str},
    "cache_disk": DISK,
    "state_disk": DISK,
    "problems": [{"name": str, "problem": str, "fix": str}],
}
EXPLAIN = {**FAILURE, **ORIGIN, "advice": str, "attempts": [(str, NULL)]}


def differences(value, shape, path=""):
    """Where `value` is not of `shape`. A tuple is a choice, and `{str: ...}` takes any names."""
    if isinstance(shape, tuple):
        return min((differences(value, choice, path) for choice in shape), key=len)
    if type(value) is not (shape if isinstance(shape, type) else type(shape)):
        return [f"{path} is {value!r}"]
    if isinstance(shape, list):
        return [found for item in value for found in differences(item, shape[0], f"{path}[]")]
    if not isinstance(shape, dict):
        return []
    if str in shape:
        shape = dict.fromkeys(value, shape[str])
    if value.keys() != shape.keys():
        return [f"{path} differs in {sorted(value.keys() ^ shape.keys())}"]
    return [
        found for key in shape for found in differences(value[key], shape[key], f"{path}.{key}")
    ]


@pytest.mark.parametrize("change", [{"from": []}, {"setting": 1}, {"new": 1}])
def test_a_changed_type_or_name_is_noticed(change):
    good = {"setting": "a", "from": None, "to": 1, "reason": "b"}

    assert differences([good], [CHANGE]) == []
    assert differences([{**good, **change}], [CHANGE])
    assert differences([dict(list(good.items())[1:])], [CHANGE])


def test_every_event_and_the_status(sim, clock):
    sim.install(model=LLAMA_8B)
    assert sim.serve("--up-attempts=0").wait() == 2
    assert sim.serve("--config=ignored").wait() == 78
    assert sim.serve("--up-keep=context").wait() == 75
    assert sim.serve("--up-observe").wait() == 1
    with sim.paused():
        first = sim.serve("--up-fresh")
        wait_for(lambda: "weights format" in first.stdout)
        clock.skip(10)
        wait_for(lambda: first.events("heartbeat"))
        waiting = sim.launch("org/other", "--port", str(free_port()))
        wait_for(lambda: waiting.events("waiting"))
        waiting.end()
    first.ready()
    status = printed_json(sim.launch("status", "--json"))
    os.kill(sim.served["core"], signal.SIGKILL)
    first.wait()
    last = sim.serve("--up-hang-timeout=6", "--up-cache-dir=kept")
    last.ready()
    for number, name in ((signal.SIGSTOP, "hang_suspected"), (signal.SIGCONT, "hang_cleared")):
        os.kill(sim.served["core"], number)
        wait_for(lambda name=name: last.events(name))

    events = [event for run in sim.running for event in run.events()]
    assert {event["event"] for event in events} == set(EVENTS)
    for event in events:
        assert differences(event, {**EVENT, **EVENTS[event["event"]]}, event["event"]) == []
    assert differences(status, STATUS) == []
    assert status["changes"]


def test_plan(sim):
    words = (
        "--machine",
        SNAPSHOT,
        write_model(sim.folder / "model"),
        "--max-model-len=128K",
        "--up-attempts=1",
    )

    planned = printed_json(sim.launch("plan", "--json", *words))

    assert differences(planned, PLAN) == []
    assert all(
        [planned["changes"], planned["forecast"]["gpus"], planned["forecast"]["alternatives"]]
    )


def test_plan_for_all_machines(sim):
    machine = {"name": str, "title": str, "total_gib": float, "source": str, "gpus": int}
    machine |= {"fits": bool, "max_context": int, "requests": (int, NULL)}
    fit = {"fits": bool, "max_context": int}
    machine |= {"held_bytes_per_gpu": (int, NULL), "as_typed": {"gpus": int, **fit}}
    machine |= {"quantized": ({**SETTING, **fit}, NULL)}

    found = printed_json(
        sim.launch("plan", "--json", "--machine=all", write_model(sim.folder / "m"))
    )

    assert differences(found, {"context": int, "machines": [machine], "notes": [str]}) == []


def test_doctor(sim):
    sim.plug([L4.using(8), L4])
    sim.install()
    sim.limit_shm("64m")

    snapshot = printed_json(sim.launch("doctor", "--json"))

    assert differences(snapshot, DOCTOR) == []
    assert all([snapshot["problems"], snapshot["machine"]["gpus"][0]["holders"]])


def test_explain(sim):
    (sim.folder / "log").write_text(real("0.35.0-kv-too-small"))

    found = printed_json(sim.launch("explain", "--json", "log"))

    assert differences(found, EXPLAIN) == []
    assert found["figures"]["generation"] == 1


def test_a_remembered_launch_is_written_as_format_1_was(sim):
    sample = json.loads((ROOT / "tests/stored/launch-format-1.json").read_text())
    step = {**FAILURE, "details": [str], "phase": str}
    step |= dict.fromkeys(("core_began", "after_sizing", "surest", "guessed"), bool)
    shape = {"format": int, "outcome": str, "flags": [str], "memory": [[int]], "place": str}
    shape |= {"saved_at": float, "steps": [step]}
    sim.install(model=LLAMA_8B)

    sim.serve().ready()

    (path,) = sim.state.glob("*.json")
    assert differences(sample, shape) == []
    # Earlier releases pass over these.
    shape |= {"model": type(None), "shm_free_bytes": int}
    step |= {"at": float, "stands_for": type(None)}
    assert differences(json.loads(path.read_text()), shape) == []

"""`vllm-up doctor`, and the snapshot that it writes for `plan --machine`."""

import json
from dataclasses import fields, is_dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.hardware import GIB, L4, LLAMA_8B, MIB, T4, THOR
from rigs.models import LLAMA, SNAPSHOT, printed_json, write_model
from rigs.situations import on, request, situation
from vllm_up import __version__
from vllm_up._commands.doctor import find_problems
from vllm_up._commands.plan.alternatives import alternatives
from vllm_up._commands.plan.output import preview_as_text
from vllm_up._commands.plan.preview import Preview
from vllm_up._engine.release import Engine
from vllm_up._errors import UsageError
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._machine.host import Disk
from vllm_up._machine.readings import Cgroup, Gpu, Holder, Ram
from vllm_up._memory.forecast.forecast import forecast, read_need
from vllm_up._policy.first import first_plan
from vllm_up._situation import Situation
from vllm_up._store.snapshot import read_snapshot, snapshot_as_json

STORED = SNAPSHOT.read_text()
ROOMY = Disk("/cache", 500 * GIB, 300 * GIB)
MI300 = Gpu("AMD Instinct MI300X", 192 * GIB, 100 * GIB, vendor="amd")
LEAKED = {**on(THOR), "ram": Ram(122 * GIB, 60 * GIB, 80 * GIB, listed_bytes=4 * GIB)}


def test_doctor_shows_the_machine_and_each_problem_with_its_fix(sim):
    sim.plug([L4.using(8), L4])
    sim.install("0.29.0")
    sim.limit_shm("64m")
    (sim.folder / "file").touch()

    run = sim.launch("doctor", env={"VLLMUP_STATE_DIR": str(sim.folder / "file/state")})

    assert (run.wait(), run.stderr) == (0, "")
    text = " ".join(run.stdout.split())
    for shown in (
        f"vllm-up: {__version__} vLLM: 0.29.0",
        "NCCL: 2.27.5",
        "14.05 GiB of 22.05 GiB free held by process 4242 (8.00 GiB)",
        "/dev/shm: 64 MiB",
        "fix: GPU 1 has 22.05 GiB free, against 14.05 GiB: set CUDA_VISIBLE_DEVICES=1",
        "Or stop process 4242",
        "fix: add --shm-size=1g",
        "fix: set VLLMUP_STATE_DIR",
    ):
        assert shown in text
    assert sim.records("starts") == []


@pytest.mark.parametrize("unified", [False, True])
def test_a_snapshot_holds_no_secret_and_gives_the_same_plan_on_another_machine(sim, unified):
    sim.be(THOR) if unified else sim.plug([L4.using(3)])
    sim.install("0.29.0")
    line = ("plan", "--json", "--up-attempts=1", write_model(sim.folder / "model"))
    secrets = dict.fromkeys(("HF_TOKEN", "VLLM_API_KEY", "DATABASE_URL"), "open-sesame")
    doctor = sim.launch("doctor", "--json", env=secrets)
    assert printed_json(doctor)["format_version"] == 1
    (sim.folder / "server.json").write_text(doctor.stdout)
    there = printed_json(sim.launch(*line))
    (sim.folder / "bin/vllm").unlink()
    sim.plug([])

    here = sim.launch(*line, "--machine", "server.json", env={"VLLM_TARGET_DEVICE": "cpu"})

    assert printed_json(here) == there
    assert there["changes"]
    assert "sesame" not in doctor.output


@pytest.mark.parametrize(
    ("machine", "disks", "name", "fix"),
    [
        ({"cards": ()}, {}, "no_gpu", "--gpus all"),
        ({"cards": (), "version": "0.19.0+rocm700"}, {}, "no_gpu", "--device /dev/kfd"),
        ({"gpus": (MI300,)}, {}, "gpu_busy", "rocm-smi"),
        ({"cards": (L4, L4.using(9))}, {}, "gpu_busy", "takes GPU 0, which is idle"),
        ({"cards": (L4.using(9), L4.using(9), L4)}, {}, "gpu_busy", "CUDA_VISIBLE_DEVICES=2"),
        ({"cards": (T4,)}, {}, "no_bfloat16", "--dtype float16"),
        ({"cards": (L4, L4), "peer_access": False}, {}, "no_p2p", "--pipeline-parallel-size"),
        ({"cards": (L4, L4), "shm_mib": 64}, {}, "shm", "--shm-size"),
        ({"cgroup": Cgroup(2 * GIB, 0, 0, True)}, {}, "cgroup_limit", "--memory"),
        (on(THOR), {}, "unified_memory", "--gpu-memory-utilization 0.5"),
        (LEAKED, {}, "unowned_memory", "vm.drop_caches"),
        ({}, {"cache": replace(ROOMY, free_bytes=GIB)}, "cache_disk", "HF_HOME"),
        ({}, {"cache": replace(ROOMY, writable=False)}, "cache_read_only", "HF_HOME"),
        ({}, {"state": replace(ROOMY, writable=False)}, "state_read_only", "VLLMUP_STATE_DIR"),
    ],
)
def test_each_problem_has_its_fix(machine, disks, name, fix):
    found = find_problems(
        situation(**machine), **{"cache": ROOMY, "state": ROOMY, **disks}, has_vllm=True
    )

    assert fix in {problem.name: problem.fix for problem in found}[name]


def test_one_idle_gpu_in_a_default_container_has_no_problem():
    assert find_problems(situation(shm_mib=64), ROOMY, ROOMY, has_vllm=True) == []


def read(tmp_path, data):
    path = tmp_path / "snapshot.json"
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return read_snapshot(str(path))


def test_the_stored_snapshot_of_format_1_opens():
    snapshot = read_snapshot(str(SNAPSHOT))

    gpu = snapshot.machine.gpus[0]
    assert (gpu.free_bytes, gpu.holders) == (L4.using(3).free, (Holder(4242, 3 * GIB),))
    assert snapshot.machine.shm.total_bytes == 64 * MIB
    assert (snapshot.engine.release, snapshot.engine.nccl) == ((0, 29, 0), (2, 27, 5))


def changed(value):
    """Every field other than it was, so that one that falls back to its default would show."""
    if is_dataclass(value):
        return replace(value, **{it.name: changed(getattr(value, it.name)) for it in fields(value)})
    if isinstance(value, tuple):
        return tuple(map(changed, value))
    if isinstance(value, bool):
        return not value
    return value + {int: 1, str: "x"}[type(value)] if type(value) in (int, str) else value


def test_a_snapshot_carries_every_field(tmp_path):
    snapshot = changed(read_snapshot(str(SNAPSHOT)))

    assert read(tmp_path, snapshot_as_json(snapshot)) == snapshot


def test_missing_fields_take_their_defaults_and_strange_ones_are_ignored(tmp_path):
    stored = {"format_version": 1, "machine": {"gpus": [{"name": "L4", "colour": "green"}]}}

    snapshot = read(tmp_path, {**stored, "env": {"LD_PRELOAD": "x"}})

    assert (snapshot.machine.gpus, snapshot.engine, snapshot.env) == ((Gpu("L4"),), None, {})


@pytest.mark.parametrize(
    "data",
    [
        STORED.encode("utf-8-sig"),
        STORED.replace("\n", "\r\n").encode("utf-16"),
        f"```json\n{STORED}```\n".encode(),
        f"==========\n== vLLM ==\n==========\n\n{STORED}".encode(),
    ],
    ids=["bom", "powershell", "bug report", "banner"],
)
def test_a_snapshot_opens_as_people_save_it(tmp_path, data):
    assert read(tmp_path, data) == read_snapshot(str(SNAPSHOT))


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"", "not valid JSON"),
        (STORED[:300].encode(), "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b" " * 2 * MIB, "limit of 1 MiB"),
        (LLAMA, "no format_version"),
        ({"format_version": 2}, "upgrade vllm-up"),
        ({"format_version": 1}, "value for machine"),
        (STORED.replace(str(L4.total), "-1").encode(), r"gpus\[0\].total_bytes"),
        (STORED.replace(str(L4.using(3).free), str(10**15)).encode(), r"gpus\[0\].free_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_snapshot_is_an_error_that_names_the_cause(tmp_path, data, named):
    with pytest.raises(UsageError, match=named):
        read(tmp_path, data)


def test_a_missing_snapshot_is_one_line_and_exit_2(sim):
    run = sim.launch("plan", "--machine", "absent.json", "org/model")

    assert run.wait() == 2
    (line,) = run.output.splitlines()
    assert "'absent.json' cannot be read" in line


def places(value):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


ODD = [None, True, 0, 1, -1, 0.5, 2**62, 10**30, float("nan"), "", "cpu", [], [0], {}]


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 999), st.sampled_from(ODD)), min_size=1, max_size=2))
def test_any_snapshot_gives_a_plan_or_an_error_of_ours(tmp_path_factory, edits):
    stored = json.loads(STORED)
    spots = list(places(stored))
    for index, value in edits:
        holder, key = spots[index % len(spots)]
        holder[key] = value
    try:
        snapshot = read(tmp_path_factory.getbasetemp(), stored)
    except UsageError:
        return
    there = Situation(request("org/model -tp 2"), snapshot.machine, snapshot.engine or Engine())
    checkpoint, plan = Checkpoint(LLAMA, "a test", 15 * GIB), first_plan(there)

    found = forecast(there, plan, read_need(there, checkpoint))

    ways = alternatives(there, checkpoint, found)
    assert "verdict:" in preview_as_text(
        Preview(there, ["vllm"], plan, None, found, "a test", ways)
    )


def test_a_server_of_ours_is_named_in_the_text_and_never_in_a_snapshot(sim):
    sim.install("0.35.0", LLAMA_8B)
    sim.launch("org/private", "--port", str(sim.port), "--max-model-len=8192").ready()

    text, snapshot = sim.launch("doctor"), sim.launch("doctor", "--json")

    assert text.wait() == 0
    assert "held by the vllm-up server org/private" in " ".join(text.stdout.split())
    assert "--up-requests N" in " ".join(text.stdout.split())
    assert "gpu_busy" in [problem["name"] for problem in printed_json(snapshot)["problems"]]
    assert printed_json(snapshot)["launcher"] == __version__
    assert "org/private" not in snapshot.output

"""The three reports that the project exists for, on a simulated engine and simulated GPUs."""

import sys
from dataclasses import replace

import pytest

from rigs.hardware import A6000, GEMMA_31B, GIB, L4, MIXTRAL_AWQ, ORIN_NANO, THOR, model
from rigs.process import fetch

PROGRAM = "from vllm import LLM; LLM('org/mixtral', quantization='awq', {}); print('generated')"


def installed_from(kind):
    """In one worker, since each worker installs for itself."""
    return pytest.param(kind, marks=[pytest.mark.install, pytest.mark.xdist_group(kind)])


@pytest.fixture(params=["checkout", installed_from("wheel"), installed_from("git")])
def launcher(request, launcher, installed):
    return launcher if request.param == "checkout" else installed(request.param)


def mixtral_line(sim, *flags):
    server = ("python3", "-m", "vllm.entrypoints.openai.api_server", "--port", str(sim.port))
    return (*server, "--model", "org/mixtral", "--quantization", "awq", *flags)


def l4s_in_docker(sim, count):
    sim.plug([L4] * count)
    sim.limit_shm("64m")
    sim.install("0.3.2", MIXTRAL_AWQ, nccl="2.18.1", nccl_gpu=0.5 * GIB)


@pytest.mark.parametrize("gpus", [2, 4])
def test_mixtral_on_l4s_with_64_mib_is_ready_at_once(sim, gpus):
    l4s_in_docker(sim, gpus)
    line = mixtral_line(sim, "--tensor-parallel-size", str(gpus))
    assert "ncclShmOpen" in sim.fails_plainly(*line)

    ready = sim.launch(*line).ready()

    assert (ready["attempt"], ready["flags"]) == (1, [])
    assert ready["env"]["NCCL_SHM_DISABLE"] == "1"
    assert sim.served["max_model_len"] == 32768


@pytest.mark.parametrize("gpus", [2, 4])
def test_a_program_on_l4s_with_64_mib_works_under_run(sim, gpus):
    l4s_in_docker(sim, gpus)
    program = (sys.executable, "-c", PROGRAM.format(f"tensor_parallel_size={gpus}"))
    assert "ncclShmOpen" in sim.fails_plainly(*program)

    run = sim.launch("run", "--", *program)

    assert run.wait() == 0
    assert run.stdout.endswith("generated\n")
    assert len(sim.records("starts")) == 1


def test_eight_l4s_end_with_an_shm_size_that_is_enough(sim):
    l4s_in_docker(sim, 8)
    line = mixtral_line(sim, "--tensor-parallel-size", "8")
    assert "ncclShmOpen" in sim.fails_plainly(*line)

    run = sim.launch(*line)

    assert run.wait() == 78
    (verdict,) = run.events("gave_up")
    assert (verdict["cause"], len(verdict["tried"])) == ("shm", 1)
    assert "--shm-size=4g" in verdict["fix"]
    sim.limit_shm("4g")
    assert sim.launch(*line).ready()["env"] == {}


@pytest.mark.parametrize("drivers", [("nvml", "cuda"), ("nvml",), ("cuda",)], ids="+".join)
def test_gemma_on_a_busy_thor_keeps_its_context_and_the_hosts_reserve(sim, drivers):
    sim.be(THOR, drivers)
    sim.install("0.19.0", GEMMA_31B)
    line = sim.line("--gpu-memory-utilization", "0.8", "--reasoning-parser", "gemma4")
    assert "(80.29/122.82 GiB) on startup is less than" in sim.fails_plainly(*line)

    assert sim.launch(*line).ready()["attempt"] == 1

    assert fetch(sim.port, "/v1/models")["data"][0]["max_model_len"] == 262144
    assert sim.served["left"] >= 0.1 * 122.82 * GIB


@pytest.mark.parametrize(("graphs_gib", "attempts"), [(5, 2), (9, 3)])
def test_mixtral_out_of_memory_in_graph_capture_keeps_its_context(sim, graphs_gib, attempts):
    sim.plug([A6000])
    sim.install("0.3.2", {**MIXTRAL_AWQ, "graphs": graphs_gib * GIB}, nccl="2.18.1")
    line = mixtral_line(sim, "--trust-remote-code")
    output = sim.fails_plainly(*line)
    assert "Capturing the model" in output
    assert "CUDA error: out of memory" in output

    run = sim.launch(*line)

    assert run.ready()["attempt"] == attempts
    assert {event["cause"] for event in run.events("attempt_failed")} == {"oom_graphs"}
    assert sim.served["max_model_len"] == 32768
    assert sim.served["graphs"] > 0


@pytest.mark.parametrize("length", [(), ("--max-model-len", "16384")], ids=["unset", "given"])
@pytest.mark.parametrize(
    ("version", "flags"),
    [("0.19.0", ("--gpu-memory-utilization", "0.64")), ("0.35.0", ())],
    ids=["0.19", "0.35"],
)
def test_a_line_that_just_fits_an_orin_nano_keeps_its_context(sim, version, flags, length):
    # No NVML and no libcuda answer, as in some Jetson containers.
    sim.be(replace(ORIN_NANO, available_gib=6.4 if flags else 7.17), drivers=())
    sim.install(version, model(3.45, 64, 16384, peak_gib=0.3, graphs_gib=0.1))
    plain = sim.start(*sim.line(*flags, *length))
    plain.wait_until(lambda: sim.records("ready"))
    assert sim.served["max_model_len"] == 16384
    plain.end()
    sim.forget()

    run = sim.serve(*flags, *length)

    run.ready()
    assert "unified" in run.events("measured")[0]["memory"][0]["name"]
    assert sim.served["max_model_len"] == 16384

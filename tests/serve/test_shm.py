"""A small /dev/shm: a real tmpfs, which simulated rings and a simulated NCCL really fill."""

import os
import sys
from pathlib import Path

import pytest

from rigs.hardware import GIB, L4, MIB, model
from rigs.process import with_mounts
from vllm_up._helper import HOOK_FOLDER

MODEL = model(3, 32, 32768, graphs_gib=0.2)


def in_docker(sim, version, gpus=2, size="64m", may_mount=False, **behaviour):
    sim.plug([L4] * gpus)
    sim.limit_shm(size, may_mount=may_mount)
    sim.install(version, MODEL, nccl_gpu=GIB, **behaviour)


def shm_of(pid):
    return Path(f"/proc/{pid}/root/dev/shm")


def test_with_the_right_to_mount_the_engine_alone_gets_a_larger_tmpfs(sim):
    in_docker(sim, "0.35.0", gpus=8, may_mount=True, under_load=True)
    sim.fails_plainly(*sim.line("-tp", "8"))

    run = sim.serve("-tp", "8")

    ready = run.ready()
    assert (ready["attempt"], ready["env"], ready["flags"]) == (1, {}, [])
    assert [change["setting"] for change in run.events("change")] == ["/dev/shm"]
    ours, engines = (os.statvfs(shm_of(pid)) for pid in (run.pid, sim.served["pid"]))
    assert ours.f_blocks * ours.f_frsize == 64 * MIB
    assert engines.f_blocks * engines.f_frsize == 4 * GIB


def test_the_mount_does_not_spread_to_a_shared_parent(sim):
    in_docker(sim, "0.35.0", may_mount=True)
    mounts = ["mount -t tmpfs -o size=64m tmpfs /dev/shm", "mount --make-rshared /dev/shm"]

    run = sim.start(*with_mounts(mounts, (sim.launcher, *sim.line("-tp", "2")), may_mount=True))

    assert "--shm-size=1g" in run.ready()["message"]
    assert os.statvfs(shm_of(run.pid)).f_blocks * 4096 == 64 * MIB


@pytest.mark.parametrize("how", ["a file", "a variable"])
def test_a_shm_that_holds_someones_files_is_not_hidden(sim, how):
    in_docker(sim, "0.35.0", may_mount=True)
    first = "touch /dev/shm/model.gguf" if how == "a file" else "export HF_HOME=/dev/shm/hf"

    run = sim.start("sh", "-c", f'{first}; exec "$@"', "-", sim.launcher, *sim.line("-tp", "2"))

    assert "VLLMUP_QUEUE_CHUNK_BYTES" in run.ready()["env"]
    assert "/dev/shm" not in [change["setting"] for change in run.events("change")]


@pytest.mark.parametrize("version", ["0.27.0", "0.35.0"])
def test_without_that_right_full_rings_and_nccl_share_64_mib(sim, version):
    in_docker(sim, version, under_load=True)
    assert "Insufficient space in /dev/shm" in sim.fails_plainly(*sim.line("-tp", "2"))

    ready = sim.serve("-tp", "2").ready()

    assert ready["attempt"] == 2
    assert ready["env"]["NCCL_MAX_NCHANNELS"] == "1"


@pytest.mark.parametrize(
    ("flags", "env"),
    [((), {}), (("--up-attempts=1",), {"NCCL_CUMEM_HOST_ENABLE": "1"})],
)
def test_an_nccl_that_does_without_shm_keeps_its_channels(sim, flags, env):
    in_docker(sim, "0.35.0", under_load=True, has_cumem_host=True)

    ready = sim.serve("-tp", "2", *flags, env=env).ready()

    assert ready["attempt"] == 1
    assert not [name for name in ready["env"] if name.startswith("NCCL")]


@pytest.mark.parametrize(
    ("flags", "env"), [(("--up-attempts=1",), {}), ((), {"NCCL_CUMEM_HOST_ENABLE": "0"})]
)
def test_nccl_is_relieved_at_once_where_it_is_sure_to_fail_or_has_one_try(sim, flags, env):
    in_docker(sim, "0.35.0", under_load=True)

    assert sim.serve("-tp", "2", *flags, env=env).ready()["attempt"] == 1


def test_the_users_own_path_and_plugins_come_first(sim):
    in_docker(sim, "0.35.0")

    sim.serve("-tp", "2", env={"VLLM_PLUGINS": "theirs"}).ready()

    env = sim.records("starts")[0]["env"]
    assert env["VLLM_PLUGINS"] == "theirs,vllm_up"
    assert env["PYTHONPATH"] == f"{sim.env['PYTHONPATH']}:{HOOK_FOLDER}"


def test_a_refusal_that_was_in_doubt_is_cured_after_it_shows(sim):
    in_docker(sim, "0.35.0", size="300m")

    run = sim.serve("-tp", "2", env={"SIM_P2P": "1"})

    assert run.ready()["attempt"] == 2
    assert run.events("attempt_failed")[0]["figures"]["required_mib"] == 240


def test_a_lazy_nccl_gets_smaller_buffers_and_never_the_socket_fallback(sim):
    in_docker(sim, "0.19.0")
    sim.fails_plainly(*sim.line("-tp", "2"))

    ready = sim.serve("-tp", "2").ready()

    assert ready["attempt"] == 2
    assert "NCCL_SHM_DISABLE" not in ready["env"]


def test_a_shortage_of_nccls_that_was_in_doubt_is_cured_after_it_shows(sim):
    in_docker(sim, "0.35.0")

    run = sim.serve("-tp", "2", env={"SIM_P2P": "1"})

    assert run.ready()["attempt"] == 2
    assert run.events("attempt_failed")[0]["cause"] == "shm"


@pytest.mark.parametrize(
    ("gpus", "flags", "starts", "size"), [(8, (), 2, 4), (2, ("--up-keep=shm",), 1, 1)]
)
def test_what_cannot_fit_ends_with_the_container_setting(sim, gpus, flags, starts, size):
    in_docker(sim, "0.35.0", gpus=gpus)

    run = sim.serve("-tp", str(gpus), *flags)

    assert run.wait() == 78
    assert len(sim.records("starts")) == starts
    assert f"--shm-size={size}g" in run.events("gave_up")[0]["fix"]


def test_a_program_under_run_gets_the_hook_too(sim):
    in_docker(sim, "0.35.0", under_load=True)
    program = "from vllm import LLM; LLM('org/model', tensor_parallel_size=2)"

    assert sim.launch("run", sys.executable, "-c", program).wait() == 0

"""Compiled code is kept where only this user can write, and no trouble with it fails a start."""

import os
from pathlib import Path

import pytest

from rigs.process import with_mounts
from vllm_up._state.compiled import CompiledCode

CACHES = {
    "VLLM_CACHE_ROOT",
    "TRITON_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "TORCHINDUCTOR_CACHE_DIR",
    "CUDA_CACHE_PATH",
}


def env_of_start(sim, *flags, **how):
    run = sim.serve(*flags, **how)
    run.ready()
    run.end()
    return sim.records("starts")[-1]["env"]


def test_each_build_has_a_private_folder_and_the_users_own_choice_stays(sim):
    sim.install()
    first = env_of_start(sim, "--up-cache-dir=kept", env={"TRITON_CACHE_DIR": "/mine"})
    sim.install("0.20.0")
    second = env_of_start(sim, "--up-cache-dir=kept")

    assert first["TRITON_CACHE_DIR"] == "/mine"
    assert all(Path(second[name]).is_relative_to(sim.folder / "kept") for name in CACHES)
    assert first["VLLM_CACHE_ROOT"] != second["VLLM_CACHE_ROOT"]
    assert (sim.folder / "kept").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("flags", "has_volume", "is_kept"),
    [((), True, True), ((), False, False), (("--up-cache-dir=OFF",), True, False)],
)
def test_in_a_container_it_goes_to_the_volume_of_the_models(sim, flags, has_volume, is_kept):
    sim.install()
    for name in ("hf", "home/.triton"):
        (sim.folder / name).mkdir(parents=True)
    # All else is on the container's own file system, for which a tmpfs stands here.
    mounts = [f"mount --bind {name} {name}" for name in ("hf", "home/.triton")]
    mounts += [
        "mount -t tmpfs tmpfs /mnt",
        "mkdir /mnt/.triton",
        "mount --bind home/.triton /mnt/.triton",
    ]
    env = {"KUBERNETES_SERVICE_HOST": "a", "HOME": "/mnt"} | (
        {} if has_volume else {"HF_HOME": "/mnt/hf"}
    )

    sim.start(*with_mounts(mounts, (sim.launcher, *sim.line(*flags))), env=env).ready()

    seen = sim.records("starts")[-1]["env"]
    assert seen.get("VLLM_CACHE_ROOT", "").startswith(f"{sim.folder}/hf/vllm-up/") == is_kept
    assert "TRITON_CACHE_DIR" not in seen


@pytest.mark.parametrize("trouble", ["shared", "link", "file", "full"])
def test_a_folder_that_cannot_be_trusted_or_used_is_one_warning(sim, trouble):
    sim.install()
    kept = sim.folder / "kept"
    if trouble == "link":
        kept.symlink_to(sim.folder / "tmp")
    elif trouble == "file":
        kept.touch()
    else:
        kept.mkdir()
        kept.chmod(0o777 if trouble == "shared" else 0o700)
    if trouble == "full":
        sim.fill_disk("kept")

    env = env_of_start(
        sim, "--up-cache-dir=kept/inner" if trouble == "full" else "--up-cache-dir=kept"
    )

    assert not CACHES & env.keys()
    (warning,) = sim.running[0].events("warning")
    assert "compiled code is not kept" in warning["message"]


def test_damaged_bytecode_is_discarded_and_the_start_goes_on(sim):
    sim.install()
    sim.copy_without_bytecode()
    folder = Path(env_of_start(sim, "--up-cache-dir=kept")["PYTHONPYCACHEPREFIX"])
    (compiled,) = folder.rglob("vllm/core.*.pyc")
    compiled.write_bytes(compiled.read_bytes()[:100])
    run = sim.serve("--up-cache-dir=kept")

    ready = run.ready()

    assert (ready["attempt"], ready["flags"]) == (2, [])
    assert run.events("attempt_failed")[0]["cause"] == "kept_code"
    assert not compiled.exists()


def test_the_oldest_build_that_no_server_uses_makes_way(tmp_path):
    in_use = CompiledCode(tmp_path / "kept", "in-use")
    for age, name in enumerate(("newer", "older", "in-use"), 1):
        folder = tmp_path / f"kept/build-{name}"
        folder.mkdir(exist_ok=True)
        (folder / "code").write_bytes(b"x" * 100_000)
        (folder / "in-use").touch()
        os.utime(folder / "in-use", (1000 - age, 1000 - age))
    ours = CompiledCode(tmp_path / "kept", "ours")

    ours.evict(most_bytes=250_000)

    left = {path.name for path in (tmp_path / "kept").iterdir()}
    assert left == {in_use.folder.name, "build-newer", "build-ours"}

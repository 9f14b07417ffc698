"""Compiled code is kept where only this user can write."""

import os
from pathlib import Path

import pytest

from rigs.process import with_mounts
from rigs.simulation import SPAWNING
from vllm_up._engine.release import Engine
from vllm_up._errors import StateError
from vllm_up._machine.readings import Machine
from vllm_up._request.options import Options
from vllm_up._request.request import read_request
from vllm_up._situation import Plan, Situation
from vllm_up._store.compiled import CompiledCode, require_safe_parents
from vllm_up._store.key import compile_digest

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


def test_the_oldest_build_that_no_server_uses_makes_way(tmp_path):
    in_use, newer, older, own = (digit * 16 for digit in "1234")
    held = CompiledCode(tmp_path / "kept", in_use)
    for age, name in enumerate((newer, older, in_use, "of-the-users"), 1):
        folder = tmp_path / f"kept/build-{name}"
        folder.mkdir(exist_ok=True)
        (folder / "code").write_bytes(b"x" * 100_000)
        (folder / "in-use").touch()
        os.utime(folder / "in-use", (1000 - age, 1000 - age))
    ours = CompiledCode(tmp_path / "kept", own)

    ours.evict(most_bytes=250_000)

    left = {path.name for path in (tmp_path / "kept").iterdir()}
    assert left == {held.folder.name, f"build-{newer}", ours.folder.name, "build-of-the-users"}


def start_on_volume(sim, *mounts):
    (sim.folder / "hf").mkdir(exist_ok=True)
    line = with_mounts([*mounts, "mount --bind hf hf"], (sim.launcher, *sim.line()))
    run = sim.start(*line, env={"KUBERNETES_SERVICE_HOST": "a", "HOME": str(sim.folder)})
    run.ready()
    run.end()
    return run


@pytest.mark.parametrize("parent", ["hf", "hf/vllm-up"])
def test_nothing_is_kept_under_a_parent_that_others_can_write(sim, parent):
    sim.install()
    (sim.folder / parent).mkdir(parents=True)
    (sim.folder / parent).chmod(0o777)

    run = start_on_volume(sim)

    assert not CACHES & sim.records("starts")[-1]["env"].keys()
    assert f"can write in {sim.folder / parent};" in run.events("warning")[0]["message"]


def test_a_pods_own_group_may_write_as_the_kubelet_lets_it_at_each_mount(sim):
    sim.install()
    folder = Path(start_on_volume(sim).events("caches")[0]["folder"])
    (folder / "code").touch()

    run = start_on_volume(sim, "chmod -R g+rwXs hf")

    assert run.events("caches")[0]["warm"]
    assert folder.stat().st_mode & 0o077 == 0


def test_outside_a_pod_a_group_is_others(tmp_path):
    os.chown(tmp_path, -1, os.getegid())
    tmp_path.chmod(0o770)
    if os.getegid() == os.geteuid() != 0:
        pytest.skip("this user has a group of its own")

    with pytest.raises(StateError, match="other users can write"):
        require_safe_parents(tmp_path / "vllm-up/compiled", tmp_path, frozenset())


@pytest.mark.parametrize(("kind", "is_kept"), [("xfs", True), ("nfs4", False), ("fuse.s3", False)])
def test_by_default_only_a_local_file_system_keeps_it(sim, kind, is_kept):
    sim.install()
    (sim.folder / "mounts").write_text(f"2 1 0:50 / {sim.folder}/hf rw - {kind} host:/hf rw\n")

    run = start_on_volume(sim, "mount --bind mounts /proc/$$/mountinfo")

    assert bool(run.events("caches")) == is_kept
    assert (kind in run.stderr) != is_kept


def test_outside_a_container_only_kernels_are_shared_and_inside_vllms_own_cache(sim):
    sim.install()

    env = env_of_start(sim, env={"VLLM_CACHE_ROOT": "mine"})

    assert CACHES & env.keys() == {"VLLM_CACHE_ROOT", "TRITON_CACHE_DIR"}
    assert Path(env["TRITON_CACHE_DIR"]).is_relative_to(sim.folder / "mine/vllm-up")


@pytest.mark.parametrize(
    ("behaviour", "causes"),
    [({"broken": ("sampler",)}, ["compile"]), ({"child": "fails_in_a_fork"}, ["forking"])],
)
def test_shared_kernels_cost_a_failure_no_attempt_of_their_own(sim, behaviour, causes):
    sim.install("0.30.0")
    kernels = Path(env_of_start(sim)["TRITON_CACHE_DIR"])
    kernels.mkdir()
    sim.install("0.30.0", **behaviour)
    sim.script("vllm", SPAWNING)

    env = env_of_start(sim)

    assert [event["cause"] for event in sim.running[-1].events("attempt_failed")] == causes
    assert ("TRITON_CACHE_DIR" in env) == (causes != ["forking"])
    assert kernels.exists()


@pytest.mark.parametrize("why", ["--up-cache-dir=off", "--up-attempts=1", "kernels", "others"])
def test_no_kernels_are_hidden_and_none_kept_where_that_is_not_safe(sim, why):
    sim.install()
    if why == "kernels":
        (sim.folder / "home/.triton/cache").mkdir(parents=True)
        (sim.folder / "home/.triton/cache/tuned.json").write_text("{}")
    elif why == "others":
        (sim.folder / "home/.cache").mkdir(parents=True)
        (sim.folder / "home/.cache").chmod(0o777)

    env = env_of_start(sim, *[why] if why.startswith("--") else [])

    assert "TRITON_CACHE_DIR" not in env
    assert not sim.running[0].events("warning")


@pytest.mark.parametrize(
    ("line", "env", "is_shared"),
    [
        ("org/other --max-model-len 8192 --gpu-memory-utilization 0.8 --port 1", {}, True),
        ("org/model --attention-backend FLASHINFER", {}, False),
        ("org/model", {"VLLM_BATCH_INVARIANT": "1"}, False),
    ],
)
def test_graphs_are_shared_only_between_models_contexts_and_fractions(line, env, is_shared):
    def digest(words, env):
        request = read_request(words.split(), Options(), env)
        return compile_digest(Situation(request, Machine(), Engine()), Plan())

    assert (digest("org/model", {}) == digest(line, env)) == is_shared

"""The weights come nearer during vLLM's imports, and only those that vLLM would take."""

import ctypes
import json
import mmap
import os
import signal

import pytest

from rigs.file_hub import COMMIT, FileHub
from rigs.hardware import GIB, SPARK
from rigs.process import wait_for, with_mounts
from vllm_up._hook.vllm_up_download import choose_files
from vllm_up._units import MIB

SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
INDEX = "model.safetensors.index.json"


def write_model(folder, size_bytes=MIB):
    (folder / "original").mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / INDEX).write_text(json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}))
    for name in (*SHARDS, "pytorch_model.bin", "original/model.safetensors"):
        with (folder / name).open("wb") as file:
            file.truncate(size_bytes)
    return folder


@pytest.fixture
def hub(sim):
    hub = FileHub(sim.folder / "repository")
    sim.env |= hub.env
    yield hub
    hub.close()


def cached(folder):
    return sorted(path.name for path in folder.glob(f"*/snapshots/{COMMIT}/*.safetensors"))


@pytest.mark.parametrize(
    ("names", "load_format", "taken"),
    [
        (f"{INDEX} a.safetensors b.safetensors a.bin", "auto", "a.safetensors"),
        ("model.safetensors onnx/model.safetensors a.bin", "auto", "model.safetensors"),
        ("a.bin a.pt", "auto", "a.bin"),
        ("a.bin", "safetensors", ""),
        ("a.gguf", "auto", ""),
        (f"{INDEX} a.safetensors consolidated.safetensors", "auto", "consolidated.safetensors"),
        (f"{INDEX} a.safetensors consolidated.safetensors", "hf", "a.safetensors"),
        ("a.safetensors", "mistral", ""),
        ("model_index.json a.safetensors", "auto", ""),
    ],
)
def test_the_choice_of_files(names, load_format, taken):
    files = ["config.json", *names.split()]

    assert choose_files(files, load_format, lambda: {"x": "a.safetensors"}) == taken.split()


def test_they_come_before_the_load_by_the_lines_revision_token_and_folder(sim, hub):
    write_model(hub.folder)
    hub.token, hub.revisions = "hf_secret", {"v2", COMMIT}
    sim.install()
    with sim.paused():
        run = sim.serve("--revision=v2", "--hf-token=hf_secret", "--download-dir=there")

        wait_for(lambda: cached(sim.folder / "there") == SHARDS)

    run.ready()
    assert hub.weights_taken == SHARDS
    assert not list(sim.folder.glob("there/*/refs/*"))
    assert "hf_secret" not in run.output


@pytest.mark.parametrize(
    "how",
    [
        "--up-fast=off",
        "--load-format=dummy",
        "--ignore-patterns=*.safetensors",
        "--revision=unknown",
        "HF_HUB_OFFLINE",
        "VLLM_USE_MODELSCOPE",
        "unified",
        "gated",
    ],
)
def test_where_vllm_might_not_take_them_or_they_could_hurt_it_is_left_to_vllm(sim, hub, how):
    write_model(hub.folder)
    hub.token = "another" if how == "gated" else None
    if how == "unified":
        sim.be(SPARK)
    sim.install(import_s=3)

    run = sim.serve(*[how] if how[0] == "-" else [], env={how: "1"} if how.isupper() else {})

    assert run.ready()["attempt"] == 1
    assert not hub.weights_taken
    assert "weights" not in str(run.events("warning"))


@pytest.mark.parametrize(("short", "words"), [("gpu", "unlikely to fit"), ("disk", "make room")])
def test_weights_that_cannot_fit_are_named_at_once_and_the_start_goes_on(sim, hub, short, words):
    write_model(hub.folder, 12 * GIB if short == "gpu" else GIB)
    sim.install()
    mount = ["mkdir there", f"mount -t tmpfs -o size={'1g' if short == 'disk' else '1t'} a there"]
    with sim.paused():
        run = sim.start(*with_mounts(mount, (sim.launcher, *sim.line("--download-dir=there"))))

        wait_for(lambda: run.events("warning"))

    assert run.ready()["attempt"] == 1
    assert words in run.events("warning")[0]["message"]
    assert not hub.weights_taken


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_download_ends_with_the_launcher_and_leaves_nothing_useless(sim, hub, number):
    write_model(hub.folder, GIB)
    hub.bytes_per_s = 4 * MIB
    sim.install()
    with sim.paused():
        run = sim.serve()
        wait_for(lambda: hub.weights_taken == SHARDS)

        os.kill(run.pid, number)

        wait_for(sim.is_idle)
    # Only a client that resumes a file names it by its hash alone.
    assert not list(sim.folder.glob("hf/hub/*/blobs/*.*.incomplete"))


def is_in_page_cache(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        pages = (ctypes.c_ubyte * (len(mapped) // mmap.PAGESIZE))()
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), pages) == 0
    return all(pages)


@pytest.mark.parametrize("is_unified", [False, True])
def test_they_are_read_ahead_but_never_on_unified_memory(sim, is_unified):
    folder = write_model(sim.folder / "model", 32 * MIB)
    if is_unified:
        sim.be(SPARK)
    sim.install(import_s=2)

    sim.launch("vllm", "serve", folder, "--port", str(sim.port)).ready()

    is_read = [is_in_page_cache(folder / name) for name in (*SHARDS, "pytorch_model.bin")]
    assert is_read == [not is_unified, not is_unified, False]

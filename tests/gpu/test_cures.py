"""vLLM's CUDA wheels on emulated GPUs: a line fails as typed, and serves with one switch."""

import json
import shutil

import pytest

from rigs.file_hub import NAME, FileHub
from rigs.null_gpu.environments import JETSON, NEWEST
from rigs.null_gpu.models import MODELS, model_folder, tensors, write_shards, write_weights
from rigs.real import START_TIMEOUT_S
from tests.gpu.releases import on
from tests.gpu.servers import ANSWER_TOKENS, causes, complete, launch

pytestmark = [pytest.mark.real, pytest.mark.gpu]

H100 = ("--card", "h100")
QUICK = ("--enforce-eager", "--max-num-seqs=4")


def line_for(gpus, model, *flags):
    return ("vllm", "serve", str(model), "--host=127.0.0.1", f"--port={gpus.port}", *QUICK, *flags)


def cure(gpus, line):
    """The causes, but for a repeat without forking, and all that the launcher added."""
    run = launch(gpus, H100, line)
    assert complete(gpus, 5) == ANSWER_TOKENS
    added = [*run.ready()["flags"], *(f"{name}={it}" for name, it in run.ready()["env"].items())]
    run.end()
    return [cause for cause in causes(run) if cause != "forking"], added


@pytest.fixture
def hub(gpus, tmp_path):
    write_shards("tiny", tmp_path / "repository")
    hub = FileHub(tmp_path / "repository")
    gpus.env |= {**hub.env, "HF_HOME": str(tmp_path / "models")}
    yield hub
    hub.close()


@on(JETSON)
def test_a_public_model_is_served_without_an_expired_token(gpus, hub):
    hub.expired_token = gpus.env["HF_TOKEN"] = "hf_" + "x" * 30

    assert cure(gpus, line_for(gpus, NAME)) == (["auth"], ["HF_HUB_DISABLE_IMPLICIT_TOKEN=1"])
    assert hub.expired_token not in gpus.running[0].output


@on(NEWEST)
def test_the_weights_come_without_xet_while_its_store_is_down(gpus, hub):
    hub.has_broken_xet = True
    gpus.env |= {"HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1", "HF_XET_CLIENT_RETRY_BASE_DELAY": "10ms"}
    gpus.env.pop("HF_HUB_DISABLE_XET", None)

    assert cure(gpus, line_for(gpus, NAME)) == (["hub"], ["HF_HUB_DISABLE_XET=1"])


@on(JETSON)
def test_a_checkpoint_without_its_vision_tower_serves_text_if_that_is_allowed(gpus, tmp_path):
    shutil.copytree(model_folder("tiny-vision"), tmp_path / "model")
    text = {f"language_model.{name}": it for name, it in tensors(MODELS["tiny-vision"]).items()}
    write_weights(tmp_path / "model/model.safetensors", text)

    found = cure(gpus, line_for(gpus, tmp_path / "model", "--up-allow=text-only"))

    assert found == (["weights_mismatch"], ["--language-model-only"])


@on(JETSON)
def test_the_switch_that_vllm_names_is_taken(gpus):
    found = cure(gpus, gpus.line("tiny", *QUICK, "--quantization=experts_int8"))

    assert found == (["bad_args"], ["--allow-deprecated-quantization"])


@on(JETSON)
def test_openmp_gets_one_thread_where_it_can_make_no_more(gpus):
    # Root has no limit on threads, but a stack that cannot be had fails in the same call.
    gpus.env |= {"OMP_NUM_THREADS": "2", "OMP_STACKSIZE": "1000000G"}

    failed, added = cure(gpus, line_for(gpus, "model:tiny"))

    assert (failed, added[0]) == (["environment"], "OMP_NUM_THREADS=1")


@on(NEWEST)
def test_experts_run_on_triton_where_flashinfers_kernel_cannot_be_had(gpus, tmp_path):
    gpus.env |= {"FLASHINFER_NO_DOWNLOAD": "1", "FLASHINFER_WORKSPACE_BASE": str(tmp_path)}

    assert cure(gpus, gpus.line("moe", *QUICK)) == (["compile"], ["--moe-backend=triton"])


@on(NEWEST)
def test_an_empty_file_in_tritons_cache_is_replaced(gpus, tmp_path):
    gpus.env["TRITON_CACHE_DIR"] = str(tmp_path / "triton")
    line = gpus.line("tiny", *QUICK)
    assert cure(gpus, line) == ([], [])
    files = [path for path in tmp_path.glob("triton/*/*.json") if "__grp__" not in path.name]
    for path in files:
        path.write_text("")

    assert cure(gpus, line) == (["compile"], ["TRITON_ALWAYS_COMPILE=1"])
    assert all(json.loads(path.read_text()) for path in files)


@on(JETSON)
def test_a_missing_certificate_is_told_before_the_load_and_costs_no_second_one(gpus, tmp_path):
    run = gpus.start(
        H100, "vllm-up", *gpus.line("tiny", *QUICK, f"--ssl-certfile={tmp_path}/a.pem")
    )
    run.wait_until(lambda: "a.pem, which --ssl-certfile names" in run.output, START_TIMEOUT_S)
    assert "non-default args" not in run.output

    assert run.wait(START_TIMEOUT_S) == 78
    (verdict,) = run.events("gave_up")
    assert [each["cause"] for each in verdict["tried"]] == ["bad_args"]
    assert verdict["fix"].startswith(f"{tmp_path}/a.pem, which --ssl-certfile names, is missing")

"""The ready line, and the status and metrics of what a server really has."""

import json
import subprocess

import pytest

from rigs.hardware import GIB, LLAMA_8B
from rigs.logs import real
from rigs.paper import Fate, Paper
from rigs.process import fetch, free_port
from rigs.prometheus import samples_in, scrape
from rigs.situations import read
from vllm_up import __version__
from vllm_up._process.endpoint import cache_tokens_in
from vllm_up._serve.metrics import metrics_text
from vllm_up._serve.status import Status

KEY = "very-secret"


def run_curl(sim, ready):
    line = ready["message"].partition("\ntry: ")[2]
    assert line == ready["curl"]
    command = ["sh", "-c", f"{line} --fail --silent"]
    done = subprocess.run(command, env={**sim.env, "VLLM_API_KEY": KEY}, capture_output=True)
    assert done.returncode == 0, line
    return json.loads(done.stdout)


def test_a_cut_context_is_a_warning_and_shows_in_the_line_the_status_and_the_metrics(sim):
    sim.install(model=LLAMA_8B)
    port = free_port()

    run = sim.serve("--host=127.0.0.1", f"--up-status-port={port}")

    ready, status, metrics = run.ready(), fetch(port, "/status"), scrape(port)
    context, cache = sim.served["max_model_len"], sim.served["cache"]
    (cut,) = (each for each in run.events("change") if each["setting"] == "--max-model-len")
    assert (cut["level"], cut["loss"]) == ("warning", "context")
    assert run.events()[0]["version"] == status["version"] == __version__
    assert __version__ in run.events()[0]["message"]
    assert f"ready on http://127.0.0.1:{sim.port} " in ready["message"]
    assert f"a context of {context:,} tokens, cut from 131,072" in ready["message"]
    assert f"a cache of {cache:,} tokens, enough for 1 x" in ready["message"]
    assert (status["context_tokens"], status["cache_tokens"]) == (context, cache)
    assert ready["held_bytes"] == pytest.approx(sim.served["held"], abs=GIB // 10)
    assert metrics["vllm_up_info", __version__, "0.19.0", "org/model"] == 1
    assert metrics["vllm_up_context_tokens", "asked"] == 131072
    assert metrics["vllm_up_context_tokens", "served"] == context
    assert [key for key in metrics if key[0] == "vllm_up_loss"] == [
        ("vllm_up_loss", "--max-model-len")
    ]


def test_with_a_quiet_log_the_server_itself_is_asked(sim):
    sim.install()

    ready = sim.serve(env={"VLLM_LOGGING_LEVEL": "WARNING"}).ready()

    assert ready["context_tokens"] == ready["asked_tokens"] == sim.served["max_model_len"]
    assert ready["cache_tokens"] == sim.served["cache"] // 16 * 16
    assert run_curl(sim, ready)["data"][0]["id"] == "org/model"


def test_the_curl_line_works_with_tls_a_socket_file_a_key_and_any_name(sim):
    key, certificate = sim.folder / "key.pem", sim.folder / "cert.pem"
    how = ["-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test", "-keyout", key]
    subprocess.run(["openssl", "req", *how, "-out", certificate], check=True, capture_output=True)
    tls = (f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}")
    name = """it's "$(touch made)" `x`"""
    sim.install()

    run = sim.serve("--uds=a b.sock", f"--api-key={KEY}", f"--served-model-name={name}", *tls)

    assert run_curl(sim, run.ready())["choices"]
    asked = {"path": "/v1/completions", "key": f"Bearer {KEY}", "model": name}
    assert sim.records("posted") == [asked]
    assert KEY not in run.stderr


def test_a_pooling_model_gets_a_request_for_an_embedding(sim):
    sim.install()

    assert "/v1/embeddings" in sim.serve("--runner=pooling").ready()["curl"]


def test_the_tasks_are_read_from_a_real_log():
    assert read(real("0.35.0-healthy")).tasks == {"generate"}


def test_the_figures_are_those_of_the_server_that_followed_a_death():
    hungry = Fate(request={"scratch_bytes": 3 * GIB})

    launch = Paper().launch("--up-restarts=1", fates=[hungry])

    first, second = (server["cache"] for server in launch.servers)
    assert first > second
    assert [each["cache_tokens"] for each in launch.events("ready")] == [first, second]
    assert (launch.status.cache_tokens, launch.status.losses) == (second, [])


@pytest.mark.parametrize(
    ("labels", "tokens"),
    [
        (['block_size="16",num_gpu_blocks="10",mamba_block_size="None"'], 160),
        (['block_size="16",num_gpu_blocks="10",kv_cache_size_tokens="90"'] * 2, 90),
        (['block_size="16",num_gpu_blocks="10",mamba_block_size="4096"'], None),
        (['block_size="16",num_gpu_blocks="10"'] * 2, None),
        (['block_size="16",num_gpu_blocks="None"'], None),
        ([], None),
    ],
)
def test_blocks_are_taken_for_tokens_only_where_they_hold_tokens(labels, tokens):
    text = "".join(f"vllm:cache_config_info{{{each}}} 1.0\n" for each in labels)

    assert cache_tokens_in(text.encode()) == tokens


def test_any_model_name_stays_one_label():
    name = 'a"} 1\nvllm_up_loss{setting="x\\'

    samples = samples_in(metrics_text(Status(model=name, version="1")))

    assert samples["vllm_up_info", "1", "", name] == 1
    assert not any(key[0] in ("vllm_up_loss", "vllm_up_context_tokens") for key in samples)

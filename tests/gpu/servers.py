"""Starts servers on the emulated GPUs, and asks them what they really serve."""

import re
from pathlib import Path

from rigs.hardware import GIB, KIB
from rigs.null_gpu.environments import JETSON, NEWEST, environment
from rigs.null_gpu.models import MODELS
from rigs.process import fetch, get
from rigs.real import context

WHOLE_CONTEXT = MODELS["8b"].max_position_embeddings
ANSWER_TOKENS = 4


def plain_failure(gpus, machine, line):
    plain = gpus.serve_plainly(machine, line)
    assert plain.process.poll() == 1, plain.output[-6000:]
    return plain.output


def launch(gpus, machine, line):
    run = gpus.launch(machine, line)
    run.ready()
    return run


def complete(gpus, tokens):
    body = {"prompt": [5] * tokens, "max_tokens": ANSWER_TOKENS, "ignore_eos": True}
    return fetch(gpus.port, "/v1/completions", body)["usage"]["completion_tokens"]


def served_context(gpus, run, asked=WHOLE_CONTEXT):
    """The context that the launcher reported, once the server is seen to keep to it."""
    cuts = [(e["from"], e["to"]) for e in run.events("change") if e["setting"] == "--max-model-len"]
    reported = cuts[0][1] if cuts else asked
    assert cuts in ([], [(asked, reported)])
    assert context(gpus.port) == reported
    assert complete(gpus, 5) == ANSWER_TOKENS
    fetch(gpus.port, "/v1/completions", {"prompt": [5] * (reported + 1)}, status=400)
    assert complete(gpus, reported - ANSWER_TOKENS) == ANSWER_TOKENS
    assert get(gpus.port, "/health")[0] == 200
    return reported


def available_gib(run):
    """As the host of a unified memory sees it."""
    meminfo = Path(f"/proc/{run.pid}/root/proc/meminfo").read_text()
    return int(re.search(r"MemAvailable: *(\d+)", meminfo)[1]) * KIB / GIB


def causes(run):
    return [event["cause"] for event in run.events("attempt_failed")]


def use_newer_ptxas(gpus):
    """That of 0.19.0's wheel is older than Thor and Spark. Their images have CUDA 13's."""
    if gpus.release == JETSON:
        (ptxas,) = environment(NEWEST).glob("lib/*/site-packages/triton/**/ptxas-blackwell")
        gpus.env["TRITON_PTXAS_BLACKWELL_PATH"] = str(ptxas)

"""docs/rolling-it-out.md, word for word: an installed wheel, real vLLM and a real Prometheus."""

import json
import re
import shlex

import pytest

from rigs.installs import ROOT
from rigs.null_gpu.environments import NEWEST
from rigs.null_gpu.models import model_folder
from rigs.prometheus import program
from tests.gpu.guides import follow, steps_of
from tests.gpu.releases import on

pytestmark = [pytest.mark.real, pytest.mark.gpu, pytest.mark.install]


def printed(run, start):
    (line,) = (line for line in run.stdout.splitlines() if line.startswith(start))
    return json.loads(line)


@on(NEWEST)
def test_the_guide_can_be_followed(gpus, installed):
    line = ("vllm", "serve", str(model_folder("tiny")), "--load-format=dummy", "--enforce-eager")
    own_line = shlex.join(["set", "--", *line, "--max-model-len=2048", "--host=127.0.0.1"])
    first, *steps = steps_of("rolling-it-out.md")
    assert first.startswith("set -- vllm serve ")

    run = follow(gpus, [own_line, *steps], [installed("wheel"), program("prometheus")], ROOT)

    observed, (watched, acted, *_) = printed(run, '{"state"'), run.events("ready")
    assert (observed["mode"], observed["context_tokens"]) == ("observe", 2048)
    assert (watched["saved"], bool(acted["saved"]["forks"])) == (None, True)
    sizes = re.findall(r"KV cache size: ([\d,]+)", run.output)
    assert f"{acted['cache_tokens']:,}" in sizes
    assert "/v1/completions" in acted["curl"]
    assert 'vllm_up_context_tokens{kind="served"} 2048' in run.stdout
    alerts = printed(run, '{"status"')["data"]["alerts"]
    firing = [(it["labels"]["alertname"], it["labels"].get("cause"), it["state"]) for it in alerts]
    assert ("VllmUpDied", "killed", "firing") in firing
    assert "ready" in run.stdout.splitlines()

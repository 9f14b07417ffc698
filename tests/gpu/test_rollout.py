"""docs/rolling-it-out.md, word for word: an installed wheel, real vLLM and a real Prometheus."""

import json
import re
import shlex
from pathlib import Path

import pytest

from rigs.installs import ROOT
from rigs.null_gpu.environments import NEWEST
from rigs.process import Running, unshare
from rigs.prometheus import program
from rigs.real import START_TIMEOUT_S
from tests.gpu.releases import on

pytestmark = [pytest.mark.real, pytest.mark.gpu, pytest.mark.install]


def follow_guide(gpus, launcher, line):
    """All but its first command, which is the user's line. It has a network of its own."""
    guide = (ROOT / "docs/rolling-it-out.md").read_text()
    first, *steps = re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)
    assert first.startswith("set -- vllm serve ")
    (tools := gpus.folder / "bin").mkdir()
    for tool in (launcher, program("prometheus")):
        (tools / Path(tool).name).symlink_to(tool)
    before = ["ip link set lo up", f"PATH={shlex.quote(str(tools))}:$PATH"]
    before += [shlex.join(["cd", str(ROOT)])]
    env = {**gpus.env, "TMPDIR": str(gpus.folder), "VLLMUP_STATE_DIR": str(gpus.folder / "state")}
    apart = unshare("--net", "--pid", "--mount-proc", "--kill-child")
    emulated = (*apart, ROOT / "scripts/null-gpu", "--release", gpus.release)
    script = "\n".join([*before, *steps])
    gpus.running.append(
        run := Running([*emulated, "bash", "-c", script, "-", *line], env, gpus.folder / "guide")
    )
    assert run.wait(3 * START_TIMEOUT_S) == 0, run.output[-6000:]
    return run


def printed(run, start):
    (line,) = (line for line in run.stdout.splitlines() if line.startswith(start))
    return json.loads(line)


@on(NEWEST)
def test_the_guide_can_be_followed(gpus, installed):
    flags = ("--load-format=dummy", "--enforce-eager", "--max-model-len=2048", "--host=127.0.0.1")

    run = follow_guide(gpus, installed("wheel"), ("vllm", "serve", "model:tiny", *flags))

    observed, (watched, acted) = printed(run, '{"state"'), run.events("ready")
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

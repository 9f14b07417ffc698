"""Real vLLM that is killed from outside as it starts is not brought back with less."""

import os
import signal

import pytest

from rigs.null_gpu.environments import NEWEST
from rigs.process import descendants, titled
from rigs.real import START_TIMEOUT_S
from tests.gpu.releases import on
from vllm_up._process.tree import stat_fields

pytestmark = [pytest.mark.real, pytest.mark.gpu]


@on(NEWEST)
@pytest.mark.parametrize(("who", "number"), [("server", signal.SIGTERM), ("core", signal.SIGKILL)])
def test_a_kill_is_named_and_changes_nothing(gpus, who, number):
    run = gpus.start(("--card", "4090"), "vllm-up", *gpus.line("8b", "--max-model-len", "4096"))
    run.wait_until(lambda: "Model loading took" in run.output, START_TIMEOUT_S, every_s=0.1)
    (core,) = titled(descendants(run.pid), b"VLLM::EngineCore")
    server = int(stat_fields(core)[1])

    os.kill(core if who == "core" else server, number)

    assert run.wait(120) not in (0, 75, 78)
    (verdict,) = run.events("gave_up")
    assert (verdict["cause"], len(run.events("attempt"))) == ("killed", 1)
    assert number.name in verdict["evidence"][0]
    assert ("EngineCore" in verdict["evidence"][0]) == (who == "core")

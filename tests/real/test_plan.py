"""The forecast against real vLLM on the CPU, in one start."""

import math
import os
import re
from pathlib import Path

import pytest

from rigs.hardware import MIB
from rigs.installs import ROOT
from rigs.models import printed_json
from rigs.process import Running, children_of, fetch, free_port, titled
from rigs.real import ENV, FLAGS, START_TIMEOUT_S, VLLM, download, from_hub, require_vllm

pytestmark = pytest.mark.real

BLOCK_TOKENS = 128
CACHE_BYTES = 250 * MIB


def test_plan_gives_the_command_and_the_figures_of_the_start_that_follows(tmp_path, launcher):
    require_vllm()
    env = {**os.environ, **ENV, "PATH": f"{VLLM}:{os.environ['PATH']}"}
    # On the CPU, "Model loading took" is the change in the whole machine's RAM. So the worker is
    # asked what its parameters take.
    env |= {
        "VLLMUP_STATE_DIR": str(tmp_path),
        # Forked, the server's command line would begin with the launcher's own program.
        "VLLMUP_FAST": "off",
        "VLLM_SERVER_DEV_MODE": "1",
        "PYTHONPATH": str(ROOT / "rigs/worker"),
    }
    port = free_port()
    line = [*from_hub(), "--port", str(port), *FLAGS]
    line += [f"--kv-cache-memory-bytes={CACHE_BYTES}", "--worker-extension-cls=weighing.Scales"]
    download()
    plan = printed_json(Running([launcher, "plan", "--json", *line], env, tmp_path / "plan"))

    run = Running([launcher, *line], env, tmp_path / "run")
    try:
        ready = run.ready(START_TIMEOUT_S)
        (server,) = titled(children_of(run.pid), b"\0serve\0")
        command = Path(f"/proc/{server}/cmdline").read_text().split("\0")[1:-1]
        (weights,) = fetch(port, "/collective_rpc", {"method": "weights_bytes"})["results"]
        context = fetch(port, "/v1/models")["data"][0]["max_model_len"]
    finally:
        run.end()

    assert (ready["attempt"], ready["flags"]) == (1, [f"--max-model-len={context}"])
    assert command == plan["argv"]
    forecast = plan["forecast"]
    tokens = int(re.search(r"KV cache size: ([\d,]+) tokens", run.output)[1].replace(",", ""))
    # vLLM logs its cache as so many requests of the context, whose last block may not be full.
    tokens *= math.ceil(context / BLOCK_TOKENS) * BLOCK_TOKENS / context
    assert forecast["weights_bytes_per_gpu"] == pytest.approx(int(weights), rel=0.02)
    assert forecast["kv_bytes_per_gpu"] == pytest.approx(CACHE_BYTES * 8192 / tokens, rel=0.02)
    assert forecast["max_context"] == pytest.approx(context, rel=0.02)
    assert forecast["fits"] is False

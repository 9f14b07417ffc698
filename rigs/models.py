"""Models on disk, with weights that take no space, and the forecast for a config."""

import json

from rigs.hardware import GIB, H100
from rigs.installs import ROOT
from rigs.situations import situation
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._memory.forecast.forecast import forecast, read_need
from vllm_up._policy.first import first_plan

SNAPSHOT = ROOT / "tests/memory/snapshot-format-1.json"
CASES = {
    row["id"]: row
    for row in map(json.loads, (ROOT / "rigs/data/kv-cache.jsonl").read_text().splitlines())
}
# Of the sizes of the simulated LLAMA_8B: 128 KiB a token.
LLAMA = CASES["llama3.1-8b-fp8kv"]["shape"]


def write_model(folder, config=LLAMA, weights_gib=15):
    folder.mkdir(parents=True, exist_ok=True)
    data = config if isinstance(config, bytes) else json.dumps(config).encode()
    (folder / "config.json").write_bytes(data)
    if weights_gib:
        with (folder / "model.safetensors").open("wb") as file:
            file.truncate(int(weights_gib * GIB))
    return str(folder)


def foresee(config, flags="", version="0.29.0", cards=(H100,) * 8, weights_gib=15, **more):
    found = situation(f"org/model {flags}", version, cards, **more)
    need = read_need(found, Checkpoint(config, "a test", int(weights_gib * GIB)))
    return forecast(found, first_plan(found), need)


def printed_json(run):
    assert run.wait() == 0, run.output
    return json.loads(run.stdout)

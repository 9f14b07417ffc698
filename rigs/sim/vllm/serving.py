"""The engine at work. As in vLLM, the API server learns of it only from the steps that it takes."""

import json
import os
import subprocess
import threading
import time
import traceback

from .parts import PARTS, raise_under

STEP_S = 0.02
GRAPHS = "/site-packages/torch/cuda/graphs.py"


def run_core(core, channel):
    """One call at a time, so an engine that is stuck in a step answers none."""
    for line in channel:
        if not run_step(core, json.loads(line)):
            os._exit(1)
        print("an output", file=channel, flush=True)
    while True:
        time.sleep(60)


def run_step(core, request):
    """Returns whether the engine lives on."""
    try:
        _step(core, **request)
    except RuntimeError:
        for text in ["EngineCore encountered a fatal error.", *traceback.format_exc().splitlines()]:
            core.log(text, "ERROR")
        return False
    return True


def _step(core, does=None, seconds=0, scratch_bytes=0, fails_in=None):
    end = time.monotonic() + seconds
    if does == "compile":
        subprocess.run(["nvcc", str(seconds)], executable="sleep")
    if does == "log":
        print("x" * (1 << 20), flush=True)
    while does == "spin" and time.monotonic() < end:
        pass
    time.sleep(max(0, end - time.monotonic()))
    mode = core.compilation.get("cudagraph_mode", "FULL")
    if not core.eager and does in ("fault_in_any_graph", f"fault_in_{mode.lower()}_graph"):
        fault = "raise RuntimeError('CUDA error: an illegal memory access was encountered')"
        exec(compile(f"def replay(): {fault}\nreplay()", GRAPHS, "exec"), {})
    if fails_in and PARTS[fails_in][1](core):
        _when, _is_on, frames, error = PARTS[fails_in]
        raise_under(frames or "vllm/v1/engine/core.py:step", RuntimeError(error))
    core.execute_model(scratch_bytes)


class Client:
    def __init__(self, channel, world):
        self._channel, self._world, self._lock = channel, world, threading.Lock()
        self.steps = self.running = self.requests = 0
        self.sending = set()
        self.awake = threading.Event()
        self.awake.set()
        self._probe = None

    def generate(self, prompt="", max_tokens=2, model=None, n=1, temperature=0, **second_step):
        self._world.log(f"Received request cmpl-1: prompt: {prompt!r}, params: SamplingParams()")
        self.requests += 1
        for number in range(max_tokens):
            self.call(**(second_step if number == 1 else {}))
            self.steps += 1
            self.running += number == 0
            self.awake.wait()
            time.sleep(STEP_S)
        self.running -= 1

    def health(self, timeout_s):
        if self._probe is None or not self._probe.is_alive():
            self._probe = threading.Thread(target=self.call, daemon=True)
            self._probe.start()
        self._probe.join(timeout_s)
        if self._probe.is_alive():
            return "probe_timeout"
        return None if self.awake.is_set() else "sleeping"

    def metrics(self):
        samples = {"iteration_tokens_total_count": self.steps, "num_requests_running": self.running}
        labels = '{engine="0",model_name="org/model"}'
        return "".join(f"vllm:{name}{labels} {value:.1f}\n" for name, value in samples.items())

    def call(self, **step):
        with self._lock:
            if self._channel:
                print(json.dumps(step), file=self._channel, flush=True)
                # The core has died, and the server is about to end.
                while not self._channel.readline():
                    time.sleep(60)

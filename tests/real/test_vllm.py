"""Real vLLM on the CPU, under a launcher that was installed in an environment of its own."""

import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rigs.hardware import GIB, MIB
from rigs.process import (
    descendants,
    fetch,
    get,
    is_running,
    send_request,
    titled,
    wait_for,
    with_mounts,
)
from rigs.real import MODEL, START_TIMEOUT_S, VLLM, answer, context, download, logprobs

pytestmark = [pytest.mark.real, pytest.mark.install]

SMALL_CACHE = ("--kv-cache-memory-bytes", "250M", "--max-model-len", "8192")
# So the context is not fitted in place.
NO_PLUGINS = {"VLLM_PLUGINS": ""}


def segments():
    return set(Path("/dev/shm").iterdir())


def test_with_8_gib_held_by_a_neighbour_the_first_attempt_serves(bench, installed):
    # On a large machine 8 GiB would fit in what vLLM's default fraction leaves.
    held = max(8 * GIB, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 6)
    hold = f"import time; held = b'x' * {held}; print('held', flush=True); time.sleep(3600)"
    neighbour = bench.start(sys.executable, "-c", hold)
    wait_for(lambda: neighbour.stdout, START_TIMEOUT_S)
    assert "is less than requested memory for kv" in bench.plain_failure()

    run = bench.serve(installed("wheel"))

    assert run.ready(START_TIMEOUT_S)["attempt"] == 1
    assert "Paris" in answer(bench.port)
    assert context(bench.port) == 8192
    assert bench.start(installed("wheel"), "status", "--check").wait() == 0
    pids = descendants(run.pid)
    run.send(signal.SIGTERM)
    assert run.wait(60) == 0
    assert not any(map(is_running, pids))


def test_with_too_small_a_cache_the_second_attempt_serves_a_shorter_context(bench, installed):
    before = segments()

    run = bench.serve(installed("git"), "vllm", "serve", flags=SMALL_CACHE, env=NO_PLUGINS)

    ready = run.ready(START_TIMEOUT_S)
    assert (ready["attempt"], ready["saved"]["forks"]) == (2, 3)
    longest = run.events("attempt_failed")[0]["figures"]["estimated_max_len"]
    assert 0.95 * longest < context(bench.port) <= longest < 8192
    assert ready["flags"] == [f"--max-model-len={context(bench.port)}"]
    assert "Paris" in answer(bench.port)

    # vLLM itself exits with 0 after this.
    (core,) = titled(descendants(run.pid), b"VLLM::EngineCore")
    os.kill(core, signal.SIGKILL)
    assert run.wait(120) == 1
    assert run.events("engine_died")
    assert segments() <= before


def test_a_restart_on_the_heels_of_the_old_server_is_as_on_a_free_machine(bench, installed):
    old = bench.serve(installed("wheel"))
    old.ready(START_TIMEOUT_S)
    old.send(signal.SIGTERM)

    run = bench.serve(installed("wheel"))

    assert run.ready(START_TIMEOUT_S)["attempt"] == 1
    assert context(bench.port) == 8192
    assert "Paris" in answer(bench.port)


def test_nothing_of_a_loading_vllm_outlasts_a_killed_launcher(bench, installed):
    before = segments()
    run = bench.serve(installed("wheel"), flags=SMALL_CACHE)
    wait_for(lambda: "Loading model from scratch" in run.stdout, START_TIMEOUT_S)
    pids = descendants(run.pid)
    assert titled(pids, b"VLLM::EngineCore")

    run.send(signal.SIGKILL)

    wait_for(lambda: not any(map(is_running, [run.pid, *pids])), 10)
    assert run.wait() == -signal.SIGKILL
    assert {event["attempt"] for event in run.events("attempt")} == {1}
    assert segments() <= before


def test_three_workers_on_64_mib_give_the_answers_of_a_large_shm(bench, installed):
    def serve(size, *program):
        mount = f"mount -t tmpfs -o size={size} tmpfs /dev/shm"
        inside = with_mounts([mount], ("env", "OMP_NUM_THREADS=1", *program))
        return bench.serve(*inside, flags=("-tp", "3", "--kv-cache-memory-bytes", "200M"))

    def complete(prompt):
        body = {"model": MODEL, "prompt": prompt, "temperature": 0, "max_tokens": 12}
        return [choice["text"] for choice in fetch(bench.port, "/v1/completions", body)["choices"]]

    def answers():
        long = " ".join(f"Room {number} holds {number * 7} books." for number in range(300))
        with ThreadPoolExecutor(12) as pool:
            at_once = pool.map(complete, [f"The number after {n} is" for n in range(12)])
            return complete(long), list(at_once)

    plain = serve("64m", VLLM / "vllm", "serve")
    assert plain.wait(START_TIMEOUT_S) == 1
    assert "Insufficient space in /dev/shm" in plain.output
    roomy = serve("4g", installed("wheel"))
    assert roomy.ready(START_TIMEOUT_S)["env"] == {}
    expected = answers()
    roomy.end()

    run = serve("64m", installed("wheel"))

    assert run.ready(START_TIMEOUT_S)["attempt"] == 1
    assert answers() == expected
    assert expected[0][0].strip()
    # The rings are sparse. Even when full, all of them together have to fit.
    rings = Path(f"/proc/{run.pid}/root/dev/shm").glob("psm_*")
    assert 0 < sum(ring.stat().st_size for ring in rings) <= 32 * MIB


def test_a_frozen_core_and_a_frozen_worker_are_ended_and_restarted(bench, installed):
    flags = ("--kv-cache-memory-bytes=500M", "--up-hang-timeout=6", "--up-restarts=2")
    run = bench.serve(installed("wheel"), flags=flags)
    run.ready(START_TIMEOUT_S)

    for count, title in enumerate((b"VLLM::EngineCore", b"VLLM::Worker"), 2):
        pids = descendants(run.pid)
        (frozen,) = titled(pids, title)
        os.kill(frozen, signal.SIGSTOP)
        send_request(bench.port, model=MODEL, prompt="CUDA error: out of memory")

        wait_for(lambda count=count: len(run.events("ready")) == count, START_TIMEOUT_S)
        assert not any(map(is_running, titled(pids, b"VLLM::")))
        assert "Paris" in answer(bench.port)
    assert [event["cause"] for event in run.events("engine_died")] == ["hang", "hang"]


def test_forked_and_fitted_in_place_it_answers_as_plain_vllm_does(bench, installed):
    # vLLM computes logprobs in a function that insists on being compiled, unless Dynamo is off.
    env = {"TORCHDYNAMO_DISABLE": "1"}
    run = bench.serve(installed("wheel"), flags=SMALL_CACHE, env=env)
    ready = run.ready(START_TIMEOUT_S)
    assert (ready["attempt"], ready["saved"]["fitted_in_place"]) == (1, True)
    assert ready["saved"]["forks"] >= 2
    assert ready["flags"] == [f"--max-model-len={context(bench.port)}"]
    with pytest.raises(AssertionError, match="maximum context length"):
        fetch(bench.port, "/v1/completions", {"prompt": [11] * 6000})
    ours = logprobs(bench.port)
    run.end()

    bench.serve(VLLM / "vllm", "serve", flags=(*SMALL_CACHE, *ready["flags"]), env=env)

    wait_for(lambda: get(bench.port, "/health")[0] == 200, START_TIMEOUT_S, every_s=0.5)
    assert logprobs(bench.port) == ours


def test_a_programs_llm_keeps_to_its_budget(bench, installed):
    llm = f"LLM('{download()}', enforce_eager=True, dtype='float32', max_model_len=512)"
    program = f"from vllm import LLM\nif __name__ == '__main__':\n    print({llm}.generate('Hi'))"
    (bench.folder / "batch.py").write_text(program)
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

    run = bench.start(installed("wheel"), "run", "--up-memory=4G", "python", "batch.py", env=env)

    assert run.wait(START_TIMEOUT_S) == 0, run.output[-6000:]
    assert [each["setting"] for each in run.events("change")] == ["--gpu-memory-utilization"]
    tokens = int(re.search(r"KV cache size: ([\d,]+) tokens", run.output)[1].replace(",", ""))
    # Each takes 45 KiB.
    assert 0 < tokens * 45 * 1024 < 3 * GIB

"""Code that real vLLM compiles only for a request, on the launcher's volume."""

import signal

import pytest

from rigs.real import START_TIMEOUT_S, VLLM, logprobs

pytestmark = pytest.mark.real


def test_a_library_that_a_killed_linker_left_empty_costs_no_server(bench, launcher, tmp_path):
    def answers():
        flags = (f"--up-cache-dir={tmp_path}/kept", "--kv-cache-memory-bytes=500M")
        env = {"TORCH_COMPILE_DISABLE": "0"}
        run = bench.serve(launcher, VLLM / "vllm", "serve", flags=flags, env=env)
        run.ready(START_TIMEOUT_S)
        found = logprobs(bench.port)
        run.send(signal.SIGTERM)
        assert run.wait() == 0
        return found

    first = answers()
    libraries = list(tmp_path.glob("kept/*/torchinductor_cache_dir/**/*.so"))
    assert libraries
    for library in libraries:
        library.write_bytes(b"")

    assert answers() == first

"""Each release's own flags. Any other is refused, as vLLM would."""

import argparse
import functools
import json
import os
import sys
from pathlib import Path

from .world import real_world

NEVER = (99,)

_OF_FILES = (
    "--hf-overrides",
    "--hf-token",
    "--revision",
    "--download-dir",
    "--load-format",
    "--ignore-patterns",
)


def parse(words, *, serve=False):
    world = real_world()
    world.record("starts", argv=sys.argv[1:], env=dict(os.environ), pid=os.getpid())
    parser = make_parser(world.release, serve, tuple(world["lacks_flags"]))
    names_model = any(word.partition("=")[0] == "--model" for word in words)
    if serve and world.release <= (0, 11, 0) and names_model:
        parser.error("with `vllm serve`, give the model as a positional argument")
    return parser.parse_args([_dashed(word) for word in _with_config(words)])


@functools.cache
def make_parser(release, serve, lacks=()):
    def size(text):
        if release >= (0, 14) and text == "auto":
            return -1
        unit = {"k": 1000, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}.get(text[-1])
        return int(text[:-1]) * unit if unit and release >= (0, 8, 5) else int(text)

    def add(flag, *short, since=(0,), until=NEVER, **how):
        if since <= release < until and flag not in lacks:
            parser.add_argument(flag, *short, **how)
        else:
            name = how.get("dest", flag[2:].replace("-", "_"))
            parser.set_defaults(**{name: how.get("default")})

    parser = argparse.ArgumentParser(prog="vllm")
    if serve:
        parser.add_argument("model_tag", nargs="?")
    for flag in ("--model", "--host", "--uds", "--quantization", "--dtype", *_OF_FILES):
        add(flag)
    for flag in ("--ssl-certfile", "--ssl-keyfile", "--reasoning-parser", "--tool-call-parser"):
        add(flag)
    add("--chat-template")
    for flag in ("--enforce-eager", "--trust-remote-code", "--enable-auto-tool-choice"):
        add(flag, action="store_true")
    add("--disable-custom-all-reduce", action="store_true")
    add("--disable-log-stats", action="store_true")
    add("--disable-access-log-for-endpoints")
    add("--profiler-config")
    for flag in ("--served-model-name", "--distributed-executor-backend", "--master-addr"):
        add(flag)
    add("--speculative-config", type=json.loads)
    add("--headless", since=(0, 9), action="store_true")
    add("--api-server-count", since=(0, 9, 1), type=int)
    add("--log-level", since=(0, 34))
    add("--runner", since=(0, 10))
    add("--kv-transfer-config", since=(0, 6, 5), type=json.loads)
    add("--node-rank", type=int, default=0)
    add("--pipeline-parallel-size", type=int, default=1)
    add("--api-key", nargs="+")
    add("--port", type=int, default=8000)
    add("--nnodes", type=int, default=1)
    add("--gpu-memory-utilization", type=float)
    add("--max-model-len", type=size)
    add("--max-num-seqs", type=int)
    add("--max-num-batched-tokens", type=int)
    add("--tensor-parallel-size", "-tp", type=int, default=1)
    add("--kv-cache-dtype", choices=["auto", "fp8_e5m2", *["fp8"] * (release >= (0, 4, 1))])
    add("--kv-cache-memory-bytes", since=(0, 10, 2), type=size)
    add("--cuda-graph-sizes", since=(0, 9), until=(0, 11, 1), type=int, dest="graph_size")
    add("--max-cudagraph-capture-size", since=(0, 11, 1), type=int, dest="graph_size")
    add("--enable-chunked-prefill", since=(0, 4, 2), action="store_true", default=None)
    add(
        "--no-enable-chunked-prefill",
        since=(0, 9),
        action="store_false",
        default=None,
        dest="enable_chunked_prefill",
    )
    add("--long-prefill-token-threshold", since=(0, 8), type=int, default=0)
    add("--max-num-active-seqs", since=(0, 31), type=int, default=0)
    add("--cpu-offload-gb", since=(0, 5, 5), type=float, default=0)
    add("--swap-space", until=(0, 18), type=int, default=4)
    add("--mm-processor-cache-gb", since=(0, 10, 1), type=float)
    add("--limit-mm-per-prompt", since=(0, 8, 5), type=json.loads)
    add("--language-model-only", since=(0, 17), action="store_true")
    add("--compilation-config", since=(0, 6, 5), type=json.loads)
    add("--attention-backend", since=(0, 13))
    add("--mm-encoder-attn-backend", since=(0, 11, 1))
    add("--mamba-cache-mode", since=(0, 15))
    add("--moe-backend", since=(0, 17))
    add("--linear-backend", since=(0, 22))
    tuning = {"since": (0, 16), "dest": "autotune", "default": None}
    add("--enable-flashinfer-autotune", action="store_true", **tuning)
    add("--no-enable-flashinfer-autotune", action="store_false", **tuning)
    return parser


def _dashed(word):
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _with_config(words):
    if "--config" not in words:
        return words
    at = words.index("--config")
    import yaml

    config = yaml.safe_load(Path(words[at + 1]).read_text())
    return [*(f"--{key}={value}" for key, value in config.items()), *words[:at], *words[at + 2 :]]

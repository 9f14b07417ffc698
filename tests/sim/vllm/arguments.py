"""Each release's own flags. Any other is refused, as vLLM would."""

import argparse
import os
import sys
from pathlib import Path

import yaml

from vllm.world import RELEASE, record


def _size(text):
    if RELEASE >= (0, 14) and text == "auto":
        return -1
    unit = {"k": 1000, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}.get(text[-1])
    return int(text[:-1]) * unit if unit and RELEASE >= (0, 8, 5) else int(text)


def parse(words, *, serve=False):
    record("starts", argv=sys.argv[1:], env=dict(os.environ), pid=os.getpid())
    parser = argparse.ArgumentParser(prog="vllm")
    if serve:
        parser.add_argument("model_tag", nargs="?")
        if RELEASE <= (0, 11, 0) and any(word.partition("=")[0] == "--model" for word in words):
            parser.error("with `vllm serve`, give the model as a positional argument")
    for flag in ("--model", "--host", "--uds", "--quantization", "--dtype", "--hf-overrides"):
        parser.add_argument(flag)
    for flag in ("--ssl-certfile", "--ssl-keyfile", "--reasoning-parser", "--tool-call-parser"):
        parser.add_argument(flag)
    for flag in ("--enforce-eager", "--trust-remote-code", "--enable-auto-tool-choice"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--api-key", nargs="+")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--nnodes", type=int, default=1)
    parser.add_argument("--gpu-memory-utilization", type=float)
    parser.add_argument("--max-model-len", type=_size)
    parser.add_argument("--max-num-seqs", type=int, default=256)
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1)
    parser.set_defaults(kv_cache_memory_bytes=None, graph_size=None)
    if RELEASE >= (0, 10, 2):
        parser.add_argument("--kv-cache-memory-bytes", type=_size)
    if RELEASE >= (0, 9):
        flag = "--max-cudagraph-capture-size" if RELEASE >= (0, 11, 1) else "--cuda-graph-sizes"
        parser.add_argument(flag, type=int, dest="graph_size")
    return parser.parse_args([_dashed(word) for word in _with_config(words)])


def _dashed(word):
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _with_config(words):
    if "--config" not in words:
        return words
    at = words.index("--config")
    config = yaml.safe_load(Path(words[at + 1]).read_text())
    return [*(f"--{key}={value}" for key, value in config.items()), *words[:at], *words[at + 2 :]]

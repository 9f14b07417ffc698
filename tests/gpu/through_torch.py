"""Checks an emulated card through torch, beside a neighbour of 3 GiB. It runs on vLLM's Python."""

import ctypes
import os
import subprocess
import sys

import torch

GIB = 1 << 30
NOT_INITIALIZED = 3
HOLD = """\
import torch
held = torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
print(flush=True)
input()
"""


def free():
    return torch.cuda.mem_get_info()[0]


def fits(size):
    try:
        torch.empty(size, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        return False
    return True


before, total = torch.cuda.mem_get_info()
assert 3 * GIB < total - before < 4 * GIB
assert torch.arange(10).cuda().cpu().tolist() == list(range(10))
assert not fits(before + 1)

before = free()
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
with subprocess.Popen([sys.executable, "-c", HOLD], **pipes) as other:
    other.stdout.readline()
    assert before - free() > 2 * GIB
    other.kill()
assert free() == before

if not (pid := os.fork()):
    os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0))
assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == NOT_INITIALIZED

ones, graph = torch.ones(64, 64, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    torch.mm(ones, ones)
graph.replay()
print(torch.cuda.get_device_name())

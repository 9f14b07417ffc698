"""Runs the commands of a guide in the manual, in a shell with a network of its own."""

import re
import shlex
from pathlib import Path

from rigs.installs import ROOT
from rigs.process import Running, unshare
from rigs.real import START_TIMEOUT_S


def steps_of(page):
    return re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def follow(gpus, steps, programs, folder, machine=()):
    """`programs` come first on the PATH, and `machine` is options of scripts/null-gpu."""
    (tools := gpus.folder / "bin").mkdir()
    for program in programs:
        (tools / Path(program).name).symlink_to(program)
    before = ["ip link set lo up", f"PATH={shlex.quote(str(tools))}:$PATH"]
    script = "\n".join([*before, shlex.join(["cd", str(folder)]), *steps])
    env = {**gpus.env, "TMPDIR": str(gpus.folder), "VLLMUP_STATE_DIR": str(gpus.folder / "state")}
    # A socket's path has to be short.
    env["VLLM_RPC_BASE_PATH"] = "/tmp"
    apart = unshare("--net", "--pid", "--mount-proc", "--kill-child")
    emulated = (*apart, ROOT / "scripts/null-gpu", "--release", gpus.release, *machine)
    run = Running([*emulated, "bash", "-c", script], env, gpus.folder / "guide")
    gpus.running.append(run)
    assert run.wait(2 * START_TIMEOUT_S) == 0, run.output[-6000:]
    return run

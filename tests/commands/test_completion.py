"""What the Tab key offers, also in real shells."""

import os
import pty
import select
import shutil
import subprocess

import pytest

from rigs.process import wait_for
from vllm_up._commands.completion import answer

SHELLS = {
    "bash": (["--norc"], 'eval "$(vllm-up completion bash)"'),
    "zsh": (["-f"], 'autoload compinit; compinit -uD; eval "$(vllm-up completion zsh)"'),
    "fish": (["--no-config"], "vllm-up completion fish | source"),
}


@pytest.fixture
def offers(tmp_path, capsys):
    for name in ("org--model", "org--$(id)"):
        (tmp_path / f"models--{name}").mkdir()

    def offers(line):
        answer(f"vllm-up {line}", {"HF_HUB_CACHE": str(tmp_path)})
        return [each.partition("\t")[0] for each in capsys.readouterr().out.splitlines()]

    return offers


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("s", "serve status"),
        ("--up-fresh --up-attempts 2 d", "doctor"),
        ("help p", "plan"),
        ("completion ", "bash zsh fish"),
        ("status --w", "--wait"),
        ("status --up", ""),
        ("plan M --mac", "--machine"),
        ("plan --machine t", "t4 thor"),
        ("plan --machine h100 ", "org/model"),
        ("serve ", "org/model"),
        ("or", "org/model"),
        ("M --up-o", "--up-observe"),
        ("vllm serve M --port 80 --up-req", "--up-requests"),
        ("taskset -c 0 vllm serve M --max-model-l", "--max-model-len"),
        ("M \\\n --up-fast ", "auto on off"),
        ("M --up-fast=o", "--up-fast=on --up-fast=off"),
        ("M --up-keep context,co", "context,concurrency"),
        ("M --up-memory-floor o", "off"),
        ("M --up-cache-dir ", ""),
        ("--up-attempts ", ""),
        ("run --up-al", "--up-allow"),
        ("run -- python3 --up", ""),
        ("docker run image --up-p", "--up-print"),
        ("sh --up", ""),
        ("explain ", ""),
        ("M --hf-overrides '{\"a", ""),
    ],
)
def test_the_words_that_may_end_a_line_are_offered(offers, line, words):
    assert offers(line) == words.split()


def test_a_line_to_serve_is_served_whatever_a_shell_has_left_in_the_environment(sim):
    sim.install()

    assert sim.serve(env={"_VLLM_UP_COMPLETE": "vllm-up "}).ready()


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_in_a_real_shell_and_starts_no_vllm(sim, shell):
    if not (program := shutil.which(shell)):
        pytest.skip(f"{shell} is not installed")
    sim.install()
    (sim.folder / "completion").mkdir()
    (sim.folder / "some.log").touch()
    (sim.folder / "own").mkdir()
    (sim.folder / "own/vllm-up").symlink_to(sim.launcher)
    env = {**sim.env, "PATH": f"{sim.folder}/own:{sim.env['PATH']}", "TERM": "dumb"}
    typed = "stat\t--wa\t", "M --up-ke\tcontext,gr\t--up-fast=a\t", "explain som\t"
    options, load = SHELLS[shell]
    # Ctrl-A goes to the line's beginning, so that the line is written down and not run.
    keys = [load, "bindkey -e", *(f"vllm-up {each}\x01echo >>lines " for each in typed), "exit"]
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = ["setsid", "--ctty", program, *options, "-i"]

    def has_ended():
        while select.select([ours], [], [], 0)[0]:
            os.read(ours, 4096)
        return process.poll() is not None

    with subprocess.Popen(command, cwd=sim.folder, env=env, **streams) as process:
        try:
            os.write(ours, "\n".join([*keys, ""]).encode())
            wait_for(has_ended)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)

    assert (sim.folder / "lines").read_text().splitlines() == [
        "vllm-up status --wait",
        "vllm-up M --up-keep context,graphs --up-fast=auto",
        "vllm-up explain some.log",
    ]
    assert sim.records("starts") == []

"""The emulated cards themselves, and scripts/null-gpu."""

from pathlib import Path

import pytest

from rigs.null_gpu.environments import NEWEST, RELEASES
from rigs.process import is_running, wait_for
from tests.gpu.releases import on

pytestmark = [pytest.mark.real, pytest.mark.gpu]


@on(*RELEASES)
def test_torch_finds_a_card_whose_memory_runs_out_and_comes_back(gpus):
    program = Path(__file__).with_name("through_torch.py")

    run = gpus.start(("--card", "l4", "--neighbour", "3"), "python", program)

    assert run.wait(300) == 0, run.output
    assert run.stdout == "NVIDIA L4\n"


@on(NEWEST)
def test_commands_on_one_ledger_share_the_card_and_a_neighbour_ends_with_its_command(gpus):
    ledger = gpus.folder / "cards"
    machine = ("--ledger", ledger, "--neighbour", "15")
    first = gpus.start(machine, "sh", "-c", "echo started; exec sleep 600")
    wait_for(lambda: first.stdout, 120)
    (neighbour,) = (int(entry.name) for entry in (ledger / "held").iterdir())

    second = gpus.start(machine, "true")

    assert second.wait(120) == 1
    assert "no room for a neighbour" in second.stderr
    first.end()
    wait_for(lambda: not is_running(neighbour))
    assert gpus.start(machine, "true").wait(120) == 0

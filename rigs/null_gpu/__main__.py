"""Runs a command on emulated GPUs."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

import click
import pytest

from rigs.hardware import GIB
from rigs.null_gpu import cards, environments, holders
from rigs.null_gpu.models import MODELS, model_folder
from rigs.process import with_mounts
from rigs.real import LOCAL


def with_models(command: tuple[str, ...]) -> list[str]:
    """Puts a model's folder in the place of each word `model:NAME`."""
    words = []
    for word in command:
        if word.startswith("model:"):
            name = word.removeprefix("model:")
            if name not in MODELS:
                raise click.UsageError(f"there is no {word}; choose from {', '.join(MODELS)}")
            word = str(model_folder(name))
        words.append(word)
    return words


def become(line: list[str], mounts: list[str]) -> None:
    """Runs the line in place of this process, so that it gets the signals."""
    try:
        if mounts:
            line = list(with_mounts(mounts, line))
        os.execvp(line[0], line)
    except (pytest.skip.Exception, pytest.fail.Exception) as error:
        raise click.ClickException(f"this {error}") from None
    except OSError as error:
        raise click.ClickException(f"cannot run {line[0]}: {error.strerror}") from None


@click.command(
    context_settings={"allow_interspersed_args": False, "show_default": True},
    epilog=f"In COMMAND, model:NAME is the folder of a model: {', '.join(MODELS)}.",
)
@click.option("--release", default=environments.NEWEST, help="Of vLLM; installed if missing.")
@click.option("--card", type=click.Choice(list(cards.GPUS)), default="4090")
@click.option("--count", type=click.IntRange(1, 8), default=1, help="The number of cards.")
@click.option(
    "--neighbour", type=click.FloatRange(0), metavar="GIB", help="Held on the first card."
)
@click.option("--shm", metavar="SIZE", help="A /dev/shm of its own, such as 64m.")
@click.option(
    "--ledger",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="A folder. Commands that share it share the cards.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def main(
    release: str,
    card: str,
    count: int,
    neighbour: float | None,
    shm: str | None,
    ledger: Path | None,
    command: tuple[str, ...],
) -> None:
    """Runs COMMAND on emulated GPUs, with vLLM's CUDA wheel and this vllm-up on PATH."""
    if not environments.IS_SUPPORTED:
        raise click.ClickException(environments.UNSUPPORTED)
    line = with_models(command)
    if not environments.install(release):
        raise click.ClickException(f"vLLM {release} could not be installed")
    gpu, environment = cards.GPUS[card], environments.environment(release).resolve()
    ledger = ledger or Path(tempfile.mkdtemp(prefix="null-gpu-"))
    try:
        cards.plug(ledger, gpu, count)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ.update(cards.variables(environment, ledger), **LOCAL)

    core, pid, mounts = environment / "emulator/libnullgpu.so", os.getpid(), []
    if neighbour and not holders.hold(core, lambda: int(neighbour * GIB)):
        raise click.ClickException(f"the card has no room for a neighbour of {neighbour} GiB")
    if gpu.is_unified:
        if not holders.hold(core, lambda: holders.ram_of(pid)):
            raise click.ClickException("the board has no room for the command")
        mounts.append(shlex.join(["mount", "--bind", str(ledger / "meminfo"), "/proc/meminfo"]))
    if shm:
        mounts.append(shlex.join(["mount", "-t", "tmpfs", "-o", f"size={shm}", "shm", "/dev/shm"]))
    become(line, mounts)


if __name__ == "__main__":
    main(prog_name="scripts/null-gpu")

"""docs/several-models.md, word for word: an installed wheel and real vLLM, on a Spark."""

import pytest

from rigs.null_gpu.environments import NEWEST
from rigs.null_gpu.models import model_folder
from tests.gpu.guides import follow, steps_of
from tests.gpu.releases import on

pytestmark = [pytest.mark.real, pytest.mark.gpu, pytest.mark.install]

# vLLM takes a folder before the Hub's model of that name. Small ones load and compile sooner.
FOLDERS = {
    "Qwen/Qwen3-8B": "tiny-qwen",
    "meta-llama/Llama-3.1-8B-Instruct": "tiny",
    "meta-llama/Llama-3.2-1B-Instruct": "tiny",
}


@on(NEWEST)
def test_the_guide_can_be_followed(gpus, installed):
    for name, model in FOLDERS.items():
        (gpus.folder / name).parent.mkdir(exist_ok=True)
        (gpus.folder / name).symlink_to(model_folder(model))
    steps = steps_of("several-models.md")

    run = follow(gpus, steps, [installed("wheel")], gpus.folder, ("--card", "spark"))

    rows = [line.split() for line in run.stdout.splitlines() if line.startswith(tuple(FOLDERS))]
    assert [row[1] for row in rows] == ["ready"] * 3
    tokens = [[int(figure.replace(",", "")) for figure in row[3:5]] for row in rows]
    requests = {context: round(cache / context, 1) for context, cache in tokens}
    assert requests == {32768: 4, 16384: 2, 8192: 8}
    assert "answers: 2" in run.stdout.splitlines()

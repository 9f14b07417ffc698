"""AMD GPUs, from a made-up sysfs."""

from dataclasses import replace

import pytest

from rigs.hardware import GIB
from rigs.situations import situation
from vllm_up._machine.measure import measure
from vllm_up._policy.first import first_plan


def plug(root, cards):
    """Node 0 is the CPU. Render minors run against KFD's order, as they may."""
    files = {"sys/class/kfd/kfd/topology/nodes/0/properties": "cpu_cores_count 8\nsimd_count 0\n"}
    for index, card in enumerate(cards):
        minor, node = 140 - index, f"sys/class/kfd/kfd/topology/nodes/{index + 1}"
        card = {"total": 64, "used": index, "gtt": 256, "given": True, **card}
        own = card.get("own", card["total"]) * GIB
        files[f"{node}/properties"] = f"simd_count 4\ndrm_render_minor {minor}\nunique_id {minor}\n"
        files[f"{node}/properties"] += f"gfx_target_version {card.get('gfx', 90402)}\n"
        files[f"{node}/mem_banks/0/properties"] = f"size_in_bytes {own}\n"
        for name, size in (("vram_total", "total"), ("vram_used", "used"), ("gtt_total", "gtt")):
            files[f"sys/class/drm/renderD{minor}/device/mem_info_{name}"] = f"{card[size] * GIB}\n"
        if card["given"]:
            files[f"dev/dri/renderD{minor}"] = ""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("env", "used"),
    [
        ({}, [0, 1, 3]),
        ({"HIP_VISIBLE_DEVICES": "2,0"}, [3, 0]),
        ({"CUDA_VISIBLE_DEVICES": "1"}, [1]),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, [3]),
        ({"ROCR_VISIBLE_DEVICES": f"GPU-{139:016x}"}, [1]),
        ({"HIP_VISIBLE_DEVICES": "0,9,1"}, [0]),
    ],
)
def test_visibility_follows_the_containers_devices_and_rocms_variables(tmp_path, env, used):
    plug(tmp_path, [{}, {}, {"given": False}, {}])

    gpus = measure(env, gpus=True, build="0.19.0+rocm700", root=tmp_path).gpus

    assert [(gpu.total_bytes - gpu.free_bytes) // GIB for gpu in gpus] == used


def test_device_ids_choose_among_the_visible_cards(tmp_path):
    plug(tmp_path, [{}, {}, {}])

    gpus = measure({}, gpus=True, device_ids="2,0", build="0.35.0+rocm700", root=tmp_path).gpus

    assert [(gpu.total_bytes - gpu.free_bytes) // GIB for gpu in gpus] == [2, 0]


def test_a_busy_card_is_capped_where_no_retry_could_follow(tmp_path):
    plug(tmp_path, [{"used": 32}])
    machine = measure({}, gpus=True, build="0.19.0+rocm700", root=tmp_path)

    plan = first_plan(replace(situation("--up-attempts 1"), machine=machine))

    assert 0.45 < plan.flags["--gpu-memory-utilization"] < 0.5


@pytest.mark.parametrize(
    "card",
    [{"own": 8}, {"total": 1, "gtt": 60}, {"total": 96, "gtt": 15, "gfx": 110501}],
    ids=["partition", "apu", "apu-with-a-large-share"],
)
def test_a_figure_that_would_be_wrong_is_not_used(tmp_path, card):
    plug(tmp_path, [card])

    machine = measure({}, gpus=True, build="0.19.0+rocm700", root=tmp_path)

    assert machine.gpus[0].free_bytes is None
    assert "does not tell the free memory" in machine.warnings[0]

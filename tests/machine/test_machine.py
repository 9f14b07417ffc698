"""The probes: real nvidia-ml-py over the fake driver, and kernel files under a made-up root."""

import subprocess
import sys
from dataclasses import replace

import pytest

from rigs.hardware import A100, GIB, L4, MIB, SPARK, T4, Card
from rigs.simulation import uuid_of
from vllm_up._errors import ProbeError
from vllm_up._helper import ask
from vllm_up._machine.cgroup import read_cgroup
from vllm_up._machine.measure import measure
from vllm_up._machine.readings import Cgroup, Ram
from vllm_up._machine.vendors.nvidia import DRIVER_PROBE

BOTH = ("nvml", "cuda")
MIG = [
    replace(A100, kind="mig"),
    Card("MIG 2g.20gb", 19968, 0, (8, 0), used_gib=1, kind="slice", parent=0),
    Card("MIG 1g.10gb", 9728, 0, (8, 0), used_gib=2, kind="slice", parent=0),
]


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def probe(sim, monkeypatch):
    def probe(cards, drivers=BOTH, files=None, device_ids=None, **env):
        sim.plug(cards, drivers)
        write(sim.folder / "root", files or {})
        for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {**sim.env, **env}.items():
            monkeypatch.setenv(name, value)
        return measure(env, gpus=True, device_ids=device_ids, root=sim.folder / "root")

    return probe


def used(machine):
    return [round((gpu.total_bytes - gpu.free_bytes) / GIB) for gpu in machine.gpus]


def test_the_total_is_the_one_that_torch_prints(probe):
    (gpu,) = probe([A100.using(10)]).gpus

    assert (round(gpu.total_bytes / GIB, 2), round(gpu.free_bytes / GIB, 2)) == (79.15, 69.15)


def test_a_driver_without_the_v2_call_is_still_read(probe):
    (gpu,) = probe([replace(L4.using(5), kind="v1")]).gpus

    assert gpu.free_bytes == L4.using(5).free
    assert abs(gpu.total_bytes - L4.total) < 100 * MIB


@pytest.mark.parametrize(
    ("listed", "seen"),
    [
        ("2,1", [2, 1]),
        ("0,2,-1,1", [0, 2]),
        ("1gpu2,2x", [1, 2]),
        (" 1, 7", [1]),
        (f"{uuid_of(2)[:12]},{uuid_of(0)}", [2, 0]),
        ("0,0", []),
        ("", []),
    ],
)
def test_visibility_follows_cudas_rules(probe, listed, seen):
    machine = probe([L4.using(n) for n in range(3)], CUDA_VISIBLE_DEVICES=listed)

    assert used(machine) == seen
    assert bool(machine.warnings) == (not seen)


def test_device_ids_index_the_visible_gpus(probe):
    cards = [L4.using(n) for n in range(3)]

    assert used(probe(cards, device_ids="2,0")) == [2, 0]
    assert used(probe(cards, device_ids="0", CUDA_VISIBLE_DEVICES="1,2")) == [1]


def test_mixed_cards_are_in_cudas_order_or_come_with_a_warning(probe):
    cards = [T4.using(1), L4.using(2)]

    assert used(probe(cards, CUDA_VISIBLE_DEVICES="0")) == [2]
    assert used(probe(cards, CUDA_DEVICE_ORDER="PCI_BUS_ID")) == [1, 2]
    assert "PCI_BUS_ID" in probe(cards, drivers=("nvml",)).warnings[0]


@pytest.mark.parametrize("drivers", [BOTH, ("nvml",)])
def test_a_mig_slice_is_measured_instead_of_its_card(probe, drivers):
    assert probe(MIG, drivers).gpus[0].total_bytes == 19968 * MIB
    assert used(probe(MIG, drivers, CUDA_VISIBLE_DEVICES=uuid_of(2, "MIG"))) == [2]


def test_under_wsl_cudas_total_is_the_whole_card(probe):
    machine = probe([L4], files={"proc/sys/kernel/osrelease": "5.15.1-microsoft-standard-WSL2"})

    assert (machine.wsl, machine.gpus[0].total_bytes) == (True, 23034 * MIB)


@pytest.mark.parametrize(
    ("card", "integrated"),
    [
        (SPARK.card, True),
        (Card("NVIDIA GB10", 122000, 0, (12, 1)), True),
        (Card("A later board", 0, 0, (13, 1), kind="integrated"), True),
        (Card("NVIDIA GH200 480GB", 97871, 500, (9, 0)), False),
    ],
)
def test_what_counts_as_unified(probe, card, integrated):
    assert probe([card]).gpus[0].integrated is integrated


def test_a_jetson_is_known_without_any_driver_library(probe):
    assert probe([], drivers=(), files={"etc/nv_tegra_release": "# R36"}).gpus[0].integrated


def test_a_discrete_card_in_a_jetson_is_not_unified(probe):
    assert not probe([L4], files={"etc/nv_tegra_release": "# R36"}).gpus[0].integrated


def test_no_driver_is_a_warning(probe):
    machine = probe([])

    assert machine.gpus == ()
    assert "Driver Not Loaded" in machine.warnings[0]


def test_a_probe_that_hangs_is_given_up():
    with pytest.raises(ProbeError, match="no answer in"):
        ask(["sleep", "60"], timeout_s=0.1)


def test_only_allowed_numa_nodes_are_read(tmp_path):
    sizes = {"MemTotal": 100, "MemFree": 10, "Active(file)": 20, "Inactive(file)": 30}
    text = "".join(f"Node 1 {name}:   {kib} kB\n" for name, kib in sizes.items())
    nodes = {f"sys/devices/system/node/node{n}/meminfo": text for n in range(3)}
    write(tmp_path, {**nodes, "proc/self/status": "Mems_allowed_list:\t1-2\n"})

    assert measure({}, gpus=False, root=tmp_path).nodes == (Ram(102400, 10240, 61440),) * 2


@pytest.mark.parametrize(
    ("member", "files", "expected"),
    [
        (
            "0::/",
            {"memory.max": "100", "memory.current": "60", "memory.stat": "inactive_file 20"},
            Cgroup(100, 60, 20, at_top=True),
        ),
        (
            "0::/pod/box",
            {
                "pod/memory.max": "90",
                "pod/memory.current": "50",
                "pod/box/memory.max": "80",
                "pod/box/memory.current": "10",
            },
            Cgroup(90, 50, 0, at_top=False),
        ),
        (
            "4:memory:/docker/abc\n0::/",
            {"memory/memory.limit_in_bytes": "100\n", "memory/memory.usage_in_bytes": "5\n"},
            Cgroup(100, 5, 0, at_top=True),
        ),
        ("0::/", {"memory.max": "max", "memory.current": "60"}, None),
        (
            "4:memory:/",
            {
                "memory/memory.limit_in_bytes": str(2**63 - 4096),
                "memory/memory.usage_in_bytes": "5",
            },
            None,
        ),
    ],
)
def test_the_tightest_cgroup_limit_is_found(tmp_path, member, files, expected):
    write(tmp_path, {"proc/self/cgroup": member})
    write(tmp_path / "sys/fs/cgroup", files)

    assert read_cgroup(tmp_path) == expected


def test_the_drivers_probe_loads_nothing_else_of_the_launcher():
    """It runs before each start, and each second of one that is held back."""
    code = f"import sys, {DRIVER_PROBE}; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    ours = {name for name in loaded if name.startswith("vllm_up.")}
    assert {name for name in ours if not DRIVER_PROBE.startswith(name)} == {"vllm_up._units"}

"""What counts as a loss."""

import pytest

from rigs.hardware import LLAMA_8B
from rigs.paper import Neighbour, Paper
from vllm_up._logs.components import COMPONENTS
from vllm_up._policy.losses import cost_of, losses
from vllm_up._situation import Change, Plan


@pytest.mark.parametrize(
    ("setting", "old", "new", "cost"),
    [
        ("--max-model-len", 131072, 27072, "context"),
        ("--max-model-len", 131072, "auto", None),
        ("--max-model-len", 27072, None, None),
        ("--enforce-eager", False, True, "graphs"),
        ("--max-cudagraph-capture-size", 512, 64, "graphs"),
        ("--compilation-config", None, '{"cudagraph_mode":"PIECEWISE"}', "graphs"),
        ("-cc.cudagraph_mode", None, "PIECEWISE", "graphs"),
        ("-cc.pass_config.fuse_allreduce_rms", None, "false", "kernels"),
        ("--max-num-seqs", 256, 64, "concurrency"),
        ("--max-num-seqs", 64, 256, None),
        ("--max-num-batched-tokens", 8192, 2048, "concurrency"),
        ("--max-num-batched-tokens", None, 16384, None),
        ("--kv-cache-dtype", "auto", "fp8", "precision"),
        ("--dtype", "auto", "float16", "precision"),
        ("--moe-backend", None, "marlin", "precision"),
        ("--moe-backend", None, "triton", "kernels"),
        ("--no-enable-flashinfer-autotune", False, True, "kernels"),
        ("--language-model-only", False, True, "media"),
        ("NCCL_P2P_DISABLE", None, "1", "speed"),
        ("--gpu-memory-utilization", 0.9, 0.7, None),
        ("--kv-cache-memory-bytes", 9, 7, None),
        ("MAX_JOBS", None, "2", None),
        ("/dev/shm", "64 MiB", "8 GiB", None),
    ],
)
def test_the_cost_of_a_change(setting, old, new, cost):
    assert cost_of(Change(setting, old, new, "")) == cost


def test_every_component_that_is_turned_off_is_a_loss():
    switches = [each for component in COMPONENTS for each in component.switches]
    changes = [Change(it.setting, None, it.value, "") for it in switches if it.value and not it.key]

    assert changes
    assert all(map(cost_of, changes))


def test_a_cut_that_was_taken_back_is_no_loss():
    cut = Plan().with_flag("--max-num-seqs", 256, 64, "").with_flag("--max-num-seqs", 64, 32, "")

    assert [(each.old, each.new) for each in losses(cut)] == [(256, 32)]
    assert losses(cut.with_flag("--max-num-seqs", 32, 256, "")) == []
    assert losses(Plan(changes=cut.changes)) == []


def levels(launch):
    return {it.fields["setting"]: it.level for it in launch.notices if it.name == "change"}


def test_giving_up_spare_cache_is_no_warning():
    launch = Paper().launch(neighbour=Neighbour(6))

    assert levels(launch)["--gpu-memory-utilization"] == "info"
    assert launch.status.losses == []


def test_a_loss_that_is_remembered_is_a_warning_again():
    paper = Paper(model=LLAMA_8B)

    for launch in (paper.launch(), paper.launch()):
        assert levels(launch)["--max-model-len"] == "warning"
        assert launch.status.losses == ["--max-model-len"]
        assert launch.status.asked_tokens == 131072
        assert launch.status.context_tokens == launch.served["max_model_len"]

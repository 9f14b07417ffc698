"""`vllm-up plan`, and the forecast's advice in the main job, on the simulated machine."""

import base64
import json
import re
import sys

import pytest

from rigs.hardware import GIB, L4, LLAMA_8B
from rigs.hub import running_hub
from rigs.models import LLAMA, SNAPSHOT, printed_json, write_model
from rigs.process import free_port, wait_for

FIGURES = ("kv_bytes_per_gpu", "weights_bytes_per_gpu", "max_context", "fits")
TOKEN = "hf_" + "a1" * 16


@pytest.fixture
def sim(sim):
    sim.env["HF_HUB_OFFLINE"] = "1"
    return sim


@pytest.fixture
def model(sim):
    return write_model(sim.folder / "model")


@pytest.fixture
def hub(sim):
    with running_hub() as server:
        sim.env |= {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": server.url}
        yield server


def plan(sim, *words, **how):
    return printed_json(sim.launch("plan", "--json", *words, **how))


def plan_elsewhere(sim, *words, **how):
    return plan(sim, "--machine", SNAPSHOT, *words, **how)


def test_plan_starts_nothing_and_gives_what_the_main_job_then_runs(sim, model):
    sim.plug([L4.using(3)] * 2)
    sim.install("0.29.0", LLAMA_8B)
    sim.limit_shm("64m")
    sim.env |= {"VLLM_PORT": "tcp://10.0.0.1:80", "NCCL_CUMEM_HOST_ENABLE": "0"}
    line = ("vllm", "serve", model, "--port", str(sim.port), "-tp", "2", "--up-reserve", "1G")

    planned = plan(sim, *line)

    assert sim.records("starts") == []
    assert not sim.state.exists()
    run = sim.launch(*line)
    ready, start = run.ready(), sim.records("starts")[0]
    assert planned["argv"] == [str(sim.folder / "bin/vllm"), *start["argv"]]
    assert planned["env"] == ready["env"] != {}
    assert planned["unset"] == ["VLLM_PORT"]
    assert planned["changes"] == [
        {name: event[name] for name in ("setting", "from", "to", "reason")}
        for event in run.events("change")[: len(planned["changes"])]
    ]


def test_plan_takes_up_a_remembered_launch_as_the_main_job_does(sim, model):
    sim.install("0.11.0", LLAMA_8B)
    line = (model, "--port", str(sim.port))
    first = sim.launch(*line)
    assert first.ready()["attempt"] > 1
    wait_for(lambda: any('"worked"' in path.read_text() for path in sim.state.glob("*.json")))
    first.end()
    before = {path: path.stat().st_mtime_ns for path in sim.state.rglob("*")}

    planned = plan(sim, *line)

    assert planned["remembered"] == "worked"
    assert planned["forecast"]["context"] == sim.served["max_model_len"]
    assert plan(sim, *line, "--up-fresh")["remembered"] is None
    assert plan_elsewhere(sim, *line)["remembered"] is None
    assert sim.launch("plan", "--check", *line).wait() == 75
    assert {path: path.stat().st_mtime_ns for path in sim.state.rglob("*")} == before
    assert sim.launch(*line).ready()["attempt"] == 1
    assert planned["argv"][1:] == sim.records("starts")[-1]["argv"]


def test_weights_that_cannot_fit_are_a_warning_and_plan_then_knows_the_start_is_hopeless(sim):
    sim.install(model={**LLAMA_8B, "weights": 40 * GIB})
    line = (write_model(sim.folder / "large", weights_gib=40), "--port", str(sim.port))

    run = sim.launch(*line)

    assert run.wait() == 75
    assert "the weights need about 40.00 GiB" in run.events("warning")[0]["message"]
    assert run.stderr.index("the weights need") < run.stderr.index("starting vLLM")
    planned = plan(sim, *line)
    assert (planned["remembered"], planned["forecast"]["fits"]) == ("hopeless", False)
    assert planned["forecast"]["alternatives"][0]["value"] == 4


def test_a_start_asks_the_hub_nothing_and_cuts_only_after_a_failure(sim, model, hub):
    sim.install("0.20.0", model=LLAMA_8B)

    ready = sim.launch(model, "--port", str(sim.port)).ready()

    assert ready["attempt"] == 2
    assert f"--max-model-len={sim.served['max_model_len']}" in ready["flags"]
    assert 30000 < sim.served["max_model_len"] < 131072
    assert hub.asked == []


def test_a_start_without_a_local_config_imports_no_forecast(sim):
    sim.install()

    run = sim.start(sys.executable, "-X", "importtime", "-m", "vllm_up", *sim.line())

    run.ready()
    assert "vllm_up._memory.budget" in run.stderr
    assert "vllm_up._memory.forecast" not in run.stderr


def test_json_logs_load_no_console_library(sim):
    sim.install()
    (sim.folder / "site/rich.py").write_text("raise SystemExit('rich was imported')")

    assert sim.serve().ready()["attempt"] == 1


def test_plan_passes_the_shim(sim, model):
    sim.install()
    shim = sim.folder / "shim/vllm"
    shim.parent.mkdir()
    shim.symlink_to(sim.launcher)

    planned = plan(sim, str(shim), "serve", model)

    assert planned["argv"][:3] == [str(sim.folder / "bin/vllm"), "serve", model]


def test_a_disabled_launcher_plans_the_line_as_it_is(sim, model):
    planned = plan_elsewhere(sim, model, env={"VLLMUP_DISABLE": "1"})

    assert planned["argv"] == ["/usr/local/bin/vllm", "serve", model]
    assert "0.92 of GPU 0 (NVIDIA L4) is not free" in planned["forecast"]["verdict"]


def test_the_text_draws_each_gpu_and_says_what_would_fit(sim, model):
    words = ("--machine", SNAPSHOT, model, "-tp", "2", "--max-model-len", "128K")
    run = sim.launch("plan", *words, "--gpu-memory-utilization", "0.7", "--api-key", "open sesame")

    assert run.wait() == 0
    assert len(re.findall(r"\[r+W+O+K+\]K+\n", run.stdout)) == 2
    assert re.search(r"W weights +7.50 GiB\n.*\n +K KV cache +8.00 GiB", run.stdout)
    assert "verdict:  does not fit with 131072 tokens" in run.stdout
    for way in ("--max-model-len", "--tensor-parallel-size 4", "--kv-cache-dtype fp8"):
        assert way in run.stdout.partition("fits if:")[2]
    assert run.stdout.isascii()
    assert "sesame" not in run.output


def test_without_weights_only_a_sure_failure_is_a_verdict(sim):
    folder = write_model(sim.folder / "bare", LLAMA, weights_gib=0)

    def figures(*flags):
        forecast = plan_elsewhere(sim, folder, "--max-model-len", "8K", *flags)["forecast"]
        return [forecast[name] for name in FIGURES]

    assert figures() == [GIB, None, None, None]
    assert figures("--kv-cache-memory-bytes", "500M") == [GIB, None, None, False]


def test_a_malformed_config_gives_the_plan_and_unknown(sim):
    run = sim.launch(
        "plan",
        "--machine",
        SNAPSHOT,
        "--up-attempts=1",
        write_model(sim.folder / "bad", b'{"a": 1,}'),
    )

    assert (run.wait(), run.stderr) == (0, "")
    assert "--gpu-memory-utilization=0.818" in run.stdout
    assert re.search(r"verdict: +unknown.*\n.*config.json is not valid JSON", run.stdout)


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_the_hub_is_asked_for_config_and_sizes_alone_with_token_and_revision(sim, hub, lists_sizes):
    hub.token, hub.lists_sizes = TOKEN, lists_sizes

    planned = plan_elsewhere(sim, "org/model", "--revision", "short", env={"HF_TOKEN": TOKEN})

    assert [planned["forecast"][name] for name in FIGURES] == [GIB // 2, 15 * GIB, 4096, True]
    asked = [path for path in hub.asked if "org/model" in path]
    assert all("/short" in path for path in asked)
    assert [path for path in asked if "/resolve/" in path] == [
        "/org/model/resolve/short/config.json"
    ]
    assert not (sim.folder / "hf/hub").exists()
    assert TOKEN not in json.dumps(planned)


@pytest.mark.parametrize(
    ("trouble", "named"),
    [
        ("gated", "gated"),
        ("revision", "no such revision"),
        ("unreachable", "could not be reached"),
        ("offline", "HF_HUB_OFFLINE"),
        ("no scheme", "HF_ENDPOINT has to begin with"),
    ],
)
def test_without_the_hub_there_is_a_plan_but_no_forecast(sim, hub, trouble, named):
    hub.token = TOKEN if trouble == "gated" else None
    env = {
        "unreachable": {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"},
        "no scheme": {"HF_ENDPOINT": "127.0.0.1:1"},
        "offline": {"HF_HUB_OFFLINE": "1"},
    }.get(trouble)

    planned = plan_elsewhere(sim, "org/model", "--revision", "gone", "--up-attempts=1", env=env)

    assert planned["argv"][-1] == "--gpu-memory-utilization=0.818"
    assert [planned["forecast"][name] for name in FIGURES] == [None] * 4
    assert named in planned["forecast"]["notes"][0]
    assert bool(hub.asked) == (trouble in ("gated", "revision"))


def test_machines_that_cannot_be_compared_are_unknown_and_no_mistake(sim):
    run = sim.launch("plan", "--check", "--machine=all", "org/model", env={"HF_HUB_OFFLINE": "0"})

    assert run.wait() == 1
    assert "could not be reached" in run.events("error")[0]["message"]


def test_an_observed_line_is_planned_untouched(sim, model):
    sim.plug([L4.using(20), L4])
    sim.install("0.10.1")
    line = (model, "--up-allow=other-gpus", "--up-memory=20G")
    assert plan(sim, *line)["changes"]

    planned = plan(sim, *line, "--up-observe")

    assert (planned["argv"][2:], planned["changes"], planned["env"]) == ([str(model)], [], {})
    assert "untouched" in planned["forecast"]["notes"][-1]


def test_a_hub_that_never_answers_is_given_up(sim, hub):
    hub.hangs = True

    planned = plan_elsewhere(sim, "org/model", env={"HF_HUB_ETAG_TIMEOUT": "9999"})

    assert re.search("no answer in 6 s", planned["forecast"]["notes"][0])


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_the_saved_token_follows_a_redirect_only_within_the_hub(sim, hub, is_elsewhere):
    hub.token = TOKEN
    (sim.folder / "hf").mkdir(exist_ok=True)
    (sim.folder / "hf/token").write_text(f"{TOKEN}\n")
    with running_hub() as store:
        hub.redirects_to = store.url if is_elsewhere else ""

        planned = plan_elsewhere(sim, "org/model")

    assert planned["forecast"]["weights_bytes_per_gpu"] == 15 * GIB
    assert store.logins == ([None] if is_elsewhere else [])


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_login_in_the_endpoint_goes_to_that_origin_alone(sim, hub, is_elsewhere):
    env = {"HF_ENDPOINT": hub.url.replace("//", "//me:hush%2F@1@"), "HF_TOKEN": TOKEN}
    with running_hub() as store:
        hub.redirects_to = store.url if is_elsewhere else hub.url

        planned = plan_elsewhere(sim, "org/model", env=env)

    assert planned["forecast"]["weights_bytes_per_gpu"] == 15 * GIB
    assert set(hub.logins) == {f"Basic {base64.b64encode(b'me:hush/@1').decode()}"}
    assert store.logins == ([None] if is_elsewhere else [])


@pytest.mark.parametrize("password", ["hush", "hush[", "hush/1", "hush 1"])
def test_the_endpoints_password_is_never_printed(sim, hub, password):
    hub.token = TOKEN
    env = {"HF_ENDPOINT": hub.url.replace("//", f"//me:{password}@")}

    run = sim.launch("plan", "--machine=l4", "org/model", env=env)

    assert run.wait() == 0
    assert "no forecast" in run.stdout
    assert "hush" not in run.output


@pytest.mark.parametrize("kind", [pytest.param("wheel", marks=pytest.mark.install), "single file"])
def test_the_plain_install_plans_a_model_on_the_hub(sim, hub, request, kind):
    if kind == "wheel":
        program = [request.getfixturevalue("installed")(kind)]
    else:
        program = [sys.executable, "-S", request.getfixturevalue("single_file")]

    planned = printed_json(sim.start(*program, "plan", "--json", "--machine=h100", "org/model"))

    assert planned["forecast"]["weights_bytes_per_gpu"] == 15 * GIB


def test_an_idle_gpu_is_named_before_anything_that_costs(sim, model):
    sim.plug([L4.using(20), L4, L4, L4])
    sim.install("0.29.0", LLAMA_8B)

    short, long = plan(sim, model, "--max-model-len=8k"), plan(sim, model)

    (way,) = short["forecast"]["alternatives"]
    assert (way["setting"], way["value"], short["emptier_gpus"]) == (
        "CUDA_VISIBLE_DEVICES",
        "1",
        "1",
    )
    cut, spread, *_quantized = long["forecast"]["alternatives"]
    assert (cut["setting"], cut["also"]) == ("--max-model-len", {"CUDA_VISIBLE_DEVICES": "1"})
    assert (spread["value"], spread["also"]) == (2, {"CUDA_VISIBLE_DEVICES": "1,2"})
    for each in (cut, spread):
        followed = plan(sim, model, f"{each['setting']}={each['value']}", env=each["also"])
        assert followed["forecast"]["fits"] is True
    assert plan(sim, model, "--max-model-len=8k", "--up-allow=other-gpus")["forecast"]["fits"]


def test_no_more_gpus_are_proposed_where_the_one_here_would_do_if_idle(sim, model):
    sim.plug([L4.using(20)])
    sim.install("0.29.0", LLAMA_8B)

    forecast = plan(sim, model, "--max-model-len=8k")["forecast"]

    assert forecast["alternatives"] == []
    assert "would fit if others held no memory" in forecast["notes"][0]


def test_the_verdict_says_that_the_context_is_not_cut_to_where_answers_change(sim):
    rope = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 100_000}
    sim.plug([L4])
    sim.install("0.29.0", LLAMA_8B)
    line = ("plan", write_model(sim.folder / "model", LLAMA | rope), "--max-model-len=131072")

    refused, allowed = sim.launch(*line), sim.launch(*line, "--up-min-context=4096")

    assert (refused.wait(), allowed.wait()) == (0, 0)
    assert "answers differently at 100000 tokens or below" in " ".join(refused.stdout.split())
    assert "the launcher would" in " ".join(allowed.stdout.split())

"""A mistyped command or variable is answered at once, and no line that vLLM serves is refused."""

import re

import pytest

from rigs.installs import ROOT
from vllm_up._commands.slips import answer_slip, warn_of_variables
from vllm_up._errors import UsageError
from vllm_up._request.options import as_variables, read_options, split_options

TEXT = {"VLLMUP_LOG_FORMAT": "text"}


class Heard(list):
    warn = list.append


def warnings(**env):
    warn_of_variables(env, heard := Heard())
    return heard


def answered(words, env):
    answer_slip(words, env, heard := Heard())
    return heard


@pytest.fixture
def env(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"HF_HUB_CACHE": str(tmp_path / "hub")}


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("stauts", "status"),
        ("Status --json", "status"),
        ("stauts --model org/m", "status"),
        ("--status", "status"),
        ("paln org/m", "plan"),
        ("paln --machine h100 org/m", "plan"),
        ("paln org/m --config c.yaml", "plan"),
        ("serv org/m", "serve"),
        ("start org/m", "serve"),
        ("vlm serve org/m", "vllm"),
        ("rnu -- python3 batch.py", "run"),
        ("docter", "doctor"),
        ("hlep", "help"),
        ("version", "--version"),
        ("--verison", "--version"),
        ("-V", "--version"),
        ("bench serve", "vllm bench"),
    ],
)
def test_a_slip_is_answered_with_the_nearest_command(env, line, meant):
    with pytest.raises(UsageError, match=f"did you mean `vllm-up {meant}`"):
        answered(line.split(), env)


@pytest.mark.parametrize(
    "line",
    [
        *("", "gpt2", "t5-small", "distilgpt2", "ctrl", "bert-base-uncased", "org/status"),
        *("plan-7b", "status.gguf", "--model stauts", "--runner pooling", "--headless"),
    ],
)
def test_what_vllm_may_serve_is_not_refused(env, line):
    assert answered(line.split(), env) == []


@pytest.mark.parametrize("folder", ["stauts", "hub/models--stauts"])
def test_a_model_on_this_machine_may_have_any_name(env, tmp_path, folder):
    (tmp_path / folder).mkdir(parents=True)

    assert answered(["stauts"], env) == []


@pytest.mark.parametrize("flags", ["--config c.yaml", "--hf_config_path x", "--download-d=/models"])
def test_one_whose_files_are_elsewhere_gets_only_a_warning(env, flags):
    (warning,) = answered(["stauts", *flags.split()], env)

    assert "`vllm-up status`" in warning


@pytest.mark.parametrize("name", ["HF_ENDPOINT", "VLLM_USE_MODELSCOPE", "VLLM_MODEL_REDIRECT_PATH"])
def test_so_does_one_on_another_hub_unless_a_second_model_follows(env, name):
    assert len(answered(["plans"], {**env, name: "1"})) == 1
    with pytest.raises(UsageError):
        answered(["plans", "org/m"], {**env, name: "1"})


def test_a_slip_is_one_line_that_says_how_to_serve_that_name(sim):
    sim.install()

    run = sim.launch("--up-fresh", "stauts", env={**TEXT, "HF_ENDPOINT": ""})

    assert run.wait() == 2
    (line,) = run.output.splitlines()
    assert "`vllm-up status`" in line
    assert line.endswith("`vllm-up serve stauts`")
    assert sim.records("starts") == []


@pytest.mark.parametrize(
    ("words", "env"),
    [("serve stauts", {}), ("help", {}), ("version", {}), ("stauts", {"VLLMUP_OBSERVE": "1"})],
)
def test_a_model_that_is_named_like_a_command_is_served(sim, words, env):
    sim.install()
    for name in ("help", "version"):
        (sim.folder / name).mkdir()

    sim.launch(*words.split(), f"--port={sim.port}", env=env).ready()

    assert sim.records("starts")[0]["argv"][:2] == ["serve", words.split()[-1]]


@pytest.mark.parametrize("name", ["stauts", "help"])
def test_a_program_that_is_named_like_a_command_is_run(sim, name):
    sim.script(name, "print('mine')")

    run = sim.launch(name)

    assert (run.wait(), run.output) == (0, "mine\n")


@pytest.mark.parametrize(
    ("words", "code", "shown"),
    [
        ("help", 0, "--up-observe"),
        ("help serve", 0, "--up-requests N"),
        ("help plan", 0, "--machine"),
        ("help completion", 0, "~/.bashrc"),
        ("help stauts", 2, "`vllm-up help status`"),
        ("help me", 2, "see `vllm-up help`"),
    ],
)
def test_help_is_a_command(sim, words, code, shown):
    run = sim.launch(*words.split())

    assert run.wait() == code
    assert shown in run.output


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("VLLMUP_KEPP", "VLLMUP_KEEP?"),
        ("vllmup_keep", "VLLMUP_KEEP?"),
        ("VLLM_UP_KEEP", "VLLMUP_KEEP?"),
        ("VLLMUP_DISABLED", "VLLMUP_DISABLE?"),
        ("VLLMUP_MINCONTEXT", "VLLMUP_MIN_CONTEXT?"),
        ("VLLMUP_TOKEN", "lists them"),
    ],
)
def test_an_unknown_variable_gets_the_nearest_and_its_value_is_not_shown(name, hint):
    (warning,) = warnings(**{name: "s3cret"})

    assert warning.startswith(name)
    assert warning.endswith(hint)
    assert "s3cret" not in warning


def test_no_variable_that_the_launcher_or_its_images_set_gets_a_warning():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("docker/**/*.yaml"), ROOT / "Dockerfile"]
    names = {name for path in files for name in re.findall(r"VLLMUP_[A-Z_]+", path.read_text())}

    assert len(names) > 10
    assert warnings(**dict.fromkeys(names, "1")) == []


@pytest.mark.parametrize("service", ["VLLMUP", "VLLM_UP", "VLLMUP_STATUS", "VLLM_UP_STATUS"])
def test_nor_does_one_of_a_service_in_kubernetes(service):
    ends = ["SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_80_TCP", "PORT_80_TCP_ADDR"]
    env = {f"{service}_{end}": "80" for end in ends} | {f"{service}_PORT": "tcp://127.0.0.1:80"}

    assert warnings(**env) == []


def test_nor_does_an_empty_one_or_one_of_the_users_own():
    assert warnings(VLLMUP_KEPP="", VLLM_UP_IMAGE="mine", VLLM_UPLOAD="1") == []


@pytest.mark.parametrize("before", ["", "run --", "env"])
def test_the_launch_goes_on_after_one_warning_however_many_launchers_it_has(sim, before):
    sim.install()

    run = sim.launch(*before.split(), *sim.line(), env={"VLLMUP_KEPP": "context"})

    run.ready()
    assert run.stderr.count("VLLMUP_KEPP") == 1


def test_observe_and_requests_reach_a_launcher_further_in():
    given, rest = split_options(["--up-observe", "M", "--up-requests", "4"])

    options = read_options((), as_variables(given, {}))

    assert (rest, options.observe, options.requests) == (("M",), True, 4)

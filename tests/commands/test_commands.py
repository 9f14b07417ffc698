"""The command line, as users type it."""

import sys

import pytest

from rigs.hardware import L4, LLAMA_8B
from rigs.process import wait_for

MODULE = "vllm.entrypoints.openai.api_server"
TEXT = {"VLLMUP_LOG_FORMAT": "text"}


@pytest.mark.parametrize(
    ("version", "typed", "received"),
    [
        ("0.19.0", "M", "serve M"),
        ("0.19.0", "serve M", "serve M"),
        ("0.19.0", "--model M", "serve --model M"),
        ("0.19.0", "", "serve"),
        ("0.19.0", "vllm serve M", "serve M"),
        ("0.19.0", "-- vllm serve M", "serve M"),
        ("0.19.0", "vllm serve vllm serve M", "serve M"),
        ("0.19.0", "bin/vllm serve M", "serve M"),
        ("0.19.0", "--up-attempts 2 vllm serve --up-keep=shm M", "serve M"),
        ("0.19.0", f"python3 -m {MODULE} --model=M", "--model=M"),
        ("0.19.0", f"{sys.executable} -u -m {MODULE} --model M", "--model M"),
        ("0.11.0", "--dtype auto --model M", "serve M --dtype auto"),
        ("0.3.2", "M", "--model M"),
    ],
)
def test_every_form_of_the_line_starts_the_server(sim, version, typed, received):
    sim.install(version)

    sim.launch(*typed.split(), f"--port={sim.port}").ready()

    assert sim.records("starts")[0]["argv"] == [*received.split(), f"--port={sim.port}"]


def test_words_reach_vllm_byte_for_byte_with_overrides_after_them(sim):
    sim.plug([L4.using(9)])
    sim.install()
    words = ["--hf_overrides", '{"a": "$(id) \\u00e9\n\udcff"}', "--dtype", "", "--gpu-mem=.95"]

    (flag,) = sim.serve(*words).ready()["flags"]

    assert sim.records("starts")[-1]["argv"] == [*sim.line()[1:], *words, flag]


def test_a_config_file_is_read_and_overridden_but_never_edited(sim):
    sim.install(model=LLAMA_8B)
    config = sim.folder / "serve.yaml"
    text = f"\ufeffmodel: M\r\nport: {sim.port}\r\ngpu_memory_utilization: 0.85\r\n".encode()
    config.write_bytes(text)

    (flag,) = sim.launch("--config", "serve.yaml").ready()["flags"]

    assert flag.startswith("--max-model-len=")
    assert config.read_bytes() == text


def test_the_flags_that_worked_work_without_the_launcher(sim):
    sim.plug([L4.using(3)])
    sim.install(model=LLAMA_8B)
    run = sim.serve(env=TEXT)
    line = wait_for(lambda: [line for line in run.stderr.splitlines() if "that worked" in line])[0]
    assert "--gpu-memory-utilization: 0.9 -> 0.785 (vLLM saw 18.58 GiB of 22.05 GiB" in run.stderr
    run.end()
    sim.forget()

    sim.start("sh", "-c", f"exec {' '.join(sim.line())} {line.rpartition(': ')[2]}")

    wait_for(lambda: sim.records("ready"))


@pytest.mark.parametrize(
    ("words", "env", "named"),
    [
        ("M --up-atempts 3", {}, "did you mean --up-attempts?"),
        ("M --up-attempts 0", {}, "--up-attempts must be"),
        ("M --up-attempts", {}, "needs a value"),
        ("M --up-keep contxt", {}, "'contxt'"),
        ("M --up-reserve 4", {}, "with a unit"),
        ("M", {"VLLMUP_MIN_CONTEXT": "lots\nof it"}, "VLLMUP_MIN_CONTEXT"),
        ("M", {"VLLMUP_DISABLE": "maybe"}, "VLLMUP_DISABLE"),
        ("run --up-log-format=xml -- true", {}, "text or json"),
        ("run", {}, "COMMAND"),
        ("status --jsno", {}, "--jsno"),
        ("doctor --jsno", {}, "--jsno"),
        ("plan", {}, "needs a line"),
    ],
)
def test_a_mistake_in_our_options_is_one_line_and_exit_2(sim, words, env, named):
    sim.install()

    run = sim.launch(*words.split(), env={**TEXT, **env})

    assert run.wait() == 2
    (line,) = run.output.splitlines()
    assert named in line
    assert sim.records("starts") == []


def test_another_program_replaces_the_launcher_untouched(sim):
    show = 'echo $$ "$@"; grep SigIgn /proc/self/status; env | sort'
    env = {"LANG": "C", "VLLMUP_ATTEMPTS": "nonsense"}
    plain = sim.start("sh", "-c", show, "-", "--up-keep", env=env)
    run = sim.launch("sh", "-c", show, "-", "--up-keep", env=env)

    assert run.wait() == plain.wait() == 0
    assert run.stdout == plain.stdout.replace(str(plain.pid), str(run.pid), 1)
    assert run.stderr == ""


@pytest.mark.parametrize(
    ("words", "env", "received"),
    [
        ("vllm bench serve", {}, "bench serve"),
        ("serve --help", {}, "serve --help"),
        ("M --help=all", {}, "serve M --help=all"),
        ("M --up-attempts 2 -tp 2", {"VLLMUP_DISABLE": "1"}, "serve M -tp 2"),
    ],
)
def test_vllm_replaces_the_launcher_where_there_is_nothing_to_supervise(sim, words, env, received):
    sim.script("vllm", "import os, sys; print(os.getpid(), *sys.argv[1:])")

    run = sim.launch(*words.split(), env=env)

    assert run.wait() == 0
    assert run.output == f"{run.pid} {received}\n"


def test_a_bare_help_is_ours(sim):
    run = sim.launch("--help")

    assert run.wait() == 0
    assert "--up-min-context" in run.stdout
    assert "VLLMUP_MIN_CONTEXT" in run.stdout


@pytest.mark.parametrize(
    ("words", "code"),
    [("M", 127), ("/no/vllm serve M", 127), ("run -- no-such", 127), ("run -- ./gpus", 126)],
)
def test_a_program_that_cannot_be_run_exits_as_in_a_shell(sim, words, code):
    run = sim.launch(*words.split(), f"--port={sim.port}", env={"PYTHONPATH": "", "PATH": "bin"})

    assert run.wait() == code
    assert run.events()[-1]["exit_code"] == code
    assert "Traceback" not in run.output


def test_a_vllm_that_is_the_launcher_itself_is_passed_over(sim):
    sim.install()
    (sim.folder / "shim").mkdir()
    (sim.folder / "shim/vllm").symlink_to(sim.launcher)

    run = sim.serve(env={"PATH": f"{sim.folder}/shim:{sim.env['PATH']}"})

    run.ready()
    assert len(run.events("measured")) == 1


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_no_secret_is_printed_or_stored(sim, log_format):
    sim.install()
    secrets = ["flag-secret-1", "second-secret", "env-secret-3", "file-secret-4", "url-secret-5"]
    (sim.folder / "c.yaml").write_text(f"hf-token: {secrets[3]}\n")
    sim.script("vllm", f"raise ValueError('bad: {' '.join(secrets[:4])} s3://me:{secrets[4]}@h')")

    run = sim.serve(
        *("--api_key", *secrets[:2], "--config", "c.yaml", "--up-log-format", log_format),
        env={"HF_TOKEN": secrets[2]},
    )

    assert run.wait() == 1
    ours = [line for line in run.stderr.splitlines() if line.startswith(("vllm-up:", '{"event"'))]
    ours += [path.read_text() for path in (sim.folder / "tmp").iterdir()]
    assert "bad: *** *** *** *** s3://***@h" in "".join(ours)
    assert not any(secret in line for secret in secrets for line in ours)


def test_the_launch_needs_nowhere_to_write(sim):
    sim.install()
    sim.limit_shm("64m,ro")

    run = sim.serve(env={"HF_HOME": "", "TMPDIR": "/proc/nowhere", "HOME": "/proc/nowhere"})

    run.ready()
    warnings = " ".join(event["message"] for event in run.events("warning"))
    assert "this start is not remembered" in warnings
    assert "`vllm-up status` will fail" in warnings

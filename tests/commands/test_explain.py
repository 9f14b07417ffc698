"""`vllm-up explain`, on logs as people have them."""

import gzip
import html
import json
import re
import subprocess
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigs.hardware import A100, LLAMA_8B
from rigs.logs import CASES, REAL, REPORTS, real, traceback
from rigs.paper import Paper
from vllm_up._commands import explain as explanation
from vllm_up._logs.causes import RULES
from vllm_up._logs.lines import Lines
from vllm_up._logs.saved import read_starts
from vllm_up._situation import Cause

DECIDABLE = [case for case in CASES if case["decidable"]]
BY_ID = {case["id"]: case["log"] for case in CASES}


def explain(log):
    data = log if isinstance(log, bytes) else log.encode()
    return explanation.explain(read_starts([data], RULES))


def each_line(change):
    return lambda log: "\n".join(change(n, line) for n, line in enumerate(log.splitlines()))


def stamp(number):
    return f"2026-01-02T03:{number // 60 % 60:02}:{number % 60:02}.123456789Z"


def wrapped(width):
    return each_line(lambda _, line: "\n".join(textwrap.wrap(line, width)))


def cut_at(width):
    return each_line(
        lambda _, line: "\n".join(line[at : at + width] for at in range(0, len(line), width))
    )


FORMS = {
    "as it is": str,
    "docker logs -t": each_line(lambda n, line: f"{stamp(n)} {line}"),
    "compose": each_line(lambda _, line: f"vllm-1  | {line}"),
    "kubectl": each_line(lambda n, line: f"[pod/llm-7d9/vllm] {stamp(n)} {line}"),
    "CRI": each_line(lambda n, line: f"{stamp(n)} stderr F {line}"),
    "Ray": each_line(lambda _, line: f"\x1b[36m(Actor pid=12, ip=192.0.2.1)\x1b[0m {line}"),
    "journal": each_line(lambda _, line: f"Jan 02 03:04:05 gpu1 vllm[123]: {line}"),
    "Docker's JSON": each_line(lambda n, line: json.dumps({"log": f"{line}\n", "time": stamp(n)})),
    "a platform's JSON": each_line(lambda _, line: json.dumps({"level": "INFO", "body": line})),
    "colours": lambda log: log.replace("Error", "\x1b[1;31mError\x1b[0m"),
    "CRLF": lambda log: log.replace("\n", "\r\n"),
    "BOM": lambda log: log.encode("utf-8-sig"),
    "UTF-16": lambda log: log.encode("utf-16"),
    "PowerShell's": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda log: f"\ufeff{log}".encode("utf-16-be"),
    "a stray byte": lambda log: b"\xe9" + log.encode().replace(b"Error: ", b"Error: \xff"),
    "colours without their escapes": lambda log: log.replace("Error", "[1;31mError[0m"),
    "HTML": html.escape,
    "smart quotes": lambda log: log.replace("'", "\u2019").replace('"', "\u201d"),
    "wrapped at spaces": wrapped(72),
    "wrapped at 57": cut_at(57),
    "wrapped at 120": cut_at(120),
    "wrapped under compose": lambda log: FORMS["compose"](cut_at(80)(log)),
    "from a web page": lambda log: FORMS["wrapped under compose"](log).replace(" ", "\xa0"),
    "escaped newlines": json.dumps,
    "twice": lambda log: f"{log}\n{log}",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_log_gives_its_cause_and_figures_in_every_form(form):
    for case in DECIDABLE:
        found = explain(FORMS[form](case["log"]))
        numbers = case["numbers"] if case["cause"] else {}
        assert (case["id"], found.cause) == (case["id"], case["cause"])
        assert {name: found.figures.get(name) for name in numbers} == numbers, case["id"]
    assert {name: explain(FORMS[form](real(name))).cause for name in REAL} == REAL


@pytest.mark.parametrize("form", ["CRLF", "BOM", "PowerShell's", "UTF-16, big-endian"])
def test_the_way_a_log_was_saved_changes_nothing_in_the_explanation(form):
    for log in [*BY_ID.values(), *map(wrapped(72), BY_ID.values())]:
        assert explain(FORMS[form](log)) == explain(log)


def test_utf_16_without_a_bom_is_not_taken_for_a_log():
    found = explain(real("0.35.0-kv-too-small").encode("utf-16-le"))

    assert found.cause is None
    assert "nothing here shows a start of vLLM" in found.advice


def test_escaped_newlines_are_undone_in_a_message_but_not_in_a_prompt():
    error = traceback("vllm/a.py", "load_model", "torch.OutOfMemoryError: CUDA out of memory.")
    request = f"INFO 01-02 03:04:05 [logger.py:1] Received request 1: prompt: {error!r}"

    assert explain(f"level=error msg={error!r}").cause == "oom_weights"
    assert explain(request).cause is None


def test_a_url_in_the_evidence_stays_as_it_is():
    error = "ValueError: no answer from s3://models/a?x=1&region=eu&copy=2"

    assert explain(traceback("vllm/a.py", "f", error)).evidence == (error,)


def test_the_journals_list_of_bytes_is_read():
    line = b"\x1b[1;36m(EngineCore pid=7)\x1b[0m RuntimeError: No CUDA GPUs are available"

    assert explain(json.dumps({"MESSAGE": list(line)})).cause == "driver"


# Its log is that of `wsl-marlin-resident`, where memory did run out.
UNDECIDABLE = "wsl-repack-expandable"


@pytest.mark.parametrize("form", FORMS)
def test_every_report_gets_one_of_its_causes_in_every_form(form):
    found = {row["id"]: explain(FORMS[form](row["log"])).cause for row in REPORTS}

    wrong = {
        row["id"]: found[row["id"]] for row in REPORTS if found[row["id"]] not in row["causes"]
    }
    assert wrong == {UNDECIDABLE: "oom_unknown"}


@pytest.mark.parametrize("row", [row for row in REPORTS if row["cure"]], ids=lambda row: row["id"])
def test_the_advice_for_a_report_holds_its_cure(row):
    settings = [*(arg.partition("=")[0] for arg in row["cure"]["args"]), *row["cure"]["env"]]

    assert [name for name in settings if name not in explain(row["log"]).advice] == []


@pytest.mark.parametrize(
    ("version", "error", "advice"),
    [
        ("", "unrecognized arguments: --swap-space 4", "removed in vLLM 0.18; take it out"),
        ("0.19.0", "unrecognized arguments: --task=embed", "0.13; pass --runner"),
        ("0.19.0", "unrecognized arguments: --disable_log_requests", "--enable-log-requests"),
        ("", "unrecognized arguments: --tensor-paralel-size 2", "mean --tensor-parallel-size?"),
        ("0.9.2", "unrecognized arguments: --moe-backend marlin", "needs vLLM 0.17 or later"),
        ("", "unrecognized arguments: --moe-backend marlin", "needs vLLM 0.17 or later"),
        ("", "unrecognized arguments: --zzz", "has no --zzz; take it out"),
        (
            "",
            "argument --dtype: invalid choice: 'bflot16' (choose from 'auto', 'bfloat16', 'half')",
            "write bfloat16 in place of bflot16",
        ),
    ],
)
def test_a_refused_flag_gets_its_history_or_its_neighbour(version, error, advice):
    banner = f"vLLM API server version {version}\n" * bool(version)

    assert advice in explain(f"{banner}vllm: error: {error}").advice


def test_the_advice_suits_the_place():
    by_id = {row["id"]: row["log"] for row in REPORTS}

    assert "nvidia-smi" not in explain(by_id["xpu-oom-kv-alloc"]).advice
    assert "`--mem`" in explain("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0").advice
    assert "RAM" not in explain(by_id["attr-rmsnormgated"]).advice


def test_a_long_message_is_cut_after_a_sentence_and_its_own_cure_is_kept():
    error = f"ValueError: The window is odd. {'That is not even. ' * 40}Set VLLM_WINDOW=2 to go on."

    found = explain(traceback("vllm/v1/worker/a.py", "check", error))

    assert len(found.evidence[0]) <= 300
    assert found.evidence[0].endswith("even.")
    assert "VLLM_WINDOW=2" in found.advice


def test_newest_line_first_gives_the_same_causes():
    logs = [*((c["log"], c["cause"]) for c in DECIDABLE), *((real(n), c) for n, c in REAL.items())]
    logs.append((real("0.35.0-shm-64m") + real("0.35.0-kv-too-small"), "kv_too_small"))

    for log, cause in logs:
        assert explain("\n".join(reversed(log.splitlines()))).cause == cause, log


def test_of_several_starts_the_last_that_ended_counts():
    first, second, healthy = map(real, ("0.35.0-shm-64m", "0.35.0-kv-too-small", "0.35.0-healthy"))
    unfinished = healthy[: healthy.index("Model loading took")]

    assert explain(first + second).attempts == ("shm", "kv_too_small")
    assert explain(first + second + unfinished).cause == "kv_too_small"
    assert explain(first + second + healthy).cause is None
    assert explain(healthy + first).cause == "shm"


def test_a_healthy_log_is_no_failure_wherever_it_is_cut_off():
    lines = real("0.35.0-healthy").split("\n")

    assert {explain("\n".join(lines[:end])).cause for end in range(len(lines))} == {None}


def test_the_errors_of_single_requests_are_no_failure():
    request = "ERROR 01-02 03:04:05 [chat.py:1] ValidationError: 1 validation error for Request\n"
    log = real("0.35.0-healthy").partition("startup complete.\n")

    assert explain(log[0] + log[1] + request).cause is None


def test_the_generic_tail_alone_says_so_and_how_to_get_the_rest():
    for name in ("tail-mac-one-line", "tail-rocm-leaked-shm", "tail-a100-084"):
        found = explain(BY_ID[name])
        assert found.cause == "other"
        assert "only the generic tail" in found.advice
        assert "docker logs" in found.advice


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("free-24g-097", "--gpu-memory-utilization=0.923"),
        ("free-spark-receding", "vm.drop_caches=3"),
        ("kv-kaito-1m", "--max-model-len=683744"),
        ("kv-arc-wrapped-10mib", "--max-model-len=98624"),
        ("profile-sampler-ray-dp", "--max-num-seqs=256"),
        ("changed-xpu-equal", "upgrade vLLM"),
        ("mamba-h200-glm", "--max-num-seqs=587"),
        ("hostoom-spark-jit", "MAX_JOBS=4"),
        ("compile-spark-gpustack-ptxas", "TRITON_PTXAS_PATH="),
        ("dtype-spark-kv-bf16", "--kv-cache-dtype=auto"),
        ("dtype-p40-bf16", "--dtype=float16"),
        ("shm-fail-fast-worker-queue", "57 MiB free; add --shm-size=1g"),
        ("other-nccl-buffsize-not-shm", "NCCL_BUFFSIZE"),
        ("p2p-custom-allreduce", "--disable-custom-all-reduce"),
        ("context-qwen72b", "--max-model-len=32768"),
        ("layout-6-gpus", "--tensor-parallel-size=4"),
        ("port-tcpstore", "another --port does not help"),
        ("other-wsl2-uva", "VLLM_WSL2_ENABLE_PIN_MEMORY=1"),
        ("other-orin-no-nvml", "Jetson"),
    ],
)
def test_the_advice_has_the_logs_own_numbers_and_the_known_cure(name, advice):
    assert advice in explain(BY_ID[name]).advice


FRAGMENTS = [line for case in CASES for line in case["log"].splitlines()]


@given(
    st.lists(st.sampled_from(FRAGMENTS) | st.text(), max_size=12),
    st.sampled_from("0179-."),
    st.binary(),
)
def test_no_mixture_of_lines_breaks_the_reader(lines, digit, junk):
    found = explain("\n".join(lines).replace("2", digit).encode() + junk)

    assert found.cause in (None, *Cause)
    assert found.advice
    assert found.evidence or found.cause is None


def run(launcher, *words, **how):
    return subprocess.run([launcher, "explain", *words], capture_output=True, **how)


def test_the_command_reads_stdin_and_prints_json(launcher):
    done = run(launcher, "--json", "-", input=real("0.35.0-kv-too-small").encode())

    found = json.loads(done.stdout)
    assert (done.returncode, found["cause"], found["attempts"]) == (
        0,
        "kv_too_small",
        ["kv_too_small"],
    )
    assert found["figures"]["estimated_max_len"] == 2048
    assert found["evidence"][0] in real("0.35.0-kv-too-small")
    assert "--max-model-len=2016, a little under the 2048" in found["advice"]


def test_the_evidence_shows_no_secret_and_cannot_drive_the_terminal(launcher):
    log = b"vllm: error: unrecognized arguments: --api_key sk-1234 \x07\xc2\x9b2J hf_" + b"a" * 30

    text = run(launcher, "-", input=log).stdout.decode()

    assert "(bad_args)" in text
    assert not any(part in text for part in ("sk-1234", "hf_a", "\x07", "\x9b"))


@pytest.mark.parametrize(
    ("name", "why"), [("missing", "No such"), (".", "directory"), ("log.gz", "zcat")]
)
def test_a_file_that_cannot_be_read_is_one_line(launcher, tmp_path, name, why):
    (tmp_path / "log.gz").write_bytes(gzip.compress(b"log"))

    done = run(launcher, name, cwd=tmp_path, text=True)

    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert why in done.stderr


def test_a_closed_stdin_is_one_line(launcher):
    done = subprocess.run(["sh", "-c", '"$0" explain - <&-', launcher], capture_output=True)

    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1)
    assert b"stdin is closed" in done.stderr


def test_a_json_record_does_not_swell_by_its_own_fields():
    record = json.dumps({"process": 10**4000, "message": "a\n" * 1000}).encode()

    assert len(Lines().feed(record + b"\n")) < len(record)


@pytest.mark.parametrize(
    "filler", [b"x" * 1000, b"INFO: 200 OK for request 1234\n" * 33], ids=["one line", "lines"]
)
def test_120_mb_are_read_to_the_end_in_under_100_mib(launcher, filler):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([launcher, "explain", "-"], **pipes) as process:
        for _ in range(120):
            process.stdin.write(filler * 1000)
        process.stdin.flush()
        with Path(f"/proc/{process.pid}/status").open() as status:
            peak_kib = int(status.read().partition("VmHWM:")[2].split()[0])
        output = process.communicate(b" No CUDA GPUs are available")[0]

    assert b"(driver)" in output
    assert peak_kib < 100 * 1024


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_log_of_the_launcher_itself_is_explained_as_the_launcher_did(sim, log_format):
    sim.plug([A100, A100])
    sim.limit_shm("8g")
    sim.install(model={**LLAMA_8B, "token_bytes": 1 << 22}, p2p="hangs")
    flags = (
        "-tp",
        "2",
        "--up-stall-timeout=0.5",
        "--up-keep=context",
        f"--up-log-format={log_format}",
    )
    launch = sim.serve(*flags, stderr=subprocess.STDOUT)
    assert launch.wait() == 75

    found = explain(launch.stdout)

    assert found.attempts == ("p2p", "kv_too_small")
    assert found.figures["estimated_max_len"] > 0


def test_the_advice_for_a_thor_leaves_the_host_its_reserve():
    refusal = (
        "ValueError: Free memory on device cuda:0 (80.29/122.82 GiB) on startup is less than "
        "desired GPU memory utilization (0.8, 98.26 GiB)."
    )

    fraction = float(re.search(r"utilization=([\d.]+)", explain(refusal).advice)[1])

    assert 0.1 * 122.82 <= 80.29 - fraction * 122.82 < 0.15 * 122.82


@pytest.mark.parametrize("version", ["0.6.6", "0.19.0", "0.30.0"])
def test_the_advised_length_is_the_one_that_a_retry_takes(version):
    paper, line = Paper(version, LLAMA_8B), "--gpu-memory-utilization 0.88"

    advice = explain(paper.start(line.split()).log).advice

    assert f"--max-model-len={paper.launch(line).served['max_model_len']}," in advice

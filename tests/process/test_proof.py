"""What counts as proof of a hang, round by round, against a server that answers as it is told."""

import email
import io
import json
import os
import subprocess
import threading
import wave
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rigs.process import wait_for
from vllm_up._process.progress import Progress, Sign
from vllm_up._process.stall import Processes
from vllm_up._request.request import Endpoint
from vllm_up._situation.watch import Watch

TIMEOUT_S = 3
NEVER = "no answer"
CHOICES = (200, {"choices": [{"text": "a"}]})
COMPLETIONS, HEALTH = "/v1/completions", "/health_generate"
OLD = Watch(
    endpoint=None,
    master_port=None,
    timeout_s=TIMEOUT_S,
    has_health_route=False,
    no_gauges=None,
    may_block=None,
    may_change_weights=False,
    is_stage=None,
    counts_cpu=False,
    outlives_engine=False,
)
NEW = replace(OLD, has_health_route=True)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.asked.append((path, self.headers, body))
        answer = server.answers.get(path, (200, server.metrics()) if path == "/metrics" else None)
        if answer == NEVER:
            self.rfile.read(1)
            server.hung_up.append(path)
            return
        status, content = answer or (404, "")
        self.send_response(status)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.asked, self.hung_up, self.now, self.progress = [], [], 0, None
        self.answers = {"/v1/models": (200, {"data": [{"id": "m"}]}), "/health": (200, "")}
        # Each engine's steps, and its running and waiting requests.
        self.engines = [[7, 0, 0]]

    def metrics(self):
        names = ("iteration_tokens_total_count", "num_requests_running", "num_requests_waiting")
        return "".join(
            f'vllm:{name}{{engine="{rank}"}} {value}.0\n'
            for rank, values in enumerate(self.engines)
            for name, value in zip(names, values, strict=True)
        )

    def watch(self, watch):
        watch = replace(watch, endpoint=Endpoint("127.0.0.1", self.server_port))
        self.progress = Progress(watch, "key", lambda: self.now)

    def rounds(self, count, stopped=()):
        """The sign of the last. Six rounds make a timeout."""
        for _ in range(count):
            self.now += TIMEOUT_S / 6
            sign = self.progress.look(frozenset(stopped))
        return sign

    def count(self, path):
        return sum(each[0] == path for each in self.asked)

    def handle_error(self, *_):
        pass


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.progress.drop_question()
        server.shutdown()


def unhealthy(reason, error=""):
    return 503, {"reason": reason, "error": error}


def test_an_idle_engine_is_woken_once_in_a_timeout(server):
    server.watch(NEW)
    server.answers[HEALTH] = (200, "")

    assert server.rounds(19) is Sign.NONE
    assert 2 <= server.count(HEALTH) <= 3


def test_an_idle_engine_of_an_old_release_is_sent_no_request(server):
    server.watch(OLD)

    assert server.rounds(19) is Sign.NONE
    assert {each[0] for each in server.asked} == {"/metrics"}


@pytest.mark.parametrize(("watch", "path"), [(OLD, COMPLETIONS), (NEW, HEALTH)])
def test_a_gauge_that_stays_above_zero_is_disproved_once_in_a_timeout(server, watch, path):
    server.watch(watch)
    server.engines[0][2], server.answers[path] = 1, CHOICES

    server.rounds(19)

    wait_for(lambda: server.rounds(1) is Sign.NONE)
    assert 2 <= server.count(path) <= 1 + server.now // TIMEOUT_S
    assert {headers["Authorization"] for _path, headers, _body in server.asked} == {"Bearer key"}


@pytest.mark.parametrize(
    ("watch", "path", "sign"),
    [(OLD, COMPLETIONS, Sign.NO_STEPS), (NEW, HEALTH, Sign.PROBE_TIMEOUT)],
)
def test_a_question_that_stays_unanswered_is_proof(server, watch, path, sign):
    server.watch(watch)
    server.engines[0][1], server.answers[path] = 1, NEVER

    assert server.rounds(8) is sign
    wait_for(lambda: server.count(path) == 1)


def test_a_request_that_only_queues_is_no_proof_and_is_withdrawn(server):
    server.watch(OLD)
    server.engines[0][1], server.answers[COMPLETIONS] = 4, NEVER
    server.rounds(2)
    wait_for(lambda: server.count(COMPLETIONS))

    server.engines[0][2] = 1

    assert server.rounds(1) is Sign.NONE
    wait_for(lambda: server.hung_up == [COMPLETIONS])


def test_nor_is_one_that_may_be_queueing_while_the_counters_are_refused(server):
    server.watch(OLD)
    server.engines[0][1], server.answers[COMPLETIONS] = 4, NEVER
    server.rounds(2)
    wait_for(lambda: server.count(COMPLETIONS))

    server.answers["/metrics"] = (429, "")

    assert server.rounds(2) is Sign.NONE


def test_nor_is_one_that_a_paused_server_holds_back(server):
    server.watch(OLD)
    server.engines[0][1], server.answers[COMPLETIONS] = 4, NEVER
    assert server.rounds(3) is Sign.NO_STEPS

    server.answers["/is_paused"] = (200, {"is_paused": True})

    assert server.rounds(1) is Sign.NONE


def test_with_data_parallelism_the_engine_that_stands_still_is_asked(server):
    server.watch(OLD)
    server.engines, server.answers[COMPLETIONS] = [[7, 1, 0], [7, 1, 0]], NEVER
    for _ in range(4):
        server.engines[0][0] += 1
        sign = server.rounds(1)

    assert sign is Sign.NO_STEPS
    (headers,) = wait_for(lambda: [each[1] for each in server.asked if each[0] == COMPLETIONS])
    assert headers["X-data-parallel-rank"] == "1"


@pytest.mark.parametrize("path", ["/v1/embeddings", "/pooling", "/v1/audio/transcriptions"])
def test_a_model_that_does_not_generate_is_asked_by_its_own_route(server, path):
    server.watch(OLD)
    server.engines[0][1], server.answers[path] = 1, NEVER
    server.answers[COMPLETIONS] = (200, {"error": {"message": "no Completions API"}})

    assert server.rounds(3) is Sign.NO_STEPS

    ((headers, body),) = wait_for(lambda: [each[1:] for each in server.asked if each[0] == path])
    if "audio" in path:
        head = f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode()
        model, sound = email.message_from_bytes(head + body).get_payload()
        with wave.open(io.BytesIO(sound.get_payload(decode=True))) as file:
            assert (model.get_payload(), file.getnframes()) == ("m", 1600)


@pytest.mark.parametrize(
    "watch",
    [
        replace(OLD, is_stage="--kv-transfer-config"),
        replace(OLD, no_gauges="they are stale"),
        replace(NEW, may_block="--profiler-config"),
        replace(NEW, may_block="VLLM_SERVER_DEV_MODE", may_change_weights=True),
    ],
    ids=["stage", "stale", "profiler", "weights"],
)
def test_where_no_question_is_safe_or_telling_none_is_asked_and_nothing_proved(server, watch):
    server.watch(watch)
    server.engines[0][1] = 1
    server.answers |= {COMPLETIONS: NEVER, HEALTH: NEVER}

    server.rounds(13)

    wait_for(lambda: server.rounds(1) is Sign.NONE)
    assert {each[0] for each in server.asked} <= {"/metrics"}


@pytest.mark.parametrize(("answer", "sign"), [(NEVER, Sign.STOPPED_PROCESS), (CHOICES, Sign.NONE)])
def test_a_stopped_process_needs_proof_too_and_no_model_is_run_on_changing_weights(
    server, answer, sign
):
    server.watch(replace(NEW, may_block="VLLM_SERVER_DEV_MODE", may_change_weights=True))
    server.answers["/is_sleeping"] = answer

    wait_for(lambda: server.rounds(2, stopped=[1]) is sign and server.count("/is_sleeping"))

    assert {each[0] for each in server.asked} == {"/metrics", "/is_sleeping"}


@pytest.mark.parametrize(
    ("request_gets", "sign"),
    [((500, ""), Sign.PROBE_FAILED), (NEVER, Sign.PROBE_FAILED), (CHOICES, Sign.NONE)],
)
def test_a_dummy_step_that_raises_counts_unless_a_real_one_works(server, request_gets, sign):
    server.watch(NEW)
    server.answers[HEALTH] = unhealthy("probe_failed", "CUDA error: unspecified launch failure")
    server.answers[COMPLETIONS] = request_gets

    wait_for(lambda: server.rounds(1) is sign and server.count(COMPLETIONS))


def test_workers_without_a_dummy_step_are_asked_again_only_when_work_waits(server):
    server.watch(NEW)
    server.answers[HEALTH] = unhealthy("probe_failed", "Worker does not implement probe_forward")
    server.rounds(19)
    assert (server.rounds(1), server.count(HEALTH)) == (Sign.NONE, 1)

    server.engines[0][1], server.answers[HEALTH] = 1, NEVER

    assert server.rounds(3) is Sign.PROBE_TIMEOUT


@pytest.mark.parametrize("status", [401, 429])
@pytest.mark.parametrize(
    ("watch", "path", "sign"),
    [(OLD, COMPLETIONS, Sign.NO_STEPS), (NEW, HEALTH, Sign.PROBE_TIMEOUT)],
)
def test_a_refusal_proves_nothing_and_blinds_for_no_longer_than_it_lasts(
    server, status, watch, path, sign
):
    server.watch(watch)
    server.engines[0][1], server.answers[path] = 1, (status, "")
    wait_for(lambda: server.rounds(1) is Sign.NONE and server.count(path) > 1)

    server.answers[path] = NEVER

    assert server.rounds(3) is sign


def test_metrics_that_are_slow_are_no_silent_server(server):
    server.watch(OLD)
    server.answers["/metrics"] = NEVER
    assert server.rounds(1) is Sign.NONE

    server.answers["/health"] = NEVER

    assert server.rounds(1) is Sign.NO_ANSWER


def test_without_dev_mode_a_stopped_process_is_proved_by_the_usual_call(server):
    server.watch(replace(NEW, may_block="--enable-sleep-mode", may_change_weights=True))
    server.answers[HEALTH] = NEVER

    wait_for(lambda: server.count(HEALTH) or server.rounds(1, stopped=[1]) is None)

    assert server.rounds(1, stopped=[1]) is Sign.STOPPED_PROCESS


def test_a_failed_dummy_step_is_no_proof_while_real_requests_are_turned_away(server):
    server.watch(NEW)
    server.answers |= {HEALTH: unhealthy("probe_failed", "KeyError"), COMPLETIONS: (429, "")}
    wait_for(lambda: server.count(COMPLETIONS) or server.rounds(1) is None)

    wait_for(lambda: server.rounds(1) is Sign.NONE)


def test_a_drain_is_not_judged_by_reads_that_the_rust_front_end_does_not_make():
    with subprocess.Popen(["vllm-rs"], executable="cat", stdin=subprocess.PIPE) as frontend:
        members = {os.getpid()}
        processes = Processes(os.getpid(), lambda: members)
        processes.find()
        assert processes.read_by_servers()

        members.add(frontend.pid)
        wait_for(lambda: processes.find() or processes.read_by_servers() is None)

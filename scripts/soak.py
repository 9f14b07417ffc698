"""Holds real vLLM on the CPU under the watchdog, through all that could raise a false alarm."""

import contextlib
import itertools
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from rigs.docker import Docker, run_options
from rigs.process import children_of, fetch, free_port, get, wait_for
from rigs.real import (
    ENV,
    FLAGS,
    HUB,
    MODEL,
    START_TIMEOUT_S,
    VOLUMES,
    answer,
    derive_real_base,
    from_hub,
)

CLIENTS, PROMPT_TOKENS = 4, 1500
# The cache holds fewer tokens than the clients send, so requests wait and are preempted.
LINE = ("--kv-cache-memory-bytes=200M", "--max-model-len=2048")


class Soak:
    def __init__(self, docker: Docker, image: str, hang_timeout_s: float) -> None:
        self.docker, self.port, self.rest_s = docker, free_port(), hang_timeout_s * 1.5
        env = {**ENV, **HUB}
        words = (image, *from_hub(), "--port", self.port, *FLAGS, *LINE)
        timeout = f"--up-hang-timeout={hang_timeout_s}"
        # Under an init, since PID 1 cannot stop itself.
        self.container = docker("run", "-d", "--init", *run_options(env, VOLUMES), *words, timeout)
        self.answered = 0
        wait_for(lambda: self.events("ready") or self.events("gave_up"), START_TIMEOUT_S, every_s=1)

    def events(self, name: str) -> list[dict]:
        return self.docker.events(self.container, name)

    def run(self, seconds: float) -> list[dict]:
        """Gives the alarms. Each rest lasts longer than the hang timeout."""
        self.rest("idle", lambda: None, lambda: None)
        counted = self._counted_requests()
        self.rest("idle again", lambda: None, lambda: None)
        assert self._counted_requests() == counted, "the watchdog's questions were counted"
        with self._load():
            self.rest("docker pause", self._teller("pause"), self._teller("unpause"))
            self.rest("Ctrl-Z", *(self._signaller(n) for n in (signal.SIGTSTP, signal.SIGCONT)))
            print(f"saturated for {seconds:.0f} s", file=sys.stderr)
            time.sleep(seconds)
        assert "Paris" in answer(self.port)
        return self.events("hang_suspected") + self.events("engine_died")

    def rest(self, name: str, begin: Callable[[], object], end: Callable[[], object]) -> None:
        print(f"{name} for {self.rest_s:.0f} s", file=sys.stderr)
        begin()
        time.sleep(self.rest_s)
        end()

    @contextlib.contextmanager
    def _load(self) -> Iterator[None]:
        numbers, is_on = itertools.count(), True

        def client() -> None:
            while is_on:
                first = next(numbers)
                prompt = [(first * 31 + at * 7) % 40_000 + 10 for at in range(PROMPT_TOKENS)]
                body = {"model": MODEL, "prompt": prompt, "max_tokens": 8}
                fetch(self.port, "/v1/completions", body, timeout_s=3600)
                self.answered += 1

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client) for _ in range(CLIENTS)]
            try:
                yield
            finally:
                is_on = False
        for done in clients:
            done.result()

    def _counted_requests(self) -> list[str]:
        lines = get(self.port, "/metrics")[1].split("\n")
        return [
            line for line in lines if line.startswith(("http_requests_total", "vllm:request_succ"))
        ]

    def _teller(self, verb: str) -> Callable[[], object]:
        return lambda: self.docker(verb, self.container)

    def _signaller(self, number: int) -> Callable[[], object]:
        init = self.docker.inspect(self.container)["State"]["Pid"]
        return lambda: os.kill(children_of(init)[0], number)


@click.command(help=__doc__)
@click.option("--minutes", type=click.FloatRange(0), default=60, help="At saturation.")
@click.option("--hang-timeout", type=click.FloatRange(1), default=30, help="The launcher's.")
def main(minutes: float, hang_timeout: float) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Docker(Path(folder))) as docker,
    ):
        docker.open()
        try:
            image = docker.build_product("vllm-up-test/soak", derive_real_base(docker))
            soak = Soak(docker, image, hang_timeout)
            alarms = soak.run(minutes * 60)
        finally:
            docker.remove_containers()
    print(f"{soak.answered} requests answered, {len(alarms)} false alarms", *alarms, sep="\n")
    sys.exit(bool(alarms))


if __name__ == "__main__":
    main()

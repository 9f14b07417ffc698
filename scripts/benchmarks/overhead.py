"""What the launcher itself costs, in front of engines that do next to nothing."""

import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rigs.hardware import LLAMA_8B
from rigs.installs import ROOT
from rigs.process import children_of, titled
from rigs.simulation import Simulation, build_driver
from scripts.benchmarks.timing import Row, Timed, cpu_s, ratios, spread

PAIRS = 31
ROUNDS = 5
LINES = 1_000_000
IDLE_S = 30
# Prints a million lines of vLLM's kind at each SIGUSR1, and begins to serve at SIGUSR2.
FLOOD = f"""\
import http.server, signal, sys, threading
wanted = [signal.SIGUSR1, signal.SIGUSR2]
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
line = (
    "(APIServer pid=7) INFO 01-02 03:04:05 [loggers.py:257] Engine 000: Avg prompt throughput: "
    "%d.0 tokens/s, Running: 3 reqs, GPU KV cache usage: 12.5%%\\n"
)
print("listening for signals", flush=True)
while True:
    if signal.sigwait(wanted) == signal.SIGUSR2:
        address = ("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1]))
        server = http.server.HTTPServer(address, http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        continue
    for thousand in range({LINES} // 1000):
        sys.stdout.write("".join(line % (thousand + step) for step in range(1000)))
    print("flooded", flush=True)
"""


def measure(launcher: str, folder: Path) -> Iterator[Row]:
    sim = Simulation(folder, build_driver(folder / "driver"), launcher)
    del sim.env["VLLMUP_LOG_FORMAT"]
    yield _between_attempts(sim)
    yield from _delay(sim)
    yield from _while_running(sim)


def _between_attempts(sim: Simulation) -> Row:
    sim.install(model=LLAMA_8B, wind_down_s=600)
    gaps = []
    for _ in range(ROUNDS):
        with Timed([sim.launcher, *sim.line("--up-fresh")], sim.env) as run:
            gaps.append(run.seen_s("attempt 2 of") - run.seen_s("failed to start"))
    name = "From a certain failure to the next spawn, with a wind-down of 600 s"
    return name, spread(gaps, " s")


def _delay(sim: Simulation) -> Iterator[Row]:
    """To the engine's first statement, so both sides include the engine's own interpreter."""
    subprocess.run(
        [ROOT / "scripts/build-single-file", sim.folder], check=True, capture_output=True
    )
    bare = sim.folder / "bare"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    engine = sim.folder / "bin/vllm"
    engine.write_text(
        f"#!{bare}/bin/python\nimport time\nprint('spawned', flush=True)\ntime.sleep(60)"
    )
    env = {**sim.env, "PATH": f"{engine.parent}:{bare}/bin"}
    starts = {
        "direct": [str(engine)],
        "installed": [sim.launcher],
        "single file": [str(sim.folder / "vllm-up")],
    }
    times: dict[str, list[float]] = {name: [] for name in starts}
    for _ in range(PAIRS):
        for name, program in starts.items():
            with Timed([*program, *sim.line()], env) as run:
                times[name].append(run.seen_s("spawned") * 1000)
    direct = times.pop("direct")
    for name, ours in times.items():
        found = ratios(ours, direct)
        against = f"{statistics.median(ours):.0f} ms against {statistics.median(direct):.0f}"
        result = f"{spread(found, 'x', 1)}: {against}"
        yield f"Delay before the engine runs, {name}", result


def _while_running(sim: Simulation) -> Iterator[Row]:
    sim.script("vllm", FLOOD)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sim.launcher, *sim.line()], env=sim.env, cwd=sim.folder, **pipes) as run:

        def read_until(text: bytes) -> None:
            tail = b""
            while text not in tail:
                if not (data := run.stdout.read1(1 << 20)):
                    raise RuntimeError(f"the launcher ended after {tail!r}")
                tail = tail[-100:] + data

        def flood() -> float:
            began = time.monotonic()
            run.send_signal(signal.SIGUSR1)
            read_until(b"flooded")
            return LINES / (time.monotonic() - began)

        try:
            read_until(b"listening for signals")
            rates = {"starting": [flood() for _ in range(ROUNDS)]}
            run.send_signal(signal.SIGUSR2)
            read_until(b"ready on")
            ours = [run.pid, *titled(children_of(run.pid), b"keeper")]
            before = list(map(_resident_mib, ours))
            rates["serving"] = [flood() for _ in range(ROUNDS)]
            after = list(map(_resident_mib, ours))
            before_s = sum(map(cpu_s, ours))
            time.sleep(IDLE_S)
            percent = (sum(map(cpu_s, ours)) - before_s) / IDLE_S * 100
        finally:
            run.terminate()
    yield (
        f"Memory while serving, before and after {ROUNDS} million lines",
        f"{sum(before):.1f} and {sum(after):.1f} MiB, of which the keeper has {after[1]:.1f}",
    )
    yield "CPU while idle", f"{percent:.3f}% of a core"
    for state, found in rates.items():
        yield f"Log lines a second, while {state}", spread(found, "", 0)


def _resident_mib(pid: int) -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024

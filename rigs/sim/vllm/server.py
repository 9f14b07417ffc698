"""The API server: binds first, listens only when its core is up, and exits 0 if the core dies."""

import contextlib
import errno
import io
import json
import os
import signal
import socket
import ssl
import sys
import threading
import time
import traceback

from .core import Core
from .routes import Handler
from .serving import Client, run_core
from .world import real_world

WORLD = real_world()
RELEASE, log, record = WORLD.release, WORLD.log, WORLD.record


def serve(args):
    if "://" in os.environ.get("VLLM_PORT", ""):
        raise ValueError(f"VLLM_PORT '{os.environ['VLLM_PORT']}' appears to be a URI.")
    WORLD.spend("import_s")
    if args.headless or args.api_server_count == 0:
        # Workers for an engine on another node: no server, and no word that they are done.
        record("ready", **Core(args, WORLD).start())
        signal.signal(signal.SIGTERM, _drain_workers)
        time.sleep(3600)
    listener = _bind(args)
    engine = Core(args, WORLD)
    if WORLD["ignores_sigterm_while_loading"]:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # The oldest releases are one process.
    core, facts, channel = (None, engine.start(), None) if RELEASE < (0, 6) else _start_core(engine)
    # Not an Event: a handler that took its lock could interrupt the holder.
    stops = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _frame: stops.append(number))
    # From here on a stop ends the core too, which would otherwise keep the port.
    record("ready", **facts, pid=os.getpid(), core=core)
    log(f"Supported tasks: {['embed' if args.runner == 'pooling' else 'generate']}")
    listener.listen()
    client = Client(channel, WORLD)
    server = (args, facts, client, WORLD)
    threading.Thread(target=_accept, args=(listener, args, server), daemon=True).start()
    print("INFO:     Application startup complete.", file=sys.stderr, flush=True)
    while not stops:
        if core and os.waitpid(core, os.WNOHANG)[0]:
            log("EngineDeadError: EngineCore encountered an issue.", "ERROR")
            return
        time.sleep(0.05)
    if WORLD["waits_for_requests"]:
        # As with uvicorn, it takes no new connection meanwhile.
        listener.shutdown(socket.SHUT_RDWR)
        while client.running or client.sending:
            time.sleep(0.05)
    time.sleep(WORLD["drain_s"])
    record("drained", core_alive=bool(core) and not os.waitpid(core, os.WNOHANG)[0])
    if core:
        os.kill(core, signal.SIGKILL)


def _drain_workers(*_):
    time.sleep(WORLD["drain_s"])
    record("drained")
    sys.exit()


def _bind(args):
    listener = socket.socket(socket.AF_UNIX if args.uds else socket.AF_INET)
    if not args.uds:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, (0, 7, 3) <= RELEASE < (0, 25))
    listener.bind(args.uds or ("127.0.0.1", args.port))
    return listener


def _start_core(engine):
    """Nothing ties the core to this process, as in vLLM."""
    read_fd, write_fd = os.pipe()
    ours, theirs = socket.socketpair()
    if (core := os.fork()) == 0:
        ours.close()
        record("cores", pid=os.getpid())
        try:
            os.write(write_fd, json.dumps(engine.start()).encode())
        except Exception:  # noqa: BLE001
            for line in ["EngineCore failed to start.", *traceback.format_exc().splitlines()]:
                log(line, "ERROR")
            time.sleep(WORLD["wind_down_s"])
            os._exit(1)
        run_core(engine, theirs.makefile("rw"))
    os.close(write_fd)
    theirs.close()
    if not (facts := os.read(read_fd, 4096)):
        code = os.waitstatus_to_exitcode(os.waitpid(core, 0)[1])
        failed = f"Failed core proc(s): {{'EngineCore': {code}}}"
        raise RuntimeError(f"Engine core initialization failed. See root cause above. {failed}")
    return core, json.loads(facts), _open_channel(ours)


def _open_channel(connection):
    """By read and write, which the kernel counts, as it does those with which ZeroMQ wakes vLLM."""
    fd = connection.detach()
    pair = io.BufferedRWPair(io.FileIO(fd, "r"), io.FileIO(os.dup(fd), "w"))
    return io.TextIOWrapper(pair)


def _accept(listener, args, server):
    def answer(connection):
        with connection, contextlib.suppress(OSError):
            Handler(connection, ("", 0), server)

    if args.ssl_certfile:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(args.ssl_certfile, args.ssl_keyfile)
        listener = tls.wrap_socket(listener, server_side=True)
    while True:
        try:
            threading.Thread(target=answer, args=listener.accept()[:1], daemon=True).start()
        except OSError as error:
            if error.errno == errno.EINVAL:
                return

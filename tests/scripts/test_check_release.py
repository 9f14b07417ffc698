"""scripts/check-release notices each kind of change, in a tiny wheel that stands in for vLLM's."""

import os
import subprocess
import sys
import textwrap
import zipfile

import pytest

from rigs.installs import ROOT
from scripts.check_release.__main__ import main
from scripts.check_release.flags import launcher_variables
from scripts.check_release.subject import show
from vllm_up._engine.features import NEW_FLAGS, NEWEST_RELEASE
from vllm_up._request import grammar

NEWEST = show(NEWEST_RELEASE)
ARGUMENTS = "engine/arg_utils.py"
RING = "distributed/device_communicators/shm_broadcast.py"
EXECUTOR = "v1/executor/multiproc_executor.py"
WORKER = "v1/worker/gpu_worker.py"
CHECKS = "v1/worker/utils.py"
CORE = "v1/engine/core.py"

# The launcher expects the newest release to be without these.
DROPPED = (grammar.SWAP_SPACE, grammar.GRAPH_SIZES, "--help")
TAKES = {
    **dict.fromkeys(grammar._SWITCHES, ', action="store_true"'),
    grammar.MAX_MODEL_LEN: ", type=human_readable_int_or_auto",
    grammar.DTYPE: ', choices=["auto", "float16"]',
    grammar.KV_CACHE_DTYPE: ', **cache_kwargs["cache_dtype"]',
}


def declaration(flag):
    aliases = {**grammar._SHORT, "--device-memory-utilization": grammar.UTILIZATION}
    spellings = [flag, *(alias for alias, name in aliases.items() if name == flag)]
    return f"p.add_argument({', '.join(map(repr, spellings))}{TAKES.get(flag, '')})\n"


FLAGS = dict.fromkeys((*grammar._SWITCHES, *grammar._VALUED, "--config", *NEW_FLAGS.values()))
# Without these a build is taken for 0.34, which has no route for the watchdog.
DATING_FLAGS = "".join(declaration(flag) for new, flag in NEW_FLAGS.items() if new >= (0, 35))
SOURCES = {
    ARGUMENTS: """
        def human_readable_int_or_auto(text):
            return -1 if text == "auto" else int(text)
        default_max_num_batched_tokens = {Use.SERVER: 2048}
        default_max_num_seqs = {Use.SERVER: 256}
    """,
    "config/cache.py": """
        Formats = Literal["auto", "fp8"]
        class CacheConfig:
            cache_dtype: Formats = "auto"
            gpu_memory_utilization: float = 0.92
            def fraction(self):
                if self.enable_extensible_kv_cache:
                    return 1.0
    """,
    "envs.py": """
        VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS: bool = True
        VLLM_MQ_MAX_CHUNK_BYTES_MB: int = 16
    """,
    "entrypoints/openai/api_server.py": 'app.get("/health")',
    "plugins/__init__.py": 'GROUP = "vllm.general_plugins"',
    "utils/mem_utils.py": "free_memory = psutil.virtual_memory().available",
    "v1/worker/cpu_worker.py": "size = ram * gpu_memory_utilization",
    "v1/worker/extensible_kv_cache.py": "",
    "v1/worker/worker_base.py": "load_general_plugins()",
    "v1/engine/core.py": """
        load_general_plugins()
        logger.exception("EngineCore failed to start")
        def plan_kv_cache(vllm_config, available_memory): ...
        class EngineCore:
            def _initialize_kv_caches(self): ...
            def collective_rpc(self, method="update_max_model_len"): ...
    """,
    WORKER: """
        from .utils import request_memory
        requested = request_memory(snapshot, config)
        def capture_model():
            logger.info("Available KV cache memory: %.2f GiB", available)
            return enable_extensible_kv_cache or VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS
    """,
    CHECKS: """
        def request_memory(init_snapshot, cache_config): ...
        if free_memory < requested:
            raise ValueError(
                f"Free memory on device {device} ({free:.2f}/{total:.2f} GiB) on startup "
                f"is less than wanted ({util}, {requested:.2f} GiB)"
            )
    """,
    RING: """
        class ShmRingBuffer:
            def __init__(self, n_reader, max_chunk_bytes, max_chunks, name=None):
                check_shm_free_space(max_chunk_bytes * max_chunks)
            def handle(self):
                return self.max_chunk_bytes
        class MessageQueue:
            def __init__(self, readers, max_chunk_bytes=24 * 1024 * 1024, max_chunks=10):
                pass
            def enqueue(self, data):
                if len(data) >= self.buffer.max_chunk_bytes:
                    self.socket.send(data)
    """,
    EXECUTOR: """
        size = envs.VLLM_MQ_MAX_CHUNK_BYTES_MB * MIB
        broadcast = MessageQueue(2, max_chunk_bytes=size)
        response = MessageQueue(1)
    """,
    "distributed/parallel_state.py": "mq_broadcaster = make(group, 1 << 22, 6)",
    "__init__.py": 'open("ran", "w")',
}
SOURCES = {path: textwrap.dedent(text) for path, text in SOURCES.items()}
SOURCES[ARGUMENTS] += "".join(declaration(flag) for flag in FLAGS if flag not in DROPPED)
SOURCES["envs.py"] += "".join(f'os.getenv("{name}")\n' for name in launcher_variables())
# It has all that these look for, but only a few of the messages and frames.
WHOLE = ["flags", "variables", "memory", "batches", "queues", "dating"]
ONLY_WHOLE = [f"--only={area}" for area in WHOLE]


def build(folder, sources=SOURCES, version=NEWEST):
    path = folder / f"vllm-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in sources.items():
            wheel.writestr(f"vllm/{name}", text)
        info = f"vllm-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
    return str(path)


@pytest.mark.parametrize("version", [NEWEST, "0.99.0", "1.0.0", "0.1.dev123+gabc", "26.5"])
def test_a_wheel_in_which_nothing_moved_passes_under_any_number(tmp_path, capsys, version):
    code = main([build(tmp_path, version=version), *ONLY_WHOLE])

    report = capsys.readouterr().out
    assert report.endswith(" assumptions hold, 0 moved\n")
    assert (f"held to {NEWEST}" in report) == (version != NEWEST)
    assert code == 0


# By check: the file, the text to replace in it, what with, and what is then reported.
CHANGES = {
    "flags": [
        (ARGUMENTS, "'--enforce-eager'", "'--eager'", "--enforce-eager is gone"),
        (ARGUMENTS, "'--uds'", "'--socket'", "--uds is gone"),
        (ARGUMENTS, "'--uds'", "'--swap-space'", "--swap-space is here"),
        (ARGUMENTS, "'--uds'", "'--max-model'", "takes --max-model for --max-model-len"),
        (ARGUMENTS, ', action="store_true"', "", "--enforce-eager now needs a value"),
        (ARGUMENTS, "'--port'", "'--port', action='store_true'", "--port now takes no value"),
        (ARGUMENTS, ", '-tp'", "", "-tp no longer stands for --tensor-parallel-size"),
        (ARGUMENTS, "type=human_readable_int_or_auto", "type=int", "no longer takes `auto`"),
        (ARGUMENTS, "_int_or_auto", "_int_too", "misses that there is `auto`"),
        (ARGUMENTS, '"float16"', '"half"', "--dtype takes auto, half, but not float16"),
        ("config/cache.py", '"fp8"', '"e4m3"', "takes auto, e4m3, but not fp8"),
        ("entrypoints/openai/api_server.py", "/health", "/ping", "the route /health is gone"),
    ],
    "variables": [("envs.py", '"VLLM_PLUGINS"', '"PLUGINS"', "VLLM_PLUGINS is no longer read")],
    "messages": [
        (CHECKS, "on device", "of device", "nearest is 'ValueError: Free memory of device"),
        (
            CHECKS,
            "{free:.2f}/{total:.2f}",
            "{total:.2f}/{free:.2f}",
            "free_gib is read from `total",
        ),
        (CHECKS, "{requested:.2f} GiB", "{requested} bytes", "needed_gib is no longer read"),
        (CHECKS, "raise ValueError", "logger.warning", "no message matches `Free memory on"),
        (CHECKS, "Free memory", "Too large swap space", "listed for to 0.17 only"),
        (WORKER, "Available KV", "Usable KV", "cache phase: no message matches `Available KV"),
        (WORKER, '"Available KV', '"Never mind. Available KV', "cache phase: also taken from"),
        (WORKER, "Available KV", "No CUDA GPUs are available", "driver: a line of level info"),
        ("v1/engine/core.py", "exception", "info", "no message matches `EngineCore failed to"),
    ],
    "frames": [(WORKER, "capture_model", "record", "no function or file matches `capture_model`")],
    "memory": [
        (WORKER, "enable_extensible_kv_cache or", "", "after warm-up, but it refuses a fraction"),
        (CHECKS, "free_memory < requested", "False", "but it does something else"),
        ("envs.py", "bool = True", "bool = False", "graphs are inside it, but it refuses"),
        ("config/cache.py", "0.92", "0.95", "the default fraction is 0.95, not 0.92"),
        ("config/cache.py", "1.0", "0.98", "the default fraction is 0.98, not 1.0"),
        ("utils/mem_utils.py", ".available", ".free", "does not count the page cache as free"),
        ("v1/worker/cpu_worker.py", "gpu_memory_utilization", "0.5", "does not size the CPU"),
        (WORKER, "def ", "os.environ['NCCL_CUMEM_ENABLE'] = '0'\ndef ", "does set NCCL_CUMEM"),
    ],
    "batches": [
        (ARGUMENTS, "SERVER: 2048", "SERVER: 1024", "may default to 1024, below 2048"),
        (ARGUMENTS, "SERVER: 256", "SERVER: 2048", "may default to more than 1024"),
        (ARGUMENTS, "default_max_num_seqs", "seqs", "defaults of max_num_seqs cannot be found"),
    ],
    "queues": [
        (RING, "name=None", "huge=False, name=None", "max_chunks, huge, name"),
        (RING, "class ShmRingBuffer", "class Ring", "no ShmRingBuffer.__init__ for the plugin"),
        (RING, "return self.max_chunk_bytes", "pass", "no longer learn the chunk size"),
        (RING, "self.socket.send(data)", "raise Full", "no longer goes by socket"),
        (RING, "check_shm_free_space", "print", "no longer checks the free space"),
        (RING, "24 * 1024", "32 * 1024", "the response queue takes 320 MiB, not 240"),
        ("envs.py", "int = 16", "int = 8", "the broadcast queue takes 80 MiB, not 160"),
        ("distributed/parallel_state.py", "1 << 22, 6", "1 << 21, 12", "queue has 12 chunks"),
        (EXECUTOR, "MessageQueue(1)", "Pipe()", "size of the response queue cannot be found"),
        ("plugins/__init__.py", "general_plugins", "plugins", "is no longer loaded"),
        ("v1/engine/core.py", "load_general_plugins()", "", "core.py no longer loads plugins"),
    ],
    "plugin": [
        (
            CORE,
            "config, available_memory",
            "config, sizes",
            "plan_kv_cache now takes vllm_config, sizes",
        ),
        (CORE, "def _initialize_kv", "def _make_kv", "has no EngineCore._initialize_kv_caches"),
        (CORE, "def collective_rpc", "def rpc", "core.py no longer holds def collective_rpc"),
        (CORE, "update_max_model_len", "update", "no longer adds its plugin"),
        (CHECKS, "(init_snapshot, cache", "(snapshot, cache", "request_memory now takes snapshot"),
    ],
    "dating": [(ARGUMENTS, DATING_FLAGS, "", "as 0.1.dev1 it is dated")],
}


@pytest.mark.parametrize(
    ("area", "path", "old", "new", "finding"),
    [
        pytest.param(area, *row, id=f"{area}: {row[-1]}")
        for area, rows in CHANGES.items()
        for row in rows
    ],
)
def test_each_change_is_named(tmp_path, capsys, area, path, old, new, finding):
    main([build(tmp_path), f"--only={area}"])
    assert finding not in capsys.readouterr().out

    changed = {**SOURCES, path: SOURCES[path].replace(old, new)}
    code = main([build(tmp_path, changed), f"--only={area}"])

    assert finding in capsys.readouterr().out
    assert code == 1


def test_a_landmark_that_is_older_than_the_launcher_thinks_is_named(tmp_path, capsys):
    assert main([build(tmp_path, version="0.33.0"), "--only=dating"]) == 1
    assert "under its own number it is dated 0.34.0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda folder: "newest", "give a version"),
        (lambda folder: str(folder / "missing.whl"), "cannot read it as a wheel"),
        (lambda folder: build(folder, {}), "not a wheel of vLLM"),
        (lambda folder: build(folder, version="0.2.7"), "the oldest that the launcher knows"),
        (lambda folder: build(folder, {ARGUMENTS: "def ("}), f"cannot parse vllm/{ARGUMENTS}"),
    ],
)
def test_what_cannot_be_checked_is_one_line_and_its_own_exit_code(tmp_path, capsys, make, why):
    code = main([make(tmp_path)])

    error = capsys.readouterr().err
    assert (code, error.count("\n")) == (2, 1)
    assert why in error


def test_wheels_come_through_pip_and_none_of_their_code_runs(tmp_path):
    build(tmp_path, version="0.98.0")
    build(tmp_path, version="0.99.0")
    index = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    env = {**os.environ, **index, "PYTHONPATH": str(ROOT / "scripts")}
    command = [sys.executable, "-m", "check_release", "latest", "0.97.0", "--only=queues"]

    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert done.stdout.startswith("vLLM 0.99.0, held to")
    assert done.stderr.startswith("check-release: 0.97.0: pip could not download it")
    assert done.returncode == 2
    assert not (tmp_path / "ran").exists()

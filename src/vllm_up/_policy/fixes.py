"""What the user can do about a failure that is not one of memory. The likeliest way comes first."""

import json
import re
import shlex
from dataclasses import replace
from typing import Any

from vllm_up._engine.features import NEWEST_RELEASE
from vllm_up._engine.flags import describe_flag, nearest, release_without
from vllm_up._engine.release import Engine, describe_engine
from vllm_up._logs.components import COMPONENT_NAMED, Switch
from vllm_up._policy.advice import either, fewer_graphs, gpu_tool, permission
from vllm_up._policy.failed import FailedAttempt
from vllm_up._request.levers import LEVER_OF
from vllm_up._situation import Detail

_SURROUNDINGS = {
    Detail.UVA: "under WSL2 set VLLM_WSL2_ENABLE_PIN_MEMORY=1, which needs vLLM 0.24 or later",
    Detail.CCL: "set CCL_ZE_IPC_EXCHANGE=sockets\nor give the container /dev/dri/by-path too",
    Detail.NO_VLLM: "`vllm` is not on PATH there: give its full path, or use an image that has it",
    Detail.TIMEOUT: "if the model is only slow to load, set VLLM_ENGINE_READY_TIMEOUT_S=3600",
    Detail.NO_USER: "set USER to any name: this user id has no entry in /etc/passwd",
    Detail.UUID: "put indices in CUDA_VISIBLE_DEVICES, such as 0, in place of UUIDs",
    Detail.FORK: "set VLLM_WORKER_MULTIPROC_METHOD=spawn",
    Detail.NO_MAIN: 'put the code that calls vLLM under `if __name__ == "__main__":`',
    Detail.VOCABULARY: "gpt-oss downloads its vocabulary at the start: give it the network, or put "
    "the files in a folder and set TIKTOKEN_ENCODINGS_BASE",
    Detail.READ_ONLY: "let this user write the path that the error names\n"
    "or move the caches: set HOME, HF_HOME and VLLM_CACHE_ROOT to a writable folder",
    Detail.LIMITS: "raise the limits on open files and processes: `ulimit -n -u`, or Docker's "
    "`--ulimit nofile=65536` and `--pids-limit`",
    Detail.NETWORK: "name the interface that the ranks share in GLOO_SOCKET_IFNAME and "
    "NCCL_SOCKET_IFNAME, and its address in VLLM_HOST_IP\n"
    "on one machine those are `lo` and 127.0.0.1; on several, see that every node has started",
}
# Modules whose package has another name.
_PACKAGES = {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "flashinfer": "flashinfer-python",
    "pkg_resources": "setuptools",
    "yaml": "PyYAML",
    "zmq": "pyzmq",
}
_WITHOUT_FLASHINFER = (
    "install a CUDA toolkit that knows this GPU (12.9 or later for Blackwell)\nor do without "
    "FlashInfer: set VLLM_USE_FLASHINFER_SAMPLER=0, and pass --attention-backend=TRITON_ATTN"
)
_MAX_SEARCH_WORDS = 10
_MAX_FLAGS = 4


def component_fix(failed: FailedAttempt) -> str:
    if not (component := COMPONENT_NAMED.get(failed.failure.component or "")):
        return ""
    request, switch = failed.situation.request, component.switch(_engine(failed))
    if switch is None:
        return f"{component.title} failed, and this vLLM has no switch for it: use a newer one"
    if any(component.name == each.failure.component for each in failed.earlier):
        return ""
    how = f"{'pass' if switch.setting.startswith('-') else 'set'} {spell(switch)}"
    if chosen := component.chosen_by(request):
        how += f" in place of your {chosen}"
    elif request.keeps("kernels"):
        how += " (--up-keep kernels forbids the launcher to)"
    elif lever := LEVER_OF.get(switch.setting):
        how += f"{permission(failed, lever.name)}, whose numerics differ"
    return f"do without {component.title}: {how}"


def spell(switch: Switch) -> str:
    if switch.key:
        return f"{switch.setting}={shlex.quote(as_json(nested(switch.key, switch.value)))}"
    if switch.value is False:
        return f"--no-{switch.setting.removeprefix('--')}"
    return f"{switch.setting}={switch.value}"


def nested(key: str, value: Any) -> dict[str, Any]:
    first, dot, rest = key.partition(".")
    return {first: nested(rest, value) if dot else value}


def as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def do_without_the_kernel(failed: FailedAttempt) -> str:
    ways = ["upgrade vLLM, or use an image that was built for this GPU"]
    if failed.shows(Detail.WEIGHTS_IN_FP8):
        ways.insert(0, "this GPU has no FP8: pass --moe-backend=marlin and --kv-cache-dtype=auto")
    elif not failed.failure.component and "flashinfer" in str(failed.failure.exception).lower():
        ways.insert(0, _WITHOUT_FLASHINFER)
    if failed.shows(Detail.COMPILED) and not failed.eager:
        ways.append(fewer_graphs(failed) if failed.shows(Detail.GRAPHS) else "pass --enforce-eager")
    if (failed.failure.component or "quantized").startswith("quantized"):
        ways.append("use a checkpoint in another quantization")
    return _or(failed) + either(ways)


def avoid_the_fault(failed: FailedAttempt) -> str:
    ways = ["restart; if it recurs, try another vLLM release, and do without speculative decoding"]
    if failed.failure.phase != "listening":
        ways = ["use a newer vLLM that was built for this GPU, or a checkpoint in another format"]
    if not failed.eager:
        ways.insert(0 if failed.shows(Detail.GRAPHS) else 1, fewer_graphs(failed))
    return f"{either(ways)}\nCUDA_LAUNCH_BLOCKING=1 shows which kernel it is"


def get_it_moving(failed: FailedAttempt) -> str:
    if failed.failure.component == "autotuner":
        return "or clear its cache on every node"
    if failed.failure.phase != "listening":
        return (
            "see by `py-spy dump --pid PID` where each rank waits; it may only be compiling\n"
            "in NCCL, restart all ranks, and try NCCL_P2P_DISABLE=1 or another all2all backend\n"
            "in a graph, pass --enforce-eager"
        )
    ways = [
        "restart all ranks; under vllm-up, --up-restarts does",
        "if it recurs, upgrade, or do without speculative decoding, structured outputs or this "
        "all2all backend",
    ]
    if failed.shows(Detail.RPC) and _engine(failed).has_variable(
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
    ):
        ways.insert(1, "if a kernel was compiling, set VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800")
    return "\n".join(ways)


def mend_the_install(failed: FailedAttempt) -> str:
    if failed.failure.problems or failed.shows(Detail.CPU):
        return ""
    error = failed.failure.exception or ""
    ways = [
        "reinstall vLLM in a new environment, so that it gets the packages that it was built for"
    ]
    if (missing := re.search(r"No module named '(\w+)'", error)) and missing[1] != "vllm":
        package = _PACKAGES.get(missing[1], missing[1].replace("_", "-"))
        ways.insert(
            0, f"install the package that has {missing[1]}, probably `pip install {package}`"
        )
    elif "No module named 'vllm." in error:
        ways.append("if this is a checkout, build it; a folder named vllm here hides the real one")
    elif (
        failed.shows(Detail.CLASH, Detail.TOKENIZERS)
        or "transformers" in f"{error}{failed.failure.raised_in}"
    ):
        ways.insert(0, "install the Transformers that this vLLM requires, or upgrade both")
    elif failed.shows(Detail.OPERATOR) or "undefined symbol" in error:
        ways.insert(0, "install the torch that vLLM and its kernel libraries were built for")
    doctor = "" if failed.situation.engine.path else "\n`vllm-up doctor` names the package at fault"
    return _or(failed) + either(ways) + doctor


def mend_the_surroundings(failed: FailedAttempt) -> str:
    ways = [way for detail, way in _SURROUNDINGS.items() if failed.shows(detail)]
    return "\n".join(ways) or "correct what the error names"


def check_the_driver(failed: FailedAttempt) -> str:
    check = f"see that `{gpu_tool(failed)}` works where vLLM runs, in the container too"
    if failed.shows(Detail.RAY):
        check += (
            "\nsee in `ray status` that Ray has the GPUs, or pass --distributed-executor-backend=mp"
        )
    if failed.shows(Detail.NO_GPU, Detail.OLD_DRIVER, Detail.BUILD):
        return check
    return f"{check}\nupdate the host's driver (under WSL2, Windows' own), or use another image"


def use_another_release(failed: FailedAttempt) -> str:
    if failed.shows(Detail.QUANTIZATION):
        return ""
    return (
        f"{_this_vllm(failed)} may be older than the model: upgrade it, with the Transformers that "
        "it requires\nor use the releases that the model's card names"
    )


def reach_the_hub(failed: FailedAttempt) -> str:
    offline = "if the model is whole in the cache, set HF_HUB_OFFLINE=1"
    if failed.shows(Detail.BUSY):
        return (
            f"start again in a few minutes; with HF_TOKEN set, the rate limit is higher\n{offline}"
        )
    return f"check the network, DNS, HTTPS_PROXY and HF_ENDPOINT where vLLM runs\n{offline}"


def fetch_the_files(failed: FailedAttempt) -> str:
    if failed.failure.problems:
        return ""
    return (
        "download it again: `hf download NAME --force-download`, or in a clone `git lfs pull`"
        "\n`vllm-up doctor MODEL` names a file that is cut short, missing or a git-lfs pointer"
    )


def match_the_weights(failed: FailedAttempt) -> str:
    ways = [
        f"upgrade: {_this_vllm(failed)} may not know this checkpoint's layout or quantization",
        "make config.json's architectures, sizes and quantization those of the weights, or export "
        "the model again",
    ]
    if failed.shows(Detail.ABSENT):
        ways.insert(0, "download the model again, since shards may be missing")
    return either(ways)


def correct_the_line(failed: FailedAttempt) -> str:
    if least := failed.figure("least_batched_tokens"):
        return f"pass --max-num-batched-tokens={least:.0f} or more"
    if failed.shows(Detail.PORT_URI):
        return ""
    text = " ".join([failed.failure.exception or "", *failed.failure.evidence])
    unknown = re.findall(r"(?<!\S)--[\w-]+", text.partition("unrecognized arguments:")[2])
    engine = _engine(failed)
    if not failed.situation.engine.version:
        # A release that refuses a flag is one that lacks it.
        engine = replace(engine, release=release_without(unknown))
    known = [describe_flag(flag, engine) for flag in list(dict.fromkeys(unknown))[:_MAX_FLAGS]]
    choice = re.search(r"invalid [\w ]+: '?([\w.-]+)'? \((?:choose|chose) from ([^)]*)", text)
    if choice and (close := nearest(choice[1], re.findall(r"[\w.-]+", choice[2]))):
        known.append(f"write {close} in place of {choice[1]}")
    return "\n".join(filter(None, known)) or (
        f"change or take out what the message names; `vllm serve --help` shows what "
        f"{_this_vllm(failed)} takes"
    )


def report_the_bug(failed: FailedAttempt) -> str:
    ways = ["upgrade vLLM, or go back to the last release that worked"]
    if failed.shows(Detail.COMPILED) and not failed.eager:
        ways.append("pass --enforce-eager")
    return "\n".join([*_own_advice(failed), either(ways), *_for_a_report(failed)])


def find_the_cause(failed: FailedAttempt) -> str:
    killed = "a process ended without an error message: see in `dmesg` what killed it"
    whole = (
        "get the whole log, stdout and stderr: `docker logs NAME 2>&1`, "
        "`kubectl logs --previous POD`, or `vllm serve ... 2>&1 | tee vllm.log`"
    )
    if failed.shows(Detail.TAIL_ONLY):
        return (
            "only the generic tail is here; the root cause is the first error above it\n"
            f"{whole}\nif that has no earlier error, {killed}"
        )
    if failed.shows(Detail.CUT_OFF):
        return f"the log is cut off before the error; {whole}"
    if failed.shows(Detail.SILENT):
        return f"if the log has no error, {killed}"
    return "\n".join([*_own_advice(failed), *_for_a_report(failed)])


def _own_advice(failed: FailedAttempt) -> list[str]:
    """Some of vLLM's errors name a cure, often past where the evidence is cut."""
    _first, *later = re.split(r"(?<=\.) (?=[A-Z])", failed.failure.exception or "")
    named = (sentence for sentence in later if re.search(r"--[a-z]{2}|VLLM_[A-Z]", sentence))
    return [f"vLLM says: {sentence[:200]}" for sentence in named][:1]


def _for_a_report(failed: FailedAttempt) -> list[str]:
    failure, situation = failed.failure, failed.situation
    facts = [
        situation.engine.version and f"vLLM {situation.engine.version}",
        situation.engine.torch and f"torch {situation.engine.torch}",
        situation.gpus and f"{len(situation.gpus)} x {situation.gpus[0].name}",
        situation.request.model,
    ]
    given = "".join(f"{fact}, " for fact in facts if fact)
    report = f"for a bug report: {given}the whole traceback, and the output of `vllm collect-env`"
    # Numbers and paths differ from one report to the next.
    words = [word for word in (failure.exception or "").split() if not re.search(r"\d{3}|/", word)]
    function = (failure.raised_in or "").partition(":")[2]
    search = " ".join([*words[:_MAX_SEARCH_WORDS], function]).strip()
    return [f"search vLLM's issues for: {search}", report] if search else [report]


def _or(failed: FailedAttempt) -> str:
    return "or " if component_fix(failed) else ""


def _engine(failed: FailedAttempt) -> Engine:
    """A log that names no release is most likely of a recent one."""
    if failed.situation.engine.version:
        return failed.situation.engine
    return describe_engine(".".join(map(str, NEWEST_RELEASE)), None, lambda _name: None)


def _this_vllm(failed: FailedAttempt) -> str:
    version = failed.situation.engine.version
    return f"vLLM {version}" if version else "your vLLM"

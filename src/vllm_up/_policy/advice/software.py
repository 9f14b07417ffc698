"""Advice for code that has failed: a kernel, a compiler, the installation, or vLLM itself."""

import re

from vllm_up._logs.components import COMPONENT_NAMED, Component
from vllm_up._policy.advice.line import choices, without_extras
from vllm_up._policy.advice.ways import (
    either,
    fewer_graphs,
    how_to_set,
    is_jetson,
    likely_engine,
    permission,
    this_vllm,
)
from vllm_up._policy.failed import FailedAttempt
from vllm_up._request import grammar
from vllm_up._situation import Detail
from vllm_up._situation.situation import UP_PHASES

# Modules whose package has another name.
_PACKAGES = {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "flashinfer": "flashinfer-python",
    "pkg_resources": "setuptools",
    "yaml": "PyYAML",
    "zmq": "pyzmq",
}
_FOR_FLASHINFER = (
    "install a CUDA toolkit that knows this GPU (12.9 or later for Blackwell), and FlashInfer's "
    "wheels for that CUDA\nor do without FlashInfer: set VLLM_USE_FLASHINFER_SAMPLER=0, and pass "
    "--attention-backend=TRITON_ATTN"
)
_FOR_JETSON = "use the vLLM image that was built for this Jetson and its JetPack"
# Where an error names the package that is not as its importer expects.
_AT_FAULT = (
    r"No module named '(\w+)\.",
    r"cannot import name '\w+' from '(\w+)",
    r"module '(\w+)[\w.]*' has no attribute",
    r"operator (\w+)::\w+ does not exist",
    r"-packages/(\w+)[\w./-]*\.so: undefined symbol",
)
_MAX_SEARCH_WORDS = 10


def component_fix(failed: FailedAttempt) -> str:
    if not (component := COMPONENT_NAMED.get(failed.failure.component or "")):
        return ""
    ways = [way for each in component.with_wider if (way := _do_without(failed, each))]
    return either(ways) or f"{component.title} failed, and this vLLM has no switch for it"


def _do_without(failed: FailedAttempt, component: Component) -> str | None:
    request, engine = failed.situation.request, likely_engine(failed)
    if (switch := component.switch(engine)) is None:
        return None
    how = how_to_set(switch.typed)
    if switch.needs and engine.has_variable(switch.needs):
        how += f" and set {switch.needs}=1"
    if chosen := component.chosen_by(request):
        how += f" in place of your {chosen}"
    elif request.keeps("kernels"):
        how += " (--up-keep kernels forbids the launcher to)"
    elif component.changes_numbers:
        how += f"{permission(failed, 'other-kernels')}, whose numerics differ"
    return f"do without {component.title}: {how}"


def do_without_the_kernel(failed: FailedAttempt) -> str:
    failure, ways = failed.failure, list[str]()
    if failed.shows(Detail.BACKEND):
        if not failed.knows_line or failed.line.has(grammar.ATTENTION):
            ways.append("leave the attention backend to vLLM")
        ways += _plain_cache(failed)
    elif failed.shows(Detail.WEIGHTS_IN_FP8):
        ways += ["do without FP8 kernels: pass --moe-backend=marlin", *_plain_cache(failed)]
    elif not failure.component:
        if "FlashInfer" in str(failure.exception) or "flashinfer" in str(failure.raised_in):
            ways.append(_FOR_FLASHINFER)
        ways += without_extras(failed)
    elif failed.shows(Detail.DRAFT, Detail.CONNECTOR):
        ways += without_extras(failed)
    ways.append(_other_build(failed, "upgrade vLLM, or use an image that was built for this GPU"))
    if failed.shows(Detail.GRAPHS) and not failed.fails_in_eager_mode_too:
        ways.append(fewer_graphs(failed))
    elif failed.shows(Detail.COMPILED) and not failure.component:
        ways.append("pass --enforce-eager")
    if not failed.shows(Detail.BACKEND) and re.search(r"^$|linear|moe", failure.component or ""):
        ways.append("use a checkpoint in another quantization")
    return f"or {either(ways)}" if failure.component else either(ways)


def _plain_cache(failed: FailedAttempt) -> list[str]:
    is_chosen = failed.line.text(grammar.KV_CACHE_DTYPE) not in (None, "auto")
    return ["pass --kv-cache-dtype=auto"] if is_chosen or not failed.knows_line else []


def _other_build(failed: FailedAttempt, otherwise: str) -> str:
    return _FOR_JETSON if is_jetson(failed) else otherwise


def change_the_dtype(failed: FailedAttempt) -> str:
    if failed.shows(Detail.BFLOAT16):
        allow = permission(failed, "float16")
        return f"pass --dtype=float16{allow}; its range is smaller, so answers may change"
    if failed.shows(Detail.KV_DTYPE):
        # With `auto`, a checkpoint may choose the cache's format.
        plain = _plain_cache(failed) or ["pass --kv-cache-dtype=bfloat16, or float16 before Ampere"]
        return either([*plain, "leave the attention backend to vLLM, or use a newer GPU"])
    if named := re.search(r"Supported dtypes: \[torch\.(\w+)", failed.failure.message or ""):
        return f"pass --dtype={named[1]}"
    if failed.shows(Detail.FLOAT16):
        return either(
            [
                "pass --dtype=bfloat16, which needs compute capability 8.0",
                "pass --dtype=float32, which takes twice the memory",
            ]
        )
    return "\n".join(choices(failed)) or "pass another --dtype"


def do_without_compiling(failed: FailedAttempt) -> str:
    if failed.shows(Detail.DAMAGED_CACHE):
        return _clear_the_cache(failed)
    if failed.fails_in_eager_mode_too:
        return ""
    is_outside = not failed.shows(Detail.COMPILED) and "CalledProcess" in str(
        failed.failure.exception
    )
    if failed.eager or is_outside:
        return "kernels are built even in eager mode: read the compiler's first error in the log"
    if failed.shows(Detail.GRAPHS):
        return fewer_graphs(failed)
    return "pass --enforce-eager to skip compiling the model, if not every kernel; it is slower"


def _clear_the_cache(failed: FailedAttempt) -> str:
    ways = ["delete ~/.cache/vllm/torch_compile_cache, ~/.triton/cache and /tmp/torchinductor_*"]
    if failed.shows(Detail.TRITON_CACHE):
        ways.append("set TRITON_ALWAYS_COMPILE=1 for one start")
    return either([*ways, "set VLLM_DISABLE_COMPILE_CACHE=1"])


def avoid_the_fault(failed: FailedAttempt) -> str:
    ways = [_other_build(failed, "use a newer vLLM that was built for this GPU")]
    if failed.failure.phase in UP_PHASES:
        ways = ["restart, and if it recurs try another vLLM release"]
    ways += without_extras(failed)
    ways.insert(0 if failed.shows(Detail.GRAPHS) else len(ways), fewer_graphs(failed))
    return f"{either(ways)}\nCUDA_LAUNCH_BLOCKING=1 shows which kernel it is"


def get_it_moving(failed: FailedAttempt) -> str:
    if failed.failure.component == "autotuner":
        return "or clear its cache on every node"
    ways = ["see by `py-spy dump --pid PID` where each rank waits; it may only be compiling"]
    if failed.failure.phase in UP_PHASES:
        ways = ["restart all ranks; under vllm-up, --up-restarts does"]
    elif failed.line.workers > 1 or not failed.knows_line:
        ways.append("in NCCL, set NCCL_P2P_DISABLE=1, or try another all2all backend")
    if failed.shows(Detail.RPC):
        ways.append("if a kernel was compiling, set VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800")
    ways += [either([*without_extras(failed), "upgrade vLLM"]), "in a graph, pass --enforce-eager"]
    return "\n".join(ways)


def mend_the_install(failed: FailedAttempt) -> str:
    if failed.failure.problems or failed.shows(Detail.CPU):
        return ""
    anew = "reinstall vLLM in a new environment, so that it gets the packages that it was built for"
    named = _supply_what_lacks(failed.failure.exception or "") or _match_the_package(failed)
    ways = either([*named, _other_build(failed, anew)])
    doctor = "" if failed.situation.engine.path else "\n`vllm-up doctor` names the package at fault"
    return f"{'or ' if failed.failure.component else ''}{ways}{doctor}"


def _supply_what_lacks(error: str) -> list[str]:
    missing = re.search(
        r"No module named '(\w+)'|No package metadata was found for ([\w-]+)", error
    )
    if missing:
        if (name := missing[1] or missing[2]) == "vllm":
            return ["install vLLM for this Python, or activate the environment that has it"]
        package = _PACKAGES.get(name, name.replace("_", "-"))
        return [f"install the package that has {name}, probably `pip install {package}`"]
    if "No module named 'vllm" in error:
        return ["if this is a checkout, build it; a folder named vllm here hides the real one"]
    if library := re.search(r"(lib[\w.+-]+): cannot open shared object", error):
        return [f"install the package that has {library[1]}, or add its folder to LD_LIBRARY_PATH"]
    if re.search(r"undefined symbol: cu[A-Z]", error):
        return ["load the driver's own libcuda.so.1, not a stub or an old one: see LD_LIBRARY_PATH"]
    if needed := re.search(r"GLIBC(XX)?_[\d.]+", error):
        return [f"use a {'libstdc++' if needed[1] else 'system'} that has {needed[0]}"]
    return []


def _match_the_package(failed: FailedAttempt) -> list[str]:
    error = failed.failure.exception or ""
    importer = "".join(re.findall(r"^(\w+)/", failed.failure.raised_in or ""))
    named = next((found[1] for each in _AT_FAULT if (found := re.search(each, error))), "")
    if failed.shows(Detail.OPERATOR) or "undefined symbol" in error:
        if named in ("", "vllm", "torch") or named.startswith("_"):
            return ["install the torch that vLLM and its kernel libraries were built for"]
        # An extension may lie beside its package.
        built = importer if named.startswith(f"{importer}_") else named
        return [
            f"{built} was built for another torch: install a build for this one, or uninstall it"
        ]
    if named == "vllm" and importer not in ("", "vllm"):
        return [f"install a {importer} that was made for {this_vllm(failed)}"]
    package = named if named != "vllm" and named else importer
    if package in ("", "vllm") and failed.shows(Detail.CLASH, Detail.TOKENIZERS):
        package = "transformers"
    if package in ("", "vllm"):
        return []
    return [f"install the release of {package} that {this_vllm(failed)} requires, or upgrade both"]


def report_the_bug(failed: FailedAttempt) -> str:
    ways = [*without_extras(failed), "upgrade vLLM, or go back to the last release that worked"]
    if failed.shows(Detail.COMPILED):
        ways.append("pass --enforce-eager")
    return "\n".join([either(ways), for_a_report(failed)])


def find_the_cause(failed: FailedAttempt) -> str:
    killed = (
        "a process ended without an error message: see in `dmesg` what killed it, most often a "
        "lack of RAM"
    )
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
    ways = [*choices(failed), *without_extras(failed)]
    if failed.shows(Detail.COMPILED):
        ways.append(fewer_graphs(failed) if failed.shows(Detail.GRAPHS) else "pass --enforce-eager")
    return "\n".join([either(ways), for_a_report(failed)])


def for_a_report(failed: FailedAttempt) -> str:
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
    return f"search vLLM's issues for: {search}\n{report}" if search else report

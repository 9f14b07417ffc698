"""The cause of an exception by its kind and by where it was raised, whatever its words."""

import re
import sys
from dataclasses import dataclass

from vllm_up._diagnosis.traceback import Raised


@dataclass(frozen=True)
class Origin:
    """Every pattern that it has must be found. A frame is written `path:function`."""

    cause: str
    detail: str = ""
    # In the root exception's line, and in any of its chain.
    error: str = ""
    chain: str = ""
    # It must not be in the root's line.
    unless: str = ""
    # In any frame, and in the innermost.
    under: str = ""
    at: str = ""
    # Causes, or details, that a known message would give wrongly here.
    overrules: tuple[str, ...] = ()

    def fits(self, raised: Raised, trace: str) -> bool:
        pairs = (
            (self.error, raised.line),
            (self.chain, "\n".join(raised.chain)),
            (self.under, trace),
            (self.at, str(raised.place or "")),
        )
        if self.unless and re.search(self.unless, raised.line):
            return False
        return all(re.search(pattern, text, re.MULTILINE) for pattern, text in pairs)


_HUB = (
    r"^(?:huggingface_hub|modelscope|httpx|httpcore|urllib3|requests)\w*/|transformers/utils/hub"
    r"|transformers_utils/|:download_weights|:_prepare_weights"
)
_BUSY = r"(?:\b5\d\d Server Error|Server error '5\d\d|\b429 (?:Client Error|Too Many)|rate limit)"
_NO_NETWORK = (
    r"Connect(?:ion)?Error|(?:Connect|Read)Timeout|NameResolution|gaierror|ProxyError|SSLError"
    r"|MaxRetryError|Connection(?:Refused|Reset)Error|RemoteProtocolError|IncompleteRead"
    r"|ChunkedEncodingError|Network is unreachable|CAS service error"
)
_NOT_FROM_HUB = ("model_not_found", "remote_code")
_READS_WEIGHTS = (
    r"^(?:safetensors|gguf)/|torch/serialization\.py|:\w*weights_iterator|:\w*safetensors_\w*meta"
)
_READS_CONFIG = r"^(?:transformers|tokenizers|sentencepiece)/|transformers_utils/|vllm/tokenizers/"
_LOADS_WEIGHTS = r":_?load_weights|:_load_module|:\w*weight_loader|:load_\w+_weight"
_GPU_ERROR = (
    r"(?:CUDA|HIP|XPU)(?: driver| runtime)? [eE]rror|BLAS_STATUS|CUDNN_STATUS|UR.(?:RESULT|error)"
)
# What a slip in the code gives, as against an error that was raised on purpose.
_SURE_SLIP = r"^(?:Attribute|Type|Key|Index|Name|UnboundLocal|ZeroDivision|Recursion)Error"
_SLIP = rf"{_SURE_SLIP}|^AssertionError"
_ON_PURPOSE = r"^(?:ValueError|Value error|NotImplementedError|AssertionError: |\w*ValidationError)"
_SLIP_IN_WORDS = r"values to unpack|invalid literal|is not in list|could not convert|has no attr"
_KERNELS = (
    r"(?i)flash.?(?:infer|mla|att)|cutlass|marlin|machete|triton|cudnn|onednn|primitive|nvrtc"
    r"|\bkernels?\b|attention backend|compute capability|\bsm_?\d\d|gfx\d|hopper|blackwell"
)
_OTHER_LIBRARY = rf"^(?!(?:vllm\w*|torch|{'|'.join(sorted(sys.stdlib_module_names))})/)\w+/"
_OWN_CONFIGS = r"Vllm|Model|Cache|Parallel|Scheduler|Compilation|Speculative|LoRA|Load|MultiModal"
GRAPH_FRAMES = r"torch/cuda/graphs\.py|:_?capture_(?:model|cudagraphs)|:profile_cudagraph|:replay"

# These go before an optional component's frames, and before a cause's own `raised_in`.
SURE_ORIGINS = (
    Origin("hub", "busy", chain=_BUSY, under=_HUB, overrules=_NOT_FROM_HUB),
    Origin("hub", "busy", chain=rf"HfHubHTTPError.*{_BUSY}", overrules=_NOT_FROM_HUB),
    Origin("hub", "unreachable", chain=_NO_NETWORK, under=_HUB, overrules=_NOT_FROM_HUB),
    Origin("hub", "unreachable", chain=rf"(?:{_NO_NETWORK}).*(?:huggingface|hf)\.co"),
    # The first bytes of a git-lfs pointer, read as the length of a header, are exabytes.
    Origin("model_files", error=r"^MemoryError$", at=r"safetensors", overrules=("host_oom",)),
    Origin("environment", "no_user", error=r"getpwuid\(\)|No username set in the environment"),
    Origin("environment", "uuid", error=r"invalid literal for int\(\).*(?:GPU|MIG)-"),
    Origin(
        "environment",
        "fork",
        error=r"Cannot re-initialize \w+ in forked subprocess",
        overrules=("driver",),
    ),
    Origin("environment", "no_main", error=r"start a new process before"),
    Origin(
        "environment",
        "fork",
        under=r"pynvml\.py:nvmlInit",
        error="NotSupported",
        overrules=("nvml",),
    ),
    Origin("environment", "vocabulary", error=r"error downloading or loading vocab"),
    Origin(
        "environment",
        "read_only",
        error=r"^PermissionError|Read-only file system|Permission denied",
        overrules=("damaged_cache", "model_not_found"),
    ),
    Origin(
        "environment",
        "limits",
        error=r"Too many open files|can't start new thread|Resource temporarily unavailable",
    ),
    Origin(
        "environment",
        "network",
        error=r"Unable to find (?:address|interface) for|connectFullMesh|client socket has"
        r"|waiting for clients|Cannot assign requested address|ZMQError: No such device"
        r"|^Dist(?:Store|Network)Error|unique IP address|gloo/transport/tcp/device",
    ),
    Origin("broken_install", "tokenizers", error=r"did not match any variant of untagged enum"),
    Origin(
        "broken_install",
        "import",
        error=r"^(?:Import|ModuleNotFound|PackageNotFound)Error|Failed to import|undefined symbol"
        r"|cannot open shared object|invalid ELF header|GLIBC(?:XX)?_\d|Could not import module",
    ),
    Origin(
        "broken_install",
        "operator",
        error=r"_OpNamespace|operator \w+::\w+ does not exist|Could not run '\w+::"
        r"|dtype size changed|Numpy is not available|Fatal Python error: Illegal instruction",
    ),
    Origin(
        "broken_install",
        "clash",
        error=r"already used by a Transformers|Tokenizer\w*'? (?:object )?has no attribute"
        r"|module '(?!vllm)[\w.]+' has no attribute|version \(.*\) does not match",
    ),
    Origin(
        "model_files",
        error=r"SafetensorError|deserializing header|PytorchStreamReader|invalid load key"
        r"|not a valid JSON file|(?:No such file|[Mm]issing).*\.(?:safetensors|bin|gguf)\b"
        r"|Consistency check failed",
    ),
    Origin(
        "model_files",
        error=r"does not appear to have a file named (?!config\.json)",
        overrules=("model_not_found",),
    ),
    # With no platform, the worker's class has no name.
    Origin("driver", "no_gpu", error="values to unpack", at=r":resolve_obj_by_qualname"),
    Origin(
        "kernel",
        "weights_in_fp8",
        chain=r"type fp8e4nv not supported",
        under=r"\A(?![\s\S]*(?:attention|cache))[\s\S]*vllm/",
        overrules=("kv_dtype",),
    ),
    Origin(
        "compile",
        "damaged_cache",
        error=r"expected size \d+==\d+|stride \d+==\d+|values to unpack",
        at=r"vllm/compilation/|torch/_inductor/|torchinductor_|torch_compile_cache|inductor_cache",
    ),
    Origin(
        "compile",
        "graphs",
        error=r"cudagraph_mode=PIECEWISE|stream is capturing|error during capture|StreamCapture",
    ),
)

# These take what is left, the narrowest first.
BROAD_ORIGINS = (
    Origin("model_files", error=r"(?:JSON|Unicode)DecodeError", under=_READS_CONFIG),
    Origin("model_files", error=r"Can't load \w+ \w* ?for|ParseFromArray", under=_READS_CONFIG),
    Origin("model_files", error=r"not a string|PathLike object, not None", under=r"/tokeniz"),
    Origin("model_files", error=_ON_PURPOSE, at=r"^transformers/(?:tokenization_|convert_slow)"),
    Origin("model_files", at=_READS_WEIGHTS),
    Origin("model_files", error=r"^FileNotFoundError", under=rf"{_READS_CONFIG}|model_loader/"),
    Origin("weights_mismatch", "absent", error=r"weights were not initialized from checkpoint"),
    Origin(
        "weights_mismatch",
        error=r"no module or parameter named|size mismatch for|Attempted to load weight",
    ),
    Origin("driver", error=rf"{_GPU_ERROR}|NVMLError", under=r":init_device|^vllm/platforms/"),
    Origin("weights_mismatch", under=_LOADS_WEIGHTS),
    Origin("broken_install", "import", under=r":<module>"),
    Origin(
        "unsupported_model",
        "too_new",
        error=rf"'(?!(?:{_OWN_CONFIGS})Config)\w+Config' object has no attribute"
        r"|rope_(?:scaling|type|parameters)|RoPE scaling|validation errors? for Quantization",
    ),
    Origin("unsupported_model", "too_new", error=_SLIP, at=r":_get_and_verify_max_len|:\w*_rope"),
    Origin(
        "unsupported_model", "too_new", error=r"Unrecognized (?:configuration|processing) class"
    ),
    Origin("bad_args", error=r"Cannot find the config file for"),
    Origin("compile", at=r"^vllm/compilation/|^torch/_(?:inductor|dynamo|functorch)/|^triton/"),
    Origin("kernel", error=_GPU_ERROR, under=r":_?(?:dummy|profile)_\w*run|:capture_|:forward"),
    Origin("kernel", at=r"^(?:flashinfer|flash_attn|triton_kernels|tvm_ffi|cutlass)/"),
    Origin("driver", error=_GPU_ERROR),
    Origin("broken_install", "clash", error=_SLIP, at=_OTHER_LIBRARY),
    Origin(
        "bad_args",
        error=_ON_PURPOSE,
        unless=_SLIP_IN_WORDS,
        at=r"^vllm/(?:engine/arg_utils|config|entrypoints/|envs\.py|platforms/.*:(?:check|verify))",
    ),
    Origin("kernel", error=rf"{_KERNELS}|head.size", unless=_SURE_SLIP, at=r"^(?:vllm|torch)"),
    Origin("kernel", error=_ON_PURPOSE, at=r"kernels/linear/|/oracle/|attention/(?:backends|sel)"),
    Origin(
        "unsupported_model",
        error=r"(?i)(?:not? (?:yet |currently )?|un)(?:support|implement)|only support|compatible",
        unless=_SURE_SLIP,
        at=r"^vllm/(?:model_executor|models|transformers_utils|tokenizers)/|^transformers/",
    ),
    Origin("bad_args", error=r"\s`?--[a-z]{2}", unless=_SURE_SLIP, at=r"^vllm/"),
    # What vLLM refuses on purpose is no bug of its own, though it cannot be named either.
    Origin("engine_bug", error=rf"{_SLIP}|{_SLIP_IN_WORDS}", at=r"^vllm\w*/"),
    # Executors and clients only pass on the errors of other processes.
    Origin("engine_bug", error="^RuntimeError", at=r"^vllm\w*/(?!(?:v1/)?(?:executor|engine)/)"),
    # torch raises these on behalf of its caller.
    Origin("engine_bug", under=r"^vllm\w*/", at=r"^torch/(?:nn/|_ops\.py|_tensor\.py|functional)"),
)


def find_origin(origins: tuple[Origin, ...], raised: Raised, trace: str) -> Origin | None:
    return next((origin for origin in origins if origin.fits(raised, trace)), None)

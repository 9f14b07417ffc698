"""The cause of an exception by its kind and by where it was raised, whatever its words."""

import re
import sys
from dataclasses import dataclass

from vllm_up._logs.traceback import Raised
from vllm_up._situation import Cause, Detail


@dataclass(frozen=True)
class Origin:
    """Patterns that together tell a cause. All must be found. A frame is `path:function`."""

    cause: Cause
    detail: Detail | None = None
    # In the root exception's line, and in any of its chain.
    error: str = ""
    chain: str = ""
    # It must not be in the root's line.
    unless: str = ""
    # In any frame, and in the innermost.
    under: str = ""
    at: str = ""
    # Causes, or details, that a known message would give wrongly here.
    overrules: tuple[Cause | Detail, ...] = ()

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
    r"|ChunkedEncodingError|Network is unreachable"
)
_NOT_FROM_HUB = (Cause.MODEL_NOT_FOUND, Cause.REMOTE_CODE)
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
_SLIP_IN_WORDS = (
    r"values to unpack|invalid literal|is not in list|could not (?:convert|broadcast)|has no attr"
)
_KERNELS = (
    r"(?i)flash.?(?:infer|mla|att)|cutlass|marlin|machete|triton|cudnn|onednn|primitive|nvrtc"
    r"|\bkernels?\b|attention backend|compute capability|\bsm_?\d\d|gfx\d|hopper|blackwell"
)
_OTHER_LIBRARY = rf"^(?!(?:vllm\w*|torch|{'|'.join(sorted(sys.stdlib_module_names))})/)\w+/"
# pydantic raises what its validators have raised, so their frames are lost.
_VALIDATED = r"^(?:Value error|Assertion failed), "
_UNSUPPORTED = r"(?i:(?:not? (?:yet |currently )?|un)(?:support|implement)|only support|compatible)"
_ENCODER = r"(?:visual|vision|audio|image|multi_?modal|mlp1)"
_UNEVEN = r"(?i:divi[sd]|align|multiple of|evenly)"
_SPLIT = r"\b(?:TP|tp_size|tp_world|shard|partition)|(?i:tensor.parallel)"
_OWN_CONFIGS = r"Vllm|Model|Cache|Parallel|Scheduler|Compilation|Speculative|LoRA|Load|MultiModal"
GRAPH_FRAMES = r"torch/cuda/graphs\.py|:_?capture_(?:model|cudagraphs)|:profile_cudagraph|:replay"

# These go before an optional component's frames, and before a cause's own `raised_in`.
SURE_ORIGINS = (
    Origin(
        Cause.HUB,
        Detail.XET,
        chain=r"CAS (?:service|Client) [eE]rror|xethub\.hf\.co|Xet Runtime Error",
        unless=r"No space left|quota|os error (?:13|28|30)",
        overrules=_NOT_FROM_HUB,
    ),
    Origin(Cause.HUB, Detail.BUSY, chain=_BUSY, under=_HUB, overrules=_NOT_FROM_HUB),
    Origin(Cause.HUB, Detail.BUSY, chain=rf"HfHubHTTPError.*{_BUSY}", overrules=_NOT_FROM_HUB),
    Origin(Cause.HUB, Detail.UNREACHABLE, chain=_NO_NETWORK, under=_HUB, overrules=_NOT_FROM_HUB),
    Origin(Cause.HUB, Detail.UNREACHABLE, chain=rf"(?:{_NO_NETWORK}).*(?:huggingface|hf)\.co"),
    Origin(Cause.HUB, Detail.UNREACHABLE, chain=rf"(?:{_NO_NETWORK}).*modelscope\.(?:cn|ai)"),
    Origin(Cause.BAD_ARGS, Detail.TLS, under=r":create_ssl_context|^vllm/entrypoints/\S*ssl\.py"),
    Origin(
        Cause.BAD_ARGS,
        Detail.ADAPTER,
        error=r"Loading lora \S+ failed|No adapter found for|adapter_config\.json|LoRAAdapterNotF",
        overrules=(Cause.MODEL_NOT_FOUND,),
    ),
    # The first bytes of a git-lfs pointer, read as the length of a header, are exabytes.
    Origin(
        Cause.MODEL_FILES, error=r"^MemoryError$", at=r"safetensors", overrules=(Cause.HOST_OOM,)
    ),
    Origin(
        Cause.ENVIRONMENT, Detail.NO_USER, error=r"getpwuid\(\)|No username set in the environment"
    ),
    Origin(Cause.ENVIRONMENT, Detail.UUID, error=r"invalid literal for int\(\).*(?:GPU|MIG)-"),
    Origin(
        Cause.ENVIRONMENT,
        Detail.FORK,
        error=r"Cannot re-initialize \w+ in forked subprocess",
        overrules=(Cause.DRIVER,),
    ),
    Origin(Cause.ENVIRONMENT, Detail.NO_MAIN, error=r"start a new process before"),
    Origin(
        Cause.ENVIRONMENT,
        Detail.FORK,
        under=r"pynvml\.py:nvmlInit",
        error="NotSupported",
        overrules=(Detail.NVML,),
    ),
    Origin(Cause.ENVIRONMENT, Detail.VOCABULARY, error=r"loading vocab|tiktoken vocab"),
    Origin(
        Cause.ENVIRONMENT,
        Detail.READ_ONLY,
        error=r"^PermissionError|Read-only file system|Permission denied",
        overrules=(Detail.DAMAGED_CACHE, Cause.MODEL_NOT_FOUND),
    ),
    # The second is how torch passes on C++'s error for a thread. A socket's is a BlockingIOError.
    Origin(
        Cause.ENVIRONMENT,
        Detail.THREADS,
        error=r"can't start new thread|^RuntimeError: Resource temporarily unavailable",
    ),
    Origin(
        Cause.ENVIRONMENT,
        Detail.LIMITS,
        error=r"Too many open files|Resource temporarily unavailable",
    ),
    Origin(
        Cause.ENVIRONMENT,
        Detail.NETWORK,
        error=r"Unable to find (?:address|interface) for|connectFullMesh|client socket has"
        r"|waiting for clients|Cannot assign requested address|ZMQError: No such device"
        r"|^Dist(?:Store|Network)Error|unique IP address|gloo/transport/tcp/device",
    ),
    Origin(
        Cause.BROKEN_INSTALL, Detail.TOKENIZERS, error=r"did not match any variant of untagged enum"
    ),
    Origin(
        Cause.BROKEN_INSTALL,
        Detail.IMPORT,
        error=r"^(?:Import|ModuleNotFound|PackageNotFound)Error|Failed to import|undefined symbol"
        r"|cannot open shared object|invalid ELF header|GLIBC(?:XX)?_\d|Could not import module",
    ),
    Origin(
        Cause.BROKEN_INSTALL,
        Detail.OPERATOR,
        error=r"_OpNamespace|operator \w+::\w+ does not exist|Could not run '\w+::"
        r"|dtype size changed|Numpy is not available|Fatal Python error: Illegal instruction",
    ),
    Origin(
        Cause.BROKEN_INSTALL,
        Detail.CLASH,
        error=r"already used by a Transformers|Tokenizer\w*'? (?:object )?has no attribute"
        r"|module '(?!vllm)[\w.]+' has no attribute|version \(.*\) does not match",
    ),
    Origin(Cause.BROKEN_INSTALL, Detail.IMPORT, error=_SURE_SLIP, at=r"^(?!vllm/)\w+/\S*:<module>"),
    Origin(
        Cause.MODEL_FILES,
        error=r"SafetensorError|deserializing header|PytorchStreamReader|invalid load key"
        r"|not a valid JSON file|(?:No such file|[Mm]issing).*\.(?:safetensors|bin|gguf)\b"
        r"|Consistency check failed",
    ),
    Origin(
        Cause.MODEL_FILES,
        error=r"does not appear to have a file named (?!config\.json)",
        overrules=(Cause.MODEL_NOT_FOUND,),
    ),
    # With no platform, the worker's class has no name.
    Origin(Cause.DRIVER, Detail.NO_GPU, error="values to unpack", at=r":resolve_obj_by_qualname"),
    Origin(
        Cause.KERNEL,
        Detail.WEIGHTS_IN_FP8,
        chain=r"type fp8e4nv not supported",
        under=r"\A(?![\s\S]*(?:attention|cache))[\s\S]*vllm/",
        overrules=(Detail.KV_DTYPE,),
    ),
    Origin(
        Cause.COMPILE,
        Detail.DAMAGED_CACHE,
        chain=r"JSONDecodeError",
        under=r"^(?:triton|torch/_inductor|vllm/compilation)/\S*(?:\njson/\S*)*\Z",
        overrules=(Cause.COMPILE,),
    ),
    Origin(
        Cause.COMPILE,
        Detail.DAMAGED_CACHE,
        error=r"expected size \d+==\d+|stride \d+==\d+|values to unpack",
        at=r"vllm/compilation/|torch/_inductor/|torchinductor_|torch_compile_cache|inductor_cache",
    ),
    Origin(
        Cause.COMPILE,
        Detail.GRAPHS,
        error=r"cudagraph_mode=PIECEWISE|stream is capturing|error during capture|StreamCapture",
    ),
)

# These take what is left, the narrowest first.
BROAD_ORIGINS = (
    Origin(Cause.MODEL_FILES, error=r"(?:JSON|Unicode)DecodeError", under=_READS_CONFIG),
    Origin(Cause.MODEL_FILES, error=r"Can't load \w+ \w* ?for|ParseFromArray", under=_READS_CONFIG),
    Origin(Cause.MODEL_FILES, error=r"not a string|PathLike object, not None", under=r"/tokeniz"),
    Origin(
        Cause.MODEL_FILES, error=_ON_PURPOSE, at=r"^transformers/(?:tokenization_|convert_slow)"
    ),
    Origin(Cause.MODEL_FILES, at=_READS_WEIGHTS),
    Origin(Cause.MODEL_FILES, error=r"^FileNotFoundError", under=rf"{_READS_CONFIG}|model_loader/"),
    Origin(Cause.MODEL_FILES, error=rf"{_VALIDATED}(?:Expecting (?:value|prop)|Unterminated str)"),
    Origin(Cause.PARALLEL_LAYOUT, error=rf"^(?=.*{_UNEVEN})(?=.*(?:{_SPLIT}))", unless=_SURE_SLIP),
    Origin(Cause.PARALLEL_LAYOUT, error=_ON_PURPOSE, chain=r"errors? for ParallelConfig"),
    # A fine-tune of the text alone may keep the config of a model with an encoder.
    Origin(
        Cause.WEIGHTS_MISMATCH,
        Detail.NO_ENCODER,
        error=rf"not initialized from checkpoint: .*{_ENCODER}",
        # Any whole name of another part.
        unless=rf"[{{ ]\W(?![\w.]*{_ENCODER})\w+\.[\w.]+\W[,}}]",
    ),
    Origin(
        Cause.WEIGHTS_MISMATCH, Detail.ABSENT, error=r"weights were not initialized from checkpoint"
    ),
    Origin(
        Cause.WEIGHTS_MISMATCH,
        error=r"no module or parameter named|size mismatch for|Attempted to load weight",
    ),
    Origin(Cause.DRIVER, error=rf"{_GPU_ERROR}|NVMLError", under=r":init_device|^vllm/platforms/"),
    Origin(Cause.COMPILE, error=r"^CalledProcessError", under=r":\w*(?:compile|build)"),
    Origin(Cause.WEIGHTS_MISMATCH, under=_LOADS_WEIGHTS),
    Origin(Cause.BROKEN_INSTALL, Detail.IMPORT, under=r":<module>"),
    Origin(
        Cause.UNSUPPORTED_MODEL,
        Detail.TOO_NEW,
        error=rf"'(?!(?:{_OWN_CONFIGS})Config)\w+Config' object has no attribute"
        r"|rope_(?:scaling|type|parameters)|RoPE scaling|validation errors? for Quantization",
    ),
    Origin(
        Cause.UNSUPPORTED_MODEL,
        Detail.TOO_NEW,
        error=_SLIP,
        at=r":_get_and_verify_max_len|:\w*_rope",
    ),
    Origin(
        Cause.UNSUPPORTED_MODEL,
        Detail.TOO_NEW,
        error=r"Unrecognized (?:configuration|processing) class",
    ),
    Origin(Cause.BAD_ARGS, error=r"Cannot find the config file for"),
    Origin(Cause.COMPILE, at=r"^vllm/compilation/|^torch/_(?:inductor|dynamo|functorch)/|^triton/"),
    Origin(Cause.KERNEL, error=_GPU_ERROR, under=r":_?(?:dummy|profile)_\w*run|:capture_|:forward"),
    Origin(Cause.KERNEL, at=r"^(?:flashinfer|flash_attn|triton_kernels|tvm_ffi|cutlass)/"),
    Origin(Cause.DRIVER, error=_GPU_ERROR),
    Origin(Cause.BROKEN_INSTALL, Detail.CLASH, error=_SLIP, at=_OTHER_LIBRARY),
    Origin(
        Cause.BAD_ARGS,
        error=_ON_PURPOSE,
        unless=_SLIP_IN_WORDS,
        at=r"^vllm/(?:engine/arg_utils|config|entrypoints/|envs\.py|platforms/.*:(?:check|verify))",
    ),
    Origin(Cause.KERNEL, error=rf"{_KERNELS}|head.size", unless=_SURE_SLIP, at=r"^(?:vllm|torch)"),
    Origin(
        Cause.KERNEL, error=_ON_PURPOSE, at=r"kernels/linear/|/oracle/|attention/(?:backends|sel)"
    ),
    Origin(
        Cause.UNSUPPORTED_MODEL,
        error=_UNSUPPORTED,
        unless=_SURE_SLIP,
        at=r"^vllm/(?:model_executor|models|transformers_utils|tokenizers)/|^transformers/",
    ),
    Origin(Cause.BAD_ARGS, error=r"\s`?--[a-z]{2}", unless=_SURE_SLIP, at=r"^vllm/|^pydantic"),
    Origin(Cause.ENGINE_BUG, error=rf"{_VALIDATED}.*(?:{_SLIP_IN_WORDS})"),
    Origin(
        Cause.UNSUPPORTED_MODEL,
        error=rf"{_VALIDATED}(?=.*(?:{_UNSUPPORTED}|[Uu]n(?:known|recognized)))"
        r".*(?i:architecture|checkpoint|model.type|quantization|config\.json)",
        chain=r"errors? for ModelConfig",
    ),
    Origin(Cause.UNSUPPORTED_MODEL, error=r"^NotImplementedError: ", at=r"^vllm\w*/"),
    # What vLLM refuses on purpose is no bug of its own, though it cannot be named either.
    Origin(Cause.ENGINE_BUG, error=rf"{_SLIP}|{_SLIP_IN_WORDS}", at=r"^vllm\w*/"),
    # Executors and clients only pass on the errors of other processes.
    Origin(
        Cause.ENGINE_BUG, error="^RuntimeError", at=r"^vllm\w*/(?!(?:v1/)?(?:executor|engine)/)"
    ),
    # torch raises these on behalf of its caller.
    Origin(
        Cause.ENGINE_BUG, under=r"^vllm\w*/", at=r"^torch/(?:nn/|_ops\.py|_tensor\.py|functional)"
    ),
)


def find_origin(origins: tuple[Origin, ...], raised: Raised, trace: str) -> Origin | None:
    return next((origin for origin in origins if origin.fits(raised, trace)), None)

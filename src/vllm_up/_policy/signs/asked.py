"""Signs that what was asked for cannot be had: the model, its format, or the arguments."""

from vllm_up._engine.release import said
from vllm_up._policy.signs.notation import GENERAL, HINT, count, own, sign

CONTEXT_OVER_MODEL = (
    own(
        "all",
        rf"User-specified max_model_len \({count('max_model_len')}\) is greater"
        rf"(?: than the derived max_model_len \([\w.]{{1,60}}={count('model_limit')}(?=\D))?",
        r"is greater than the derived max_model_len",
    ),
)

DTYPE = (
    own(
        "all",
        r"Bfloat16 is only supported on GPUs",
        r"torch\.bfloat16 is not supported for quantization method",
        detail="bfloat16",
    ),
    own(
        "all",
        r"torch\.float\d\d is not supported for quantization method",
        said("0.9.1+", r"does not support float16"),
        detail="float16",
    ),
    sign(
        "vLLM's kernels, Triton",
        said("0.24+", r"FP8 KV cache is not supported"),
        said("0.24+", r"bfloat16 KV cache is not supported"),
        said("0.8.2-0.21, 0.27+", r"does not support fp8 kv-cache"),
        said("0.8-0.20", r"is not compatible with FP8 KV cache"),
        said("0.33+", r"--kv-cache-dtype \w{1,20} is not supported by"),
        said("0.29+", r"requires a BF16[^.:]{0,40} KV cache"),
        said("0.8-0.9, 0.11-0.23, 0.34+", r"Unsupported kv.?cache.?d?type"),
        said("0.4.3+", r"kv-cache is not supported with fp8 checkpoints"),
        r"Unsupported data type of kv cache",
        r"type fp8e4nv not supported in this architecture",
        detail="kv_dtype",
    ),
)

AUTH = (
    sign(
        "the Hub",
        r"GatedRepoError",
        r"access a gated repo",
        r"Cannot access gated repo",
        r"is restricted(?:\. You must| and you are not)",
        r"enable access to public gated repositories",
        r"Invalid user token",
        r"Access Token .{0,60}is expired",
    ),
    sign("the Hub", r"Client Error: (?:Unauthorized|Forbidden)", weight=GENERAL),
)

MODEL_NOT_FOUND = (
    sign(
        "the Hub",
        r"RepositoryNotFoundError",
        r"Repository Not Found for url",
        r"RevisionNotFoundError",
        r"is not a local folder and is not a valid model identifier",
    ),
    sign(
        "the Hub",
        r"Repo id must (?:be in the form|use alphanumeric)",
        r"Incorrect path_or_model_id",
        detail="path",
    ),
    own("all", r"Cannot find any model weights"),
    sign(
        "the Hub",
        r"LocalEntryNotFoundError",
        r"OfflineModeIsEnabled",
        r"We couldn't connect to http",
        r"Max retries exceeded with url: /(?:api/models|[\w./-]{1,200}/resolve)/",
        weight=GENERAL,
        detail="offline",
    ),
    sign(
        "Transformers",
        said("0.8+", r"Invalid repository ID or local directory"),
        said("0.8.3+", r"Could not detect config format"),
        said("0.6.1-0.7", r"No supported config format found"),
        r"does not appear to have a file named",
        r"Can't load the configuration of",
        weight=GENERAL,
    ),
)

UNSUPPORTED_MODEL = (
    sign(
        "Transformers",
        said("all", r"are not supported for now"),
        said("all", r"is not supported by ROCm for now"),
        said("0.10+", r"was supported in vLLM until"),
        said("0.19+", r"is not supported in-tree anymore"),
        r"Transformers does not recognize this architecture",
        said("0.7.2-0.9", r"has no vLLM implementation and the Transformers implementation is not"),
        said("0.7.2+", r"Transformers implementation of .{1,120}? is not compatible"),
        said("0.8.5+", r"Cannot find model module"),
        said("0.10.1+", r"No model architectures are specified"),
        said("all", r"Unknown quantization method"),
    ),
    own(
        "all",
        r"is not supported for the current GPU",
        r"quantization is currently not supported in ROCm",
        detail="quantization",
    ),
    own("0.6.4+", r"failed to be inspected", weight=GENERAL, detail="inspection"),
    sign("Transformers", r"Unrecognized model in", weight=GENERAL),
)

REMOTE_CODE = (
    sign(
        "Transformers",
        r"contains custom code which must be executed",
        r"requires you to execute the \w{1,20} file",
        r"Please pass the argument trust_remote_code=True",
    ),
    # vLLM also says this of a tokenizer that is merely missing.
    own("all", r"--trust-remote-code flag in the CLI", weight=GENERAL),
)

BAD_ARGS = (
    sign(
        "argparse",
        r"error: (?:unrecognized arguments|argument [-\w/]{1,80}:|ambiguous option)",
        r"error: the following arguments are required",
        said("0.5.5-0.11.0", r"you should provide the model as a positional"),
    ),
    own(
        "all",
        rf"max_num_batched_tokens \(\d+\) must be greater than or equal to max_num_seqs "
        rf"\({count('least_batched_tokens')}\)",
        rf"max_num_batched_tokens \(\d+\) is smaller than max_model_len "
        rf"\({count('least_batched_tokens')}\)",
        said("0.8.4+", rf"max_tokens_per_mm_item \({count('least_batched_tokens')}\) is larger"),
        said(
            "0.17-0.26",
            rf"block_size \({count('least_batched_tokens')}\) must be <= max_num_batched_tokens",
        ),
    ),
    own(
        "all",
        said("0.7.3+", r"cannot be greater than (?:the )?max_(?:num_seqs|model_len)"),
        said("to 0.11.0", r"GPU memory utilization must be less than"),
        said("0.6+", r"--enable-auto-tool-choice requires"),
        said("0.6.3+", r"invalid (?:tool call|reasoning) parser"),
        r"does not match the quantization method specified",
        # On some CPUs, and for some tasks, a healthy start says nearly the same.
        said(
            "0.4-0.10",
            r"Chunked prefill (?:is not supported|cannot be used)"
            r"(?!.{0,50}(?:disabl(?:e|ing) it|ALL pooling))",
        ),
        said("0.11.1+", r"customized max_cudagraph_capture_size"),
        said("0.34+", r"max_cudagraph_capture_size cannot be combined with"),
        said("0.29+", r"--language-model-only is incompatible with"),
        said("0.17+", r"does not have enough slots to"),
    ),
    own("0.9+", r"appears to be a URI", detail="port_uri"),
    sign("pydantic", r"validation errors? for", weight=GENERAL),
)

PARALLEL_LAYOUT = (
    own(
        "all",
        rf"attention heads \({count('heads')}\) must be divisible"
        rf"(?: by tensor parallel size \({count('tensor_parallel_size')}\))?",
        said("to 0.5.0", r"must be divisible by pipeline parallel size"),
        said("0.10.2+", r"must be divisible by (?:dcp_size|dcp world size|--decode-context)"),
        said("0.11.1+", r"must be divisible by nnodes"),
        r"size is not aligned with the quantized weight shape",
        said(
            "0.3.3+", r"is not divisible by (?:weight quantization block_|group_size|min_thread_)"
        ),
        r"Pipeline parallelism is (?:not|only) supported",
    ),
    sign(
        "CUDA, NCCL",
        said(
            "0.13+",
            rf"World size \({count('world_size')}\) is larger than the number of available GPUs"
            rf"(?: \({count('gpus')}\))?",
        ),
        said("all", r"number of required \w{1,8} exceeds the total number"),
        said("0.9.1+", r"Not enough resources to allocate"),
        said("0.24+", r"--device-ids index \d+ is out of range"),
        said(
            "0.4.3-0.10",
            r"please set tensor_parallel_size (?:\(\d+\) )?to less than max local gpu count",
        ),
        said("0.11.1+", r"local rank \d+ is out of bounds"),
        said("0.5.5+", r"Cannot provide a placement group"),
        r"invalid device ordinal",
        r"Duplicate GPU detected",
        detail="too_few_gpus",
    ),
    own("all", r"AssertionError: \d{1,9} is not divisible by \d", weight=GENERAL),
    # With Ray, vLLM then waits.
    own(
        "all",
        r"number of required \w{1,8} exceeds the total number",
        said("0.5.5+", r"Waiting for creating a placement group"),
        weight=HINT,
        detail="too_few_gpus",
    ),
)

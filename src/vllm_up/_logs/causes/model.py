"""What was asked for cannot be had: the model, its format, or the arguments."""

from vllm_up._logs.signature import GENERAL, Rows, count, from_vllm, only_in, signature
from vllm_up._situation import Cause, Detail

ROWS = Rows()

ROWS.add(
    Cause.CONTEXT_OVER_MODEL,
    from_vllm(
        "all",
        rf"User-specified max_model_len \({count('max_model_len')}\) is greater"
        rf"(?: than the derived max_model_len \([\w.]{{1,60}}={count('model_limit')}(?=\D))?",
        r"is greater than the derived max_model_len",
    ),
)

ROWS.add(
    Cause.DTYPE,
    from_vllm(
        "all",
        r"Bfloat16 is only supported on GPUs",
        r"torch\.bfloat16 is not supported for quantization method",
        detail=Detail.BFLOAT16,
    ),
    from_vllm(
        "all",
        r"torch\.float\d\d is not supported for quantization method",
        only_in("0.9.1+", r"does not support float16"),
        detail=Detail.FLOAT16,
    ),
    signature(
        "vLLM's kernels, Triton",
        only_in("0.24+", r"FP8 KV cache is not supported"),
        only_in("0.24+", r"bfloat16 KV cache is not supported"),
        only_in("0.8.2-0.21, 0.27+", r"does not support fp8 kv-cache"),
        only_in("0.8-0.20", r"is not compatible with FP8 KV cache"),
        only_in("0.33+", r"--kv-cache-dtype \w{1,20} is not supported by"),
        only_in("0.29+", r"requires a BF16[^.:]{0,40} KV cache"),
        only_in("0.8-0.9, 0.11-0.23, 0.34+", r"Unsupported kv.?cache.?d?type"),
        only_in("0.4.3+", r"kv-cache is not supported with fp8 checkpoints"),
        r"Unsupported data type of kv cache",
        r"type fp8e4nv not supported in this architecture",
        detail=Detail.KV_DTYPE,
    ),
    raised_in=("check_if_supports_dtype", "check_if_gpu_supports_dtype"),
)

ROWS.add(
    Cause.AUTH,
    signature(
        "the Hub",
        r"GatedRepoError",
        r"access a gated repo",
        r"Cannot access gated repo",
        r"is restricted(?:\. You must| and you are not)",
        r"enable access to public gated repositories",
    ),
    # The Hub then answers that even a public model is not found.
    signature(
        "the Hub",
        r"Invalid user token",
        r"Access Token .{0,60}is expired",
        r"Invalid credentials in Authorization header",
        r"OAuth token (?:signature verification failed|has expired)",
        explains=True,
        detail=Detail.EXPIRED,
    ),
    signature("the Hub", r"Client Error: (?:Unauthorized|Forbidden)", weight=GENERAL),
    of_requests=True,
)

ROWS.add(
    Cause.MODEL_NOT_FOUND,
    signature(
        "the Hub",
        r"RepositoryNotFoundError",
        r"Repository Not Found for url",
        r"RevisionNotFoundError",
        r"is not a local folder and is not a valid model identifier",
    ),
    signature(
        "the Hub",
        r"Repo id must (?:be in the form|use alphanumeric)",
        r"Incorrect path_or_model_id",
        detail=Detail.PATH,
    ),
    from_vllm("all", r"Cannot find any model weights"),
    signature(
        "the Hub",
        r"LocalEntryNotFoundError",
        r"OfflineModeIsEnabled",
        r"outgoing traffic has been disabled",
        r"We couldn't connect to http",
        r"Max retries exceeded with url: /(?:api/models|[\w./-]{1,200}/resolve)/",
        weight=GENERAL,
        detail=Detail.OFFLINE,
    ),
    signature(
        "Transformers",
        only_in("0.8+", r"Invalid repository ID or local directory"),
        only_in("0.8.3+", r"Could not detect config format"),
        only_in("0.6.1-0.7", r"No supported config format found"),
        r"does not appear to have a file named",
        r"Can't load the configuration of",
        weight=GENERAL,
    ),
    of_requests=True,
)

ROWS.add(Cause.HUB, of_requests=True)

ROWS.add(Cause.MODEL_FILES, of_requests=True)

ROWS.add(Cause.WEIGHTS_MISMATCH, of_requests=True)

ROWS.add(
    Cause.UNSUPPORTED_MODEL,
    signature(
        "Transformers",
        only_in("all", r"are not supported for now"),
        only_in("all", r"is not supported by ROCm for now"),
        only_in("0.10+", r"was supported in vLLM until"),
        only_in("0.19+", r"is not supported in-tree anymore"),
        r"Transformers does not recognize this architecture",
        only_in(
            "0.7.2-0.9", r"has no vLLM implementation and the Transformers implementation is not"
        ),
        only_in("0.7.2+", r"Transformers implementation of .{1,120}? is not compatible"),
        only_in("0.8.5+", r"Cannot find model module"),
        only_in("0.10.1+", r"No model architectures are specified"),
        only_in("all", r"Unknown quantization method"),
    ),
    from_vllm(
        "all",
        r"is not supported for the current GPU",
        r"quantization is currently not supported in ROCm",
        detail=Detail.QUANTIZATION,
        advice="this GPU cannot run that quantization: use a checkpoint in another format",
    ),
    signature("Transformers", r"Unrecognized model in", weight=GENERAL),
    raised_in=("raise_for_unsupported",),
)

ROWS.add(
    Cause.REMOTE_CODE,
    signature(
        "Transformers",
        r"contains custom code which must be executed",
        r"requires you to execute the \w{1,20} file",
        r"Please pass the argument trust_remote_code=True",
    ),
    # vLLM also says this of a tokenizer that is merely missing.
    from_vllm("all", r"--trust-remote-code flag in the CLI", weight=GENERAL, wraps=True),
    raised_in=("resolve_trust_remote_code",),
)

ROWS.add(
    Cause.BAD_ARGS,
    signature(
        "argparse",
        r"error: (?:unrecognized arguments|argument [-\w/]{1,80}:|ambiguous option)",
        r"error: the following arguments are required",
        only_in("0.5.5-0.11.0", r"you should provide the model as a positional"),
    ),
    from_vllm(
        "all",
        rf"max_num_batched_tokens \(\d+\) must be greater than or equal to max_num_seqs "
        rf"\({count('least_batched_tokens')}\)",
        rf"max_num_batched_tokens \(\d+\) is smaller than max_model_len "
        rf"\({count('least_batched_tokens')}\)",
        only_in("0.8.4+", rf"max_tokens_per_mm_item \({count('least_batched_tokens')}\) is larger"),
        only_in(
            "0.17-0.26",
            rf"block_size \({count('least_batched_tokens')}\) must be <= "
            r"max_num_batched_tokens",
        ),
    ),
    from_vllm(
        "all",
        only_in("0.7.3+", r"cannot be greater than (?:the )?max_(?:num_seqs|model_len)"),
        only_in("to 0.11.0", r"GPU memory utilization must be less than"),
        only_in("0.6+", r"--enable-auto-tool-choice requires"),
        only_in("0.6.3+", r"invalid (?:tool call|reasoning) parser"),
        r"does not match the quantization method specified",
        # On some CPUs, and for some tasks, a healthy start says nearly the same.
        only_in(
            "0.4-0.10",
            r"Chunked prefill (?:is not supported|cannot be used)"
            r"(?!.{0,50}(?:disabl(?:e|ing) it|ALL pooling))",
        ),
        only_in("0.11.1+", r"customized max_cudagraph_capture_size"),
        only_in("0.34+", r"max_cudagraph_capture_size cannot be combined with"),
        only_in("0.29+", r"--language-model-only is incompatible with"),
        only_in("0.17+", r"does not have enough slots to"),
    ),
    from_vllm(
        "0.9+",
        r"appears to be a URI",
        detail=Detail.PORT_URI,
        advice="unset VLLM_PORT: Kubernetes sets it for a Service named vllm, "
        "unless the pod has `enableServiceLinks: false`",
    ),
    signature("pydantic", r"validation errors? for", weight=GENERAL, wraps=True),
    of_requests=True,
)

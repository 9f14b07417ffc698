"""One simulated start for each way of failing that a retry can cure."""

from rigs.hardware import A100, GIB, L4, LLAMA_8B, MIB, model

U, LEN = "--gpu-memory-utilization", "--max-model-len"
SEQS, TOKENS, EAGER = "--max-num-seqs", "--max-num-batched-tokens", "--enforce-eager"
NO_ALL_REDUCE = "--disable-custom-all-reduce"
CHUNKED, TP, MEDIA_CACHE = (
    "--enable-chunked-prefill",
    "--tensor-parallel-size",
    "--mm-processor-cache-gb",
)
TWO = {"machine": (A100, A100)}
WIDE_VOCABULARY = model(15, 16, 8192, sampler=32 * MIB)

# The cause, the line, the world, the most attempts, and all that may change.
CURABLE = [
    ("free_memory", "", {"late_neighbour": 10 * GIB}, 2, {U}),
    ("kv_too_small", "", {"model": model(56, 128, 131072), "machine": (A100,)}, 2, {U}),
    ("kv_too_small", "", {"model": LLAMA_8B}, 2, {U, LEN}),
    (
        "kv_too_small",
        "",
        {"model": model(15, 128, 32768), "version": "0.3.2", "machine": (L4.using(3),)},
        2,
        {U, LEN},
    ),
    ("kv_too_small", "", {"model": LLAMA_8B, "version": "0.6.6"}, 2, {U, LEN, CHUNKED}),
    ("no_kv_memory", "", {"model": model(71, 16, 8192), "machine": (A100,)}, 2, {U}),
    ("no_kv_memory", f"{U} 0.8", {"model": model(14, 16, 8192, peak_gib=4)}, 2, {SEQS, TOKENS}),
    ("oom_profile", "", {"model": model(15, 16, 8192, peak_gib=9)}, 4, {TOKENS, SEQS, U}),
    ("oom_profile", "", {"model": WIDE_VOCABULARY}, 4, {SEQS, U}),
    ("oom_profile", "", {"model": WIDE_VOCABULARY, "version": "0.35.0"}, 4, {SEQS, TOKENS}),
    (
        "oom_profile",
        "",
        {"model": model(15, 16, 32768, peak_gib=9), "version": "0.6.6"},
        2,
        {CHUNKED},
    ),
    ("oom_profile", "", {"warm_up_bytes_per_seq": 12 * MIB}, 2, {U}),
    ("oom_graphs", "", {"model": model(3, 32, 32768, graphs_gib=4)}, 2, {U}),
    ("oom_kv_alloc", "", {"version": "0.6.6", "late_neighbour": 4 * GIB}, 4, {U}),
    ("memory_changed", "", {"neighbours_leaving": 1}, 2, set()),
    (
        "mamba_slots",
        "",
        {"model": model(15, 16, 8192, state=32 * MIB), "version": "0.32.0"},
        2,
        {SEQS},
    ),
    ("host_oom", "", {"build_job_bytes": 6 * GIB}, 2, {"MAX_JOBS", MEDIA_CACHE}),
    ("host_oom", "", {"build_job_bytes": 40 * GIB}, 4, {"MAX_JOBS", MEDIA_CACHE}),
    ("host_oom", "", {"ram": 4 * GIB, "version": "0.6.6"}, 2, {"--swap-space"}),
    ("p2p", "-tp 2", {**TWO, "p2p": "no_ipc"}, 2, {NO_ALL_REDUCE}),
    ("p2p", "-tp 2", {**TWO, "p2p": "refused"}, 4, {NO_ALL_REDUCE, "NCCL_P2P_DISABLE"}),
    (
        "p2p",
        "-tp 2 --up-stall-timeout 1",
        {**TWO, "p2p": "hangs"},
        2,
        {NO_ALL_REDUCE, "NCCL_P2P_DISABLE"},
    ),
    ("compile", "", {"compiler": "damaged"}, 2, {"VLLM_DISABLE_COMPILE_CACHE"}),
    ("compile", "", {"compiler": "broken"}, 2, {EAGER}),
    ("context_over_model", f"{LEN} 100000", {}, 2, {LEN}),
    ("dtype", "--up-allow float16", {"no_bfloat16": True}, 2, {"--dtype"}),
    (
        "oom_weights",
        "--up-allow more-gpus",
        {"model": model(26, 16, 8192), "machine": (L4, L4)},
        2,
        {TP, U},
    ),
    (
        "oom_weights",
        "--up-allow cpu-offload",
        {"model": model(26, 16, 8192)},
        2,
        {"--cpu-offload-gb"},
    ),
    (
        "oom_weights",
        "--up-allow text-only",
        {"model": model(15, 16, 8192, encoder=8 * GIB)},
        2,
        {"--language-model-only"},
    ),
    (
        "kv_too_small",
        f"{U} 0.9 --up-allow fp8-kv",
        {"model": model(15, 128, 49152)},
        2,
        {"--kv-cache-dtype"},
    ),
    ("engine_bug", "", {"crash_unless_eager": True}, 2, {EAGER}),
]

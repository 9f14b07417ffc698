"""The long flags of vLLM's server. scripts/write-flags writes this from its wheels."""

RELEASES = (
    "0.3.2 0.3.3 0.4.0 0.4.1 0.4.2 0.4.3 0.5.0 0.5.1 0.5.2 0.5.3 0.5.4 0.5.5 0.6.0 0.6.1 0.6.2 "
    "0.6.3 0.6.4 0.6.5 0.6.6 0.7.0 0.7.1 0.7.2 0.7.3 0.8.0 0.8.1 0.8.2 0.8.3 0.8.4 0.8.5 0.9.0 "
    "0.9.1 0.9.2 0.10.0 0.10.1 0.10.2 0.11.0 0.11.1 0.11.2 0.12.0 0.13.0 0.14.0 0.15.0 0.16.0 "
    "0.17.0 0.18.0 0.19.0 0.20.0 0.21.0 0.22.0 0.23.0 0.24.0 0.25.0 0.26.0 0.27.0 0.28.0 0.29.0 "
    "0.30.0 0.31.0 0.32.0 0.33.0 0.34.0 0.35.0 0.36.0 "
)
# By the first of those that has them, and the first that no longer has.
FLAGS = {
    ("0.3.2", "0.4.0"): ("max-paddings "),
    ("0.3.2", "0.6.2"): ("engine-use-ray "),
    ("0.3.2", "0.6.4"): ("max-context-len-to-capture "),
    ("0.3.2", "0.7.0"): ("worker-use-ray "),
    ("0.3.2", "0.10.0"): ("device "),
    ("0.3.2", "0.12.0"): ("lora-extra-vocab-size "),
    ("0.3.2", "0.17.0"): ("disable-log-requests "),
    ("0.3.2", "0.18.0"): ("swap-space "),
    ("0.3.2", ""): (
        "allow-credentials allowed-headers allowed-methods allowed-origins api-key block-size "
        "chat-template code-revision disable-custom-all-reduce disable-log-stats download-dir "
        "dtype enable-lora enforce-eager gpu-memory-utilization host kv-cache-dtype load-format "
        "lora-dtype lora-modules max-cpu-loras max-log-len max-lora-rank max-loras max-model-len "
        "max-num-batched-tokens max-num-seqs max-parallel-loading-workers middleware model "
        "pipeline-parallel-size port quantization response-role revision root-path seed "
        "served-model-name ssl-certfile ssl-keyfile tensor-parallel-size tokenizer tokenizer-mode "
        "tokenizer-revision trust-remote-code "
    ),
    ("0.4.0", "0.4.1"): ("forced-num-gpu-blocks "),
    ("0.4.0", "0.5.1"): ("image-feature-size image-input-shape image-input-type image-token-id "),
    ("0.4.0", "0.10.0"): (
        "tokenizer-pool-extra-config tokenizer-pool-size tokenizer-pool-type use-v2-block-manager "
    ),
    ("0.4.0", "0.11.0"): ("scheduler-delay-factor "),
    ("0.4.0", ""): (
        "enable-chunked-prefill enable-prefix-caching max-logprobs ray-workers-use-nsight "
        "ssl-ca-certs ssl-cert-reqs uvicorn-log-level "
    ),
    ("0.4.1", "0.7.0"): ("quantization-param-path "),
    ("0.4.1", "0.8.3"): ("num-speculative-tokens speculative-max-model-len speculative-model "),
    ("0.4.1", "0.11.0"): ("guided-decoding-backend "),
    ("0.4.1", "0.12.0"): ("num-lookahead-slots "),
    ("0.4.1", ""): ("model-loader-extra-config num-gpu-blocks-override skip-tokenizer-init "),
    ("0.4.2", "0.4.3"): ("max-seq_len-to-capture "),
    ("0.4.2", "0.8.3"): ("ngram-prompt-lookup-max ngram-prompt-lookup-min "),
    ("0.4.2", ""): ("fully-sharded-loras "),
    ("0.4.3", "0.8.3"): ("speculative-disable-by-batch-size "),
    ("0.4.3", "0.10.0"): ("long-lora-scaling-factors "),
    ("0.4.3", "0.11.0"): ("max-seq-len-to-capture "),
    ("0.4.3", "0.11.1"): ("rope-scaling "),
    ("0.4.3", ""): ("disable-sliding-window distributed-executor-backend "),
    ("0.5.0", "0.5.1"): (
        "disable-image-processor image-processor image-processor-revision preemption_mode "
    ),
    ("0.5.0", "0.10.0"): ("qlora-adapter-name-or-path "),
    ("0.5.0", "0.11.1"): ("rope-theta "),
    ("0.5.1", "0.8.3"): (
        "spec-decoding-acceptance-method speculative-draft-tensor-parallel-size "
        "typical-acceptance-sampler-posterior-alpha "
        "typical-acceptance-sampler-posterior-threshold "
    ),
    ("0.5.1", "0.11.0"): ("preemption-mode "),
    ("0.5.1", ""): ("otlp-traces-endpoint "),
    ("0.5.2", "0.7.3"): ("model-name system-prompt url "),
    ("0.5.2", "0.10.0"): ("max-prompt-adapter-token max-prompt-adapters prompt-adapters "),
    ("0.5.2", "0.10.2"): ("enable-prompt-adapter "),
    ("0.5.3", "0.8.3"): ("disable-logprobs-during-spec-decoding "),
    ("0.5.3", ""): ("cpu-offload-gb ignore-patterns "),
    ("0.5.4", "0.19.0"): ("disable-frontend-multiprocessing "),
    ("0.5.4", ""): ("return-tokens-as-token-ids "),
    ("0.5.5", "0.8.3"): ("speculative-model-quantization "),
    ("0.5.5", "0.10.1"): ("num-scheduler-steps "),
    ("0.5.5", ""): ("collect-detailed-traces limit-mm-per-prompt "),
    ("0.6.0", "0.10.2"): ("override-neuron-config "),
    ("0.6.0", "0.11.0"): ("disable-async-output-proc "),
    ("0.6.0", ""): ("config enable-auto-tool-choice tool-call-parser "),
    ("0.6.1", ""): ("config-format "),
    ("0.6.2", "0.10.1"): ("multi-step-stream-outputs "),
    ("0.6.2", ""): ("disable-fastapi-docs mm-processor-kwargs "),
    ("0.6.3", "0.8.3"): ("speculative-disable-mqa-scorer "),
    ("0.6.3", ""): ("scheduling-policy tool-parser-plugin "),
    ("0.6.4", "0.6.5"): ("chat-template-text-format "),
    ("0.6.4", "0.11.1"): ("enable-lora-bias "),
    ("0.6.4", "0.12.0"): ("override-pooler-config "),
    ("0.6.4", "0.13.0"): ("task "),
    ("0.6.4", ""): ("allowed-local-media-path enable-prompt-tokens-details hf-overrides "),
    ("0.6.5", "0.6.6"): ("mm-cache-preprocessor "),
    ("0.6.5", "0.7.3"): ("version "),
    ("0.6.5", "0.17.0"): ("logits-processor-pattern "),
    ("0.6.5", ""): (
        "chat-template-content-format compilation-config kv-transfer-config worker-cls "
    ),
    ("0.6.6", "0.13.0"): ("disable-mm-preprocessor-cache "),
    ("0.6.6", ""): ("enable-request-id-headers generation-config "),
    ("0.7.0", "0.28.0"): ("calculate-kv-scales "),
    ("0.7.0", ""): ("enable-sleep-mode "),
    ("0.7.1", "0.10.0"): ("enable-reasoning "),
    ("0.7.1", ""): ("override-generation-config reasoning-parser "),
    ("0.7.2", ""): ("model-impl "),
    ("0.7.3", "0.27.0"): ("max-long-partial-prefills max-num-partial-prefills "),
    ("0.7.3", ""): ("additional-config long-prefill-token-threshold scheduler-cls "),
    ("0.8.0", ""): (
        "enable-expert-parallel enable-server-load-tracking enable-ssl-refresh hf-config-path "
        "show-hidden-metrics-for-version use-tqdm-on-load worker-extension-cls "
    ),
    ("0.8.2", "0.35.0"): ("disable-cascade-attn "),
    ("0.8.2", ""): ("disable-uvicorn-access-log speculative-config "),
    ("0.8.3", ""): ("data-parallel-size prefix-caching-hash-algo "),
    ("0.8.4", ""): ("disable-chunked-mm-input hf-token "),
    ("0.9.0", "0.11.0"): (
        "guided-decoding-disable-additional-properties guided-decoding-disable-any-whitespace "
        "guided-decoding-disable-fallback "
    ),
    ("0.9.0", "0.13.0"): ("cuda-graph-sizes "),
    ("0.9.0", ""): (
        "data-parallel-address data-parallel-rpc-port data-parallel-size-local "
        "data-parallel-start-rank enable-prompt-embeds headless kv-events-config "
        "pt-load-map-location "
    ),
    ("0.9.1", "0.13.0"): ("enable-multimodal-encoder-data-parallel "),
    ("0.9.1", "0.35.0"): ("log-config-file "),
    ("0.9.1", ""): ("api-server-count data-parallel-backend disable-hybrid-kv-cache-manager "),
    ("0.9.2", "0.10.0"): ("expand-tools-even-if-tool-choice-none "),
    ("0.9.2", "0.12.0"): (
        "eplb-log-balancedness eplb-step-interval eplb-window-size num-redundant-experts "
    ),
    ("0.9.2", "0.28.0"): ("override-attention-dtype "),
    ("0.9.2", ""): ("data-parallel-rank enable-eplb enable-force-include-usage media-io-kwargs "),
    ("0.10.0", ""): (
        "async-scheduling data-parallel-hybrid-lb default-mm-loras enable-tokenizer-info-endpoint "
        "interleave-mm-strings logprobs-mode "
    ),
    ("0.10.1", ""): (
        "convert enable-log-outputs enable-log-requests exclude-tools-when-tool-choice-none "
        "kv-sharing-fast-prefill logits-processors mamba-cache-dtype mamba-ssm-cache-dtype "
        "mm-processor-cache-gb runner skip-mm-profiling tool-server uds "
    ),
    ("0.10.2", ""): (
        "decode-context-parallel-size eplb-config h11-max-header-count "
        "h11-max-incomplete-event-size io-processor-plugin kv-cache-memory-bytes log-error-stack "
        "mm-encoder-tp-mode safetensors-load-strategy "
    ),
    ("0.11.0", ""): (
        "allowed-media-domains dbo-decode-token-threshold dbo-prefill-token-threshold enable-dbo "
        "expert-placement-strategy mm-processor-cache-type mm-shm-cache-max-object-size-mb "
        "pooler-config structured-outputs-config trust-request-chat-template video-pruning-rate "
    ),
    ("0.11.1", ""): (
        "aggregate-engine-logging all2all-backend cudagraph-capture-sizes "
        "data-parallel-external-lb dcp-kv-cache-interleave-size "
        "disable-nccl-for-dp-synchronization ec-transfer-config enable-mm-embeds "
        "kv-offloading-backend kv-offloading-size mamba-block-size master-addr master-port "
        "max-cudagraph-capture-size mm-encoder-attn-backend nnodes node-rank "
        "reasoning-parser-plugin stream-interval tokens-only "
    ),
    ("0.12.0", ""): (
        "cp-kv-cache-interleave-size kv-cache-metrics kv-cache-metrics-sample optimization-level "
        "prefill-context-parallel-size "
    ),
    ("0.13.0", ""): (
        "attention-backend attention-config cudagraph-metrics enable-layerwise-nvtx-tracing "
        "profiler-config "
    ),
    ("0.14.0", ""): (
        "allow-deprecated-quantization default-chat-template-kwargs enable-log-deltas "
        "enable-logging-iteration-details enable-mfu-metrics enable-offline-docs "
        "enable-return-routed-experts enable-tower-connector-lora ubatch-size "
    ),
    ("0.15.0", "0.35.0"): ("mamba-cache-mode "),
    ("0.15.0", ""): ("mm-encoder-only ssl-ciphers "),
    ("0.16.0", ""): (
        "disable-access-log-for-endpoints enable-flashinfer-autotune kernel-config "
        "specialize-active-lora weight-transfer-config "
    ),
    ("0.17.0", "0.18.0"): ("use-gpu-for-pooling-score "),
    ("0.17.0", ""): (
        "cpu-offload-params enable-elastic-ep fail-on-environ-validation language-model-only "
        "moe-backend offload-backend offload-group-size offload-num-in-group offload-params "
        "offload-prefetch-step performance-mode "
    ),
    ("0.18.0", ""): (
        "dcp-comm-backend distributed-timeout-seconds enable-ep-weight-filter gdn-prefill-backend "
        "grpc shutdown-timeout "
    ),
    ("0.19.0", ""): (
        "kv-cache-dtype-skip-layers lora-target-modules mm-tensor-ipc reasoning-config "
        "renderer-num-workers scheduler-reserve-full-isl "
    ),
    ("0.20.0", ""): (
        "enable-flash-late-interaction enable-mamba-cache-stochastic-rounding ir-op-priority "
        "mamba-backend mamba-cache-philox-rounds numa-bind numa-bind-cpus numa-bind-nodes "
    ),
    ("0.21.0", ""): (
        "fingerprint-mode fingerprint-value mm-encoder-attn-dtype mm-encoder-fp8-scale-path "
        "mm-encoder-fp8-scale-save-margin mm-encoder-fp8-scale-save-path "
        "safetensors-prefetch-block-size safetensors-prefetch-num-threads "
    ),
    ("0.22.0", ""): (
        "cpu-distributed-timeout-seconds data-parallel-multi-port-external-lb "
        "data-parallel-supervisor-port dp-supervisor-probe-failure-threshold "
        "dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s enable-cumem-allocator "
        "enable-mixed-moe-lora-format linear-backend quantization-config spec-method spec-model "
        "spec-tokens use-fp64-gumbel "
    ),
    ("0.24.0", ""): (
        "device-ids diffusion-config jit-monitor-verbose prefill-schedule-interval watermark "
    ),
    ("0.25.0", ""): (
        "enable-per-request-metrics jit-monitor-mode mm-ipc-gpu-memory-gb model-class-overrides "
    ),
    ("0.26.0", "0.30.0"): ("enable-bf16x3-router-gemm "),
    ("0.26.0", ""): ("enable-moe-shared-loras max-num-scheduled-tokens prefix-match-unit "),
    ("0.27.0", ""): (
        "cohere-format cohere-is-reasoning-model enable-fault-tolerance fault-tolerance-config "
        "kda-prefill-backend mamba-ssu-algorithm mm-hasher-algorithm replayssm-buffer-len "
        "use-replayssm video-pruning-method "
    ),
    ("0.28.0", ""): (
        "ec-manager-config mm-device-do-normalize mm-processor-device return-sampling-mask "
    ),
    ("0.29.0", ""): (
        "dcp-q-replicate enable-batch-sharded-sampling enable-trace-replay max-num-queued-reqs "
        "max-num-queued-tokens per-request-spec-decode-metrics prefix-cache-retention-interval "
        "sse-keep-alive-interval "
    ),
    ("0.30.0", "0.31.0"): ("enable-mamba-fine-grained-prefix-cache "),
    ("0.30.0", ""): (
        "dp-sync-interval elastic-ep-max-dp-size enable-nccl-comm-suspend enable-scale-out "
        "engram-config kda-decode-backend sparse-indexer-topk-backend watermark-config "
    ),
    ("0.31.0", ""): (
        "anthropic-disabled-thinking-effort aux-output-config device-memory-utilization "
        "enable-mamba-shared-prefix-checkpoint log-level logging-config "
        "long-prefill-token-threshold-adaptive max-lora-cls-labels max-num-active-seqs "
        "sleep-preserve-parameter-names swa-bounded-replay tool-strict-level "
        "trust-request-mm-kwargs "
    ),
    ("0.32.0", ""): (
        "custom-histogram-buckets enable-hc-sp enable-shm-tensor-arena grpc-port "
        "sleep-mode-offload-cudagraph "
    ),
    ("0.33.0", ""): ("monokernel reasoning-effort-map sleep-mode-backend watchdog-config "),
    ("0.34.0", ""): (
        "cache-aware-admission-threshold cache-aware-admission-window "
        "checkpoint-prepare-on-startup enable-extensible-kv-cache "
        "headless-client-handshake-address max-num-inflight-kv-loads shuffle-safetensors-files "
    ),
    ("0.35.0", ""): (
        "async-scheduling-depth data-parallel-coordinator-startup-timeout-seconds dbo-schedule "
        "ec-events-config enable-lora-embedding-modules encoder-cache-size lora-split-k-reduction "
        "mamba-prefill-backend masked-token-ids max-async-kv-loads-per-step max-expert-lora-rank "
        "max-tokenize-tokens mm-shm-cache-buffer-name mm-tensor-refs-config "
        "pp-microbatch-min-tokens "
    ),
    ("0.36.0", ""): (
        "all2all-timeout-seconds enable-prefill-hold enable-prompt-token-ids "
        "endpoint-plugin-stop-timeout mm-encoder-fp8-scale-save-every-wrap model-share-config "
        "prefill-hold-max-wait prefill-hold-ttft-weight release-weight-page-cache "
    ),
}

"""Looks for the functions and files by which the launcher reads a traceback."""

import re

from vllm_up._logs.causes import RULES
from vllm_up._logs.log import Frame, Meaning
from vllm_up._logs.scan import Scanner

from .subject import Findings, Subject, unless

FOREIGN = re.compile(r"(?:torch|triton|flashinfer|multiprocessing)/|resolve_trust_remote_code")
# Any other frame is expected in every release.
_RELEASES = {
    "allocate_gpu_cache": "to 0.3",
    "allocate_kv_cache": "0.4+",
    "capture_cudagraphs": "0.10.1-0.33",
    "check_enough_kv_cache_memory": "0.7+",
    "check_if_gpu_supports_dtype": "to 0.10",
    "check_if_supports_dtype": "0.10.2+",
    "check_shm_free_space": "0.27+",
    "compile_or_warm_up_model": "0.6.4+",
    "current_memory_usage": "0.4+",
    "determine_available_memory": "0.7+",
    "determine_num_available_blocks": "0.4.1-0.10",
    "dummy_pooler_run": "0.9.2+",
    "dummy_sampler_run": "0.8+",
    "embed_multimodal": "0.11.1+",
    "extend_kv_cache": "0.34+",
    "get_multimodal_embeddings": "0.6.5-0.11.0",
    "init_cache_engine": "to 0.10",
    "init_device": "0.4+",
    "initialize_cache": "0.4.1-0.10",
    "initialize_from_config": "0.8+",
    r"initialize_kv_cache(?!s)": "0.6.4+",
    "process_weights_after_loading": "0.4.1+",
    "profile_cudagraph_memory": "0.18+",
    "profile_num_available_blocks": "to 0.4.0",
    "raise_for_unsupported": "0.6.3+",
    "raise_if_cache_size_invalid": "0.4.1-0.10",
    "request_memory": "0.14+",
    "run_kv_cache_sizing_warmup": "0.34+",
    "warmup_kernels": "0.34+",
    "warm_up_model": "to 0.10",
    r"device_communicators/custom_all_reduce(?:_utils)?\.py": "0.4.1+",
    "vllm/compilation/": "0.6+",
    r"worker/cache_engine\.py": "to 0.10",
}


def check_frames(subject: Subject) -> Findings:
    rules = [rule for rule in RULES if isinstance(rule.meaning, Frame)]
    scanner = Scanner(rules)
    seen: set[Meaning] = set()
    for path, text in subject.wheel.files.items():
        names = sorted(set(re.findall(r"\bdef (\w+)\(", text)))
        lines = "".join(f'  File "/vllm/{path}", line 1, in {name}\n' for name in names)
        if lines:
            seen.update(hit.meaning for hit in scanner.feed(lines.encode()))
    for rule in rules:
        name = rule.pattern
        if not FOREIGN.match(name) and subject.is_among(_RELEASES.get(name, "all")):
            yield unless(rule.meaning in seen, f"no function or file matches `{name}`")

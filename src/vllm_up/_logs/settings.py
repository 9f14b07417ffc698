"""Reads from a log what vLLM was started with, so that advice can be held to that line."""

import itertools
import re
from collections.abc import Iterator

from vllm_up._request.grammar import Value

# "non-default args: {'max_model_len': 8192, 'speculative_config': {'method': 'mtp'}}"
_ARGS = "non-default args: {"
_KEY_OR_BRACKET = r"[(\[{]|[)\]}]|'(\w+)': "
# "... with config: model='a', dtype=torch.bfloat16, enforce_eager=False". Releases before 0.9 have
# only this. Its other fields hold what vLLM has worked out.
_CONFIG = (
    r"\b((?:tensor|pipeline|data)_parallel_size|enforce_eager|kv_cache_dtype|trust_remote_code"
    r"|disable_custom_all_reduce)=(\w+)"
)
_CPU_CACHE = r"Explicitly set \((\d+)"
_UNSET = ("False", "None")


def read_settings(line: str) -> tuple[dict[str, Value], bool]:
    """The flags or variables in one line of a log, and whether those are all the flags."""
    if size := re.search(_CPU_CACHE, line):
        return {"VLLM_CPU_KVCACHE_SPACE": size[1]}, False
    args = line.partition(_ARGS)[2]
    pairs = _top_level_items(args) if args else re.findall(_CONFIG, line)
    settings: dict[str, Value] = {}
    for name, text in pairs:
        flag = name.replace("_", "-")
        if text not in _UNSET:
            settings[f"--{flag}"] = True if text == "True" else text.strip("'")
        elif args and text == "False":
            settings[f"--no-{flag}"] = True
    return settings, args.endswith("}")


def _top_level_items(text: str) -> Iterator[tuple[str, str]]:
    """Of a dict's repr, after its opening brace. Its values are no literals that Python reads."""
    depth, keys = 0, []
    for found in re.finditer(_KEY_OR_BRACKET, text):
        if found[1] is None:
            depth += 1 if found[0] in "([{" else -1
        elif depth == 0:
            keys.append(found)
    for key, after in itertools.zip_longest(keys, keys[1:]):
        value = text[key.end() : after.start()] if after else text[key.end() :].removesuffix("}")
        yield key[1], value.removesuffix(", ")

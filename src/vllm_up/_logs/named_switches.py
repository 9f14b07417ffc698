"""The settings that vLLM's errors ask for and that change no answer, so that they can be taken.

A log can never name a setting that is not listed here, nor a value of another form.
"""

import re
from dataclasses import dataclass

from vllm_up._logs.components import FORCE_MARLIN
from vllm_up._request import grammar


@dataclass(frozen=True)
class NamedSwitch:
    setting: str
    # A pattern for the values that may be taken. A flag without any takes none.
    values: str = ""
    # Where the message does not spell out the setting with its value: what it says, and a value
    # for when that has no group either.
    asked_by: str = ""
    value: str = ""
    # It chooses a kernel, so `--up-keep kernels` forbids it.
    is_kernel: bool = False
    # A server can die of it too. Any other in a server's error may be a client's text.
    while_serving: bool = False

    def find(self, message: str) -> str | None:
        """The setting as it is typed, if the message asks for it."""
        value = f"[= ]({self.values})" if self.values else ""
        spelled = rf"{_ASKS}{self.setting}{value}(?![\w-])"
        if not (found := re.search("|".join(filter(None, [spelled, self.asked_by])), message)):
            return None
        if not self.values:
            return self.setting
        return f"{self.setting}={next(filter(None, found.groups()), self.value)}"


# "Disable it with --no-x" asks for a flag. "Is not compatible with --x" does not.
_ASKS = r"(?i:\b(?<!not )(?<!n't )(?:set|setting|pass|use|add|try|it with|run with)) [`'\"]?"
# vLLM turns these on by default, also for some models that then refuse them.
_LACKS = r"(?i:not (?:yet )?support {0}|{0} is not (?:yet |currently )?supported)"
_BACKENDS = "TRITON_ATTN|FLASH_ATTN|FLASHINFER|ROCM_AITER_MLA"
_COUNT = r"[1-9]\d{0,6}"

NAMED_SWITCHES = (
    NamedSwitch("--no-enable-extensible-kv-cache"),
    NamedSwitch("--no-enable-prefix-caching", asked_by=_LACKS.format("prefix caching")),
    NamedSwitch("--no-async-scheduling", asked_by=_LACKS.format("async scheduling")),
    NamedSwitch("--allow-deprecated-quantization"),
    NamedSwitch("--enable-expert-parallel"),
    NamedSwitch("--mamba-cache-mode", "align"),
    NamedSwitch(
        "--data-parallel-coordinator-startup-timeout-seconds",
        _COUNT,
        asked_by=r"Set --data-parallel-coordinator-startup-timeout-seconds",
        value="1800",
    ),
    NamedSwitch(
        grammar.BATCHED_TOKENS,
        _COUNT,
        asked_by=rf"max_tokens_per_mm_item \(({_COUNT})\) is larger than max_num_batched"
        rf"|block_size \(({_COUNT})\) must be <= max_num_batched",
    ),
    NamedSwitch(
        "VLLM_KV_CACHE_LAYOUT",
        r"[BLHNC]{5}",
        asked_by=r"set VLLM_KV_CACHE_LAYOUT(?:=| to a [\w -]{1,40}\(e\.g\. )([BLHNC]{5})\b",
    ),
    NamedSwitch("VLLM_USE_BREAKABLE_CUDAGRAPH", "[01]"),
    NamedSwitch(
        "VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE",
        _COUNT,
        asked_by=rf"observed m_numtopk = ({_COUNT})\. Use VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE",
        while_serving=True,
    ),
    NamedSwitch(grammar.ATTENTION, _BACKENDS, is_kernel=True),
    NamedSwitch("VLLM_ATTENTION_BACKEND", _BACKENDS, is_kernel=True),
    NamedSwitch("VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS", "0", is_kernel=True),
    NamedSwitch("VLLM_MORI_EP_V2", "0", is_kernel=True),
    NamedSwitch("INKLING_MULTIMEM_AR", "0", is_kernel=True),
    # This one does change numbers, so it is taken only where Marlin was asked for or is permitted.
    NamedSwitch(FORCE_MARLIN, "1", is_kernel=True),
    NamedSwitch(grammar.ENFORCE_EAGER),
)


def find_named_switch(message: str, *, is_serving: bool = False) -> str | None:
    switches = (each for each in NAMED_SWITCHES if each.while_serving or not is_serving)
    return next(filter(None, (switch.find(message) for switch in switches)), None)


def listed_switch(typed: str) -> NamedSwitch | None:
    """Checks a setting that may have come from a file."""
    setting, _, value = typed.partition("=")
    same = (each for each in NAMED_SWITCHES if each.setting == setting)
    return next((each for each in same if re.fullmatch(each.values, value)), None)

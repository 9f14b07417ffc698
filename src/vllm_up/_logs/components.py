"""The optional parts of vLLM: how to tell that one has failed, and what turns it off."""

import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass

from vllm_up._engine import features
from vllm_up._engine.features import Releases
from vllm_up._engine.release import Engine
from vllm_up._request import grammar
from vllm_up._request.grammar import Value, as_json, nested
from vllm_up._request.request import Request
from vllm_up._situation import Detail


@dataclass(frozen=True)
class Switch:
    # A flag or a variable. With a `key`, one entry of the flag's JSON.
    setting: str
    value: Value
    # Those that know the value. Whether they have the setting, the installation says.
    releases: Releases = features.EVERY_RELEASE
    key: str = ""
    # A variable that is set to 1 with it, in the releases that have that.
    needs: str = ""

    @property
    def typed(self) -> str:
        if self.key:
            return f"{self.setting}={shlex.quote(as_json(nested(self.key, self.value)))}"
        if self.value is False:
            return f"--no-{self.setting.removeprefix('--')}"
        return f"{self.setting}={self.value}"

    def is_in(self, engine: Engine) -> bool:
        has_setting = engine.has_flag(self.setting) and engine.has_variable(self.setting)
        return has_setting and engine.has(self.releases)


@dataclass(frozen=True)
class Component:
    name: str
    title: str
    # The first that the release has is used.
    switches: tuple[Switch, ...]
    # Patterns, for a frame as `path:function` and for an error's text. Either tells it.
    place: str = ""
    error: str = ""
    # Other settings by which a user chooses it.
    also_chosen_by: tuple[str, ...] = ()
    # It is this one only where the log shows that.
    only_with: Detail | None = None
    # The component that it is one kind of, whose switch comes next.
    kind_of: str = ""
    # What runs in its place computes other numbers, and so needs `--up-allow other-kernels`.
    changes_numbers: bool = False

    def switch(self, engine: Engine) -> Switch | None:
        return next((switch for switch in self.switches if switch.is_in(engine)), None)

    @property
    def with_wider(self) -> tuple["Component", ...]:
        return (self, COMPONENT_NAMED[self.kind_of]) if self.kind_of else (self,)

    def chosen_by(self, request: Request) -> str | None:
        names = (*(each.setting for each in self.switches if not each.key), *self.also_chosen_by)
        return next((name for name in names if request.has(name) or name in request.env), None)


def _off(variable: str) -> tuple[Switch]:
    return (Switch(variable, "0"),)


def _attention(backend: str, releases: Releases) -> tuple[Switch, ...]:
    names = (grammar.ATTENTION, "VLLM_ATTENTION_BACKEND")
    return tuple(Switch(name, backend, releases) for name in names)


FORCE_MARLIN = "VLLM_TEST_FORCE_FP8_MARLIN"
_FLASHINFER_MOE = r"^flashinfer/(?:jit/)?fused_moe|fused_moe/\S*(?:flashinfer|trtllm)\w*\.py:apply"
_QUANTIZED = r"(?:fp4|fp8|scaled_mm|cutlass|trtllm)"

# The first that fits counts, so one that may run inside another comes before it.
COMPONENTS = (
    Component("nvls", "NCCL's NVLS", _off("NCCL_NVLS_ENABLE"), error=r"NVLS|nvls\.cc"),
    Component(
        "cumem_host",
        "NCCL's cuMem host memory",
        _off("NCCL_CUMEM_HOST_ENABLE"),
        error=r"ncclCuMemHost",
    ),
    Component(
        "all_reduce_fusion",
        "the fusion of all-reduce and RMSNorm",
        (
            Switch(
                grammar.COMPILATION,
                False,
                features.ALL_REDUCE_FUSION,
                key="pass_config.fuse_allreduce_rms",
            ),
        ),
        place=r"allreduce_rms_fusion\.py|collective_fusion\.py|^flashinfer/comm/",
        error=r"SymmDeviceMemory|trtllm_allreduce_fusion",
    ),
    Component(
        "symmetric_memory",
        "the all-reduce in symmetric memory",
        _off("VLLM_ALLREDUCE_USE_SYMM_MEM"),
        place=r"/symm_mem\.py|/_symmetric_memory/",
        error=r"CUDASymmetricMemory",
    ),
    Component(
        "sampler",
        "FlashInfer's sampler",
        _off("VLLM_USE_FLASHINFER_SAMPLER"),
        place=r"^flashinfer/(?:jit/)?sampling|:flashinfer_sample",
        error=r"SamplingFromProbs|TopKMaskLogits|cached_ops/sampling",
    ),
    Component(
        "deep_gemm",
        "DeepGEMM",
        _off("VLLM_USE_DEEP_GEMM"),
        place=r"deep_gemm\w*(?:\.py|/)",
        error=r"(?i)deep_?gemm",
    ),
    Component(
        "autotuner",
        "FlashInfer's autotuner",
        (Switch(grammar.AUTOTUNE, False),),
        # It also passes on calls that it does not tune, and a kernel is built without it too.
        place=r"\A(?![\s\S]*^flashinfer/jit/)[\s\S]*"
        r"(?::flashinfer_autotune|^flashinfer/autotuner\S*:(?!__call__))",
    ),
    Component(
        "encoder_attention",
        "the media encoder's attention",
        (Switch(grammar.ENCODER_ATTENTION, "TORCH_SDPA"),),
        place=r"(?:vit_attn_wrappers|mm_encoder_attention)\.py:(?!<module)|^xformers/"
        r"|:(?:embed_multimodal|get_multimodal_embeddings|_process_(?:image|video|audio)_input)"
        r"[\s\S]*flash_attn",
        error=r"xformers",
    ),
    Component(
        "aiter_mla",
        "AITER's MLA",
        _off("VLLM_ROCM_USE_AITER_MLA"),
        place=r"aiter_(?:triton_)?mla|^aiter/mla",
    ),
    Component(
        "aiter_moe",
        "AITER's MoE kernels",
        _off("VLLM_ROCM_USE_AITER_MOE"),
        place=r"aiter_(?:fused_)?moe|^aiter/fused_moe",
    ),
    Component(
        "aiter_attention",
        "AITER's attention",
        _off("VLLM_ROCM_USE_AITER_MHA"),
        place=r"rocm_aiter_fa\.py|^aiter/ops/mha",
    ),
    Component("aiter", "AITER", _off("VLLM_ROCM_USE_AITER"), place=r"^aiter/|_aiter_ops\.py"),
    Component(
        "skinny_gemm",
        "ROCm's skinny GEMM",
        _off("VLLM_ROCM_USE_SKINNY_GEMM"),
        place=r":(?:wvSplitK|LLMM1)",
        error=r"skinny_gemms|wvSplitK",
    ),
    Component(
        "latent_attention",
        "the MLA attention backend",
        _attention("TRITON_MLA", features.TRITON_LATENT_ATTENTION),
        place=r"backends/mla/(?:flash|cutlass)(?!\w*sparse)|^flashinfer/mla",
        also_chosen_by=("--attention-config",),
    ),
    Component(
        "attention",
        "the attention backend",
        (
            *_attention("TRITON_ATTN", features.TRITON_ATTENTION),
            *_attention("TRITON_ATTN_VLLM_V1", features.TRITON_ATTENTION_FOR_V1),
        ),
        place=r"attention/backends/(?:flash|flex|rocm_)\w*\.py|flash_attn_interface\.py:(?!<module)"
        r"|^flashinfer/(?:jit/)?(?:prefill|decode|attention|xqa)|:paged_attention_rocm",
        error=r"flash-attention|flash_fwd|FlashAttention|Batch(?:Prefill|Decode)With|TllmGenFmha",
        also_chosen_by=("--attention-config", "VLLM_V1_USE_PREFILL_DECODE_ATTENTION"),
    ),
    # FlashInfer's wheels have these for some Blackwells only. vLLM's own take the same numbers.
    Component(
        "flashinfer_fp4_moe",
        "FlashInfer's FP4 MoE kernel",
        (Switch(grammar.MOE_BACKEND, "cutlass"), *_off("VLLM_USE_FLASHINFER_MOE_FP4")),
        place=_FLASHINFER_MOE,
        only_with=Detail.FP4,
        kind_of="quantized_moe",
    ),
    Component(
        "flashinfer_moe",
        "FlashInfer's MoE kernel",
        (Switch(grammar.MOE_BACKEND, "triton"), *_off("VLLM_USE_FLASHINFER_MOE_FP8")),
        place=_FLASHINFER_MOE,
        kind_of="quantized_moe",
    ),
    Component(
        "flashinfer_linear",
        "FlashInfer's linear kernel",
        (
            Switch(grammar.LINEAR_BACKEND, "cutlass"),
            Switch("VLLM_NVFP4_GEMM_BACKEND", "cutlass", features.CUTLASS_GEMM),
        ),
        place=r"^flashinfer/(?:jit/)?gemm\S*:(?!<module)|:flashinfer_(?:mm_|bmm_|scaled_)",
        kind_of="quantized_linear",
    ),
    Component(
        "quantized_moe",
        "the FP8 or FP4 MoE kernel",
        (Switch(grammar.MOE_BACKEND, "marlin"), Switch(FORCE_MARLIN, "1")),
        place=rf"fused_moe/\S*{_QUANTIZED}|:cutlass_\w*moe",
        error=rf"(?i){_QUANTIZED}.{{0,40}}(?:moe|grouped.?(?:ge)?mm)",
        changes_numbers=True,
    ),
    Component(
        "quantized_linear",
        "the FP8 or FP4 linear kernel",
        (
            Switch(grammar.LINEAR_BACKEND, "marlin", needs=FORCE_MARLIN),
            Switch("VLLM_NVFP4_GEMM_BACKEND", "marlin", features.MARLIN_GEMM, needs=FORCE_MARLIN),
            Switch(FORCE_MARLIN, "1"),
        ),
        place=rf"(?:layers/quantization|kernels/linear)/\S*{_QUANTIZED}\S*:apply"
        r"|:cutlass_scaled|^flashinfer/gemm",
        error=r"(?i)cutlass.{0,40}(?:gemm|scaled.{0,5}mm)|fp[48] gemm",
        changes_numbers=True,
    ),
)
COMPONENT_NAMED = {component.name: component for component in COMPONENTS}


def find_component(trace: str, errors: str, shown: Collection[Detail]) -> Component | None:
    """The part that has failed: by its frames first, since an error may name what it suggests."""
    possible = [each for each in COMPONENTS if each.only_with in (None, *shown)]
    by_place = (each for each in possible if each.place and re.search(each.place, trace, re.M))
    by_error = (each for each in possible if each.error and re.search(each.error, errors))
    return next(by_place, None) or next(by_error, None)

"""Models of real shapes with no weights, for `--load-format dummy`."""

import fcntl
import json
import math
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

import huggingface_hub

from rigs import real
from rigs.installs import ROOT

FOLDERS = ROOT / ".cache/models"
TOKENIZER = ("tokenizer.json", "tokenizer_config.json")


@dataclass(frozen=True)
class Shape:
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int = 8
    vocab_size: int = 128256
    max_position_embeddings: int = 131072
    model_type: str = "llama"
    # The rest of its config. A model with any gets no file of weights, so `plan` knows less of it.
    more: dict = field(default_factory=dict)


def _of(architecture, **more):
    return {"architectures": [architecture], **more}


_EXPERTS = {"num_experts_per_tok": 6, "moe_intermediate_size": 1408}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_CLIP = {
    "model_type": "clip_vision_model",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 24,
    "image_size": 336,
    "patch_size": 14,
}
# An image stands in a prompt as this token, which the tokenizer has and no prompt needs.
_IMAGE_TOKEN, _IMAGE_TOKEN_ID = "<repo_name>", 3
_PROCESSOR = {
    "processor_config.json": {
        "processor_class": "LlavaProcessor",
        "image_token": _IMAGE_TOKEN,
        "patch_size": 14,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    },
    "preprocessor_config.json": {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 336},
        "crop_size": {"height": 336, "width": 336},
    },
}

MODELS = {
    "tiny": Shape(2, 512, 1024, 8, 4, vocab_size=49152),
    "tiny-qwen": Shape(2, 512, 1024, 8, 4, 49152, 40960, "qwen3"),
    "1b": Shape(16, 2048, 8192, 32),
    "8b": Shape(32, 4096, 14336, 32),
    "qwen-8b": Shape(36, 4096, 12288, 32, 8, 151936, 40960, "qwen3"),
    # With its whole context, it just fits a Spark.
    "42b": Shape(47, 8192, 28672, 64),
    "70b": Shape(80, 8192, 28672, 64),
    "moe": Shape(
        24,
        2048,
        6144,
        16,
        8,
        151936,
        262144,
        "qwen3_moe",
        _of("Qwen3MoeForCausalLM", num_experts=32, **_EXPERTS),
    ),
    "mla": Shape(
        27,
        2048,
        10944,
        16,
        16,
        102400,
        163840,
        "deepseek_v2",
        _of(
            "DeepseekV2ForCausalLM",
            n_routed_experts=36,
            n_shared_experts=2,
            first_k_dense_replace=1,
            q_lora_rank=None,
            n_group=1,
            topk_group=1,
            topk_method="greedy",
            **_LATENT,
            **_EXPERTS,
        ),
    ),
    # Five of six layers have a sliding window.
    "windows": Shape(
        36,
        3840,
        15360,
        16,
        8,
        262144,
        262144,
        "gemma3_text",
        _of(
            "Gemma3ForCausalLM",
            head_dim=256,
            sliding_window=1024,
            hidden_activation="gelu_pytorch_tanh",
            tie_word_embeddings=True,
        ),
    ),
    # Three of four layers keep a recurrent state.
    "hybrid": Shape(
        32,
        4096,
        14336,
        32,
        8,
        65536,
        1048576,
        "lfm2",
        _of(
            "Lfm2ForCausalLM",
            layer_types=["conv", "conv", "conv", "full_attention"] * 8,
            block_dim=4096,
            block_ff_dim=14336,
            conv_dim=4096,
            block_auto_adjust_ff_dim=False,
        ),
    ),
    "vision": Shape(32, 4096, 14336, 32, more={"vision_config": _CLIP}),
    "tiny-vision": Shape(
        2, 512, 1024, 8, 4, 49152, 4096, more={"vision_config": {**_CLIP, "num_hidden_layers": 2}}
    ),
    "awq": Shape(64, 5120, 27648, 40, more={"quantization_config": _AWQ, "torch_dtype": "float16"}),
}


def config(shape: Shape) -> dict[str, object]:
    sizes = asdict(shape)
    more = sizes.pop("more")
    vision = more.pop("vision_config", None)
    text = {
        **sizes,
        "architectures": [f"{shape.model_type.title()}ForCausalLM"],
        "head_dim": shape.hidden_size // shape.num_attention_heads,
        "torch_dtype": "bfloat16",
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **more,
    }
    if not vision:
        return text
    parts = {"text_config": text, "vision_config": vision, "image_token_index": _IMAGE_TOKEN_ID}
    return _of("LlavaForConditionalGeneration", model_type="llava", torch_dtype="bfloat16", **parts)


def tensors(shape: Shape) -> dict[str, tuple[int, ...]]:
    hidden, inner = shape.hidden_size, shape.intermediate_size
    kv = hidden // shape.num_attention_heads * shape.num_key_value_heads
    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    if shape.model_type == "qwen3":
        head = (hidden // shape.num_attention_heads,)
        layer |= {"self_attn.q_norm": head, "self_attn.k_norm": head}
    words = (shape.vocab_size, hidden)
    found = {"model.embed_tokens": words, "model.norm": (hidden,), "lm_head": words}
    for index in range(shape.num_hidden_layers):
        found |= {f"model.layers.{index}.{part}": size for part, size in layer.items()}
    return found


def write_weights(path: Path, sizes: dict[str, tuple[int, ...]]) -> None:
    """Writes a header and a hole, which takes no disk and shows the forecast the model's size."""
    header, end = {}, 0
    for name, size in sizes.items():
        start, end = end, end + 2 * math.prod(size)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": size, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def model_folder(name: str) -> Path:
    """The folder of a model, which is written at its first use."""
    folder, text = FOLDERS / name, json.dumps(config(MODELS[name]), indent=1)
    folder.mkdir(parents=True, exist_ok=True)
    with (FOLDERS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        written = folder / "config.json"
        if not written.exists() or written.read_text() != text:
            for file in TOKENIZER:
                source = huggingface_hub.hf_hub_download(real.MODEL, file, revision=real.revision())
                shutil.copyfile(source, folder / file)
            if not MODELS[name].more:
                write_weights(folder / "model.safetensors", tensors(MODELS[name]))
            if "vision_config" in MODELS[name].more:
                for file, settings in _PROCESSOR.items():
                    (folder / file).write_text(json.dumps(settings))
            written.write_text(text)
    return folder


def write_shards(name: str, folder: Path, count: int = 3) -> None:
    """A copy of a model as the Hub would have it, with weights of zero in shards and an index."""
    shutil.copytree(model_folder(name), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    sizes, weight_map = list(tensors(MODELS[name]).items()), {}
    for index in range(count):
        file, part = f"model-{index + 1:05}-of-{count:05}.safetensors", dict(sizes[index::count])
        write_weights(folder / file, part)
        weight_map |= {f"{tensor}.weight": file for tensor in part}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

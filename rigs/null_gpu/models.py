"""Models of real shapes with no weights, for `--load-format dummy`."""

import fcntl
import json
import math
import shutil
from dataclasses import asdict, dataclass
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


MODELS = {
    "tiny": Shape(2, 512, 1024, 8, 4, vocab_size=49152),
    "1b": Shape(16, 2048, 8192, 32),
    "8b": Shape(32, 4096, 14336, 32),
    "qwen-8b": Shape(36, 4096, 12288, 32, 8, 151936, 40960, "qwen3"),
    # With its whole context, it just fits a Spark.
    "42b": Shape(47, 8192, 28672, 64),
    "70b": Shape(80, 8192, 28672, 64),
}


def config(shape: Shape) -> dict[str, object]:
    return {
        **asdict(shape),
        "architectures": [f"{shape.model_type.title()}ForCausalLM"],
        "head_dim": shape.hidden_size // shape.num_attention_heads,
        "torch_dtype": "bfloat16",
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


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
    words = (shape.vocab_size, hidden)
    found = {"model.embed_tokens": words, "model.norm": (hidden,), "lm_head": words}
    for index in range(shape.num_hidden_layers):
        found |= {f"model.layers.{index}.{part}": size for part, size in layer.items()}
    return found


def write_weights(path: Path, shape: Shape) -> None:
    """Writes a header and a hole, which takes no disk and shows the forecast the model's size."""
    header, end = {}, 0
    for name, size in tensors(shape).items():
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
            write_weights(folder / "model.safetensors", MODELS[name])
            written.write_text(text)
    return folder

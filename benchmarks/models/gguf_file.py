"""Writes a decoder from `mnnjax.models` as llama.cpp's quantizer would: Q4_0, with a tied table in Q8_0."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from mnnjax.models import Llama

_NAMES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}


def encode(model: Llama, params: dict[str, Any]) -> tuple[gguf.GGUFWriter, dict[str, Any]]:
    """A file's contents for unstacked parameters, with no tokenizer, and the parameters they stand for."""
    writer = gguf.GGUFWriter(None, "llama")
    width, inner = params["layers"][0]["up_proj"].shape
    writer.add_context_length(model.context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(model.layers)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_layer_norm_rms_eps(model.norm_epsilon)
    writer.add_rope_freq_base(model.rope_theta)
    writer.add_vocab_size(model.vocabulary)
    writer.add_tokenizer_model("none")

    def add(name: str, rows: Any, kind: str, rotary: bool = False) -> np.ndarray:
        encoding = gguf.GGMLQuantizationType[kind]
        stored = gguf.quantize(np.ascontiguousarray(rows), encoding)
        # llama.cpp rotates neighbouring features, where the checkpoint pairs the halves of a head.
        paired = (
            stored.reshape(-1, 2, model.head_size // 2, stored.shape[1]).swapaxes(1, 2) if rotary else stored
        )
        writer.add_tensor(f"{name}.weight", paired.reshape(stored.shape), raw_dtype=encoding)
        return gguf.dequantize(stored, encoding)

    def add_layer(index: int, name: str, weight: Any) -> np.ndarray:
        kind = "Q4_0" if weight.ndim == 2 else "F32"
        return add(f"blk.{index}.{_NAMES[name]}", np.asarray(weight).T, kind, name in ("q_proj", "k_proj")).T

    rounded = {
        "embed_tokens": add("token_embd", params["embed_tokens"], "Q8_0"),
        "norm": add("output_norm", params["norm"], "F32"),
        "layers": [
            {name: add_layer(index, name, weight) for name, weight in layer.items()}
            for index, layer in enumerate(params["layers"])
        ],
    }
    return writer, rounded


def write(path: Path, writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

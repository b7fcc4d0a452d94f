"""Writes small random decoders, as Transformers saves them."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 300,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500,
    "tie_word_embeddings": False,
}

QWEN3_MOE = {"model_type": "qwen3_moe", "moe_intermediate_size": 96, "intermediate_size": 32}
QWEN3_MOE |= {"num_experts": 16, "num_experts_per_tok": 3, "norm_topk_prob": True}
GEMMA3 = {"model_type": "gemma3_text", "num_hidden_layers": 6, "head_dim": 16, "query_pre_attn_scalar": 16}
GEMMA3 |= {
    "sliding_window": 5,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "rope_local_base_freq": 30.0,
}
GEMMA3 |= {"tie_word_embeddings": True}


@pytest.fixture
def tiny_llama(tmp_path):
    """Writes a random decoder with an untied head and biases, and returns its folder.

    Its tokens are the words w0 to w31, or those of a tokenizer and a few spare ones.
    """

    def write(tokenizer=None, **changes):
        size = tokenizer.get_vocab_size() + 4 if tokenizer else 32
        family, layers = (
            changes.get("model_type", "llama"),
            6 if changes.get("model_type") == "gemma3_text" else 2,
        )
        biased = {"llama": "k", "qwen2": "qkv"}.get(family, "")
        shapes = {
            "model.embed_tokens.weight": (size, 64),
            "lm_head.weight": (size, 64),
            "model.norm.weight": (64,),
        }
        layer = {"q": (64, 64), "k": (32, 64), "v": (32, 64), "o": (64, 64)}
        layer = {f"self_attn.{name}_proj": shape for name, shape in layer.items()}
        mlps = ["mlp"]
        if family == "qwen3_moe":
            mlps, layer["mlp.gate"] = [f"mlp.experts.{index}" for index in range(16)], (16, 64)
        for mlp in mlps:
            layer |= {f"{mlp}.gate_proj": (96, 64), f"{mlp}.up_proj": (96, 64), f"{mlp}.down_proj": (64, 96)}
        layer |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
        if family == "gemma3_text":
            layer |= {"pre_feedforward_layernorm": (64,), "post_feedforward_layernorm": (64,)}
        if family.startswith(("qwen3", "gemma3")):
            layer |= {"self_attn.q_norm": (16,), "self_attn.k_norm": (16,)}
        for index in range(layers):
            shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
            for name in (f"self_attn.{letter}_proj" for letter in biased):
                shapes[f"model.layers.{index}.{name}.bias"] = layer[name][:1]
        random = np.random.default_rng(0)
        tensors = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
        if changes.get("tie_word_embeddings"):
            del tensors["lm_head.weight"]
        words = {"type": "WordLevel", "vocab": {f"w{n}": n for n in range(32)}, "unk_token": "w0"}
        plain = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Whitespace"},
            "model": words,
        }
        folder = tmp_path / "modèle 1"
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": size} | changes))
        (folder / "tokenizer.json").write_text(
            tokenizer.to_str() if tokenizer else json.dumps(plain), "utf-8"
        )
        return folder

    return write

"""Where llama.cpp keeps each parameter of a `Llama`."""

import numpy as np

ROPE_DIVISORS = "rope_freqs.weight"
OUTER_NAMES = {"embed_tokens": "token_embd.weight", "lm_head": "output.weight", "norm": "output_norm.weight"}

_MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
}


def tensor_name(layer: int, name: str) -> str:
    module, kind = _MODULES[name.removesuffix("_bias")], "bias" if name.endswith("_bias") else "weight"
    return f"blk.{layer}.{module}.{kind}"


def layout_of(name: str) -> str:
    """How `Llama` holds a parameter. The file has the outputs first in all."""
    return "IO" if name.endswith("_proj") else "OI"


def file_order(architecture: str, name: str, outputs: int, head_size: int) -> np.ndarray | None:
    """Which of a parameter's outputs each row of the file holds, if they are reordered.

    For "llama" alone, llama.cpp rotates neighbouring features, where `Llama` pairs the halves of a head.
    """
    if architecture != "llama" or not name.startswith(("q_proj", "k_proj")):
        return None
    return np.arange(outputs).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()

"""The families of decoders. All that sets one apart from another is in its record here.

To add a family, write its `Architecture`, and give `Llama` a field for any step that it lacks.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from gguf import MODEL_TENSOR, TENSOR_NAMES

from mnnjax._formats.json_settings import Settings


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A parameter of `Llama`, and where files keep it.

    Attributes:
        axes: Its sizes as `Llama` holds it, by their names in `Shapes.sizes`.
        module: Transformers' name for the module that holds it. In a layer, that follows "model.layers.N.".
        gguf_module: The same in GGUF, or None if llama.cpp has no place for it.
        layout: "IO" for a projection, which `Llama` holds transposed. Files have the outputs first.
        is_bias: Whether it is the module's bias, which a file may leave out, or else its weight.
        switch: The key in config.json that says whether there is such a bias, if one does.
        is_interleaved: Whether GGUF puts the two halves of each head in turns, as llama.cpp then rotates
            neighbouring features.
    """

    axes: tuple[str, ...]
    module: str
    gguf_module: MODEL_TENSOR | None
    layout: str = "OI"
    is_bias: bool = False
    switch: str | None = None
    is_interleaved: bool = False

    def gguf_name(self, layer: int | None = None) -> str | None:
        if self.gguf_module is None:
            return None
        return f"{TENSOR_NAMES[self.gguf_module].format(bid=layer)}.{'bias' if self.is_bias else 'weight'}"


Table = Mapping[str, Parameter]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A family of decoders.

    Attributes:
        gguf_name: Its "general.architecture". A file is read as the first family with that name.
        layer: The parameters of each layer.
        defaults: The defaults of config.json that differ from Llama's.
        sliding_layers: Given config.json and the number of layers, those that attend within a window unless
            "layer_types" says otherwise. It gives None if the model has no windows at all.
        gguf_scales_rotation: Whether llama.cpp reads a divisor for each rotary frequency.
    """

    gguf_name: str
    layer: Table
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    sliding_layers: Callable[[Settings, int], range | None] = lambda config, layers: None
    gguf_scales_rotation: bool = False


# The sizes that all families state, by their keys in config.json and in GGUF.
_SIZE_KEYS = {
    "layers": ("num_hidden_layers", "block_count"),
    "context": ("max_position_embeddings", "context_length"),
    "width": ("hidden_size", "embedding_length"),
    "inner": ("intermediate_size", "feed_forward_length"),
    "heads": ("num_attention_heads", "attention.head_count"),
    "kv_heads": ("num_key_value_heads", "attention.head_count_kv"),
    "head_size": ("head_dim", "attention.key_length"),
}
CONFIG_KEYS = {name: key for name, (key, _) in _SIZE_KEYS.items()}
GGUF_KEYS = {name: key for name, (_, key) in _SIZE_KEYS.items()}

OUTER = {  # The parameters outside the layers are the same in all families.
    "embed_tokens": Parameter(("vocabulary", "width"), "model.embed_tokens", MODEL_TENSOR.TOKEN_EMBD),
    "norm": Parameter(("width",), "model.norm", MODEL_TENSOR.OUTPUT_NORM),
    "lm_head": Parameter(("vocabulary", "width"), "lm_head", MODEL_TENSOR.OUTPUT),
}
ROPE_DIVISORS = Parameter(("pairs",), "", MODEL_TENSOR.ROPE_FREQS)  # Only GGUF keeps them as a tensor.

_ATTENTION = {
    "q_proj": Parameter(("width", "queries"), "self_attn.q_proj", MODEL_TENSOR.ATTN_Q, "IO"),
    "k_proj": Parameter(("width", "keys"), "self_attn.k_proj", MODEL_TENSOR.ATTN_K, "IO"),
    "v_proj": Parameter(("width", "keys"), "self_attn.v_proj", MODEL_TENSOR.ATTN_V, "IO"),
    "o_proj": Parameter(("queries", "width"), "self_attn.o_proj", MODEL_TENSOR.ATTN_OUT, "IO"),
}
_MLP = {
    "gate_proj": Parameter(("width", "inner"), "mlp.gate_proj", MODEL_TENSOR.FFN_GATE, "IO"),
    "up_proj": Parameter(("width", "inner"), "mlp.up_proj", MODEL_TENSOR.FFN_UP, "IO"),
    "down_proj": Parameter(("inner", "width"), "mlp.down_proj", MODEL_TENSOR.FFN_DOWN, "IO"),
}
_NORMS = {
    "input_layernorm": Parameter(("width",), "input_layernorm", MODEL_TENSOR.ATTN_NORM),
    "post_attention_layernorm": Parameter(("width",), "post_attention_layernorm", MODEL_TENSOR.FFN_NORM),
}
_HEAD_NORMS = {
    "q_norm": Parameter(("head_size",), "self_attn.q_norm", MODEL_TENSOR.ATTN_Q_NORM),
    "k_norm": Parameter(("head_size",), "self_attn.k_norm", MODEL_TENSOR.ATTN_K_NORM),
}
_INTERLEAVED_ATTENTION = _ATTENTION | {
    name: dataclasses.replace(_ATTENTION[name], is_interleaved=True) for name in ("q_proj", "k_proj")
}


def _biases(projections: Table, **changes: Any) -> dict[str, Parameter]:
    return {
        f"{name}_bias": dataclasses.replace(
            weight, axes=weight.axes[1:], layout="OI", is_bias=True, **changes
        )
        for name, weight in projections.items()
    }


def _qwen_sliding_layers(config: Settings, layers: int) -> range | None:
    if not config.flag("use_sliding_window", False):
        return None
    return range(config.size("max_window_layers", 28, low=0), layers)


ARCHITECTURES = {  # by Transformers' "model_type"
    "llama": Architecture(
        "llama",
        _INTERLEAVED_ATTENTION
        | _MLP
        | _NORMS
        | _biases(_INTERLEAVED_ATTENTION, switch="attention_bias")
        | _biases(_MLP, switch="mlp_bias"),
        gguf_scales_rotation=True,
    ),
    "mistral": Architecture(
        "llama",
        _INTERLEAVED_ATTENTION | _MLP | _NORMS,
        {"num_key_value_heads": 8, "sliding_window": 4096},
        lambda config, layers: range(layers),
        gguf_scales_rotation=True,
    ),
    "qwen2": Architecture(
        "qwen2",
        _ATTENTION
        | _MLP
        | _NORMS
        | _biases({name: _ATTENTION[name] for name in ("q_proj", "k_proj", "v_proj")}),
        {"num_key_value_heads": 32, "sliding_window": 4096},
        _qwen_sliding_layers,
    ),
    "qwen3": Architecture(
        "qwen3",
        _ATTENTION
        | _MLP
        | _NORMS
        | _HEAD_NORMS
        | _biases(_ATTENTION, switch="attention_bias", gguf_module=None),
        {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
        _qwen_sliding_layers,
    ),
}

"""The families of decoders. All that sets one apart from another is in its record here.

To add a family, write its `Architecture`, and give `Llama` a field for any step that it lacks.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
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
        stays_float: Whether the commands leave it alone. A router is small, and an error in it changes
            which experts run.
    """

    axes: tuple[str, ...]
    module: str
    gguf_module: MODEL_TENSOR | None
    layout: str = "OI"
    is_bias: bool = False
    switch: str | None = None
    is_interleaved: bool = False
    stays_float: bool = False

    @property
    def is_experts(self) -> bool:
        """Whether it stacks a matrix for each expert. Their numbers take the place of "{}" in `module`."""
        return len(self.axes) == 3

    @property
    def is_optional(self) -> bool:
        """Whether a model may lack it: a bias, or an output head that is tied to the embedding table."""
        return self.is_bias or self.gguf_module == MODEL_TENSOR.OUTPUT

    def gguf_name(self, layer: int | None = None) -> str | None:
        if self.gguf_module is None:
            return None
        return f"{TENSOR_NAMES[self.gguf_module].format(bid=layer)}.{'bias' if self.is_bias else 'weight'}"


Table = Mapping[str, Parameter]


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

Fields = Mapping[str, Any]  # Fields of a `Llama` by name, or all of `Shapes.sizes`.


def _one_rotation(config: Settings) -> Settings:
    # Transformers lets the older key replace the newer one as a whole.
    return config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """A family of decoders.

    Attributes:
        gguf_name: Its "general.architecture". A file is read as the first family with that name.
        layer: The parameters of each layer.
        defaults: The defaults of config.json that differ from Llama's.
        sliding_layers: Given config.json and the number of layers, those that attend within a window unless
            "layer_types" says otherwise. It gives None if the model has no windows at all.
        gguf_scales_rotation: Whether llama.cpp reads a divisor for each rotary frequency.
        required: The keys of config.json that are supported at only one value.
        size_keys: The keys of the common sizes, in config.json and in GGUF.
        rotation: Finds the settings of the rotary embedding in config.json.
        norm_offset: What Transformers adds to the weight of each norm. `Llama` and GGUF hold the sum.
        config_section: Where config.json has the decoder's settings, if it is part of a larger model.
        module_prefix: What the names of its modules begin with in that case.
        from_config: Gives the family's own fields of `Llama`, from config.json and the common fields.
        from_gguf: Gives them as llama.cpp takes them, from a file's keys and the common fields.
        to_gguf: Gives those keys. A model is written only if `from_gguf` turns them back into its fields.
    """

    gguf_name: str
    layer: Table
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    sliding_layers: Callable[[Settings, int], Collection[int] | None] = lambda config, layers: None
    gguf_scales_rotation: bool = False
    required: Mapping[str, Any] = dataclasses.field(default_factory=lambda: {"hidden_act": "silu"})
    size_keys: Mapping[str, tuple[str, str]] = dataclasses.field(default_factory=lambda: _SIZE_KEYS)
    rotation: Callable[[Settings], Settings] = _one_rotation
    norm_offset: float = 0
    config_section: str | None = None
    module_prefix: str = ""
    from_config: Callable[[Settings, Fields], Fields] = lambda config, fields: {}
    from_gguf: Callable[[Settings, Fields], Fields] = lambda settings, fields: {}
    to_gguf: Callable[[Fields], Mapping[str, Any]] = lambda fields: {}

    @property
    def config_keys(self) -> dict[str, str]:
        return {name: key for name, (key, _) in self.size_keys.items()}

    @property
    def gguf_keys(self) -> dict[str, str]:
        return {name: key for name, (_, key) in self.size_keys.items()}

    def windowed_layers(self, config: Settings, layers: int) -> tuple[int, ...]:
        """Returns the indices of the layers that attend only within a window."""
        if (sliding := self.sliding_layers(config, layers)) is None:
            return ()
        sliding = set(sliding)
        full, windowed = kinds = ("full_attention", "sliding_attention")
        default = tuple(windowed if index in sliding else full for index in range(layers))
        chosen = config.texts("layer_types", default)
        if len(chosen) != layers or not set(chosen) <= set(kinds):
            raise config.refusal("layer_types", f"it must give each of {layers} layers one of {kinds}")
        return tuple(index for index, kind in enumerate(chosen) if kind == windowed)


def windows(fields: Fields, windowed_layers: Collection[int], window: int) -> tuple[int, ...]:
    """Returns the `windows` of a `Llama` in which these layers attend to the latest `window` tokens."""
    if not windowed_layers or window >= fields["context"]:
        return ()
    windowed = set(windowed_layers)
    return tuple(window if index in windowed else fields["context"] for index in range(fields["layers"]))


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
    """Returns the bias that goes with each of these projections."""
    return {
        f"{name}_bias": dataclasses.replace(
            weight, axes=weight.axes[1:], layout="OI", is_bias=True, **changes
        )
        for name, weight in projections.items()
    }


_ATTENTION_BIASES_NOT_IN_GGUF = _biases(_ATTENTION, switch="attention_bias", gguf_module=None)


def _qwen_sliding_layers(config: Settings, layers: int) -> range | None:
    if not config.flag("use_sliding_window", False):
        return None
    return range(config.size("max_window_layers", 28, low=0), layers)


# Every sixth layer of Gemma 3 sees all tokens. The others are local: they have a window, and a rotary
# embedding of their own.
_GEMMA_PERIOD = 6


def _gemma_local_layers(layers: int, period: int) -> tuple[int, ...]:
    return tuple(index for index in range(layers) if (index + 1) % period)


def _gemma_rotation(config: Settings) -> Settings:
    rope = config.section("rope_parameters").section("full_attention")
    return Settings(config.path, rope.values | config.section("rope_scaling").values, "rope_scaling.")


def _gemma_from_config(config: Settings, fields: Fields) -> Fields:
    local = config.section("rope_parameters").section("sliding_attention")
    local.require(rope_type="default", partial_rotary_factor=1)
    return {
        "local_layers": _GEMMA3.windowed_layers(config, fields["layers"]),
        "local_rope_theta": local.number("rope_theta", config.number("rope_local_base_freq", 10000)),
        "embedding_scale": fields["width"] ** 0.5,
        "attention_scale": config.number("query_pre_attn_scalar") ** -0.5,
        "activation": "gelu",
    }


def _gemma_from_gguf(settings: Settings, fields: Fields) -> Fields:
    settings.require(final_logit_softcapping=0)
    window = settings.size("attention.sliding_window", 0, low=0)
    period = settings.size("attention.sliding_window_pattern", _GEMMA_PERIOD)
    local_layers = _gemma_local_layers(fields["layers"], period) if window else ()
    # No key has the scale. llama.cpp knows the one model that differs, the 27B, by its number of layers.
    scalar = fields["width"] // fields["heads"] if fields["layers"] == 62 else fields["head_size"]
    return {
        "windows": windows(fields, local_layers, window),
        "local_layers": local_layers,
        "local_rope_theta": settings.number("rope.freq_base_swa", 10000),
        "embedding_scale": fields["width"] ** 0.5,
        "attention_scale": scalar**-0.5,
        "activation": "gelu",
    }


def _gemma_to_gguf(fields: Fields) -> Fields:
    window = min((fields["context"], *fields["windows"])) if fields["local_layers"] else 0
    return {
        "context_length": int(fields["context"]),
        "attention.sliding_window": int(window),
        "rope.freq_base_swa": float(fields["local_rope_theta"]),
    }


_GEMMA_NORMS = {  # What Transformers calls post_attention_layernorm here is not the MLP's norm.
    "input_layernorm": _NORMS["input_layernorm"],
    "attention_output_norm": Parameter(("width",), "post_attention_layernorm", MODEL_TENSOR.ATTN_POST_NORM),
    "post_attention_layernorm": Parameter(("width",), "pre_feedforward_layernorm", MODEL_TENSOR.FFN_NORM),
    "mlp_output_norm": Parameter(("width",), "post_feedforward_layernorm", MODEL_TENSOR.FFN_POST_NORM),
}
_GEMMA3 = Architecture(
    gguf_name="gemma3",
    layer=_ATTENTION | _MLP | _GEMMA_NORMS | _HEAD_NORMS | _ATTENTION_BIASES_NOT_IN_GGUF,
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "eos_token_id": 1,
    },
    sliding_layers=lambda config, layers: _gemma_local_layers(
        layers, config.size("sliding_window_pattern", _GEMMA_PERIOD)
    ),
    required={
        "hidden_activation": "gelu_pytorch_tanh",
        "use_bidirectional_attention": False,
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
    },
    rotation=_gemma_rotation,
    norm_offset=1,
    from_config=_gemma_from_config,
    from_gguf=_gemma_from_gguf,
    to_gguf=_gemma_to_gguf,
)


def _experts(settings: Settings, count_key: str, active_key: str) -> dict[str, Any]:
    experts, active = settings.size(count_key), settings.size(active_key)
    if active > experts:
        raise settings.refusal(active_key, f"there are {experts} experts")
    return {"experts": experts, "active_experts": active}


def _qwen_experts_from_config(config: Settings, fields: Fields) -> Fields:
    count_key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    normalizes = config.flag("norm_topk_prob", False)
    return _experts(config, count_key, "num_experts_per_tok") | {"normalizes_experts": normalizes}


_MIXTURE = {
    "router": Parameter(("width", "experts"), "mlp.gate", MODEL_TENSOR.FFN_GATE_INP, "IO", stays_float=True),
    "gate_experts": Parameter(
        ("experts", "width", "inner"), "mlp.experts.{}.gate_proj", MODEL_TENSOR.FFN_GATE_EXP, "IO"
    ),
    "up_experts": Parameter(
        ("experts", "width", "inner"), "mlp.experts.{}.up_proj", MODEL_TENSOR.FFN_UP_EXP, "IO"
    ),
    "down_experts": Parameter(
        ("experts", "inner", "width"), "mlp.experts.{}.down_proj", MODEL_TENSOR.FFN_DOWN_EXP, "IO"
    ),
}
_QWEN3_MOE = Architecture(
    gguf_name="qwen3moe",
    layer=_ATTENTION | _MIXTURE | _NORMS | _HEAD_NORMS | _ATTENTION_BIASES_NOT_IN_GGUF,
    defaults={"num_key_value_heads": 4, "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8},
    sliding_layers=lambda config, layers: range(layers) if config.flag("use_sliding_window", False) else None,
    required={"hidden_act": "silu", "decoder_sparse_step": 1, "mlp_only_layers": []},
    size_keys=_SIZE_KEYS | {"inner": ("moe_intermediate_size", "expert_feed_forward_length")},
    from_config=_qwen_experts_from_config,
    from_gguf=lambda settings, fields: (
        _experts(settings, "expert_count", "expert_used_count") | {"normalizes_experts": True}
    ),
    to_gguf=lambda fields: {
        "expert_count": int(fields["experts"]),
        "expert_used_count": int(fields["active_experts"]),
        "feed_forward_length": int(fields["inner"] * fields["active_experts"]),
    },
)

ARCHITECTURES = {  # by Transformers' "model_type"
    "llama": Architecture(
        gguf_name="llama",
        layer=_INTERLEAVED_ATTENTION
        | _MLP
        | _NORMS
        | _biases(_INTERLEAVED_ATTENTION, switch="attention_bias")
        | _biases(_MLP, switch="mlp_bias"),
        gguf_scales_rotation=True,
    ),
    "mistral": Architecture(
        gguf_name="llama",
        layer=_INTERLEAVED_ATTENTION | _MLP | _NORMS,
        defaults={"num_key_value_heads": 8, "sliding_window": 4096},
        sliding_layers=lambda config, layers: range(layers),
        gguf_scales_rotation=True,
    ),
    "qwen2": Architecture(
        gguf_name="qwen2",
        layer=_ATTENTION
        | _MLP
        | _NORMS
        | _biases({name: _ATTENTION[name] for name in ("q_proj", "k_proj", "v_proj")}),
        defaults={"num_key_value_heads": 32, "sliding_window": 4096},
        sliding_layers=_qwen_sliding_layers,
    ),
    "qwen3": Architecture(
        gguf_name="qwen3",
        layer=_ATTENTION | _MLP | _NORMS | _HEAD_NORMS | _ATTENTION_BIASES_NOT_IN_GGUF,
        defaults={"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
        sliding_layers=_qwen_sliding_layers,
    ),
    "qwen3_moe": _QWEN3_MOE,
    "gemma3_text": _GEMMA3,
    "gemma3": dataclasses.replace(_GEMMA3, config_section="text_config", module_prefix="language_model."),
}

"""Reads a decoder's `config.json` with the meaning that Transformers gives it."""

from typing import Any

import numpy as np

from mnnjax._formats.json_settings import Settings
from mnnjax.models._llama import Llama
from mnnjax.models._pretrained import Pretrained

# The architectures, with those of their defaults that are not Llama's.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
}
_QUANTIZERS = ("gptq", "awq", "compressed-tensors")
_LARGEST = 1 << 16  # of the sizes that take memory before any tensor bears them out


def _rotary(config: Settings, head_size: int) -> tuple[float, tuple[float, ...]]:
    """The base of the rotary frequencies, and what each is divided by."""
    # Transformers lets the older key replace the newer one as a whole.
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    for settings in (config, rope):
        settings.require(partial_rotary_factor=1, rope_interleaved=False)
    for key, value in rope.values.items():
        if isinstance(value, dict):
            raise rope.refusal(key, "all layers must share one rotary embedding")
    theta = rope.number("rope_theta", config.number("rope_theta", Llama.rope_theta))
    key = "rope_type" if "rope_type" in rope else "type"
    if rope.text(key, "default") == "default":
        return theta, ()
    if rope.text(key) != "llama3":
        raise rope.refusal(key, "only 'default' and 'llama3' are supported")
    factor, low, high = (rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    if high <= low:
        raise rope.refusal("high_freq_factor", "it must exceed low_freq_factor")
    key = "original_max_position_embeddings"
    trained = config.size(key, rope.size(key, config.size("max_position_embeddings")))
    # A pair that turns `high` times in the trained context is kept; one that turns `low` times is slowed.
    turns = trained / (2 * np.pi) * theta ** -(np.arange(0, head_size, 2) / head_size)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return theta, tuple((1 / (kept + (1 - kept) / factor)).tolist())


def _windows(config: Settings, architecture: str, layers: int, context: int) -> tuple[int, ...]:
    if architecture == "llama" or (
        architecture != "mistral" and not config.flag("use_sliding_window", False)
    ):
        return ()
    first = 0 if architecture == "mistral" else config.size("max_window_layers", 28, low=0)
    kinds = ("full_attention", "sliding_attention")
    chosen = config.texts("layer_types", tuple(kinds[index >= first] for index in range(layers)))
    if len(chosen) != layers or not set(chosen) <= set(kinds):
        raise config.refusal("layer_types", f"it must give each of {layers} layers one of {kinds}")
    window = min(config.size("sliding_window", context), context)
    windows = tuple(window if kind == "sliding_attention" else context for kind in chosen)
    return windows if min(windows) < context else ()


def _check_quantization(config: Settings) -> None:
    quantization = config.section("quantization_config")
    if quantization.values and quantization.text("quant_method", "gptq") not in _QUANTIZERS:
        raise quantization.refusal("quant_method", f"only {', '.join(_QUANTIZERS)} are supported")
    if quantization.values.get("transform_config"):
        raise quantization.refusal("transform_config", "rotations of the activations are not supported")


def describe(source: Pretrained) -> Llama:
    """The model that a configuration stands for. No weight is read."""
    architecture = source.config.text("model_type", "") or source.config.text("architecture", "")
    if architecture not in _DEFAULTS:
        raise source.refusal(
            f"has the architecture {architecture!r}, but only {', '.join(_DEFAULTS)} are supported. Try "
            '"HuggingFaceTB/SmolLM2-135M".'
        )
    config = Settings(source.config.path, _DEFAULTS[architecture] | source.config.values)
    config.require(hidden_act="silu", is_causal=True)
    _check_quantization(config)
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refusal("num_key_value_heads", f"it must divide the {heads} attention heads")
    head_size = config.size("head_dim", config.size("hidden_size") // heads)
    if head_size % 2 or not 0 < head_size <= _LARGEST:
        key = "head_dim" if "head_dim" in config else "hidden_size"
        raise config.refusal(key, f"heads must have an even size of up to {_LARGEST}, not {head_size}")
    layers, context = config.size("num_hidden_layers"), config.size("max_position_embeddings")
    if layers > _LARGEST:
        raise config.refusal("num_hidden_layers", f"the limit is {_LARGEST}")
    theta, divisors = _rotary(config, head_size)
    generation = source.settings("generation_config.json")
    return Llama(
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=config.size("vocab_size"),
        context=context,
        stop_tokens=generation.indices("eos_token_id", config.indices("eos_token_id", ())),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope_theta=theta,
        rope_divisors=divisors,
        windows=_windows(config, architecture, layers, context),
    )

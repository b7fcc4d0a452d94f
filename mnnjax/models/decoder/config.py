"""Reads a decoder's `config.json` with the meaning that Transformers gives it."""

import os

import numpy as np

from mnnjax._formats.json_settings import Settings
from mnnjax.models._pretrained import Pretrained
from mnnjax.models.decoder.architectures import ARCHITECTURES, CONFIG_KEYS
from mnnjax.models.decoder.checkpoint import Shapes
from mnnjax.models.decoder.model import Llama

_QUANTIZERS = ("gptq", "awq", "compressed-tensors")


def _rotary(config: Settings, head_size: int) -> tuple[float, tuple[float, ...]]:
    """Returns the base of the rotary frequencies, and what each is divided by."""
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


def _windows(config: Settings, model: Llama) -> tuple[int, ...]:
    layers, context = model.layers, model.context
    if (sliding := ARCHITECTURES[model.architecture].sliding_layers(config, layers)) is None:
        return ()
    full, windowed = kinds = ("full_attention", "sliding_attention")
    chosen = config.texts("layer_types", tuple(windowed if at in sliding else full for at in range(layers)))
    if len(chosen) != layers or not set(chosen) <= set(kinds):
        raise config.refusal("layer_types", f"it must give each of {layers} layers one of {kinds}")
    window = min(config.size("sliding_window", context), context)
    windows = tuple(window if kind == windowed else context for kind in chosen)
    return windows if min(windows) < context else ()


def _check_quantization(config: Settings) -> None:
    quantization = config.section("quantization_config")
    if quantization.values and quantization.text("quant_method", "gptq") not in _QUANTIZERS:
        raise quantization.refusal("quant_method", f"only {', '.join(_QUANTIZERS)} are supported")
    if quantization.values.get("transform_config"):
        raise quantization.refusal("transform_config", "rotations of the activations are not supported")


def describe(source: Pretrained) -> Shapes:
    """Returns the model that a configuration stands for. No weight is read."""
    name = source.config.text("model_type", "") or source.config.text("architecture", "")
    if (architecture := ARCHITECTURES.get(name)) is None:
        raise source.refusal(
            f"has the architecture {name!r}, but only {', '.join(ARCHITECTURES)} are supported. Try "
            '"HuggingFaceTB/SmolLM2-135M".'
        )
    config = Settings(source.config.path, {**architecture.defaults, **source.config.values})
    config.require(hidden_act="silu", is_causal=True)
    _check_quantization(config)
    generation = source.settings("generation_config.json")
    shapes = Shapes.read(config, CONFIG_KEYS, architecture=name, vocabulary=config.size("vocab_size"))
    theta, divisors = _rotary(config, shapes.model.head_size)
    return shapes.with_model(
        stop_tokens=generation.indices("eos_token_id", config.indices("eos_token_id", ())),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope_theta=theta,
        rope_divisors=divisors,
        windows=_windows(config, shapes.model),
        origin=os.path.abspath(source.folder),
    )

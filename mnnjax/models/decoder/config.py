"""Reads a decoder's `config.json` with the meaning that Transformers gives it."""

import os

import numpy as np

from mnnjax._formats.json_settings import Settings
from mnnjax.models._pretrained import Pretrained
from mnnjax.models.decoder.architectures import ARCHITECTURES, windows
from mnnjax.models.decoder.model import Llama
from mnnjax.models.decoder.shapes import Shapes

_QUANTIZERS = ("gptq", "awq", "compressed-tensors", "bitsandbytes")


def _rotary(config: Settings, rope: Settings, head_size: int) -> tuple[float, tuple[float, ...]]:
    """Returns the base of the rotary frequencies, and what each is divided by."""
    for settings in (config, rope):
        settings.require(partial_rotary_factor=1, rope_interleaved=False)
    for key, value in rope.values.items():
        if isinstance(value, dict):
            raise rope.refusal(key, "all layers must share one rotary embedding")
    theta = rope.number("rope_theta", config.number("rope_theta", Llama.rope_theta))
    type_key = "rope_type" if "rope_type" in rope else "type"
    scaling = rope.text(type_key, "default")
    if scaling == "default":
        return theta, ()
    if scaling == "linear":
        return theta, (rope.number("factor"),) * (head_size // 2)
    if scaling == "llama3":
        return theta, _llama3_divisors(config, rope, theta, head_size)
    raise rope.refusal(type_key, "only 'default', 'linear' and 'llama3' are supported")


def _llama3_divisors(config: Settings, rope: Settings, theta: float, head_size: int) -> tuple[float, ...]:
    """Llama 3 slows only the long wavelengths, judged by how often they turn in the trained context.

    A pair of features that turns `high` times or more keeps its frequency. One that turns `low` times or
    fewer is slowed by `factor`, and those in between are blended.
    """
    factor, low, high = (rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    if high <= low:
        raise rope.refusal("high_freq_factor", "it must exceed low_freq_factor")
    key = "original_max_position_embeddings"
    trained = config.size(key, rope.size(key, config.size("max_position_embeddings")))
    turns = trained / (2 * np.pi) * theta ** -(np.arange(0, head_size, 2) / head_size)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return tuple((1 / (kept + (1 - kept) / factor)).tolist())


def _check_quantization(config: Settings) -> None:
    quantization = config.section("quantization_config")
    if quantization.values and quantization.text("quant_method", "gptq") not in _QUANTIZERS:
        raise quantization.refusal("quant_method", f"only {', '.join(_QUANTIZERS)} are supported")
    if quantization.values.get("transform_config"):
        raise quantization.refusal("transform_config", "rotations of the activations are not supported")


def decoder_config(source: Pretrained) -> tuple[str, Settings]:
    """Returns a model's family, and its decoder's settings with that family's defaults."""
    name = source.config.text("model_type", "") or source.config.text("architecture", "")
    if (architecture := ARCHITECTURES.get(name)) is None:
        raise source.refusal(
            f"has the architecture {name!r}, but only {', '.join(ARCHITECTURES)} are supported. Try "
            '"HuggingFaceTB/SmolLM2-135M".'
        )
    section = source.config.section(architecture.config_section).values if architecture.config_section else {}
    # The outer settings override the section's, unless they are null.
    outer = {
        key: value for key, value in source.config.values.items() if value is not None or key not in section
    }
    return name, Settings(source.config.path, {**architecture.defaults, **section, **outer})


def describe(source: Pretrained) -> Shapes:
    """Returns the model that a configuration stands for. No weight is read."""
    name, config = decoder_config(source)
    architecture, generation = ARCHITECTURES[name], source.settings("generation_config.json")
    config.require(is_causal=True, **architecture.required)
    _check_quantization(config)
    shapes = Shapes.read(
        config, architecture.config_keys, architecture=name, vocabulary=config.size("vocab_size")
    )
    model = shapes.model
    theta, divisors = _rotary(config, architecture.rotation(config), model.head_size)
    windowed = architecture.windowed_layers(config, model.layers)
    window = config.size("sliding_window", model.context) if windowed else model.context
    return shapes.with_model(
        stop_tokens=generation.indices("eos_token_id", config.indices("eos_token_id", ())),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope_theta=theta,
        rope_divisors=divisors,
        windows=windows(shapes.sizes, windowed, window),
        origin=os.path.abspath(source.folder),
        **architecture.from_config(config, shapes.sizes),
    )

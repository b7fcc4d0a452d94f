"""Writes a `Llama` as llama.cpp reads it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.gguf.encoding import BLOCK, encode
from mnnjax._formats.gguf.writer import Encoded, write_gguf
from mnnjax._formats.importing import summarize
from mnnjax._formats.json_settings import Settings
from mnnjax._params.weights import Weights
from mnnjax.models.decoder.architectures import ARCHITECTURES, OUTER, ROPE_DIVISORS, Parameter
from mnnjax.models.decoder.checkpoint import Checkpoint
from mnnjax.models.decoder.gguf_reading import SAMPLING_KEYS, interleaving
from mnnjax.models.decoder.gguf_tokenizer import to_metadata
from mnnjax.models.decoder.loading import open_checkpoint
from mnnjax.models.decoder.model import Llama, Params
from mnnjax.models.decoder.sampling import Sampler
from mnnjax.models.decoder.shapes import Shapes

GGUF_HOLDS = (
    f"It holds floats, and Quant(bits, block_size={BLOCK}, symmetric=True, coefficient=False) with 4, 5 or 8 "
    "bits."
)

_OP = "export_model"


def _has_divisor_for_each_frequency(model: Llama) -> bool:
    """Whether the rotary scaling needs a tensor. One divisor for all frequencies is a key instead."""
    return len(set(model.rope_divisors)) > 1


def check_holds(op: str, shapes: Shapes, names: Collection[str]) -> None:
    """Refuses a model that llama.cpp would compute differently. `names` are its layers' parameters."""
    model, architecture = shapes.model, ARCHITECTURES[shapes.model.architecture]
    table = architecture.layer
    lost = [name for name in sorted(names) if name not in table or table[name].gguf_module is None]
    if _has_divisor_for_each_frequency(model) and not architecture.gguf_scales_rotation:
        lost.append("a divisor for each rotary frequency")
    written = Settings(Path(), dict(architecture.to_gguf(shapes.sizes)))
    for name, read_back in architecture.from_gguf(written, shapes.sizes).items():
        if read_back != getattr(model, name):
            lost.append(f"{name}={getattr(model, name)}")
    if lost:
        order = " An order puts a projection's groups in activation order." if set(names) - set(table) else ""
        raise ValueError(
            f"{op}: GGUF's {architecture.gguf_name} has no place for {', '.join(lost)}.{order} Keep the "
            "model in a folder, or with mnnjax.save."
        )


def text_metadata(checkpoint: Checkpoint, model: Llama) -> dict[str, Any]:
    """Returns the keys for the tokenizer, and for the sampling settings that differ from greedy ones."""
    sampler = Sampler.of(_OP, checkpoint.generation_config(), {})
    if not sampler.temperature:
        sampler = Sampler(repetition_penalty=sampler.repetition_penalty)
    changed = {name: value for name, value in vars(sampler).items() if value != getattr(Sampler, name)}
    sampling = {
        SAMPLING_KEYS[name]: value if name == "top_k" else float(value) for name, value in changed.items()
    }
    return to_metadata(checkpoint.tokenizer(), model) | sampling


def _model_metadata(shapes: Shapes) -> dict[str, Any]:
    model, architecture = shapes.model, ARCHITECTURES[shapes.model.architecture]
    # Unless a family has keys for its windows, llama.cpp runs the same model only within the shortest.
    sizes = shapes.sizes | {"context": min((model.context, *model.windows))}
    own: dict[str, Any] = {key: int(sizes[name]) for name, key in architecture.gguf_keys.items()}
    own |= {
        "vocab_size": int(model.vocabulary),
        "attention.value_length": int(model.head_size),
        "attention.layer_norm_rms_epsilon": float(model.norm_epsilon),
        "rope.dimension_count": int(model.head_size),
        "rope.freq_base": float(model.rope_theta),
    }
    if len(set(model.rope_divisors)) == 1:
        own |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(model.rope_divisors[0])}
    own |= architecture.to_gguf(shapes.sizes)
    general = {"general.architecture": architecture.gguf_name, "general.quantization_version": 2}
    return general | {f"{architecture.gguf_name}.{key}": value for key, value in own.items()}


def _parts(model: Llama, small: Any) -> tuple[Shapes, Params, list[Params]]:
    """Returns the checked parameters: those outside the layers, and those of each layer."""
    weights = Weights.of(_OP, small)
    try:
        outer = dict(weights.fill(weights.values))
        layers = outer.pop("layers")
        if isinstance(layers, dict):  # They are stacked for scan.
            stacks = jax.tree.map(np.asarray, layers)
            count = len(stacks["input_layernorm"])
            layers = [jax.tree.map(lambda leaf, i=index: leaf[i], stacks) for index in range(count)]
        shapes = Shapes(model, *layers[0]["up_experts" if model.experts else "up_proj"].shape[-2:])
        fault = shapes.fault(outer, layers)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        fault = repr(error)
    if fault:
        raise ValueError(
            f"{_OP}: these are not the model's parameters: {fault}. Pass all that compress gave."
        )
    if outer.get("lm_head") is outer["embed_tokens"]:
        del outer["lm_head"]
    return shapes, outer, layers


def write_llama(path: Path, model: Llama, small: Any) -> None:
    shapes, outer, layers = _parts(model, small)
    check_holds(_OP, shapes, {name for layer in layers for name in layer})
    metadata = _model_metadata(shapes)
    if model.origin is None:
        metadata["tokenizer.ggml.model"] = "none"
    else:
        metadata |= text_metadata(open_checkpoint(_OP, model.origin), model)
    tensors: dict[Any, Encoded] = {}
    refused: dict[str, str] = {}

    def add(where: str, parameter: Parameter, weight: Any, layer: int | None = None) -> None:
        try:
            shape, kind, data = encode(weight, parameter.layout)
        except UnsupportedLayer as reason:
            refused[where] = f"it {reason}"
        else:
            rows = data[interleaving(len(data), model.head_size)] if parameter.is_interleaved else data
            tensors[parameter.gguf_name(layer)] = Encoded(shape, kind, rows)

    if _has_divisor_for_each_frequency(model):
        add("rope_divisors", ROPE_DIVISORS, np.array(model.rope_divisors, np.float32))
    for name, weight in outer.items():
        add(name, OUTER[name], weight)
    for index, layer in enumerate(layers):
        for name, weight in layer.items():
            add(f"layers/{index}/{name}", ARCHITECTURES[model.architecture].layer[name], weight, index)
    if refused:
        raise ValueError(
            f"{_OP}: GGUF cannot hold these exactly:{summarize(refused, most_lines=6)}\n{GGUF_HOLDS}"
        )
    write_gguf(_OP, path, metadata, tensors)

"""Writes a `Llama` as llama.cpp reads it."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.gguf import tokenizer
from mnnjax._formats.gguf.encoding import BLOCK, encode
from mnnjax._formats.gguf.llama_names import OUTER_NAMES, ROPE_DIVISORS, file_order, layout_of, tensor_name
from mnnjax._formats.gguf.writer import Encoded, write_gguf
from mnnjax._formats.importing import summarize
from mnnjax._params.weights import Weights
from mnnjax.models._checkpoint import Checkpoint, Shapes
from mnnjax.models._llama import Llama, Params
from mnnjax.models._llama_loading import open_checkpoint

_OP = "export_model"
_QWEN2_BIASES = {"q_proj_bias", "k_proj_bias", "v_proj_bias"}


def tokenizer_metadata(checkpoint: Checkpoint, model: Llama) -> dict[str, Any]:
    source = checkpoint.tokenizer()
    pipeline = json.loads(source.pipeline.to_str())
    try:
        metadata = tokenizer.to_metadata(pipeline, model.vocabulary, source.named_tokens, model.stop_tokens)
    except tokenizer.UnsupportedTokenizer as reason:
        raise checkpoint.refusal(
            f"has a tokenizer that GGUF cannot hold: {reason}. Keep the model in a folder instead."
        ) from None
    return metadata | ({tokenizer.TEMPLATE: source.template} if source.template else {})


def architecture_of(op: str, model: Llama, names: Collection[str]) -> str:
    """The one of llama.cpp's that has room for layers with these parameters."""
    biases = {name for name in names if name.endswith("_bias")}
    if "q_norm" not in names:
        return "qwen2" if biases == _QWEN2_BIASES and not model.rope_divisors else "llama"
    if biases or model.rope_divisors:
        raise ValueError(
            f"{op}: GGUF's qwen3 has no place for {', '.join(sorted(biases)) or 'scaled rotary embeddings'}. "
            "Keep the model in a folder, or with mnnjax.save."
        )
    return "qwen3"


def _model_metadata(architecture: str, shapes: Shapes) -> dict[str, Any]:
    model = shapes.model
    sizes = {
        # These architectures have no window in llama.cpp, so they are the same model only within one.
        "context_length": int(min((model.context, *model.windows))),
        "embedding_length": shapes.width,
        "feed_forward_length": shapes.inner,
        "block_count": int(model.layers),
        "vocab_size": int(model.vocabulary),
        "attention.head_count": int(model.heads),
        "attention.head_count_kv": int(model.kv_heads),
        "attention.key_length": int(model.head_size),
        "attention.value_length": int(model.head_size),
        "attention.layer_norm_rms_epsilon": float(model.norm_epsilon),
        "rope.dimension_count": int(model.head_size),
        "rope.freq_base": float(model.rope_theta),
    }
    general = {"general.architecture": architecture, "general.quantization_version": 2}
    return general | {f"{architecture}.{key}": value for key, value in sizes.items()}


def _parts(model: Llama, small: Any) -> tuple[Shapes, Params, list[Params]]:
    """The checked parameters: those outside the layers, and those of each layer."""
    weights = Weights.of(_OP, small)
    try:
        outer = dict(weights.fill(weights.values))
        layers = outer.pop("layers")
        if isinstance(layers, dict):
            stacks = jax.tree.map(np.asarray, layers)
            count = len(stacks["input_layernorm"])
            layers = [jax.tree.map(lambda leaf, i=index: leaf[i], stacks) for index in range(count)]
        shapes = Shapes(model, *layers[0]["up_proj"].shape)
        fault = shapes.fault(outer, layers)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        fault = repr(error)
    if fault:
        raise ValueError(
            f"{_OP}: these are not the model's parameters: {fault}. Pass all that compress returned."
        )
    if outer.get("lm_head") is outer["embed_tokens"]:
        del outer["lm_head"]
    return shapes, outer, layers


def write_llama(path: Path, model: Llama, small: Any) -> None:
    shapes, outer, layers = _parts(model, small)
    architecture = architecture_of(_OP, model, {name for layer in layers for name in layer})
    metadata = _model_metadata(architecture, shapes)
    if model.origin is None:
        metadata["tokenizer.ggml.model"] = "none"
    else:
        metadata |= tokenizer_metadata(open_checkpoint(_OP, model.origin), model)
    tensors: dict[str, Encoded] = {}
    refused: dict[str, str] = {}

    def add(where: str, name: str, tensor: str, weight: Any) -> None:
        try:
            shape, kind, data = encode(weight, layout_of(name))
        except UnsupportedLayer as reason:
            refused[where] = f"it {reason}"
        else:
            order = file_order(architecture, name, shape[0], model.head_size)
            tensors[tensor] = Encoded(shape, kind, data if order is None else data[order])

    if model.rope_divisors:
        add("rope_divisors", "", ROPE_DIVISORS, np.array(model.rope_divisors, np.float32))
    for name, weight in outer.items():
        add(name, name, OUTER_NAMES[name], weight)
    for index, layer in enumerate(layers):
        for name, weight in layer.items():
            if name.endswith("_order"):
                refused[f"layers/{index}/{name}"] = "it puts a projection's groups in activation order"
            else:
                add(f"layers/{index}/{name}", name, tensor_name(index, name), weight)
    if refused:
        raise ValueError(
            f"{_OP}: GGUF cannot hold these exactly:{summarize(refused, most_lines=6)}\nIt holds floats, and "
            f"Quant(bits, block_size={BLOCK}, symmetric=True, coefficient=False) with 4, 5 or 8 bits."
        )
    write_gguf(_OP, path, metadata, tensors)

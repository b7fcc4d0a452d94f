"""Reads a decoder's weights as Transformers saves them."""

import os
from typing import Any

import jax
import numpy as np

from mnnjax._formats.safetensors.matrices import stack_layers
from mnnjax.models._llama import Llama, Params
from mnnjax.models._llama_config import describe
from mnnjax.models._pretrained import Pretrained


def _load_bias(source: Pretrained, module: str, outputs: int) -> np.ndarray | None:
    name, architecture = f"{module}.bias", source.config.text("model_type", "llama")
    if name not in source.tensors:
        return None
    switch = "mlp_bias" if ".mlp." in module else "attention_bias"
    if architecture == "llama" or (architecture, switch) == ("qwen3", "attention_bias"):
        if not source.config.flag(switch, True):
            raise source.config.refusal(switch, f"the checkpoint has {name!r}")
    elif architecture != "qwen2" or not module.endswith(("q_proj", "k_proj", "v_proj")):
        raise source.refusal(f"has {name!r}, for which a {architecture} model has no place.")
    return source.tensor(name, (outputs,))


def _load_layer(source: Pretrained, model: Llama, prefix: str) -> Params:
    width, inner = source.config.size("hidden_size"), source.config.size("intermediate_size")
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    projections = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), width)
    if source.config.values.get("model_type") == "qwen3":
        norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), model.head_size)
    layer: Params = {}
    for key, shape in projections.items():
        name, module = key.split(".")[-1], f"{prefix}.{key}"
        layer[name], layer[f"{name}_order"] = source.projection(module, shape)
        layer[f"{name}_bias"] = _load_bias(source, module, shape[0])
    for key, size in norms.items():
        layer[key.split(".")[-1]] = source.tensor(f"{prefix}.{key}.weight", (size,))
    return {name: value for name, value in layer.items() if value is not None}


def load_llama(name: str | os.PathLike[str], *, scan: bool = False) -> tuple[Llama, Params]:
    """Loads a Llama, Mistral, Qwen2 or Qwen3 decoder that Transformers saved.

    Args:
        name: A hub name, such as "HuggingFaceTB/SmolLM2-135M", or a folder with the same files.
        scan: Stacks the layers' weights and runs them with `jax.lax.scan`, which compiles faster.

    Returns:
        The model and its float32 parameters. Projections are `[inputs, outputs]`, at paths such as
        "layers/0/q_proj", or "layers/q_proj" when stacked. "embed_tokens" is `[vocabulary, features]`,
        and is the output head as well unless there is an "lm_head". The weights that GPTQ, AWQ or
        compressed-tensors quantized arrive as resources, for `mnnjax.accelerate`.
    """
    source = Pretrained("load_llama", name)
    model = describe(source, scan)
    return model, load_params(source, model)


def _load_tables(source: Pretrained, shape: tuple[int, int]) -> Params:
    """As in Transformers, either of two tied tables may be left out, and two that differ are not tied."""
    modules = ["model.embed_tokens", "lm_head"]
    is_tied = source.config.flag("tie_word_embeddings", False)
    if is_tied:
        modules = [module for module in modules if source.has_weight(module)] or modules
    table, *head = (source.table(module, shape) for module in modules)
    if not head or (is_tied and isinstance(table, np.ndarray) and np.array_equal(table, head[0])):
        return {"embed_tokens": table}
    return {"embed_tokens": table, "lm_head": head[0]}


def _on_device(params: Params) -> Params:
    """Moves the NumPy arrays. Anything else is there already, in memory that a copy would not keep."""
    return {
        name: jax.device_put(each) if isinstance(each, np.ndarray) else each for name, each in params.items()
    }


def _stacked(layers: list[Params]) -> Params:
    def of(layer: Params, name: str) -> Any:
        """A layer without an order or a bias gets one that changes nothing."""
        if name in layer:
            return layer[name]
        inputs, outputs = layer[name.rpartition("_")[0]].shape
        return np.arange(inputs, dtype=np.int32) if name.endswith("_order") else np.zeros(outputs, np.float32)

    names = dict.fromkeys(name for layer in layers for name in layer)
    return {name: stack_layers([of(layer, name) for layer in layers]) for name in names}


def load_params(source: Pretrained, model: Llama) -> Params:
    width = source.config.size("hidden_size")
    params = _load_tables(source, (model.vocabulary, width))
    params["norm"] = source.tensor("model.norm.weight", (width,))
    layers = (_load_layer(source, model, f"model.layers.{index}") for index in range(model.layers))
    params["layers"] = _stacked(list(layers)) if model.scan else [_on_device(layer) for layer in layers]
    return _on_device(params)

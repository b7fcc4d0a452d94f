"""Reads a Llama's configuration and weights as Transformers saves them."""

import os

import jax
import numpy as np

from mnnjax.models._llama import Llama, Params
from mnnjax.models._pretrained import Pretrained


def describe(source: Pretrained, scan: bool) -> Llama:
    """The model that a configuration stands for. No weight is read."""
    config = source.config
    architecture = config.get("model_type") or config.get("architecture")
    if architecture != "llama":
        raise source.refusal(
            f"has the architecture {architecture!r}, but only 'llama' is supported. Try "
            '"HuggingFaceTB/SmolLM2-135M".'
        )
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    for key, value, supported in (
        ("rope_type", rope.get("rope_type") or rope.get("type") or "default", "default"),
        ("rope_interleaved", config.get("rope_interleaved", False), False),
        ("hidden_act", config.get("hidden_act", "silu"), "silu"),
        ("quantization_config", config.get("quantization_config"), None),
    ):
        if value != supported:
            raise source.refusal(f"has {key}={value!r}, but only {supported!r} is supported.")
    heads, stop = source.size("num_attention_heads"), config.get("eos_token_id")
    return Llama(
        layers=source.size("num_hidden_layers"),
        heads=heads,
        kv_heads=source.size("num_key_value_heads", heads),
        head_size=source.size("head_dim", source.size("hidden_size") // heads),
        vocabulary=source.size("vocab_size"),
        context=source.size("max_position_embeddings"),
        stop_tokens=() if stop is None else tuple(np.ravel(stop).tolist()),
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        rope_theta=float(rope.get("rope_theta") or config.get("rope_theta") or Llama.rope_theta),
        scan=scan,
    )


def _load_layer(source: Pretrained, model: Llama, prefix: str) -> dict[str, np.ndarray]:
    width, inner = source.size("hidden_size"), source.size("intermediate_size")
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    shapes = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    layer = {}
    for key, shape in shapes.items():
        name = key.split(".")[-1]
        layer[name] = source.tensor(f"{prefix}.{key}.weight", shape).T
        if f"{prefix}.{key}.bias" in source.tensors:
            layer[f"{name}_bias"] = source.tensor(f"{prefix}.{key}.bias", shape[:1])
    return layer


def load_llama(name: str | os.PathLike[str], *, scan: bool = False) -> tuple[Llama, Params]:
    """Loads a decoder that Transformers calls `LlamaForCausalLM`, with unscaled rotary embeddings.

    Args:
        name: A hub name, such as "HuggingFaceTB/SmolLM2-135M", or a folder with the same files.
        scan: Stacks the layers' weights and runs them with `jax.lax.scan`, which compiles faster.

    Returns:
        The model and its float32 parameters. Projections are `[inputs, outputs]`, at paths such as
        "layers/0/q_proj", or "layers/q_proj" when stacked. "embed_tokens" is `[vocabulary, features]`,
        and is the output head as well unless there is an "lm_head".
    """
    source = Pretrained("load_llama", name)
    model = describe(source, scan)
    return model, load_params(source, model)


def load_params(source: Pretrained, model: Llama) -> Params:
    table = (model.vocabulary, source.size("hidden_size"))
    params: Params = {
        "embed_tokens": source.tensor("model.embed_tokens.weight", table),
        "norm": source.tensor("model.norm.weight", table[1:]),
    }
    if not source.config.get("tie_word_embeddings", False):
        params["lm_head"] = source.tensor("lm_head.weight", table)
    layers = (_load_layer(source, model, f"model.layers.{index}") for index in range(model.layers))
    if model.scan:
        params["layers"] = jax.tree.map(lambda *leaves: jax.device_put(np.stack(leaves)), *layers)
    else:
        params["layers"] = [jax.device_put(layer) for layer in layers]
    return jax.device_put(params)

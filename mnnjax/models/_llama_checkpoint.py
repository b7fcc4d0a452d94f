"""Reads a Llama's configuration and weights as Transformers saves them."""

import os

import jax
import numpy as np

from mnnjax._formats.json_settings import Settings
from mnnjax.models._llama import Llama, Params
from mnnjax.models._pretrained import Pretrained


def _rope_theta(config: Settings) -> float:
    # Transformers lets the older key replace the newer one as a whole.
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    for settings in (config, rope):
        settings.require(partial_rotary_factor=1, rope_interleaved=False)
    rope.require(**{"rope_type" if "rope_type" in rope else "type": "default"})
    for key, value in rope.values.items():
        if isinstance(value, dict):
            raise rope.refusal(key, "all layers must share one rotary embedding")
    return rope.number("rope_theta", config.number("rope_theta", Llama.rope_theta))


def describe(source: Pretrained, scan: bool) -> Llama:
    """The model that a configuration stands for. No weight is read."""
    config = source.config
    architecture = config.text("model_type", "") or config.values.get("architecture")
    if architecture != "llama":
        raise source.refusal(
            f"has the architecture {architecture!r}, but only 'llama' is supported. Try "
            '"HuggingFaceTB/SmolLM2-135M".'
        )
    config.require(hidden_act="silu", is_causal=True, quantization_config=None)
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refusal("num_key_value_heads", f"it must divide the {heads} attention heads")
    head_size = config.size("head_dim", config.size("hidden_size") // heads)
    if head_size % 2 or not head_size:
        key = "head_dim" if "head_dim" in config else "hidden_size"
        raise config.refusal(key, f"rotary embeddings need heads of an even size, not {head_size}")
    generation = source.settings("generation_config.json")
    return Llama(
        layers=config.size("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=config.size("vocab_size"),
        context=config.size("max_position_embeddings"),
        stop_tokens=generation.indices("eos_token_id", config.indices("eos_token_id", ())),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope_theta=_rope_theta(config),
        scan=scan,
    )


def _load_layer(source: Pretrained, model: Llama, prefix: str) -> dict[str, np.ndarray]:
    width, inner = source.config.size("hidden_size"), source.config.size("intermediate_size")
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
        switch, bias = "mlp_bias" if key.startswith("mlp") else "attention_bias", f"{prefix}.{key}.bias"
        if len(shape) == 2 and bias in source.tensors:
            if not source.config.flag(switch, True):
                raise source.config.refusal(switch, f"the checkpoint has {bias!r}")
            layer[f"{name}_bias"] = source.tensor(bias, shape[:1])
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


def _load_tables(source: Pretrained, shape: tuple[int, int]) -> Params:
    """As in Transformers, either of two tied tables may be left out, and two that differ are not tied."""
    names = ["model.embed_tokens.weight", "lm_head.weight"]
    is_tied = source.config.flag("tie_word_embeddings", False)
    if is_tied:
        names = [name for name in names if name in source.tensors] or names
    table, *head = (source.tensor(name, shape) for name in names)
    if not head or (is_tied and np.array_equal(table, head[0])):
        return {"embed_tokens": table}
    return {"embed_tokens": table, "lm_head": head[0]}


def load_params(source: Pretrained, model: Llama) -> Params:
    width = source.config.size("hidden_size")
    params = _load_tables(source, (model.vocabulary, width))
    params["norm"] = source.tensor("model.norm.weight", (width,))
    layers = (_load_layer(source, model, f"model.layers.{index}") for index in range(model.layers))
    if model.scan:
        params["layers"] = jax.tree.map(lambda *leaves: jax.device_put(np.stack(leaves)), *layers)
    else:
        params["layers"] = [jax.device_put(layer) for layer in layers]
    return jax.device_put(params)

"""A Llama-family decoder with a KV cache, its layers either unrolled or scanned."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax.models._source import Source

Params = dict[str, Any]

# Keys [batch * kv_heads, head_size, length] and values [batch * kv_heads, length, head_size]. In just
# these shapes XLA multiplies them without a copy. Each is a list by layer, or a stack for a scan.
Cache = Any


def _remember(memory: Any, layer: Any, new: jax.Array, corner: tuple[Any, ...]) -> tuple[jax.Array, Any]:
    """Writes into one layer of the keys or values. Returns that layer, and all layers."""
    if isinstance(memory, list):
        own = jax.lax.dynamic_update_slice(memory[layer], new, corner)
        return own, [*memory[:layer], own, *memory[layer + 1 :]]
    memory = jax.lax.dynamic_update_slice(memory, new[None], (layer, *corner))
    return memory[layer], memory


def _project(layer: Params, name: str, x: jax.Array) -> jax.Array:
    y = x @ layer[name]
    return y + layer[f"{name}_bias"] if f"{name}_bias" in layer else y


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama:
    """A decoder from `load_llama`. Its weights are passed to `apply` and `decode`.

    Attributes:
        context: The most tokens in a sequence.
        vocabulary: The number of token ids.
        stop_tokens: The ids that end a text.
        scan: Whether the layers' weights are stacked, and run by `jax.lax.scan`.
    """

    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    stop_tokens: tuple[int, ...] = ()
    norm_epsilon: float = 1e-5
    rope_theta: float = 10000.0
    scan: bool = False

    def apply(self, params: Params, tokens: Any) -> jax.Array:
        """Returns the logits `[batch, length, vocabulary]` that follow each of `tokens[batch, length]`."""
        self._check_tokens("apply", tokens, self.context, "the context")
        return self._logits(params, self._run(params, tokens, None, 0)[0])

    def new_cache(self, batch: int, length: int) -> Cache:
        """An empty cache for sequences of up to `length` tokens. A step's attention reads all of it."""
        if not 0 < length <= self.context:
            raise ValueError(f"Llama.new_cache: length={length} must be from 1 to {self.context} tokens.")

        def zeros(*shape: int) -> Any:
            if self.scan:
                return jnp.zeros((self.layers, batch * self.kv_heads, *shape), jnp.float32)
            return [jnp.zeros((batch * self.kv_heads, *shape), jnp.float32) for _ in range(self.layers)]

        return zeros(self.head_size, length), zeros(length, self.head_size)

    def decode(self, params: Params, tokens: Any, cache: Cache, position: Any) -> tuple[jax.Array, Cache]:
        """Reads a prompt, or one more token. Jit it with `donate_argnums=2` to update the cache in place.

        Args:
            params: From `load_llama`.
            tokens: `[batch, length]`.
            cache: From `new_cache` or from the previous step.
            position: The number of tokens that the cache holds. It may be traced.

        Returns:
            The logits `[batch, vocabulary]` that follow the last token, and the new cache. The logits
            are NaN if the tokens run past the end of the cache.
        """
        rows, _, capacity = jax.tree.leaves(cache)[0].shape[-3:]
        self._check_tokens("decode", tokens, capacity, "the cache")
        if rows != len(tokens) * self.kv_heads:
            raise ValueError(
                f"Llama.decode: got {len(tokens)} sequences, but the cache is for {rows // self.kv_heads}. "
                f"Make it with new_cache({len(tokens)}, length)."
            )
        x, cache = self._run(params, tokens, cache, position)
        fits = (position >= 0) & (position + tokens.shape[1] <= capacity)
        return self._logits(params, jnp.where(fits, x[:, -1], jnp.nan)), cache

    def _check_tokens(self, method: str, tokens: Any, limit: int, holder: str) -> None:
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(
                f"Llama.{method}: tokens are {tokens.dtype}{list(tokens.shape)}, but must be integers "
                "[batch, length]. Add a batch axis with tokens[None]."
            )
        if not 0 < tokens.shape[1] <= limit:
            raise ValueError(
                f"Llama.{method}: got {tokens.shape[1]} tokens, but {holder} takes 1 to {limit}."
            )

    def _norm(self, gain: jax.Array, x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.norm_epsilon) * gain

    def _logits(self, params: Params, x: jax.Array) -> jax.Array:
        table = params["lm_head" if "lm_head" in params else "embed_tokens"]
        return jnp.einsum("...d,vd->...v", self._norm(params["norm"], x), table)

    def _rotation(self, positions: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """The rotary embedding of `[..., length, head_size]`, which pairs feature i with i + half."""
        half = self.head_size // 2
        angles = positions[:, None] * (self.rope_theta ** -(np.arange(half) / half)).astype(np.float32)
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def rotate(x: jax.Array) -> jax.Array:
            first, second = x[..., :half], x[..., half:]
            return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

        return rotate

    def _attend(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array
    ) -> jax.Array:
        """Causal attention, in which the query heads that share a key head are rows of one product."""
        rows = queries.reshape(len(keys), -1, self.head_size) * self.head_size**-0.5
        visible = jnp.arange(keys.shape[-1]) <= jnp.tile(positions, self.heads // self.kv_heads)[:, None]
        weights = jax.nn.softmax(rows @ keys + jnp.where(visible, 0, -jnp.inf))
        return (weights @ values).reshape(queries.shape)

    def _run(self, params: Params, tokens: Any, cache: Cache, start: Any) -> tuple[jax.Array, Cache]:
        positions = start + jnp.arange(tokens.shape[1])
        rotate = self._rotation(positions)

        def block(x: jax.Array, cache: Cache, layer: Params, index: Any) -> tuple[jax.Array, Cache]:
            normed = self._norm(layer["input_layernorm"], x)
            queries, keys, values = (
                _project(layer, name, normed).reshape(*tokens.shape, -1, self.head_size).swapaxes(1, 2)
                for name in ("q_proj", "k_proj", "v_proj")
            )
            keys, values = (each.reshape(-1, *each.shape[2:]) for each in (rotate(keys), values))
            keys = keys.swapaxes(1, 2)
            if cache is not None:
                keys, all_keys = _remember(cache[0], index, keys, (0, 0, start))
                values, all_values = _remember(cache[1], index, values, (0, start, 0))
                cache = (all_keys, all_values)
            mixed = self._attend(rotate(queries), keys, values, positions)
            x = x + _project(layer, "o_proj", mixed.swapaxes(1, 2).reshape(*tokens.shape, -1))
            normed = self._norm(layer["post_attention_layernorm"], x)
            gated = jax.nn.silu(_project(layer, "gate_proj", normed)) * _project(layer, "up_proj", normed)
            return x + _project(layer, "down_proj", gated), cache

        x = jnp.take(params["embed_tokens"], tokens, axis=0)
        state = (x.astype(jnp.promote_types(x.dtype, jnp.float32)), cache)  # the cache is float32
        if self.scan:
            steps = (params["layers"], jnp.arange(self.layers))
            return jax.lax.scan(lambda state, step: (block(*state, *step), None), state, steps)[0]
        for index in range(self.layers):
            state = block(*state, params["layers"][index], index)
        return state


def describe(source: Source, scan: bool) -> Llama:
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


def _load_layer(source: Source, model: Llama, prefix: str) -> dict[str, np.ndarray]:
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
    source = Source("load_llama", name)
    model = describe(source, scan)
    return model, load_params(source, model)


def load_params(source: Source, model: Llama) -> Params:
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

"""A Llama-family decoder with a KV cache, its layers either unrolled or scanned."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._ops.ragged import by_tiles

Params = dict[str, Any]

# Keys and values, both [batch * kv_heads, length, head_size]. Each is a list by layer, or a stack for a scan.
# XLA updates this layout in place. With transposed keys it copies the whole stack in every layer.
# A list's arrays leave out a first axis of size 1, for which XLA would copy them too.
Cache = Any

Block = Callable[[jax.Array, Cache, Params, Any], tuple[jax.Array, Cache]]  # It takes a layer and its index.

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}


def _remember(memory: Any, layer: Any, new: jax.Array, start: Any) -> tuple[jax.Array, Any]:
    """Writes into one layer of the keys or values. Returns that layer, and all layers."""
    if isinstance(memory, list):
        update = (new, (0, start, 0)) if len(new) > 1 else (new[0], (start, 0))
        own = jax.lax.dynamic_update_slice(memory[layer], *update)
        return own.reshape(len(new), *own.shape[-2:]), [*memory[:layer], own, *memory[layer + 1 :]]
    memory = jax.lax.dynamic_update_slice(memory, new[None], (layer, 0, start, 0))
    return memory[layer], memory


def _project(layer: Params, name: str, x: jax.Array) -> jax.Array:
    if f"{name}_order" in layer:  # the weight's rows are sorted by their quantization group
        x = jnp.take(x, layer[f"{name}_order"], axis=-1, mode="clip")
    y = x @ layer[name]
    return y + layer[f"{name}_bias"] if f"{name}_bias" in layer else y


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama:
    """A decoder from `load_llama`. Its weights are passed to `apply` and `decode`.

    Attributes:
        architecture: Its family, by Transformers' "model_type".
        context: The most tokens in a sequence.
        vocabulary: The number of token ids.
        stop_tokens: The ids that end a text.
        rope_divisors: What each rotary frequency is divided by, or nothing if none is scaled.
        windows: How many of the latest tokens each layer attends to, or nothing if all see all.
        local_layers: The layers that rotate by `local_rope_theta` instead, and without the divisors.
        embedding_scale: What the tokens' embeddings are multiplied by.
        attention_scale: What the attention scores are multiplied by, or None for `head_size ** -0.5`.
        activation: "silu", or "gelu" in its tanh form.
        experts: The number of MLPs in each layer that a router chooses among, or 0 for one plain MLP.
        active_experts: How many of them each token goes through.
        normalizes_experts: Whether the weights of those are scaled to add up to 1.
        scan: Whether the layers' weights are stacked, and run by `jax.lax.scan`.
        origin: The folder or file that it was loaded from, where `mnnjax.export_model` finds the tokenizer.
    """

    architecture: str = "llama"
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    stop_tokens: tuple[int, ...] = ()
    norm_epsilon: float = 1e-5
    rope_theta: float = 10000.0
    rope_divisors: tuple[float, ...] = ()
    windows: tuple[int, ...] = ()
    local_layers: tuple[int, ...] = ()
    local_rope_theta: float = 10000.0
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    activation: str = "silu"
    experts: int = 0
    active_experts: int = 0
    normalizes_experts: bool = True
    scan: bool = False
    origin: str | None = dataclasses.field(default=None, compare=False)

    def apply(self, params: Params, tokens: Any) -> jax.Array:
        """Returns the logits `[batch, length, vocabulary]` that follow each of `tokens[batch, length]`."""
        self._check_tokens("apply", tokens, self.context, "the context")
        return self._logits(params, self._run(params, tokens, None, 0)[0])

    def new_cache(self, batch: int, length: int) -> Cache:
        """Returns an empty cache for sequences of up to `length` tokens."""
        if not 0 < length <= self.context:
            raise ValueError(f"Llama.new_cache: length={length} must be from 1 to {self.context} tokens.")

        shape = (batch * self.kv_heads, length, self.head_size)

        def zeros() -> Any:
            if self.scan:
                return jnp.zeros((self.layers, *shape), jnp.float32)
            return [jnp.zeros(shape[1:] if shape[0] == 1 else shape, jnp.float32) for _ in range(self.layers)]

        return zeros(), zeros()

    def decode(
        self, params: Params, tokens: Any, cache: Cache, position: Any, padding: Any = None
    ) -> tuple[jax.Array, Cache]:
        """Reads a prompt, or one more token. Jit it with `donate_argnums=2` to update the cache in place.

        Args:
            params: From `load_llama`.
            tokens: `[batch, length]`.
            cache: From `new_cache` or from the previous step.
            position: The number of tokens that the cache holds. It may be traced.
            padding: Integers `[batch]`, for prompts of different lengths: how many tokens were put before
                each to make them equally long. Nothing attends to those. Pass the same at every step.

        Returns:
            The logits `[batch, vocabulary]` that follow the last token, and the new cache. The logits
            are NaN for a sequence that is all padding, and where a traced `position` runs past the end of
            the cache. One that is not traced is refused there.
        """
        rows, capacity, _ = (1, *jax.tree.leaves(cache)[0].shape)[-3:]
        self._check_tokens("decode", tokens, capacity, "the cache")
        if rows != len(tokens) * self.kv_heads:
            raise ValueError(
                f"Llama.decode: got {len(tokens)} sequences, but the cache is for {rows // self.kv_heads}. "
                f"Make it with new_cache({len(tokens)}, length)."
            )
        if np.ndim(position):
            raise ValueError(
                f"Llama.decode: position has shape {np.shape(position)}, but must be one number. Pad shorter "
                "prompts at their start, and pass padding=."
            )
        end = position + tokens.shape[1]
        fits = (position >= 0) & (end <= capacity)
        if not isinstance(fits, jax.core.Tracer) and not fits:
            raise ValueError(
                f"Llama.decode: {tokens.shape[1]} tokens at position={position} do not fit in a cache of "
                f"{capacity}. Make a longer one with new_cache."
            )
        if padding is not None:
            padding = jnp.asarray(padding)
            if padding.shape != (len(tokens),) or not jnp.issubdtype(padding.dtype, jnp.integer):
                raise ValueError(
                    f"Llama.decode: padding is {padding.dtype}{list(padding.shape)}, but must be "
                    f"{len(tokens)} integers: the number of tokens put before each prompt."
                )
            fits &= ((padding >= 0) & (padding < end))[:, None]
        x, cache = self._run(params, tokens, cache, position, padding)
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

    def _rotation(self, positions: jax.Array) -> Callable[[jax.Array, Any], jax.Array]:
        """Returns a layer's rotation of `[..., length, head_size]`, which pairs feature i with i + half."""
        half = self.head_size // 2

        def cos_and_sin(theta: float, divisors: tuple[float, ...]) -> tuple[jax.Array, jax.Array]:
            frequencies = theta ** -(np.arange(half) / half) / np.array(divisors or 1)
            angles = positions[:, None] * frequencies.astype(np.float32)
            return jnp.cos(angles), jnp.sin(angles)

        usual = cos_and_sin(self.rope_theta, self.rope_divisors)
        local = cos_and_sin(self.local_rope_theta, ()) if self.local_layers else usual

        def rotate(x: jax.Array, layer: Any) -> jax.Array:
            cos, sin = usual
            if self.local_layers:
                is_local = jnp.array([index in self.local_layers for index in range(self.layers)])[layer]
                cos, sin = jnp.where(is_local, local[0], cos), jnp.where(is_local, local[1], sin)
            first, second = x[..., :half], x[..., half:]
            return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

        return rotate

    def _attend(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        positions: jax.Array,
        layer: Any,
        padding: Any,
    ) -> jax.Array:
        """Causal attention, in which the query heads that share a key head are rows of one product."""
        rows = queries.reshape(len(keys), -1, self.head_size) * (self.attention_scale or self.head_size**-0.5)
        scores = jnp.einsum("brh,bsh->brs", rows, keys).reshape(len(keys), -1, len(positions), keys.shape[1])
        places = jnp.arange(keys.shape[1])
        visible = places <= positions[:, None]
        if self.windows:
            visible &= places > positions[:, None] - jnp.array(self.windows)[layer]
        if padding is not None:  # Padding sees itself, as a row that saw nothing would put NaN in the cache.
            first = jnp.repeat(padding, self.kv_heads)[:, None, None, None]
            visible &= places >= jnp.minimum(first, positions[:, None])
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        return (weights.reshape(*rows.shape[:2], -1) @ values).reshape(queries.shape)

    def _embed(self, params: Params, tokens: Any) -> jax.Array:
        x = jnp.take(params["embed_tokens"], tokens, axis=0)
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))  # The cache is float32.
        return x if self.embedding_scale == 1 else x * self.embedding_scale

    def _mlp(self, layer: Params, x: jax.Array) -> jax.Array:
        gated = _ACTIVATIONS[self.activation](_project(layer, "gate_proj", x)) * _project(layer, "up_proj", x)
        return _project(layer, "down_proj", gated)

    def _mixture(self, layer: Params, x: jax.Array) -> jax.Array:
        """Sums the MLPs that the router chooses for each token. It copies no weight for a token."""
        rows, active = x.reshape(-1, x.shape[-1]), self.active_experts
        weights, chosen = jax.lax.top_k(jax.nn.softmax(_project(layer, "router", rows)), active)
        if self.normalizes_experts:
            weights /= weights.sum(axis=-1, keepdims=True)

        def through(tile: jax.Array, expert: jax.Array) -> jax.Array:
            stacks = {f"{name}_proj": layer[f"{name}_experts"] for name in ("gate", "up", "down")}
            own = {
                name: jax.lax.dynamic_index_in_dim(stack, expert, keepdims=False)
                for name, stack in stacks.items()
            }
            return self._mlp(own, tile)

        chosen = chosen.ravel()
        if len(chosen) <= self.experts:  # Few tokens share an expert, so sorting them would not pay.
            outputs = jax.lax.map(lambda pair: through(*pair), (rows.repeat(active, axis=0)[:, None], chosen))
        else:
            order, counts = jnp.argsort(chosen), jnp.bincount(chosen, length=self.experts)
            outputs = by_tiles(through, rows[order // active], counts)[jnp.argsort(order)]
        return (outputs.reshape(len(rows), active, -1) * weights[..., None]).sum(axis=1).reshape(x.shape)

    def _output_norm(self, layer: Params, name: str, x: jax.Array) -> jax.Array:
        return self._norm(layer[name], x) if name in layer else x

    def _block_at(self, start: Any, length: int, padding: Any = None) -> Block:
        """Returns a function that runs any layer on `length` tokens from the position `start`."""
        positions = start + jnp.arange(length)
        rotate = self._rotation(positions)

        def block(x: jax.Array, cache: Cache, layer: Params, index: Any) -> tuple[jax.Array, Cache]:
            normed = self._norm(layer["input_layernorm"], x)
            queries, keys, values = (
                _project(layer, name, normed).reshape(*x.shape[:2], -1, self.head_size).swapaxes(1, 2)
                for name in ("q_proj", "k_proj", "v_proj")
            )
            if "q_norm" in layer:
                queries, keys = self._norm(layer["q_norm"], queries), self._norm(layer["k_norm"], keys)
            keys, values = (heads.reshape(-1, *heads.shape[2:]) for heads in (rotate(keys, index), values))
            if cache is not None:
                keys, all_keys = _remember(cache[0], index, keys, start)
                values, all_values = _remember(cache[1], index, values, start)
                cache = (all_keys, all_values)
            mixed = self._attend(rotate(queries, index), keys, values, positions, index, padding)
            attended = _project(layer, "o_proj", mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1))
            x = x + self._output_norm(layer, "attention_output_norm", attended)
            normed = self._norm(layer["post_attention_layernorm"], x)
            transformed = self._mixture(layer, normed) if self.experts else self._mlp(layer, normed)
            return x + self._output_norm(layer, "mlp_output_norm", transformed), cache

        return block

    def _run(
        self, params: Params, tokens: Any, cache: Cache, start: Any, padding: Any = None
    ) -> tuple[jax.Array, Cache]:
        block = self._block_at(start, tokens.shape[1], padding)
        state = (self._embed(params, tokens), cache)
        if self.scan:
            steps = (params["layers"], jnp.arange(self.layers))
            return jax.lax.scan(lambda state, step: (block(*state, *step), None), state, steps)[0]
        for index in range(self.layers):
            state = block(*state, params["layers"][index], index)
        return state

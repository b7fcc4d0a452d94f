"""Attention as `jax.nn.dot_product_attention` spells it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from mnnjax._ops.attention.op import Masking, attend
from mnnjax._ops.backend import Backend
from mnnjax._ops.op import float_array
from mnnjax._ops.sharding import on_automatic_axes

_FILL = float(np.float32(-0.7 * float(np.finfo(np.float32).max)))  # what JAX puts for a hidden score


def _check_heads(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    if not all(each.ndim in (3, 4) for each in (query, key, value)):
        raise ValueError(
            f"attention: got {shapes}, but each must be [batch, length, heads, features], or that without "
            "the batch. Use jax.vmap for more axes."
        )
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError(
            f"attention: query, key and value are {query.dtype}, {key.dtype} and {value.dtype}, but must "
            "have one type. Cast them first."
        )
    (batch, _, heads, features), keys, values = ((1, *each.shape)[-4:] for each in (query, key, value))
    if keys[:3] != values[:3] or (keys[0], keys[3]) != (batch, features):
        raise ValueError(
            f"attention: got {shapes}, but they must be [batch, queries, heads, features], "
            "[batch, keys, kv_heads, features] and [batch, keys, kv_heads, value_features]."
        )
    if not keys[2] or heads % keys[2]:
        raise ValueError(
            f"attention: got {shapes}, but the query's {heads} heads must be a multiple of the key's "
            f"{keys[2]}. The heads are the last axis but one."
        )


def _by_score(name: str, array: jax.Array, scores: tuple[int, ...], kv_heads: int) -> tuple[jax.Array, str]:
    """A bias or a mask without the axes that it is broadcast over, and its layout."""
    shape = (1,) * (4 - array.ndim) + array.shape
    if len(shape) > 4 or any(own not in (1, size) for own, size in zip(shape, scores, strict=True)):
        raise ValueError(
            f"attention: {name} has the shape {array.shape}, but must broadcast to [batch, heads, queries, "
            f"keys], which is {scores}. Add axes of size 1, as in {name}[:, None, None, :]."
        )
    heads = (1, 1) if shape[1] == 1 else (kv_heads, shape[1] // kv_heads)
    kept = {a: size for a, size in zip("bkgts", (shape[0], *heads, *shape[2:]), strict=True) if size != 1}
    return array.reshape(list(kept.values())), "".join(kept)


def _lengths(lengths: Any, batch: int, keys: int) -> jax.Array:
    lengths = lengths if isinstance(lengths, np.ndarray) else jnp.asarray(lengths)
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"attention: key_value_seq_lengths is {lengths.dtype}{list(lengths.shape)}, but must be integers "
            f"of the shape [{batch}], one for each item of the batch."
        )
    if np.iinfo(lengths.dtype).max > np.iinfo(np.int32).max:
        lengths = lengths.clip(0, keys)
    return jnp.asarray(lengths, jnp.int32)


def attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    key_value_seq_lengths: Any = None,
    backend: Backend = "auto",
) -> jax.Array:
    """Computes `softmax(scale * query @ key.T + bias) @ value` by head, as `jax.nn.dot_product_attention`.

    It computes in float32, and the kernels never store the scores. They skip the keys that are hidden at
    either end, so the time follows the filled part of a cache, and a NaN there may not show. A query that
    sees no key gives the mean of all values.

    Args:
        query: `[batch, queries, heads, features]`, in float32, float16 or bfloat16. The batch is optional.
        key: `[batch, keys, kv_heads, features]`. Each serves `heads // kv_heads` adjacent query heads.
        value: `[batch, keys, kv_heads, value_features]`.
        bias: Added to the scores. It broadcasts to `[batch, heads, queries, keys]`.
        mask: Booleans that broadcast likewise, true where a query sees a key.
        scale: A scalar. The default is `features ** -0.5`.
        is_causal: Query i sees keys 0 to i.
        key_value_seq_lengths: `[batch]`, the number of keys that each item sees.
        backend: "reference", "opencl", or "auto" to choose between them.

    Returns:
        `[batch, queries, heads, value_features]`, in the type of `query`.

    Example:
        >>> query, cache = jnp.ones((1, 1, 4, 64)), jnp.ones((1, 512, 2, 64))
        >>> attention(query, cache, cache, key_value_seq_lengths=jnp.array([100])).shape
        (1, 1, 4, 64)
    """
    query = float_array("attention", "query", query)
    key, value = float_array("attention", "key", key), float_array("attention", "value", value)
    _check_heads(query, key, value)
    (batch, queries, heads, features), (keys, kv_heads, _) = (1, *query.shape)[-4:], key.shape[-3:]
    if not isinstance(is_causal, bool | int | np.bool_):
        raise ValueError(
            f"attention: is_causal={is_causal!r} must be True or False. Pass a traced one in mask."
        )
    scale = jnp.asarray(1 / math.sqrt(max(features, 1)) if scale is None else scale)
    if scale.ndim or jnp.iscomplexobj(scale):
        raise ValueError(f"attention: scale is {scale.dtype}{list(scale.shape)}, but must be a real scalar.")
    bias, mask = (None if each is None else jnp.asarray(each) for each in (bias, mask))
    if bias is not None and (bias.dtype == bool or jnp.iscomplexobj(bias)):
        raise ValueError(
            f"attention: bias is {bias.dtype}, but must be real numbers. Pass booleans as mask=."
        )
    if mask is not None and mask.dtype != bool:
        raise ValueError(f"attention: mask is {mask.dtype}, but must be bool. Pass numbers to add as bias=.")
    lengths = None if key_value_seq_lengths is None else _lengths(key_value_seq_lengths, batch, keys)

    def run(query: Any, key: Any, value: Any, scale: Any, bias: Any, mask: Any, lengths: Any) -> jax.Array:
        scores = (batch, heads, queries, keys)
        operands = {
            "query": (query.reshape(batch, queries, kv_heads, heads // kv_heads, features), "btkgh"),
            "key": (key, "bskh"),
            "value": (value, "bskd"),
            "scale": (scale.astype(jnp.float32), ""),
        }
        if bias is not None:
            operands["bias"] = _by_score("bias", bias.astype(jnp.float32), scores, kv_heads)
        if mask is not None:
            operands["mask"] = _by_score("mask", mask, scores, kv_heads)
        if is_causal:
            stops = jnp.arange(queries, dtype=jnp.int32) + 1
            operands["stops"] = (
                (stops, "t") if lengths is None else (stops[None].clip(max=lengths[:, None]), "bt")
            )
        elif lengths is not None:
            operands["stops"] = (lengths, "b")
        sizes = dict(zip("btkghsd", (*operands["query"][0].shape, keys, value.shape[-1]), strict=True))
        result = attend(operands, "btkgd", sizes, masking=Masking(_FILL), backend=backend)
        return result.reshape(*query.shape[:-1], value.shape[-1])

    arrays = (query, key, value, scale, bias, mask, lengths)
    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves(arrays)]
    return on_automatic_axes(run, shardings, PartitionSpec(*shardings[0].spec[:-1]))(*arrays)

"""Products with a stack of experts, each of which takes its own run of rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mnnjax._ops.backend import Backend, check_backend
from mnnjax._ops.convolution.call import RunOptions, fused_linear, input_rounding
from mnnjax._ops.epilogue import ActivationOption, apply, public_steps
from mnnjax._ops.op import float_array
from mnnjax._ops.resource import Resource, check_resource, round_up
from mnnjax._ops.sharding import keeping_row_sharding

_NAME = "ragged_linear"
_TALLEST_TILE = 96


def _check(x: jax.Array, stack: Resource, group_sizes: Any) -> None:
    check_resource(_NAME, stack)
    if len(stack.stack_shape) != 1 or stack.spec.taps != 1:
        raise ValueError(
            f"{_NAME}: {stack} must be matrices with one leading axis. Join the experts with stack."
        )
    if x.ndim != 2 or x.shape[1] != stack.spec.in_channels:
        raise ValueError(
            f"{_NAME}: x has shape {x.shape}, but {stack} takes [rows, {stack.spec.in_channels}]. "
            "Flatten the leading axes, or map with jax.vmap."
        )
    if group_sizes.shape != stack.stack_shape or not jnp.issubdtype(group_sizes.dtype, jnp.integer):
        raise ValueError(
            f"{_NAME}: group_sizes is {group_sizes.dtype}{list(group_sizes.shape)}, but must be one integer "
            f"for each of the {stack.stack_shape[0]} experts. Count the rows with jnp.bincount."
        )
    is_known = isinstance(group_sizes, np.ndarray) and not jax.export.is_symbolic_dim(x.shape[0])
    if is_known and (group_sizes.min() < 0 or group_sizes.sum() > len(x)):
        raise ValueError(
            f"{_NAME}: group_sizes={group_sizes.tolist()} must not be negative, and may add up to at most "
            f"the {len(x)} rows of x."
        )


def _tile_height(rows: int, experts: int) -> int:
    """Each expert pads its last tile, so tiles of half the mean group add at most half to the work."""
    if jax.export.is_symbolic_dim(rows):
        return _TALLEST_TILE
    return 1 if rows <= experts else min(round_up(rows // (2 * experts) + 1, 4), _TALLEST_TILE)


def by_tiles(
    product: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, group_sizes: jax.Array
) -> jax.Array:
    """Scatters the rows into a static number of tiles, and gathers them from each `product(tile, expert)`."""
    rows, experts = x.shape[0], len(group_sizes)
    height = _tile_height(rows, experts)
    tiles = (rows + experts * (height - 1)) // height
    ends = jnp.minimum(jnp.cumsum(jnp.clip(group_sizes.astype(jnp.int32), 0, rows)), rows)
    starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])
    tile_counts = -((starts - ends) // height)
    tile_ends = jnp.cumsum(tile_counts)

    def owner(bounds: jax.Array, count: int) -> jax.Array:
        return jnp.minimum((jnp.arange(count)[:, None] >= bounds).sum(axis=1), experts - 1)

    row, tile_expert, row_expert = jnp.arange(rows), owner(tile_ends, tiles), owner(ends, rows)
    slot = (tile_ends - tile_counts)[row_expert] * height + row - starts[row_expert]
    slot = jnp.where(row < ends[-1], slot, tiles * height)  # rows of no expert are dropped, and give zeros
    padded = jnp.zeros_like(x, shape=(tiles * height, *x.shape[1:])).at[slot].set(x, mode="drop")
    inputs = padded.reshape(tiles, height, *x.shape[1:])
    products = jax.lax.map(lambda tile: product(*tile), (inputs, tile_expert))
    return jax.lax.collapse(products, 0, 2).at[slot].get(mode="fill", fill_value=0)


def ragged_linear(
    x: Any,
    stack: Resource,
    group_sizes: Any,
    *,
    activation: ActivationOption = None,
    residual: Any = None,
    backend: Backend = "auto",
    compute_dtype: DTypeLike | None = None,
) -> jax.Array:
    """Computes `activation(jax.lax.ragged_dot(x, unpack(stack), group_sizes) + bias + residual)`.

    Options that are not listed here are those of `linear`.

    Args:
        x: `[rows, I]`, sorted by expert.
        stack: The experts' matrices, from `stack`. Each has its own bias, if any.
        group_sizes: The rows of each expert, perhaps traced. Rows past their sum get no product and no bias.

    Example:
        >>> from mnnjax import pack_quant, stack
        >>> experts = stack([pack_quant(jnp.eye(64) * gain) for gain in (1.0, 2.0)])
        >>> ragged_linear(jnp.ones((3, 64)), experts, jnp.array([1, 2]))[:, 0].round().tolist()
        [1.0, 2.0, 2.0]
    """
    x = float_array(_NAME, "x", x)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(group_sizes))
    group_sizes = jnp.asarray(group_sizes) if is_traced else np.asarray(group_sizes)
    _check(x, stack, group_sizes)
    check_backend(_NAME, backend)
    shape = (x.shape[0], stack.spec.out_channels)
    options = RunOptions(backend, "auto", input_rounding(_NAME, stack, compute_dtype))
    steps = public_steps(_NAME, residual, activation, jax.ShapeDtypeStruct(shape, x.dtype))
    if x.shape[0] == 0:
        return jnp.zeros(shape, x.dtype)
    wide = x.astype(jnp.float32) if steps else x  # so that the result is rounded once

    def run(x: jax.Array, stack: Resource, group_sizes: jax.Array) -> jax.Array:
        def product(tile: jax.Array, expert: jax.Array) -> jax.Array:
            return fused_linear(tile, [stack], (), options._replace(layer=expert))

        return by_tiles(product, x, group_sizes)

    y = keeping_row_sharding(run, shape, wide, stack, jnp.asarray(group_sizes))
    return apply(steps, y).astype(x.dtype)

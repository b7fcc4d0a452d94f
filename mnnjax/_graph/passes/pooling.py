"""Restates pooling as maxima or sums of strided slices, which XLA vectorises on a CPU.

Floats are pooled in one loop over padded slices, into which XLA fuses the steps that compute them. It does
not vectorise padded slices of bytes, so those are pooled a region at a time, with the borders apart. Floats
would then have to be stored first, which can double the time.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.rewriting import Context
from mnnjax._jaxpr.function import Node, Substitute
from mnnjax._jaxpr.primitives import Equation, bind, is_symbolic
from mnnjax._ops import policy
from mnnjax._ops.byte_grid import ByteGrid
from mnnjax._ops.op import FLOAT_TYPES

_MOST_TAPS = 25  # Each tap is a term in the body of one loop.


def _is_pooling(node: Node, primitive: str) -> bool:
    """Whether it reduces undilated windows of floats."""
    if node.name != primitive:
        return False
    is_plain = {*node.eqn.params["base_dilation"], *node.eqn.params["window_dilation"]} == {1}
    return is_plain and node.outputs[0].aval.dtype.name in FLOAT_TYPES


def is_max_pooling(node: Node) -> bool:
    return _is_pooling(node, "reduce_window_max")


def is_small_sum_pooling(node: Node) -> bool:
    """Whether it is the sum of an average pooling that `sum_pool` can restate."""
    return _is_pooling(node, "reduce_window_sum") and _channels_last(node.eqn) is not None


def _channels_last(eqn: Equation) -> list[int] | None:
    """Orders the axes as the convolutions around the pooling have them. None leaves it to `reduce_window`."""
    params, result = eqn.params, eqn.outvars[0].aval
    window, strides, padding = (params[name] for name in ("window_dimensions", "window_strides", "padding"))
    pooled = [dim for dim in range(result.ndim) if window[dim] > 1 or strides[dim] > 1 or any(padding[dim])]
    others = [dim for dim in range(result.ndim) if dim not in pooled]
    if math.prod(window) > _MOST_TAPS or len(others) != 2 or 0 in (*eqn.invars[0].aval.shape, *result.shape):
        return None
    return None if is_symbolic(*(result.shape[dim] for dim in pooled)) else [others[0], *pooled, others[1]]


def _padded_taps(eqn: Equation, order: list[int], x: jax.Array) -> list[jax.Array]:
    """Takes the pixel at each place of every window, with the axes in this order and -inf for padding."""
    shape, params = eqn.outvars[0].aval.shape, eqn.params
    x, pooled = jnp.transpose(x, order), order[1:-1]

    def tap(offsets: tuple[int, ...]) -> jax.Array:
        """Padding each slice, not the image, copies nothing."""
        slices, config = [slice(None)], [(0, 0, 0)]
        for axis, (dim, offset) in enumerate(zip(pooled, offsets, strict=True), 1):
            stride = params["window_strides"][dim]
            places = np.arange(shape[dim]) * stride + offset - params["padding"][dim][0]
            inside = places[(places >= 0) & (places < x.shape[axis])].tolist()
            slices.append(slice(inside[0], inside[-1] + 1, stride) if inside else slice(0))
            config.append((int((places < 0).sum()), int((places >= x.shape[axis]).sum()), 0))
        return jax.lax.pad(x[tuple(slices)], np.array(-np.inf, x.dtype), [*config, (0, 0, 0)])

    return [tap(offsets) for offsets in np.ndindex(*(params["window_dimensions"][dim] for dim in pooled))]


def _runs_of_windows(eqn: Equation, dim: int) -> Iterator[tuple[int, list[slice]]]:
    """Gives each run of windows that have the same taps inside the image: its length, and those taps."""
    size, stride = eqn.invars[0].aval.shape[dim], eqn.params["window_strides"][dim]
    starts = np.arange(eqn.outvars[0].aval.shape[dim]) * stride - eqn.params["padding"][dim][0]

    def taps_inside(start: int) -> list[int]:
        return [tap for tap in range(eqn.params["window_dimensions"][dim]) if 0 <= start + tap < size]

    for taps, alike in itertools.groupby(starts.tolist(), taps_inside):
        run = list(alike)
        yield len(run), [slice(run[0] + tap, run[-1] + tap + 1, stride) for tap in taps]


def _pool_codes(
    eqn: Equation, codes: jax.Array, combine: Callable[[jax.Array, jax.Array], jax.Array], dtype: Any
) -> jax.Array:
    """Folds the codes inside each window into a total of `dtype`, which starts from zero."""
    order = _channels_last(eqn)
    assert order is not None
    codes, pooled = jnp.transpose(codes, order), order[1:-1]

    def region(*runs: tuple[int, list[slice]]) -> jax.Array:
        """Pools the windows that lie in these runs, of which there is one for each leading pooled axis."""
        if len(runs) < len(pooled):
            parts = [region(*runs, run) for run in _runs_of_windows(eqn, pooled[len(runs)])]
            return jnp.concatenate(parts, axis=len(runs) + 1)
        zeros = jnp.zeros((len(codes), *(length for length, _ in runs), codes.shape[-1]), dtype)
        taps = (codes[:, *slices] for slices in itertools.product(*(slices for _, slices in runs)))
        return jax.lax.optimization_barrier(functools.reduce(combine, taps, zeros))

    return region().transpose(np.argsort(order).tolist())


def max_pool(eqn: Equation, x: jax.Array) -> jax.Array:
    """Pools floats as the equation does, or the unsigned codes that stand for them."""
    if (order := _channels_last(eqn)) is None:
        return bind(eqn, [x])[0]
    if x.dtype == jnp.uint8:
        return _pool_codes(eqn, x, jnp.maximum, jnp.uint8)
    return functools.reduce(jnp.maximum, _padded_taps(eqn, order, x)).transpose(np.argsort(order).tolist())


def sum_pool(eqn: Equation, codes: jax.Array, grid: ByteGrid) -> jax.Array:
    """Gives the float32 sums of the equation's windows, in one pass over the codes."""
    return _pool_codes(eqn, codes, lambda total, tap: total + grid.decode(tap), jnp.float32)


def max_pooling(graph: Neighbours, node: Node, context: Context) -> Node | None:
    if not (is_max_pooling(node) and policy.restates_pooling(context.target) and _channels_last(node.eqn)):
        return None

    @jax.custom_jvp
    def pool(x: jax.Array) -> jax.Array:
        return max_pool(node.eqn, x)

    @pool.defjvp
    def rule(primals: Any, tangents: Any) -> Any:
        """Equal maxima would share the gradient of `jnp.maximum`, but the original gives it to one."""
        return jax.jvp(lambda x: bind(node.eqn, [x])[0], primals, tangents)

    return Substitute(node.inputs, node.outputs, function=lambda x: [pool(x)], label="max pooling")

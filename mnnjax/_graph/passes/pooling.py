"""Restates max pooling as maxima of strided slices, which XLA vectorises on a CPU, unlike `reduce_window`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.rewriting import Context
from mnnjax._jaxpr.function import Node, Substitute
from mnnjax._jaxpr.primitives import bind, is_symbolic
from mnnjax._ops import policy
from mnnjax._ops.op import FLOAT_TYPES

_MOST_TAPS = 25  # each is a term of one loop body


def max_pooling(graph: Neighbours, node: Node, context: Context) -> Node | None:
    if node.name != "reduce_window_max" or not policy.restates_pooling(context.target):
        return None
    params, result = node.eqn.params, node.outputs[0].aval
    window, strides, padding = (params[name] for name in ("window_dimensions", "window_strides", "padding"))
    is_plain = {*params["base_dilation"], *params["window_dilation"]} == {1}
    is_plain = is_plain and result.dtype.name in FLOAT_TYPES
    pooled = [dim for dim in range(result.ndim) if window[dim] > 1 or strides[dim] > 1 or any(padding[dim])]
    others = [dim for dim in range(result.ndim) if dim not in pooled]
    if not (
        is_plain and math.prod(window) <= _MOST_TAPS and len(others) == 2 and node.eqn.invars[0].aval.size
    ):
        return None
    if is_symbolic(*(result.shape[dim] for dim in pooled)):
        return None
    order = [others[0], *pooled, others[1]]  # channels last, as the convolutions around it have them

    def tap(x: jax.Array, offsets: tuple[int, ...]) -> jax.Array:
        """Takes the pixel at one place in every window. Padding each slice, not the image, copies nothing."""
        slices, config = [slice(None)], [(0, 0, 0)]
        for axis, (dim, offset) in enumerate(zip(pooled, offsets, strict=True), 1):
            places = np.arange(result.shape[dim]) * strides[dim] + offset - padding[dim][0]
            inside = places[(places >= 0) & (places < x.shape[axis])].tolist()
            slices.append(slice(inside[0], inside[-1] + 1, strides[dim]) if inside else slice(0))
            config.append((int((places < 0).sum()), int((places >= x.shape[axis]).sum()), 0))
        return jax.lax.pad(x[tuple(slices)], np.array(-np.inf, x.dtype), [*config, (0, 0, 0)])

    @jax.custom_jvp
    def pool(x: jax.Array) -> jax.Array:
        x = jnp.transpose(x, order)
        taps = [tap(x, offsets) for offsets in np.ndindex(*(window[dim] for dim in pooled))]
        return functools.reduce(jnp.maximum, taps).transpose(np.argsort(order).tolist())

    @pool.defjvp
    def rule(primals: Any, tangents: Any) -> Any:  # of equal maxima, the original picks one
        return jax.jvp(lambda x: bind(node.eqn, [x])[0], primals, tangents)

    return Substitute(node.inputs, node.outputs, function=lambda x: [pool(x)], label="max pooling")

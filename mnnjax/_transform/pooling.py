"""Restates max pooling as maxima of gathered rows, which XLA vectorises on a CPU, unlike `reduce_window`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._transform.axes import is_symbolic
from mnnjax._transform.graph import Node
from mnnjax._transform.jaxprs import bind
from mnnjax._transform.patterns import Neighbours, substitute

_MOST_TAPS = 25  # each is a term of one loop body


def max_pooling(graph: Neighbours, node: Node) -> Node | None:
    if node.name != "reduce_window_max" or jax.default_backend() != "cpu":
        return None
    params, result = node.eqn.params, node.outputs[0].aval
    window, strides, padding = (params[name] for name in ("window_dimensions", "window_strides", "padding"))
    # Repeating an edge pixel then does what padding with -inf does, since every window holds that pixel.
    is_plain = {*params["base_dilation"], *params["window_dilation"]} == {1} and all(
        0 <= side < size for sides, size in zip(padding, window, strict=True) for side in sides
    )
    pooled = [dim for dim in range(result.ndim) if window[dim] > 1 or strides[dim] > 1]
    others = [dim for dim in range(result.ndim) if dim not in pooled]
    if not (
        is_plain and math.prod(window) <= _MOST_TAPS and len(others) == 2 and node.eqn.invars[0].aval.size
    ):
        return None
    if is_symbolic(*(result.shape[dim] for dim in pooled)):
        return None
    order = [others[0], *pooled, others[1]]  # channels last, as the convolutions around it have them

    @jax.custom_jvp
    def pool(x: jax.Array) -> jax.Array:
        x = jnp.transpose(x, order)
        for axis, dim in enumerate(pooled, 1):
            first = np.arange(result.shape[dim]) * strides[dim] - padding[dim][0]
            taps = (np.clip(first + tap, 0, x.shape[axis] - 1) for tap in range(window[dim]))
            x = functools.reduce(jnp.maximum, [x.take(tap, axis, mode="clip") for tap in taps])
        return x.transpose(np.argsort(order).tolist())

    @pool.defjvp
    def rule(primals: Any, tangents: Any) -> Any:  # of equal maxima, the original picks one
        return jax.jvp(lambda x: bind(node.eqn, [x])[0], primals, tangents)

    return substitute(node, "max pooling", node.inputs, lambda x, backend: pool(x))

"""Gives the kernels the convolutions whose weight is a plain array, where they are faster than XLA."""

import dataclasses
import math

import jax

from mnnjax._graph.axes import Axes
from mnnjax._graph.graph import Node, Value, View
from mnnjax._graph.patterns import Neighbours
from mnnjax._graph.uses import Unmappable, Use, match
from mnnjax._ops import policy
from mnnjax._ops.dense.resource import pack_dense
from mnnjax._ops.resource import Resource
from mnnjax._ops.target import current_target

_pack = jax.jit(pack_dense, static_argnames=("layout", "groups"))  # traced, so a NaN is no error


def pack_array(weight: jax.Array, use: Use) -> Resource:
    return _pack(weight, layout=use.spec.layout, groups=use.spec.groups)


def array_convolution(graph: Neighbours, node: Node) -> Node | None:
    """The pattern: it gives the node a use, whose view holds an array."""
    if node.name != "conv_general_dilated" or not all(isinstance(each, Value) for each in node.inputs):
        return None
    x, kernel = node.inputs
    assert isinstance(x, Value) and isinstance(kernel, Value)
    if not (x.aval.size and kernel.aval.size and node.outputs[0].aval.size):
        return None
    try:
        use = match(node.eqn, [x, View("", kernel, Axes.of(kernel.aval.shape), is_array=True)])
    except Unmappable:
        return None
    pixels = math.prod(use.y_axes.shape) // use.spec.out_channels
    is_faster = policy.takes_plain_convolution(current_target(), use.spec.groups, pixels)
    return dataclasses.replace(node, use=use) if is_faster else None

"""Gives the kernels the convolutions whose weight is a plain array, where they are faster than XLA."""

import math

import jax

from mnnjax._graph.axes import Axes
from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.rewriting import Context
from mnnjax._graph.uses import Unmappable, Use, UseNode, match
from mnnjax._graph.views import View
from mnnjax._jaxpr.function import Node, Value
from mnnjax._ops import policy
from mnnjax._ops.dense.resource import pack_dense
from mnnjax._ops.resource import Resource

_pack = jax.jit(pack_dense, static_argnames=("layout", "groups"))  # It is traced, so a NaN is no error.


def pack_array(weight: jax.Array, use: Use) -> Resource:
    return _pack(weight, layout=use.spec.layout, groups=use.spec.groups)


def plain_convolution(graph: Neighbours, node: Node, context: Context) -> Node | None:
    """Gives the node a use whose view holds an array."""
    if node.name != "conv_general_dilated":
        return None
    x, kernel = node.inputs
    if not (isinstance(x, Value) and isinstance(kernel, Value)):
        return None
    if not (x.aval.size and kernel.aval.size and node.outputs[0].aval.size):
        return None
    try:
        use = match(node.eqn, [x, View("", kernel, Axes.of(kernel.aval.shape), is_array=True)])
    except Unmappable:
        return None
    pixels = math.prod(use.y_axes.shape) // use.spec.out_channels
    is_faster = policy.takes_plain_convolution(context.target, use.spec.groups, pixels)
    return UseNode(node.eqn, node.inputs, node.outputs, use=use) if is_faster else None

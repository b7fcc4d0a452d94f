"""Joins a convolution and the depthwise layer that alone reads its result into one op."""

import functools

import jax
import jax.numpy as jnp

from mnnjax._graph.calls import Call, FusedNode
from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.passes.plain_convolutions import pack_array
from mnnjax._graph.rewriting import Context
from mnnjax._jaxpr.function import Node
from mnnjax._jaxpr.primitives import is_symbolic
from mnnjax._ops import policy
from mnnjax._ops.convolution.conv_depthwise import JoinedLayer, can_join


def _plain_call(node: Node | None) -> Call | None:
    """Gives the call of a float32 2-D convolution with its own weight, and only operands per channel."""
    if not isinstance(node, FusedNode) or len(node.calls) > 1:
        return None
    (call,) = node.calls
    use = call.use
    is_plain = (
        use.is_conv
        and len(use.x_shape) == 4
        and not is_symbolic(*use.x_shape)
        and 0 not in use.x_shape
        and use.dtype == jnp.float32
        and not use.view.layer
        and max(use.options["input_dilation"]) == 1
        and not call.has_whole_operand
        and not call.input_grid
    )
    return call if is_plain else None


def _outline(call: Call, context: Context) -> JoinedLayer:
    """Describes a call to `can_join`, which looks only at the weight's type and the window."""
    use, weight = call.use, call.use.view.weight
    if not use.view.is_array:
        return JoinedLayer(context.resources[weight], (), use.window)
    array = jax.ShapeDtypeStruct(weight.aval.shape, weight.aval.dtype)
    return JoinedLayer(jax.eval_shape(functools.partial(pack_array, use=use), array), (), use.window)


def conv_and_depthwise(graph: Neighbours, node: Node, context: Context) -> Node | None:
    last = _plain_call(node)
    if not (last and last.use.kind == "depthwise" and policy.joins_depthwise(context.target)):
        return None
    first = _plain_call(graph.maker.get(last.use.x))
    if first is None or graph.only_reader(first.output) is not node:
        return None
    assert last.use.x_axes is not None
    lies_as_read = first.use.y_shape == last.use.x_shape and first.axes.shuffle == last.use.x_axes.shuffle
    layers = _outline(first, context), _outline(last, context)
    if lies_as_read and can_join(first.use.x_shape, *layers, context.options):
        return FusedNode.of((first, last), is_joined=True)
    return None

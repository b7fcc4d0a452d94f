"""Finds the convolutions that run in one op with the depthwise layer after them."""

import functools

import jax
import jax.numpy as jnp

from mnnjax._graph.arrays import pack_array
from mnnjax._graph.axes import is_symbolic
from mnnjax._graph.chains import Call
from mnnjax._graph.fusion import Group
from mnnjax._graph.graph import Body, Operand
from mnnjax._graph.interpreter import Env
from mnnjax._graph.patterns import Neighbours
from mnnjax._ops import policy
from mnnjax._ops.convolution.call import RunOptions
from mnnjax._ops.convolution.conv_depthwise import JoinedLayer, can_join
from mnnjax._ops.target import current_target


def _is_plain(call: Call) -> bool:
    """A float32 2-D convolution with a weight of its own, whose steps have only operands per channel."""
    use = call.use
    return (
        use.is_conv
        and len(use.x_shape) == 4
        and not is_symbolic(*use.x_shape)
        and 0 not in use.x_shape
        and use.dtype == jnp.float32
        and not use.view.layer
        and max(use.options["input_dilation"]) == 1
        and not call.has_whole_operand
    )


def _outline(call: Call, env: Env) -> JoinedLayer:
    use, weight = call.use, call.use.view.weight
    if use.view.is_array:
        array = jax.ShapeDtypeStruct(weight.aval.shape, weight.aval.dtype)
        resource = jax.eval_shape(functools.partial(pack_array, use=use), array)
    else:
        resource = env[weight]
    return JoinedLayer(resource, (), use.window)


def _feeds(first: Call, last: Call) -> bool:
    """Whether the first op's result is the second's input as it lies."""
    return first.use.y_shape == last.use.x_shape and first.axes.shuffle == last.use.x_axes.shuffle  # type: ignore[union-attr]


def joined_layers(body: Body, groups: list[Group], env: Env, kernels: RunOptions) -> dict[Group, Group]:
    """For each such depthwise layer, the layer that makes its input."""
    makers: dict[Operand, Call] = {group[0].output: group[0] for group in groups if _is_plain(group[0])}
    pairs = [
        (makers[last.use.x], last)
        for last in makers.values()
        if last.use.kind == "depthwise" and last.use.x in makers
    ]
    if not pairs or not policy.joins_depthwise(current_target(kernels.backend)):
        return {}
    graph = Neighbours(body)
    return {
        (last,): (first,)
        for first, last in pairs
        if graph.only_reader(first.output) is last.node
        and _feeds(first, last)
        and can_join(first.use.x_shape, _outline(first, env), _outline(last, env), kernels)
    }

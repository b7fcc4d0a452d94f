"""Restates an equation, while the graph is built, as others in which the ops can find their weights."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mnnjax._graph import experts
from mnnjax._graph.experts import Expansion, with_variables
from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.views import View, has_view
from mnnjax._jaxpr.function import Node, Operand
from mnnjax._jaxpr.primitives import Equation, Kind, bind, is_symbolic, names_of


def _of_weights(graph: Neighbours, operand: Operand, *names: str) -> Node | None:
    """Gives the operand's maker, if it is one of these primitives and reads a weight."""
    maker = graph.made_by(operand, *names)
    return maker if maker and has_view(maker.inputs) else None


def _weights_first(graph: Neighbours, eqn: Equation, inputs: Sequence[Operand]) -> Expansion | None:
    """Moves a transpose or a cast in front of a concatenation or a flip, where it is only a view."""
    if (maker := _of_weights(graph, inputs[0], "concatenate", "rev")) is None:
        return None
    order = list(eqn.params.get("permutation", range(eqn.outvars[0].aval.ndim)))

    def expanded(*weights: jax.Array) -> jax.Array:
        moved = [bind(eqn, [weight])[0] for weight in weights]
        if maker.name == "rev":
            return lax.rev(moved[0], [order.index(dim) for dim in maker.eqn.params["dimensions"]])
        return lax.concatenate(moved, order.index(maker.eqn.params["dimension"]))

    return expanded, with_variables(maker.eqn, maker.inputs)


def _flipped_twice(graph: Neighbours, eqn: Equation, inputs: Sequence[Operand]) -> Expansion | None:
    if (first := _of_weights(graph, inputs[0], "rev")) is None:
        return None
    dims = sorted(set(eqn.params["dimensions"]) ^ set(first.eqn.params["dimensions"]))
    return (lambda weight: lax.rev(weight, dims)), with_variables(first.eqn, first.inputs)


def _concatenated(graph: Neighbours, eqn: Equation, inputs: Sequence[Operand]) -> Expansion | None:
    """A product with concatenated weights is one product for each, which `accelerate` may merge again."""
    contracting, batch = eqn.params["dimension_numbers"]
    makers = [_of_weights(graph, operand, "concatenate") for operand in inputs]
    side = 0 if makers[1] is None else 1
    if (maker := makers[side]) is None or batch[side] or isinstance(inputs[1 - side], View):
        return None
    dim, ranks = maker.eqn.params["dimension"], [var.aval.ndim for var in eqn.invars]
    # Each part would be rounded before the sum, where the whole product rounds once.
    if dim in contracting[side] and eqn.outvars[0].aval.dtype.itemsize < 4:
        return None

    def product(x: jax.Array, weight: jax.Array) -> jax.Array:
        return bind(eqn, [x, weight] if side else [weight, x])[0]

    def expanded(x: jax.Array, *weights: jax.Array) -> jax.Array:
        if dim in contracting[side]:
            axis = contracting[1 - side][contracting[side].index(dim)]
            parts = lax.split(x, [weight.shape[dim] for weight in weights], axis)
            return functools.reduce(lax.add, map(product, parts, weights))
        free = [axis for axis in range(ranks[side]) if axis not in contracting[side]]
        before = ranks[0] - len(contracting[0]) if side == 1 else 0  # The left operand's axes come first.
        axis = before + free.index(dim)
        return lax.concatenate([product(x, weight) for weight in weights], axis)

    return expanded, [with_variables(eqn, inputs)[1 - side], *with_variables(maker.eqn, maker.inputs)]


def _convolve(eqn: Equation, x: jax.Array, kernel: jax.Array, padding: Any) -> jax.Array:
    pairs = tuple((int(low), int(high)) for low, high in padding)
    return bind(eqn.replace(params=eqn.params | {"padding": pairs}), [x, kernel])[0]


def _padded(graph: Neighbours, eqn: Equation, inputs: Sequence[Operand]) -> Expansion | None:
    """Zeros around the image become the convolution's own padding, which copies nothing."""
    pad = graph.made_by(inputs[0], "pad")
    if pad is None or graph.number(pad.inputs[1]) != 0 or set(eqn.params["lhs_dilation"]) - {1}:
        return None
    config = np.array(pad.eqn.params["padding_config"])[list(eqn.params["dimension_numbers"].lhs_spec)]
    if config[:2].any() or config[:, 2].any() or config.min() < 0:
        return None
    padding = config[2:, :2] + np.array(eqn.params["padding"], int).reshape(-1, 2)
    operands = [with_variables(pad.eqn, pad.inputs)[0], with_variables(eqn, inputs)[1]]
    return functools.partial(_convolve, eqn, padding=padding), operands


def _flipped(graph: Neighbours, eqn: Equation, inputs: Sequence[Operand]) -> Expansion | None:
    """A convolution with a flipped kernel is the flipped convolution of the flipped image."""
    flip, params = _of_weights(graph, inputs[1], "rev"), eqn.params
    x_dims, kernel_dims, y_dims = (spec[2:] for spec in params["dimension_numbers"])
    if flip is None or not set(flip.eqn.params["dimensions"]) <= set(kernel_dims):
        return None
    axes = [kernel_dims.index(dim) for dim in flip.eqn.params["dimensions"]]

    def expanded(x: jax.Array, kernel: jax.Array) -> jax.Array:
        padding = list(params["padding"])
        for axis in axes:
            (low, high), count = padding[axis], eqn.outvars[0].aval.shape[y_dims[axis]]
            image = (x.shape[x_dims[axis]] - 1) * params["lhs_dilation"][axis] + 1
            window = (kernel.shape[kernel_dims[axis]] - 1) * params["rhs_dilation"][axis] + 1
            unread = low + image + high - window - (count - 1) * params["window_strides"][axis]
            padding[axis] = (high - unread, low)
        y = _convolve(eqn, jnp.flip(x, [x_dims[axis] for axis in axes]), kernel, padding)
        return jnp.flip(y, [y_dims[axis] for axis in axes])

    return expanded, [with_variables(eqn, inputs)[0], *with_variables(flip.eqn, flip.inputs)]


def _masked(graph: Neighbours, eqn: Equation, inputs: Sequence[Operand]) -> Expansion | None:
    """XLA turns a product with booleans into a choice, so False hides a NaN or an infinity. So must we."""
    result = eqn.outvars[0].aval
    for side in (0, 1):
        cast, other = graph.made_by(inputs[side], "convert_element_type"), inputs[1 - side]
        if not cast or (cast.eqn.invars[0].aval.dtype, cast.outputs[0].aval.shape) != (bool, result.shape):
            continue
        number = graph.number(other)
        if jnp.issubdtype(result.dtype, jnp.floating) and not (number is not None and np.isfinite(number)):
            operands = [*with_variables(cast.eqn, cast.inputs), with_variables(eqn, inputs)[1 - side]]
            return (lambda mask, x: jnp.where(mask, x, jnp.zeros_like(x))), operands
    return None


_RULES: dict[str, tuple[Any, ...]] = {
    "conv_general_dilated": (_padded, _flipped),
    "dot_general": (_concatenated, experts.batched, experts.gathered),
    "mul": (_masked,),
    "ragged_dot_general": (experts.ragged,),
    "rev": (_flipped_twice,),
    **dict.fromkeys(("transpose", *names_of(Kind.CAST)), (_weights_first,)),
}


def _can_trace(aval: Any) -> bool:
    """Rules out values that are split over explicit axes, or inside a `shard_map` whose mesh is gone."""
    is_in_mesh = aval.sharding.mesh.manual_axes in ((), jax.sharding.get_abstract_mesh().manual_axes)
    return is_in_mesh and not any(aval.sharding.spec) and not is_symbolic(aval.size) and aval.size > 0


def expand(graph: Neighbours, eqn: Equation, inputs: Sequence[Operand]) -> tuple[Any, list[Operand]] | None:
    """Gives a jaxpr to put in the equation's place, and its operands."""
    for rule in _RULES.get(eqn.primitive.name, ()):
        if (expansion := rule(graph, eqn, inputs)) is None:
            continue
        function, operands = expansion
        avals = [var.aval for _, var in operands]
        if all(map(_can_trace, avals)):
            return jax.make_jaxpr(function)(*avals), [operand for operand, _ in operands]
    return None

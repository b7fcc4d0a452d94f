"""Restates products with a stack of experts as loops, each step of which picks one expert from the stack."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mnnjax._graph.axes import Axes
from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.uses import Unmappable, Use, match
from mnnjax._graph.views import View, has_view, pick_layer, rearranged
from mnnjax._jaxpr.function import Node, Operand
from mnnjax._jaxpr.primitives import Equation, Kind, bind, kind_of, names_of
from mnnjax._ops.ragged import by_tiles

Product = Callable[[jax.Array, jax.Array], jax.Array]
# A function that gives an equation's result, and its operands, each with a jaxpr's variable of its type.
Expansion = tuple[Callable[..., jax.Array], list[tuple[Operand, Any]]]


def with_variables(eqn: Equation, inputs: Sequence[Operand]) -> list[tuple[Operand, Any]]:
    return list(zip(inputs, eqn.invars, strict=True))


def _dot(eqn: Equation, x: jax.Array, y: jax.Array, contracting: Any) -> jax.Array:
    dtype, precision = eqn.outvars[0].aval.dtype, eqn.params["precision"]
    return lax.dot_general(x, y, (contracting, ((), ())), precision, dtype)


def _picking(product: Product, stack: jax.Array) -> Product:
    """Gives `product` with an expert's index in place of its weight."""
    return lambda tile, expert: product(tile, lax.dynamic_index_in_dim(stack, expert, keepdims=False))


def _route(product: Product, x: jax.Array, stack: jax.Array, ids: jax.Array) -> jax.Array:
    """Computes `product(x[n], stack[ids[n]])` for each n, in tiles of rows that share an expert."""
    multiply = _picking(product, stack)
    if len(x) <= len(stack):  # Few rows share an expert, so sorting would not pay.
        return lax.map(lambda pair: multiply(*pair), (x[:, None], ids))[:, 0]
    order = jnp.argsort(ids)
    y = by_tiles(multiply, x[order], jnp.bincount(ids, length=len(stack)))
    return y[jnp.argsort(order)]


def ragged(graph: Neighbours, eqn: Equation, inputs: Sequence[Operand]) -> Expansion | None:
    """Restates `jax.lax.ragged_dot`, which gives zeros for the rows after the last group."""
    numbers, stack = eqn.params["ragged_dot_dimension_numbers"], inputs[1]
    (x_dims, stack_dims), (batch, _) = numbers.dot_dimension_numbers
    leading = (*numbers.lhs_ragged_dimensions, *numbers.rhs_group_dimensions)
    is_plain = leading == (0, 0) and 0 not in x_dims and not batch and eqn.invars[2].aval.ndim == 1
    if not (isinstance(stack, View) and is_plain and pick_layer(stack, 0, 0)):
        return None

    def product(block: jax.Array, weight: jax.Array) -> jax.Array:
        return _dot(eqn, block, weight, (x_dims, [dim - 1 for dim in stack_dims]))

    def expanded(x: jax.Array, stack: jax.Array, sizes: jax.Array) -> jax.Array:
        return by_tiles(_picking(product, stack), x, sizes)

    return expanded, with_variables(eqn, inputs)


def batched(graph: Neighbours, eqn: Equation, inputs: Sequence[Operand]) -> Expansion | None:
    """Restates a product whose batch axis is the stack's first, as `vmap` over experts gives."""
    contracting, batch = eqn.params["dimension_numbers"]
    views = [(view, dims) for view, dims in zip(inputs, batch, strict=True) if isinstance(view, View)]
    if len(views) != 1 or len(batch[0]) != 1 or not pick_layer(views[0][0], views[0][1][0], 0):
        return None
    inner = [[dim - (dim > axis) for dim in dims] for dims, (axis,) in zip(contracting, batch, strict=True)]

    def expanded(*pair: jax.Array) -> jax.Array:
        stacked = [jnp.moveaxis(array, axis, 0) for array, (axis,) in zip(pair, batch, strict=True)]
        return lax.map(lambda one: _dot(eqn, one[0], one[1], inner), stacked)

    return expanded, with_variables(eqn, inputs)


def _lookup_before(graph: Neighbours, operand: Operand) -> tuple[Node, Use, list[Equation]] | None:
    """Finds the lookup in a weight that gives an operand, and the moves and casts after it."""
    steps: list[Equation] = []
    while step := graph.made_by(operand, *names_of(Kind.MOVE | Kind.CAST)):
        operand, steps = step.inputs[0], [step.eqn, *steps]
    gather = graph.made_by(operand, "gather")
    if gather and has_view(gather.inputs):
        with contextlib.suppress(Unmappable):
            return gather, match(gather.eqn, gather.inputs), steps
    return None


def gathered(graph: Neighbours, eqn: Equation, inputs: Sequence[Operand]) -> Expansion | None:
    """Restates a product with `stack[ids]`, which would copy an expert for each token."""
    for side in (1, 0):
        found = _lookup_before(graph, inputs[side])
        if found and not isinstance(inputs[1 - side], View):
            break
    else:
        return None
    gather, use, steps = found
    casts = [step for step in steps if step.primitive.name == "convert_element_type"]
    axes, fill = use.y_axes, use.options["fill"]
    for move in (step for step in steps if kind_of(step.primitive.name) & Kind.MOVE):
        if (moved := rearranged(move, axes)) is None:
            return None
        axes = moved
    # Each dimension of the gathered array belongs to the ids or to the expert. One of size 1 may be either.
    contracting, batch = eqn.params["dimension_numbers"]
    dims = range(len(axes.dims))
    of_ids = [dim for dim in dims if dim in batch[side] or any(f.axis < 0 for f in axes.factors([dim]))]
    of_expert = [dim for dim in dims if dim not in of_ids]
    is_leading = use.spec.layout.rfind("O") == 0 and not use.view.axes.shuffle and pick_layer(use.view, 0, 0)
    mixes_ids_and_weights = any(factor.axis >= 0 for factor in axes.factors(of_ids))
    if not is_leading or mixes_ids_and_weights or not (fill is None or math.isnan(fill)):
        return None

    # These are labels for einsum. Each dimension of the gathered array is labelled with its own number.
    partner = dict(
        zip((*contracting[1 - side], *batch[1 - side]), (*contracting[side], *batch[side]), strict=True)
    )
    x_labels = [partner.get(dim, len(dims) + dim) for dim in range(eqn.invars[1 - side].aval.ndim)]
    x_free = [label for label in x_labels if label not in dims]
    free = [dim for dim in dims if dim not in x_labels]
    summed = [dim for dim in of_expert if dim in x_labels]
    y_labels = [*batch[side], *(x_free + free if side else free + x_free)]

    def product(block: jax.Array, weight: jax.Array) -> jax.Array:
        weight = Axes(tuple(axes.dims[dim] for dim in of_expert)).apply(weight)
        for cast in casts:
            (weight,) = bind(cast, [weight])
        pairs = (range(block.ndim - len(summed), block.ndim), map(of_expert.index, summed))
        return _dot(eqn, block, weight, tuple(map(tuple, pairs)))

    def expanded(x: jax.Array, stack: jax.Array, indices: jax.Array) -> jax.Array:
        ids = Axes(tuple(axes.dims[dim] for dim in of_ids)).apply(indices[..., use.options["column"]])
        # Clamping by a lookup lets `checkify` see an id outside the stack.
        inside = jnp.arange(len(stack), dtype=jnp.int32).at[ids].get(mode="clip", wrap_negative_indices=False)
        x = jnp.einsum(x, x_labels, [label for label in (*of_ids, *x_free, *summed) if label in x_labels])
        x = jnp.expand_dims(x, [at for at, dim in enumerate(of_ids) if dim not in x_labels])
        rows = jnp.broadcast_to(x, (*ids.shape, *x.shape[ids.ndim :])).reshape(ids.size, *x.shape[ids.ndim :])
        y = _route(product, rows, stack, inside.reshape(-1))
        if fill is not None:
            y = jnp.where((inside == ids).reshape(-1, *[1] * (y.ndim - 1)), y, jnp.nan)
        labels = [*of_ids, *x_free, *(dim for dim in of_expert if dim not in summed)]
        return jnp.einsum(y.reshape(*ids.shape, *y.shape[1:]), labels, y_labels)

    return expanded, [with_variables(eqn, inputs)[1 - side], *with_variables(gather.eqn, gather.inputs)]

"""Finds attention, however it is spelled: a product, scales, biases and masks, a softmax, and a product.

The match starts at the second product, and `scores.py` looks back from there. Each operand is taken from
before its transposes and broadcasts, so none is copied.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mnnjax._graph.axes import Axes
from mnnjax._graph.graph import Node, Value
from mnnjax._graph.interpreter import clamped
from mnnjax._graph.labels import Term, values_of
from mnnjax._graph.patterns import Neighbours, substitute
from mnnjax._graph.scores import (
    FEATURES,
    VALUE_FEATURES,
    Scores,
    Search,
    as_is,
    free_dims,
    one_axis,
    placed,
)
from mnnjax._jaxpr.jaxprs import bind
from mnnjax._ops import policy
from mnnjax._ops.attention.gpu import beats_xla
from mnnjax._ops.attention.op import FREE_LETTERS, arrange, attend
from mnnjax._ops.op import FLOAT_TYPES
from mnnjax._ops.target import current_target

_MOVES = ("reshape", "transpose")
_JOINS = {"scale": operator.mul, "bias": operator.add, "mask": operator.and_}


class _Part(NamedTuple):
    """An input of the replacement: the operand that it is part of, and its sizes by letter."""

    name: str
    sizes: dict[str, int]
    convert: Callable[[Any], Any]


def _sizes(parts: list[_Part]) -> dict[str, int]:
    return {axis: size for part in parts for axis, size in part.sizes.items()}


def _replacement(search: Search, product: Node, side: int, moves: list[Node]) -> Node | None:
    """Matches with the weights as the operand `side` of the second product."""
    summed, batch = product.eqn.params["dimension_numbers"]
    weights, values = values_of(product)[side], values_of(product)[1 - side]
    axes, free, dtype = Axes.of(weights.aval.shape), free_dims(product, 1 - side), weights.aval.dtype
    features = one_axis(VALUE_FEATURES, [values.aval.shape[dim] for dim in free])
    if features is None or not search.admit(axes):
        return None
    scores = search.before_softmax(search.source(weights, axes))
    found = scores and search.first_product(scores, Scores())
    if not found or not search.is_private(found[0], product):
        return None
    steps = search.with_additive_mask(found[3])
    shared, rows = ([axes.dims[dim] for dim in dims] for dims in (batch[side], free_dims(product, side)))
    axes = placed([*batch[1 - side], *summed[1 - side], *free], [*shared, axes.dims[search.keys], *features])
    search.admit(axes)
    query = search.operand(found[1], dtype, FEATURES)
    key = search.operand(found[2], dtype, search.keys, FEATURES)
    value = search.operand(search.source(values, axes), dtype, search.keys, VALUE_FEATURES)
    if not (query and key and value):
        return None
    key, value, layer = search.stacked(key, value)
    last, axes = (moves or [product])[-1], Axes((*shared, *(features + rows if side else rows + features)))
    while moves and (moved := search.after(moves[0], axes)):
        moves, axes = moves[1:], moved
    pieces: list[tuple[str, Term, Callable[[Any], Any]]] = [
        *((name, term, as_is) for name, term in {"query": query, "key": key, "value": value}.items()),
        *((name, term, convert) for name in _JOINS for term, convert in getattr(steps, name)),
    ]
    parts = [_Part(name, search.layout(term.axes, FREE_LETTERS), convert) for name, term, convert in pieces]
    result = "".join(search.layout(axes, FREE_LETTERS))
    if not all(any(axis in part.sizes for part in parts) for axis in result):
        return None  # the result is a broadcast
    target, layout = current_target(), {part.name: "".join(part.sizes) for part in parts} | {"result": result}
    if not policy.takes_attention(target, not beats_xla(layout, _sizes(parts), target.crossovers)):
        return None

    def run(*arrays: Any, backend: str) -> jax.Array:
        index = arrays[-1] if isinstance(layer, Value) else layer
        y = _attend(parts, arrays, index, result, steps.fill, backend).reshape(axes.shape)
        return functools.reduce(lambda y, move: bind(move.eqn, [y])[0], moves, y)

    inputs = [term.value for _, term, _ in pieces] + ([layer] if isinstance(layer, Value) else [])
    return substitute(last, "attention", inputs, run)


def _attend(
    parts: list[_Part], arrays: Sequence[Any], layer: Any, result: str, fill: float, backend: str
) -> jax.Array:
    """Joins the parts of each operand, and runs the op."""
    operands: dict[str, tuple[jax.Array, str]] = {}
    for (name, sizes, convert), array in zip(parts, arrays, strict=False):
        shape = jnp.shape(array) if name in ("key", "value") else tuple(sizes.values())
        array, layout = convert(jnp.reshape(array, shape)), "".join(sizes)
        if name in operands:
            union = "".join(axis for axis in result + "s" if axis in layout + operands[name][1])
            array = _JOINS[name](arrange(*operands[name], union), arrange(array, layout, union))
            layout = union
        operands[name] = array, layout
    operands.setdefault("scale", (jnp.float32(1), ""))
    layer = None if layer is None else clamped(layer, len(operands["key"][0]))
    return attend(operands, result, _sizes(parts), fill=fill, layer=layer, backend=backend)


def find_attention(graph: Neighbours, node: Node) -> Node | None:
    """Matches at the last of the moves that follow the second product, so that the kernels do those too."""
    if node.name not in ("dot_general", *_MOVES):
        return None
    if (reader := graph.only_reader(node.outputs[0])) and reader.name in _MOVES:
        return None
    moves: list[Node] = []
    while node.name in _MOVES:
        maker = graph.made_by(node.inputs[0], "dot_general", *_MOVES)
        if maker is None or graph.only_reader(maker.outputs[0]) is not node:
            return None
        moves, node = [node, *moves], maker
    types = [each.aval for each in (*values_of(node), *node.outputs)]
    if len(types) < 3 or types[0].dtype.name not in FLOAT_TYPES or len({each.dtype for each in types}) > 1:
        return None
    if not all(isinstance(each.size, int) and each.size for each in types):
        return None
    for side, summed in enumerate(node.eqn.params["dimension_numbers"][0]):
        count = types[side].shape[summed[0]] if len(summed) == 1 else 0
        if count > 1 and (found := _replacement(Search(graph, summed[0], count), node, side, moves)):
            return found
    return None

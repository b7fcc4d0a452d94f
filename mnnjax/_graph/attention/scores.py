"""Reads attention's scores back through the masks, biases and scales, to the query and the key."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mnnjax._graph.attention.masks import as_added_mask, conditions_of
from mnnjax._graph.attention.walk import FEATURES, Labelled, Signed, Walk, values_of
from mnnjax._graph.axes import Axes, Factor
from mnnjax._jaxpr.function import Node
from mnnjax._jaxpr.primitives import rounds_operands
from mnnjax._ops.attention.op import BIASES, Masking

Dim = tuple[Factor, ...]

_MOST_STEPS = 7  # between the first product and the softmax


class Steps(NamedTuple):
    """What is done to the first product: all scales, and then the biases, with the mask among them.

    Attributes:
        conditions: The mask hides a key unless all of these hold. Without any, there is no mask.
    """

    scales: tuple[Signed, ...] = ()
    biases: tuple[Signed, ...] = ()
    conditions: tuple[Signed, ...] = ()
    masking: Masking = Masking()


class Scores(NamedTuple):
    product: Node
    query: Labelled
    key: Labelled
    steps: Steps


Reading = tuple[Labelled, Steps]  # an earlier array, and all steps from there to the softmax


def free_dims(product: Node, side: int) -> list[int]:
    summed, batch = product.eqn.params["dimension_numbers"]
    rank = product.eqn.invars[side].aval.ndim
    return [dim for dim in range(rank) if dim not in (*summed[side], *batch[side])]


def one_axis(axis: int, sizes: list[int]) -> list[Dim] | None:
    """Returns dimensions that together are `axis`, if just one of them is longer than 1."""
    dims: list[Dim] = [(Factor(axis, 1, size),) if size > 1 else () for size in sizes]
    return dims if sum(map(len, dims)) == 1 else None


def placed(positions: list[int], dims: list[Dim]) -> Axes:
    return Axes(tuple(dim for _, dim in sorted(zip(positions, dims, strict=True))))


def _masked(walk: Walk, scores: Labelled, later: Steps) -> Iterator[Reading]:
    """Reads where(mask, kept, fill), if the scales after it leave a hidden score one known number."""
    cases = walk.operands(scores, "select_n")
    if len(cases) != 3 or cases[0].dtype != "bool":
        return
    mask, hidden, kept = cases
    if is_inverted := walk.graph.number(hidden.value) is None:
        hidden, kept = kept, hidden
    numbers = [walk.graph.number(array.value) for array in (hidden, *(scale.array for scale in later.scales))]
    if None in numbers:
        return
    fill, *factors = np.array(numbers, np.float32)
    with np.errstate(all="ignore"):
        for factor, scale in zip(factors, later.scales, strict=True):
            fill = fill / factor if scale.is_inverted else fill * factor
    masking = Masking(float(fill), biases_before=0)
    if fill < math.inf and (not later.conditions or later.masking == masking):
        conditions = (*conditions_of(walk, Signed(mask, is_inverted)), *later.conditions)
        yield kept, later._replace(conditions=conditions, masking=masking)


def _splits(walk: Walk, array: Labelled, name: str, inverse: str) -> list[tuple[Labelled, Signed]]:
    """Returns the ways to read an array as something with a piece added to it, or multiplied by one."""
    if pair := walk.operands(array, name):
        return [(pair[0], Signed(pair[1])), (pair[1], Signed(pair[0]))]
    pair = walk.operands(array, inverse)
    return [(pair[0], Signed(pair[1], is_inverted=True))] if pair else []


def _scaled(walk: Walk, array: Labelled, later: Steps) -> Iterator[Reading]:
    """Reads an array as something times a scale that is the same for all keys and features."""
    for rest, scale in _splits(walk, array, "mul", "div"):
        if not scale.array.has(walk.keys) and not scale.array.has(FEATURES) and rest.dtype == "float32":
            yield rest, later._replace(scales=(scale, *later.scales))


def _biased(walk: Walk, scores: Labelled, later: Steps) -> Iterator[Reading]:
    if later.scales:  # The op adds biases last. A large one would round differently if it were moved there.
        return
    masking = later.masking._replace(biases_before=later.masking.biases_before + 1)
    for rest, bias in _splits(walk, scores, "add", "sub"):
        yield rest, later._replace(biases=(bias, *later.biases), masking=masking)


def _with_added_mask(walk: Walk, steps: Steps) -> Steps:
    """Reads the largest bias of the form where(mask, 0, fill) as the mask, unless there is one already."""
    if steps.conditions:
        return steps
    for position, bias in sorted(enumerate(steps.biases), key=lambda item: -item[1].array.value.aval.size):
        if found := as_added_mask(walk, bias):
            others = steps.biases[:position] + steps.biases[position + 1 :]
            return Steps(steps.scales, others, tuple(found[0]), Masking(found[1], True, position))
    return steps._replace(masking=Masking())


def _at_product(walk: Walk, product: Node, axes: Axes, steps: Steps) -> Scores | None:
    """Labels the operands of the first product, given the axes of its result, and takes in their scales."""
    (summed, batch), values = product.eqn.params["dimension_numbers"], values_of(product)
    features = one_axis(FEATURES, [values[0].aval.shape[dim] for dim in summed[0]])
    steps = _with_added_mask(walk, steps)
    if features is None or rounds_operands(product.eqn) or len(steps.biases) > len(BIASES):
        return None
    shared, rest, operands = list(axes.dims[: len(batch[0])]), list(axes.dims[len(batch[0]) :]), []
    for side, value in enumerate(values):
        free = free_dims(product, side)
        own = placed([*batch[side], *free, *summed[side]], shared + rest[: len(free)] + features)
        rest = rest[len(free) :]
        walk.admit(own)
        operand = walk.source(value, own)
        while readings := [way for way in _scaled(walk, operand, steps) if way[0].has(FEATURES)]:
            operand, steps = readings[0]
        operands.append(operand)
    query, key = sorted(operands, key=lambda operand: operand.has(walk.keys))
    return None if query.has(walk.keys) else Scores(product, query, key, steps)


def read_scores(walk: Walk, scores: Labelled, later: Steps, depth: int = _MOST_STEPS) -> Scores | None:
    """Tries each reading of the last step in turn, until one leads to a product."""
    if scores.dtype != "float32" or not scores.has(walk.keys):
        return None
    if product := walk.maker(scores.value, "dot_general"):
        return _at_product(walk, product, scores.axes, later)
    readings = (way for read in (_masked, _scaled, _biased) if depth for way in read(walk, scores, later))
    return next(filter(None, (read_scores(walk, *way, depth - 1) for way in readings)), None)

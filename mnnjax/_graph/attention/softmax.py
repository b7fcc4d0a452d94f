"""Reads attention's weights back through the softmax."""

import math

import numpy as np

from mnnjax._graph.attention.walk import Labelled, Walk, values_of
from mnnjax._graph.axes import Axes
from mnnjax._jaxpr.primitives import Equation, open_jaxpr


def _is_reduction(walk: Walk, total: Labelled, name: str, terms: Labelled) -> bool:
    """Whether `total` is `terms`, reduced over the keys by this primitive."""
    node = walk.maker(total.value, name)
    if node is None or len(node.eqn.params["axes"]) != 1 or total.has(walk.keys):
        return False
    (dim,), (value,) = node.eqn.params["axes"], values_of(node)
    axes = Axes((*total.axes.dims[:dim], walk.key_dim, *total.axes.dims[dim:]))
    return axes.shape == value.aval.shape and walk.is_same(walk.source(value, axes), terms)


def _softmax_axes(eqn: Equation) -> tuple[list[int], list[int]] | None:
    """Reads a `custom_jvp_call` of `jax.nn.softmax`, or returns None for a namesake, whose rule may differ.

    It returns the result's axes that sum to 1, and its axis for each of the input's, which `vmap` may move.
    """
    jaxpr = open_jaxpr(eqn.params["call_jaxpr"])[0]
    name, file = jaxpr.debug_info.func_name, (jaxpr.debug_info.func_filename or "").replace("\\", "/")
    sums = [step for step in jaxpr.eqns if step.primitive.name == "reduce_sum"]
    if not (sums and name == "_softmax" and "/jax/_src/" in file):
        return None
    value, order, summed = jaxpr.outvars[0], list(range(jaxpr.outvars[0].aval.ndim)), []
    for step in reversed(jaxpr.eqns):
        if value is sums[0].invars[0]:
            summed = [order[axis] for axis in sums[0].params["axes"]]
        if step.outvars[0] is value:
            if step.primitive.name == "transpose":
                order = [order[axis] for axis in np.argsort(step.params["permutation"])]
            elif step.primitive.name not in ("div", "exp", "sub"):
                return None
            value = step.invars[0]
    return (summed, order) if value is jaxpr.invars[0] else None


def _before_call(walk: Walk, weights: Labelled) -> Labelled | None:
    """Returns the scores, if the weights come from `jax.nn.softmax` with its own derivative, unmasked."""
    node = walk.maker(weights.value, "custom_jvp_call")
    if not node or not (found := _softmax_axes(node.eqn)):
        return None
    (summed, order), (scores, *others) = found, values_of(node)
    is_over_keys = tuple(weights.axes.factors(summed)) == walk.key_dim
    is_plain = all(walk.graph.number(other) == -math.inf for other in others)
    return walk.source(scores, weights.axes.transpose(order)) if is_over_keys and is_plain else None


def before_softmax(walk: Walk, weights: Labelled) -> Labelled | None:
    """Returns the scores, if the weights are exp(scores - max) / sum, in float32.

    The weights may then be rounded to the 16 bits of the result. The kernels round only the result, which
    differs by no more than that type's rounding of the terms of the sum.
    """
    if weights.dtype != "float32":
        weights = walk.before(weights, "convert_element_type")
    if weights.dtype != "float32":
        return None
    if not (ratio := walk.operands(weights, "div")):
        return _before_call(walk, weights)
    powers, total = ratio
    exponent = walk.operands(powers, "exp")
    if not exponent or not (difference := walk.operands(exponent[0], "sub")):
        return None
    scores, top = difference[0], walk.before(difference[1], "stop_gradient")
    if (bounded := walk.operands(top, "max")) and walk.graph.number(bounded[0].value) == -math.inf:
        top = bounded[1]
    is_normalized = _is_reduction(walk, total, "reduce_sum", powers)
    return scores if is_normalized and _is_reduction(walk, top, "reduce_max", scores) else None

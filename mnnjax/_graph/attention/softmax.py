"""Reads attention's weights back through the softmax."""

import math

from mnnjax._graph.attention.walk import Labelled, Walk, values_of
from mnnjax._graph.axes import Axes
from mnnjax._graph.neighbours import Neighbours
from mnnjax._jaxpr.building import Builder
from mnnjax._jaxpr.function import reads
from mnnjax._jaxpr.primitives import open_jaxpr


def _reduced(walk: Walk, total: Labelled, name: str) -> Labelled | None:
    """Returns the terms, if this primitive reduces them over the keys to `total`."""
    node = walk.maker(total.value, name)
    if node is None or len(node.eqn.params["axes"]) != 1 or total.has(walk.keys):
        return None
    (dim,), (value,) = node.eqn.params["axes"], values_of(node)
    axes = Axes((*total.axes.dims[:dim], walk.key_dim, *total.axes.dims[dim:]))
    return walk.source(value, axes) if axes.shape == value.aval.shape else None


def _is_reduction(walk: Walk, total: Labelled, name: str, terms: Labelled) -> bool:
    found = _reduced(walk, total, name)
    return found is not None and walk.is_same(found, terms)


def _without_nan_guard(walk: Walk, top: Labelled, scores: Labelled) -> Labelled:
    """Steps through where(isnan(sum(abs(scores))), nan, maximum), which is an imported graph's maximum.

    The guard changes nothing in a softmax, where a NaN among the scores spoils its whole row anyway.
    """
    cases = walk.operands(top, "select_n")
    compared = walk.operands(cases[0], "ne") if len(cases) == 3 else []
    if not compared or not walk.is_same(*compared):
        return top
    sizes = _reduced(walk, compared[0], "reduce_sum")
    terms = walk.operands(sizes, "abs") if sizes else []
    return cases[1] if terms and walk.is_same(terms[0], scores) else top


def _inside_call(walk: Walk, weights: Labelled) -> Labelled:
    """Steps into `jax.nn.softmax`, if it has its own derivative. A namesake's rule may differ from it."""
    if (call := walk.maker(weights.value, "custom_jvp_call")) is None:
        return weights
    jaxpr = call.eqn.params["call_jaxpr"]
    origin = open_jaxpr(jaxpr)[0].debug_info
    if origin.func_name != "_softmax" or "/jax/_src/" not in (origin.func_filename or "").replace("\\", "/"):
        return weights
    body = Builder.build(jaxpr, dict(enumerate(call.inputs)))
    walk.graph.maker.update(Neighbours(body).maker)
    return walk.source(reads(body.outputs)[0], weights.axes)


def before_softmax(walk: Walk, weights: Labelled) -> Labelled | None:
    """Returns the scores, if the weights are exp(scores - max) / sum, in float32.

    The weights may then be rounded to the 16 bits of the result. The kernels round only the result, which
    differs by no more than that type's rounding of the terms of the sum.
    """
    if weights.dtype != "float32":
        weights = walk.before(weights, "convert_element_type")
    if weights.dtype != "float32" or not (ratio := walk.operands(_inside_call(walk, weights), "div")):
        return None
    powers, total = ratio
    exponent = walk.operands(powers, "exp")
    if not exponent or not (difference := walk.operands(exponent[0], "sub")):
        return None
    scores, top = difference[0], walk.before(difference[1], "stop_gradient")
    top = _without_nan_guard(walk, top, scores)
    if (bounded := walk.operands(top, "max")) and walk.graph.number(bounded[0].value) == -math.inf:
        top = bounded[1]
    is_normalized = _is_reduction(walk, total, "reduce_sum", powers)
    return scores if is_normalized and _is_reduction(walk, top, "reduce_max", scores) else None

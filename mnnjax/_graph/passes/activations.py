"""Finds the activation that follows a value, by what its equations compute."""

import contextlib
import math
from typing import Any

import jax.numpy as jnp

from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.passes.formulas import Formula, NoFormula, Symbol, X, formula_of, logistic
from mnnjax._jaxpr.function import Node, Operand, Value
from mnnjax._ops.epilogue import Activation, Clamp

_FORMULAS = {
    "gelu": X * 0.5 * ((X * math.sqrt(0.5)).odd("erf") + 1.0),
    "gelu_tanh": X * 0.5 * (((X + X * X * X * 0.044715) * math.sqrt(2 / math.pi)).odd("tanh") + 1.0),
    "hard_swish": X * (X + 3.0).clamped(0.0, 6.0) * (1 / 6),
    "sigmoid": logistic(X),
    "silu": X * logistic(X),
    "tanh": X.odd("tanh"),
}
_CONSTANT_TOLERANCE = 4e-6  # admits constants written with six digits, at a fifth of the ops' error bound


def _step(symbol: Symbol, dtype: Any) -> Activation | Clamp | None:
    if not isinstance(symbol, Formula) or symbol == X:
        return None
    if symbol.bounds:
        return Clamp(*symbol.bounds)
    tolerance = max(_CONSTANT_TOLERANCE, float(jnp.finfo(dtype).eps))
    names = (name for name, formula in _FORMULAS.items() if symbol.is_close(formula, tolerance))
    return next(map(Activation, names), None)


def _functions_of(graph: Neighbours, start: Value, dtype: Any) -> dict[Operand, Symbol]:
    """Finds the values that follow from `start` and constants alone, each after its sources."""
    symbols: dict[Operand, Symbol] = {start: X}
    found = [start]
    for value in found:
        for node in filter(None, graph.readers[value]):
            if len(node.outputs) != 1 or node.outputs[0] in symbols:
                continue
            inputs: list[Any] = [symbols.get(source) or graph.number(source) for source in node.inputs]
            if None not in inputs and node.outputs[0].aval.shape == start.aval.shape:
                with contextlib.suppress(NoFormula):
                    symbols[node.outputs[0]] = formula_of(node, inputs, (dtype, jnp.float32))
                    found.append(node.outputs[0])
    return symbols


def find_activation(
    graph: Neighbours, start: Value, dtype: Any
) -> tuple[Activation | Clamp, list[Node]] | None:
    """Finds the step that replaces the most nodes after `start`. Nothing else may read their values."""
    symbols = _functions_of(graph, start, dtype)
    values = list(symbols)[1:]
    for end in reversed(values):
        if (step := _step(symbols[end], dtype)) is None:
            continue
        needed, nodes = {end}, []
        for value in reversed(values):
            if value in needed:
                nodes.append(graph.maker[value])
                needed.update(nodes[-1].inputs)
        inner = [start, *(node.outputs[0] for node in nodes[1:])]
        if all(reader in nodes for value in inner for reader in graph.readers[value]):
            return step, nodes[::-1]
    return None

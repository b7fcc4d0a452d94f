"""Looks up who makes and who reads a value, and which number fills it."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._jaxpr.function import Function, Node, Operand, Value, reads
from mnnjax._jaxpr.primitives import Kind, names_of

# What a constant passes through on its way to the arithmetic, and how code usually computes one.
_FOLDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(names_of(Kind.MOVE | Kind.CAST | Kind.COPY | Kind.STOP_GRADIENT), lambda number: number),
    "div": np.divide,
    "mul": np.multiply,
    "neg": np.negative,
    "rsqrt": lambda number: 1 / np.sqrt(number),
    "sqrt": np.sqrt,
}


def known_number(constant: Any) -> float | None:
    """Gives the number in a constant of one real element, unless it is traced."""
    if constant is None or isinstance(constant, jax.core.Tracer) or np.size(constant) != 1:
        return None
    is_real = any(jnp.issubdtype(jnp.result_type(constant), kind) for kind in (jnp.floating, jnp.integer))
    return float(np.asarray(constant).item()) if is_real else None


class Neighbours:
    """Who makes and who reads each value of a body."""

    def __init__(self, body: Function) -> None:
        self._body = body

    # Both tables are built at their first use, since most passes need neither in most bodies.
    @functools.cached_property
    def maker(self) -> dict[Operand, Node]:
        return {value: node for node in self._body.nodes for value in node.outputs}

    @functools.cached_property
    def readers(self) -> dict[Value, list[Node | None]]:
        """Lists a node once for each time that it reads the value. None stands for the body's outputs."""
        readers: dict[Value, list[Node | None]] = collections.defaultdict(list)
        for node in self._body.nodes:
            for value in reads(node.inputs):
                readers[value].append(node)
        for value in reads(self._body.outputs):
            readers[value].append(None)
        return readers

    def replace(self, node: Node, replacement: Node) -> None:
        """Puts a node with the same outputs in another's place."""
        self.maker.update(dict.fromkeys(node.outputs, replacement))
        for value in reads(node.inputs):
            self.readers[value].remove(node)
        for value in reads(replacement.inputs):
            self.readers[value].append(replacement)

    def only_reader(self, value: Value) -> Node | None:
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 else None

    def made_by(self, operand: Operand, *names: str) -> Node | None:
        """Gives the operand's maker, if it is one of these primitives."""
        maker = self.maker.get(operand)
        return maker if maker and maker.name in names else None

    def number(self, operand: Operand, depth: int = 8) -> float | None:
        """Gives the number that fills the operand, if it is known while tracing."""
        maker = self.made_by(operand, *_FOLDS)
        if maker is None or not depth:
            return known_number(operand.constant) if isinstance(operand, Value) else None
        dtype = maker.outputs[0].aval.dtype
        numbers = [self.number(source, depth - 1) for source in maker.inputs]
        if None in numbers or not jnp.issubdtype(dtype, jnp.floating):
            return None
        with np.errstate(all="ignore"):
            return float(dtype.type(_FOLDS[maker.name](*numbers)))

"""Lets a pattern replace several equations of a body with one function.

A pattern is shown each node in turn, and looks back from it through `Neighbours`. The node that it returns
takes that node's place and outputs. The nodes before it are then dropped if nothing else reads them, so a
match is right whoever else does.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._graph.graph import Body, Node, Operand, Substitute, Value, reads
from mnnjax._jaxpr.jaxprs import Equation

# What a constant passes through on its way to the arithmetic, and how code usually computes one.
_KEEPS_NUMBERS = ("broadcast_in_dim", "convert_element_type", "copy", "pvary", "reshape", "stop_gradient")
_FOLDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_KEEPS_NUMBERS, lambda number: number),
    "div": np.divide,
    "mul": np.multiply,
    "neg": np.negative,
    "rsqrt": lambda number: 1 / np.sqrt(number),
    "sqrt": np.sqrt,
}


def known_number(constant: Any) -> float | None:
    """The number in a constant of one real element, unless it is traced."""
    if constant is None or isinstance(constant, jax.core.Tracer) or np.size(constant) != 1:
        return None
    is_real = any(jnp.issubdtype(jnp.result_type(constant), kind) for kind in (jnp.floating, jnp.integer))
    return float(np.asarray(constant).item()) if is_real else None


class Neighbours:
    """Who makes and who reads each value of a body."""

    def __init__(self, body: Body) -> None:
        self.maker: dict[Operand, Node] = {value: node for node in body.nodes for value in node.outputs}
        # A node is listed once for each time that it reads the value. None stands for the body's outputs.
        self.readers: dict[Value, list[Node | None]] = collections.defaultdict(list)
        for node in body.nodes:
            for value in reads(node.inputs):
                self.readers[value].append(node)
        for value in reads(body.outputs):
            self.readers[value].append(None)

    def replace(self, node: Node, replacement: Node) -> None:
        """For a node with the same outputs."""
        self.maker.update(dict.fromkeys(node.outputs, replacement))
        for value in reads(node.inputs):
            self.readers[value].remove(node)
        for value in reads(replacement.inputs):
            self.readers[value].append(replacement)

    def only_reader(self, value: Value) -> Node | None:
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 else None

    def made_by(self, operand: Operand, *names: str) -> Node | None:
        """The operand's maker, if it is one of these primitives."""
        maker = self.maker.get(operand)
        return maker if maker and maker.name in names else None

    def number(self, operand: Operand, depth: int = 8) -> float | None:
        """The number that fills the operand, if it is known while tracing."""
        maker = self.made_by(operand, *_FOLDS)
        if maker is None or not depth:
            return known_number(operand.constant) if isinstance(operand, Value) else None
        dtype = maker.outputs[0].aval.dtype
        numbers = [self.number(each, depth - 1) for each in maker.inputs]
        if None in numbers or not jnp.issubdtype(dtype, jnp.floating):
            return None
        with np.errstate(all="ignore"):
            return float(dtype.type(_FOLDS[maker.name](*numbers)))


Pattern = Callable[[Neighbours, Node], Node | None]
# A function that gives an equation's result, and its operands, each with a jaxpr's variable of its type.
Expansion = tuple[Callable[..., jax.Array], list[tuple[Operand, Any]]]


def with_variables(eqn: Equation, inputs: Sequence[Operand]) -> list[tuple[Operand, Any]]:
    return list(zip(inputs, eqn.invars, strict=True))


def substitute(node: Node, label: str, inputs: Sequence[Operand], function: Callable[..., Any]) -> Node:
    """A node that computes `node`'s outputs as `function(*inputs, backend=...)`. `summary` shows `label`."""
    return Node(node.eqn, list(inputs), node.outputs, substitute=Substitute(label, function))


def apply_pattern(body: Body, pattern: Pattern) -> None:
    graph = Neighbours(body)
    for position, node in enumerate(body.nodes):
        if replacement := pattern(graph, node):
            body.nodes[position], body.is_rewritten = replacement, True
            graph.replace(node, replacement)

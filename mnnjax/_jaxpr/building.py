"""Turns a jaxpr into a `Function`: it inlines calls, merges common subexpressions and opens control flow."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from mnnjax._jaxpr.function import Function, Node, Operand, Value, reads, without_dead_code
from mnnjax._jaxpr.primitives import Equation, Jaxpr, Kind, inner_jaxprs, kind_of, open_jaxpr, sets_sharding

_LARGEST_COMPARED = 512  # Constant arrays of up to this many elements are one value if they are equal.


class Builder:
    """Collects the nodes of one body. This base class changes neither a value nor a derivative.

    A subclass may inline or merge more, restate equations in `add`, and let operands enter bodies.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._constants: dict[Hashable, Value] = {}
        self._results: dict[Hashable, list[Operand]] = {}

    @classmethod
    def build(cls, jaxpr: Jaxpr, in_place: Mapping[int, Operand] = {}) -> Function:
        """Builds a function that reads the operands `in_place`, instead of the inputs at those positions."""
        builder, variables = cls(), open_jaxpr(jaxpr)[0].invars
        inputs = [None if at in in_place else Value(var.aval) for at, var in enumerate(variables)]
        outputs = builder.inline(jaxpr, [value or in_place[at] for at, value in enumerate(inputs)])
        return without_dead_code(Function(inputs, builder.nodes, outputs))

    def inline(self, closed: Jaxpr, inputs: Sequence[Operand]) -> list[Operand]:
        """Adds the equations of a jaxpr, and gives its outputs."""
        jaxpr, constants = open_jaxpr(closed)
        known: dict[Any, Operand] = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, constant in zip(jaxpr.constvars, constants, strict=True):
            is_small = isinstance(constant, np.ndarray) and constant.size <= _LARGEST_COMPARED
            known[var] = self._shared(var.aval, constant) if is_small else Value(var.aval, constant)

        def operands(atoms: Sequence[Any]) -> list[Operand]:
            return [self._shared(x.aval, x.val) if isinstance(x, Literal) else known[x] for x in atoms]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self.add(eqn, operands(eqn.invars)), strict=True))
        return operands(jaxpr.outvars)

    def add(self, eqn: Equation, inputs: list[Operand]) -> list[Operand]:
        """Adds one equation, and gives what stands for its outputs."""
        kind = kind_of(eqn.primitive.name)
        if self.inlines(eqn, inputs):
            return self.inline(inner_jaxprs(eqn)[0].jaxpr, inputs)
        node = Node(eqn, inputs, [Value(var.aval) for var in eqn.outvars])
        results: list[Operand] = list(node.outputs)
        if kind & Kind.HAS_BODIES and not kind & Kind.CALL:
            node = self._opened(node)
        elif self.merges(node):
            earlier = self._results.setdefault((node.name, *inputs, *eqn.params.items()), results)
            if earlier is not results:
                return earlier
        self.nodes.append(node)
        return results

    def inlines(self, eqn: Equation, inputs: Sequence[Operand]) -> bool:
        return kind_of(eqn.primitive.name) is Kind.CALL and not sets_sharding(eqn)

    def merges(self, node: Node) -> bool:
        """Tells whether a repeat of this node takes the first one's results."""
        return False

    def entering(self, node: Node, step: Value) -> dict[int, Operand]:
        """Gives what the bodies read in place of some of the node's inputs. `step` counts a scan's steps."""
        return {}

    def _shared(self, aval: Any, constant: Any) -> Value:
        return self._constants.setdefault((aval, np.asarray(constant).tobytes()), Value(aval, constant))

    def _opened(self, node: Node) -> Node:
        step = Value(jax.ShapeDtypeStruct((), np.int32))
        entering = self.entering(node, step)
        # A choice by platform stays closed, since only one of its branches may be lowered.
        if node.eqn.params.get("branches_platforms") is not None and not entering:
            return node
        bodies = [
            self.build(jaxpr, {inner: entering[at] for inner, at in enumerate(operands) if at in entering})
            for jaxpr, operands in inner_jaxprs(node.eqn)
        ]
        if step in reads(entering.values()):
            bodies = [dataclasses.replace(body, step=step) for body in bodies]
        return Node(node.eqn, node.inputs, node.outputs, tuple(bodies), frozenset(entering))


def lift_constants(function: Function) -> tuple[Function, list[Any]]:
    """Makes the constant arrays the first inputs of a newly built function, and gives their values."""
    operands = [*(operand for node in function.nodes for operand in node.inputs), *function.outputs]
    values = [value for value in dict.fromkeys(reads(operands)) if value.constant is not None]
    lifted = [value for value in values if np.ndim(value.constant) or isinstance(value.constant, jax.Array)]
    constants = [value.constant for value in lifted]
    for value in lifted:
        value.constant = None
    return dataclasses.replace(function, inputs=[*lifted, *function.inputs]), constants


def without_idle_bodies(function: Function) -> Function:
    """Closes the bodies that nothing enters and no pass has changed, so that they run as JAX traced them."""

    def closed(node: Node) -> Node:
        inner = (inner for body in node.bodies for inner in body.nodes)
        if not node.bodies or node.entering or any(type(x) is not Node or x.bodies for x in inner):
            return node
        return dataclasses.replace(node, bodies=())

    return function.with_nodes(map(closed, function.nodes))

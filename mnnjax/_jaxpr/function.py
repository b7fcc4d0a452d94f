"""The function type that every pass works on, with dead code and the order of its nodes.

It differs from a jaxpr in three ways. A value is unique in the whole function, so a body can read one from
outside. An operand may be more than a value, such as a view of a weight. And a node may be a subclass that
stands for many equations.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from mnnjax._jaxpr.primitives import Equation, Kind, carried, kind_of

Env = dict["Value", Any]


class Operand:
    """What a node reads. It is no `abc.ABC`, whose `isinstance` would slow every pass."""

    @property
    def reads(self) -> list["Value"]:
        """The values that it is made from."""
        raise NotImplementedError

    def read(self, env: Env) -> Any:
        """Gives it as an array."""
        raise NotImplementedError


@dataclasses.dataclass(eq=False)
class Value(Operand):
    """A variable, or a constant. A constant may be a tracer that the function closed over."""

    aval: Any
    constant: Any = None

    @property
    def reads(self) -> list["Value"]:
        return [self]

    def read(self, env: Env) -> Any:
        return env[self] if self.constant is None else env.get(self, self.constant)


@dataclasses.dataclass(eq=False)
class Node:
    """One equation.

    Attributes:
        bodies: The inner functions of a call or of control flow. Without them, the equation runs as it is.
        entering: The positions of the inputs that the bodies read in place, and do not take as arguments.
    """

    eqn: Equation
    inputs: Sequence[Operand]
    outputs: list[Value]
    bodies: tuple["Function", ...] = ()
    entering: frozenset[int] = frozenset()

    @functools.cached_property
    def name(self) -> str:
        return self.eqn.primitive.name if self.eqn else type(self).__name__

    @functools.cached_property
    def kind(self) -> Kind:
        return kind_of(self.name)

    @property
    def has_effects(self) -> bool:
        return bool(self.eqn and self.eqn.effects)


@dataclasses.dataclass(eq=False, kw_only=True)
class Substitute(Node):
    """Computes its outputs as `function(*inputs)`, in place of the equations that a pass found."""

    eqn: None = dataclasses.field(default=None, init=False)
    function: Callable[..., Sequence[Any]]
    label: str | None = None  # `summary` shows it.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Function:
    """Nodes in an order in which they can run."""

    inputs: Sequence[Value | None]  # An entry is None where an operand is read in place.
    nodes: Sequence[Node]
    outputs: Sequence[Operand]
    step: Value | None = None  # In a scan that needs it, this counts the steps.

    def with_nodes(self, nodes: Iterable[Node]) -> "Function":
        return dataclasses.replace(self, nodes=list(nodes))

    def walk(self) -> Iterator["Function"]:
        """Yields this function and all the bodies inside it."""
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yields these nodes and all those in their bodies."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from all_nodes(body.nodes)


def reads(operands: Iterable[Operand]) -> list[Value]:
    """Lists the values that the operands need, with repeats."""
    return [value for operand in operands for value in operand.reads]


def variables(operands: Iterable[Operand]) -> list[Value]:
    """Lists those of the values that are not constants."""
    return [value for value in reads(operands) if value.constant is None]


def free_values(nodes: Sequence[Node]) -> list[Value]:
    """Lists the values that these nodes read and do not make, once each."""
    made = {value for node in nodes for value in node.outputs}
    return list(dict.fromkeys(value for node in nodes for value in reads(node.inputs) if value not in made))


def ancestors(nodes: Sequence[Node], operands: Iterable[Operand]) -> list[Node]:
    """Keeps those of the nodes that the operands depend on."""
    needed, found = set(reads(operands)), []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            needed.update(reads(node.inputs))
            found.append(node)
    return found[::-1]


def _without_dead_outputs(node: Node, needed: set[Value]) -> Node:
    """Drops the outputs that nothing needs, so that no weight is unpacked only to be returned from a body."""
    kept = [at for at, output in enumerate(node.outputs) if at < len(carried(node.eqn)) or output in needed]
    bodies = tuple(
        without_dead_code(dataclasses.replace(body, outputs=[body.outputs[at] for at in kept]))
        for body in node.bodies
    )
    return dataclasses.replace(node, outputs=[node.outputs[at] for at in kept], bodies=bodies)


def without_dead_code(function: Function) -> Function:
    """Drops the nodes that have no effect, and that no output depends on."""
    needed, live = set(reads(function.outputs)), []
    for node in reversed(function.nodes):
        if node.has_effects or needed.intersection(node.outputs):
            can_shrink = node.entering and node.name in ("scan", "cond", "remat2")
            if can_shrink and not needed.issuperset(node.outputs):
                node = _without_dead_outputs(node, needed)
            needed.update(reads(node.inputs))
            live.append(node)
    return function.with_nodes(reversed(live))


def in_order(nodes: Sequence[Node]) -> list[Node]:
    """Keeps the nodes' order, except that what a node reads is moved in front of it."""
    makers = {value: node for node in nodes for value in node.outputs}
    pending = list(reversed(nodes))
    done: dict[Node, None] = {}
    while pending:
        sources = (makers.get(value) for value in reads(pending[-1].inputs))
        if missing := [node for node in sources if node and node not in done]:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)

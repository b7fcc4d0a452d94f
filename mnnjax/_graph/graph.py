"""The form that a traced function is walked in: nodes, values, and views of weights."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from mnnjax._graph.axes import Axes
from mnnjax._jaxpr.jaxprs import Equation

if TYPE_CHECKING:
    from mnnjax._graph.uses import Use


@dataclasses.dataclass(eq=False)
class Value:
    """A variable. Unlike a jaxpr's, it is unique in the whole graph, so inner bodies can read outer ones."""

    aval: Any
    constant: Any = None


@dataclasses.dataclass(frozen=True)
class View:
    """A weight after some casts, transposes, reshapes and picks of a layer, none of which has been run."""

    path: str
    weight: Value  # holds a resource or an array
    axes: Axes
    layer: tuple[Value | int, ...] = ()  # an index into each leading axis that has been picked from
    casts: tuple[Equation, ...] = ()  # element-wise steps that leave the numbers as they are, or round them
    is_array: bool = False  # whether `weight` is just a value of the graph, with no path, that an op reads

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The leading axes that have been picked from."""
        return tuple(self.weight.aval.shape[: len(self.layer)])

    @property
    def layer_shape(self) -> tuple[int, ...]:
        """The stored shape of the part of the weight that is in view."""
        return tuple(self.weight.aval.shape[len(self.layer) :])

    @property
    def computed_indices(self) -> list[Value]:
        """Those of `layer` that are not numbers."""
        return [index for index in self.layer if isinstance(index, Value)]

    @property
    def reads(self) -> list[Value]:
        return [self.weight, *self.computed_indices]


Operand = Value | View


class Substitute(NamedTuple):
    """What a pattern runs in place of the equations that it found."""

    label: str
    function: Callable[..., Any]  # of the node's inputs and `backend=`; gives its output, or a list of them


@dataclasses.dataclass(eq=False)
class Node:
    """One equation. A view among its inputs is unpacked, unless `use` or `bodies` takes it in."""

    eqn: Equation
    inputs: list[Operand]
    outputs: list[Value]
    use: "Use | None" = None
    refusal: str | None = None  # why a view here has no `use`
    bodies: tuple["Body", ...] = ()
    entering: frozenset[int] = frozenset()  # the positions of the views that the bodies read as views
    substitute: Substitute | None = None  # runs instead of `eqn`

    @property
    def name(self) -> str:
        return "substitute" if self.substitute else self.eqn.primitive.name


@dataclasses.dataclass(eq=False)
class Body:
    """A function, with its `jit` calls inlined."""

    inputs: list[Value | None]  # None where a view enters
    nodes: list[Node]
    outputs: list[Operand]
    step: Value | None = None  # in a scan, the index of the iteration
    is_rewritten: bool = False  # whether a pattern has replaced one of its nodes

    def walk(self) -> Iterator["Body"]:
        """This body and all inside it."""
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()


def reads(operands: list[Operand]) -> list[Value]:
    """The values that the operands need, with repeats."""
    return [value for each in operands for value in (each.reads if isinstance(each, View) else [each])]

"""Follows arrays back through transposes, reshapes and broadcasts, and names the axes that they share."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mnnjax._graph.axes import Axes, Factor
from mnnjax._graph.graph import Node, Value
from mnnjax._graph.patterns import Neighbours
from mnnjax._graph.views import hidden_transpose, rearranged

_MOVES = ("broadcast_in_dim", "convert_element_type", "copy", "pvary", "reshape", "squeeze", "transpose")


class Term(NamedTuple):
    """A value whose dimensions are made of a pattern's axes. It is broadcast over the parts that it lacks."""

    value: Value
    axes: Axes

    def has(self, axis: int) -> bool:
        return any(factor.axis == axis for factor in self.axes.factors())


def _before(node: Node, axes: Axes) -> Axes | None:
    """The axes of a move's input, given those of its output."""
    before, after, params = node.eqn.invars[0].aval, node.outputs[0].aval, node.eqn.params
    if node.name == "transpose":
        return axes.transpose(params["permutation"].index(dim) for dim in range(before.ndim))
    if node.name == "broadcast_in_dim":
        pairs = zip(params["broadcast_dimensions"], before.shape, strict=True)
        return Axes(tuple(axes.dims[dim] if size > 1 else () for dim, size in pairs))
    return None if hidden_transpose(node.eqn) or before.dtype != after.dtype else axes.reshape(before.shape)


class Labels:
    """The axes of one match. Reshapes cut them into parts, and each part gets a letter of its own.

    Attributes:
        visited: The nodes that have been looked through.
    """

    def __init__(self, graph: Neighbours, whole: dict[int, str]) -> None:
        """`whole` names the axes that must not be cut."""
        self.graph, self._whole = graph, whole
        self.visited: set[Node] = set()
        self._cuts: dict[int, set[int]] = collections.defaultdict(set)

    def admit(self, axes: Axes) -> bool:
        """Notes where `axes` cuts, unless that crosses an earlier cut, as 2 x 3 does 3 x 2."""
        cuts = {factor.axis: set(self._cuts[factor.axis]) for factor in axes.factors()}
        for axis, outer, size in axes.factors():
            cuts[axis] |= {outer, outer * size}
        for axis, own in cuts.items():
            if any(b % a for a, b in itertools.pairwise(sorted(own))) or (
                axis in self._whole and len(own) > 2
            ):
                return False
        self._cuts.update(cuts)
        return True

    def maker(self, value: Value, *names: str) -> Node | None:
        """The value's maker, if it is one of these primitives and reads no weight."""
        node = self.graph.made_by(value, *names)
        if node is None or not all(isinstance(each, Value) for each in node.inputs):
            return None
        self.visited.add(node)
        return node

    def source(self, value: Value, axes: Axes) -> Term:
        """What the value was before any moves."""
        while (node := self.maker(value, *_MOVES)) and (before := _before(node, axes)) and self.admit(before):
            value, axes = values_of(node)[0], before
        return Term(value, axes)

    def operands(self, term: Term, *names: str) -> list[Term]:
        """The sources of the inputs of the element-wise node that makes `term`, if it is one of these."""
        node = self.maker(term.value, *names)

        def own(shape: Sequence[int]) -> Axes:
            return Axes(
                tuple(dim if size > 1 else () for dim, size in zip(term.axes.dims, shape, strict=False))
            )

        return [self.source(each, own(each.aval.shape)) for each in values_of(node)] if node else []

    def after(self, node: Node, axes: Axes) -> Axes | None:
        """The axes of a move's output, given those of its input."""
        moved = rearranged(node.eqn, axes)
        return moved if moved and self.admit(moved) else None

    def parts(self, axes: Axes) -> list[Factor]:
        """An array's factors in the order of its memory, cut wherever any array cuts them."""
        return [
            Factor(axis, start, stop // start)
            for axis, outer, size in axes.factors()
            for start, stop in itertools.pairwise(sorted(self._cuts[axis]))
            if outer <= start < outer * size
        ]

    def is_same(self, first: Term, second: Term) -> bool:
        return first.value is second.value and self.parts(first.axes) == self.parts(second.axes)

    def layout(self, axes: Axes, letters: Iterable[str]) -> dict[str, int]:
        """An array's sizes by letter. Ask only once the match is complete."""
        starts = [(axis, at) for axis, cuts in self._cuts.items() for at in sorted(cuts)[:-1]]
        names = dict(zip((each for each in starts if each[0] not in self._whole), letters, strict=False))
        return {self._whole.get(axis) or names[axis, at]: size for axis, at, size in self.parts(axes)}


def values_of(node: Node) -> list[Value]:
    return [each for each in node.inputs if isinstance(each, Value)]

"""Follows arrays back through transposes, reshapes and broadcasts, and names the axes that they share."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from mnnjax._graph.axes import Axes, Factor
from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.views import hidden_transpose
from mnnjax._jaxpr.function import Node, Value
from mnnjax._jaxpr.primitives import Kind, names_of
from mnnjax._ops.attention.op import FREE_LETTERS

FEATURES, VALUE_FEATURES = -1, -2  # A match's other axes are numbered as the weights' dimensions are.
_LOOKED_THROUGH = names_of(Kind.MOVE | Kind.CAST | Kind.COPY)


class Labelled(NamedTuple):
    """A value whose dimensions are made of a match's axes. It is broadcast over the parts that it lacks."""

    value: Value
    axes: Axes

    @property
    def dtype(self) -> str:
        return self.value.aval.dtype.name

    def has(self, axis: int) -> bool:
        return any(factor.axis == axis for factor in self.axes.factors())


class Signed(NamedTuple):
    """An array, or its inverse: a scale's reciprocal, an addend's negative, or a condition's opposite."""

    array: Labelled
    is_inverted: bool = False


def values_of(node: Node) -> list[Value]:
    return [operand for operand in node.inputs if isinstance(operand, Value)]


def _axes_before(move: Node, axes: Axes) -> Axes | None:
    """Returns the axes of a move's input, given those of its output. A cast to another type is no move."""
    before, after, params = move.eqn.invars[0].aval, move.outputs[0].aval, move.eqn.params
    if move.name == "transpose":
        return axes.transpose(params["permutation"].index(dim) for dim in range(before.ndim))
    if move.name == "broadcast_in_dim":
        pairs = zip(params["broadcast_dimensions"], before.shape, strict=True)
        return Axes(tuple(axes.dims[dim] if size > 1 else () for dim, size in pairs))
    return None if hidden_transpose(move.eqn) or before.dtype != after.dtype else axes.reshape(before.shape)


class Walk:
    """One attempt at a match. Reshapes cut its axes into parts, and each part gets a letter of its own.

    Attributes:
        keys: The axis that counts the keys. Like those of the features, it must not be cut.
        key_dim: A dimension that is just that axis.
        visited: The nodes that have been looked through.
    """

    def __init__(self, graph: Neighbours, keys: int, key_count: int) -> None:
        self.graph, self.keys, self.key_dim = graph, keys, (Factor(keys, 1, key_count),)
        self.visited: set[Node] = set()
        self._uncut_letters = {keys: "s", FEATURES: "h", VALUE_FEATURES: "d"}
        self._cuts: dict[int, set[int]] = collections.defaultdict(set)

    def admit(self, axes: Axes) -> bool:
        """Notes where `axes` cuts, unless that crosses an earlier cut, as 2 x 3 does 3 x 2."""
        cuts = {factor.axis: set(self._cuts[factor.axis]) for factor in axes.factors()}
        for axis, outer, size in axes.factors():
            cuts[axis] |= {outer, outer * size}
        for axis, places in cuts.items():
            crosses = any(later % earlier for earlier, later in itertools.pairwise(sorted(places)))
            if crosses or (axis in self._uncut_letters and len(places) > 2):
                return False
        self._cuts.update(cuts)
        return True

    def maker(self, value: Value, *names: str) -> Node | None:
        """Returns the value's maker, if it is one of these primitives and reads no weight."""
        node = self.graph.made_by(value, *names)
        if node is None or values_of(node) != node.inputs:
            return None
        self.visited.add(node)
        return node

    def source(self, value: Value, axes: Axes) -> Labelled:
        """Returns what the value was before any moves."""
        while (move := self.maker(value, *_LOOKED_THROUGH)) and (before := _axes_before(move, axes)):
            if not self.admit(before):
                break
            value, axes = values_of(move)[0], before
        return Labelled(value, axes)

    def operands(self, array: Labelled, *names: str) -> list[Labelled]:
        """Returns the sources of the inputs of the array's maker, if it is one of these element-wise ones."""

        def axes_of(shape: Sequence[int]) -> Axes:
            pairs = zip(array.axes.dims, shape, strict=False)  # a scalar has no dimensions
            return Axes(tuple(dim if size > 1 else () for dim, size in pairs))

        node = self.maker(array.value, *names)
        return [self.source(value, axes_of(value.aval.shape)) for value in values_of(node)] if node else []

    def before(self, array: Labelled, name: str) -> Labelled:
        """Returns the input of the array's maker, if that is this primitive, and otherwise the array."""
        return next(iter(self.operands(array, name)), array)

    def _parts(self, axes: Axes) -> list[Factor]:
        """Returns an array's factors in the order of its memory, cut wherever any array cuts them."""
        return [
            Factor(axis, start, stop // start)
            for axis, outer, size in axes.factors()
            for start, stop in itertools.pairwise(sorted(self._cuts[axis]))
            if outer <= start < outer * size
        ]

    def is_same(self, first: Labelled, second: Labelled) -> bool:
        return first.value is second.value and self._parts(first.axes) == self._parts(second.axes)

    def sizes(self, axes: Axes) -> dict[str, int]:
        """Returns an array's sizes by letter. Ask only once the match is complete, since a cut renames."""
        uncut = self._uncut_letters
        starts = [
            (axis, at) for axis in self._cuts if axis not in uncut for at in sorted(self._cuts[axis])[:-1]
        ]
        letters = dict(zip(starts, FREE_LETTERS, strict=False))
        return {uncut.get(axis) or letters[axis, at]: size for axis, at, size in self._parts(axes)}

    def layout(self, axes: Axes) -> str:
        return "".join(self.sizes(axes))

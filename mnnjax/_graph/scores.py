"""Reads attention's weights back through the softmax, masks, biases and scales, to the query and the key."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from mnnjax._graph.axes import Axes, Factor
from mnnjax._graph.graph import Node, Value
from mnnjax._graph.labels import Labels, Term, values_of
from mnnjax._graph.patterns import Neighbours
from mnnjax._graph.views import picked_dim
from mnnjax._jaxpr.jaxprs import softmax_axes

FEATURES, VALUE_FEATURES = -1, -2  # the axes of a match beside the dimensions of the weights
_MOST_STEPS = 6  # between the first product and the softmax
_LARGEST = float(jnp.finfo(jnp.float32).max)
_SWAMPING = -1e30  # a score added to this or less leaves it as it is

Piece = tuple[Term, Callable[[Any], Any]]  # and what makes a factor, an addend or a mask of it


@dataclasses.dataclass(frozen=True)
class Scores:
    """where(all(mask), prod(scale) * query @ key + sum(bias), fill), as far as it has been read."""

    scale: tuple[Piece, ...] = ()
    bias: tuple[Piece, ...] = ()
    mask: tuple[Piece, ...] = ()
    fill: float = -math.inf


def as_is(array: Any) -> Any:
    return array


def free_dims(node: Node, side: int) -> list[int]:
    summed, batch = node.eqn.params["dimension_numbers"]
    return [dim for dim in range(node.eqn.invars[side].aval.ndim) if dim not in (*summed[side], *batch[side])]


def one_axis(axis: int, sizes: list[int]) -> list[tuple[Factor, ...]] | None:
    """Dimensions that together are `axis`, if just one of them is longer than 1."""
    dims: list[tuple[Factor, ...]] = [(Factor(axis, 1, size),) if size > 1 else () for size in sizes]
    return dims if sum(map(len, dims)) == 1 else None


def placed(positions: list[int], dims: list[tuple[Factor, ...]]) -> Axes:
    return Axes(tuple(dim for _, dim in sorted(zip(positions, dims, strict=True))))


class Search(Labels):
    """One attempt, in which the weights' dimension `keys` counts the keys."""

    def __init__(self, graph: Neighbours, keys: int, count: int) -> None:
        super().__init__(graph, {keys: "s", FEATURES: "h", VALUE_FEATURES: "d"})
        self.keys, self._key_dim = keys, (Factor(keys, 1, count),)

    def _is_reduced(self, term: Term, name: str, whole: Term) -> bool:
        """Whether `term` is `whole`, reduced over the keys."""
        node = self.maker(term.value, name)
        if node is None or len(node.eqn.params["axes"]) != 1 or term.has(self.keys):
            return False
        (dim,), (value,) = node.eqn.params["axes"], values_of(node)
        axes = Axes((*term.axes.dims[:dim], self._key_dim, *term.axes.dims[dim:]))
        return axes.shape == value.aval.shape and self.is_same(self.source(value, axes), whole)

    def _before_softmax_call(self, weights: Term) -> Term | None:
        """The scores, if the weights come from `jax.nn.softmax` with its own derivative, and no `where`."""
        node = self.maker(weights.value, "custom_jvp_call")
        found = node and softmax_axes(node.eqn)
        if not node or not found or tuple(weights.axes.factors(found[0])) != self._key_dim:
            return None
        scores, *others = values_of(node)
        is_plain = all(self.graph.number(each) == -math.inf for each in others)
        return self.source(scores, weights.axes.transpose(found[1])) if is_plain else None

    def before_softmax(self, weights: Term) -> Term | None:
        """The scores, if the weights are exp(scores - max) / sum, in float32."""
        if weights.value.aval.dtype != jnp.float32:
            weights = next(iter(self.operands(weights, "convert_element_type")), weights)
        if weights.value.aval.dtype != jnp.float32:
            return None
        if not (ratio := self.operands(weights, "div")):
            return self._before_softmax_call(weights)
        exponent = self.operands(ratio[0], "exp")
        if not exponent or not (difference := self.operands(exponent[0], "sub")):
            return None
        scores, top = difference
        top = next(iter(self.operands(top, "stop_gradient")), top)
        if (bounded := self.operands(top, "max")) and self.graph.number(bounded[0].value) == -math.inf:
            top = bounded[1]
        is_softmax = self._is_reduced(ratio[1], "reduce_sum", ratio[0])
        return scores if is_softmax and self._is_reduced(top, "reduce_max", scores) else None

    def _masks(self, mask: Term, is_inverted: bool) -> tuple[Piece, ...]:
        """A mask's conjuncts, which are each smaller than it."""
        if is_inverted or not (both := self.operands(mask, "and")):
            return ((mask, jnp.logical_not if is_inverted else as_is),)
        return self._masks(both[0], False) + self._masks(both[1], False)

    def _masked(self, term: Term, later: Scores) -> tuple[Term, Scores] | None:
        """Reads where(mask, kept, fill), if the steps after it leave a hidden score one known number."""
        cases = self.operands(term, "select_n")
        if len(cases) != 3 or cases[0].value.aval.dtype != bool:
            return None
        fills = [self.graph.number(case.value) for case in cases[1:]]
        is_inverted = fills[0] is None or fills[0] == 0
        fill = fills[is_inverted]
        for scale, convert in later.scale:
            number = self.graph.number(scale.value)
            fill = fill * convert(number) if fill is not None and number and number > 0 else None
        if (
            fill is None
            or not fill < _LARGEST
            or (-math.inf < fill < -_LARGEST)
            or (later.bias and fill > -math.inf)
        ):
            return None
        if later.mask and fill != later.fill:
            return None
        masks = later.mask + self._masks(cases[0], is_inverted)
        return cases[2 - is_inverted], dataclasses.replace(later, mask=masks, fill=fill)

    def _readings(
        self, term: Term, name: str, inverse: str, invert: Callable[[Any], Any]
    ) -> list[tuple[Term, Piece]]:
        """The ways to read `term` as something with a piece added to it, or multiplied by one."""
        if pair := self.operands(term, name):
            return [(pair[0], (pair[1], as_is)), (pair[1], (pair[0], as_is))]
        pair = self.operands(term, inverse)
        return [(pair[0], (pair[1], invert))] if pair else []

    def _scaled(self, term: Term, later: Scores) -> list[tuple[Term, Scores]]:
        """The ways to read `term` as something times a scale that is the same for all keys and features."""
        return [
            (rest, dataclasses.replace(later, scale=(*later.scale, (scale, convert))))
            for rest, (scale, convert) in self._readings(term, "mul", "div", lambda divisor: 1 / divisor)
            if not scale.has(self.keys) and not scale.has(FEATURES) and rest.value.aval.dtype == jnp.float32
        ]

    def _biased(self, term: Term, later: Scores) -> list[tuple[Term, Scores]]:
        return [
            (rest, dataclasses.replace(later, bias=(*later.bias, bias)))
            for rest, bias in self._readings(term, "add", "sub", jnp.negative)
            if not later.scale  # a large bias swamps a score otherwise before a scale than after it
        ]

    def first_product(
        self, term: Term, later: Scores, steps: int = _MOST_STEPS
    ) -> tuple[Node, Term, Term, Scores] | None:
        """The product that `term` comes from, its query and key, and all steps after it."""
        if term.value.aval.dtype != jnp.float32 or not term.has(self.keys):
            return None
        if node := self.maker(term.value, "dot_general"):
            return self._query_and_key(node, term.axes, later)
        ways = [
            *filter(None, [self._masked(term, later)]),
            *self._scaled(term, later),
            *self._biased(term, later),
        ]
        return next(filter(None, (self.first_product(*way, steps - 1) for way in ways if steps)), None)

    def _query_and_key(self, node: Node, axes: Axes, later: Scores) -> tuple[Node, Term, Term, Scores] | None:
        (summed, batch), values = node.eqn.params["dimension_numbers"], values_of(node)
        features = one_axis(FEATURES, [values[0].aval.shape[dim] for dim in summed[0]])
        if features is None:
            return None
        shared, rest, sides = list(axes.dims[: len(batch[0])]), list(axes.dims[len(batch[0]) :]), []
        for side, value in enumerate(values):
            free = free_dims(node, side)
            own = placed([*batch[side], *free, *summed[side]], shared + rest[: len(free)] + features)
            rest = rest[len(free) :]
            self.admit(own)
            term = self.source(value, own)
            while ways := [way for way in self._scaled(term, later) if way[0].has(FEATURES)]:
                term, later = ways[0]
            sides.append(term)
        query, key = sorted(sides, key=lambda term: term.has(self.keys))
        return None if query.has(self.keys) else (node, query, key, later)

    def with_additive_mask(self, scores: Scores) -> Scores:
        """Reads a bias of where(mask, 0, -inf) as that mask, since the kernels skip what a mask hides."""
        if len(scores.bias) != 1 or scores.bias[0][1] is not as_is:
            return scores
        found = self._masked(scores.bias[0][0], dataclasses.replace(scores, scale=(), bias=()))
        if found is None or self.graph.number(found[0].value) != 0 or found[1].fill > _SWAMPING:
            return scores
        return dataclasses.replace(found[1], scale=scores.scale)

    def is_private(self, first: Node, last: Node) -> bool:
        """Whether nothing else reads the scores. If something does, XLA computes them anyway."""
        pending, seen = [first], {first, last}
        while pending:
            readers = set(self.graph.readers[pending.pop().outputs[0]]) - seen
            if not readers <= self.visited:
                return False
            pending += filter(None, readers)
            seen.update(filter(None, readers))
        return True

    def operand(self, term: Term, dtype: Any, *axes: int) -> Term | None:
        """`term` from before any widening, if it then has this type, and is not broadcast over these axes."""
        if term.value.aval.dtype != dtype:
            term = next(iter(self.operands(term, "convert_element_type")), term)
        return term if term.value.aval.dtype == dtype and all(map(term.has, axes)) else None

    def stacked(self, key: Term, value: Term) -> tuple[Term, Term, Value | int | None]:
        """The stacks and the index, if the key and the value are one layer of two stacks."""
        stacks, picks = [], set()
        for term in (key, value):
            node = self.maker(term.value, "dynamic_slice", "slice")
            if node and picked_dim(node.eqn.invars[0].aval.shape, term.value.aval.shape) == 0:
                stack, *starts = values_of(node)
                stacks.append(Term(stack, term.axes))
                picks.add((stack.aval.shape[0], starts[0] if starts else node.eqn.params["start_indices"][0]))
        if (len(stacks), len(picks)) != (2, 1):
            return key, value, None
        return stacks[0], stacks[1], picks.pop()[1]

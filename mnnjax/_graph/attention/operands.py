"""Makes the op's operands from the arrays that a match has found."""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from mnnjax._graph.attention.masks import as_bounds, solved
from mnnjax._graph.attention.scores import Steps
from mnnjax._graph.attention.walk import Labelled, Walk
from mnnjax._graph.axes import Axes
from mnnjax._jaxpr.function import Value
from mnnjax._ops.attention.op import BIASES, arrange

_JOINS = {"scale": jnp.multiply, "mask": jnp.logical_and, "starts": jnp.maximum, "stops": jnp.minimum}


class OperandPlan:
    """Each array is taken from before its transposes and broadcasts, so none of the large ones is copied.

    Attributes:
        inputs: The values that the operands are made of.
        sizes: The size of each letter that some operand has.
    """

    def __init__(
        self, walk: Walk, query: Labelled, key: Labelled, value: Labelled, steps: Steps, weight_axes: Axes
    ) -> None:
        self._walk, self._steps, self._query, self._cache = walk, steps, query, {"key": key, "value": value}
        bounds = [as_bounds(walk, condition) for condition in steps.conditions]
        self._bounds = [bound for found in bounds for bound in found]
        self._booleans = [mask for mask, found in zip(steps.conditions, bounds, strict=True) if not found]
        self._order = self.layout(weight_axes).replace("s", "") + "s"

        addends = [addend for bound in self._bounds for addend in bound.arrays]
        pieces = (*steps.scales, *steps.biases, *self._booleans, *addends)
        arrays = [query, key, value, *(piece.array for piece in pieces)]
        self.inputs = [array.value for array in arrays]
        every = [array.axes for array in arrays] + [axes for bound in self._bounds for axes, _ in bound.rows]
        self.sizes = {letter: size for axes in every for letter, size in walk.sizes(axes).items()}

    def layout(self, axes: Axes) -> str:
        return "".join(self._walk.sizes(axes))

    def _named(self, array: jax.Array, axes: Axes) -> tuple[jax.Array, str]:
        """Returns the array with an axis for each of its letters, and those letters."""
        return jnp.reshape(array, tuple(self._walk.sizes(axes).values())), self.layout(axes)

    def _aligned(self, array: jax.Array, axes: Axes) -> jax.Array:
        """Returns the array in a shape that broadcasts against the scores."""
        array, layout = self._named(array, axes)
        return arrange(array, layout, self._order) if layout else array

    def _arange(self, axes: Axes) -> jax.Array:
        return self._aligned(jnp.arange(math.prod(axes.shape)), axes)

    def operands(self, given: Mapping[Value, jax.Array]) -> dict[str, tuple[jax.Array, str]]:
        """Returns the operands of `attend`, given an array for each of the inputs."""

        def read(array: Labelled) -> jax.Array:
            return self._aligned(given[array.value], array.axes)

        pieces: dict[str, list[jax.Array]] = {name: [] for name in _JOINS}
        pieces["scale"] = [1 / read(x) if is_inverted else read(x) for x, is_inverted in self._steps.scales]
        for bound in self._bounds:
            pieces["stops" if bound.slope == 1 else "starts"].append(solved(bound, read, self._arange))
        for array, is_inverted in self._booleans:
            holds = ~read(array) if is_inverted else read(array)
            if array.has(self._walk.keys):
                pieces["mask"].append(holds)
            else:  # it hides whole rows, and would multiply the size of a mask of keys
                pieces["stops"].append(jnp.where(holds, jnp.int32(self.sizes["s"]), 0))

        operands = {
            name: (given[array.value], self.layout(array.axes)) for name, array in self._cache.items()
        }
        operands["query"] = self._named(given[self._query.value], self._query.axes)
        operands["scale"] = jnp.float32(1), ""
        for name, (bias, is_negated) in zip(BIASES, self._steps.biases, strict=False):
            operands[name] = self._named(-given[bias.value] if is_negated else given[bias.value], bias.axes)
        for name in filter(pieces.get, _JOINS):
            joined = functools.reduce(_JOINS[name], pieces[name])
            letters = (letter for letter, size in zip(self._order, joined.shape, strict=False) if size > 1)
            operands[name] = joined.squeeze(), "".join(letters)
        return operands

"""Makes the op's operands from the arrays that a match has found."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from mnnjax._graph.attention.masks import as_bounds, solved
from mnnjax._graph.attention.scores import Steps
from mnnjax._graph.attention.walk import Labelled, Walk
from mnnjax._graph.axes import Axes
from mnnjax._jaxpr.function import Value
from mnnjax._ops.attention.op import BIASES, arrange

Operands = dict[str, tuple[jax.Array, str]]  # Each has its layout, as `attend` takes them.
_JOINS = {"scale": jnp.multiply, "mask": jnp.logical_and, "starts": jnp.maximum, "stops": jnp.minimum}


def plan_operands(
    walk: Walk, query: Labelled, key: Labelled, value: Labelled, steps: Steps, weight_axes: Axes
) -> tuple[list[Labelled], Callable[[Mapping[Value, jax.Array]], Operands]]:
    """Returns the arrays that the operands are made of, and a function that makes them from their values.

    Each array is taken from before its transposes and broadcasts, so none of the large ones is copied.
    """
    solutions = [as_bounds(walk, condition) for condition in steps.conditions]
    bounds = [bound for found in solutions for bound in found]
    booleans = [condition for condition, found in zip(steps.conditions, solutions, strict=True) if not found]
    order = walk.layout(weight_axes).replace("s", "") + "s"

    def make(given: Mapping[Value, jax.Array]) -> Operands:
        def named(array: Labelled) -> tuple[jax.Array, str]:
            """Returns the array with an axis for each of its letters, and those letters."""
            sizes = walk.sizes(array.axes)
            return jnp.reshape(given[array.value], tuple(sizes.values())), "".join(sizes)

        def read(array: Labelled) -> jax.Array:
            """Returns the array in a shape that broadcasts against the scores."""
            x, layout = named(array)
            return arrange(x, layout, order) if layout else x

        pieces: dict[str, list[jax.Array]] = {name: [] for name in _JOINS}
        pieces["scale"] = [1 / read(x) if is_inverted else read(x) for x, is_inverted in steps.scales]
        for bound in bounds:
            pieces["stops" if bound.slope == 1 else "starts"].append(solved(bound, read))
        for array, is_inverted in booleans:
            holds = ~read(array) if is_inverted else read(array)
            if array.has(walk.keys):
                pieces["mask"].append(holds)
            else:  # It hides whole rows, and would multiply the size of a mask of keys.
                pieces["stops"].append(jnp.where(holds, jnp.int32(walk.key_dim[0].size), 0))

        operands = {"query": named(query), "scale": (jnp.float32(1), "")}
        for name, array in (("key", key), ("value", value)):
            operands[name] = given[array.value], walk.layout(array.axes)
        for name, (bias, is_negated) in zip(BIASES, steps.biases, strict=False):
            addend, layout = named(bias)
            operands[name] = -addend if is_negated else addend, layout
        for name in filter(pieces.get, _JOINS):
            joined = functools.reduce(_JOINS[name], pieces[name])
            letters = (letter for letter, size in zip(order, joined.shape, strict=False) if size > 1)
            operands[name] = joined.squeeze(), "".join(letters)
        return operands

    others = (*steps.scales, *steps.biases, *booleans, *(term for bound in bounds for term in bound.arrays))
    return [query, key, value, *(other.array for other in others)], make

"""Separates the arrays of a pytree from what is static in it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSU"
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def _is_same(first: Any, second: Any) -> bool:
    """Whether a function traced with one static value serves the other. 1 and 1.0 give other dtypes."""
    try:
        return first is second or (type(first) is type(second) and bool(first == second))
    except (ValueError, TypeError):  # It holds arrays, as a tokenizer's output does.
        return False


@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays: the structure, and the leaves that are static."""

    structure: Any
    static: dict[int, Any]  # by position among the leaves

    @classmethod
    def split(cls, tree: Any) -> tuple["Skeleton", list[Any]]:
        leaves, structure = jax.tree.flatten(tree)
        static = {index: leaf for index, leaf in enumerate(leaves) if not is_array(leaf)}
        return cls(structure, static), [leaf for leaf in leaves if is_array(leaf)]

    def matches(self, other: "Skeleton") -> bool:
        if self.structure != other.structure or self.static.keys() != other.static.keys():
            return False
        return all(_is_same(leaf, other.static[index]) for index, leaf in self.static.items())

    def fill(self, arrays: Sequence[Any]) -> Any:
        rest, places = iter(arrays), range(self.structure.num_leaves)
        return self.structure.unflatten(self.static[at] if at in self.static else next(rest) for at in places)

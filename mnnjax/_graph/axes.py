"""Follows the axes of an array through transposes and reshapes, without touching the array."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from mnnjax._jaxpr.primitives import is_symbolic


class Factor(NamedTuple):
    """A whole axis of the source array, or a part that a reshape split off. Factors sort in memory order."""

    axis: int
    outer: int  # the product of the sizes of the axis's more significant parts
    size: int


@dataclasses.dataclass(frozen=True)
class Axes:
    """A rearranged array: each of its dimensions lists the source's factors that it is made of."""

    dims: tuple[tuple[Factor, ...], ...]

    @classmethod
    def of(cls, shape: Sequence[int], first: int = 0) -> "Axes":
        """Describes a source as it is, with its axes numbered from `first`."""
        return cls(tuple((Factor(axis, 1, size),) for axis, size in enumerate(shape, first)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(factor.size for factor in dim) for dim in self.dims)

    def factors(self, dims: Iterable[int] | None = None) -> list[Factor]:
        """Lists the factors of the given dimensions, or of all, without those of size 1."""
        chosen = self.dims if dims is None else [self.dims[dim] for dim in dims]
        return [factor for dim in chosen for factor in dim if factor.size not in (0, 1)]

    def is_in_order(self, dims: Iterable[int]) -> bool:
        factors = self.factors(dims)
        return factors == sorted(factors)

    def transpose(self, permutation: Iterable[int]) -> "Axes":
        return Axes(tuple(self.dims[dim] for dim in permutation))

    def reshape(self, shape: Sequence[int]) -> "Axes | None":
        """Gives None if a new dimension would end in the middle of a factor that it does not divide."""
        if 0 in shape or is_symbolic(*shape, *self.shape):
            return None
        pending, dims = self.factors()[::-1], []
        for size in shape:
            dim = []
            while size > 1:
                axis, outer, whole = pending.pop()
                part = min(size, whole)
                if max(size, whole) % part:
                    return None
                if part < whole:
                    pending.append(Factor(axis, outer * part, whole // part))
                dim.append(Factor(axis, outer, part))
                size //= part
            dims.append(tuple(dim))
        return Axes(tuple(dims))

    @property
    def shuffle(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """The factors' sizes, and the transpose that puts them in source order. None if they are in it."""
        factors = self.factors()
        order = tuple(sorted(range(len(factors)), key=factors.__getitem__))
        return None if factors == sorted(factors) else (tuple(factor.size for factor in factors), order)

    @property
    def unmixed_items(self) -> int:
        """Gives the `items` for `Bytes.moved`, if the first dimension stays first. It is 0 if none move."""
        return self.shape[0] if self.shuffle else 0

    def apply(self, source: jax.Array) -> jax.Array:
        """Rearranges the source, which may come in any shape with its elements in order."""
        if self.shuffle and source.size:
            sizes, order = self.shuffle
            source = source.reshape([sizes[index] for index in order]).transpose(np.argsort(order).tolist())
        return source.reshape(self.shape)

    def undo(self, array: jax.Array, shape: Sequence[int]) -> jax.Array:
        """The inverse of `apply`, with a result of the given shape."""
        if self.shuffle and array.size:
            sizes, order = self.shuffle
            array = array.reshape(sizes).transpose(order)
        return array.reshape(shape)

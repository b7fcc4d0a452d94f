"""The three kinds of value that flow through a graph.

A *known* value is a NumPy array: a constant, a shape, or what follows from those. It is worked out while
tracing. An `Image` is channels-first to the file, but is held channels-last, so that a run of convolutions
and the operators between them needs no transpose. Everything else is a JAX array. For a tensor that the file
rounds to 8 bits, see grids.py.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

_LARGEST_KNOWN = 1 << 16  # elements; a larger result is XLA's to compute, not a constant in its program
_LARGEST = 2**31 - 1  # elements of any value


@dataclasses.dataclass(frozen=True)
class Image:
    """A value of shape [N, C, ...], whose `pixels` are [N, ..., C]."""

    pixels: Any

    @property
    def shape(self) -> tuple[int, ...]:
        batch, *spatial, channels = self.pixels.shape
        return (batch, channels, *spatial)

    @property
    def ndim(self) -> int:
        return self.pixels.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.pixels.dtype


def is_known(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def checked_size(*shape: int) -> int:
    """Counts the elements of a result, and refuses too many before anything is allocated."""
    if (size := math.prod(shape)) > _LARGEST:
        raise ValueError(f"its result would have {size} elements, over the limit of {_LARGEST}")
    return size


def library(*values: Any, shape: Iterable[int] = ()) -> Any:
    """Picks NumPy if all values are known and a result of this shape is small, or else `jax.numpy`."""
    return np if checked_size(*shape) <= _LARGEST_KNOWN and all(map(is_known, values)) else jnp


def plain(value: Any) -> Any:
    """The value as an array, laid out as the file declares."""
    return jnp.moveaxis(value.pixels, -1, 1) if isinstance(value, Image) else value


def channels_last(value: Any) -> Any:
    return value.pixels if isinstance(value, Image) else library(value).moveaxis(value, 1, -1)


def axis_of(value: Any, axis: int) -> int:
    """An axis counted from the front."""
    if not -value.ndim <= axis < value.ndim:
        raise ValueError(f"a value of shape {value.shape} has no axis {axis}")
    return axis % value.ndim


def as_held(value: Any, *axes: int) -> tuple[Any, list[int], Callable[[Any], Any]]:
    """Gives the array that holds a value, the places of these axes in it, and a function to wrap a result.

    That function turns an array of the same layout into a value again, so an image stays channels-last.
    """
    axes = tuple(axis_of(value, axis) for axis in axes)
    if not isinstance(value, Image):
        return value, list(axes), lambda array: array
    places = [0, value.ndim - 1, *range(1, value.ndim - 1)]
    return value.pixels, [places[axis] for axis in axes], Image


def along(axis: int, vector: Any, like: Any) -> Any:
    """Shapes one number, or one for each entry of an axis, to broadcast against `like`."""
    if vector.size == 1:
        return vector.reshape(())
    return vector.reshape(-1, *[1] * (like.ndim - 1 - axis_of(like, axis)))


def pixelwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets an element-wise function, whose operands broadcast, take and give images."""

    @functools.wraps(function)
    def wrapped(*values: Any, **attributes: Any) -> Any:
        given = [value for value in values if value is not None]
        shape = np.broadcast_shapes(*(value.shape for value in given))
        if not any(isinstance(value, Image) and value.ndim == len(shape) for value in given):
            if library(*given, shape=shape) is jnp and all(map(is_known, given)):
                values = tuple(value if value is None else jnp.asarray(value) for value in values)
            return function(*map(plain, values), **attributes)

        def pixels(value: Any) -> Any:
            if value is None or not value.ndim:
                return value
            if value.ndim < len(shape):
                value = plain(value).reshape((1,) * (len(shape) - value.ndim) + value.shape)
            return channels_last(value)

        return Image(function(*map(pixels, values), **attributes))

    return wrapped

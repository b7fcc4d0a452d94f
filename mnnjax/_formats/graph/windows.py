"""Convolution, pooling and resampling, of values whose axes are [N, C, ...]. All give images."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._formats.graph.arithmetic import bounds, reduce, scaled_channels
from mnnjax._formats.graph.values import Image, as_held, channels_last, checked_size, library, plain

Padding = Sequence[tuple[int, int]]  # in front of and behind each spatial axis

_LONGEST_RESIZED = 1 << 24


def spans(kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]


def _convolve(x: Any, weight: Any, bias: Any, channel_axes: tuple[int, int], **options: Any) -> Image:
    image = (0, x.ndim - 1, *range(1, x.ndim - 1))
    numbers = jax.lax.ConvDimensionNumbers(image, (*channel_axes, *range(2, x.ndim)), image)
    pixels = jnp.asarray(channels_last(x))
    y = jax.lax.conv_general_dilated(
        pixels, jnp.asarray(weight, pixels.dtype), dimension_numbers=numbers, **options
    )
    return scaled_channels(Image(y), None, bias)


def conv(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Padding | str,
    dilation: Sequence[int],
    groups: int,
) -> Image:
    """The weight is [O, I / groups, ...]."""
    options = {"window_strides": stride, "padding": padding, "rhs_dilation": dilation}
    return _convolve(x, weight, bias, (0, 1), feature_group_count=groups, **options)


def conv_transpose(
    x: Any, weight: Any, bias: Any, stride: Sequence[int], crop: Padding, dilation: Sequence[int], groups: int
) -> Image:
    """The weight is [I, O / groups, ...]. `crop` is taken off the full result."""
    inputs, _, *kernel = weight.shape
    if 1 < groups < inputs:
        # The first axis counts groups as well as inputs, which no packed kernel's does. Looking its rows up
        # lets `compress` pack the weight as a table.
        weight = jnp.take(weight, np.arange(inputs, dtype=np.int32).reshape(groups, -1).T, 0, mode="clip")
    if groups > 1:
        weight = weight.reshape(inputs // groups, -1, *kernel)
    reaches = zip(spans(kernel, dilation), crop, strict=True)
    return _convolve(
        x,
        jnp.flip(weight, range(2, x.ndim)),
        bias,
        (1, 0),
        window_strides=[1] * len(kernel),
        padding=[(span - 1 - front, span - 1 - back) for span, (front, back) in reaches],
        lhs_dilation=stride,
        rhs_dilation=dilation,
        feature_group_count=groups,
    )


def global_pool(kind: str, x: Any) -> Any:
    return reduce(kind, x, range(2, x.ndim), noop_with_empty_axes=1)


def pool(
    kind: str,
    x: Any,
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    fronts: Sequence[int],
    sizes: Sequence[int],
    counted: Padding,
) -> Image:
    """The "max" or "mean" of windows that start `fronts` before the image, `sizes` of them on each axis.

    A mean's divisor counts the taps inside the image, and those in the padding `counted`.
    """
    pixels = jnp.asarray(channels_last(x))
    checked_size(*x.shape[:2], *sizes)
    reaches = zip(x.shape[2:], spans(kernel, dilation), stride, fronts, sizes, strict=True)
    padding = [
        (front, (count - 1) * step + span - front - size) for size, span, step, front, count in reaches
    ]
    over_windows = functools.partial(
        jax.lax.reduce_window,
        window_dimensions=(1, *kernel, 1),
        window_strides=(1, *stride, 1),
        padding=[(0, 0), *((front, max(back, 0)) for front, back in padding), (0, 0)],
        window_dilation=(1, *dilation, 1),
    )
    kept = (slice(None), *map(slice, sizes))
    if kind == "max":
        return Image(over_windows(pixels, np.array(bounds(x.dtype)[0], x.dtype), jax.lax.max)[kept])
    sums = over_windows(pixels, np.zeros((), x.dtype), jax.lax.add)[kept]
    counts = []
    for axis, (front, back) in enumerate(counted):
        first = np.arange(sizes[axis]) * stride[axis] - fronts[axis]
        # Taps are first + t * dilation, and count from -front up to the size plus back.
        ends = (-((first - end) // dilation[axis]) for end in (-front, x.shape[2 + axis] + back))
        low, high = (np.clip(end, 0, kernel[axis]) for end in ends)
        counts.append(np.maximum(high - low, 1))
    return Image(sums / functools.reduce(np.multiply.outer, counts)[..., None].astype(x.dtype))


def _tap_weight(mode: str, distance: Any, a: float) -> Any:
    """Interpolates linearly, or by Keys' cubic with the coefficient `a`."""
    if mode == "linear":
        return 1 - distance
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return library(distance).where(distance <= 1, near, far)


def resized_indices(count: int, *other_sizes: int) -> np.ndarray:
    """Gives the float32 indices of an axis that is resized to `count`."""
    checked_size(count, *other_sizes)
    if count > _LONGEST_RESIZED:
        raise ValueError(f"it resizes an axis to {count}, but float32 tells positions apart only up to 2^24")
    return np.arange(count, dtype=np.float32)


def resample(
    x: Any, axis: int, positions: np.ndarray, mode: str, cubic: float = -0.75, inside_only: bool = False
) -> Any:
    """Reads an axis at these positions, which for the mode "nearest" are whole. Edges repeat."""
    array, (place,), rebuild = as_held(x, axis)
    size = array.shape[place]
    if np.array_equal(positions, np.arange(size)):
        return x

    def read(indices: np.ndarray) -> Any:
        indices, times = indices.clip(0, size - 1).astype(np.int32), len(indices) // size
        if np.array_equal(indices, np.arange(size).repeat(times)):
            return jnp.repeat(array, times, place)
        return jnp.take(array, indices, place, mode="clip")

    if mode == "nearest":
        return rebuild(read(positions))
    taps = np.floor(positions) + np.array([0, 1] if mode == "linear" else [-1, 0, 1, 2])[:, None]
    weights = _tap_weight(mode, np.abs(taps - positions), cubic)
    if inside_only:
        weights = weights * ((taps >= 0) & (taps < size))
        weights = weights / weights.sum(0)
    weights = weights.reshape(*taps.shape, *[1] * (x.ndim - 1 - place)).astype(np.float32)
    terms = [read(indices) * weight for indices, weight in zip(taps, weights, strict=True)]
    return rebuild(functools.reduce(jnp.add, terms).astype(x.dtype))


def _folded_index(index: Any, size: int, padding: str, align_corners: bool) -> Any:
    """Brings an index inside an axis. A mirror stands on the last pixel's centre, or else on its edge."""
    if padding != "reflection":
        return index.clip(0, size - 1)
    period = max(2 * size - 2, 1) if align_corners else 2 * size
    index = index % period
    return jnp.where(index < size, index, period - index - (0 if align_corners else 1))


def grid_sample(x: Any, grid: Any, mode: str, padding: str, align_corners: bool) -> Image:
    """Reads an image at the points [N, ..., axes], which run from -1 to 1 and name the last axis first."""
    pixels, points = jnp.asarray(channels_last(x)), jnp.asarray(plain(grid))
    checked_size(*points.shape[:-1], x.shape[1])
    if points.shape[-1] != x.ndim - 2 or x.ndim > 5:
        raise ValueError(
            f"its points have {points.shape[-1]} coordinates; it takes one for each of up to 3 axes"
        )
    taps_by_axis = []
    for size, unit in zip(x.shape[2:], jnp.unstack(points, axis=-1)[::-1], strict=True):
        position = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        taps = []
        for offset in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]:
            place = jnp.round(position) if mode == "nearest" else jnp.floor(position) + offset
            weight = 1.0 if mode == "nearest" else _tap_weight(mode, abs(place - position), -0.75)
            is_read = (place >= 0) & (place < size) if padding == "zeros" else True
            index = _folded_index(place.astype(np.int32), size, padding, align_corners)
            taps.append((index, weight, is_read))
        taps_by_axis.append(taps)
    items, terms = np.arange(len(pixels)).reshape(-1, *[1] * (x.ndim - 2)), []
    for corner in itertools.product(*taps_by_axis):
        indices, weights, are_read = zip(*corner, strict=True)
        term = pixels[items, *indices] * jnp.asarray(math.prod(weights))[..., None]
        is_inside = functools.reduce(jnp.logical_and, are_read, jnp.bool(True))
        terms.append(jnp.where(is_inside[..., None], term, 0))
    return Image(functools.reduce(jnp.add, terms))

"""Operators that move elements. Arguments are named and mean as in ONNX."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._formats.graph.number_types import allowing_64_bits
from mnnjax._formats.graph.values import Image, as_held, axis_of, channels_last, is_known, library, plain


def listed(numbers: Any) -> list[Any]:
    return np.ravel(numbers).tolist()


def shape(x: Any, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(x.shape[start:end], np.int64)


def reshape(x: Any, shape: Sequence[int], *, allowzero: int = 0) -> Any:
    return x.reshape([size if size or allowzero else x.shape[at] for at, size in enumerate(listed(shape))])


def flatten(x: Any, *, axis: int = 1) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(x: Any, axes: Sequence[int] | None = None) -> Any:
    return x.squeeze(tuple(listed([] if axes is None else axes)) or None)


def unsqueeze(x: Any, axes: Sequence[int]) -> Any:
    return library(x).expand_dims(x, tuple(listed(axes)))


def transpose(x: Any, perm: Sequence[int] | None = None) -> Any:
    array, order, _ = as_held(x, *(range(x.ndim)[::-1] if perm is None else perm))
    return array.transpose(order)


def concat(*parts: Any, axis: int) -> Any:
    if any(isinstance(part, Image) for part in parts):
        images = [Image(channels_last(part)) for part in parts]
        return Image(jnp.concatenate([image.pixels for image in images], as_held(images[0], axis)[1][0]))
    return library(*parts, shape=[sum(part.size for part in parts)]).concatenate(parts, axis)


def slices(x: Any, starts: Sequence[Any], ends: Sequence[Any], axes: Any = None, steps: Any = None) -> Any:
    starts = listed(starts)
    array, places, rebuild = as_held(x, *(range(len(starts)) if axes is None else listed(axes)))
    index = [slice(None)] * x.ndim
    steps = [1] * len(starts) if steps is None else listed(steps)
    for place, start, end, step in zip(places, starts, listed(ends), steps, strict=True):
        size = array.shape[place]
        kept = range(size)[max(start, -size) : end : step]
        step = step if len(kept) > 1 else 1  # since XLA overflows on a huge one
        stop = kept[-1] + step if kept else 0
        index[place] = slice(kept[0] if kept else 0, stop if stop >= 0 else None, step)
    return rebuild(array[tuple(index)])


def split(x: Any, sizes: Sequence[int], axis: int) -> list[Any]:
    if sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ValueError(f"parts of sizes {sizes} do not make up axis {axis}")
    ends = [0, *itertools.accumulate(sizes)]
    return [slices(x, [start], [end], [axis]) for start, end in itertools.pairwise(ends)]


def _checked(indices: Any, size: Any) -> Any:
    """Indices must lie inside. Under `jit`, one that does not picks NaN, or an integer's least value."""
    numbers = np.asarray([] if isinstance(indices, jax.core.Tracer) else indices)
    if ((numbers < -size) | (numbers >= size)).any():
        raise ValueError(f"an index lies outside an axis of size {size}")
    if indices.dtype.itemsize == 8 and not is_known(indices):  # the ops look up by 32 bits
        return indices.clip(-size - 1, size).astype(np.int32)
    return indices


def gather(x: Any, indices: Any, *, axis: int = 0) -> Any:
    axis = axis_of(x, axis)
    indices = _checked(plain(indices), x.shape[axis])
    result = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if is_known(indices) and not indices.ndim and not is_known(x):
        return jax.lax.index_in_dim(plain(x), int(indices), axis, keepdims=False)
    array, (place,), rebuild = as_held(x if indices.ndim == 1 else plain(x), axis)
    return rebuild(library(array, indices, shape=result).take(array, indices, place))


def gather_elements(x: Any, indices: Any, *, axis: int = 0) -> Any:
    axis = axis_of(x, axis)
    x = x[tuple(slice(None if at == axis else size) for at, size in enumerate(indices.shape))]
    return library(x, indices).take_along_axis(x, _checked(indices, x.shape[axis]), axis)


def _coordinates(x: Any, indices: Any, first: int = 0) -> tuple[Any, ...]:
    return tuple(_checked(indices[..., at], x.shape[first + at]) for at in range(indices.shape[-1]))


def gather_nd(x: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    index = (*batch, *_coordinates(x, indices, batch_dims))
    if library(x, indices, shape=(*indices.shape[:-1], *x.shape[len(index) :])) is np:
        return x[index]
    return jnp.asarray(x).at[index].get(mode="fill")


_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _scatter(x: Any, index: tuple[Any, ...], updates: Any, reduction: str) -> Any:
    if library(x, updates, *index) is jnp:
        method = {"none": "set", "mul": "multiply"}.get(reduction, reduction)
        return getattr(jnp.asarray(x).at[index], method)(updates)
    result = np.array(x)
    if reduction == "none":
        result[index] = updates
    else:
        _REDUCTIONS[reduction].at(result, index, updates)
    return result


def scatter_nd(x: Any, indices: Any, updates: Any, *, reduction: str = "none") -> Any:
    return _scatter(x, _coordinates(x, indices), updates, reduction)


def scatter_elements(x: Any, indices: Any, updates: Any, *, axis: int = 0, reduction: str = "none") -> Any:
    index = list(np.indices(indices.shape, sparse=True))
    index[axis] = _checked(indices, x.shape[axis])
    return _scatter(x, tuple(index), updates, reduction)


def expand(x: Any, shape: Sequence[int]) -> Any:
    result = np.broadcast_shapes(x.shape, tuple(listed(shape)))
    return library(x, shape=result).broadcast_to(x, result)


def tile(x: Any, repeats: Sequence[int]) -> Any:
    return library(x, shape=(x.size, *repeats)).tile(x, repeats)


def arange(start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> Any:
    if start.dtype.kind in "iu":
        count = len(range(start.item(), limit.item(), delta.item()))
    else:
        count = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    wide = np.dtype("f4") if start.dtype.itemsize < 4 else start.dtype
    with allowing_64_bits(start.dtype == np.int64):
        steps = library(shape=[count]).arange(count, dtype=wide)
        return (start.reshape(()) + steps * delta.reshape(())).astype(start.dtype)


def pad(x: Any, widths: dict[int, tuple[int, int]], mode: str = "constant", value: Any = 0) -> Any:
    """Adds so many entries in front of and behind each of these axes. A negative width crops."""
    if cropped := [axis for axis, pair in widths.items() if min(pair) < 0]:
        sizes = [x.shape[axis] + sum(widths[axis]) for axis in cropped]
        starts = [max(0, -widths[axis][0]) for axis in cropped]
        grown = {axis: (max(0, front), max(0, back)) for axis, (front, back) in widths.items()}
        if mode == "constant":  # where a crop may reach into the padding at the other end
            return slices(pad(x, grown, mode, value), starts, np.add(starts, sizes).tolist(), cropped)
        ends = [x.shape[axis] + min(0, widths[axis][1]) for axis in cropped]
        return pad(slices(x, starts, ends, cropped), grown, mode)
    array, places, rebuild = as_held(x, *widths)
    pairs = [(0, 0)] * x.ndim
    for place, pair in zip(places, widths.values(), strict=True):
        pairs[place] = pair
    result = [size + sum(pair) for size, pair in zip(array.shape, pairs, strict=True)]
    if mode != "constant":
        return rebuild(library(array, shape=result).pad(array, pairs, mode))
    value = value.reshape(()) if hasattr(value, "shape") else np.array(value)
    if library(array, value, shape=result) is np:
        return rebuild(np.pad(array, pairs, constant_values=value))
    array = jnp.asarray(array)
    return rebuild(jax.lax.pad(array, value.astype(array.dtype), [(*pair, 0) for pair in pairs]))


def depth_to_space(x: Any, *, blocksize: int, mode: str = "DCR") -> Image:
    (batch, channels, height, width), size = x.shape, blocksize
    parts = (size, size, -1) if mode == "DCR" else (-1, size, size)
    order = (0, 1, 3, 2, 4, 5) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    pixels = channels_last(x).reshape(batch, height, width, *parts).transpose(order)
    return Image(jnp.reshape(pixels, (batch, height * size, width * size, channels // size**2)))


def space_to_depth(x: Any, *, blocksize: int, mode: str = "DCR") -> Image:
    (batch, channels, height, width), size = x.shape, blocksize
    pixels = channels_last(x).reshape(batch, height // size, size, width // size, size, channels)
    pixels = pixels.transpose((0, 1, 3, 2, 4, 5) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return Image(jnp.reshape(pixels, (batch, height // size, width // size, channels * size**2)))


def one_hot(indices: Any, depth: Any, off: Any, on: Any, axis: int) -> Any:
    count, axis = int(*listed(depth)), axis % (indices.ndim + 1)
    xp = library(indices, off, on, shape=(indices.size, count))
    places = xp.arange(count).reshape(-1, *[1] * (indices.ndim - axis))
    return xp.where(xp.expand_dims(indices.clip(-1, count).astype(np.int32), axis) == places, on, off)

"""ONNX's operators whose attributes need reading before the shared functions can do the work.

A parameter has the name of its attribute. Where a later operator set made that an input, it serves both.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._formats.graph import arithmetic, number_types, shapes, windows
from mnnjax._formats.graph.number_types import Typed, as_type
from mnnjax._formats.graph.shapes import listed
from mnnjax._formats.graph.values import axis_of, checked_size, is_known, library, plain
from mnnjax._ops.resource import ceil_div

Numbers = Sequence[int] | None


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    front = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return front, total - front


class Window(NamedTuple):
    """The attributes that convolutions and pools share, which they get as one."""

    auto_pad: str = "NOTSET"
    dilations: Numbers = None
    group: int = 1
    kernel_shape: Sequence[int] = ()
    pads: Numbers = None
    strides: Numbers = None

    def over(self, x: Any, kernel: Sequence[int]) -> tuple[Sequence[int], windows.Padding, Sequence[int]]:
        """Gives the stride, the padding and the dilation of a kernel on an image."""
        rank = len(kernel)
        strides, dilations = self.strides or [1] * rank, self.dilations or [1] * rank
        if self.auto_pad.startswith("SAME"):
            reaches = zip(x.shape[2:], windows.spans(kernel, dilations), strides, strict=True)
            totals = [max((ceil_div(size, step) - 1) * step + span - size, 0) for size, span, step in reaches]
            return strides, [halves(total, self.auto_pad) for total in totals], dilations
        pads = self.pads if self.pads and self.auto_pad != "VALID" else [0] * 2 * rank
        return strides, list(zip(pads[:rank], pads[rank:], strict=True)), dilations


def conv(x: Any, weight: Any, bias: Any = None, *, window: Window) -> Any:
    return windows.conv(x, plain(weight), bias, *window.over(x, weight.shape[2:]), window.group)


def conv_transpose(
    x: Any, weight: Any, bias: Any = None, *, window: Window, output_padding: Any = (), output_shape: Any = ()
) -> Any:
    weight, rank = plain(weight), x.ndim - 2
    stride, padding, dilation = window.over(x, weight.shape[2:])
    crop = []
    for axis, span in enumerate(windows.spans(weight.shape[2:], dilation)):
        size, extra = x.shape[2 + axis], output_padding[axis] if output_padding else 0
        front, back = padding[axis]
        if output_shape or window.auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else size * stride[axis]
            total = (size - 1) * stride[axis] + span + extra - wanted
            front = halves(max(total, 0), window.auto_pad)[0]
            back = total - front if output_shape else max(total, 0) - front
        crop.append((front, back - extra))
    return windows.conv_transpose(x, weight, bias, stride, crop, dilation, window.group)


def pool(kind: str, x: Any, *, window: Window, ceil_mode: int = 0, count_include_pad: int = 0) -> Any:
    stride, padding, dilation = window.over(x, kernel := window.kernel_shape)
    spans, sizes = windows.spans(kernel, dilation), []
    for size, span, step, (front, back) in zip(x.shape[2:], spans, stride, padding, strict=True):
        room = size + front + back - span
        count = (ceil_div(room, step) if ceil_mode else room // step) + 1
        # A last window that would start in the padding behind the image is left out.
        sizes.append(count - 1 if ceil_mode and (count - 1) * step >= size + front else count)
    counted = padding if count_include_pad else [(0, 0)] * len(padding)
    return windows.pool(kind, x, kernel, stride, dilation, [front for front, _ in padding], sizes, counted)


def _symmetric_coordinates(at: np.ndarray, scale: np.float32, size: int, count: int) -> np.ndarray:
    """ONNX Runtime works out the offset in float32 and the rest in float64, which decides near-ties."""
    offset = size / 2 * (1 - count / (scale * size))
    return (offset + (at.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)


def _rounded_half(at: np.ndarray, *, up: bool) -> np.ndarray:
    """As in ONNX Runtime, what lies within a millionth of a half is a tie."""
    whole = np.floor(at)
    return whole + np.where(abs(at - whole - 0.5) <= 1e-6, up, at - whole > 0.5)


# Where each output index `at` lies in an axis of `size`, which grows by `scale` to a whole `count`.
COORDINATES: dict[str, Callable[..., np.ndarray]] = {
    "align_corners": lambda at, scale, size, count: at * (size - 1) / (count - 1 or 1),
    "asymmetric": lambda at, scale, size, count: at / scale,
    "half_pixel": lambda at, scale, size, count: (at + 0.5) / scale - 0.5,
    "half_pixel_symmetric": _symmetric_coordinates,
    "pytorch_half_pixel": lambda at, scale, size, count: ((at + 0.5) / scale - 0.5) * (count > 1),
    "tf_half_pixel_for_nn": lambda at, scale, size, count: (at + 0.5) / scale,
}
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": functools.partial(_rounded_half, up=True),
    "round_prefer_floor": functools.partial(_rounded_half, up=False),
}


def resize(
    x: Any,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    opset: int,
    axes: Numbers = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    if opset < 11:  # the second input is the scales
        scales, coordinate_transformation_mode = scales or roi, "asymmetric"
    axes = axes or range(x.ndim)
    old_sizes = [x.shape[axis] for axis in axes]
    lengths = np.array(old_sizes, np.float32)  # the runtime's type, so that ties fall alike
    factors = np.array(sizes, np.float32) / lengths if sizes else np.array(scales, np.float32)
    sizes = sizes or [int(size) for size in factors * lengths]
    if sizes == old_sizes:
        return x
    dtype = x.dtype
    if mode != "nearest" and arithmetic.is_integer(x):  # They are truncated once, after the last axis.
        x = as_type(x, np.dtype("f4"))
    for axis, size, count, scale in zip(axes, old_sizes, sizes, factors, strict=True):
        if count == size and scale == 1:
            continue
        indices = windows.resized_indices(count, *x.shape[:axis], *x.shape[axis:][1:])
        at = COORDINATES[coordinate_transformation_mode](indices, scale, size, count)
        if opset < 11:
            nearest_mode = "ceil" if scale < 1 else "floor"
        if mode == "nearest":
            at = ROUNDINGS[nearest_mode](at)
        x = windows.resample(x, axis, at, mode, cubic_coeff_a, bool(exclude_outside))
    return as_type(x, dtype)


def pad(
    x: Any, pads: Sequence[int], value: Any = None, axes: Numbers = None, *, mode: str = "constant"
) -> Any:
    axes = axes or range(x.ndim)
    widths = zip(pads[: len(axes)], pads[len(axes) :], strict=True)
    return shapes.pad(x, dict(zip(axes, widths, strict=True)), mode, 0 if value is None else value)


def split(x: Any, split: Numbers = None, *, outputs: int, axis: int = 0) -> list[Any]:
    size = ceil_div(x.shape[axis], outputs)
    return shapes.split(x, split or [*[size] * (outputs - 1), x.shape[axis] - size * (outputs - 1)], axis)


def constant_of_shape(shape: Sequence[int], *, value: np.ndarray | None = None) -> Any:
    return shapes.expand(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


def slices(x: Any, starts: Any, ends: Any, axes: Numbers = None, steps: Numbers = None) -> Any:
    """To ONNX Runtime, the largest integer of either width means "to the end" in both directions."""
    bounds = zip(ends, steps or [1] * len(ends), strict=True)
    ends = [-(2**63) if step < 0 and end in (2**31 - 1, 2**63 - 1) else end for end, step in bounds]
    return shapes.slices(x, starts, ends, axes, steps)


def cast_like(x: Typed, like: Typed) -> Typed:
    if like.dtype.name in ("int4", "uint4"):
        raise ValueError(f"a cast to the type {like.dtype.name.upper()} is not covered")
    return number_types.cast(x, like.dtype)


def one_hot(indices: Any, depth: Any, values: Any, *, axis: int = -1) -> Any:
    indices = library(indices).where(indices < 0, indices + int(*listed(depth)), indices)
    return shapes.one_hot(indices, depth, values[0], values[1], axis)


def triangle(x: Any, k: Any = 0, *, upper: int = 1) -> Any:
    (diagonal,) = listed(k or 0)
    return (library(x).triu if upper else library(x).tril)(x, diagonal)


def dropout(x: Any, ratio: Any = None, training_mode: Any = False) -> Any:
    if training_mode and not (is_known(ratio) and ratio == 0):
        raise ValueError("it is in training mode; export the model for inference")
    return x


def modulo(a: Any, b: Any, *, fmod: int = 0) -> Any:
    return arithmetic.binary("fmod" if fmod else "mod")(a, b)


def is_infinite(x: Any, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return (x == -np.inf) & bool(detect_negative) | (x == np.inf) & bool(detect_positive)


def softmax(function: Callable[..., Any], x: Any, *, opset: int, axis: int | None = None) -> Any:
    default_axis = 1 if opset < 13 else -1
    axis = axis_of(x, default_axis if axis is None else axis)
    if opset >= 13 or axis == x.ndim - 1:
        return arithmetic.softmax(x, axis, function)
    return function(shapes.flatten(plain(x), axis=axis)).reshape(x.shape)  # over all later axes too


def batch_norm(x: Any, scale: Any, bias: Any, mean: Any, variance: Any, *, epsilon: float = 1e-5) -> Any:
    if scale.ndim > 1:  # without `spatial`, each element of an item may have statistics of its own
        flat = [part.ravel() for part in map(plain, (scale, bias, mean, variance))]
        return batch_norm(shapes.flatten(plain(x)), *flat, epsilon=epsilon).reshape(x.shape)
    return arithmetic.batch_norm(x, scale, bias, mean, variance, epsilon)


def layer_norm(
    x: Any, scale: Any, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Any, ...]:
    y, mean, inverse = arithmetic.moments(x, range(axis_of(x, axis), x.ndim), epsilon)
    return arithmetic.scaled(y, scale, bias), mean, inverse


def rms_norm(x: Any, scale: Any, *, axis: int = -1, epsilon: float = 1e-5) -> Any:
    return arithmetic.moments(x, range(axis_of(x, axis), x.ndim), epsilon, centred=False)[0] * scale


def instance_norm(x: Any, scale: Any, bias: Any, *, epsilon: float = 1e-5) -> Any:
    return arithmetic.scaled_channels(arithmetic.moments(x, range(2, x.ndim), epsilon)[0], scale, bias)


def group_norm(x: Any, scale: Any, bias: Any, *, num_groups: int, epsilon: float = 1e-5) -> Any:
    """Before operator set 21, the scale and the bias are by group."""
    scale, bias = (part.repeat(x.shape[1] // part.size) for part in (scale, bias))
    return arithmetic.scaled_channels(arithmetic.normalized_groups(x, num_groups, epsilon), scale, bias)


def lp_norm(x: Any, *, axis: int = -1, p: int = 2) -> Any:
    norm = arithmetic.reduce(f"l{p}", x, [axis])
    return x / jnp.where(norm == 0, 1, norm)


def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Any:
    """There is no cache. Operands are [B, heads, T, features], or [B, T, heads * features]."""
    if is_flat := query.ndim == 3:
        query, key, value = (
            x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)
            for x, heads in ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
        )
    key, value = (jnp.repeat(x, query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = jnp.einsum("bhqf,bhkf->bhqk", query, key)
    scores *= 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = softcap * jnp.tanh(scores / softcap) if softcap else scores
    seen = jnp.tri(query.shape[2], key.shape[2], dtype=bool) if is_causal else jnp.ones((1, 1), bool)
    if mask is not None:
        is_flag = mask.dtype == bool
        mask = shapes.pad(mask, {-1: (0, key.shape[2] - mask.shape[-1])}, value=0 if is_flag else -np.inf)
        scores, seen = (scores, seen & mask) if is_flag else (scores + mask, seen & (mask > -np.inf))
    y = jax.nn.softmax(jnp.where(seen, scores, np.finfo(np.float32).min)) @ value
    y = y if mask is None else jnp.where(seen.any(-1, keepdims=True), y, 0)
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1) if is_flat else y


def guarded_product(weights: Any, value: Any) -> Any:
    """Computes `where(isnan(weights), 0, weights) @ value`, as PyTorch writes attention with a mask.

    A row of a softmax is NaN as a whole or not at all. So the guard can follow the product, and leave
    attention in the form that `accelerate` knows. The zeros keep a NaN that comes from the values.
    """
    y = jnp.matmul(weights, value)
    zeros = (0 * value).sum(-2, keepdims=weights.ndim > 1) if value.ndim > 1 else (0 * value).sum()
    return jnp.where(jnp.isnan(y), zeros, y)


def grid_sample(
    x: Any, grid: Any, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Any:
    return windows.grid_sample(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))


def short_time_fourier(
    signal: Any, step: Any, window: Any = None, length: Any = None, *, onesided: int = 1
) -> Any:
    """The signal is [B, samples, parts], real or complex, and the result [B, frames, bins, 2]."""
    (step,), (length,) = listed(step), listed(len(window) if length is None else length)
    signal = jnp.reshape(signal, (*signal.shape[:2], -1))
    signal = signal[..., 0] if signal.shape[2] == 1 else jax.lax.complex(*jnp.unstack(signal, axis=2))
    count = (signal.shape[1] - length) // step + 1
    if min(step, length, count) < 1:
        raise ValueError(f"its signal has no frames of {length} samples, {step} apart")
    checked_size(len(signal), count, length, 2)
    frames = signal[:, step * jnp.arange(count)[:, None] + jnp.arange(length)]
    spectra = (jnp.fft.rfft if onesided else jnp.fft.fft)(frames if window is None else frames * window)
    return jnp.stack([spectra.real, spectra.imag], -1)

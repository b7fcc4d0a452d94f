"""Element-wise operators, reductions, products and norms. Arguments are named and mean as in ONNX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._formats.graph.number_types import allowing_64_bits
from mnnjax._formats.graph.shapes import listed
from mnnjax._formats.graph.values import along, as_held, axis_of, is_known, library, pixelwise, plain


def unary(name: str) -> Callable[[Any], Any]:
    """Gives the function that NumPy and JAX both have by this name."""
    return lambda x: getattr(library(x), name)(x)


def binary(name: str) -> Callable[[Any, Any], Any]:
    return lambda a, b: getattr(library(a, b), name)(a, b)


def variadic(name: str) -> Callable[..., Any]:
    return lambda first, *rest: functools.reduce(binary(name), rest, first)


def is_integer(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.integer)


def divide(a: Any, b: Any) -> Any:
    """Integers round toward zero."""
    xp = library(a, b)
    return (a - xp.fmod(a, b)) // b if is_integer(a) else xp.divide(a, b)


def power(x: Any, exponent: Any) -> Any:
    is_one_number = is_known(exponent) and exponent.size == 1 and exponent.ndim <= x.ndim
    if is_one_number and exponent.item() in range(1, 5):
        return x ** int(exponent.item())  # This is a product, as `accelerate` expects of GELU's cube.
    with allowing_64_bits(is_integer(x)):  # the runtimes raise integers to a power as doubles
        base = x.astype(np.float64) if is_integer(x) else x
        return library(x, exponent).power(base, exponent).astype(x.dtype)


def where(condition: Any, a: Any, b: Any) -> Any:
    return library(condition, a, b).where(condition, a, b)


def clip(x: Any, low: Any = None, high: Any = None) -> Any:
    for name, bound in (("maximum", low), ("minimum", high)):
        if bound is not None:
            x = binary(name)(x, np.array(bound, x.dtype) if isinstance(bound, int | float) else bound)
    return x


def relu(x: Any) -> Any:
    return clip(x, 0) if is_known(x) else jax.nn.relu(x)


def leaky_relu(x: Any, slope: Any) -> Any:
    return jnp.where(x < 0, x * slope, x)


def elu(x: Any, alpha: float = 1.0) -> Any:
    return jax.nn.elu(x, alpha)


def selu(x: Any, alpha: float = 1.6732632, gamma: float = 1.050701) -> Any:
    return gamma * jax.nn.elu(x, alpha)


def gelu(x: Any, *, approximate: str = "none") -> Any:
    return jax.nn.gelu(x, approximate=approximate == "tanh")


def _mean(x: Any, axis: Sequence[int], keepdims: bool = True) -> Any:
    """Averages rows by a product: on a CPU, XLA's reductions cost a transformer a twentieth of its time."""
    if is_known(x) or list(axis) != [x.ndim - 1] or x.dtype != np.float32:
        return x.mean(tuple(axis), keepdims=keepdims)
    sums = jnp.matmul(x, jnp.ones(x.shape[-1], x.dtype), precision="highest")
    return (sums[..., None] if keepdims else sums) / x.shape[-1]


def _extreme(name: str, xp: Any, x: Any, **over: Any) -> Any:
    """Takes the "max" or the "min", which is NaN if any element is."""
    lowest, highest = bounds(x.dtype)
    initial = lowest if name == "max" else highest
    result = getattr(xp, name)(x, initial=None if x.size else initial, **over)
    if xp is np or not jnp.issubdtype(x.dtype, jnp.floating):
        return result
    # On a CPU, XLA skips the NaNs of a large array. A sum is its quickest way to find them.
    return jnp.where(jnp.isnan(jnp.abs(x).sum(**over)), np.nan, result)


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "l1": lambda xp, x, **over: xp.sum(abs(x), **over),
    "l2": lambda xp, x, **over: xp.sqrt(xp.sum(x * x, **over)),
    "log_sum": lambda xp, x, **over: xp.log(xp.sum(x, **over)),
    "log_sum_exp": lambda xp, x, **over: jax.nn.logsumexp(x, **over),
    "max": functools.partial(_extreme, "max"),
    "min": functools.partial(_extreme, "min"),
    "mean": lambda xp, x, **over: _mean(x, **over),
    "prod": lambda xp, x, **over: xp.prod(x, **over),
    "sum": lambda xp, x, **over: xp.sum(x, **over),
    "sum_square": lambda xp, x, **over: xp.sum(x * x, **over),
}


def bounds(dtype: np.dtype) -> tuple[Any, Any]:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def reduce(kind: str, x: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
    axes = listed([] if axes is None else axes) or ([] if noop_with_empty_axes else range(x.ndim))
    array, places, rebuild = as_held(x, *axes)
    reduced = _REDUCTIONS[kind](library(array), array, axis=tuple(places), keepdims=True)
    result = rebuild(reduced.astype(x.dtype))
    return result if keepdims else plain(result).squeeze(tuple(axes))


def arg_extreme(name: str, x: Any, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
    xp = library(x)
    found = getattr(xp, name)(xp.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


def top_k(x: Any, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Any, Any]:
    order = jnp.argsort(x, axis, stable=True, descending=bool(largest))
    order = jax.lax.slice_in_dim(order, 0, listed(k)[0], axis=axis)
    return jnp.take_along_axis(x, order, axis), order


def cumulative_sum(x: Any, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Any:
    xp, axis = library(x), axis_of(x, *listed(axis))
    sums = xp.cumulative_sum(xp.flip(x, axis) if reverse else x, axis=axis, include_initial=bool(exclusive))
    sums = sums[(slice(None),) * axis + (slice(x.shape[axis]),)].astype(x.dtype)
    return xp.flip(sums, axis) if reverse else sums


def softmax(x: Any, axis: int, function: Callable[..., Any] = jax.nn.softmax) -> Any:
    array, (place,), rebuild = as_held(x, axis)
    return rebuild(function(array, axis=place))


def gemm(
    a: Any, b: Any, c: Any = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Any:
    """Computes `alpha * a @ b + beta * c`, also for batches of matrices."""
    y = jnp.matmul(a.swapaxes(-1, -2) if transA else a, b.swapaxes(-1, -2) if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None else y + (c if beta == 1 else c * beta)


@pixelwise
def scaled(x: Any, scale: Any = None, bias: Any = None) -> Any:
    x = x if scale is None else jnp.multiply(x, scale)
    return x if bias is None else jnp.add(x, bias)


def scaled_channels(x: Any, scale: Any = None, bias: Any = None) -> Any:
    return scaled(x, *(part if part is None else along(1, part, x) for part in (scale, bias)))


def batch_norm(x: Any, scale: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> Any:
    factor = scale * jax.lax.rsqrt(jnp.asarray(variance) + epsilon)
    return scaled_channels(x, factor, bias - mean * factor)


def moments(x: Any, axes: Sequence[int], epsilon: float, centred: bool = True) -> tuple[Any, Any, Any]:
    """Gives `x` with unit variance over the axes, its mean, and 1 over its deviation."""
    array, places, rebuild = as_held(x, *axes)
    array = jnp.asarray(array)
    mean = _mean(array, places) if centred else None
    array = array if mean is None else array - mean
    inverse = jax.lax.rsqrt(_mean(jnp.square(array), places) + epsilon)
    return rebuild(array * inverse), rebuild(mean), rebuild(inverse)


def normalized_groups(x: Any, groups: int, epsilon: float) -> Any:
    array, (channel,), rebuild = as_held(x, 1)
    grouped = array.reshape(*array.shape[:channel], groups, -1, *array.shape[channel + 1 :])
    axes = [axis for axis in range(1, grouped.ndim) if axis != channel]
    return rebuild(moments(grouped, axes, epsilon)[0].reshape(array.shape))


def local_response_norm(
    x: Any, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    array, (channel,), rebuild = as_held(x, 1)
    window, padding = [1] * x.ndim, [(0, 0)] * x.ndim
    window[channel], padding[channel] = size, ((size - 1) // 2, size // 2)
    sums = jax.lax.reduce_window(jnp.square(array), 0.0, jax.lax.add, window, [1] * x.ndim, padding)
    return rebuild(array / (bias + alpha / size * sums) ** beta)

"""Min/max quantization in JAX, for training. It chooses the same grids and codes as minmax.py."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.solvers.squant import SLIDES, best_slides, cancelling_codes, check_even_grid
from mnnjax._ops.quant.grid import Grid, make_grid
from mnnjax._ops.quant.levels import LEVELS
from mnnjax._ops.sparse.resource import HIGHEST_VALUE
from mnnjax._weight_spec import WeightSpec, make_spec

REPEATABLE_METHODS = ("minmax", "squant")


def _divide(a: jax.Array, b: Any) -> jax.Array:
    # XLA would turn a division by a constant or a broadcast into a product, which rounds differently.
    # The divisor depends on `a`, so that vmap cannot broadcast it after the barrier.
    return a / jax.lax.optimization_barrier(jnp.where(jnp.isnan(a), a, jnp.asarray(b, jnp.float32)))


def _to_half(x: jax.Array) -> jax.Array:
    return jax.lax.optimization_barrier(x.astype(jnp.float16))


def _coefficient(grid: Grid, sizes: jax.Array) -> jax.Array:
    if not grid.coefficient:
        return jnp.ones((), jnp.float32)
    exponent = jnp.maximum(jnp.frexp(sizes.max(axis=(1, 2, 3), keepdims=True))[1] - 14, -100)
    return jax.lax.bitcast_convert_type((exponent.astype(jnp.int32) + 127) << 23, jnp.float32)


def _half_precision(
    grid: Grid, low: jax.Array, high: jax.Array, scale: jax.Array, offset: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The scale and offset that float16 and each row's coefficient stand for."""
    unit = _coefficient(grid, jnp.maximum(high, -low))
    offset = _to_half(offset / unit).astype(jnp.float32)
    needed = jnp.maximum(
        _divide(high / unit - offset, grid.highest + 0.5), _divide(low / unit - offset, grid.lowest - 0.5)
    )
    half = _to_half(jnp.maximum(scale / unit, needed))
    half = jnp.where(half < needed, jnp.nextafter(half, jnp.float16(jnp.inf)), half)
    return half.astype(jnp.float32) * unit, offset * unit


def _on_levels(
    blocks: jax.Array, low: jax.Array, high: jax.Array, grid: Grid, table: np.ndarray
) -> jax.Array:
    size = jnp.maximum(high, -low)
    scale = _divide(jnp.where((high > -low) & (table[-1] < -table[0]), size, -size), table[0])
    if grid.scale_dtype == np.float16:
        scale = _to_half(scale / _coefficient(grid, size)).astype(jnp.float32) * _coefficient(grid, size)
    steps = _divide(blocks, jnp.where(scale != 0, scale, jnp.inf))
    places = jnp.searchsorted((table[1:] + table[:-1]) / 2, steps, method="compare_all")
    return jnp.take(table, places) * scale


def _without_padding(steps: jax.Array, inputs: int) -> jax.Array:
    """Turns `[O, taps, blocks, B]` into `[O, taps, I]`."""
    return steps.reshape(*steps.shape[:2], -1)[:, :, :inputs]


def _on_even_grid(
    blocks: jax.Array, low: jax.Array, high: jax.Array, grid: Grid, inputs: int, cancels: bool
) -> jax.Array:
    if grid.symmetric:
        high = jnp.maximum(high, -low)
        low = -high
    scale = _divide(high - low, grid.highest - grid.lowest)
    if cancels and not grid.symmetric:
        steps = _without_padding(_divide(blocks - low, jnp.where(scale > 0, scale, jnp.inf)), inputs)
        moved = _divide(best_slides(steps, grid.block_size).reshape(scale.shape) * scale, SLIDES)
        low, high = low + moved, high + moved
    offset = jnp.zeros_like(scale) if grid.symmetric else low - grid.lowest * scale
    origin, first_code = (offset, 0) if grid.symmetric else (low, grid.lowest)
    if grid.scale_dtype == np.float16:
        scale, offset = _half_precision(grid, low, high, scale, offset)
        origin, first_code = offset, 0
    steps = _divide(blocks - origin, jnp.where(scale > 0, scale, jnp.inf))
    steps = steps.clip(grid.lowest - first_code, grid.highest - first_code)
    if cancels:
        codes = cancelling_codes(_without_padding(steps, inputs), grid.block_size)
        codes = jnp.pad(codes, ((0, 0), (0, 0), (0, -inputs % grid.block_size))).reshape(steps.shape)
    else:
        codes = jax.lax.round(steps)
    return (codes + first_code) * scale + offset


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
@jax.jit(static_argnums=(1, 2, 3))
def _rounded(weight: jax.Array, spec: WeightSpec, grid: Grid, method: str) -> jax.Array:
    outputs, taps, inputs = spec.matrix_shape
    padding = ((0, 0), (0, 0), (0, -inputs % grid.block_size))
    matrix = jnp.pad(spec.to_matrix(weight).astype(jnp.float32), padding, "edge")
    blocks = matrix.reshape(outputs, taps, -1, grid.block_size)
    low, high = blocks.min(axis=(1, 3), keepdims=True), blocks.max(axis=(1, 3), keepdims=True)
    if grid.levels:
        rounded = _on_levels(blocks, low, high, grid, LEVELS[grid.levels])
    else:
        rounded = _on_even_grid(blocks, low, high, grid, inputs, cancels=method == "squant")
    return spec.from_matrix(_without_padding(rounded, inputs)).astype(weight.dtype)


@_rounded.defjvp
def _rounded_jvp(spec: WeightSpec, grid: Grid, method: str, primals: Any, tangents: Any) -> Any:
    return _rounded(primals[0], spec, grid, method), tangents[0]


def fake_sparse_codes(weight: jax.Array, spec: WeightSpec) -> jax.Array:
    """Returns the weight that `pack_sparse` with `bits=8` would stand for."""
    matrix = spec.to_matrix(weight).astype(jnp.float32)
    scale = _divide(jnp.abs(matrix).max(axis=(1, 2), keepdims=True), HIGHEST_VALUE)
    codes = jnp.round(_divide(matrix, jnp.where(scale > 0, scale, jnp.inf))).clip(
        -HIGHEST_VALUE, HIGHEST_VALUE
    )
    return spec.from_matrix(codes * scale).astype(weight.dtype)


def fake_quant(
    weight: Any,
    *,
    layout: str | None = None,
    groups: int = 1,
    bits: int = 4,
    block_size: int | None = 64,
    symmetric: bool = False,
    levels: str | None = None,
    scale_dtype: Any = jnp.float16,
    coefficient: bool = True,
    method: str = "minmax",
) -> jax.Array:
    """Returns `unpack(pack_quant(weight, ...))` in the dtype of `weight`, with the gradient of the identity.

    `fake_compress` does this for a whole model.
    Put it around a weight in the loss, train, and pack the trained weight with the same options. Those are
    as for `pack_quant`, but `method` is "minmax" or "squant". It works under `jit`, `vmap` and `grad`.

    Example:
        >>> weight = jnp.array([[0.0], [0.9], [2.2], [3.0]])
        >>> fake_quant(weight, bits=2).ravel()
        Array([0., 1., 2., 3.], dtype=float32)
        >>> jax.grad(lambda w: fake_quant(w, bits=2).sum())(weight).ravel()
        Array([1., 1., 1., 1.], dtype=float32)
    """
    weight = jnp.asarray(weight)
    spec = make_spec("fake_quant", weight.shape, weight.dtype, layout, groups)
    grid = make_grid(
        "fake_quant",
        spec.group_inputs,
        bits,
        block_size,
        symmetric,
        scale_dtype,
        coefficient=coefficient,
        levels=levels,
    )
    if method not in REPEATABLE_METHODS:
        raise ValueError(
            f'fake_quant: a training step cannot repeat method={method!r}. Use "minmax" or "squant", here '
            "and in pack_quant."
        )
    if method == "squant":
        check_even_grid("fake_quant", grid)
    return _rounded(weight, spec, grid, method)

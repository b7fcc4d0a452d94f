"""Picks a quantizer and runs it over a matrix, a few rows at a time."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from mnnjax._compress.solvers.damping import SplitMoment
from mnnjax._compress.solvers.device import in_threads, tile_rows
from mnnjax._compress.solvers.gptq import ErrorFeedback
from mnnjax._compress.solvers.hqq import hqq
from mnnjax._compress.solvers.minmax import minmax
from mnnjax._compress.solvers.moment import Moment, host_moment, importance, missing_moment
from mnnjax._compress.solvers.search import search
from mnnjax._compress.solvers.squant import check_even_grid
from mnnjax._ops.byte_grid import check_range
from mnnjax._ops.quant.grid import Grid, QuantRows, make_grid
from mnnjax._ops.quant.resource import QuantResource, check_storage_bits
from mnnjax._weight_spec import host_matrix

METHODS = ("minmax", "squant", "hqq", "search", "gptq")

_CHUNK = 1 << 17  # weights at a time: temporaries of this size stay in the cache


def _chunks(matrix: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, _CHUNK // matrix[0].size // 16) * 16
    for start in range(0, len(matrix), step):
        # Copying in the order of memory first keeps the transposing of an "IO" weight within the cache.
        yield np.ascontiguousarray(matrix[start : start + step].astype(np.float32, order="K", copy=False))


def _fitted(
    op: str, matrix: np.ndarray, grid: Grid, method: str, moment: Moment | None
) -> Iterator[QuantRows]:
    """Gives a solver one tile of rows at a time, in float32 and quantized by min/max."""
    solve: Callable[[np.ndarray, QuantRows], QuantRows]
    if method == "gptq" and moment is not None:
        solve = ErrorFeedback(op, moment, grid, taps=matrix.shape[1]).quantize
    else:
        shape = matrix.shape[1:]
        weighting = np.ones(shape) if moment is None else importance(moment).reshape(shape)
        solve = functools.partial(search, grid=grid, importance=weighting)

    def fit_tile(start: int) -> QuantRows:
        chunks = list(_chunks(matrix[start : start + tile_rows()]))
        plain = zip(*(minmax(rows, grid) for rows in chunks), strict=True)
        return solve(np.concatenate(chunks), QuantRows(*map(np.concatenate, plain)))

    return in_threads(fit_tile, range(0, len(matrix), tile_rows()))


def _quantize(
    op: str, matrix: np.ndarray, groups: int, grid: Grid, method: str, input_moment: Any
) -> Iterator[QuantRows]:
    """Yields the rows of `[O, taps, I]`, quantized, in order and in chunks of any size."""
    if method not in METHODS:
        raise ValueError(f'{op}: method={method!r} must be "minmax", "squant", "hqq", "search" or "gptq".')
    if method == "hqq" and grid.symmetric:
        raise ValueError(
            f'{op}: method="hqq" moves the offset, which levels and symmetric=True lack. Use method="search".'
        )
    if method == "gptq" and input_moment is None:
        raise missing_moment(op, method, "search")
    moments: Iterable[Moment | None] = [None] * groups
    if isinstance(input_moment, SplitMoment):  # It was measured here, so it needs no check.
        moments = input_moment.by_group()
    elif input_moment is not None:
        moments = host_moment(op, input_moment, groups, matrix[0].size)
    if method == "squant":
        check_even_grid(op, grid)
        return (minmax(rows, grid, cancels=True) for rows in _chunks(matrix))
    if method in ("minmax", "hqq"):
        return ((minmax if method == "minmax" else hqq)(rows, grid) for rows in _chunks(matrix))
    parts = zip(np.split(matrix, groups), moments, strict=True)
    return (rows for part, moment in parts for rows in _fitted(op, part, grid, method, moment))


def pack_quant(
    weight: Any,
    bias: Any = None,
    *,
    layout: str | None = None,
    groups: int = 1,
    bits: int = 4,
    storage_bits: int | None = None,
    block_size: int | None = 64,
    symmetric: bool = False,
    levels: str | None = None,
    scale_dtype: Any = jnp.float16,
    coefficient: bool = True,
    method: str = "minmax",
    input_moment: Any = None,
    input_range: tuple[float, float] | None = None,
) -> QuantResource:
    """Quantizes a weight so that `w = code * scale + offset`. The float weight is not kept.

    Args:
        weight: A convolution kernel, a matrix, or an embedding table with `layout="OI"`.
        bias: `[O]`, or None. It stays float32.
        layout: The weight's axes. The default follows the rank: "IO", "WIO" or "HWIO".
        groups: The number of channel groups.
        bits: 2 to 8.
        storage_bits: The bits that hold a code. None is `bits`. Pass 4, or 8 from 5 `bits` up, to
            hold each code in a nibble or a byte, as a target must that restores raw leaves held so.
        block_size: Input channels that share a scale, with all their taps; the last block may be
            short. None gives each output channel one block.
        symmetric: Leaves the offset out. Only then do the zeros of a pruned weight stay exactly zero.
        levels: "nf4", "iq4" or "fp4" spaces the 16 values of 4 bits unevenly, as bitsandbytes' NF4, GGUF's
            IQ4 and MXFP4 do. Then `w = levels[code] * scale`, with no offset. "iq4" has no level of zero.
        scale_dtype: `jnp.float16`, or `jnp.float32` for scales that are to be trained.
        coefficient: False makes every channel's coefficient 1, so that the scales are plain float16
            numbers, as in GGUF. Those below 6e-5 then have fewer digits.
        method: "minmax" (MNN's default), "squant", "hqq", "search" or "gptq".
        input_moment: The `[K, K]` mean of `x xᵀ` over the layer's unfolded inputs, as `calibrate`
            gives it; `[groups, K, K]` with groups. "search" can use it, and "gptq" needs it.
        input_range: `(low, high)` makes the ops round their input to 256 evenly spaced values that span that
            range and zero. Inputs outside it saturate. With `bits=8` and `block_size=None`, a CPU then sums
            in integers. A NaN in the input may fill its whole image or row of the result.

    Example:
        >>> pack_quant(np.ones((128, 32), np.float32))
        QuantResource(128x32 IO, 4 bits, block_size=64, asymmetric, float16 scales, 2.4 kB)
    """
    spec, matrix = host_matrix("pack_quant", weight, layout, groups)
    options = bits, block_size, symmetric, scale_dtype
    grid = make_grid("pack_quant", spec.group_inputs, *options, coefficient=coefficient, levels=levels)
    storage_bits = check_storage_bits("pack_quant", grid.bits, storage_bits)
    pair = None if input_range is None else check_range("pack_quant", "input_range", input_range)
    chunks = _quantize("pack_quant", matrix, spec.groups, grid, method, input_moment)
    resource = QuantResource._from_rows(spec, grid, chunks, bias, storage_bits)
    return resource if pair is None else resource._with_rounding("grid", np.tile(pair, 2))

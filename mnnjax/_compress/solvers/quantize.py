"""Picks a quantizer and runs it over a matrix, a few rows at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from mnnjax._compress.solvers.gptq import ErrorFeedback
from mnnjax._compress.solvers.hqq import hqq
from mnnjax._compress.solvers.minmax import minmax
from mnnjax._compress.solvers.moment import host_moment, importance, missing_moment
from mnnjax._compress.solvers.search import search
from mnnjax._ops.byte_grid import check_range
from mnnjax._ops.quant.grid import Grid, QuantRows, make_grid
from mnnjax._ops.quant.resource import QuantResource, check_storage_bits
from mnnjax._weight_spec import host_matrix

METHODS = ("minmax", "hqq", "search", "gptq")

_CHUNK = 1 << 17  # weights at a time: temporaries of this size stay in the cache
_FEEDBACK_CHUNKS = 32  # that take error feedback together, since its loop over the inputs is in Python


def _chunks(matrix: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, _CHUNK // matrix[0].size // 16) * 16
    for start in range(0, len(matrix), step):
        # Copying in the order of memory first keeps the transposing of an "IO" weight within the cache.
        yield np.ascontiguousarray(matrix[start : start + step].astype(np.float32, order="K"))


def _with_moment(
    op: str, matrix: np.ndarray, grid: Grid, method: str, moment: np.ndarray
) -> Iterator[QuantRows]:
    chunks = _chunks(matrix)
    if method == "search":
        weighting = importance(moment).reshape(matrix.shape[1:])
        yield from (search(rows, grid, weighting) for rows in chunks)
    else:
        feedback = ErrorFeedback(op, moment, grid)
        while batch := list(itertools.islice(chunks, _FEEDBACK_CHUNKS)):
            yield feedback.quantize(batch)


def _quantize(
    op: str, matrix: np.ndarray, groups: int, grid: Grid, method: str, input_moment: Any
) -> Iterator[QuantRows]:
    """Yields the rows of `[O, taps, I]`, quantized, in order and in chunks of any size."""
    if method not in METHODS:
        raise ValueError(f'{op}: method={method!r} must be "minmax", "hqq", "search" or "gptq".')
    if method == "hqq" and grid.symmetric:
        raise ValueError(
            f'{op}: method="hqq" moves the offset, which levels and symmetric=True lack. Use method="search".'
        )
    if method == "gptq" and input_moment is None:
        raise missing_moment(op, method, "search")
    moment = None if input_moment is None else host_moment(op, input_moment, groups, matrix[0].size)
    if method in ("minmax", "hqq"):
        return ((minmax if method == "minmax" else hqq)(rows, grid) for rows in _chunks(matrix))
    if moment is None:
        return (search(rows, grid, np.ones(matrix.shape[1:])) for rows in _chunks(matrix))
    parts = zip(np.split(matrix, groups), moment, strict=True)
    return (rows for part, own in parts for rows in _with_moment(op, part, grid, method, own))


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
        method: "minmax" (MNN's default), "hqq", "search" or "gptq".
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

"""MNN's default quantizer: each block's grid runs from its least weight to its greatest."""

import dataclasses

import numpy as np

from mnnjax._compress.solvers.squant import SLIDES, best_slides, cancelling_codes
from mnnjax._ops.quant.grid import Grid, QuantRows, round_half_away
from mnnjax._ops.quant.levels import LEVELS

LARGEST_WEIGHT = 1e37

Ends = tuple[np.ndarray, np.ndarray]  # the least and greatest value of each block, [rows, blocks]


def coefficient_for(grid: Grid, largest: np.ndarray) -> np.ndarray:
    """Returns the power of two that brings each row's `largest` weight near the top of float16's range."""
    if not grid.coefficient and grid.scale_dtype == np.float16 and largest.max() >= 2**14:
        raise ValueError(
            f"pack_quant: a weight of size {largest.max():g} is over the limit of {2**14} for float16 scales "
            "without a coefficient. Leave out coefficient=False."
        )
    if grid.scale_dtype == np.float32 or not grid.coefficient:
        return np.ones(len(largest), np.float32)
    return np.ldexp(np.float32(1), np.maximum(np.frexp(largest)[1] - 14, -100))


def block_range(rows: np.ndarray, grid: Grid) -> Ends:
    """Returns the ends `[rows, blocks]` of each block's grid."""
    starts = np.arange(0, rows.shape[2], grid.block_size)
    low = np.minimum.reduceat(rows, starts, axis=2).min(axis=1)
    high = np.maximum.reduceat(rows, starts, axis=2).max(axis=1)
    largest = max(high.max(), -low.min())
    if largest > LARGEST_WEIGHT:
        raise ValueError(
            f"pack_quant: a weight of size {largest:g} is over the limit of {LARGEST_WEIGHT:g}, where a "
            "grid would overflow float32. Scale the weight down, or use pack_dense."
        )
    if grid.symmetric:
        high = np.maximum(high, -low)
        low = -high
    return low, high


def _half_precision(
    grid: Grid, low: np.ndarray, high: np.ndarray, scale: np.ndarray, offset: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rounds to float16, widening the scale where an end would fall over half a step off the grid."""
    offset = offset.astype(np.float16)
    needed = np.maximum((high - offset) / (grid.highest + 0.5), (low - offset) / (grid.lowest - 0.5))
    scale = np.maximum(scale, needed).astype(np.float16)
    return np.where(scale < needed, np.nextafter(scale, np.float16(np.inf)), scale), offset


def round_to_grid(
    rows: np.ndarray, grid: Grid, low: np.ndarray, scale: np.ndarray, ends: Ends, cancels: bool = False
) -> QuantRows:
    """Quantizes to the grids that start at `low`. With float16 scales, they must still reach `ends`.

    Each weight takes its nearest code, or with `cancels` the one that squant.py chooses.
    """
    coefficient = coefficient_for(grid, np.maximum(ends[1], -ends[0]).max(axis=1))
    offset = np.zeros_like(scale) if grid.symmetric else low - np.float32(grid.lowest) * scale
    origin, first_code, step = (offset, 0, scale) if grid.symmetric else (low, grid.lowest, scale)
    if grid.scale_dtype == np.float16:
        unit = coefficient[:, None]
        scale, offset = _half_precision(grid, ends[0] / unit, ends[1] / unit, scale / unit, offset / unit)
        origin, first_code, step = offset * unit, 0, scale * unit
    inputs = rows.shape[2]
    steps = (rows - grid.spread(origin, inputs)) / grid.spread(np.where(step > 0, step, np.inf), inputs)
    steps = steps.clip(grid.lowest - first_code, grid.highest - first_code)
    codes = cancelling_codes(steps, grid.block_size) if cancels else round_half_away(steps)
    return QuantRows((codes + first_code).astype(np.int8), scale, offset, coefficient)


def _to_levels(rows: np.ndarray, grid: Grid, table: np.ndarray) -> QuantRows:
    """Puts each block's largest weight on the level furthest from zero, which a negative scale may take."""
    low, high = block_range(rows, dataclasses.replace(grid, symmetric=False))
    size = np.maximum(high, -low)
    coefficient = coefficient_for(grid, size.max(axis=1))
    is_turned = (high > -low) & (table[-1] < -table[0])
    scale = grid.stored(np.where(is_turned, size, -size) / table[0] / coefficient[:, None])
    step = grid.spread(np.where(scale != 0, scale * coefficient[:, None], np.inf), rows.shape[2])
    return QuantRows(grid.nearest_codes(rows / step), scale, np.zeros_like(scale), coefficient)


def minmax(rows: np.ndarray, grid: Grid, cancels: bool = False) -> QuantRows:
    """Quantizes float32 `[rows, taps, I]`. With float32 scales, the arithmetic is MNN's.

    `cancels` slides the grids, which must be evenly spaced, and rounds to them as squant.py explains.
    """
    if grid.levels:
        return _to_levels(rows, grid, LEVELS[grid.levels])
    low, high = block_range(rows, grid)
    scale = (high - low) / np.float32(grid.highest - grid.lowest)
    if cancels and not grid.symmetric:
        origin, step = (
            grid.spread(part, rows.shape[2]) for part in (low, np.where(scale > 0, scale, np.inf))
        )
        moved = best_slides((rows - origin) / step, grid.block_size) * scale / SLIDES
        low, high = low + moved, high + moved
    return round_to_grid(rows, grid, low, scale, (low, high), cancels)

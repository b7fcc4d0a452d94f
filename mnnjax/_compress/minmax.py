"""MNN's default quantizer: each block's grid runs from its least weight to its greatest."""

import numpy as np

from mnnjax._compress.grid import Grid, QuantRows, coefficient_for, round_half_away


def block_range(rows: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """The ends `[rows, blocks]` of each block's grid."""
    starts = np.arange(0, rows.shape[2], grid.block_size)
    low = np.minimum.reduceat(rows, starts, axis=2).min(axis=1)
    high = np.maximum.reduceat(rows, starts, axis=2).max(axis=1)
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


def minmax(rows: np.ndarray, grid: Grid) -> QuantRows:
    """Quantizes float32 `[rows, taps, I]`. With float32 scales, the arithmetic is MNN's."""
    low, high = block_range(rows, grid)
    coefficient = coefficient_for(grid, np.maximum(high, -low).max(axis=1))
    scale = (high - low) / np.float32(grid.highest - grid.lowest)
    offset = np.zeros_like(scale) if grid.symmetric else low - np.float32(grid.lowest) * scale
    origin, first_code, step = (offset, 0, scale) if grid.symmetric else (low, grid.lowest, scale)
    if grid.scale_dtype == np.float16:
        unit = coefficient[:, None]
        scale, offset = _half_precision(grid, low / unit, high / unit, scale / unit, offset / unit)
        origin, first_code, step = offset * unit, 0, scale * unit
    inputs = rows.shape[2]
    steps = (rows - grid.spread(origin, inputs)) / grid.spread(np.where(step > 0, step, np.inf), inputs)
    codes = np.clip(round_half_away(steps) + first_code, grid.lowest, grid.highest).astype(np.int8)
    return QuantRows(codes, scale, offset, coefficient)

"""Half-quadratic quantization (Badri and Shaji, 2023) as MNN's converter does it.

The scale stays that of min/max, and the grid slides to where the absolute error is least.
"""

import numpy as np

from mnnjax._compress.solvers.minmax import block_range, round_to_grid
from mnnjax._ops.quant.grid import Grid, QuantRows, round_half_away

_ROUNDS = 20
_SHRINK_POWER = np.float32(-0.3)  # p - 1, for the 0.7-norm
_SHRINK_STRENGTH = np.float32(0.1)
_NEVER_AN_OUTLIER = 0.17  # shrinking takes every smaller error to zero


def hqq(rows: np.ndarray, grid: Grid) -> QuantRows:
    """Quantizes float32 `[rows, taps, I]` to an asymmetric grid."""
    _, taps, inputs = rows.shape
    starts = np.arange(0, inputs, grid.block_size)
    sizes = (taps * np.diff(starts, append=inputs)).astype(np.float32)
    levels = np.float32(grid.highest - grid.lowest)
    low, high = block_range(rows, grid)
    scale = (high - low) / levels
    step = grid.spread(np.where(scale > 0, scale, 1), inputs)
    position = (rows - grid.spread(low, inputs)) / step
    shift = np.zeros_like(scale)  # in steps
    for _ in range(_ROUNDS):
        shifted = position + grid.spread(shift, inputs)
        error = shifted - np.clip(round_half_away(shifted), 0, levels)
        if scale.max() > _NEVER_AN_OUTLIER:  # the outlying part of an error does not move the grid
            bound = _SHRINK_STRENGTH * np.maximum(np.abs(error * step), np.float32(1e-8)) ** _SHRINK_POWER
            bound /= np.maximum(step, np.float32(1e-8))
            error = np.clip(error, -bound, bound)
        shift -= np.add.reduceat(error, starts, axis=2).sum(axis=1) / sizes
    moved = shift * scale
    return round_to_grid(rows, grid, low - moved, scale, (low - moved, high - moved))

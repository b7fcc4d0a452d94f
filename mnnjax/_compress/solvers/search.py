"""Searches each block's scale and offset for the least squared error, weighted by its inputs."""

import itertools

import numpy as np

from mnnjax._compress.solvers.minmax import minmax
from mnnjax._ops.quant.grid import Grid, QuantRows, reciprocal
from mnnjax._ops.quant.levels import LEVELS

_CUTS = (0.0, 0.35, 0.8, 1.4)  # how far inside its extreme weight an end of a grid starts, in steps
_SHARES_OF_TABLE = np.geomspace(2 / 3, 1.2, 8, dtype=np.float32)
_ROUNDS = 2  # of rounding and refitting, from each start
_POLISHING_ROUNDS = 3  # from the best start
_LEAST_SHARE = 1e-4  # of a block's greatest importance: a smaller one would drown in float32 sums


def _by_block(rows: np.ndarray, block_size: int, fill: str) -> np.ndarray:
    """Reorders `[rows, taps, I]` as `[blocks, taps * block_size, rows]`, padding with `np.pad`'s `fill`."""
    padded = np.pad(rows, ((0, 0), (0, 0), (0, -rows.shape[2] % block_size)), fill)  # type: ignore[call-overload]
    blocks = padded.reshape(*rows.shape[:2], -1, block_size).transpose(2, 1, 3, 0)
    return np.ascontiguousarray(blocks, np.float32).reshape(len(blocks), -1, len(rows))


class _Search:
    """The best grid so far for each block. Parameters are `[blocks, 1, rows]`."""

    def __init__(self, blocks: np.ndarray, share: np.ndarray, grid: Grid) -> None:
        self.blocks, self.share, self.grid = blocks, share, grid
        self.error = np.full_like(blocks[:, :1], np.inf)
        self.scale, self.offset = np.zeros_like(self.error), np.zeros_like(self.error)
        self._codes, self._miss, self._product = (np.empty_like(blocks) for _ in range(3))

    def _mean(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self.share @ np.multiply(a, b, out=self._product)

    def descend(self, scale: np.ndarray, offset: np.ndarray, rounds: int) -> None:
        """Tries a grid, and then the least-squares fit to the codes that it gave, and so on."""
        codes, miss = self._codes, self._miss
        for remaining in reversed(range(rounds)):
            np.subtract(self.blocks, offset, out=miss)
            miss *= reciprocal(scale)
            self.grid.snap(miss, out=codes)
            miss -= codes
            error = self._mean(miss, miss) * np.square(scale)
            better = error < self.error
            for best, value in ((self.error, error), (self.scale, scale), (self.offset, offset)):
                np.copyto(best, value, where=better)
            if not remaining:
                break
            centre = np.float32(0) if self.grid.symmetric else self.share @ codes
            codes -= centre
            slope = (self._mean(codes, miss) / (self._mean(codes, codes) + 1e-6)).clip(-0.5, 0.5)
            if not self.grid.symmetric:
                offset = offset + scale * (self.share @ miss - slope * centre)
            scale = scale * (1 + slope)


def _best_grids(rows: np.ndarray, grid: Grid, importance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the scale and offset `[rows, blocks]`, before rounding to their stored type."""
    share = _by_block(importance[None] / importance.max(), grid.block_size, "constant").swapaxes(1, 2)
    real = _by_block(np.ones_like(importance)[None], grid.block_size, "constant").swapaxes(1, 2)
    share = np.maximum(share, real * (_LEAST_SHARE * share.max(axis=2, keepdims=True) + 1e-30))
    share /= share.sum(axis=2, keepdims=True)

    # Each block is mapped into [-1, 1], so that no square overflows. A symmetric one is also turned
    # so that its extreme weight is negative, the side that has a code more.
    blocks = _by_block(rows, grid.block_size, "edge")
    low, high = blocks.min(axis=1, keepdims=True), blocks.max(axis=1, keepdims=True)
    if grid.symmetric:
        centre, size = np.zeros_like(low), np.where(high > -low, -high, -low)
    else:
        centre, size = (high + low) / 2, (high - low) / 2
    search = _Search((blocks - centre) * reciprocal(size), share, grid)

    one, half = np.ones_like(size), grid.highest + 1
    if grid.levels:  # the extreme weight starts near either end of the table
        for reach in np.outer(-LEVELS[grid.levels][[0, -1]], _SHARES_OF_TABLE).ravel():
            search.descend(one / reach, 0 * one, _ROUNDS)
    elif grid.symmetric:
        for reach in half + np.linspace(-1, _CUTS[-1], len(_CUTS) ** 2, dtype=np.float32):
            search.descend(one / reach, 0 * one, _ROUNDS)
    else:
        for below, above in itertools.product(_CUTS, repeat=2):
            step = 2 / (2 * half - 1 + below + above)
            search.descend(step * one, (step * (half + below) - 1) * one, _ROUNDS)
    search.descend(search.scale.copy(), search.offset.copy(), _POLISHING_ROUNDS)
    return (search.scale * size)[:, 0].T, (search.offset * size + centre)[:, 0].T


def search(rows: np.ndarray, grid: Grid, importance: np.ndarray) -> QuantRows:
    """Quantizes float32 `[rows, taps, I]`, where an error counts by `importance[taps, I]`.

    No block is worse than with min/max.
    """
    plain, inputs = minmax(rows, grid), rows.shape[2]
    rows = rows / plain.coefficient[:, None, None]
    scale, offset = map(grid.stored, _best_grids(rows, grid, importance))
    steps = (rows - grid.spread(offset, inputs)) * grid.spread(reciprocal(scale), inputs)
    codes = grid.nearest_codes(steps)

    def error(*quantized: np.ndarray) -> np.ndarray:
        squares = np.square(grid.values(*quantized) - rows, dtype=np.float64) * importance
        return np.add.reduceat(squares, np.arange(0, inputs, grid.block_size), axis=2).sum(axis=1)

    better = error(codes, scale, offset) < error(*plain[:3])
    return QuantRows(
        np.where(grid.spread(better, inputs), codes, plain.codes),
        np.where(better, scale, plain.scale),
        np.where(better, offset, plain.offset),
        plain.coefficient,
    )

"""Rounding whose errors cancel over the mean input, so that a layer gains no bias.

After a ReLU every input is positive, and a row's rounding errors add up to a shift of its output channel at
every pixel. Rounding a few weights the other way removes that shift for almost nothing, if they lay near the
middle of two codes (SQuant, Guo et al. 2022).

Take the weights (0.1, 0.3, 0.45) in steps, and inputs of mean 1. All round to 0, so the output is 0.85 too
low. Rounding 0.45 up instead raises its squared error only from 0.20 to 0.30, and leaves the output 0.15 too
high. Neighbouring pixels are alike too, so the same is first done among the taps of each input channel.
"""

from typing import NamedTuple

import jax
import numpy as np

from mnnjax._compress.solvers.minmax import minmax
from mnnjax._ops.quant.grid import Grid, QuantRows, reciprocal

_TAP_CORRELATION = 0.5  # This is assumed between the pixels of one channel that a kernel covers.
_SHIFT_COST = 8  # Pooling averages noise away and keeps a shift, so a shift counts this many times.
_MOST_FLIPS = 96  # One sum needs few, since K errors add up to about √(K / 12) steps.


class InputMeans(NamedTuple):
    """The mean and the variance of each of a layer's input channels."""

    mean: np.ndarray | jax.Array
    variance: np.ndarray | jax.Array

    @classmethod
    def typical(cls, channels: int) -> "InputMeans":
        """Guesses them. Most inputs follow an activation, and so are positive on average."""
        return cls(np.full(channels, 0.5, np.float32), np.ones(channels, np.float32))


def _best_flips(total: np.ndarray, change: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """Picks, greedily, the entries of each row that minimise `(total + sum(change))² + sum(cost)`.

    To *flip* a weight is to round it the other way. That adds `change` to its row's total error, at a `cost`
    in squared error.
    """
    total = total[..., None]
    helps = (change * total < 0) & (np.abs(change) < 2 * np.abs(total))
    price = np.divide(cost, np.abs(change), out=np.full_like(cost, np.inf), where=helps)
    order = np.argsort(price)[..., :_MOST_FLIPS]
    change, cost, helps = (np.take_along_axis(array, order, -1) for array in (change, cost, helps))
    losses = np.where(helps, np.square(total + change.cumsum(-1)) + cost.cumsum(-1), np.inf)
    count = np.concatenate([np.square(total), losses], -1).argmin(-1)
    flips = np.zeros(price.shape, bool)
    np.put_along_axis(flips, order, np.arange(order.shape[-1]) < count[..., None], -1)
    return flips


def balanced(rows: np.ndarray, grid: Grid, means: InputMeans) -> QuantRows:
    """Quantizes float32 `[rows, taps, I]` symmetrically in one block. The means are `[rows, 1, I]`.

    A weight that lies on a code, as a pruned one does, stays there.
    """
    nearest, (count, taps, _) = minmax(rows, grid), rows.shape
    steps = (rows * reciprocal(nearest.scale)[..., None]).clip(grid.lowest, grid.highest)
    error = nearest.codes - steps

    # First balance the taps of each input channel.
    correlation = _TAP_CORRELATION if taps > 1 else 0.0
    if correlation:
        by_channel = np.ascontiguousarray(error.swapaxes(1, 2))
        cost = (1 - correlation) / correlation * (1 - 2 * np.abs(by_channel))
        error -= np.sign(error) * _best_flips(by_channel.sum(-1), -np.sign(by_channel), cost).swapaxes(1, 2)

    # Then balance each whole row. Its inputs are normalized, so that no square overflows.
    direction = -np.sign(error)
    cost = 1 + 2 * direction * ((1 - correlation) * error + correlation * error.sum(axis=1, keepdims=True))
    unit = reciprocal(np.maximum(np.abs(means.mean), np.sqrt(means.variance)).max(axis=2, keepdims=True))
    cost *= means.variance * unit * unit / _SHIFT_COST
    mean = means.mean * unit
    shift, change = (error * mean).sum(axis=(1, 2)), (direction * mean).reshape(count, -1)
    flips = _best_flips(shift, change, cost.reshape(count, -1))
    codes = np.rint(steps + error + direction * flips.reshape(rows.shape))
    return nearest._replace(codes=codes.astype(np.int8))

"""Rounding whose errors cancel within each kernel and each block (SQuant, Guo et al. 2022).

A convolution's inputs share a positive mean, and neighbouring pixels are alike, so the sum of a kernel's
errors matters more than any one of them. Take the weights (0.1, 0.3, 0.45), in steps. Rounding each to its
nearest code loses their sum of 0.85. Here the sum is rounded first, to 1, and the weight with the largest
fraction goes up: (0, 0, 1). In that way a block's sum is shared among its kernels, and a kernel's among its
taps.

Before that, a grid with an offset slides to where it fits its block best. That matters most where many
weights are alike, as those near zero are.

Fractions are summed and ranked as integers, so the host and a training step under jit find the same codes.
"""

from typing import Any

from mnnjax._ops.quant.grid import Grid
from mnnjax._weight_spec import ArrayT

_ONE = 256  # A whole step, in fixed point.
SLIDES = 16  # The places within one step where a grid is tried.


def check_even_grid(op: str, grid: Grid) -> None:
    if grid.levels:
        raise ValueError(
            f'{op}: method="squant" needs evenly spaced codes, but got levels={grid.levels!r}. Use '
            'method="minmax".'
        )


def best_slides(steps: ArrayT, block_size: int) -> ArrayT:
    """Returns how far to move the grid of each block of `[rows, taps, I]`, in units of 1 / SLIDES steps."""
    xp: Any = steps.__array_namespace__()
    slides = xp.arange(SLIDES, dtype=xp.int32)
    misses = _centred(xp.round(steps * SLIDES).astype(xp.int32)[..., None] - slides)
    errors = xp.pad(xp.square(misses).sum(axis=1), ((0, 0), (0, -steps.shape[2] % block_size), (0, 0)))
    best = errors.reshape(len(steps), -1, block_size, SLIDES).sum(axis=2).argmin(axis=2)
    return _centred(best).astype(xp.float32)


def _centred(distance: Any) -> Any:
    """Returns the distance from the nearest whole step."""
    return (distance + SLIDES // 2) % SLIDES - SLIDES // 2


def _largest(values: Any, count: Any) -> Any:
    """Marks the `count[..., 1]` largest integers along the last axis. Among equals, the last go first."""
    xp, size = values.__array_namespace__(), values.shape[-1]
    keys = values * size + xp.arange(size, dtype=values.dtype)
    least = xp.take_along_axis(xp.sort(keys, axis=-1), xp.minimum(size - count, size - 1), axis=-1)
    return (keys >= least) & (count > 0)


def cancelling_codes(steps: ArrayT, block_size: int) -> ArrayT:
    """Rounds each of `[rows, taps, I]` up or down, as floats. A whole number, such as a zero, stays."""
    xp: Any = steps.__array_namespace__()
    (rows, _, inputs), below = steps.shape, xp.floor(steps)
    fractions = xp.round((steps - below) * _ONE).astype(xp.int32).swapaxes(1, 2)
    sums = xp.pad(fractions.sum(axis=2), ((0, 0), (0, -inputs % block_size))).reshape(rows, -1, block_size)
    whole, left = xp.divmod(sums, _ONE)
    raised = whole + _largest(left, (left.sum(axis=2, keepdims=True) + _ONE // 2) // _ONE)
    return below + _largest(fractions, raised.reshape(rows, -1, 1)[:, :inputs]).swapaxes(1, 2)

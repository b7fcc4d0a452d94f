"""Moves a weight to make up for the errors that reach it from the compressed layers before it.

A layer gets z where the float model has x, so its output misses by m = W (x - z). With H the mean of z zᵀ
and G that of m zᵀ, the change that cancels most of the miss is G (H + damping)⁻¹, as in QEP, GPTAQ and
Qronos. The damping, and the share alpha of the change that is taken, are those that do best on inputs
that the change was not fitted to.
"""

from typing import NamedTuple

import numpy as np

from mnnjax._compress.solvers.moment import cholesky, correlation, importance

_DAMPINGS = (0.04, 0.2, 1.0)
_MOST_GAIN = 1.5  # a channel that needs more has little of its signal left


class Sums(NamedTuple):
    """Over some of a layer's unfolded inputs."""

    moment: np.ndarray  # of z zᵀ, [groups, K, K]
    miss: np.ndarray  # of m zᵀ, [groups, O / groups, K]


def _regress(sums: Sums, damping: float) -> np.ndarray:
    import scipy.linalg

    change = np.empty_like(sums.miss)
    for group, (moment, miss) in enumerate(zip(*sums, strict=True)):
        size = np.sqrt(importance(moment, damping) * (1 + damping)).astype(np.float32)
        lower = cholesky("compress", correlation(moment, damping)[1])
        change[group] = scipy.linalg.cho_solve((lower, True), (miss / size).T, check_finite=False).T / size
    return change


def _best_share(change: np.ndarray, held_back: Sums) -> tuple[float, float]:
    """The most that the sum of |m - alpha change z|², a parabola, falls by, and that alpha from 0 to 1."""
    slope = np.einsum("gok,gok->", change, held_back.miss, dtype=np.float64)
    curvature = np.einsum("gok,gok->", change @ held_back.moment, change, dtype=np.float64)
    if not (slope > 0 and 0 < curvature < np.inf):
        return 0.0, 0.0
    share = min(slope / curvature, 1.0)
    return share * (2 * slope - share * curvature), share


def corrected(matrix: np.ndarray, fitted: Sums, held_back: Sums) -> np.ndarray:
    """Float32 `[groups, O / groups, K]`, moved. Zeros stay, since the weight may have been pruned."""
    if not fitted.miss.any():
        return matrix
    is_free = matrix != 0
    _, share, damping = max(
        (*_best_share(_regress(fitted, damping) * is_free, held_back), damping) for damping in _DAMPINGS
    )
    if not share:
        return matrix
    return matrix + np.float32(share) * is_free * _regress(Sums(*map(np.add, fitted, held_back)), damping)


def as_loud_as(matrix: np.ndarray, pruned: np.ndarray, moment: np.ndarray) -> np.ndarray:
    """`pruned`, with each row scaled to the mean square output of that of `matrix`.

    A least-squares fit is quieter than what it fits, and from layer to layer that compounds. Undoing it
    costs the layer a little, and gains the model more.
    """
    largest, unit = np.abs(matrix).max() or 1, moment / (moment.max() or 1)  # so that no square overflows
    wanted, left = (
        np.einsum("gok,gok->go", rows @ unit, rows) for rows in (matrix / largest, pruned / largest)
    )
    ratio = np.divide(wanted, left, out=np.ones_like(left), where=left > 0)
    return pruned * np.sqrt(ratio.clip(1, _MOST_GAIN**2))[..., None]

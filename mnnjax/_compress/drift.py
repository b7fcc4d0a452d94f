"""Moves a weight to make up for the errors that reach it from the compressed layers before it.

A layer gets z where the float model has x, so its output misses by m = W (x - z). With H the mean of z zᵀ
and G that of m zᵀ, the change that cancels most of the miss is G (H + damping)⁻¹, as in QEP, GPTAQ and
Qronos. Only a share alpha of it is taken: the one that does best on inputs that it was not fitted to.
"""

from typing import NamedTuple

import numpy as np

from mnnjax._compress.moment import cholesky, correlation, importance

_DAMPING = 0.05


class Sums(NamedTuple):
    """Over some of a layer's unfolded inputs."""

    moment: np.ndarray  # of z zᵀ, [groups, K, K]
    miss: np.ndarray  # of m zᵀ, [groups, O / groups, K]


def _regress(sums: Sums) -> np.ndarray:
    import scipy.linalg

    change = np.empty_like(sums.miss)
    for group, (moment, miss) in enumerate(zip(*sums, strict=True)):
        size = np.sqrt(importance(moment, _DAMPING) * (1 + _DAMPING)).astype(np.float32)
        lower = cholesky("compress", correlation(moment, _DAMPING)[1])
        change[group] = scipy.linalg.cho_solve((lower, True), (miss / size).T, check_finite=False).T / size
    return change


def best_share(change: np.ndarray, held_back: Sums) -> float:
    """The alpha from 0 to 1 with the least sum of |m - alpha change z|², which is a parabola."""
    slope = np.einsum("gok,gok->", change, held_back.miss, dtype=np.float64)
    curvature = np.einsum("gok,gok->", change @ held_back.moment, change, dtype=np.float64)
    return float(np.clip(slope / curvature, 0, 1)) if 0 < curvature < np.inf else 0.0


def corrected(matrix: np.ndarray, fitted: Sums, held_back: Sums) -> np.ndarray:
    """Float32 `[groups, O / groups, K]`, moved. Zeros stay, since the weight may have been pruned."""
    is_free = matrix != 0
    share = best_share(_regress(fitted) * is_free, held_back)
    if not share:
        return matrix
    return matrix + np.float32(share) * is_free * _regress(Sums(*map(np.add, fitted, held_back)))

"""Moves a weight to make up for the errors that reach it from the compressed layers before it.

A layer gets z where the float model has x, so its output misses by m = W (x - z). With H the mean of z zᵀ
and G that of m zᵀ, the change that cancels most of the miss is G (H + damping)⁻¹, as in QEP, GPTAQ and
Qronos. The damping, and the share alpha of the change that is taken, are those that do best on inputs
that the change was not fitted to.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mnnjax._compress.solvers.moment import cholesky, correlation, importance
from mnnjax._weight_spec import WeightSpec

_DAMPINGS = (0.04, 0.2, 1.0)
_MOST_GAIN = 1.5  # a channel that needs more has little of its signal left


class InputSums(NamedTuple):
    """Two sums over some of a layer's unfolded inputs."""

    moment: np.ndarray  # of z zᵀ, [groups, K, K]
    cross: np.ndarray  # of m zᵀ, [groups, O / groups, K]


def to_rows(spec: WeightSpec, weight: Any) -> np.ndarray:
    """Returns a weight as float32 `[groups, O / groups, K]`."""
    matrix = spec.to_matrix(np.asarray(weight)).astype(np.float32, copy=False)
    return matrix.reshape(spec.groups, -1, spec.depth)


def from_rows(spec: WeightSpec, rows: np.ndarray, dtype: Any) -> np.ndarray:
    """Undoes `to_rows`, clipping what `dtype` cannot hold."""
    limit = np.float32(min(float(jnp.finfo(dtype).max), float(np.finfo(np.float32).max)))
    return spec.from_matrix(rows.clip(-limit, limit).astype(dtype))


def _regress(sums: InputSums, damping: float) -> np.ndarray:
    import scipy.linalg

    change = np.empty_like(sums.cross)
    for group, (moment, cross) in enumerate(zip(*sums, strict=True)):
        size = np.sqrt(importance(moment, damping) * (1 + damping)).astype(np.float32)
        lower = cholesky("compress", correlation(moment, damping)[1])
        change[group] = scipy.linalg.cho_solve((lower, True), (cross / size).T, check_finite=False).T / size
    return change


def _best_share(change: np.ndarray, held_back: InputSums) -> tuple[float, float]:
    """Returns the most that the sum of |m - alpha change z|² falls by, and that alpha, from 0 to 1."""
    slope = np.einsum("gok,gok->", change, held_back.cross, dtype=np.float64)
    curvature = np.einsum("gok,gok->", change @ held_back.moment, change, dtype=np.float64)
    if not (slope > 0 and 0 < curvature < np.inf):
        return 0.0, 0.0
    share = min(slope / curvature, 1.0)
    return share * (2 * slope - share * curvature), share


def corrected(matrix: np.ndarray, fitted: InputSums, held_back: InputSums) -> np.ndarray:
    """Returns the rows of a weight, moved. Zeros stay, since the weight may have been pruned."""
    if not fitted.cross.any():
        return matrix
    is_free = matrix != 0
    _, share, damping = max(
        (*_best_share(_regress(fitted, damping) * is_free, held_back), damping) for damping in _DAMPINGS
    )
    if not share:
        return matrix
    return matrix + np.float32(share) * is_free * _regress(
        InputSums(*map(np.add, fitted, held_back)), damping
    )


def match_output_power(matrix: np.ndarray, pruned: np.ndarray, moment: np.ndarray) -> np.ndarray:
    """Returns `pruned`, with each row scaled to the mean square output of that of `matrix`.

    A least-squares fit has less power than what it fits, and from layer to layer that compounds. Undoing
    it costs the layer a little, and gains the model more.
    """
    largest, unit = np.abs(matrix).max() or 1, moment / (moment.max() or 1)  # so that no square overflows
    wanted, left = (
        np.einsum("gok,gok->go", rows @ unit, rows) for rows in (matrix / largest, pruned / largest)
    )
    ratio = np.divide(wanted, left, out=np.ones_like(left), where=left > 0)
    return pruned * np.sqrt(ratio.clip(1, _MOST_GAIN**2))[..., None]

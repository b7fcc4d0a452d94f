"""Moves a weight to make up for the errors that reach it from the compressed layers before it.

A layer gets z where the float model has x, so its output misses by m = W (x - z). With H the mean of z zᵀ
and G that of m zᵀ, the change that cancels most of the miss is G (H + damping)⁻¹, as in QEP, GPTAQ and
Qronos. The damping, and the share alpha of the change that is taken, are those that do best on inputs
that the change was not fitted to.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.solvers.device import exact_jit
from mnnjax._compress.solvers.moment import cholesky, input_sizes
from mnnjax._weight_spec import WeightSpec

_DAMPINGS = (0.04, 0.2, 1.0)
_MOST_GAIN = 1.5  # a channel that needs more has little of its signal left


class InputSums(NamedTuple):
    """Two sums over some of a layer's unfolded inputs."""

    moment: jax.Array  # of z zᵀ, [groups, K, K]
    cross: jax.Array  # of m zᵀ, [groups, O / groups, K]


def to_rows(spec: WeightSpec, weight: Any) -> np.ndarray:
    """Returns a weight as float32 `[groups, O / groups, K]`."""
    matrix = spec.to_matrix(np.asarray(weight)).astype(np.float32, copy=False)
    return matrix.reshape(spec.groups, -1, spec.depth)


def from_rows(spec: WeightSpec, rows: np.ndarray, dtype: Any) -> np.ndarray:
    """Undoes `to_rows`, clipping what `dtype` cannot hold."""
    limit = np.float32(min(float(jnp.finfo(dtype).max), float(np.finfo(np.float32).max)))
    if max(rows.max(), -rows.min()) > limit:
        rows = rows.clip(-limit, limit)
    return spec.from_matrix(rows.astype(dtype, copy=False))


@exact_jit
def _regress(lower: jax.Array, sizes: jax.Array, cross: jax.Array, matrix: jax.Array) -> jax.Array:
    """Returns G H⁻¹ where `matrix` is not zero. H is `lower` times its transpose, scaled by `sizes`."""
    solve = functools.partial(jax.lax.linalg.triangular_solve, lower, left_side=False, lower=True)
    return solve(solve(cross / sizes[:, None], transpose_a=True)) / sizes[:, None] * (matrix != 0)


@exact_jit
def _slopes_and_curvatures(change: jax.Array, held_back: InputSums) -> jax.Array:
    return (jnp.stack([held_back.cross, change @ held_back.moment]) * change).sum(axis=-1)


def _best_share(change: jax.Array, held_back: InputSums) -> tuple[float, float]:
    """Returns the most that the sum of |m - alpha change z|² falls by, and that alpha, from 0 to 1."""
    slope, curvature = np.asarray(_slopes_and_curvatures(change, held_back), np.float64).sum(axis=(1, 2))
    if not (slope > 0 and 0 < curvature < np.inf):
        return 0.0, 0.0
    share = min(slope / curvature, 1.0)
    return share * (2 * slope - share * curvature), share


@exact_jit
def _of_outputs(matrix: jax.Array, cross: jax.Array) -> jax.Array:
    return matrix @ cross


@exact_jit
def _added(first: InputSums, second: InputSums) -> InputSums:
    return jax.tree.map(jnp.add, first, second)


@exact_jit
def _moved(matrix: jax.Array, change: jax.Array, share: float) -> jax.Array:
    return matrix + share * change


def _change(sums: InputSums, damping: float, matrix: jax.Array) -> jax.Array:
    sizes = input_sizes(sums.moment, damping)
    lower, _ = cholesky("compress", sums.moment, sizes, damping)
    return _regress(lower, sizes * np.float32((1 + damping) ** 0.5), sums.cross, matrix)


def corrected(
    matrix: jax.Array, fitted: InputSums, held_back: InputSums, *, of_inputs: bool = False
) -> jax.Array:
    """Returns the rows of a weight, moved. Zeros stay, since the weight may have been pruned.

    With `of_inputs`, the cross terms are those of x - z, and have yet to be multiplied by the weight.
    """
    if of_inputs:
        fitted, held_back = (InputSums(h, _of_outputs(matrix, cross)) for h, cross in (fitted, held_back))
    _, share, damping = max(
        (*_best_share(_change(fitted, damping, matrix), held_back), damping) for damping in _DAMPINGS
    )
    if not share:
        return matrix
    return _moved(matrix, _change(_added(fitted, held_back), damping, matrix), np.float32(share))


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

"""Pruning that moves the kept weights to make up for the removed ones.

It minimises SparseGPT's objective, the error of the layer's output on the calibration inputs, by the
alternating direction method of multipliers. That takes only matrix products, and compares the blocks
of the whole layer with each other, again and again as the weights move.
"""

import numpy as np

from mnnjax._compress.solvers.moment import cholesky, correlation
from mnnjax._compress.solvers.ranking import keep_strongest
from mnnjax._ops.sparse.blocks import from_blocks, to_blocks

_DAMPING = 0.05
_PULL = 1.0  # how hard the free solution is drawn to the sparse one; the moment's diagonal is 1
_PRUNING_STEPS = 12
_SETTLING_STEPS = 4  # with the pattern fixed


def _step_matrix(op: str, unit: np.ndarray) -> np.ndarray:
    """Returns pull * (H + pull)⁻¹, overwriting H."""
    import scipy.linalg

    cholesky(op, unit)
    np.fill_diagonal(unit, 1 + _PULL)
    lower, _ = scipy.linalg.lapack.spotri(cholesky(op, unit), lower=True, overwrite_c=True)
    lower *= _PULL
    return lower + np.tril(lower, -1).T


def reconstruct(
    op: str, matrix: np.ndarray, moment: np.ndarray, block_oc: int, sparsity: float
) -> np.ndarray:
    """Returns float32 `[O, taps, I]` with the share `sparsity` of its blocks zero."""
    groups, depth = moment.shape[:2]
    sizes, steps = np.empty((groups, 1, depth), np.float32), np.empty_like(moment)
    for group in range(groups):
        sizes[group], unit = correlation(moment[group], _DAMPING)
        steps[group] = _step_matrix(op, unit)
    group_sizes = np.sqrt(np.diagonal(moment, axis1=1, axis2=2).max(axis=1))
    sizes *= np.maximum(group_sizes / (group_sizes.max() or 1), 1e-3)[:, None, None]  # so that groups compare

    blocks = to_blocks(matrix.astype(np.float32), groups, block_oc)
    largest = np.abs(blocks).max() or np.float32(1)
    dense = blocks.reshape(groups, -1, depth) / largest * sizes
    already_empty = ~blocks.any(axis=1)
    sparse, debt = dense, np.zeros_like(dense)
    for step in range(1, _PRUNING_STEPS + _SETTLING_STEPS + 1):
        free = dense + (sparse - debt - dense) @ steps if step > 1 else dense
        wanted = (free + debt).reshape(blocks.shape)
        if step <= _PRUNING_STEPS:
            saliency = np.where(already_empty, -1, np.einsum("bok,bok->bk", wanted, wanted))
            keep = (
                keep_strongest(saliency, sparsity * (1 - (1 - step / _PRUNING_STEPS) ** 3)) & ~already_empty
            )
        sparse = np.where(keep[:, None], wanted, 0).reshape(dense.shape)
        debt = wanted.reshape(dense.shape) - sparse
    blocks = np.where(keep[:, None], blocks + ((sparse - dense) / sizes * largest).reshape(blocks.shape), 0)
    return from_blocks(blocks, groups, matrix.shape)

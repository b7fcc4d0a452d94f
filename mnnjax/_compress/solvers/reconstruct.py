"""Pruning that moves the kept weights to make up for the removed ones.

It minimises SparseGPT's objective, the error of the layer's output on the calibration inputs, by the
alternating direction method of multipliers. That takes only matrix products, and compares the blocks
of the whole layer with each other, again and again as the weights move.
"""

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.solvers.device import exact_jit
from mnnjax._compress.solvers.moment import cholesky, input_sizes
from mnnjax._compress.solvers.ranking import keep_strongest
from mnnjax._ops.sparse.blocks import from_blocks, to_blocks

_DAMPING = 0.05
_PULL = 1.0  # how hard the free solution is drawn to the sparse one; the moment's diagonal is 1
_PRUNING_STEPS = 12
_SETTLING_STEPS = 4  # with the pattern fixed


@exact_jit
def _inverse(lower: jax.Array) -> jax.Array:
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return jax.scipy.linalg.cho_solve((lower, True), identity)


def _step_matrices(op: str, moment: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns pull * (C + pull)⁻¹ for each group's correlation C."""
    cholesky(op, moment, sizes, _DAMPING)  # With the pull added, an indefinite moment could pass.
    # C + pull is 1 + pull times a correlation that is damped more.
    lower, _ = cholesky(op, moment, sizes, (1 + _DAMPING) * (1 + _PULL) - 1)
    return np.asarray(_inverse(lower)) * np.float32(_PULL / (1 + _PULL))


def reconstruct(
    op: str, matrix: np.ndarray, moment: np.ndarray, block_oc: int, sparsity: float
) -> np.ndarray:
    """Returns float32 `[O, taps, I]` with the share `sparsity` of its blocks zero."""
    groups, depth = moment.shape[:2]
    sizes = input_sizes(moment, _DAMPING)
    steps, sizes = _step_matrices(op, moment, sizes), (sizes / sizes.max(axis=1, keepdims=True))[:, None]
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

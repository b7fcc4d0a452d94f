"""Pruning in the blocks that the sparse kernels skip."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.blocks import check_block_oc, from_blocks, to_blocks
from mnnjax._ops.weight_spec import host_matrix


def prune(
    weight: Any,
    sparsity: float,
    *,
    layout: str | None = None,
    groups: int = 1,
    block_oc: int = 4,
    method: str = "magnitude",
    input_moment: Any = None,
) -> jax.Array:
    """Returns `weight` with the share `sparsity` of its blocks set to zero."""
    spec, matrix = host_matrix("prune", weight, layout, groups)
    if not 0 <= sparsity <= 1:
        raise ValueError(f"prune: sparsity={sparsity!r} must be from 0 to 1. For 90%, pass 0.9.")
    if method != "magnitude":
        raise ValueError(f'prune: method={method!r} must be "magnitude".')
    blocks = to_blocks(matrix, groups, check_block_oc("prune", block_oc))
    energy = np.square(blocks, dtype=np.float64).sum(axis=1)
    keep = np.ones(energy.size, bool)
    keep[np.argsort(energy, axis=None, kind="stable")[: round(sparsity * energy.size)]] = False
    blocks = np.where(keep.reshape(energy.shape)[:, None], blocks, blocks.dtype.type(0))
    return jnp.asarray(spec.from_matrix(from_blocks(blocks, groups, spec.matrix_shape)))

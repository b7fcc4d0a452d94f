"""The blocks that pruning removes and that the sparse kernels skip."""

from typing import Any

import numpy as np

from mnnjax._weight_spec import ArrayT

BLOCK_HEIGHTS = (1, 2, 4, 8)


def check_block_oc(op: str, block_oc: Any) -> int:
    is_integer = isinstance(block_oc, int | np.integer) and not isinstance(block_oc, bool)
    if not is_integer or block_oc not in BLOCK_HEIGHTS:
        raise ValueError(f"{op}: block_oc={block_oc!r} must be 1, 2, 4 or 8.")
    return int(block_oc)


def to_blocks(matrix: ArrayT, groups: int, block_oc: int) -> ArrayT:
    """Reorders `[O, taps, I]` as `[bands, block_oc, K]`, padding each group's last band with zeros."""
    rows = matrix.reshape(groups, len(matrix) // groups, -1)
    rows = rows.__array_namespace__().pad(rows, ((0, 0), (0, -rows.shape[1] % block_oc), (0, 0)))
    return rows.reshape(-1, block_oc, rows.shape[2])


def from_blocks(blocks: ArrayT, groups: int, shape: tuple[int, ...]) -> ArrayT:
    """The inverse of `to_blocks`, for a matrix of `shape`."""
    return blocks.reshape(groups, -1, blocks.shape[2])[:, : shape[0] // groups].reshape(shape)

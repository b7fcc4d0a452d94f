"""The blocks that pruning removes and that the sparse kernels skip."""

from typing import Any

import numpy as np

BLOCK_HEIGHTS = (1, 2, 4, 8)


def check_block_oc(op: str, block_oc: Any) -> int:
    if isinstance(block_oc, bool) or block_oc not in BLOCK_HEIGHTS:
        raise ValueError(f"{op}: block_oc={block_oc!r} must be 1, 2, 4 or 8.")
    return int(block_oc)


def to_blocks(matrix: np.ndarray, groups: int, block_oc: int) -> np.ndarray:
    """Reorders `[O, taps, I]` as `[bands, block_oc, K]`, padding each group's last band with zeros."""
    rows = matrix.reshape(groups, len(matrix) // groups, -1)
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % block_oc), (0, 0)))
    return rows.reshape(-1, block_oc, rows.shape[2])


def from_blocks(blocks: np.ndarray, groups: int, shape: tuple[int, int, int]) -> np.ndarray:
    """The inverse of `to_blocks`, for a matrix of `shape`."""
    return blocks.reshape(groups, -1, blocks.shape[2])[:, : shape[0] // groups].reshape(shape)

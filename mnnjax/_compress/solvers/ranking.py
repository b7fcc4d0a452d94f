"""Chooses the blocks that pruning keeps, on the host or under jit."""

from typing import Any

from mnnjax._weight_spec import ArrayT


def keep_strongest(energy: ArrayT, sparsity: Any) -> ArrayT:
    """A mask without the weakest share `sparsity` of `energy`. Among equals, the first go first."""
    xp: Any = energy.__array_namespace__()
    flat = energy.ravel()
    count = round(sparsity * flat.size) if isinstance(sparsity, float) else xp.round(sparsity * flat.size)
    threshold = xp.sort(flat)[xp.clip(xp.asarray(count, int) - 1, 0, flat.size - 1)]
    weaker, tied = flat < threshold, flat == threshold
    return ~(weaker | (tied & (xp.cumsum(tied) <= count - weaker.sum()))).reshape(energy.shape)

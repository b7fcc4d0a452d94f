"""Chooses the blocks that pruning keeps, on the host or under jit."""

from typing import Any

from mnnjax._weight_spec import ArrayT


def keep_strongest(saliency: ArrayT, sparsity: Any) -> ArrayT:
    """Returns a mask without the share `sparsity` of least `saliency`. Among equals, the first go first."""
    xp: Any = saliency.__array_namespace__()
    flat = saliency.ravel()
    count = round(sparsity * flat.size) if isinstance(sparsity, float) else xp.round(sparsity * flat.size)
    # Floats from zero up have the order of their bits, and XLA sorts integers five times as fast.
    ranked = xp.sort(flat.view(f"int{8 * flat.itemsize}")).view(flat.dtype)
    threshold = ranked[xp.clip(xp.asarray(count, int) - 1, 0, flat.size - 1)]
    weaker, tied = flat < threshold, flat == threshold
    return ~(weaker | (tied & (xp.cumsum(tied) <= count - weaker.sum()))).reshape(saliency.shape)

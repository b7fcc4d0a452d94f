"""Pruning in the blocks that the sparse kernels skip."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.solvers.moment import host_moment, importance, missing_moment
from mnnjax._compress.solvers.ranking import keep_strongest
from mnnjax._compress.solvers.reconstruct import reconstruct
from mnnjax._ops.sparse.blocks import check_block_oc, from_blocks, to_blocks
from mnnjax._weight_spec import ArrayT, WeightSpec, host_matrix, make_spec

KeyT = TypeVar("KeyT", bound=Hashable)

METHODS = ("magnitude", "weighted", "reconstruct")
_CURVE_POINTS = 2048  # scores that `global_sparsities` keeps of each layer


def check_sparsity(op: str, sparsity: Any) -> float:
    if isinstance(sparsity, jax.core.Tracer):
        raise ValueError(f"{op}: sparsity is traced, but its value is needed. Under jit, use prune_mask.")
    is_number = np.ndim(sparsity) == 0 and np.asarray(sparsity).dtype.kind in "fiu"
    if not is_number or not 0 <= sparsity <= 1:
        raise ValueError(f"{op}: sparsity={sparsity!r} must be a number from 0 to 1. For 90%, pass 0.9.")
    return float(sparsity)


def _moment_for(op: str, spec: WeightSpec, method: str, input_moment: Any) -> np.ndarray | None:
    """Checks a method and its moment, and returns the moment if the method uses it."""
    if method not in METHODS:
        raise ValueError(f'{op}: method={method!r} must be "magnitude", "weighted" or "reconstruct".')
    if input_moment is None:
        if method != "magnitude":
            raise missing_moment(op, method, "magnitude")
        return None
    moment = host_moment(op, input_moment, spec.groups, spec.depth)
    return None if method == "magnitude" else moment


def _block_saliency(matrix: ArrayT, groups: int, block_oc: int, moment: np.ndarray | None) -> ArrayT:
    """Returns each block's sum of squares times its input's, as `[bands, K]` in arbitrary units."""
    xp: Any = matrix.__array_namespace__()
    blocks = to_blocks(matrix.astype(np.float32), groups, block_oc)
    blocks = blocks * xp.ldexp(np.float32(1), xp.clip(-xp.frexp(xp.abs(blocks).max())[1], -120, 120))
    saliency = xp.square(blocks).sum(axis=1)
    if moment is None:
        return saliency
    inputs = np.stack([importance(group) for group in moment])
    return saliency * np.repeat(inputs / inputs.max(), len(saliency) // groups, axis=0).astype(np.float32)


def _mask(matrix: ArrayT, groups: int, sparsity: Any, block_oc: int, moment: np.ndarray | None) -> ArrayT:
    keep = keep_strongest(_block_saliency(matrix, groups, block_oc, moment), sparsity)
    return from_blocks(keep[:, None].repeat(block_oc, axis=1), groups, matrix.shape)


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
    """Returns `weight` with a share of its blocks set to zero, ready for `pack_sparse`.

    A block is one input position of `block_oc` neighbouring output channels. Blocks that are zero
    already count towards `sparsity`, and stay zero.

    Args:
        weight: A convolution kernel or a matrix.
        sparsity: The share of blocks to remove, from 0 to 1.
        layout: The weight's axes. The default follows the rank: "IO", "WIO" or "HWIO".
        groups: The number of channel groups.
        block_oc: Output channels in a block: 1, 2, 4 or 8. Taller blocks run faster and lose more.
        method: "magnitude" removes the blocks with the least sum of squares. "weighted" multiplies
            that by the mean square of the block's input. "reconstruct" also changes the kept weights,
            so that the layer's output changes least.
        input_moment: The `[K, K]` mean of `x xᵀ` over the layer's unfolded inputs, as `calibrate`
            gives it; `[groups, K, K]` with groups. "weighted" and "reconstruct" need it.

    Example:
        >>> prune(np.array([[1, 1, 4, 4], [2, 2, 3, 3]], np.float32), 0.5, block_oc=2)
        Array([[0., 0., 4., 4.],
               [0., 0., 3., 3.]], dtype=float32)
    """
    op = "prune"
    spec, matrix = host_matrix(op, weight, layout, groups)
    sparsity, block_oc = check_sparsity(op, sparsity), check_block_oc(op, block_oc)
    moment = _moment_for(op, spec, method, input_moment)
    if method == "reconstruct" and moment is not None:
        limit = float(jnp.finfo(matrix.dtype).max)
        moved = reconstruct(op, matrix, moment, block_oc, sparsity)
        pruned = (moved.clip(-limit, limit) if matrix.itemsize < 4 else moved).astype(matrix.dtype)
    else:
        pruned = np.where(
            _mask(matrix, spec.groups, sparsity, block_oc, moment), matrix, matrix.dtype.type(0)
        )
    return jnp.asarray(spec.from_matrix(pruned))


def prune_mask(
    weight: Any,
    sparsity: float | jax.Array,
    *,
    layout: str | None = None,
    groups: int = 1,
    block_oc: int = 4,
    method: str = "magnitude",
    input_moment: Any = None,
) -> jax.Array:
    """Returns a boolean array like `weight` that is True where `prune` would keep it.

    It works under `jit`, also with a traced `sparsity` such as an Optax schedule's, so a training
    step can prune gradually. A traced sparsity below 0 keeps all, and one above 1 keeps nothing.
    The arguments are those of `prune`, but `method` is "magnitude" or "weighted".

    Example:
        >>> prune_mask(np.array([[1, 1, 4, 4], [2, 2, 3, 3]], np.float32), 0.25, block_oc=2)
        Array([[False, False,  True,  True],
               [ True,  True,  True,  True]], dtype=bool)
    """
    op = "prune_mask"
    if method == "reconstruct":
        raise ValueError(
            f'{op}: method="reconstruct" also changes the kept weights, which a mask cannot. Use '
            '"weighted", or take `prune(...) != 0`.'
        )
    matrix: Any
    if isinstance(weight, jax.core.Tracer):
        spec = make_spec(op, weight.shape, weight.dtype, layout, groups)
        matrix = spec.to_matrix(jax.lax.stop_gradient(weight))
    else:
        spec, matrix = host_matrix(op, weight, layout, groups)
    if not isinstance(sparsity, jax.core.Tracer):
        sparsity = check_sparsity(op, sparsity)
    elif sparsity.ndim:
        raise ValueError(f"{op}: sparsity has shape {sparsity.shape}, but must be one number from 0 to 1.")
    else:
        matrix = jnp.asarray(matrix)
    moment = _moment_for(op, spec, method, input_moment)
    mask = _mask(matrix, spec.groups, sparsity, check_block_oc(op, block_oc), moment)
    return jnp.asarray(spec.from_matrix(mask))


def sorted_saliency(weight: Any, layout: str | None, groups: int, block_oc: int, moment: Any) -> np.ndarray:
    """Returns the saliency of each block, from the weakest up, in arbitrary units."""
    spec, matrix = host_matrix("prune", weight, layout, groups)
    moment = None if moment is None else host_moment("prune", moment, spec.groups, spec.depth)
    return np.sort(_block_saliency(matrix, spec.groups, block_oc, moment), axis=None).astype(np.float64)


def global_sparsities(
    weights: Mapping[KeyT, tuple[Any, str | None, int]],
    sparsity: float,
    *,
    block_oc: int = 4,
    moments: Mapping[KeyT, Any] | None = None,
) -> dict[KeyT, float]:
    """Shares one sparsity out over layers, and returns the sparsity to pass to `prune` for each.

    A block's score is its saliency over that of all the layer's blocks that are at least as strong
    (LAMP, Lee et al. 2021), and the lowest scores go. So a layer's scale, which a folded batch norm
    makes arbitrary, does not matter, and small layers keep more. One layer is in memory at a time.

    Args:
        weights: `(weight, layout, groups)` for each layer, under any key.
        sparsity: The share of all these weights to remove.
        block_oc: As for `prune`.
        moments: `input_moment` under the same keys, for the layers that are to be pruned with one.

    Example:
        >>> flat, steep = np.ones((8, 4)), np.logspace(0, 4, 32).reshape(8, 4)
        >>> global_sparsities({"flat": (flat, "IO", 1), "steep": (steep, "IO", 1)}, 0.5)
        {'flat': 0.125, 'steep': 0.875}
    """
    op = "prune"
    sparsity, block_oc = check_sparsity(op, sparsity), check_block_oc(op, block_oc)
    if not weights:
        return {}
    scores, counts, owners = [], [], []  # of runs of blocks, by rising score within a layer
    for index, (key, (weight, layout, groups)) in enumerate(weights.items()):
        saliency = sorted_saliency(weight, layout, groups, block_oc, (moments or {}).get(key))
        score = saliency / np.maximum(np.cumsum(saliency[::-1])[::-1], np.finfo(float).tiny)
        edges = np.linspace(0, saliency.size, min(saliency.size, _CURVE_POINTS) + 1).astype(int)
        scores.append(score[edges[1:] - 1])
        counts.append(np.diff(edges) * np.size(weight) / saliency.size)
        owners.append(np.full(len(edges) - 1, index))
    order = np.argsort(np.concatenate(scores), kind="stable")
    count, owner = np.concatenate(counts)[order], np.concatenate(owners)[order]
    removed = np.clip(sparsity * count.sum() - (np.cumsum(count) - count), 0, count)
    shares = np.bincount(owner, removed) / np.bincount(owner, count)
    return dict(zip(weights, shares.tolist(), strict=True))

"""Ops on arrays that are sharded over explicit mesh axes, outside `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec


def keeping_row_sharding(
    run: Callable[..., jax.Array], shape: tuple[int, ...], x: jax.Array, *others: Any
) -> jax.Array:
    """`run(x, *others)`, whose result of `shape` is sharded like the leading axes of `x` that it keeps.

    On explicit axes JAX refuses many of an op's reshapes, so inside `run` the axes are automatic.
    """
    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves((x, others))]
    sharded = next((sharding for sharding in shardings if any(sharding.spec)), None)
    if sharded is None:
        return run(x, *others)
    leading = zip(shardings[0].spec, x.shape, shape[:-1], strict=False)
    spec = PartitionSpec(*(axis if before == after else None for axis, before, after in leading))
    automatic = jax.sharding.auto_axes(
        run, axes=sharded.mesh.explicit_axes, out_sharding=sharded.update(spec=spec)
    )
    return automatic(x, *others)

"""Ops on arrays that are sharded over explicit mesh axes, outside `shard_map`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec


def on_automatic_axes(run: Callable[..., Any], shardings: Sequence[Any], specs: Any) -> Callable[..., Any]:
    """`run`, with results sharded as the tree `specs` says if any of `shardings` uses an explicit axis.

    On explicit axes JAX refuses many reshapes and sums of sharded arrays, so inside `run` XLA decides.
    """
    sharded = next((sharding for sharding in shardings if sharding and any(sharding.spec)), None)
    if sharded is None:
        return run
    out_sharding = jax.tree.map(lambda spec: sharded.update(spec=spec), specs)
    return jax.sharding.auto_axes(run, axes=sharded.mesh.explicit_axes, out_sharding=out_sharding)


def keeping_row_sharding(
    run: Callable[..., jax.Array], shape: tuple[int, ...], x: jax.Array, *others: Any
) -> jax.Array:
    """`run(x, *others)`, whose result of `shape` is sharded like the leading axes of `x` that it keeps."""
    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves((x, others))]
    leading = zip(shardings[0].spec, x.shape, shape[:-1], strict=False)
    spec = PartitionSpec(*(axis if before == after else None for axis, before, after in leading))
    return on_automatic_axes(run, shardings, spec)(x, *others)

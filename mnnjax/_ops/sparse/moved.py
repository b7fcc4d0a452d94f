"""Moves a sparse weight's blocks, in JAX, into the weight of another convolution. Nothing is unpacked.

The work follows the number of blocks, and the leaves keep their lengths, since those are static.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._ops.convolution.geometry import Pair
from mnnjax._ops.sparse.resource import SparseResource
from mnnjax._weight_spec import WeightSpec


def _starts(counts: jax.Array) -> jax.Array:
    return (jnp.cumsum(counts.ravel()) - counts.ravel()).reshape(counts.shape)


@jax.jit(static_argnums=(1, 2))
def with_taps(resource: SparseResource, kernel: Pair, taps: Sequence[int]) -> SparseResource:
    """The weight whose kernel has these of the stored taps. In a band, each tap's blocks are one run."""
    spec, blocks, band = resource.spec, len(resource.values), resource._bands()
    tap, channel = jnp.divmod(resource.data_offset_map, spec.group_inputs)
    runs = jnp.zeros((len(resource.nnz_map), spec.taps), jnp.int32).at[band, tap].add(1, mode="drop")
    new_tap = np.full(spec.taps, -1, np.int32)
    new_tap[list(taps)] = range(len(taps))
    kept = runs[:, taps]
    moves = jnp.where(new_tap >= 0, _starts(kept)[:, new_tap] - _starts(runs), blocks)
    place = jnp.arange(blocks) + moves.at[band, tap].get(mode="fill", fill_value=blocks)
    steps = jnp.asarray(new_tap)[tap] * spec.group_inputs + channel
    return dataclasses.replace(
        resource,
        spec=WeightSpec((*kernel, spec.group_inputs, spec.out_channels), "HWIO", groups=spec.groups),
        values=jnp.zeros_like(resource.values).at[place].set(resource.values, mode="drop"),
        nnz_map=kept.sum(axis=1, dtype=jnp.int32),
        data_offset_map=jnp.zeros_like(steps).at[place].set(steps, mode="drop"),
    )


@jax.jit
def with_channels_swapped(resource: SparseResource) -> SparseResource:
    """Swaps the inputs and outputs of a weight without groups.

    The result has floats in blocks of 1. Its inputs include the padding of the original's last band.
    """
    resource = resource._dequantized()
    spec, height, band = resource.spec, resource.block_oc, resource._bands()
    inputs = len(resource.nnz_map) * height
    tap, channel = jnp.divmod(resource.data_offset_map, spec.in_channels)
    channel = jnp.where(band < len(resource.nnz_map), channel, spec.in_channels)  # padding stays last
    order = jnp.argsort(channel * spec.taps + tap, stable=True)
    first_steps = jnp.where(channel < spec.in_channels, tap * inputs + band * height, 0)
    return SparseResource(
        spec=WeightSpec((*(1, 1, *spec.kernel)[-2:], inputs, spec.in_channels), "HWIO"),
        values=resource.values[order].reshape(-1, 1),
        nnz_map=jnp.zeros(spec.in_channels, jnp.int32).at[channel].add(height, mode="drop"),
        data_offset_map=(first_steps[order, None] + np.arange(height, dtype=np.int32)).ravel(),
        bias=None,
        block_oc=1,
    )

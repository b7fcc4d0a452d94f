"""Block-sparse weights: the kept blocks, and two maps that say where they lie."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._ops.byte_grid import check_range
from mnnjax._ops.resource import TILE, Leaf, Resource, ceil_div, pack_bias, resource_class, round_up
from mnnjax._ops.sparse.blocks import BLOCK_HEIGHTS, check_block_oc, to_blocks
from mnnjax._weight_spec import WeightSpec, host_matrix
from opencl_ffi.pinned import pinned_copy

HIGHEST_VALUE = 127  # the code of a channel's largest weight
# The kernel's time for one kept block, by its height. Taller blocks share the loads of the input.
_BLOCK_COST = dict(zip(BLOCK_HEIGHTS, (1.9, 2.5, 4.0, 7.9), strict=True))


@resource_class
class SparseResource(Resource):
    """A block-sparse weight from `pack_sparse`.

    The output channels of each group form *bands* of `block_oc`; leftover channels make a last
    band that is padded with zeros. A *block* is one reduction step k (in H, W, I order) of one
    band. Kept blocks are listed band by band, by rising k. Entries past `nnz_map.sum()` are padding.

    With `bits`, the values are integer codes, and one more leaf, `scale`, has each output channel's step.
    """

    LEAVES: ClassVar[dict[str, Leaf]] = {
        "values": Leaf(2),
        "nnz_map": Leaf(1, ("int32",)),
        "data_offset_map": Leaf(1, ("int32",)),
        "bias": Leaf(1),
    }

    values: jax.Array  # float32[blocks, block_oc]
    nnz_map: jax.Array  # int32[bands]: the number of blocks in each band
    data_offset_map: jax.Array  # int32[blocks]: each block's k, its row in the unfolded input
    block_oc: int

    @property
    def bits(self) -> int | None:
        """The bits of a value's code, or None if the values are floats."""
        return None

    @property
    def _group_bands(self) -> int:
        return ceil_div(self.spec.group_outputs, self.block_oc)

    def _leaf_shapes(self) -> dict[str, tuple[int, ...]]:
        blocks, bands = np.shape(self.values)[-2:-1], self.groups * self._group_bands
        return {"values": (*blocks, self.block_oc), "nnz_map": (bands,), "data_offset_map": blocks}

    def _bands(self) -> jax.Array:
        """Each block's band. Padding falls in the one after the last."""
        firsts = jnp.zeros(len(self.values), jnp.int32).at[jnp.cumsum(self.nnz_map)].add(1, mode="drop")
        return jnp.cumsum(firsts, dtype=jnp.int32)

    def _dequantized(self) -> "SparseResource":
        """Gives the same blocks with float values, differentiably."""
        return self

    def _matrix(self) -> jax.Array:
        return self._unscaled_matrix()

    def _unscaled_matrix(self) -> jax.Array:
        spec, band = self.spec, self._bands()
        blocks = jnp.zeros((len(self.nnz_map), spec.depth, self.block_oc), jnp.float32)
        blocks = blocks.at[band, self.data_offset_map].add(self.values.astype(jnp.float32), mode="drop")
        rows = blocks.swapaxes(1, 2).reshape(spec.groups, -1, spec.depth)
        return rows[:, : spec.group_outputs].reshape(spec.matrix_shape)

    def _canonical(self) -> dict[str, np.ndarray]:
        counts = np.asarray(self.nnz_map)
        return {
            "values": np.asarray(self.values)[: counts.sum()],
            "nnz_map": counts,
            "data_offset_map": np.asarray(self.data_offset_map)[: counts.sum()],
        }

    @classmethod
    def _from_canonical(cls, spec: WeightSpec, arrays: Mapping[str, np.ndarray], **options: Any) -> Self:
        blocks = max(1, len(arrays["values"]))  # neither OpenCL nor Orbax takes an empty array
        kind: Any = cls
        if options.pop("bits", None):
            kind = QuantizedSparseResource
            options["scale"] = _padded(arrays["scale"], round_up(spec.out_channels, TILE))
        return kind(
            spec=spec,
            values=_padded(arrays["values"], blocks),
            nnz_map=pinned_copy(arrays["nnz_map"]),
            data_offset_map=_padded(arrays["data_offset_map"], blocks),
            bias=pack_bias("pack_sparse", arrays.get("bias"), spec),
            **options,
        )

    def _shard(self, spec: WeightSpec, start: int) -> Self:
        channels = slice(start, start + spec.out_channels)
        arrays = _find_blocks(np.asarray(self._unscaled_matrix())[channels], spec.groups, self.block_oc)
        arrays["values"] = arrays["values"].astype(np.int8 if self.bits else np.float32)
        arrays |= {name: array[channels] for name, array in self._all_arrays().items() if name not in arrays}
        return self._from_canonical(spec, arrays, **self._options())

    @classmethod
    def _align(cls, resources: Sequence[Self]) -> Sequence[Self]:
        if any(resource.stack_shape for resource in resources):
            return resources
        blocks = max(len(resource.values) for resource in resources)
        return [
            dataclasses.replace(
                resource,
                values=_padded(resource.values, blocks),
                data_offset_map=_padded(resource.data_offset_map, blocks),
            )
            for resource in resources
        ]

    @property
    def _density(self) -> float:
        """The share of blocks that are stored, padding included: known while tracing."""
        return self.values.shape[-2] / (self.nnz_map.shape[-1] * self.spec.depth)

    def _details(self) -> list[str]:
        return [f"block_oc={self.block_oc}", f"{1 - self._density:.0%} of blocks empty"]


@resource_class
class QuantizedSparseResource(SparseResource):
    """A block-sparse weight of symmetric codes: `w[o, k] = code * scale[o]`.

    It is a pytree of its own kind, so that a float weight has no empty entry for `scale` in a raw checkpoint.
    """

    LEAVES: ClassVar[dict[str, Leaf]] = SparseResource.LEAVES | {
        "values": Leaf(2, ("int8",)),
        "scale": Leaf(1),
    }

    scale: jax.Array  # float32[O rounded up to TILE]

    @property
    def bits(self) -> int:
        return 8

    def _options(self) -> dict[str, Any]:
        return {"block_oc": self.block_oc, "bits": self.bits}

    def _leaf_shapes(self) -> dict[str, tuple[int, ...]]:
        return super()._leaf_shapes() | {"scale": (round_up(self.spec.out_channels, TILE),)}

    def _channel_scales(self) -> jax.Array:
        return jnp.asarray(self.scale, jnp.float32)[: self.spec.out_channels, None, None]

    def _dequantized(self) -> SparseResource:
        scales = to_blocks(self._channel_scales(), self.groups, self.block_oc)[:, :, 0]
        values = self.values * scales.at[self._bands()].get(mode="fill", fill_value=0)
        kept = {name: getattr(self, name) for name in ("spec", "nnz_map", "data_offset_map", "bias")}
        return SparseResource(values=values, block_oc=self.block_oc, **kept)

    def _matrix(self) -> jax.Array:
        return self._unscaled_matrix() * self._channel_scales()

    def _canonical(self) -> dict[str, np.ndarray]:
        return super()._canonical() | {"scale": np.asarray(self.scale)[: self.spec.out_channels]}

    def _details(self) -> list[str]:
        return [f"{self.bits} bits", *super()._details()]


def check_bits(op: str, bits: Any) -> int | None:
    if bits is not None and (not isinstance(bits, int | np.integer) or bits != 8):
        raise ValueError(f"{op}: bits={bits!r} must be 8, for a byte per kept value, or None for floats.")
    return None if bits is None else int(bits)


def _quantized(matrix: np.ndarray, arrays: Mapping[str, Any], groups: int) -> dict[str, np.ndarray]:
    """Gives the codes of the kept values, and the scales that put each channel's largest on the last code."""
    values = arrays["values"]
    scale = np.abs(matrix).max(axis=(1, 2)).astype(np.float32) / np.float32(HIGHEST_VALUE)
    steps = np.repeat(to_blocks(scale, groups, values.shape[1])[:, :, 0], arrays["nnz_map"], axis=0)
    codes = np.rint(values / np.where(steps > 0, steps, np.inf)).clip(-HIGHEST_VALUE, HIGHEST_VALUE)
    return {"values": codes.astype(np.int8), "scale": scale}


def _padded(array: Any, length: int) -> jax.Array:
    padding = [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1)
    if isinstance(array, jax.core.Tracer):
        return jnp.pad(array, padding)
    return pinned_copy(np.pad(array, padding))


def _find_blocks(matrix: np.ndarray, groups: int, block_oc: int) -> dict[str, np.ndarray]:
    blocks = to_blocks(matrix, groups, block_oc)
    kept = (blocks != 0).any(axis=1)
    band, step = np.nonzero(kept)
    return {
        "values": blocks[band, :, step].astype(np.float32),
        "nnz_map": kept.sum(axis=1, dtype=np.int32),
        "data_offset_map": step.astype(np.int32),
    }


def _fastest_block(matrix: np.ndarray, groups: int) -> int:
    nonzero = matrix != 0
    return min(
        BLOCK_HEIGHTS,
        key=lambda height: _BLOCK_COST[height] * to_blocks(nonzero, groups, height).any(axis=1).sum(),
    )


def pack_sparse(
    weight: Any,
    bias: Any = None,
    *,
    layout: str | None = None,
    groups: int = 1,
    block_oc: int | None = None,
    bits: int | None = None,
    input_range: tuple[float, float] | None = None,
) -> SparseResource:
    """Packs the nonzero blocks of a weight, such as one from `prune`. Without `bits`, no value is changed.

    Args:
        weight: A convolution kernel or a matrix.
        bias: `[O]`, or None.
        layout: The weight's axes. The default follows the rank: "IO", "WIO" or "HWIO".
        groups: The number of channel groups.
        block_oc: Output channels in a block: 1, 2, 4 or 8. A block is skipped only when all of it
            is zero. None picks the height that runs this weight fastest.
        bits: 8 rounds the kept values to codes from -127 to 127, with one scale for each output channel.
            Zeros stay zero.
        input_range: With `bits`, `(low, high)` makes the ops round their input to 256 evenly spaced values,
            as in `pack_quant`. A CPU then sums in integers.

    Example:
        >>> pack_sparse(np.eye(16, dtype=np.float32), block_oc=4)
        SparseResource(16x16 IO, block_oc=4, 75% of blocks empty, 336 B)
    """
    spec, matrix = host_matrix("pack_sparse", weight, layout, groups)
    bits = check_bits("pack_sparse", bits)
    pair = None if input_range is None else check_range("pack_sparse", "input_range", input_range)
    if pair is not None and not bits:
        raise ValueError(f"pack_sparse: input_range={input_range!r} needs integer weights. Pass bits=8 too.")
    height = _fastest_block(matrix, groups) if block_oc is None else check_block_oc("pack_sparse", block_oc)
    arrays = _find_blocks(matrix, spec.groups, height) | {"bias": bias}
    if bits:
        arrays |= _quantized(matrix, arrays, spec.groups)
    resource = SparseResource._from_canonical(spec, arrays, block_oc=height, bits=bits)
    return resource if pair is None else resource._with_rounding("grid", np.tile(pair, 2))

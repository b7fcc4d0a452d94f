"""Weights of 2 to 8 bits, with a scale and an offset for each block."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._ops.quant.grid import Grid, QuantRows
from mnnjax._ops.quant.levels import LEVELS
from mnnjax._ops.quant.planes import Planes
from mnnjax._ops.resource import TILE, Leaf, Resource, ceil_div, from_tiles, pack_bias, resource_class
from mnnjax._weight_spec import WeightSpec, whole_number
from opencl_ffi import pinned


@resource_class
class QuantResource(Resource):
    """A quantized weight from `pack_quant`.

    With b = i // block_size, w[o, t, i] = (code[o, t, i] * scale[o, b] + offset[o, b]) * coefficient[o].
    With `levels`, the entry `code + 8` of that table takes the code's place, and there is no offset.

    Channel o is lane `o % TILE` of tile `o // TILE`. A channel's codes are in the order of their steps
    k = t * I + i, in 32-bit words as planes.py describes.
    """

    LEAVES: ClassVar[dict[str, Leaf]] = {
        "codes": Leaf(3, ("uint8",)),
        "scale": Leaf(3),
        "offset": Leaf(3),
        "coefficient": Leaf(1, ("float32", "bfloat16")),  # a power of two, which bfloat16 holds exactly
        "bias": Leaf(1),
    }

    codes: jax.Array  # little-endian uint32[tiles, words, TILE], as uint8[tiles, words, 4 * TILE]
    scale: jax.Array  # float16 or float32[tiles, blocks, TILE]
    offset: jax.Array  # like scale; when symmetric, a single zero [1, 1, 1] that nothing reads
    coefficient: jax.Array  # float32[tiles * TILE]: keeps float16 scales from underflowing
    bits: int
    storage_bits: int
    block_size: int  # at most I
    symmetric: bool
    levels: str | None = None

    @property
    def _planes(self) -> Planes:
        return Planes(self.storage_bits)

    def _options(self) -> dict[str, Any]:
        """Files and tuning keys name `storage_bits` only where it is neither 4 nor 8, and any `levels`."""
        options = super()._options()
        if self.storage_bits == widened_bits(self.bits):
            del options["storage_bits"]
        if self.levels is None:
            del options["levels"]
        return options

    def _leaf_shapes(self) -> dict[str, tuple[int, ...]]:
        spec, tiles = self.spec, ceil_div(self.spec.out_channels, TILE)
        per_block = (tiles, ceil_div(spec.group_inputs, self.block_size), TILE)
        return {
            "codes": (tiles, self._planes.stored_words(spec.depth), 4 * TILE),
            "scale": per_block,
            "offset": (1, 1, 1) if self.symmetric else per_block,
            "coefficient": (tiles * TILE,),
        }

    def _kernel_dtypes(self) -> dict[str, Any]:
        are_halves = self.scale.dtype == self.offset.dtype == jnp.float16
        return {"scale": jnp.float16, "offset": jnp.float16} if are_halves else {}

    def _dequantize(self, channels: jax.Array | None = None) -> jax.Array:
        """The float32 `[n, taps, I]` rows of the given output channels, or of all."""
        spec = self.spec

        def rows(tiles: jax.Array) -> jax.Array:
            tiles = jnp.asarray(tiles)
            if channels is None:
                return from_tiles(tiles, spec.out_channels)
            return tiles[channels // TILE, :, channels % TILE]

        coefficient = rows(jax.lax.stop_gradient(self.coefficient).reshape(-1, 1, TILE))

        def spread(tiles: jax.Array) -> jax.Array:
            per_block = rows(tiles).astype(jnp.float32) * coefficient
            return jnp.repeat(per_block, self.block_size, axis=1)[:, None, : spec.group_inputs]

        words = jnp.reshape(self.codes, (*self.codes.shape[:2], TILE, 4))
        if channels is None:
            stored = words.swapaxes(1, 2).reshape(-1, words.shape[1], 4)[: spec.out_channels]
        else:
            stored = words[channels // TILE, :, channels % TILE]
        fields = self._planes.fields(stored, spec.depth).reshape(
            stored.shape[0], spec.taps, spec.group_inputs
        )
        if self.levels:
            steps = jnp.take(LEVELS[self.levels], fields, mode="clip")
        else:
            steps = fields.astype(jnp.float32) - 2 ** (self.storage_bits - 1)
        weight = steps * spread(self.scale)
        return weight if self.symmetric else weight + spread(self.offset)

    def _matrix(self) -> jax.Array:
        return self._dequantize()

    def _rows(self, start: int, stop: int) -> QuantRows:
        """The output channels from `start` to `stop`, with one code to a byte."""
        stop = min(stop, self.spec.out_channels)

        def rows(tiles: Any) -> np.ndarray:
            covering = np.asarray(tiles)[start // TILE : ceil_div(stop, TILE)]
            return from_tiles(covering, stop - start // TILE * TILE)[start % TILE :]

        codes = self._planes.unpack(rows(np.asarray(self.codes).view("<u4")), self.spec.depth)
        scale = rows(self.scale)
        return QuantRows(
            codes.reshape(len(codes), *self.spec.matrix_shape[1:]),
            scale,
            np.zeros_like(scale) if self.symmetric else rows(self.offset),
            np.asarray(self.coefficient)[start:stop],
        )

    def _canonical(self) -> dict[str, np.ndarray]:
        return self._rows(0, self.spec.out_channels)._asdict()

    @classmethod
    def _from_canonical(cls, spec: WeightSpec, arrays: Mapping[str, np.ndarray], **options: Any) -> Self:
        rows = QuantRows(*(arrays[name] for name in QuantRows._fields))
        storage_bits = options.pop("storage_bits", None)
        grid = Grid(scale_dtype=rows.scale.dtype, **options)
        return cls._from_rows(spec, grid, [rows], arrays.get("bias"), storage_bits)

    @classmethod
    def _from_rows(
        cls,
        spec: WeightSpec,
        grid: Grid,
        chunks: Iterable[QuantRows],
        bias: Any = None,
        storage_bits: int | None = None,
    ) -> Self:
        """Packs consecutive chunks of output channels, holding one chunk at a time."""
        bias = pack_bias("pack_quant", bias, spec)
        planes = Planes(storage_bits or widened_bits(grid.bits))
        tiles = ceil_div(spec.out_channels, TILE)
        codes = pinned.allocate((tiles, planes.stored_words(spec.depth), TILE), np.uint32)
        scale = pinned.allocate((tiles, ceil_div(spec.group_inputs, grid.block_size), TILE), grid.scale_dtype)
        offset = pinned.allocate((1, 1, 1) if grid.symmetric else scale.shape, grid.scale_dtype)
        coefficient = pinned.allocate((tiles * TILE,), np.float32)
        start = 0
        for chunk in chunks:
            channels = np.arange(start, start + len(chunk.codes))
            lanes = (channels // TILE, slice(None), channels % TILE)
            codes[lanes] = planes.pack(chunk.codes.reshape(len(channels), -1))
            scale[lanes] = chunk.scale
            if not grid.symmetric:
                offset[lanes] = chunk.offset
            coefficient[channels] = chunk.coefficient
            start += len(channels)
        assert start == spec.out_channels, f"got {start} of {spec.out_channels} output channels"
        return cls(
            spec=spec,
            codes=pinned.freeze(codes.view(np.uint8)),
            scale=pinned.freeze(scale),
            offset=pinned.freeze(offset),
            coefficient=pinned.freeze(coefficient),
            bias=bias,
            bits=grid.bits,
            storage_bits=planes.bits,
            block_size=grid.block_size,
            symmetric=grid.symmetric,
            levels=grid.levels,
        )

    def _details(self) -> list[str]:
        kind = "symmetric" if self.symmetric else "asymmetric"
        kind = f"levels={self.levels!r}" if self.levels else kind
        storage = [f"storage_bits={self.storage_bits}"] if self.storage_bits != self.bits else []
        return [
            f"{self.bits} bits",
            *storage,
            f"block_size={self.block_size}",
            kind,
            f"{self.scale.dtype} scales",
        ]


def widened_bits(bits: int) -> int:
    """Returns the width of the nibble or byte that a code of `bits` fits in."""
    return 4 if bits <= 4 else 8


def check_storage_bits(op: str, bits: int, storage_bits: Any) -> int:
    """The bits that hold a code of `bits`, which are checked already."""
    if storage_bits is None:
        return bits
    if whole_number(op, "storage_bits", storage_bits, 2, 8) not in (bits, widened_bits(bits)):
        raise ValueError(
            f"{op}: storage_bits={storage_bits} does not suit bits={bits}. Pass None to hold codes in just "
            f"their own bits, or {widened_bits(bits)} to hold them in that many."
        )
    return int(storage_bits)

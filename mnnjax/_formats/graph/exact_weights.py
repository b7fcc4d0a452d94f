"""A weight's exact values and codes, in the order O, I, H, W of both formats, a few channels at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mnnjax._formats.checked_file import CHUNK
from mnnjax._ops.quant.grid import Grid, QuantRows
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.rearrange import unpack
from mnnjax._ops.resource import TILE, from_tiles, is_resource, round_up
from mnnjax._ops.sparse.resource import QuantizedSparseResource


def stored_type(value: Any) -> np.dtype:
    """The float type that holds an array or a dense resource exactly."""
    return value.weight.dtype if is_resource(value) else value.dtype


def float_chunks(value: Any, dtype: np.dtype) -> Iterator[np.ndarray]:
    flat = np.ravel(np.asarray(unpack(value) if is_resource(value) else value))
    for start in range(0, flat.size, CHUNK):
        yield flat[start : start + CHUNK].astype(dtype, copy=False)


def with_dense_codes(value: Any) -> Any:
    """Gives a sparse resource of codes as a quantized one, with the same weights and grids. Others stay."""
    if not isinstance(value, QuantizedSparseResource) or value.stack_shape:
        return value
    spec, scale = value.spec, value._canonical()["scale"].astype(np.float32)[:, None]
    codes = np.asarray(value._unscaled_matrix()).astype(np.int8)
    rows = QuantRows(codes, scale, np.zeros_like(scale), np.ones(spec.out_channels, np.float32))
    dense = QuantResource._from_rows(spec, Grid(value.bits, spec.group_inputs, True, scale.dtype), [rows])
    return dense._with_rounding(value.input_rounding, value.byte_grids)


def equal_block(resource: QuantResource) -> int:
    """Gives the largest size that cuts all the resource's blocks evenly. Both formats need equal blocks."""
    return math.gcd(resource.block_size, resource.spec.group_inputs)


def grid_of(resource: QuantResource) -> dict[str, np.ndarray]:
    """Gives `scale` and, unless symmetric, `offset` as [O, blocks], and `coefficient` as [O]."""
    resource, outputs = resource._as_kernels_read(), resource.spec.out_channels
    parts = ("scale",) if resource.symmetric else ("scale", "offset")
    grid = {part: from_tiles(np.asarray(getattr(resource, part)), outputs) for part in parts}
    return grid | {"coefficient": np.asarray(resource.coefficient)[:outputs]}


def row_scales(resource: QuantResource) -> np.ndarray:
    """Gives the float32 scale of each output channel, for a weight with one block to a row."""
    grid = grid_of(resource)
    return grid["scale"][:, 0].astype(np.float32) * grid["coefficient"]


def code_stream(
    resource: QuantResource, bits: int, *, signed: bool, high_first: bool
) -> Iterator[np.ndarray]:
    """Gives the codes as bytes, `bits` to a code. Unless `signed`, they count from 0."""
    step = round_up(max(1, CHUNK // 4 // resource.spec.depth), TILE)  # so each chunk ends on a byte
    for start in range(0, resource.spec.out_channels, step):
        fields = resource._rows(start, start + step).codes.swapaxes(1, 2).ravel().view(np.uint8)
        fields = (fields if signed else fields + np.uint8(1 << (bits - 1))) & np.uint8(2**bits - 1)
        if bits == 8:
            yield fields
        elif bits == 4:
            first, second = np.pad(fields, (0, fields.size % 2)).reshape(-1, 2).T
            yield first << 4 | second if high_first else second << 4 | first
        else:
            assert high_first
            yield np.packbits(np.unpackbits(fields[:, None], axis=1)[:, 8 - bits :])

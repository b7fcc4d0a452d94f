"""The fields of a Convolution2D table that hold a weight, with its values exactly."""

import itertools
import math
from typing import Any

import numpy as np

from mnnjax._formats.graph.exact_weights import (
    code_stream,
    equal_block,
    float_chunks,
    grid_of,
    row_scales,
    stored_type,
)
from mnnjax._formats.mnn.record_writer import Chunks
from mnnjax._formats.mnn.schema import Record
from mnnjax._formats.mnn.weights import CODES, FLOAT16, SPARSE_CODES
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.rearrange import unpack
from mnnjax._ops.resource import Resource
from mnnjax._ops.sparse.resource import SparseResource

BLOCK_MULTIPLE = 16  # of input channels, as MNN's integer kernels need
_SMALL_SHARE = 0.05  # Float16 scales are written only if they save this share of a layer's size.
# The share of its weights that a layer may keep, at most, for MNN's sparse kernel to beat its dense one. A
# larger kernel has Winograd to beat, and a vector fills one lane of the sparse kernel's tile. The list
# takes 8 bytes for each weight, so below all these shares it is also the smaller form.
_MOST_KEPT_POINTWISE, _MOST_KEPT_LARGER, _MOST_KEPT_FOR_VECTORS = 0.48, 0.21, 0.12
_SPEED_OF_LOW_BLOCKS = 0.4  # It takes blocks under 4 channels high one channel at a time, at this speed.
_OFFSET_FIRST = 1  # as `aMin`, it says that a pair starts with the offset rather than the least weight


def _alpha(resource: QuantResource, allows_halves: bool) -> dict[str, Any]:
    """Returns float32 scales, unless float16 ones are allowed, exact, and spare more than a small share."""
    grid, block = grid_of(resource), equal_block(resource)
    owners = np.arange(0, resource.spec.group_inputs, block) // resource.block_size
    pairs = np.stack([grid[part][:, owners] for part in ("offset", "scale") if part in grid], axis=-1)
    values, factor = pairs * grid["coefficient"][:, None, None], grid["coefficient"].max()
    if allows_halves and pairs.dtype == np.float16 and 2 * pairs.size > _SMALL_SHARE * resource.nbytes:
        halves = (values / factor).astype(np.float16)
        if np.array_equal(halves * factor, values):
            return {"alphaFp16": halves, "scaleStorage": 1, "quantScale": float(factor)}
    return {"alpha": values, "quantScale": 1.0}


def _shape_field(dims: tuple[int, int]) -> tuple[np.ndarray, bool]:
    """Gives the bytes that a buffer of codes starts with, and whether its sizes take 32 bits."""
    is_wide = max(dims) > 0xFFFF
    return np.append(np.uint8(len(dims)), np.array(dims, "<u4" if is_wide else "<u2").view("u1")), is_wide


def _codebook(bits: int) -> np.ndarray:
    half = 1 << (bits - 1)
    return np.append(np.uint8(2 * half % 256), np.arange(-half, half, dtype=np.int8).view("u1"))


def _quantized(resource: QuantResource, allows_half_scales: bool) -> Record:
    spec, bits, block = resource.spec, resource.bits, equal_block(resource)
    dims = (spec.out_channels * spec.group_inputs // block, block * spec.taps)
    (shape, is_wide), half = _shape_field(dims), 1 << (bits - 1)
    codes = code_stream(resource, bits, signed=False, high_first=True)
    return Record(
        "IDSTQuan",
        buffer=Chunks(itertools.chain([shape, _codebook(bits)], codes)),
        type=CODES,
        aMaxOrBits=bits,
        aMin=-half if resource.symmetric else _OFFSET_FIRST,
        readType=0 if resource.symmetric else dims[0],
        shapeInt32=is_wide,
        **_alpha(resource, allows_half_scales and not resource._has_grid),
    )


def _bit_stream(fields: np.ndarray, width: int) -> np.ndarray:
    return np.packbits(np.unpackbits(fields.astype(np.uint8)[:, None], axis=1)[:, 8 - width :])


def _sparse_codes(resource: SparseResource) -> Record:
    """Lists the nonzero codes in OIHW order, each with the step from the one before.

    Zeros are listed too where a step would not fit its bits. With 2 bits, the codes 5 and 9 at the places 1
    and 8 become the steps 1 3 3 1 and the codes 5 0 0 9.
    """
    spec = resource.spec
    codes = np.asarray(resource._unscaled_matrix().astype(np.int8)).swapaxes(1, 2).ravel()
    places = np.flatnonzero(codes) if codes.any() else np.zeros(1, np.int64)  # it needs an entry
    gaps = np.diff(places, prepend=0)

    def fillers(width: int) -> np.ndarray:
        return np.maximum(gaps - 1, 0) // (2**width - 1)

    width = min(range(2, 9), key=lambda width: (len(gaps) + fillers(width).sum()) * (width + 8))
    longest, entries = 2**width - 1, np.cumsum(fillers(width) + 1) - 1
    steps, listed = np.full(entries[-1] + 1, longest), np.zeros(entries[-1] + 1, np.int16)
    steps[entries], listed[entries] = gaps - longest * fillers(width), codes[places]
    shape, is_wide = _shape_field((spec.out_channels, spec.depth))
    counts = np.append(np.array([len(steps)], "<u4").view("u1"), np.uint8(width))
    parts = [shape, counts, _bit_stream(steps, width), _codebook(8), listed + 128]
    fields = {"type": SPARSE_CODES, "aMaxOrBits": 8, "aMin": -128, "shapeInt32": is_wide}
    return Record("IDSTQuan", buffer=Chunks(parts), alpha=channel_scales(resource), quantScale=1.0, **fields)


def channel_scales(resource: Resource) -> np.ndarray | None:
    """Gives each channel's scale, if the codes are what MNN's int8 operators take: symmetric, in bytes."""
    if isinstance(resource, SparseResource):
        return resource._canonical().get("scale")
    assert isinstance(resource, QuantResource)
    if not resource.symmetric or resource.block_size < resource.spec.group_inputs or resource.bits < 5:
        return None
    return row_scales(resource)


def most_kept(taps: int, block_oc: int, takes_vectors: bool) -> float:
    """Returns the largest share of a layer's weights with which MNN's sparse kernel is the faster one."""
    share = _MOST_KEPT_POINTWISE if taps == 1 else _MOST_KEPT_LARGER
    share = _MOST_KEPT_FOR_VECTORS if takes_vectors else share
    return share if block_oc >= 4 else share * _SPEED_OF_LOW_BLOCKS


def _sparse(resource: SparseResource, takes_vectors: bool) -> dict[str, Any]:
    """Lists the nonzeros by place, for MNN's sparse kernel, or gives floats if that kernel is slower."""
    weight, height = np.asarray(unpack(resource)).reshape(resource.spec.out_channels, -1), resource.block_oc
    places = np.flatnonzero(weight) if weight.any() else np.zeros(1, np.int64)  # it needs an entry
    kept, banded = weight != 0, len(weight) // height * height
    blocks, singles = kept[:banded].reshape(-1, height, kept.shape[1]).any(1).sum(), kept[banded:].sum()
    if blocks * height + singles > most_kept(resource.spec.taps, height, takes_vectors) * weight.size:
        return {"weight": weight}
    counts = {  # in the order of their keys
        b"NNZElement": blocks * height + singles,
        b"blockNumber": blocks + singles,
        b"sparseBlockKernel": 1,
        b"sparseBlockOC": height,
    }
    arguments = [Record("Attribute", key=key, i=int(count)) for key, count in counts.items()]
    values = {"alpha": weight.ravel()[places], "index": places, "weightSize": math.prod(weight.shape)}
    return {
        "quanParameter": Record("IDSTQuan", type=SPARSE_CODES, quantScale=1.0, **values),
        "sparseParameter": Record("SparseCommon", method=int(height > 1), args=arguments),
    }


def weight_fields(value: Any, *, takes_vectors: bool, allows_half_scales: bool) -> dict[str, Any]:
    """Returns the fields that hold an array or a resource. None stands for a field that must go.

    `takes_vectors` says that the layer may get a single pixel, as a product or a classifier does.
    """
    fields: dict[str, Any] = dict.fromkeys(("weight", "quanParameter", "sparseParameter", "symmetricQuan"))
    if isinstance(value, QuantResource):
        return fields | {"quanParameter": _quantized(value, allows_half_scales)}
    if isinstance(value, SparseResource) and value.bits:
        return fields | {"quanParameter": _sparse_codes(value)}
    if isinstance(value, SparseResource):
        return fields | _sparse(value, takes_vectors)
    if stored_type(value) == np.float16:
        halves = Chunks(chunk.view("u1") for chunk in float_chunks(value, np.dtype("<f2")))
        return fields | {"quanParameter": Record("IDSTQuan", type=FLOAT16, buffer=halves)}
    return fields | {"weight": Chunks(float_chunks(value, np.dtype("<f4")))}

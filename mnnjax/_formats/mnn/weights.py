"""MNN's encodings of a constant, and of a convolution's weight: floats or codes, dense or sparse."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from mnnjax._formats.bit_fields import bit_fields
from mnnjax._formats.checked_file import Tensor
from mnnjax._formats.contents import (
    Blocks,
    Storage,
    StoredLayer,
    UnsupportedLayer,
    dense_layer,
    is_float,
    quant_layer,
    read_bias,
)
from mnnjax._formats.mnn.schema import BLOB_TYPES, Record
from mnnjax._ops.quant.grid import Grid, round_half_away
from mnnjax._ops.resource import Resource, ceil_div
from mnnjax._ops.sparse.resource import SparseResource, pack_sparse
from mnnjax._weight_spec import WeightSpec

CODES, SPARSE_CODES, FLOAT16, _RAW_INT8 = 1, 2, 3, 4
_STEPS_AT_A_TIME = 1 << 16
# A layer stays sparse if at most this share of its codes is listed. MNN also lists unpruned layers.
_MOST_LISTED = 0.6

# The file's size does not bound a sparse layer's, so a damaged count could ask for any amount of memory.
_SPARSE_ALLOWANCE, _SPARSE_WEIGHTS_PER_BYTE = 1 << 24, 1024

SpecFor = Callable[[int], WeightSpec]  # a layer's spec follows from its number of weights


class NoWeights(UnsupportedLayer):
    def __init__(self) -> None:
        super().__init__("the file holds no weights for it, as in MNN's benchmark models")


def _scales(quan: Record) -> Tensor:
    return quan.array("alphaFp16" if quan["scaleStorage"] == 1 else "alpha")


def _own_bias(conv: Record) -> Tensor | None:
    return conv["bias"] if conv.array("bias").size else None


def _check_sparse_size(record: Record, count: int, nbytes: int) -> None:
    limit = min(max(_SPARSE_ALLOWANCE, _SPARSE_WEIGHTS_PER_BYTE * nbytes), 2**31 - 1)
    if count > limit:
        raise record.source.error(
            f"{record.label} claims {count} weights from {nbytes} bytes, over the limit of {limit} for a "
            "sparse layer. The file is damaged; if not, convert it without --detectSparseSpeedUp."
        )


def _sparse_floats(conv: Record, spec_for: SpecFor) -> StoredLayer:
    quan, bias = conv["quanParameter"], _own_bias(conv)
    count, nonzeros, index = quan["weightSize"], _scales(quan), quan["index"]
    nbytes = nonzeros.nbytes + index.nbytes
    _check_sparse_size(conv, count, nbytes)
    spec, attributes = spec_for(count), (conv["sparseParameter"] or {}).get("args", ())
    arguments = {attribute.text("key"): attribute["i"] for attribute in attributes}
    height = math.gcd(arguments.get("sparseBlockOC") or 1, 8)

    def build() -> Resource:
        values, positions = nonzeros.reshape(index.size).read(), index.read()
        if positions[-1] >= count or (positions[1:] <= positions[:-1]).any():
            raise conv.source.damaged(f"the positions of {conv.label} do not rise within its {count} weights")
        if not (finite := np.isfinite(values)).all():
            channel = positions[finite.argmin()] // spec.depth
            raise UnsupportedLayer(f"a weight of output channel {channel} is not finite")
        shape = (spec.groups, spec.group_outputs, spec.group_inputs, spec.taps)
        group, output, channel, tap = np.unravel_index(positions, shape)
        bands = ceil_div(spec.group_outputs, height)
        band = group * bands + output // height
        kept, block = np.unique(band * spec.depth + tap * spec.group_inputs + channel, return_inverse=True)
        blocks = np.zeros((len(kept), height), np.float32)
        blocks[block, output % height] = values
        arrays = {
            "values": blocks,
            "nnz_map": np.bincount(kept // spec.depth, minlength=spec.groups * bands).astype(np.int32),
            "data_offset_map": (kept % spec.depth).astype(np.int32),
        }
        if (checked_bias := read_bias(bias, spec)) is not None:
            arrays["bias"] = checked_bias
        return SparseResource._from_canonical(spec, arrays, block_oc=height)

    return StoredLayer(spec, f"sparse, block_oc {height}", nbytes, build, bias=bias)


class _Codes:
    """A buffer of codes. It has a shape, any steps between listed weights, a codebook, and the indices."""

    def __init__(self, quan: Record) -> None:
        self._rest, wide_shape, sparse = quan["buffer"], quan["shapeInt32"], quan["type"] == SPARSE_CODES
        dims = self._take((4 if wide_shape else 2) * self._number(1)).read()
        self.count = math.prod(dims.view("<u4" if wide_shape else "<u2").tolist())
        self.listed_count = self._number(4) if sparse else self.count
        if sparse:
            self._step_bits = self._number(1)
            if not 1 <= self._step_bits <= 32:
                raise self._damaged(f"steps of {self._step_bits} bits")
            self._steps = self._take(ceil_div(self.listed_count * self._step_bits, 8))
        self.codebook = np.sort(self._take(self._number(1) or 256).read().view(np.int8))
        self._width = max(1, (len(self.codebook) - 1).bit_length())
        self._indices = self._take(ceil_div(self.listed_count * self._width, 8))

    def _damaged(self, what: str) -> ValueError:
        return self._rest.source.damaged(f"{self._rest.name} has {what}")

    def _take(self, size: int) -> Tensor:
        if size > self._rest.size:
            raise self._damaged(f"{self._rest.size} bytes of codes left where it needs {size}")
        part, self._rest = self._rest.rows(0, size), self._rest.rows(size, self._rest.size)
        return part

    def _number(self, size: int) -> int:
        return int.from_bytes(self._take(size).read().tobytes(), "little")

    def listed(self, start: int, stop: int) -> np.ndarray:
        indices = bit_fields(self._indices, start, stop, self._width, high_first=True)
        if indices.max(initial=0) >= len(self.codebook):
            raise self._damaged("a code that its codebook lacks")
        return self.codebook[indices]

    def _step_sums(self, first: int) -> np.ndarray:
        last = min(first + _STEPS_AT_A_TIME, self.listed_count)
        return bit_fields(self._steps, first, last, self._step_bits, high_first=True).cumsum(dtype=np.int64)

    @functools.cached_property
    def _chunk_ends(self) -> np.ndarray:
        totals = [self._step_sums(first)[-1] for first in range(0, self.listed_count, _STEPS_AT_A_TIME)]
        return np.cumsum([0, *totals])

    def scatter(self, codes: np.ndarray, start: int) -> None:
        """Writes the listed weights of a sparse buffer into `codes`, which begins at position `start`."""
        ends = self._chunk_ends
        if ends[-1] >= self.count:
            raise self._damaged(f"a position past its {self.count} weights")
        for chunk in np.flatnonzero((ends[1:] >= start) & (ends[:-1] < start + len(codes))).tolist():
            first = chunk * _STEPS_AT_A_TIME
            positions = self._step_sums(first) + (ends[chunk] - start)
            inside = (positions >= 0) & (positions < len(codes))
            codes[positions[inside]] = self.listed(first, first + len(positions))[inside]


def _bits_for(lowest: int, highest: int) -> int:
    return 1 + max(1, max(-lowest - 1, highest, 0).bit_length())


def _as_sparse(layer: StoredLayer) -> StoredLayer:
    """Describes a layer of symmetric codes, with one scale for each channel, by its nonzero blocks."""

    def build() -> Resource:
        spec, arrays = layer.spec, layer.build()._all_arrays()
        codes = arrays["codes"].swapaxes(1, 2).reshape(spec.shape).astype(np.float32)
        blocks = pack_sparse(codes, layout=spec.layout, groups=spec.groups)
        arrays |= blocks._canonical() | {"scale": arrays["scale"][:, 0].astype(np.float32)}
        arrays["values"] = arrays["values"].astype(np.int8)
        return SparseResource._from_canonical(spec, arrays, block_oc=blocks.block_oc, bits=8)

    def build_as(storage: Storage) -> Resource:
        return layer.build_in(storage) if storage.widens_codes else build()

    return dataclasses.replace(layer, build=build, build_as=build_as)


def _quantized(quan: Record, spec_for: SpecFor, bias: Tensor | None) -> StoredLayer:
    kind, stored_lowest, factor = quan["type"], quan["aMin"], np.float32(quan["quantScale"])
    buffer, scales = quan["buffer"], _scales(quan)
    is_legacy = kind == _RAW_INT8 and stored_lowest == 0 and factor == 0
    symmetric = not (quan["readType"] or is_legacy)
    factor = np.float32(1) if is_legacy or quan["has_scaleInt"] else factor
    lowest = min(stored_lowest or -128, 0)  # the code whose weight is a pair's first value

    if kind == _RAW_INT8:
        stream, spec, bits = None, spec_for(buffer.size), 8
    else:
        stream = _Codes(quan)
        bits = _bits_for(int(stream.codebook[0]), int(stream.codebook[-1]))
        if kind == SPARSE_CODES:
            _check_sparse_size(quan, stream.count, buffer.nbytes)
            # Unlisted weights take a code that a shortened codebook may lack.
            bits = bits if symmetric else min(8, max(bits, _bits_for(lowest, 0)))
        spec = spec_for(stream.count)

    values = 1 if symmetric else 2
    blocks = scales.size // (values * spec.out_channels)
    if not blocks or spec.group_inputs % blocks or scales.size % (values * spec.out_channels):
        total, rest = divmod(scales.size, values)
        if rest or not total or math.prod(spec.shape) % total:
            raise quan.damaged(f"has {scales.size} scales for a shape {spec.shape}")
        raise UnsupportedLayer(f"its {total} blocks do not follow the channels of its shape {spec.shape}")
    alpha = scales.reshape(spec.out_channels, blocks, values)
    is_unchanged = factor == 1 and (symmetric or lowest == 0)
    grid = Grid(bits, spec.group_inputs // blocks, symmetric, alpha.dtype if is_unchanged else np.dtype("f4"))

    def unlisted(first: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Returns the code nearest to 0.0 in each block, which may lie outside the grid."""
        nearest = np.zeros_like(scale) if symmetric else round_half_away(-first / scale)
        nearest = np.where(scale > 1e-6, nearest, 0) + (0 if symmetric else lowest)
        return np.nan_to_num(nearest).clip(-999, 999).astype(np.int16)

    def read(start: int, stop: int) -> Blocks:
        pairs = alpha.rows(start, stop).read().astype(np.float32)
        first, scale = pairs[..., 0], pairs[..., -1]
        start, stop = start * spec.depth, stop * spec.depth
        if stream is None:
            codes = buffer.rows(start, stop).read().view(np.int8)
        elif kind == CODES:
            codes = stream.listed(start, stop)
        else:
            codes = np.repeat(unlisted(first, scale), grid.block_size * spec.taps)
            stream.scatter(codes, start)
            if _bits_for(int(codes.min()), int(codes.max())) > bits:
                raise UnsupportedLayer(f"the code for its pruned weights does not fit in {bits} bits")
        offset = None if symmetric else (first - np.float32(lowest) * scale) * factor
        return Blocks(codes.astype(np.int8, copy=False), scale * factor, offset)

    encoding = grid.description + (", sparse" if kind == SPARSE_CODES else "")
    layer = quant_layer(spec, grid, buffer.nbytes + alpha.nbytes, read, bias, encoding)
    # With offsets, a pruned weight is not exactly zero. And a sparse resource has no blocks of scales.
    is_pruned = stream is not None and stream.listed_count <= _MOST_LISTED * stream.count
    return _as_sparse(layer) if is_pruned and symmetric and blocks == 1 < spec.group_inputs else layer


def blob_tensor(blob: Record) -> Tensor:
    """Returns the array of a constant."""
    if blob["dataType"] not in BLOB_TYPES:
        raise UnsupportedLayer(f"its data type {blob['dataType']} is not read")
    (field, dtype), shape = BLOB_TYPES[blob["dataType"]], tuple(blob.numbers("dims"))
    if not (data := blob.array(field)).size and all(shape) and is_float(np.dtype(dtype)):
        raise NoWeights
    tensor = data.source.tensor(data.offset, shape, dtype, blob.label)
    if tensor.nbytes > data.nbytes:
        raise blob.damaged(f"is a constant of shape {shape}, but has {data.nbytes} bytes")
    return tensor


def _floats(weight: Tensor, spec_for: SpecFor, bias: Tensor | None) -> StoredLayer:
    if not weight.size:
        raise NoWeights
    spec = spec_for(weight.size)
    return dense_layer(weight.reshape(*spec.shape), spec.layout, bias, spec.groups)


def counts_in_codes(conv: Record) -> bool:
    """Whether a layer has only one scale, which is the weight's times the input's over the output's."""
    quan, grid = conv["quanParameter"], conv["symmetricQuan"]
    has_tensor_scales = quan is not None and quan["scaleIn"] and quan["scaleOut"]
    return grid is not None and grid.array("scale").size > 0 and not has_tensor_scales


def _int8(conv: Record, spec_for: SpecFor) -> StoredLayer:
    """Describes a layer that has its codes, or its scales and an int32 bias, in `symmetricQuan`."""
    quan, grid = conv["quanParameter"], conv["symmetricQuan"]
    if quan is not None and quan.array("buffer").size and quan["type"] == CODES:
        stream = _Codes(quan)
        count, nbytes, listed = stream.count, quan["buffer"].nbytes, stream.listed
    elif (raw := grid.array("weight")).size:
        count, nbytes, listed = raw.size, raw.size, lambda start, stop: raw.rows(start, stop).read()
    else:
        raise UnsupportedLayer("its int8 codes are absent, or in a form that is not read")
    spec, scale, bias = spec_for(count), grid.array("scale"), _own_bias(conv)
    has_integer_bias = scale.size > 0
    if quan is not None and not scale.size:
        scale = _scales(quan)
    if scale.size != spec.out_channels:
        raise UnsupportedLayer(f"it has {scale.size} scales for {spec.out_channels} output channels")

    def read(start: int, stop: int) -> Blocks:
        return Blocks(listed(start * spec.depth, stop * spec.depth), scale.rows(start, stop).read())

    if has_integer_bias:
        steps = grid.array("bias").reshape(spec.out_channels).read().astype(np.float64)
        with np.errstate(all="ignore"):
            if not counts_in_codes(conv):
                values = steps * scale.read() * quan["scaleIn"]
            else:  # both zero points are in the bias
                if grid["zeroPoint"]:
                    steps += grid["zeroPoint"] * listed(0, count).reshape(spec.out_channels, -1).sum(1)
                values = steps * scale.read() - grid["outputZeroPoint"]
            bias = conv.source.hold(values.astype(np.float32), conv.label)
    return quant_layer(spec, Grid(8, spec.group_inputs, True, scale.dtype), nbytes + scale.nbytes, read, bias)


def stored_weight(conv: Record, spec_for: SpecFor) -> StoredLayer:
    """Describes the weight and the bias of a Convolution2D record."""
    quan, grid = conv["quanParameter"], conv["symmetricQuan"]
    has_buffer = quan is not None and quan.array("buffer").size > 0
    if grid is not None and (grid.array("scale").size or (grid.array("weight").size and not has_buffer)):
        return _int8(conv, spec_for)
    if quan is None:
        return _floats(conv.array("weight"), spec_for, _own_bias(conv))
    if quan.array("index").size:
        return _sparse_floats(conv, spec_for)
    if quan["type"] == FLOAT16:
        buffer = quan.array("buffer")
        halves = dataclasses.replace(buffer, shape=(buffer.size // 2,), dtype=np.dtype("<f2"))
        return _floats(halves, spec_for, _own_bias(conv))
    if quan["type"] not in (CODES, SPARSE_CODES, _RAW_INT8) and (quan["type"] or has_buffer):
        raise UnsupportedLayer(f"its quantization type {quan['type']} is not known")
    if not has_buffer:
        raise NoWeights
    return _quantized(quan, spec_for, _own_bias(conv))

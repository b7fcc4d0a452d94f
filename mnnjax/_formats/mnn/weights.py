"""MNN's encodings of one convolution's weight: float, sparse float, and dense or sparse codes."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.contents import (
    Blocks,
    StoredLayer,
    UnsupportedLayer,
    bit_fields,
    dense_layer,
    quant_layer,
    read_bias,
)
from mnnjax._formats.mnn.flatbuffer import Table
from mnnjax._ops.quant.grid import Grid, round_half_away
from mnnjax._ops.resource import Resource, ceil_div
from mnnjax._ops.sparse.resource import SparseResource
from mnnjax._weight_spec import WeightSpec

CODES, SPARSE_CODES, FLOAT16, _RAW_INT8 = 1, 2, 3, 4
NO_WEIGHTS = "the file holds no weights for it, as in MNN's benchmark models"
_STEPS_AT_A_TIME = 1 << 16

# The file's size does not bound a sparse layer's, so a damaged count could ask for any amount of memory.
_SPARSE_ALLOWANCE, _SPARSE_WEIGHTS_A_BYTE = 1 << 24, 1024

SpecFor = Callable[[int], WeightSpec]  # a layer's spec follows from its number of weights


@dataclasses.dataclass(frozen=True)
class ConvLayer(StoredLayer):
    """With the parts that a graph keeps as arrays. Only a weight of plain floats is among them."""

    weight: Tensor | None = None
    bias: Tensor | None = None


class _Parts(NamedTuple):
    buffer: Tensor
    alpha: Tensor
    bias: Tensor
    positions: Tensor


def external_parts(
    conv: Table, slot: int, weight_file: Callable[[], Source], dtypes: list[str]
) -> list[Tensor]:
    start, *sizes = conv.numbers(slot, "<i8")
    parts = []
    for size, dtype in zip([*sizes, 0, 0, 0, 0], dtypes, strict=False):
        count, rest = divmod(size, np.dtype(dtype).itemsize)
        if rest:
            raise conv.source.damaged(f"{conv.what} has an external part of {size} bytes")
        parts.append(weight_file().tensor(start, (count,), dtype, conv.what))
        start += size
    return parts


def _check_sparse_size(table: Table, count: int, nbytes: int) -> None:
    limit = min(max(_SPARSE_ALLOWANCE, _SPARSE_WEIGHTS_A_BYTE * nbytes), 2**31 - 1)
    if count > limit:
        raise table.source.error(
            f"{table.what} claims {count} weights from {nbytes} bytes, over the limit of {limit} for a "
            "sparse layer. The file is damaged; if not, convert it without --detectSparseSpeedUp."
        )


def _sparse_floats(conv: Table, parts: _Parts, spec_for: SpecFor, bias: Tensor | None) -> ConvLayer:
    count, nbytes = conv.table(3).number(12, "I"), parts.alpha.nbytes + parts.positions.nbytes
    _check_sparse_size(conv, count, nbytes)
    spec = spec_for(count)
    arguments = {each.string(3): each.number(1) for each in conv.table(5).tables(1)} if conv.has(5) else {}
    height = math.gcd(arguments.get("sparseBlockOC") or 1, 8)

    def build() -> Resource:
        values, positions = parts.alpha.reshape(parts.positions.size).read(), parts.positions.read()
        if positions[-1] >= count or (positions[1:] <= positions[:-1]).any():
            raise conv.source.damaged(f"the positions of {conv.what} do not rise within its {count} weights")
        if not (finite := np.isfinite(values)).all():
            first = finite.argmin()
            raise UnsupportedLayer(
                f"a weight of output channel {positions[first] // spec.depth} is not finite"
            )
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

    return ConvLayer(spec, f"sparse, block_oc {height}", nbytes, build, bias=bias)


class _Codes:
    """A buffer of type 1 or 2: a shape, the steps between listed weights if sparse, a codebook, indices."""

    def __init__(self, buffer: Tensor, wide_shape: bool, sparse: bool) -> None:
        self._rest = buffer
        dims = self._take((4 if wide_shape else 2) * self._number(1)).read()
        self.count = math.prod(dims.view("<u4" if wide_shape else "<u2").tolist())
        self._listed = self._number(4) if sparse else self.count
        if sparse:
            self._step_bits = self._number(1)
            if not 1 <= self._step_bits <= 32:
                raise self._damaged(f"steps of {self._step_bits} bits")
            self._steps = self._take(ceil_div(self._listed * self._step_bits, 8))
            self._chunk_ends: np.ndarray | None = None
        self.codebook = np.sort(self._take(self._number(1) or 256).read().view(np.int8))
        self._width = max(1, (len(self.codebook) - 1).bit_length())
        self._indices = self._take(ceil_div(self._listed * self._width, 8))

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
        last = min(first + _STEPS_AT_A_TIME, self._listed)
        return bit_fields(self._steps, first, last, self._step_bits, high_first=True).cumsum(dtype=np.int64)

    def scatter(self, codes: np.ndarray, start: int) -> None:
        """Writes the listed weights of a sparse buffer into `codes`, which begins at position `start`."""
        if self._chunk_ends is None:
            totals = [self._step_sums(first)[-1] for first in range(0, self._listed, _STEPS_AT_A_TIME)]
            self._chunk_ends = np.cumsum([0, *totals])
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


def _quantized(quan: Table, parts: _Parts, spec_for: SpecFor, bias: Tensor | None) -> ConvLayer:
    kind, stored_lowest, factor = quan.number(2), quan.number(8), np.float32(quan.number(4, "f"))
    is_legacy = kind == _RAW_INT8 and stored_lowest == 0 and factor == 0
    symmetric = not (quan.number(9) or is_legacy)
    factor = np.float32(1) if is_legacy or quan.number(10, "?") else factor
    lowest = min(stored_lowest or -128, 0)  # the code whose weight is a pair's first value

    if kind == _RAW_INT8:
        stream, spec, bits = None, spec_for(parts.buffer.size), 8
    else:
        stream = _Codes(parts.buffer, quan.number(11, "?"), kind == SPARSE_CODES)
        bits = _bits_for(int(stream.codebook[0]), int(stream.codebook[-1]))
        if kind == SPARSE_CODES:
            _check_sparse_size(quan, stream.count, parts.buffer.nbytes)
            # Unlisted weights take a code that a shortened codebook may lack.
            bits = bits if symmetric else min(8, max(bits, _bits_for(lowest, 0)))
        spec = spec_for(stream.count)

    values = 1 if symmetric else 2
    blocks = parts.alpha.size // (values * spec.out_channels)
    if not blocks or spec.group_inputs % blocks or parts.alpha.size % (values * spec.out_channels):
        total, rest = divmod(parts.alpha.size, values)
        if rest or not total or math.prod(spec.shape) % total:
            raise quan.source.damaged(f"{quan.what} has {parts.alpha.size} scales for a shape {spec.shape}")
        raise UnsupportedLayer(f"its {total} blocks do not follow the channels of its shape {spec.shape}")
    alpha = parts.alpha.reshape(spec.out_channels, blocks, values)
    is_unchanged = factor == 1 and (symmetric or lowest == 0)
    grid = Grid(bits, spec.group_inputs // blocks, symmetric, alpha.dtype if is_unchanged else np.dtype("f4"))

    def unlisted(first: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """The code nearest to 0.0 in each block, which may lie outside the grid."""
        nearest = np.zeros_like(scale) if symmetric else round_half_away(-first / scale)
        nearest = np.where(scale > 1e-6, nearest, 0) + (0 if symmetric else lowest)
        return np.nan_to_num(nearest).clip(-999, 999).astype(np.int16)

    def read(start: int, stop: int) -> Blocks:
        pairs = alpha.rows(start, stop).read().astype(np.float32)
        first, scale = pairs[..., 0], pairs[..., -1]
        start, stop = start * spec.depth, stop * spec.depth
        if stream is None:
            codes = parts.buffer.rows(start, stop).read().view(np.int8)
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
    layer = quant_layer(spec, grid, parts.buffer.nbytes + alpha.nbytes, read, bias, encoding)
    return ConvLayer(**vars(layer), bias=bias)


def _floats(weight: Tensor, spec_for: SpecFor, bias: Tensor | None) -> ConvLayer:
    if not weight.size:
        raise UnsupportedLayer(NO_WEIGHTS)
    spec = spec_for(weight.size)
    weight = weight.reshape(*spec.shape)
    return ConvLayer(**vars(dense_layer(weight, spec.layout, bias, spec.groups)), weight=weight, bias=bias)


def counts_in_codes(conv: Table) -> bool:
    """Whether a layer has only one scale for the weight's times the input's over the output's."""
    has_tensor_scales = conv.has(3) and conv.table(3).number(5, "f") and conv.table(3).number(6, "f")
    return conv.has(4) and conv.table(4).array(2, "<f4").size > 0 and not has_tensor_scales


def _int8(conv: Table, parts: _Parts | None, spec_for: SpecFor) -> ConvLayer:
    """A layer for int8 inputs that keeps its codes, or its scales and an int32 bias, in `symmetricQuan`."""
    own = conv.table(4)
    if parts and parts.buffer.size and conv.table(3).number(2) == CODES:
        stream = _Codes(parts.buffer, conv.table(3).number(11, "?"), sparse=False)
        count, nbytes, listed = stream.count, parts.buffer.nbytes, stream.listed
    elif (raw := own.array(0, "i1")).size:
        count, nbytes, listed = raw.size, raw.size, lambda start, stop: raw.rows(start, stop).read()
    else:
        raise UnsupportedLayer("its int8 codes are absent, or in a form that is not read")
    spec, scale, bias = spec_for(count), own.array(2, "<f4"), conv.array(2, "<f4")
    if parts and not scale.size:
        scale, bias = parts.alpha, parts.bias
    if scale.size != spec.out_channels:
        raise UnsupportedLayer(f"it has {scale.size} scales for {spec.out_channels} output channels")

    def read(start: int, stop: int) -> Blocks:
        return Blocks(listed(start * spec.depth, stop * spec.depth), scale.rows(start, stop).read())

    if own.array(2, "<f4").size:
        steps = own.array(1, "<i4").reshape(spec.out_channels).read().astype(np.float64)
        with np.errstate(all="ignore"):
            if not counts_in_codes(conv):
                values = steps * scale.read() * conv.table(3).number(5, "f")
            else:  # both zero points are in the bias
                if input_zero := own.number(6, "b"):
                    steps += input_zero * listed(0, count).reshape(spec.out_channels, -1).sum(1)
                values = steps * scale.read() - own.number(7, "b")
            bias = conv.source.hold(values.astype(np.float32), conv.what)
    grid = Grid(8, spec.group_inputs, True, scale.dtype)
    own_bias = bias if bias.size else None
    return ConvLayer(**vars(quant_layer(spec, grid, nbytes + scale.nbytes, read, own_bias)), bias=own_bias)


def stored_weight(conv: Table, spec_for: SpecFor, weight_file: Callable[[], Source]) -> ConvLayer:
    """Describes the weight and bias of a Convolution2D table."""
    quan = conv.table(3) if conv.has(3) else None
    is_int8 = conv.has(4) and (conv.table(4).array(0, "i1").size or conv.table(4).array(2, "<f4").size)
    is_external = conv.array(6, "<i8").size > 1
    if quan is None and is_int8:
        return _int8(conv, None, spec_for)
    if quan is None:
        inline = [conv.array(1, "<f4"), conv.array(2, "<f4")]
        weight, bias = external_parts(conv, 6, weight_file, ["<f4", "<f4"]) if is_external else inline
        return _floats(weight, spec_for, bias if bias.size else None)

    alpha = quan.array(14, "<f2") if quan.number(15, "b") == 1 else quan.array(1, "<f4")
    parts = _Parts(quan.array(0, "u1"), alpha, conv.array(2, "<f4"), quan.array(13, "<u4"))
    if is_external:
        external = external_parts(conv, 6, weight_file, [part.dtype.str for part in parts])
        parts = _Parts(
            *(outside if outside.size else own for outside, own in zip(external, parts, strict=True))
        )
    own_bias, kind = parts.bias if parts.bias.size else None, quan.number(2)
    if is_int8 and (conv.table(4).array(2, "<f4").size or not parts.buffer.size):
        return _int8(conv, parts, spec_for)
    if parts.positions.size:
        return _sparse_floats(conv, parts, spec_for, own_bias)
    if kind == FLOAT16:
        halves = dataclasses.replace(parts.buffer, shape=(parts.buffer.size // 2,), dtype=np.dtype("<f2"))
        return _floats(halves, spec_for, own_bias)
    if kind not in (CODES, SPARSE_CODES, _RAW_INT8) and (kind or parts.buffer.size):
        raise UnsupportedLayer(f"its quantization type {kind} is not known")
    if not parts.buffer.size:
        raise UnsupportedLayer(NO_WEIGHTS)
    return _quantized(quan, parts, spec_for, own_bias)

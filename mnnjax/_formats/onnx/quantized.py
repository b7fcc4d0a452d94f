"""ONNX's quantized weights, all of the form w = (code - zero point) * scale, lowest bits first."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from mnnjax._formats.bit_fields import bit_fields, signed
from mnnjax._formats.checked_file import Tensor
from mnnjax._formats.contents import (
    Blocks,
    StoredLayer,
    UnsupportedLayer,
    is_float,
    quant_layer,
    read_whole,
    stored_spec,
)
from mnnjax._formats.onnx.constants import Constant
from mnnjax._formats.onnx.nodes import COMPUTED, QUANTIZED_BY_GRAPH, Node
from mnnjax._ops.quant.grid import Grid
from mnnjax._ops.resource import ceil_div, round_up
from mnnjax._weight_spec import WeightSpec

_CODE_TYPES = ("INT8", "UINT8", "INT4", "UINT4", "INT2", "UINT2")


class Codes(NamedTuple):
    """A quantized tensor. `axis` and `block` are as DequantizeLinear has them."""

    codes: Constant
    scale: Constant
    zero: Constant | None
    axis: Any = 1
    block: Any = 0

    @property
    def nbytes(self) -> int:
        return sum(part.data.nbytes for part in (self.codes, self.scale, self.zero) if part)


def _check_types(codes: Constant, scale: Constant, zero: Constant | None, bits: int) -> None:
    if codes.type.startswith("FLOAT"):
        raise UnsupportedLayer(f"{codes.type} (FP{codes.bits}) is not a uniform grid")
    if not re.fullmatch(r"U?INT\d+", codes.type):
        raise UnsupportedLayer(f"its codes are of {codes.type}, which is not read")
    if codes.type not in _CODE_TYPES or not 2 <= bits <= 8:
        raise UnsupportedLayer(f"its codes are {bits}-bit {codes.type}, but a resource holds 2 to 8 bits")
    if scale.type not in ("FLOAT", "FLOAT16", "BFLOAT16"):
        raise UnsupportedLayer(f"its scales are {scale.type}")
    if zero and zero.type != codes.type and not is_float(zero.data.dtype):
        raise UnsupportedLayer(f"its zero points are {zero.type}, but its codes are {codes.type}")


def _centred(constant: Constant, start: int, stop: int, bits: int) -> np.ndarray:
    """Reads codes as int8 around the middle of their range, whether they are stored signed or not."""
    fields = bit_fields(constant.data.as_bytes(), start, stop, bits, high_first=False)
    return signed(fields ^ np.uint8(1 << (bits - 1)) if constant.type.startswith("INT") else fields, bits)


def _grid(bits: int, block: int, symmetric: bool, scale: Constant) -> Grid:
    return Grid(bits, block, symmetric, np.dtype("f2" if symmetric and scale.type == "FLOAT16" else "f4"))


def _by_rows(
    spec: WeightSpec, parts: Codes, bits: int, block: int, row_length: int, bias: Tensor | None
) -> StoredLayer:
    """A matrix whose rows are output channels of `row_length` codes, padding included."""
    codes, scale, zero = parts[:3]
    _check_types(codes, scale, zero, bits)
    outputs, inputs, blocks = spec.out_channels, spec.group_inputs, ceil_div(spec.group_inputs, block)
    scales = scale.data.reshape(outputs, blocks)
    # These reshapes only check the sizes.
    codes.data.reshape(ceil_div(outputs * row_length * bits, 8 * codes.data.dtype.itemsize))
    # Zero points inside uint8 are packed row by row, while 4-bit types are packed as a whole.
    zeros_per_row = round_up(blocks * bits, 8) // bits if codes.type == "UINT8" else blocks
    has_float_zeros = zero is not None and is_float(zero.data.dtype)
    if zero:
        zero.data.reshape(
            outputs * blocks if has_float_zeros else ceil_div(outputs * zeros_per_row * bits, 8)
        )
    symmetric = zero is None and codes.type not in ("UINT4", "UINT2")  # for those, the default is 0

    def read(start: int, stop: int) -> Blocks:
        rows = _centred(codes, start * row_length, stop * row_length, bits).reshape(-1, row_length)
        factors = scales.rows(start, stop).read().astype(np.float32)
        points: Any = np.float32(-(1 << (bits - 1)))
        if zero and has_float_zeros:
            points += zero.data.reshape(outputs, blocks).rows(start, stop).read().astype(np.float32)
        elif zero:
            points = _centred(zero, start * zeros_per_row, stop * zeros_per_row, bits)
            points = points.reshape(stop - start, -1)[:, :blocks]
        return Blocks(rows[:, :inputs], factors, None if symmetric else -factors * points)

    return quant_layer(spec, _grid(bits, min(block, inputs), symmetric, scale), parts.nbytes, read, bias)


def matmul_nbits(node: Node, parts: Codes, bias: Tensor | None) -> StoredLayer:
    codes = parts.codes
    inputs, outputs, block, bits = *map(node.count, ("K", "N", "block_size")), node.count("bits", 4)
    if node.attributes.get("weight_prepacked"):
        raise UnsupportedLayer("its codes are prepacked for one kind of GPU")
    if bits not in (2, 4, 8) or block * bits % 8 or codes.type != "UINT8":
        raise UnsupportedLayer(f"MatMulNBits has no layout for {bits}-bit {codes.type} in blocks of {block}")
    spec = stored_spec(codes.data.source, codes.data.name, (inputs, outputs), "IO")
    return _by_rows(spec, parts, bits, block, round_up(inputs, block), bias)


def gather_block_quantized(node: Node, parts: Codes) -> StoredLayer:
    codes = parts.codes
    _check_types(codes, parts.scale, parts.zero, codes.bits)
    axes = node.attributes.get("gather_axis", 0), node.attributes.get("quantize_axis", 1)
    if len(codes.shape) != 2 or axes[0] not in (0, -2) or axes[1] not in (1, -1):
        raise UnsupportedLayer(
            f"it gathers along axis {axes[0]} of {codes.shape} and has blocks along axis {axes[1]}, but "
            "shared_gather takes rows with blocks along them"
        )
    block, bits = node.count("block_size", 128), node.count("bits", 4)
    bits = bits if codes.type == "UINT8" else codes.bits
    if bits not in (2, 4, 8) or codes.type == "INT8":
        raise UnsupportedLayer(f"GatherBlockQuantized has no layout for {bits}-bit {codes.type}")
    shape = (codes.shape[0], codes.shape[1] * codes.bits // bits)
    spec = stored_spec(codes.data.source, codes.data.name, shape, "OI")
    return _by_rows(spec, parts, bits, block, shape[1], None)


def block_rows(spec: WeightSpec, parts: Codes, offset: Constant | None, bias: Tensor | None) -> StoredLayer:
    """A weight as `export_model` writes it: each row of signed codes is a block, with a grid of its own."""
    codes, scale = parts[:2]
    _check_types(codes, scale, None, codes.bits)
    (count, length), outputs = codes.shape, spec.out_channels
    fits = count * length == outputs * spec.depth and not count % outputs and not length % spec.taps
    has_scale_per_row = scale.shape in ((count,), (count, 1))
    if not (fits and has_scale_per_row and spec.layout[0] == "O" and codes.type.startswith("INT")):
        raise UnsupportedLayer(COMPUTED)
    if offset and (offset.shape != (count, 1) or not is_float(offset.data.dtype)):
        raise UnsupportedLayer(COMPUTED)

    def read(start: int, stop: int) -> Blocks:
        grids = [part.data.reshape(outputs, count // outputs) for part in (scale, offset) if part]
        rows = _centred(codes, start * spec.depth, stop * spec.depth, codes.bits)
        return Blocks(rows, *(part.rows(start, stop).read() for part in grids))

    grid = _grid(codes.bits, length // spec.taps, offset is None, scale)
    return quant_layer(spec, grid, parts.nbytes + (offset.data.nbytes if offset else 0), read, bias)


def quantize_linear(parts: Codes) -> Constant:
    """The codes that a QuantizeLinear node makes of a float constant."""
    values, scale, zero, axis, block = parts
    if block or {values.type, scale.type} != {"FLOAT"} or not zero or zero.type not in ("INT8", "UINT8"):
        raise UnsupportedLayer(QUANTIZED_BY_GRAPH)
    shape = [
        size if scale.data.size > 1 and axis in (at, at - len(values.shape)) else 1
        for at, size in enumerate(values.shape)
    ]
    dtype = zero.data.dtype
    step, point = (part.data.reshape(*shape).read() for part in (scale, zero))
    with np.errstate(all="ignore"):
        codes = (np.rint(values.data.read() / step) + point).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    if np.isnan(codes).any():
        raise UnsupportedLayer("the graph quantizes a NaN in its weight")
    return Constant(values.data.source.hold(codes.astype(dtype), values.data.name), values.shape, zero.type)


def dequantize_linear(spec: WeightSpec, parts: Codes, bias: Tensor | None) -> StoredLayer:
    """A weight with a code for each element, and scales for the whole, along an axis, or in blocks."""
    codes, scale, zero, axis, block = parts
    bits = codes.bits
    _check_types(codes, scale, zero, bits)
    if not isinstance(axis, int) or not isinstance(block, int) or block < 0:
        raise UnsupportedLayer(f"its scales have axis={axis!r:.40} and block_size={block!r:.40}")
    if zero and zero.type != codes.type:
        raise UnsupportedLayer(f"its zero points are {zero.type}, but its codes are {codes.type}")
    count = max(scale.data.size, math.prod(zero.shape) if zero else 0)  # either may be one for all
    role = spec.layout[axis % len(spec.layout)]
    if count == 1 or (not block and role == "O"):
        block, shape = spec.group_inputs, (1 if count == 1 else spec.out_channels, 1)
    elif role == "I" and spec.taps == 1:
        rows, block = spec.out_channels if block else 1, block or 1
        shape = (rows, ceil_div(spec.group_inputs, block))
    else:
        raise UnsupportedLayer(
            f"its scales vary along axis {axis} of {spec.shape} in a way that blocks do not"
        )
    if not {math.prod(part.shape) for part in (scale, zero) if part} <= {1, math.prod(shape)}:
        raise codes.data.source.damaged(f"{scale.data.name} or its zero points do not fit {spec.shape}")
    unsigned_default = np.float32(-(1 << (bits - 1)) if codes.type.startswith("UINT") else 0)
    points = _centred(zero, 0, math.prod(zero.shape), bits) if zero else unsigned_default
    symmetric = codes.type.startswith("INT") and not points.any()

    def by_output(values: np.ndarray, rows: int, columns: int) -> np.ndarray:
        values = np.broadcast_to(values, rows * columns)
        matrix = values.reshape(rows, columns) if spec.layout[0] == "O" else values.reshape(columns, rows).T
        return np.broadcast_to(matrix, (spec.out_channels, columns))

    def load() -> Blocks:
        factors = scale.data.read().astype(np.float32).ravel()
        return Blocks(
            by_output(_centred(codes, 0, math.prod(spec.shape), bits), spec.out_channels, spec.depth),
            by_output(factors, *shape),
            None if symmetric else by_output(-factors * points, *shape),
        )

    grid = _grid(bits, min(block, spec.group_inputs), symmetric, scale)
    return quant_layer(spec, grid, parts.nbytes, read_whole(load), bias)

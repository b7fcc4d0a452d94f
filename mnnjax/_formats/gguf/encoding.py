"""Puts a weight into one of GGUF's types, if one holds it exactly."""

from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from mnnjax._formats.checked_file import row_ranges
from mnnjax._formats.contents import UnsupportedLayer, exact_float32
from mnnjax._formats.gguf.header import PLAIN_TYPES
from mnnjax._formats.gguf.writer import Encoded
from mnnjax._ops.quant.grid import QuantRows
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.rearrange import canonical, unpack, unstack
from mnnjax._ops.resource import is_resource

BLOCK = 32
WIDTHS = (4, 5, 8)

_PLAIN_CODES = {np.dtype(dtype): GGMLQuantizationType(code) for code, dtype in PLAIN_TYPES.items()}


def _halves(values: np.ndarray, what: str) -> np.ndarray:
    """Returns the bytes `[rows, blocks, 2]` of float16 numbers that equal the values."""
    with np.errstate(over="ignore"):
        halves = values.astype("<f2", order="C")
    if not (fits := np.isfinite(halves) & (halves == values)).all():
        raise UnsupportedLayer(f"has the {what} {values[~fits][0]:.9g}, which is no float16")
    return halves[..., None].view(np.uint8)


def _blocks(rows: QuantRows, block_size: int, width: int, has_minimum: bool) -> np.ndarray:
    """Returns the bytes `[rows, blocks, bytes]` of Q4_0, Q4_1, Q5_0, Q5_1 or Q8_0. IQ4_NL is as Q4_0."""
    codes: np.ndarray = rows.codes.reshape(len(rows.codes), -1, BLOCK).view(np.uint8)
    owners = np.arange(codes.shape[1]) * BLOCK // block_size
    unit = rows.coefficient[:, None].astype(np.float64)
    scale, middle = rows.scale[:, owners] * unit, 2 ** (width - 1)
    parts = [_halves(scale, "scale")]
    if has_minimum:
        parts.append(_halves(rows.offset[:, owners] * unit - middle * scale, "block minimum"))
    if width < 8:
        codes = codes + np.uint8(middle)
        if width == 5:
            parts.append(np.packbits(codes >> 4, axis=-1, bitorder="little"))
        codes = codes[..., : BLOCK // 2] & 15 | codes[..., BLOCK // 2 :] << 4
    return np.concatenate([*parts, codes], axis=-1)


def _quantized(resource: QuantResource) -> Encoded:
    shape = outputs, inputs = resource.spec.out_channels, resource.spec.depth
    width = min(width for width in WIDTHS if width >= resource.bits)
    has_minimum = not resource.symmetric and bool(np.asarray(resource.offset).any())
    if resource.levels not in (None, "iq4"):
        raise UnsupportedLayer(f'has levels={resource.levels!r}, but only those of "iq4" are written')
    if inputs % BLOCK:
        raise UnsupportedLayer(
            f"has {inputs} inputs, which are no whole blocks of {BLOCK}, so it must stay a float"
        )
    if resource.block_size % BLOCK:
        raise UnsupportedLayer(f"has blocks of {resource.block_size}, which is no multiple of {BLOCK}")
    if has_minimum and width == 8:
        raise UnsupportedLayer(f"has {resource.bits} bits and offsets, which no type has together")
    data = [
        _blocks(resource._rows(start, stop), resource.block_size, width, has_minimum)
        for start, stop in row_ranges(outputs, inputs)
    ]
    name = "IQ4_NL" if resource.levels else f"Q{width}_{int(has_minimum)}"
    return Encoded(shape, GGMLQuantizationType[name], np.concatenate(data))


def encode(weight: Any, layout: str) -> Encoded:
    """Encodes a vector, or matrices of this layout as `[..., outputs, inputs]`. Raises `UnsupportedLayer`."""
    is_stack = bool(weight.stack_shape) if is_resource(weight) else weight.ndim > 2
    if is_stack:
        members = unstack(weight) if is_resource(weight) else np.asarray(weight)
        parts = [encode(member, layout) for member in members]
        if len(kinds := {part.type.name for part in parts}) > 1:
            raise UnsupportedLayer(f"stacks matrices of the types {sorted(kinds)}, but a tensor has one")
        return Encoded((len(parts), *parts[0].shape), parts[0].type, np.stack([part.data for part in parts]))
    if isinstance(weight, QuantResource):
        if (weight.layout, weight.groups) != (layout, 1):
            raise UnsupportedLayer(f"was packed as {weight.layout!r}, but the model reads it as {layout!r}")
        return _quantized(weight)
    if is_resource(weight) and (stored := canonical(weight).get("weight")) is not None:
        values = weight.spec.from_matrix(stored)  # It keeps a type of 16 bits, which `unpack` would widen.
    else:
        values = np.asarray(unpack(weight) if is_resource(weight) else weight)
    values = values.T if layout == "IO" else values
    try:
        wide = exact_float32(values, "a value")
    except UnsupportedLayer as reason:
        raise UnsupportedLayer(f"is not finite in float32 ({reason})") from None
    is_narrow = values.ndim == 2 and values.dtype.name in ("float16", "bfloat16")  # ggml adds only float32
    values = values if is_narrow else wide
    return Encoded(values.shape, _PLAIN_CODES[values.dtype], values)

"""Reads GGUF versions 2 and 3.

The `gguf` package is not used: it trusts the header's counts, and builds arrays for every token of
the vocabulary, which takes seconds and hundreds of megabytes.
"""

import functools
import math
import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.contents import (
    Blocks,
    Contents,
    StoredLayer,
    is_float,
    quant_layer,
    stored_spec,
)
from mnnjax._formats.gguf.blocks import BLOCK_TYPES
from mnnjax._formats.named_weights import (
    NamedWeight,
    add_named_tensors,
    computed_weight,
    float_weight,
    unread_weight,
)
from mnnjax._formats.safetensors.checkpoint import all_shards
from mnnjax._formats.tensor_names import Names, is_weight_name
from mnnjax._ops.resource import round_up

_PLAIN_TYPES = {0: "f4", 1: "f2", 24: "i1", 25: "i2", 26: "i4", 27: "i8", 28: "f8", 30: jnp.bfloat16}
_NOT_UNIFORM = {
    **{16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S"},
    **{29: "IQ1_M", 39: "MXFP4", 40: "NVFP4"},
}
_OTHER_TYPES = {9: "Q8_1", 34: "TQ1_0", 35: "TQ2_0", 41: "Q1_0"}
_VALUE_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_UINT32, _STRING, _ARRAY = 4, 8, 9
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
_STACK = re.compile(r"_(ch)?exps|attn_[kv]_b|time_mix_w2")  # a matrix for each expert, head or mixture
_MOST_ENTRIES = 1 << 22  # in a list of the header; the largest vocabularies have a few 100,000


class _Entry(NamedTuple):
    source: Source
    name: str
    shape: tuple[int, ...]
    type: int
    offset: int
    true_shape: tuple[int, ...]  # diffusion models reshape a tensor to rows of whole blocks


class _Header:
    """A cursor over the header."""

    def __init__(self, source: Source) -> None:
        self.source, self.position = source, 4

    def skip(self, size: int) -> int:
        self.source.check(self.position, size, "a header field")
        self.position += size
        return self.position - size

    def uint(self, size: int) -> int:
        return int.from_bytes(self.source.read(self.skip(size), size, "a header field"), "little")

    def count(self) -> int:
        count = self.uint(8)
        self.source.check(self.position, 8 * count, f"a list of {count} entries")
        if count > _MOST_ENTRIES:
            raise self.source.damaged(f"its header lists {count} entries, over the limit of {_MOST_ENTRIES}")
        return count

    def name(self) -> str:
        size = self.uint(8)
        start = self.skip(size)
        if not 0 < size < 1 << 16:
            raise self.source.damaged(f"its header has a name of {size} bytes")
        return self.source.read(start, size, "a name").decode(errors="replace")

    def shape(self) -> tuple[int, ...]:
        kind, count = self.uint(4), self.uint(8)
        if kind not in (4, 5, 10, 11) or count > 8:
            raise self.source.damaged(f"its header has a shape of {count} values of type {kind}")
        return tuple(self.uint(_VALUE_SIZES[kind]) for _ in range(count))

    def skip_value(self, kind: int, depth: int = 0) -> None:
        if kind in _VALUE_SIZES:
            self.skip(_VALUE_SIZES[kind])
        elif kind == _STRING:
            self.skip(self.uint(8))
        elif kind != _ARRAY or depth > 8:
            raise self.source.damaged(f"its header has a value of the unknown type {kind}")
        elif (element := self.uint(4)) in _VALUE_SIZES:
            self.skip(self.uint(8) * _VALUE_SIZES[element])
        else:
            for _ in range(self.count()):
                self.skip_value(element, depth + 1)


def _read_entries(source: Source, true_shapes: dict[str, tuple[int, ...]]) -> list[_Entry]:
    """Also adds to `true_shapes`, since only the first part of a split file has the metadata."""
    if source.read(0, 4, "the signature") != b"GGUF":
        raise source.error('this is not a GGUF file: it does not start with "GGUF".')
    header = _Header(source)
    version = header.uint(4)
    if version not in (2, 3):
        kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise source.error(f"this is {kind}, but only little-endian versions 2 and 3 are read. Convert it.")
    tensors, alignment = header.count(), 32
    for _ in range(header.count()):
        key = header.name(), header.uint(4)
        if key == ("general.alignment", _UINT32):
            alignment = header.uint(4)
        elif key[0].startswith(_ORIGINAL_SHAPE) and key[1] == _ARRAY:
            true_shapes[key[0].removeprefix(_ORIGINAL_SHAPE)] = header.shape()
        else:
            header.skip_value(key[1])
    if alignment.bit_count() != 1:
        raise source.damaged(f"its alignment of {alignment} is no power of two")
    entries = []
    for _ in range(tensors):
        name, rank = header.name(), header.uint(4)
        if rank > 4:
            raise source.damaged(f"tensor {name!r} has {rank} axes")
        shape = tuple(header.uint(8) for _ in range(rank))[::-1]
        if math.prod(true_shapes.setdefault(name, shape)) != math.prod(shape):
            raise source.damaged(f"tensor {name!r} of shape {shape} is said to have been {true_shapes[name]}")
        entries.append(_Entry(source, name, shape, header.uint(4), header.uint(8), true_shapes[name]))
    start = round_up(header.position, alignment)
    return [entry._replace(offset=start + entry.offset) for entry in entries]


def _blocks(entry: _Entry) -> Tensor:
    """A quantized tensor as `[blocks, bytes]`."""
    kind, label = BLOCK_TYPES[entry.type], f"tensor {entry.name!r}"
    if not entry.shape or entry.shape[-1] % kind.weights:
        raise entry.source.damaged(f"{label} of shape {entry.shape} is not made of {kind.name} blocks")
    return entry.source.tensor(
        entry.offset, (math.prod(entry.shape) // kind.weights, kind.nbytes), "u1", label
    )


def _dequantized(entry: _Entry) -> np.ndarray:
    kind = BLOCK_TYPES[entry.type]
    with np.errstate(all="ignore"):
        codes, scale, offset = kind.decode(_blocks(entry).read())
        values = codes.reshape(-1, kind.grid.block_size) * scale.astype(np.float32).reshape(-1, 1)
        return (values if offset is None else values + offset.reshape(-1, 1)).reshape(entry.true_shape)


def _quantized(entry: _Entry) -> NamedWeight:
    source, shape = entry.source, entry.true_shape
    if entry.type not in BLOCK_TYPES:
        source.check(entry.offset, 1, f"tensor {entry.name!r}")
        if entry.type in _NOT_UNIFORM:
            return unread_weight(entry.name, f"{_NOT_UNIFORM[entry.type]} is not a uniform grid")
        return unread_weight(entry.name, f"GGUF type {_OTHER_TYPES.get(entry.type, entry.type)} is not read")
    kind, data = BLOCK_TYPES[entry.type], _blocks(entry)

    def describe(layout: str, bias: Tensor | None) -> StoredLayer:
        spec = stored_spec(source, entry.name, shape, layout)
        if spec.taps > 1 or spec.depth % kind.weights or layout[0] != "O":  # blocks cross channels or taps
            compute = functools.partial(_dequantized, entry)
            return computed_weight(source, shape, (entry.name,), kind.name, data.nbytes, compute).describe(
                layout, bias
            )
        rows = data.reshape(spec.out_channels, spec.depth // kind.weights, kind.nbytes)

        def read(start: int, stop: int) -> Blocks:
            return kind.decode(rows.rows(start, stop).read().reshape(-1, kind.nbytes))

        return quant_layer(spec, kind.grid, data.nbytes, read, bias, kind.name)

    return NamedWeight(shape, (entry.name,), describe)


def _with_layout(entry: _Entry, weight: NamedWeight) -> NamedWeight:
    """ggml multiplies by the rows of a matrix, whatever it is called. Kernels are as in PyTorch."""
    name, rank = entry.name, len(weight.shape)
    if "ssm_conv1d" in name or "shortconv.conv" in name:
        return unread_weight(name, "it is a depthwise kernel that has lost its axis of input channels")
    if rank == 3 and (_STACK.search(name) or (entry.type in BLOCK_TYPES and entry.shape == weight.shape)):
        return weight._replace(layout="OOI")
    return weight._replace(layout="OI") if rank == 2 and not is_weight_name(name) else weight


def read_gguf(source: Source) -> Contents:
    true_shapes: dict[str, tuple[int, ...]] = {}
    entries = [entry for shard in all_shards(source) for entry in _read_entries(shard, true_shapes)]
    names = Names({entry.name: entry.true_shape for entry in entries})
    tensors: dict[str, Tensor] = {}
    weights: dict[str, NamedWeight] = {}
    for entry in entries:
        name = entry.name
        if name in tensors or name in weights:
            raise source.damaged(f"it has two tensors called {name!r}")
        if entry.type in _PLAIN_TYPES:
            dtype = _PLAIN_TYPES[entry.type]
            tensors[name] = entry.source.tensor(entry.offset, entry.true_shape, dtype, f"tensor {name!r}")
            if names.may_be_weight(name) and (is_float(tensors[name].dtype) or is_weight_name(name)):
                weights[name] = _with_layout(entry, float_weight(name, tensors[name]))
        elif entry.type in BLOCK_TYPES and len(entry.true_shape) < 2:  # a bias or a norm
            tensors[name] = entry.source.hold(_dequantized(entry), f"tensor {name!r}")
        else:
            weights[name] = _with_layout(entry, _quantized(entry))
    contents = Contents("GGUF")
    add_named_tensors(contents, tensors, weights)
    return contents

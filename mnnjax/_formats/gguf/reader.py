"""Reads GGUF versions 2 and 3.

The `gguf` package is not used: it trusts the header's counts, and builds arrays for every token of
the vocabulary, which takes seconds and hundreds of megabytes.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.contents import (
    OUTPUT_FIRST,
    Blocks,
    Contents,
    StoredLayer,
    UnsupportedLayer,
    add_named_tensors,
    dense_layer,
    is_float,
    is_side_tensor,
    quant_layer,
    stored_spec,
)
from mnnjax._formats.gguf.blocks import BLOCK_TYPES
from mnnjax._formats.safetensors.checkpoint import all_shards
from mnnjax._ops.resource import round_up

_PLAIN_TYPES = {0: "f4", 1: "f2", 24: "i1", 25: "i2", 26: "i4", 27: "i8", 28: "f8", 30: jnp.bfloat16}
_NOT_UNIFORM = {
    **dict(enumerate(["IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS"], 16)),
    **{29: "IQ1_M", 39: "MXFP4", 40: "NVFP4"},
}
_OTHER_TYPES = {9: "Q8_1", 34: "TQ1_0", 35: "TQ2_0", 41: "Q1_0"}
_VALUE_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_UINT32, _STRING, _ARRAY = 4, 8, 9
_MOST_ENTRIES = 1 << 22  # in a list of the header; the largest vocabularies have a few 100,000


class _Entry(NamedTuple):
    source: Source
    name: str
    shape: tuple[int, ...]
    type: int
    offset: int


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


def _read_entries(source: Source) -> list[_Entry]:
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
        entries.append(_Entry(source, name, shape, header.uint(4), header.uint(8)))
    start = round_up(header.position, alignment)
    return [entry._replace(offset=start + entry.offset) for entry in entries]


def _quantized(entry: _Entry, bias: Tensor | None) -> StoredLayer:
    source, shape, label = entry.source, entry.shape, f"tensor {entry.name!r}"
    if entry.type not in BLOCK_TYPES:
        source.check(entry.offset, 1, label)
        if entry.type in _NOT_UNIFORM:
            raise UnsupportedLayer(f"{_NOT_UNIFORM[entry.type]} is not a uniform grid")
        raise UnsupportedLayer(f"GGUF type {_OTHER_TYPES.get(entry.type, entry.type)} is not read")
    kind = BLOCK_TYPES[entry.type]
    if not shape or shape[-1] % kind.weights:
        raise source.damaged(f"{label} of shape {shape} is not made of {kind.name} blocks")
    shape = (1, *shape) if len(shape) == 1 else shape
    spec = stored_spec(source, label, shape, "I".rjust(len(shape), "O"))
    data = source.tensor(
        entry.offset, (spec.out_channels, shape[-1] // kind.weights, kind.nbytes), "u1", label
    )

    def read(start: int, stop: int) -> Blocks:
        return kind.decode(data.rows(start, stop).read().reshape(-1, kind.nbytes))

    return quant_layer(spec, kind.grid, data.nbytes, read, bias, kind.name)


def read_gguf(source: Source) -> Contents:
    tensors: dict[str, Tensor] = {}
    describe: dict[str, Any] = {}
    for entry in [entry for shard in all_shards(source) for entry in _read_entries(shard)]:
        name, rank = entry.name, len(entry.shape)
        if name in tensors or name in describe:
            raise source.damaged(f"it has two tensors called {name!r}")
        if entry.type not in _PLAIN_TYPES:
            describe[name] = functools.partial(_quantized, entry)
            continue
        tensor = entry.source.tensor(entry.offset, entry.shape, _PLAIN_TYPES[entry.type], f"tensor {name!r}")
        tensors[name] = tensor
        if rank >= 2 and is_float(tensor.dtype) and not is_side_tensor(name):
            layout = "OOI" if rank == 3 and "_exps" in name else OUTPUT_FIRST[rank]  # a matrix an expert
            describe[name] = functools.partial(dense_layer, tensor, layout)
    contents = Contents("GGUF")
    add_named_tensors(contents, tensors, describe)
    return contents

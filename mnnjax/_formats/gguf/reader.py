"""The tensors of a GGUF file, as layers or as a model's parameters."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import gguf
import numpy as np

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.contents import (
    Blocks,
    Contents,
    StoredLayer,
    UnsupportedLayer,
    is_float,
    quant_layer,
    stored_spec,
)
from mnnjax._formats.gguf.blocks import BLOCK_TYPES
from mnnjax._formats.gguf.header import PLAIN_TYPES, Entry, read_header
from mnnjax._formats.named_weights import (
    NamedWeight,
    add_named_tensors,
    computed_weight,
    float_weight,
    unread_weight,
)
from mnnjax._formats.tensor_names import TensorNames, is_weight_name

_STACK = re.compile(r"_(ch)?exps|attn_[kv]_b|time_mix_w2")  # a matrix for each expert, head or mixture


def _why_unread(entry: Entry) -> str:
    name = next((kind.name for kind in gguf.GGMLQuantizationType if kind == entry.type), str(entry.type))
    if name.startswith("IQ") or name.endswith("FP4"):
        return f"{name} is not a uniform grid"
    return f"GGUF type {name} is not read"


def _plain(entry: Entry) -> Tensor:
    return entry.source.tensor(
        entry.offset, entry.true_shape, PLAIN_TYPES[entry.type], f"tensor {entry.name!r}"
    )


def _blocks(entry: Entry) -> Tensor:
    """A quantized tensor as `[blocks, bytes]`."""
    kind, label = BLOCK_TYPES[entry.type], f"tensor {entry.name!r}"
    if not entry.shape or entry.shape[-1] % kind.weights:
        raise entry.source.damaged(f"{label} of shape {entry.shape} is not made of {kind.name} blocks")
    return entry.source.tensor(
        entry.offset, (math.prod(entry.shape) // kind.weights, kind.nbytes), "u1", label
    )


def _dequantized(entry: Entry) -> np.ndarray:
    kind = BLOCK_TYPES[entry.type]
    with np.errstate(all="ignore"):
        codes, scale, offset = kind.decode(_blocks(entry).read())
        steps = kind.grid.steps(codes).reshape(-1, kind.grid.block_size)
        values = steps * scale.astype(np.float32).reshape(-1, 1)
        return (values if offset is None else values + offset.reshape(-1, 1)).reshape(entry.true_shape)


def _quantized(entry: Entry) -> NamedWeight:
    source, shape = entry.source, entry.true_shape
    if entry.type not in BLOCK_TYPES:
        source.check(entry.offset, 1, f"tensor {entry.name!r}")
        return unread_weight(entry.name, _why_unread(entry))
    kind, data = BLOCK_TYPES[entry.type], _blocks(entry)

    def describe(layout: str, bias: Tensor | None) -> StoredLayer:
        spec = stored_spec(source, entry.name, shape, layout)
        if spec.taps > 1 or spec.depth % kind.weights or layout[0] != "O":  # blocks cross channels or taps
            compute = functools.partial(_dequantized, entry)
            floats = computed_weight(source, shape, (entry.name,), kind.name, data.nbytes, compute)
            return floats.describe(layout, bias)
        rows = data.reshape(spec.out_channels, spec.depth // kind.weights, kind.nbytes)

        def read(start: int, stop: int) -> Blocks:
            return kind.decode(rows.rows(start, stop).read().reshape(-1, kind.nbytes))

        return quant_layer(spec, kind.grid, data.nbytes, read, bias, kind.name)

    return NamedWeight(shape, (entry.name,), describe)


def _with_layout(entry: Entry, weight: NamedWeight) -> NamedWeight:
    """ggml multiplies by the rows of a matrix, whatever it is called. Kernels are as in PyTorch."""
    name, rank = entry.name, len(weight.shape)
    if "ssm_conv1d" in name or "shortconv.conv" in name:
        return unread_weight(name, "it is a depthwise kernel that has lost its axis of input channels")
    if rank == 3 and (_STACK.search(name) or (entry.type in BLOCK_TYPES and entry.shape == weight.shape)):
        return weight._replace(layout="OOI")
    return weight._replace(layout="OI") if rank == 2 and not is_weight_name(name) else weight


def matrices(entry: Entry) -> list[Entry]:
    """Takes a stack of matrices apart, without reading it. Raises `UnsupportedLayer`."""
    if entry.type not in PLAIN_TYPES and entry.type not in BLOCK_TYPES:
        raise UnsupportedLayer(_why_unread(entry))
    count, shape = entry.shape[0], entry.shape[1:]
    size = (_plain(entry) if entry.type in PLAIN_TYPES else _blocks(entry)).nbytes // count
    return [entry._replace(shape=shape, offset=entry.offset + index * size) for index in range(count)]


def read_parameter(entry: Entry, layout: str, in_order: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Reads a vector or a matrix, as float32 or as a resource. Raises `UnsupportedLayer`.

    `in_order` puts the file's rows, whether of values or of bytes, in the order of the outputs.
    """
    entry = entry._replace(true_shape=entry.shape)
    if entry.type in PLAIN_TYPES:
        if not is_float((tensor := _plain(entry)).dtype):
            raise UnsupportedLayer(f"it is {tensor.dtype}, not a float")
        values = in_order(tensor.read()).astype(np.float32, copy=False)
        return values.T if layout == "IO" else values
    if entry.type not in BLOCK_TYPES:
        raise UnsupportedLayer(_why_unread(entry))
    if len(entry.shape) == 1:
        return in_order(_dequantized(entry))
    kind, data = BLOCK_TYPES[entry.type], in_order(_blocks(entry).read().reshape(entry.shape[0], -1))
    spec = stored_spec(entry.source, entry.name, entry.shape, "OI").with_layout(layout)

    def read(start: int, stop: int) -> Blocks:
        return kind.decode(data[start:stop].reshape(-1, kind.nbytes))

    return quant_layer(spec, kind.grid, data.nbytes, read, None).build()


def read_gguf(source: Source) -> Contents:
    _, entries = read_header(source)
    names = TensorNames({name: entry.true_shape for name, entry in entries.items()})
    tensors: dict[str, Tensor] = {}
    weights: dict[str, NamedWeight] = {}
    for name, entry in entries.items():
        if entry.type in PLAIN_TYPES:
            tensors[name] = _plain(entry)
            if names.may_be_weight(name) and (is_float(tensors[name].dtype) or is_weight_name(name)):
                weights[name] = _with_layout(entry, float_weight(name, tensors[name]))
        elif entry.type in BLOCK_TYPES and len(entry.true_shape) < 2:  # a bias or a norm
            tensors[name] = entry.source.hold(_dequantized(entry), f"tensor {name!r}")
        else:
            weights[name] = _with_layout(entry, _quantized(entry))
    contents = Contents("GGUF")
    add_named_tensors(contents, tensors, weights)
    return contents

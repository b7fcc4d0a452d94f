"""Parses an ONNX model while leaving its weights in the file.

`onnx.load` holds the file's bytes and their parsed copy together, which is twice the file before
any resource exists. So large tensors are cut out of the protobuf first, and read when needed.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.contents import bit_fields
from mnnjax._ops.resource import ceil_div

# The fields that lead from a model to its tensors, by message and field number.
_NESTED = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {4: "data", 9: "data"},  # packed float_data has the same bytes as raw_data
}
_SMALL = 1024  # bytes; shorter messages are left whole
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_PLACE = "mnnjax:place"  # an external_data key: where the cut data lies in the model file

_NARROW_TYPES = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}
_NARROW_TYPES |= {"FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


def _read_varint(source: Source, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = source.number("B", position + index, "a field")
        value |= (byte & 127) << (7 * index)
        if byte < 128:
            return value, position + index + 1
    raise source.damaged("it is not an ONNX model")


def varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def _without_data(
    source: Source, message: str, position: int, end: int, most_nodes: float, depth: int = 0
) -> bytearray:
    result, nodes = bytearray(), 0
    while position < end:
        tag, body = _read_varint(source, position)
        if tag & 7 in _FIXED_SIZES:
            size = _FIXED_SIZES[tag & 7]
        elif tag >> 3 and tag & 7 in (_VARINT, _BYTES):
            size, body = _read_varint(source, body)
            size = size if tag & 7 == _BYTES else 0
        else:
            raise source.damaged("it is not an ONNX model")
        source.check(body, size, "a field")
        if body + size > end or depth > 64:
            raise source.damaged(f"a field overruns its {message}")
        if _NESTED[message].get(tag >> 3) == "node" and (nodes := nodes + 1) > most_nodes:
            raise source.error(f"its graph has more than {most_nodes} nodes, the limit. Split the model.")
        nested = _NESTED[message].get(tag >> 3) if size > _SMALL else None
        if nested == "data":
            result += onnx.TensorProto(
                external_data=[{"key": _PLACE, "value": f"{body} {size}"}]
            ).SerializeToString()
        elif nested:
            inner = _without_data(source, nested, body, body + size, most_nodes, depth + 1)
            result += varint(tag) + varint(len(inner)) + inner
        else:
            result += source.read(position, body + size - position, "a field")
        position = body + size
    return result


def read_model(source: Source, most_nodes: float = math.inf) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(bytes(_without_data(source, "model", 0, source.size, most_nodes)))
    except (DecodeError, UnicodeDecodeError):
        raise source.damaged("it is not an ONNX model") from None
    if not model.HasField("graph") or not model.opset_import:
        raise source.error("it lacks a graph or an operator set, so it is truncated or is no ONNX model.")
    return model


def bodies_of(graph: Any) -> list[Any]:
    return [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]


def all_graphs(graph: Any) -> list[Any]:
    return [graph, *(inner for body in bodies_of(graph) for inner in all_graphs(body))]


class Constant(NamedTuple):
    """An ONNX tensor. Types narrower than a byte have their packed bytes as `data`."""

    data: Tensor
    shape: tuple[int, ...]
    type: str

    @property
    def bits(self) -> int:
        return _NARROW_TYPES.get(self.type, 8 * self.data.dtype.itemsize)

    def read(self) -> np.ndarray:
        """The values, with narrow ones unpacked."""
        if self.bits >= 8:
            return self.data.read()
        fields = bit_fields(self.data, 0, math.prod(self.shape), self.bits, high_first=False)
        return fields.view(dtype_of(self.type)).reshape(self.shape)


def dtype_of(kind: str | int) -> np.dtype:
    """By a data type's name or number."""
    return onnx.helper.tensor_dtype_to_np_dtype(
        onnx.TensorProto.DataType.Value(kind) if isinstance(kind, str) else kind
    )


def type_name(number: int) -> str:
    names = onnx.TensorProto.DataType
    return names.Name(number) if number in names.values() else f"type {number}"


def read_constant(model_file: Source, proto: Any) -> Constant:
    source, shape, label = model_file, tuple(proto.dims), f"tensor {proto.name!r}"
    entries = {entry.key: entry.value for entry in proto.external_data}
    is_external = proto.data_location == onnx.TensorProto.EXTERNAL
    kind = type_name(proto.data_type)
    if kind == "STRING" or kind.startswith("type "):  # the second is newer than the onnx package
        return Constant(source.tensor(0, (0,), "u1", label), shape, kind)
    try:
        dtype: Any = dtype_of(kind)
        if _PLACE in entries:
            offset, size = map(int, entries[_PLACE].split())
        elif is_external:
            location, offset = entries["location"] + "", int(entries.get("offset", 0))
            size = int(entries.get("length", 0))
        else:
            raw = proto.raw_data or onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(proto)).raw_data
            source, offset, size = Source(source.path, raw), 0, len(raw)
    except (ValueError, KeyError, TypeError) as error:
        raise source.damaged(f"{label} is malformed ({error})") from None
    if is_external and _PLACE not in entries:
        source = source.beside(location)
    if kind in _NARROW_TYPES:
        data = source.tensor(offset, (ceil_div(math.prod(shape) * _NARROW_TYPES[kind], 8),), "u1", label)
    else:
        data = source.tensor(offset, shape, dtype, label)
    if min(shape, default=0) < 0 or (size and size != data.nbytes):
        raise model_file.damaged(f"{label} of shape {shape} has {size} bytes")
    return Constant(data, shape, kind)

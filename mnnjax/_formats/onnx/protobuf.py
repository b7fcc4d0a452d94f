"""Parses an ONNX model while leaving its weights in the file.

`onnx.load` holds the file's bytes and their parsed copy together, which is twice the file before
any resource exists. So large tensors are cut out of the protobuf first, and read when needed.
"""

import math
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from mnnjax._formats.checked_file import Source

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
PLACE_KEY = "mnnjax:place"  # an external_data key: where the cut data lies in the model file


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
    """Copies the message between two positions, with a note of its place instead of each large array."""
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
            place = {"key": PLACE_KEY, "value": f"{body} {size}"}
            result += onnx.TensorProto(external_data=[place]).SerializeToString()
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

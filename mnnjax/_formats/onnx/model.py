"""An imported ONNX model, and writing it back with other weights, one tensor at a time."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any, BinaryIO

import numpy as np
import onnx

from mnnjax._compress.int8.scheme import Int8
from mnnjax._compress.schemes import Layer, Quant, Scheme, Sparse
from mnnjax._formats.checked_file import Source
from mnnjax._formats.graph.exact_weights import with_dense_codes
from mnnjax._formats.graph.instructions import MOST_NODES
from mnnjax._formats.graph.model import Model, check_file_size
from mnnjax._formats.onnx.graph import read_graph
from mnnjax._formats.onnx.integer_nodes import IntegerNodes
from mnnjax._formats.onnx.nodes import RUNTIME, Scope
from mnnjax._formats.onnx.parse import parse
from mnnjax._formats.onnx.protobuf import varint
from mnnjax._formats.onnx.rounding_places import products_with
from mnnjax._formats.onnx.weight_nodes import MOST_FOLDED, Initializer, WeightNodes
from mnnjax._ops.resource import is_resource
from mnnjax._ops.sparse.resource import SparseResource

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in a model, a graph and a tensor
_IR_FOR_INITIALIZERS = 4  # before this version, every initializer had to be an input


def _field_head(number: int, size: int) -> bytes:
    return varint(number << 3 | 2) + varint(size)


def _write_model(stream: BinaryIO, model: Any, initializers: list[Initializer]) -> None:
    """Writes what `onnx.save` would with these initializers, but without holding them."""
    heads = []
    for tensor in initializers:
        without_data = onnx.TensorProto(name=tensor.name, dims=tensor.shape, data_type=tensor.type)
        head = without_data.SerializeToString() + _field_head(_RAW_DATA, tensor.nbytes)
        heads.append(_field_head(_INITIALIZER, len(head) + tensor.nbytes) + head)
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    size = len(graph) + sum(map(len, heads)) + sum(tensor.nbytes for tensor in initializers)
    start = model.SerializeToString() + _field_head(_GRAPH, size)
    check_file_size(len(start) + size)
    stream.write(start + graph)
    for head, tensor in zip(heads, initializers, strict=True):
        stream.write(head)
        written = sum(stream.write(np.ravel(chunk).view(np.uint8).data) for chunk in tensor.chunks)
        assert written == tensor.nbytes, tensor.name


def _live_nodes(scope: Scope, nodes: list[Any]) -> tuple[list[Any], set[str]]:
    """Keeps the nodes that the outputs depend on, and names the tensors that they read."""
    captures = {node.outputs[0]: node.reads for node in scope.nodes if node.bodies}
    needed, live = set(scope.outputs), []
    for node in reversed(nodes):
        if needed.intersection(filter(None, node.output)):
            needed.update(node.input, captures.get(node.output[0], ()))
            live.append(node)
    return live[::-1], needed


@functools.singledispatch
def _nearest(scheme: Scheme, layer: Layer) -> Scheme:
    return scheme


@_nearest.register
def _nearest_quant(scheme: Quant, layer: Layer) -> Scheme:
    return dataclasses.replace(scheme, symmetric=True) if math.prod(layer.shape) > MOST_FOLDED else scheme


@_nearest.register
def _nearest_sparse(scheme: Sparse, layer: Layer) -> Scheme:
    if not scheme.bits:
        raise ValueError(
            "exportable: ONNX has no form for sparse floats. Use Quant(8), Sparse(sparsity, bits=8), or a "
            ".mnn file."
        )
    return scheme


@_nearest.register
def _nearest_int8(scheme: Int8, layer: Layer) -> Scheme:
    """ONNX Runtime multiplies codes of 8 bits exactly only as unsigned ones, which is slower."""
    return dataclasses.replace(scheme, weight_bits=scheme.weight_bits or "mixed")


class OnnxModel(Model):
    _SUFFIX = ".onnx"
    _WIDTHS = (4, 8)

    def __init__(self, source: Source) -> None:
        self._file = parse(source, MOST_NODES, as_stored=False)
        super().__init__(source, read_graph(self._file))

    def _takes_shape(self, name: str, shape: tuple[int, ...]) -> bool:
        declared = self.inputs[name].shape
        fits = (wanted in (None, size) for wanted, size in zip(declared, shape, strict=True))
        return declared == (...,) or (len(declared) == len(shape) and all(fits))

    def _can_round_inputs(self, name: Any) -> bool:
        """Whether every product with a weight is one before which a QuantizeLinear can stand."""
        is_float32 = self._file.constants[name].type == "FLOAT"
        return is_float32 and products_with(self._file.scope, name) is not None

    def _nearest_scheme(self, key: Hashable, layer: Layer, scheme: Scheme) -> Scheme | None:
        if key not in self._file.constants:
            return None
        if scheme._takes_grid and not self._can_round_inputs(key):
            return Quant(8).for_layer(layer)
        return _nearest(scheme, layer)

    def _refusal(self, key: Hashable, value: Any) -> str | None:
        if key not in self._file.constants:
            return "the file has it quantized already, so it cannot change. Compress the float model."
        if isinstance(value, SparseResource) and (not value.bits or value.stack_shape):
            return (
                "ONNX has no form for sparse floats. Use Quant or bits=8, or write its zeros with decompress."
            )
        if is_resource(value) and value._has_grid and not self._can_round_inputs(key):
            return "only a float32 product outside subgraphs can round its input to a grid. Use Quant(8)."
        return None

    def _write(self, stream: BinaryIO, changed: Mapping[Hashable, Any]) -> None:
        changed = {name: with_dense_codes(value) for name, value in changed.items()}
        added = WeightNodes(self._file)
        integers = IntegerNodes(self._file, changed, added)
        for name, constant in self._file.constants.items():
            if integers.replaces(name):
                continue
            if name in changed:
                added.add(changed[name], name)
            else:
                kind, data = onnx.TensorProto.DataType.Value(constant.type), constant.data
                added.initializers.append(Initializer(name, constant.shape, kind, data.nbytes, data.chunks()))
        nodes, needed = _live_nodes(self._file.scope, added.nodes + integers.all_nodes())
        model = onnx.ModelProto()
        model.CopyFrom(self._file.proto)
        model.graph.ClearField("node")
        model.graph.node.extend(nodes)
        if RUNTIME in {node.domain for node in nodes} - {entry.domain for entry in model.opset_import}:
            model.opset_import.add(domain=RUNTIME, version=1)
        model.ir_version = max(model.ir_version, _IR_FOR_INITIALIZERS)
        _write_model(stream, model, [tensor for tensor in added.initializers if tensor.name in needed])

"""An imported ONNX model, and writing it back with other weights, one tensor at a time."""

import collections
import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any, BinaryIO

import numpy as np
import onnx

from mnnjax._compress.schemes import Layer, Quant, Scheme, Sparse
from mnnjax._formats.checked_file import Source
from mnnjax._formats.graph.instructions import MOST_NODES
from mnnjax._formats.graph.model import Model, check_file_size
from mnnjax._formats.onnx.constants import read_model, varint
from mnnjax._formats.onnx.graph import opset_of, read_graph, tidy
from mnnjax._formats.onnx.nodes import RUNTIME
from mnnjax._formats.onnx.weight_nodes import MOST_FOLDED, Initializer, WeightNodes
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.sparse.resource import SparseResource

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in a model, a graph and a tensor
_IR_FOR_INITIALIZERS = 4  # before this version, every initializer had to be an input


def _field_head(number: int, size: int) -> bytes:
    return varint(number << 3 | 2) + varint(size)


def _write_model(stream: BinaryIO, model: Any, initializers: list[Initializer]) -> None:
    """As `onnx.save` would with these initializers, but without holding them."""
    heads = []
    for each in initializers:
        head = onnx.TensorProto(name=each.name, dims=each.shape, data_type=each.type).SerializeToString()
        head += _field_head(_RAW_DATA, each.nbytes)
        heads.append(_field_head(_INITIALIZER, len(head) + each.nbytes) + head)
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    size = len(graph) + sum(map(len, heads)) + sum(each.nbytes for each in initializers)
    start = model.SerializeToString() + _field_head(_GRAPH, size)
    check_file_size(len(start) + size)
    stream.write(start + graph)
    for head, each in zip(heads, initializers, strict=True):
        stream.write(head)
        written = sum(stream.write(np.ravel(chunk).view(np.uint8).data) for chunk in each.chunks)
        assert written == each.nbytes, each.name


class OnnxModel(Model):
    _SUFFIX = ".onnx"

    def __init__(self, source: Source) -> None:
        self._proto = read_model(source, MOST_NODES)
        tidy(source, self._proto.graph)
        graph, self._tensors = read_graph(source, self._proto)
        self._proto.graph.ClearField("initializer")
        self._readers: dict[Hashable, list[Any]] = collections.defaultdict(list)
        for node in (*self._proto.graph.node, onnx.NodeProto(input=graph.outputs)):
            for name in set(node.input):
                self._readers[name].append(node)
        super().__init__(source, graph)

    def _takes_shape(self, name: str, shape: tuple[int, ...]) -> bool:
        declared = self.inputs[name].shape
        fits = (wanted in (None, size) for wanted, size in zip(declared, shape, strict=True))
        return declared == (...,) or (len(declared) == len(shape) and all(fits))

    def _nearest_scheme(self, key: Hashable, layer: Layer, scheme: Scheme) -> Scheme | None:
        if not isinstance(key, str):
            return None
        if isinstance(scheme, Sparse):
            raise ValueError("exportable: ONNX has no form for sparse layers. Use Quant, or a .mnn file.")
        if isinstance(scheme, Quant) and math.prod(layer.shape) > MOST_FOLDED:
            return dataclasses.replace(scheme, symmetric=True)
        return scheme

    def _refusal(self, key: Hashable, value: Any) -> str | None:
        if key not in self._tensors:
            return "the file has it quantized already, so it cannot change. Compress the float model."
        if isinstance(value, SparseResource):
            return "ONNX has no form for sparse layers. Use Quant, or write its zeros with decompress."
        return None

    def _write(self, stream: BinaryIO, changed: Mapping[Hashable, Any]) -> None:
        model = onnx.ModelProto()
        model.CopyFrom(self._proto)
        names = {*self._tensors, *self.inputs, *(name for node in model.graph.node for name in node.output)}
        added = WeightNodes(names, opset_of(model))
        for name, tensor in self._tensors.items():
            if name not in changed:
                kind, data = onnx.TensorProto.DataType.Value(tensor.type), tensor.data
                added.initializers.append(Initializer(name, tensor.shape, kind, data.nbytes, data.chunks()))
            elif isinstance(changed[name], QuantResource):
                added.add_quantized(name, changed[name], tensor.data.dtype, self._readers[name])
            else:
                added.add_floats(name, changed[name], tensor.data.dtype)
        model.graph.ClearField("node")
        model.graph.node.extend(added.nodes)
        for node in self._proto.graph.node:
            model.graph.node.extend(added.replaced.get(node.output[0] if node.output else "", [node]))
        imported = {each.domain for each in model.opset_import}
        for domain in {node.domain for node in model.graph.node} & {RUNTIME} - imported:
            model.opset_import.add(domain=domain, version=1)
        model.ir_version = max(model.ir_version, _IR_FOR_INITIALIZERS)
        _write_model(stream, model, added.initializers)

"""Finds the layers of an ONNX graph: the nodes that take a constant weight."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import onnx

from mnnjax._formats.checked_file import DamagedError, Source
from mnnjax._formats.contents import Contents, StoredArray, StoredLayer, UnsupportedLayer
from mnnjax._formats.onnx.constants import ConstantReader, read_model
from mnnjax._formats.onnx.nodes import COMPUTED, STANDARD, Graph, Node, Weight, follow, pairs_looked_up
from mnnjax._formats.onnx.operators import Operands, layers_of

_PRODUCT = re.compile("Conv(?!ert)|MatMul|Gemm|Einsum")  # also in QLinearConv, MatMulInteger and their like
# To the other standard operators, and to these of other domains, a matrix is data, such as a position table.
_STANDARD_WITH_WEIGHTS = ("GRU", "LSTM", "RNN", "Loop", "Scan")
_OTHERS_WITHOUT_WEIGHTS = re.compile(
    "Rotary|GroupQueryAttention|MultiHeadAttention|Normalization|uantizeLinear|QLinear(Add|Mul|Concat|Where)"
)


def _takes_weights(node: Node) -> bool:
    if _PRODUCT.search(node.kind):
        return True
    if node.domain in STANDARD:
        return node.kind in _STANDARD_WITH_WEIGHTS
    return not _OTHERS_WITHOUT_WEIGHTS.search(node.kind)


class _Reader:
    def __init__(self, source: Source) -> None:
        self.contents = Contents("ONNX")
        self._source, self._read_constant = source, ConstantReader(source)
        self._in_layers: set[str] = set()
        # Values that the graph works out from constants alone, and whether a table is among those.
        self._computed: dict[str, bool] = {}
        self._sparse: set[str] = set()
        self._builders: dict[Any, Callable[..., Any]] = {}

    def _add_constant(self, graph: Graph, name: str, proto: Any) -> None:
        if proto.data_type != onnx.TensorProto.STRING:
            graph.weights[name] = Weight(name, self._read_constant(proto))

    def _follow_constants(self, node: Node) -> None:
        weights, inputs = node.graph.weights, [name for name in node.inputs if name]
        if node.kind == "Constant" and isinstance(node.attributes.get("value"), onnx.TensorProto):
            self._add_constant(node.graph, node.outputs[0], node.attributes["value"])
        elif node.kind == "Constant":
            self._computed[node.outputs[0]] = "sparse_value" in node.attributes
        elif (
            not follow(node) and inputs and all(name in weights or name in self._computed for name in inputs)
        ):
            from_table = any(
                weights[name].is_table if name in weights else self._computed[name] for name in inputs
            )
            is_reported = layers_of(node.domain, node.kind) or node.kind == "Shape"
            self._computed.update(dict.fromkeys(node.outputs, from_table and not is_reported))

    def _describe(self, node: Node, at: Operands, weight: Weight) -> StoredLayer:
        node.taken = {weight.name}
        try:
            layer = at.read(node, at, weight)
        except DamagedError as error:  # the tensors are whole, so the other layers stand
            raise UnsupportedLayer(f"its parts do not fit together: {error.fault}") from None
        self._in_layers |= node.taken
        # Nodes that use the same constants in the same way, as the steps of a loop do, share a resource.
        names = sorted({*node.taken, node.input(at.input_scale), node.input(at.bias)}, key=str)
        used = [node.graph.weights.get(name) for name in names]
        build = self._builders.setdefault((layer.spec, layer.encoding, weight, *used), layer.build)
        return dataclasses.replace(layer, build=build)

    def _report_unread(self, node: Node, layers: list[Operands]) -> None:
        """Gives the reason if a node that became no layer has a weight."""
        is_gather, is_product = node.kind == "Gather", _PRODUCT.search(node.kind) is not None
        if not (is_gather or _takes_weights(node)):
            return
        inputs = node.inputs[:1] if is_gather else node.inputs
        own = {node.input(at.weight) for at in layers if is_product}
        computed = [
            name for name in inputs if self._computed.get(name) or (name in own and name in self._computed)
        ]
        stored = [
            each.name
            for each in filter(None, map(node.graph.weights.get, inputs))
            if each.is_table or (is_product and len(each.constant.shape) > 1)
        ]
        if node.kind == "MatMulBnb4":
            reason = "NF4 and FP4 are not uniform grids"
        elif self._sparse.intersection(computed):
            reason = "its weight is a sparse initializer, which is not read"
        elif (stored or computed) and not layers:
            reason = f"no op here uses a weight as this {node.kind} node uses {(stored + computed)[0]!r}"
        elif computed:
            reason = COMPUTED
        elif "Conv" in node.kind and is_product:
            reason = "its weight is not a constant of the graph"
        elif stored:
            reason = f"this {node.kind} node has the constant {stored[0]!r} as its input, not as its weight"
        else:
            return
        self.contents.skip(str(node.name or [*stored, *computed, node.kind][0]), reason)

    def _visit(self, node: Node) -> None:
        if node.kind == "Gather" and node.outputs[0] in node.graph.derived and node.attributes == {"axis": 1}:
            return  # it repeats scales, as `export_model` does for a short last block
        if pairs_looked_up(node):
            self._in_layers.add(node.input(0))
            return
        layers = layers_of(node.domain, node.kind)
        weights = [node.weight(at.weight) for at in layers]
        for part, (at, weight) in enumerate(zip(layers, weights, strict=True)):
            if weight and (node.kind != "Gather" or weight.is_table):
                name = f"{node.name}/{part}" if node.name and len(layers) > 1 else node.name or weight.name
                self.contents.add(str(name), self._describe, node, at, weight)
        if not any(weights):
            self._report_unread(node, layers)

    def walk(self, proto: Any, outer: Mapping[str, Weight]) -> None:
        graph = Graph(proto, outer, self._source)
        for tensor in proto.initializer:
            self._add_constant(graph, tensor.name, tensor)
        for tensor in proto.sparse_initializer:
            self._sparse.add(tensor.values.name)
            self._computed[tensor.values.name] = len(tensor.dims) > 1
        for node in graph.nodes:  # first, since a layer's scale may be defined after it
            self._follow_constants(node)
        for node in graph.nodes:
            self._visit(node)
            for value in node.attributes.values():
                if isinstance(value, onnx.GraphProto):
                    self.walk(value, graph.weights)
        for name, weight in graph.weights.maps[0].items():
            if name == weight.name and name not in self._in_layers:
                self.contents.arrays[str(name)] = StoredArray.of(weight.constant.data)


def read_onnx(source: Source) -> Contents:
    reader, model = _Reader(source), read_model(source)
    reader.walk(model.graph, {})
    for function in model.functions:
        if any(
            _PRODUCT.search(str(each.op_type)) or layers_of(each.domain, each.op_type)
            for each in function.node
        ):
            reason = "layers inside a function are not read; apply onnx.inliner.inline_local_functions first"
            reader.contents.skip(str(function.name), reason)
    return reader.contents

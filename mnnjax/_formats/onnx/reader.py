"""Finds the layers of an ONNX graph: the nodes that take a constant weight."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from mnnjax._formats.checked_file import DamagedError, Source
from mnnjax._formats.contents import Contents, StoredArray, StoredLayer, UnsupportedLayer
from mnnjax._formats.onnx.layers import LayerInputs, layers_of
from mnnjax._formats.onnx.nodes import COMPUTED, RECURRENT, Node, Weight
from mnnjax._formats.onnx.parse import OnnxFile, parse
from mnnjax._formats.onnx.weight_paths import pairs_looked_up

_PRODUCT = re.compile("Conv(?!ert)|MatMul|Gemm|Einsum")  # also in QLinearConv, MatMulInteger and their like
# To the other standard operators, and to these of other domains, a matrix is data, such as a position table.
_STANDARD_WITH_WEIGHTS = (*RECURRENT, "Loop", "Scan")
_OTHERS_WITHOUT_WEIGHTS = re.compile(
    "Rotary|GroupQueryAttention|MultiHeadAttention|Normalization|uantizeLinear|QLinear(Add|Mul|Concat|Where)"
)


def _takes_weights(node: Node) -> bool:
    if _PRODUCT.search(node.kind):
        return True
    if not node.domain:
        return node.kind in _STANDARD_WITH_WEIGHTS
    return not _OTHERS_WITHOUT_WEIGHTS.search(node.kind)


class _Reader:
    def __init__(self, file: OnnxFile) -> None:
        self.contents = Contents("ONNX")
        self.in_layers: set[str] = set()
        self._builders: dict[Any, Callable[..., Any]] = {}
        self._sparse = {tensor.values.name: tensor.dims for tensor in file.proto.graph.sparse_initializer}
        # Values that the graph works out from constants alone, and whether a matrix is among those.
        self._computed = {name: len(dims) > 1 for name, dims in self._sparse.items()}

    def _note_computed(self, node: Node) -> None:
        weights = node.scope.weights
        if node.kind == "Constant":
            self._computed[node.outputs[0]] = "sparse_value" in node.attributes
        elif node.reads and all(name in weights or name in self._computed for name in node.reads):
            from_matrix = any(
                weights[name].is_matrix if name in weights else self._computed[name] for name in node.reads
            )
            is_reported = layers_of(node.domain, node.kind) or node.kind == "Shape"
            results = [name for name in node.outputs if name not in weights]
            self._computed.update(dict.fromkeys(results, from_matrix and not is_reported))

    def _describe(self, node: Node, at: LayerInputs, weight: Weight) -> StoredLayer:
        node.taken = {weight.name}
        try:
            layer = at.read(node, at, weight)
        except DamagedError as error:  # the tensors are whole, so the other layers stand
            raise UnsupportedLayer(f"its parts do not fit together: {error.fault}") from None
        self.in_layers |= node.taken
        # Nodes that use the same constants in the same way, as the steps of a loop do, share a resource.
        names = sorted({*node.taken, node.input(at.input_scale), node.input(at.bias)}, key=str)
        used = [node.scope.weights.get(name) for name in names]
        build = self._builders.setdefault((layer.spec, layer.encoding, weight, *used), layer.build)
        return dataclasses.replace(layer, build=build)

    def _report_unread(self, node: Node, layers: list[LayerInputs]) -> None:
        """Gives the reason if a node that became no layer has a weight."""
        is_gather, is_product = node.kind == "Gather", _PRODUCT.search(node.kind) is not None
        if not (is_gather or _takes_weights(node)):
            return
        inputs = node.inputs[:1] if is_gather else node.inputs
        own = {node.input(at.weight) for at in layers if is_product}
        computed = [
            name for name in inputs if self._computed.get(name) or (name in own and name in self._computed)
        ]
        weights = filter(None, map(node.scope.weights.get, inputs))
        stored = [w.name for w in weights if w.is_matrix or (is_product and len(w.constant.shape) > 1)]
        if node.kind == "MatMulBnb4":
            reason = "NF4 and FP4 are not uniform grids"
        elif self._sparse.keys() & computed:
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

    def visit(self, node: Node) -> None:
        self._note_computed(node)
        if node.kind == "Gather" and node.outputs[0] in node.scope.derived and node.attributes == {"axis": 1}:
            return  # it repeats scales, as `export_model` does for a short last block
        if pairs_looked_up(node):
            self.in_layers.add(node.input(0))
            return
        layers = layers_of(node.domain, node.kind)
        weights = [node.weight(at.weight) for at in layers]
        for part, (at, weight) in enumerate(zip(layers, weights, strict=True)):
            if weight and (node.kind != "Gather" or weight.is_matrix):
                name = f"{node.name}/{part}" if node.name and len(layers) > 1 else node.name or weight.name
                self.contents.add(str(name), self._describe, node, at, weight)
        if not any(weights):
            self._report_unread(node, layers)


def read_onnx(source: Source) -> Contents:
    file = parse(source)
    reader = _Reader(file)
    for node in file.scope.all_nodes():
        reader.visit(node)
    for name, constant in file.constants.items():
        if name not in reader.in_layers and constant.type != "STRING":
            reader.contents.arrays[name] = StoredArray.of(constant.data)
    for function in file.proto.functions:
        if any(
            _PRODUCT.search(str(node.op_type)) or layers_of(node.domain, node.op_type)
            for node in function.node
        ):
            reason = "it is a function of another operator set than the model's, so its layers are not read"
            reader.contents.skip(str(function.name), reason)
    return reader.contents

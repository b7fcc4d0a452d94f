"""Turns an ONNX model into steps. Its quantized layers become resources, read as `import_weights` does."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import onnx

from mnnjax._formats.checked_file import DamagedError, Source
from mnnjax._formats.contents import StoredLayer, UnsupportedLayer, is_float
from mnnjax._formats.graph.instructions import Instruction, Operator
from mnnjax._formats.graph.model import ImportedGraph, OpenInput, Stored, declared_input, refuse_operators
from mnnjax._formats.onnx import nodes, scale_search
from mnnjax._formats.onnx.constants import Constant, ConstantReader, dtype_of
from mnnjax._formats.onnx.nodes import RUNTIME, STANDARD, Node, Weight
from mnnjax._formats.onnx.operators import layers_of
from mnnjax._formats.onnx.table import TYPES, WHOLE_BYTE_TYPES, operator_of

_CONSTANT_TYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}
_ONLY_AS_RESOURCES = ("GatherBlockQuantized", "MatMulNBits")
_DEQUANTIZING = {"DequantizeLinear", "QLinearAdd"}  # which can read a table's rows as floats instead
_ATTRIBUTES = onnx.AttributeProto


def _lift_constants(graph: Any) -> list[Any]:
    """Makes an initializer of each Constant node, and returns the other nodes."""
    others = []
    for node in graph.node:
        is_constant = node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1
        value = node.attribute[0] if is_constant and isinstance(node.output[0], str) else _ATTRIBUTES()
        if value.name == "value":
            graph.initializer.append(value.t)
        elif value.name in _CONSTANT_TYPES:
            numbers = {"float": value.f, "floats": value.floats, "int": value.i, "ints": value.ints}
            array = np.array(numbers[value.name.removeprefix("value_")], _CONSTANT_TYPES[value.name])
            graph.initializer.append(onnx.numpy_helper.from_array(array))
        else:
            others.append(node)
            continue
        graph.initializer[-1].name = node.output[0]
    return others


def _in_order(source: Source, protos: list[Any], given: set[str], outputs: list[str]) -> Iterator[Any]:
    """Each node after those that it reads, and otherwise in the file's order."""
    makers: dict[str, int] = {}
    for index, proto in enumerate(protos):
        for name in filter(None, proto.output):
            if name in given or makers.setdefault(name, index) != index:
                raise source.damaged(f"its graph defines the tensor {name!r} twice")
    reads = [[name for name in proto.input if name and name not in given] for proto in protos]
    for name in (name for names in (*reads, outputs) for name in names):
        if name not in makers and name not in given:
            raise source.damaged(f"its graph uses the tensor {name!r}, which is missing")
    is_done: dict[int, bool] = {}  # False while a node waits for its inputs
    for first in range(len(protos)):
        pending = [] if first in is_done else [first]
        while pending:
            is_done[index := pending[-1]] = False
            if not reads[index]:
                is_done[pending.pop()] = True
                yield protos[index]
            elif (maker := makers[name := reads[index].pop()]) not in is_done:
                pending.append(maker)
            elif not is_done[maker]:
                raise source.damaged(f"its graph has a cycle through the tensor {name!r}")


def tidy(source: Source, graph: Any) -> None:
    """Leaves a graph with its nodes in order, every constant an initializer, and none of those an input."""
    protos = _lift_constants(graph)
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [each for each in graph.input if each.name not in stored]
    given = stored | {each.name for each in inputs} | {each.values.name for each in graph.sparse_initializer}
    outputs = [each.name for each in graph.output]
    protos = list(_in_order(source, protos, given, outputs))
    if not all(
        isinstance(name, str) for name in (*given, *(name for each in protos for name in each.output))
    ):
        raise source.damaged("the name of a tensor is not UTF-8")
    for field, kept in ((graph.node, protos), (graph.input, inputs)):
        del field[:]
        field.extend(kept)


def opset_of(model: Any) -> int:
    return max((each.version for each in model.opset_import if each.domain in STANDARD), default=1)


def _type_name(number: int) -> str:
    names = onnx.TensorProto.DataType
    return names.Name(number) if number in names.values() else f"number {number}"


def _declared(value: Any) -> OpenInput:
    tensor = value.type.tensor_type
    sizes = [dim.dim_value for dim in tensor.shape.dim] if tensor.HasField("shape") else None
    return declared_input(sizes, dtype_of(tensor.elem_type))


def _quantized_layer(node: Node) -> tuple[int, Weight, StoredLayer, str]:
    """The weight's place among the inputs, the weight, its layer without a bias, and its scale's name."""
    layers = layers_of(node.domain, node.kind)
    weight = node.weight(layers[0].weight) if len(layers) == 1 else None
    if not weight or (is_float(weight.constant.data.dtype) and not weight.dequantize):
        raise UnsupportedLayer("its weight is no quantized constant")
    at, node.taken = layers[0]._replace(bias=None), {weight.name}
    if weight.dequantize:
        scale = weight.dequantize.input(1)
    elif node.kind == "Gather":
        kinds = {reader.kind for reader in node.graph.consumers[node.outputs[0]]}
        if not weight.is_table or not kinds <= _DEQUANTIZING:
            raise UnsupportedLayer("its rows are used as integers")
        scale = scale_search.table_scale(node, weight.name)[0]
    else:
        scale = node.input(at.scale) or scale_search.product_scale(node, weight.name)
    return at.weight, weight, at.read(node, at, weight), scale


class _Reader:
    def __init__(self, source: Source, model: Any) -> None:
        self.source, self._opset = source, opset_of(model)
        self._read_constant = ConstantReader(source)
        self._functions = {(each.domain, each.name) for each in model.functions}
        self.graph = nodes.Graph(model.graph, {}, source)
        self.refusals: list[str] = []
        self.constants: dict[str, Constant] = {}
        self.stored: dict[Hashable, Stored] = {}
        self.instructions: list[Instruction] = []

    def add_constant(self, tensor: Any) -> None:
        if tensor.data_type not in TYPES:
            self.refusals.append(f"a constant of the type {_type_name(tensor.data_type)}")
            return
        name, constant = tensor.name, self._read_constant(tensor)
        self.constants[name], self.graph.weights[name] = constant, Weight(name, constant)
        is_packed = constant.bits < 8
        self.stored[name] = (
            Stored(name, constant.shape, constant.read) if is_packed else Stored.of(name, constant.data)
        )

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, onnx.TensorProto) and value.data_type in WHOLE_BYTE_TYPES:
            return self._read_constant(value).read()
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if all(isinstance(each, int | float) for each in (value if isinstance(value, list) else [value])):
            return value
        raise UnsupportedLayer("with an attribute of a type that is not covered")

    def _use_resource(self, node: Node, inputs: list[Hashable]) -> dict[str, Any]:
        """Puts a resource in the place of the node's weight, and gives what its function then needs."""
        place, weight, layer, scale = _quantized_layer(node)
        dtype = self.constants[scale].data.dtype if scale in self.constants else np.dtype("f4")
        if dtype != np.float32 and node.kind not in _ONLY_AS_RESOURCES:
            raise UnsupportedLayer("its weights are rounded to 16 bits")
        unit = node.required(scale, "scale").read() if node.kind.endswith("Integer") else None
        if unit is not None and not unit.all():
            raise UnsupportedLayer("a scale is zero")
        inputs[place] = key = (layer.spec, weight.dequantize, *sorted(node.taken))
        name = weight.name.removesuffix("_quantized").removesuffix("_Q4")
        self.stored.setdefault(key, Stored(name, layer.spec.shape, read_weight=layer.build))
        if weight.transposed:
            inputs[place] = node
            self.instructions.append(
                Instruction(f"the transpose of {name!r}", Operator(np.transpose), [key], [node])
            )
        return {"dtype": dtype, "unit": unit}

    def _operator(self, node: Node, inputs: list[Hashable]) -> Operator:
        if any(each.type in (_ATTRIBUTES.GRAPH, _ATTRIBUTES.GRAPHS) for each in node.proto.attribute):
            raise UnsupportedLayer("(control flow)")
        if (node.domain, node.kind) in self._functions:
            raise UnsupportedLayer("(a function: apply onnx.inliner.inline_local_functions first)")
        if node.domain == f"{RUNTIME}.nchwc" or node.kind.startswith("Nhwc"):
            raise UnsupportedLayer("(laid out for one processor: optimize with ORT_ENABLE_EXTENDED instead)")
        if (operator := operator_of(node.domain, node.kind)) is None:
            raise UnsupportedLayer("")
        if operator.results and any(
            self.graph.consumers.get(name) for name in node.outputs[operator.results :]
        ):
            raise UnsupportedLayer(f"with {len(node.outputs)} outputs")
        context = {"opset": self._opset, "outputs": len(node.outputs)}
        try:
            context |= self._use_resource(node, inputs)
        except (UnsupportedLayer, DamagedError) as reason:  # the others can run on their codes
            if node.kind in _ONLY_AS_RESOURCES:
                raise UnsupportedLayer(f"where {getattr(reason, 'fault', reason)}") from None
        attributes = {name: self._attribute(value) for name, value in node.attributes.items()}
        if attributes.get("output_dtype") in TYPES:
            operator = operator._replace(result_types=(dtype_of(attributes["output_dtype"]),))
        return operator.bind(len(inputs), attributes, context)

    def add_node(self, node: Node) -> None:
        inputs: list[Hashable] = [name or None for name in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        kind = node.kind if node.domain in STANDARD else f"{node.domain}.{node.kind}"
        kind = kind if kind.isprintable() and 0 < len(kind) < 80 else f"{kind!r:.80}"
        try:
            operator = self._operator(node, inputs)
        except UnsupportedLayer as reason:
            self.refusals.append(f"{kind} {reason}".rstrip())
        else:
            outputs = [name or None for name in node.outputs[: operator.results]]
            self.instructions.append(
                Instruction(f"node {node.name or node.outputs[0]!r} ({kind})", operator, inputs, outputs)
            )


def read_graph(source: Source, model: Any) -> tuple[ImportedGraph, dict[str, Constant]]:
    """The graph of a model that has been through `tidy`, and its constants by name."""
    proto, reader = model.graph, _Reader(source, model)
    for each in proto.output:
        reader.graph.consumers[each.name].append(Node(onnx.NodeProto(op_type="output"), reader.graph))
    for tensor in proto.initializer:
        reader.add_constant(tensor)
    reader.refusals += ["a sparse initializer"] * len(proto.sparse_initializer)
    for each in proto.input:
        if not each.type.HasField("tensor_type"):
            reader.refusals.append("an input that is no tensor")
        elif (number := each.type.tensor_type.elem_type) not in TYPES:
            reader.refusals.append(f"an input of the type {_type_name(number)}")
    for node in reader.graph.nodes:  # first, since a layer's scale may be defined after it
        nodes.follow(node)
    for node in reader.graph.nodes:
        reader.add_node(node)
    refuse_operators(source, reader.refusals)
    inputs: dict[str, Any] = {each.name: (each.name, _declared(each)) for each in proto.input}
    outputs: dict[str, Hashable] = {each.name: each.name for each in proto.output}
    return ImportedGraph(inputs, outputs, reader.instructions, reader.stored), reader.constants

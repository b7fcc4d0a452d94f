"""Turns an ONNX model into instructions. Its quantized layers become resources."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import onnx

from mnnjax._formats.checked_file import DamagedError
from mnnjax._formats.contents import StoredLayer, UnsupportedLayer, is_float
from mnnjax._formats.graph.control_flow import Body, with_bodies
from mnnjax._formats.graph.imported_graph import (
    ImportedGraph,
    OpenInput,
    Stored,
    declared_input,
    refuse_operators,
)
from mnnjax._formats.graph.instructions import Instruction, Operator, on_images
from mnnjax._formats.onnx import scale_search
from mnnjax._formats.onnx.constants import dtype_of, read_constant, type_name
from mnnjax._formats.onnx.functions import Window, guarded_product
from mnnjax._formats.onnx.layers import layers_of
from mnnjax._formats.onnx.nodes import RECURRENT, RUNTIME, Node, Scope, Weight
from mnnjax._formats.onnx.parse import OnnxFile
from mnnjax._formats.onnx.recurrent_weights import stacked_weight
from mnnjax._formats.onnx.table import CONTROL_FLOW, IGNORED, OPERATORS, SCALED_PRODUCTS, TYPES

_ONLY_AS_RESOURCES = ("GatherBlockQuantized", "MatMulNBits")
_DEQUANTIZING = {"DequantizeLinear", "QLinearAdd"}  # These can read a table's rows as floats instead.


def _check_wiring(scope: Scope, given: Iterable[str]) -> None:
    defined, damaged = {*given, *scope.inputs}, scope.source.damaged
    for name in scope.captures:
        if not name or name not in defined:
            raise damaged(f"its graph uses the tensor {name!r}, which is missing")
    for node in scope.nodes:
        if early := [name for name in node.reads if name not in defined]:
            raise damaged(f"its graph has a cycle through the tensor {early[0]!r}")
        for name in filter(None, node.outputs):
            if name in defined:
                raise damaged(f"its graph defines the tensor {name!r} twice")
            defined.add(name)


def _declared(value: Any) -> OpenInput:
    tensor = value.type.tensor_type
    sizes = [dim.dim_value for dim in tensor.shape.dim] if tensor.HasField("shape") else None
    return declared_input(sizes, dtype_of(tensor.elem_type))


def _quantized_layer(node: Node) -> tuple[int, Weight, StoredLayer, str]:
    """Gives the weight's place among the inputs, itself, its layer without a bias, and its scale's name."""
    layers = layers_of(node.domain, node.kind)
    weight = node.weight(layers[0].weight) if len(layers) == 1 else None
    if not weight or (is_float(weight.constant.data.dtype) and not weight.dequantize):
        raise UnsupportedLayer("its weight is no quantized constant")
    at, node.taken = layers[0]._replace(bias=None), {weight.name}
    if weight.dequantize:
        scale = weight.dequantize.input(1)
    elif node.kind == "Gather":
        kinds = {reader.kind for reader in node.scope.consumers[node.outputs[0]]}
        if not weight.is_matrix or not kinds <= _DEQUANTIZING:
            raise UnsupportedLayer("its rows are used as integers")
        scale = scale_search.table_scale(node, weight.name)[0]
    else:
        scale = node.input(at.scale) or scale_search.product_scale(node, weight.name)
    return at.weight, weight, at.read(node, at, weight), scale


def _softmax_behind_guard(product: Node, opset: int) -> str | None:
    """Finds p in MatMul(Where(IsNaN(p), 0, p), v), where p is a softmax over the summed axis."""
    makers, guard = product.scope.producers, product.scope.producers.get(product.input(0))
    if product.kind != "MatMul" or not guard or guard.kind != "Where":
        return None
    test, zero, softmax = makers.get(guard.input(0)), guard.weight(1), makers.get(guard.input(2))
    if not (test and test.kind == "IsNaN" and softmax and softmax.kind == "Softmax"):
        return None
    if not (zero and zero.is_as_stored):
        return None
    is_by_row = softmax.attributes.get("axis", -1 if opset >= 13 else 1) == -1
    is_zero = zero.shape in ((), (1,)) and not zero.constant.read().any()
    return guard.input(2) if is_by_row and is_zero and test.inputs == softmax.outputs else None


class _Reader:
    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self._functions = {(function.domain, function.name) for function in file.proto.functions}
        self._scalings: set[Node] = set()  # the Muls whose scales the integer product before them applies
        self._makers = {name: node for node in file.scope.all_nodes() for name in node.outputs}
        self.refusals: list[str] = []
        self.stored: dict[Hashable, Stored] = {}
        self.instructions: list[Instruction] = []
        for name, constant in file.constants.items():
            if constant.type not in TYPES:
                self.refusals.append(f"a constant of the type {constant.type}")
            elif constant.bits < 8:
                self.stored[name] = Stored(name, constant.shape, constant.read)
            else:
                self.stored[name] = Stored.of(name, constant.data)

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, onnx.TensorProto) and type_name(value.data_type) in TYPES:
            return read_constant(self._file.source, value).read()
        items = value if isinstance(value, list) else [value]
        if all(isinstance(item, int | float | str) for item in items):
            return value
        raise UnsupportedLayer("with an attribute of a type that is not covered")

    def _use_resource(self, node: Node, inputs: list[Hashable]) -> dict[str, Any]:
        """Puts a resource in the place of the node's weight, and gives what its function then needs."""
        place, weight, layer, scale = _quantized_layer(node)
        constants = self._file.constants
        if scale in constants and constants[scale].type != "FLOAT" and node.kind not in _ONLY_AS_RESOURCES:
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
        keeps_rank = unit is not None and unit.ndim < len(weight.shape)
        return {"unit": unit, "scaling": keeps_rank and scale_search.dynamic_scaling(node, scale)}

    def _use_stacks(self, node: Node, inputs: list[Hashable]) -> None:
        """Puts stacks of resources in the place of a recurrent layer's quantized weights."""
        for place, name in enumerate(node.inputs[1:3], 1):
            if stored := stacked_weight(name, self._makers):
                inputs[place] = key = ("stack", name)
                self.stored[key] = stored

    def _attributes(self, node: Node) -> dict[str, Any]:
        return {key: self._attribute(value) for key, value in node.attributes.items() if key not in IGNORED}

    def _body(self, scope: Scope) -> Body:
        _check_wiring(scope, scope.captures)
        outer, self.instructions = self.instructions, []
        for node in scope.nodes:
            self.add_node(node)
        own, self.instructions = self.instructions, outer
        return Body(scope.inputs, own, scope.outputs)

    def _control_flow(self, node: Node, inputs: list[Hashable]) -> Operator:
        """Adds what the node's bodies capture to its `inputs`."""
        function, names = CONTROL_FLOW[node.kind]
        if node.bodies.keys() != set(names) or (node.kind == "Scan" and self._file.opset < 9):
            raise UnsupportedLayer("without its subgraphs, or of an operator set before 9")
        bodies = [self._body(node.bodies[name]) for name in names]
        function = Operator(function).bind(len(bodies) + len(inputs), self._attributes(node), {}).function
        operator, inputs[:] = with_bodies(function, bodies, list(inputs))
        return operator

    def _operator(self, node: Node, inputs: list[Hashable]) -> Operator:
        if node.kind in CONTROL_FLOW and not node.domain:
            return self._control_flow(node, inputs)
        if (node.domain, node.kind) in self._functions:
            raise UnsupportedLayer("(a function of another operator set than the model's)")
        if weights := _softmax_behind_guard(node, self._file.opset):
            inputs[0] = weights
            return Operator(guarded_product).bind(len(inputs), {}, {})
        if node in self._scalings:
            return on_images(lambda scaled, scales: scaled).bind(len(inputs), {}, {})
        if node.domain == f"{RUNTIME}.nchwc" or node.kind.startswith("Nhwc"):
            raise UnsupportedLayer("(laid out for one processor: optimize with ORT_ENABLE_EXTENDED instead)")
        if (operator := OPERATORS.get((node.domain, node.kind))) is None:
            raise UnsupportedLayer("")
        if operator.results and any(map(node.scope.consumers.get, node.outputs[operator.results :])):
            raise UnsupportedLayer(f"with {len(node.outputs)} outputs")
        if node.kind in RECURRENT:
            self._use_stacks(node, inputs)
        context: dict[str, Any] = {"opset": self._file.opset, "outputs": len(node.outputs)}
        try:
            context |= self._use_resource(node, inputs)
        except (UnsupportedLayer, DamagedError) as reason:  # Most operators can then run on their codes.
            if node.kind in _ONLY_AS_RESOURCES:
                raise UnsupportedLayer(f"where {getattr(reason, 'fault', reason)}") from None
        if scaling := context.get("scaling"):
            self._scalings.add(scaling)
            operator = SCALED_PRODUCTS[node.kind]
        attributes = self._attributes(node)
        if attributes.get("dilations", 1) not in (1, [1], [1, 1]):  # A window could miss the image.
            operator = operator._replace(keeps_grid=False)
        if node.kind in _ONLY_AS_RESOURCES:  # Their attributes have been read with the weight.
            attributes = {}
        elif "auto_pad" in operator.only:
            shared = {name: attributes.pop(name) for name in Window._fields if name in attributes}
            attributes |= {"window": Window(**shared), "auto_pad": shared.get("auto_pad")}
        operator = operator.bind(len(inputs), attributes, context)
        if attributes.get("output_dtype") and "output_dtype" in operator.only:
            return operator._replace(result_types=(dtype_of(attributes["output_dtype"]),))
        return operator

    def add_node(self, node: Node) -> None:
        inputs: list[Hashable] = [name or None for name in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        kind = f"{node.domain}.{node.kind}" if node.domain else node.kind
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


def read_graph(file: OnnxFile) -> ImportedGraph:
    graph, reader = file.proto.graph, _Reader(file)
    _check_wiring(file.scope, [*file.constants, *(tensor.values.name for tensor in graph.sparse_initializer)])
    reader.refusals += ["a sparse initializer"] * len(graph.sparse_initializer)
    for value in graph.input:
        if not value.type.HasField("tensor_type"):
            reader.refusals.append("an input that is no tensor")
        elif (kind := type_name(value.type.tensor_type.elem_type)) not in TYPES:
            reader.refusals.append(f"an input of the type {kind}")
    for node in file.scope.nodes:
        reader.add_node(node)
    refuse_operators(file.source, reader.refusals)
    inputs: dict[str, Any] = {value.name: (value.name, _declared(value)) for value in graph.input}
    return ImportedGraph(
        inputs, {name: name for name in file.scope.outputs}, reader.instructions, reader.stored
    )

"""Parses an ONNX file, once, into the records that both `import_weights` and `import_model` work from."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx

from mnnjax._formats.checked_file import Source
from mnnjax._formats.graph.control_flow import MOST_NESTED
from mnnjax._formats.graph.imported_graph import UniqueNames
from mnnjax._formats.onnx.constants import Constant, read_constant
from mnnjax._formats.onnx.gate_orders import fold_gate_orders
from mnnjax._formats.onnx.inlining import inlined
from mnnjax._formats.onnx.nodes import STANDARD, Scope, Weight
from mnnjax._formats.onnx.protobuf import all_graphs, bodies_of, read_model
from mnnjax._formats.onnx.weight_paths import follow

_CONSTANT_TYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


class OnnxFile(NamedTuple):
    """`constants` has those of every subgraph too. `proto` is the rest of the model, for writing it back."""

    source: Source
    proto: Any
    opset: int
    constants: dict[str, Constant]
    scope: Scope


def defined_names(graph: Any) -> Iterator[str]:
    for body in all_graphs(graph):
        yield from {value.name for value in (*body.input, *body.initializer)}
        yield from (name for node in body.node for name in node.output)
        if body is not graph:
            yield from (value.name for value in body.output)  # which the body itself must go on defining


def _tensor_of(node: Any) -> Any:
    """The tensor that a Constant node gives, or None for any other node."""
    if node.op_type != "Constant" or not len(node.attribute) == len(node.output) == 1:
        return None
    (value,) = node.attribute
    if value.name not in _CONSTANT_TYPES:
        return value.t if value.name == "value" else None
    numbers = {"float": value.f, "floats": value.floats, "int": value.i, "ints": value.ints}
    array = np.array(numbers[value.name.removeprefix("value_")], _CONSTANT_TYPES[value.name])
    return onnx.numpy_helper.from_array(array)


def _gather_constants(graph: Any, names: UniqueNames) -> None:
    """Makes every constant of a graph and its bodies an initializer of the graph, and none an input."""
    for body in bodies_of(graph):
        _gather_constants(body, names)
        for tensor in body.initializer:
            if names[tensor.name] > 1:
                name, tensor.name = tensor.name, names.fresh(tensor.name)
                body.node.insert(0, onnx.helper.make_node("Identity", [tensor.name], [name]))
        graph.initializer.extend(body.initializer)
        body.ClearField("initializer")
    nodes = []
    for node in graph.node:
        if (tensor := _tensor_of(node)) is None:
            nodes.append(node)
        else:
            tensor.name = node.output[0]
            graph.initializer.append(tensor)
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in stored]
    for field, kept in ((graph.node, nodes), (graph.input, inputs)):
        del field[:]
        field.extend(kept)


def _depth_of(graph: Any) -> int:
    return max((1 + _depth_of(body) for body in bodies_of(graph)), default=0)


def parse(source: Source, most_nodes: float = math.inf, *, as_stored: bool = True) -> OnnxFile:
    """Unless `as_stored`, weights that `compress` could not pack are laid out anew."""
    model = inlined(source, read_model(source, most_nodes))
    if _depth_of(model.graph) > MOST_NESTED:
        raise source.error(f"its subgraphs nest more than {MOST_NESTED} deep, the limit. Flatten the model.")
    if sum(len(graph.node) for graph in all_graphs(model.graph)) > most_nodes:
        raise source.error(f"its graphs have more than {most_nodes} nodes, the limit. Split the model.")
    names = UniqueNames(defined_names(model.graph))
    if not all(isinstance(name, str) for name in names):
        raise source.damaged("the name of a tensor is not UTF-8")
    _gather_constants(model.graph, names)
    constants = {tensor.name: read_constant(source, tensor) for tensor in model.graph.initializer}
    model.graph.ClearField("initializer")
    opset = max((entry.version for entry in model.opset_import if entry.domain in STANDARD), default=1)
    if not as_stored:
        fold_gate_orders(source, model.graph, opset, constants, names.fresh)
    scope = Scope(model.graph, None, source)
    scope.weights.update({name: Weight(name, constant) for name, constant in constants.items()})
    for node in scope.all_nodes():
        follow(node)
    return OnnxFile(source, model, opset, constants, scope)

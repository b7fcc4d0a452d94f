"""Turns the operators of a .mnn file into instructions."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.graph.control_flow import MOST_NESTED, Body
from mnnjax._formats.graph.imported_graph import ImportedGraph, declared_input, refuse_operators
from mnnjax._formats.graph.instructions import Instruction, parameters_of
from mnnjax._formats.mnn.nodes import Node, Scope
from mnnjax._formats.mnn.schema import NC4HW4, NCHW, NHWC, WEIGHT_FIELDS, Record, fields_of
from mnnjax._formats.mnn.subgraphs import branch_instructions, loop_instructions
from mnnjax._formats.mnn.table import DATA_TYPES, ROWS
from mnnjax._formats.mnn.tensor_grids import CONVOLUTIONS, Roundings, runs_in_int8
from mnnjax._formats.mnn.tensors import StoredTensors

_SOURCES = {"Input": "Input", "Const": "Blob", "TrainableParam": "Blob"}  # and their tables
_LAYOUT_FIELDS = {"TensorConvertInfo": "dest", "Input": "dformat", "Blob": "dataFormat"}
_FEW_PIXELS = 24  # a tile of MNN's sparse kernel


class GraphReader:
    """Reads the graph, and notes what `export_model` must know of its operators, by their numbers."""

    def __init__(self, source: Source, net: Record, tensors: StoredTensors) -> None:
        self.ops: list[Record] = []  # those of the main graph, and then those of each subgraph
        self.int8_convolutions: set[int] = set()
        self.vectors: set[Hashable] = set()  # the values that may have few pixels
        self.tensors = tensors
        self.scopes = scopes = list[Scope]()
        for graph in [net, *(net["subgraphs"] or ())]:
            scopes.append(Scope(graph, len(self.ops)))
            self.ops += [node.op for node in scopes[-1].nodes]
        self._source, self._net, self._main, self._open_scopes = source, net, scopes[0], list[Scope]()
        self._unused_subgraphs = {scope.record.text("name"): scope for scope in scopes[1:]}
        self._graph = ImportedGraph({}, {}, [], self.tensors.stored)
        self._layouts: dict[Hashable, int] = {}
        self._variable: set[Hashable] = set()  # the values that follow from an input
        self._refusals: list[str] = []

    @property
    def _scope(self) -> Scope:
        return self._open_scopes[-1]

    def _add_input(self, node: Node) -> None:
        self._variable.update(node.outputs)
        if self._scope is not self._main:
            return
        declared, name = node.op["main"], self._scope.tensor_name(*node.op.numbers("outputIndexes"))
        if declared["dtype"] not in DATA_TYPES or declared["dformat"] not in (NCHW, NHWC, NC4HW4):
            raise UnsupportedLayer(
                f"of the data type {declared['dtype']} and the layout {declared['dformat']}"
            )
        if name in self._graph.inputs:
            raise self._source.damaged(f"two of its inputs are named {name!r}")
        sizes, dtype = declared.numbers("dims") or None, DATA_TYPES[declared["dtype"]]
        self._graph.inputs[name] = node.outputs[0], declared_input(sizes, dtype)

    def _body(self, name: str) -> tuple[Body, list[str], list[str]]:
        """Reads a subgraph, and returns it with the names of its inputs and of its outputs."""
        if name not in self._unused_subgraphs or len(self._open_scopes) > MOST_NESTED:
            raise UnsupportedLayer(
                f"whose subgraph is missing, is used twice, or lies over {MOST_NESTED} deep"
            )
        scope = self._unused_subgraphs.pop(name)
        instructions = self._read_scope(scope)
        inputs, outputs = (scope.record.numbers(ends) for ends in ("inputs", "outputs"))
        body = Body(list(map(scope.key_of, inputs)), instructions, list(map(scope.key_of, outputs)))
        return body, list(map(scope.tensor_name, inputs)), list(map(scope.tensor_name, outputs))

    def _branch(self, node: Node, parameter: Record) -> list[Instruction]:
        aliases = zip(parameter["aliases_inputs"] or (), node.inputs, strict=False)
        given = {name: key for alias, key in aliases for name in alias.texts("data")}
        bodies, inputs = [], []
        for side, field in enumerate(("then_graph", "else_graph")):
            body, input_names, output_names = self._body(parameter.text(field))
            named = dict(zip(output_names, body.outputs, strict=True))
            try:
                inputs.append([given[name] for name in input_names])
                chosen = [named[alias.texts("data")[side]] for alias in parameter["aliases_outputs"] or ()]
            except LookupError:
                raise parameter.damaged("does not match the ends of its branches") from None
            bodies.append(body._replace(outputs=chosen or body.outputs))
        self._inherit_layouts(node, bodies[0].outputs)
        return branch_instructions(node.label, bodies, inputs, node.inputs[0], node.outputs)

    def _control_flow(self, node: Node) -> list[Instruction]:
        parameter = node.op["main"]
        if parameter is None or parameter.kind != f"{node.kind}Param" or not node.inputs:
            raise UnsupportedLayer("without a subgraph")
        if node.kind == "If":
            return self._branch(node, parameter)
        if "cond_graph" in parameter:
            raise UnsupportedLayer("in TensorFlow's form, with a subgraph for its condition")
        body, *_ = self._body(parameter.text("body_graph"))
        self._inherit_layouts(node, body.outputs[1:])
        return loop_instructions(node.label, body, node.inputs, node.outputs)

    def _inherit_layouts(self, node: Node, results: Sequence[Hashable]) -> None:
        self._layouts |= {
            key: self._layouts[result] for key, result in zip(node.outputs, results, strict=False)
        }

    def _context(self, node: Node) -> dict[str, Any]:
        """Returns what an operator's function may ask for: its parameters by name, and where it stands."""
        parameter, asked = node.op["main"], parameters_of(ROWS[node.kind].function).parameters
        context = {}
        for field in () if parameter is None else fields_of(parameter.kind):
            if field not in WEIGHT_FIELDS.get(parameter.kind, ()):
                is_list = isinstance(parameter[field], Tensor) and field in asked
                context[field] = parameter.numbers(field) if is_list else parameter[field]
        return context | {
            "parameter": parameter,
            "layout": self._layouts[node.inputs[0]] if node.inputs else NCHW,
            "own_layout": node.op["defaultDimentionFormat"],
            "outputs": len(node.outputs),
        }

    def _stored(self, add: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `add`, and words any refusal so that it can follow the operator's name."""
        try:
            return add(*arguments)
        except UnsupportedLayer as reason:
            raise UnsupportedLayer(f"where {reason}") from None

    def _instruction(self, node: Node, is_int8: bool) -> Instruction:
        row, parameter, context = ROWS[node.kind], node.op["main"], self._context(node)
        if len(node.outputs) > (row.results or len(node.outputs)):
            raise UnsupportedLayer(f"with {len(node.outputs)} outputs")
        fields: tuple[str, ...] = () if parameter is None else WEIGHT_FIELDS.get(parameter.kind, ())
        if "weight" in fields:
            context |= self._stored(self.tensors.add_convolution, node, is_int8)
            fields = fields if len(node.inputs) == 1 else ()
        elif fields:
            self.tensors.add_vectors(node.at, node.name, parameter)
        weights = [key if (key := (node.at, field)) in self.tensors.stored else None for field in fields]
        operator = row.bind(len(node.inputs) + len(weights), {}, context)
        return Instruction(node.label, operator, [*node.inputs, *weights], node.outputs)

    def _add(self, node: Node, roundings: Roundings) -> None:
        parameter = node.op["main"]
        if node.kind not in ROWS and node.kind not in (*_SOURCES, "If", "While"):
            raise UnsupportedLayer("")
        if not node.op.is_understood():
            raise UnsupportedLayer("with parameters that are not covered")
        if node.kind in ROWS:
            is_int8 = node.kind.endswith("ConvInt8") or runs_in_int8(node, roundings.grids)
            roundings.add(node, self._instruction(node, is_int8))
        elif node.kind not in _SOURCES:
            roundings.instructions += self._control_flow(node)
        elif parameter is None or parameter.kind != _SOURCES[node.kind] or len(node.outputs) != 1:
            raise self._source.damaged(f"its {node.kind} {node.name!r} lacks its parameters or its output")
        elif node.kind == "Input":
            self._add_input(node)
        else:
            self._stored(self.tensors.add_constant, node.outputs[0], node.name, parameter)

    def _layout_after(self, node: Node) -> int:
        if (parameter := node.op["main"]) is not None and parameter.kind in _LAYOUT_FIELDS:
            return parameter[_LAYOUT_FIELDS[parameter.kind]]
        if node.kind == "Shape" or not node.inputs:
            return node.op["defaultDimentionFormat"]
        if node.kind in ("BinaryOp", "Select"):  # A constant may come first, and its layout does not count.
            return self._layouts[next((key for key in node.inputs if key in self._variable), node.inputs[0])]
        return self._layouts[node.inputs[0]]

    def _gives_vectors(self, node: Node) -> bool:
        parameter: Any = node.op["main"] or {}
        if node.kind == "Input" and "dims" in parameter and self._scope is self._main:
            sizes: list[int] = [*parameter.numbers("dims"), 1]
            batch, spatial = sizes[0], sizes[2:]
            is_open_image = min(spatial, default=1) < 1
            return not is_open_image and max(batch, 1) * math.prod(spatial) < _FEW_PIXELS
        if node.kind in ("Flatten", "MatMul", "Reduction", "Reshape") or parameter.get("isGlobal"):
            return True
        return self.vectors.issuperset(self._variable.intersection(node.inputs))

    def _read_scope(self, scope: Scope) -> list[Instruction]:
        self._open_scopes.append(scope)
        roundings = Roundings(scope)
        for node in scope.nodes:
            self._layouts.update(dict.fromkeys(node.outputs, self._layout_after(node)))
            has_grids = node.kind in CONVOLUTIONS and roundings.grids.keys() >= {*node.inputs, *node.outputs}
            if node.kind.endswith("ConvInt8") or has_grids:
                self.int8_convolutions.add(node.at)
            try:
                self._add(node, roundings)
            except UnsupportedLayer as reason:
                self._refusals.append(f"{node.kind} {reason}".rstrip())
            self.vectors.update(node.outputs if self._gives_vectors(node) else ())
            self._variable.update(node.outputs if self._variable.intersection(node.inputs) else ())
        self._open_scopes.pop()
        return roundings.instructions

    def read(self) -> ImportedGraph:
        self._graph.instructions.extend(self._read_scope(self._main))
        if not self._refusals and not self._net.is_understood():
            self._refusals.append("parts of a file that are not covered")
        refuse_operators(self._source, self._refusals)
        self._graph.outputs.update(self._main.outputs())
        return self._graph

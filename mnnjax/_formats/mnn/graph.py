"""Turns the operators of a .mnn file into instructions.

A value's key is its operator's number, with its place among the outputs: some operators overwrite a tensor.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.graph.control_flow import MOST_NESTED, Body
from mnnjax._formats.graph.instructions import Instruction, on_images, parameters_of
from mnnjax._formats.graph.model import ImportedGraph, declared_input, refuse_operators
from mnnjax._formats.mnn.integer_functions import on_grid
from mnnjax._formats.mnn.schema import NC4HW4, NCHW, NHWC, WEIGHT_FIELDS, Record, fields_of, operator_type
from mnnjax._formats.mnn.subgraphs import branch_instructions, loop_instructions
from mnnjax._formats.mnn.table import DATA_TYPES, ROWS
from mnnjax._formats.mnn.tensors import StoredTensors

_SOURCES = {"Input": "Input", "Const": "Blob", "TrainableParam": "Blob"}  # and their tables
_LAYOUT_FIELDS = {"TensorConvertInfo": "dest", "Input": "dformat", "Blob": "dataFormat"}
_FEW_PIXELS = 24  # a tile of MNN's sparse kernel
_ENDS = ("inputIndexes", "outputIndexes")
_INT8_OPERATORS = ("BinaryOp", "Interp", "LayerNorm", "PReLU", "Scale", "Softmax")
_EXACT_IN_INT8 = (0, 1, 22)  # the unary operators abs, negative and sign, which need no table


class _Node(NamedTuple):
    at: int
    name: str
    kind: str
    op: Record
    inputs: list[Hashable]
    outputs: list[Hashable]

    @property
    def label(self) -> str:
        return f"operator {self.name!r} ({self.kind})"


class _Scope:
    """The main graph or a subgraph. Each numbers its own tensors, but operators are numbered through all."""

    def __init__(self, graph: Record, first_op: int) -> None:
        self.ops: list[Record] = graph.get("oplists") or graph.get("nodes") or []
        self.first_op, self.record = first_op, graph
        self.instructions: list[Instruction] = []
        self.latest: dict[int, Hashable] = {}  # the key of each tensor's value so far
        self.unread: dict[int, None] = {}  # the tensors that were computed, and that nothing has read since
        grids = {tensor["index"]: tensor["quantInfo"] for tensor in graph["extraTensorDescribe"] or ()}
        self.grids = {index: grid for index, grid in grids.items() if grid and grid["scale"]}
        self._names = graph.texts("tensorName" if graph.kind == "Net" else "tensors")

    def tensor_name(self, index: int) -> str:
        return self._names[index] if 0 <= index < len(self._names) else f"tensor{index}"

    def key_of(self, index: int) -> Hashable:
        if index not in self.latest:
            raise self.record.source.damaged(
                f"the tensor {self.tensor_name(index)!r} is read before any operator gives it, so it is "
                "missing or the graph has a cycle"
            )
        return self.latest[index]


class GraphReader:
    """Reads the graph, and notes what `export_model` must know of its operators, by their numbers."""

    def __init__(self, source: Source, net: Record, random_weights: bool) -> None:
        self.ops: list[Record] = []  # those of the main graph, and then those of each subgraph
        self.int8_convolutions: set[int] = set()
        self.vectors: set[Hashable] = set()  # the values that may have few pixels
        self.tensors = StoredTensors(source, random_weights)
        scopes = []
        for graph in [net, *(net["subgraphs"] or ())]:
            scopes.append(_Scope(graph, len(self.ops)))
            self.ops += scopes[-1].ops
        self._source, self._net, self._main, self._open_scopes = source, net, scopes[0], list[_Scope]()
        self._unused_subgraphs = {scope.record.text("name"): scope for scope in scopes[1:]}
        self._graph = ImportedGraph({}, {}, self._main.instructions, self.tensors.stored)
        self._layouts: dict[Hashable, int] = {}
        self._variable: set[Hashable] = set()  # the values that follow from an input
        self._refusals: list[str] = []

    @property
    def _scope(self) -> _Scope:
        return self._open_scopes[-1]

    def _add_input(self, node: _Node) -> None:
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
        self._read_scope(scope)
        inputs, outputs = (scope.record.numbers(ends) for ends in ("inputs", "outputs"))
        body = Body(list(map(scope.key_of, inputs)), scope.instructions, list(map(scope.key_of, outputs)))
        return body, list(map(scope.tensor_name, inputs)), list(map(scope.tensor_name, outputs))

    def _branch(self, node: _Node, parameter: Record) -> list[Instruction]:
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

    def _control_flow(self, node: _Node) -> list[Instruction]:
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

    def _inherit_layouts(self, node: _Node, results: Sequence[Hashable]) -> None:
        self._layouts |= {
            key: self._layouts[result] for key, result in zip(node.outputs, results, strict=False)
        }

    def _context(self, node: _Node) -> dict[str, Any]:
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
        """Makes the reason against a tensor follow on from its operator's name."""
        try:
            return add(*arguments)
        except UnsupportedLayer as reason:
            raise UnsupportedLayer(f"where {reason}") from None

    def _instruction(self, node: _Node) -> Instruction:
        row, parameter, context = ROWS[node.kind], node.op["main"], self._context(node)
        if len(node.outputs) > (row.results or len(node.outputs)):
            raise UnsupportedLayer(f"with {len(node.outputs)} outputs")
        fields: tuple[str, ...] = () if parameter is None else WEIGHT_FIELDS.get(parameter.kind, ())
        if "weight" in fields:
            context |= self._stored(self.tensors.add_convolution, node.at, node.name, node.op)
            fields = fields if len(node.inputs) == 1 else ()
        elif fields:
            self.tensors.add_vectors(node.at, node.name, parameter)
        weights = [key if (key := (node.at, field)) in self.tensors.stored else None for field in fields]
        operator = row.bind(len(node.inputs) + len(weights), {}, context)
        return Instruction(node.label, operator, [*node.inputs, *weights], node.outputs)

    def _runs_in_int8(self, node: _Node, grids: list[Record | None]) -> bool:
        """MNN runs some operators in int8 if the file gives a grid to each input and to the result."""
        parameter = node.op["main"] or {}
        if not all(grids) or len(node.outputs) != 1:
            return False
        if node.kind.startswith("Convolution"):
            return len(node.inputs) == 1 and bool(parameter.keys() & {"quanParameter", "symmetricQuan"})
        if node.kind == "Pooling":
            return len({(grid["scale"], grid["zero"]) for grid in grids if grid}) == 1
        if node.kind == "UnaryOp":
            return "tableInt8" in parameter or parameter.get("opType", 0) in _EXACT_IN_INT8
        return node.kind in _INT8_OPERATORS

    def _with_rounding(self, node: _Node, exact: Instruction) -> list[Instruction]:
        """Returns the instruction, between the roundings that MNN gives its inputs and its result."""
        grids = [self._scope.grids.get(index) for ends in _ENDS for index in node.op.numbers(ends)]
        if node.kind.endswith("ConvInt8") or (node.kind.startswith("Convolution") and all(grids)):
            self.int8_convolutions.add(node.at)
        if not self._runs_in_int8(node, grids):
            return [exact]
        *inputs, result = keys = [(node.at, "rounding", place) for place in range(len(grids))]
        ends = zip([*node.inputs, result], [*keys[:-1], *node.outputs], grids, strict=True)
        *before, after = (
            Instruction(exact.label, on_images(functools.partial(on_grid, grid=grid)), [source], [target])
            for source, target, grid in ends
        )
        weights = exact.inputs[len(inputs) :]
        return [*before, exact._replace(inputs=[*inputs, *weights], outputs=[result]), after]

    def _add(self, node: _Node) -> None:
        parameter = node.op["main"]
        if node.kind not in ROWS and node.kind not in (*_SOURCES, "If", "While"):
            raise UnsupportedLayer("")
        if not node.op.is_understood():
            raise UnsupportedLayer("with parameters that are not covered")
        if node.kind in ROWS:
            self._scope.instructions += self._with_rounding(node, self._instruction(node))
        elif node.kind not in _SOURCES:
            self._scope.instructions += self._control_flow(node)
        elif parameter is None or parameter.kind != _SOURCES[node.kind] or len(node.outputs) != 1:
            raise self._source.damaged(f"its {node.kind} {node.name!r} lacks its parameters or its output")
        elif node.kind == "Input":
            self._add_input(node)
        else:
            self._stored(self.tensors.add_constant, node.outputs[0], node.name, parameter)

    def _layout_after(self, node: _Node) -> int:
        if (parameter := node.op["main"]) is not None and parameter.kind in _LAYOUT_FIELDS:
            return parameter[_LAYOUT_FIELDS[parameter.kind]]
        if node.kind == "Shape" or not node.inputs:
            return node.op["defaultDimentionFormat"]
        is_mixed = node.kind in ("BinaryOp", "Select")  # where a constant may come first
        return self._layouts[
            next((key for key in node.inputs if is_mixed and key in self._variable), node.inputs[0])
        ]

    def _gives_vectors(self, node: _Node) -> bool:
        parameter: Any = node.op["main"] or {}
        if node.kind == "Input" and "dims" in parameter and self._scope is self._main:
            sizes: list[int] = [*parameter.numbers("dims"), 1]
            batch, spatial = sizes[0], sizes[2:]
            is_open_image = min(spatial, default=1) < 1
            return not is_open_image and max(batch, 1) * math.prod(spatial) < _FEW_PIXELS
        if node.kind in ("Flatten", "MatMul", "Reduction", "Reshape") or parameter.get("isGlobal"):
            return True
        return self.vectors.issuperset(self._variable.intersection(node.inputs))

    def _add_outputs(self) -> None:
        main = self._main
        numbers = {main.tensor_name(index): index for index in main.latest}
        for name in self._net.texts("outputName") or map(main.tensor_name, main.unread):
            if name not in numbers:
                raise self._source.damaged(f"its output {name!r} is missing")
            self._graph.outputs[name] = main.latest[numbers[name]]

    def _read_scope(self, scope: _Scope) -> None:
        self._open_scopes.append(scope)
        for at, op in enumerate(scope.ops, scope.first_op):
            reads, writes, kind = op.numbers("inputIndexes"), op.numbers("outputIndexes"), operator_type(op)
            outputs: list[Hashable] = [(at, place) for place in range(len(writes))]
            node = _Node(at, op.text("name") or f"op{at}", kind, op, list(map(scope.key_of, reads)), outputs)
            self._layouts.update(dict.fromkeys(outputs, self._layout_after(node)))
            try:
                self._add(node)
            except UnsupportedLayer as reason:
                self._refusals.append(f"{kind} {reason}".rstrip())
            self.vectors.update(outputs if self._gives_vectors(node) else ())
            self._variable.update(outputs if self._variable.intersection(node.inputs) else ())
            scope.latest.update(zip(writes, outputs, strict=True))
            for index in reads:
                scope.unread.pop(index, None)
            scope.unread.update(dict.fromkeys(writes if reads else ()))
        self._open_scopes.pop()

    def read(self) -> ImportedGraph:
        self._read_scope(self._main)
        if not self._refusals and not self._net.is_understood():
            self._refusals.append("parts of a file that are not covered")
        refuse_operators(self._source, self._refusals)
        self._add_outputs()
        return self._graph

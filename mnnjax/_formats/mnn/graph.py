"""Turns the operators of a .mnn file into instructions.

A value's key is its operator's number, with its place among the outputs: some operators overwrite a tensor.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.graph.instructions import Instruction, on_images, parameters_of
from mnnjax._formats.graph.model import ImportedGraph, declared_input, refuse_operators
from mnnjax._formats.mnn.integer_functions import on_grid
from mnnjax._formats.mnn.schema import NC4HW4, NCHW, NHWC, WEIGHT_FIELDS, Record, fields_of, operator_type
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


class GraphReader:
    """Reads the graph, and notes what `export_model` must know of its operators, by their numbers."""

    def __init__(self, source: Source, net: Record, random_weights: bool) -> None:
        self.int8_convolutions: set[int] = set()
        self.vectors: set[Hashable] = set()  # the values that may have few pixels
        self.tensors = StoredTensors(source, random_weights)
        self._source, self._net, self._tensor_names = source, net, net.texts("tensorName")
        self._graph = ImportedGraph({}, {}, [], self.tensors.stored)
        self._latest: dict[int, Hashable] = {}  # by a tensor's number
        self._layouts: dict[Hashable, int] = {}
        self._variable: set[Hashable] = set()  # the values that follow from an input
        grids = {tensor["index"]: tensor["quantInfo"] for tensor in net["extraTensorDescribe"] or ()}
        self._grids = {index: grid for index, grid in grids.items() if grid and grid["scale"]}

    def _tensor_name(self, index: int) -> str:
        return self._tensor_names[index] if 0 <= index < len(self._tensor_names) else f"tensor{index}"

    def _key_of(self, index: int) -> Hashable:
        if index not in self._latest:
            raise self._source.damaged(
                f"the tensor {self._tensor_name(index)!r} is read before any operator gives it, so it is "
                "missing or the graph has a cycle"
            )
        return self._latest[index]

    def _add_input(self, node: _Node) -> None:
        declared, name = node.op["main"], self._tensor_name(*node.op.numbers("outputIndexes"))
        if declared["dtype"] not in DATA_TYPES or declared["dformat"] not in (NCHW, NHWC, NC4HW4):
            raise UnsupportedLayer(
                f"of the data type {declared['dtype']} and the layout {declared['dformat']}"
            )
        if name in self._graph.inputs:
            raise self._source.damaged(f"two of its inputs are named {name!r}")
        sizes, dtype = declared.numbers("dims") or None, DATA_TYPES[declared["dtype"]]
        self._graph.inputs[name] = node.outputs[0], declared_input(sizes, dtype)
        self._variable.update(node.outputs)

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
        label = f"operator {node.name!r} ({node.kind})"
        return Instruction(label, operator, [*node.inputs, *weights], node.outputs)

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
        grids = [self._grids.get(index) for ends in _ENDS for index in node.op.numbers(ends)]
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
        if node.kind not in ROWS and node.kind not in _SOURCES:
            raise UnsupportedLayer("(control flow)" if node.kind in ("If", "While") else "")
        if not node.op.is_understood():
            raise UnsupportedLayer("with parameters that are not covered")
        if node.kind in ROWS:
            self._graph.instructions.extend(self._with_rounding(node, self._instruction(node)))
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
        if node.kind == "Input" and "dims" in parameter:
            sizes: list[int] = [*parameter.numbers("dims"), 1]
            batch, spatial = sizes[0], sizes[2:]
            is_open_image = min(spatial, default=1) < 1
            return not is_open_image and max(batch, 1) * math.prod(spatial) < _FEW_PIXELS
        if node.kind in ("Flatten", "MatMul", "Reduction", "Reshape") or parameter.get("isGlobal"):
            return True
        return self.vectors.issuperset(self._variable.intersection(node.inputs))

    def _add_outputs(self, unread: list[int]) -> None:
        numbers = {self._tensor_name(index): index for index in self._latest}
        for name in self._net.texts("outputName") or map(self._tensor_name, unread):
            if name not in numbers:
                raise self._source.damaged(f"its output {name!r} is missing")
            self._graph.outputs[name] = self._latest[numbers[name]]

    def read(self) -> ImportedGraph:
        refusals = []
        unread: dict[int, None] = {}
        for at, op in enumerate(self._net["oplists"]):
            reads, writes = op.numbers("inputIndexes"), op.numbers("outputIndexes")
            kind = operator_type(op)
            outputs: list[Hashable] = [(at, place) for place in range(len(writes))]
            node = _Node(at, op.text("name") or f"op{at}", kind, op, list(map(self._key_of, reads)), outputs)
            try:
                self._add(node)
            except UnsupportedLayer as reason:
                refusals.append(f"{kind} {reason}".rstrip())
            self._layouts.update(dict.fromkeys(outputs, self._layout_after(node)))
            self.vectors.update(outputs if self._gives_vectors(node) else ())
            self._variable.update(outputs if self._variable.intersection(node.inputs) else ())
            self._latest.update(zip(writes, outputs, strict=True))
            for index in reads:
                unread.pop(index, None)
            unread.update(dict.fromkeys(writes if reads else ()))
        if not refusals and (self._net["subgraphs"] or not self._net.is_understood()):
            refusals.append("subgraphs, or other parts of a file that are not covered")
        refuse_operators(self._source, refusals)
        self._add_outputs(list(unread))
        return self._graph

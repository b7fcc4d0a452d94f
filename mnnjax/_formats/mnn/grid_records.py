"""Writes a `GridPlan` into the records of a .mnn graph: grids on tensors, and a few operators more."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from mnnjax._formats.mnn.grid_plan import GridPlan, passes_rounding
from mnnjax._formats.mnn.nodes import Node, Scope
from mnnjax._formats.mnn.schema import Record, new_operator
from mnnjax._formats.mnn.tensor_grids import HIGHEST, INT8, TensorGrid

_MAXIMUM = 9  # of a BinaryOp


class Edit(NamedTuple):
    """An operator's new fields, and the operators to put around it."""

    before: list[Record]
    fields: dict[str, Any]
    after: list[Record]


class GridWriter:
    """Edits a scope's operators in order, and then gives the scope its new tensors and grids."""

    def __init__(self, scope: Scope, plan: GridPlan) -> None:
        self._scope, self._plan = scope, plan
        count = max([len(scope.names), *(index + 1 for index in scope.tensors.values())])
        self._names = list(map(scope.tensor_name, range(count)))
        self._grids: dict[int, TensorGrid] = {}  # by tensor
        self._copies: dict[tuple[Hashable, TensorGrid], int] = {}

    def _new_tensor(self, like: int, role: str) -> int:
        self._names.append(f"{self._names[like]}__{role}{len(self._names)}")
        return len(self._names) - 1

    def _operator(self, kind: str, inputs: list[int], output: int, parameter: Record) -> Record:
        return new_operator(kind, self._names[output], inputs, [output], parameter)

    def _copy(self, source: int, target: int) -> Record:
        """A copy is a tensor's maximum with itself, as MNN hands no grid across that."""
        return self._operator("BinaryOp", [source, source], target, Record("BinaryOp", opType=_MAXIMUM))

    def _input(self, node: Node, key: Hashable, before: list[Record]) -> int:
        """Gives the tensor that has a value as the operator asks for it."""
        source, grid = self._scope.tensors[key], self._plan.asked.get((node.at, key))
        if grid is None or key in self._plan.given:
            return source
        if (key, grid) not in self._copies:
            self._copies[key, grid] = copy = self._new_tensor(source, "rounded")
            self._grids[copy] = grid
            before.append(self._copy(source, copy))
        return self._copies[key, grid]

    def _rounded_floats(self, node: Node, before: list[Record]) -> int:
        """Gives a tensor with the input of a layer that runs in floats, after two casts that round it."""
        grid, source = self._plan.input_grid(node), self._scope.tensors[node.inputs[0]]
        codes, floats = self._new_tensor(source, "codes"), self._new_tensor(source, "rounded")
        cast = Record("QuantizedFloatParam", zeroPoint=int(grid.zero))
        before += [
            self._operator("FloatToInt8", [source], codes, cast.replace(tensorScale=[1 / grid.step])),
            self._operator("Int8ToFloat", [codes], floats, cast.replace(tensorScale=[grid.step])),
        ]
        return floats

    def _edit_result(self, node: Node, key: Hashable, edit: Edit) -> None:
        result, given = self._scope.tensors[key], self._plan.given.get(key)
        if written := self._plan.written.get(node.at):
            if not given:
                edit.fields["outputIndexes"] = [codes := self._new_tensor(result, "rounded")]
                edit.after.append(self._copy(codes, result))
                result = codes
            six = round(6 / written.step) + written.zero if node.parameter["common"]["relu6"] else HIGHEST
            self._grids[result] = written._replace(high=min(six, HIGHEST))  # In int8, ReLU6 is only a ReLU.
        elif given and node.kind == "BinaryOp" and node.parameter.get("activationType"):
            # MNN's int8 sum takes the code 0 for the bound of its own ReLU, whatever the zero point.
            total = self._new_tensor(result, "before_relu")
            self._grids[total] = given
            edit.fields.update(outputIndexes=[total], main=node.parameter.replace(activationType=None))
            edit.after.append(self._operator("ReLU", [total], result, Record("Relu")))
        elif given and not (node.kind == "ReLU" and passes_rounding(node)):  # which must inherit its grid
            self._grids[result] = given

    def edit(self, node: Node) -> Edit:
        edit = Edit([], {}, [])
        if node.at in self._plan.layers and node.at not in self._plan.written:
            edit.fields["inputIndexes"] = [self._rounded_floats(node, edit.before)]
        elif node.inputs:
            edit.fields["inputIndexes"] = [self._input(node, key, edit.before) for key in node.inputs]
        if len(node.outputs) == 1:
            self._edit_result(node, node.outputs[0], edit)
        return edit

    def with_steps(self, node: Node, op: Record) -> Record:
        """Repeats an int8 layer's two steps beside its new weight, as MNN's quantizer does."""
        if node.at not in self._plan.written:
            return op
        steps = {"scaleIn": self._plan.input_grid(node).step, "scaleOut": self._plan.written[node.at].step}
        quan, own = op["main"]["quanParameter"].replace(**steps), Record("QuantizedFloatParam")
        return op.replace(main=op["main"].replace(quanParameter=quan, symmetricQuan=own))

    def graph(self) -> Record:
        """Gives the scope's record with the tensors and grids of all the edits so far."""
        graph = self._scope.record
        described = {tensor["index"]: tensor for tensor in graph["extraTensorDescribe"] or ()}
        for index, grid in self._grids.items():
            info = Record("TensorQuantInfo", scale=grid.step, zero=grid.zero, min=grid.low, max=grid.high)
            tensor = described.get(index, Record("TensorDescribe", index=index))
            described[index] = tensor.replace(quantInfo=info.replace(type=INT8))
        fields: dict[str, Any] = {self._scope.names_field: [name.encode() for name in self._names]}
        fields |= {"tensorNumber": len(self._names)} if "tensorNumber" in graph else {}
        return graph.replace(extraTensorDescribe=list(described.values()) or None, **fields)

"""The grids that a .mnn file gives its tensors, and the rules by which MNN then runs operators in int8.

Such a file has float operators and float tensors. When MNN loads it, a tensor without a grid first inherits
that of its neighbour across certain operators. Then an operator runs in int8 if it can, and if its inputs
and its result all have grids. Casts go wherever a float operator meets an int8 one.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from mnnjax._formats.graph import arithmetic
from mnnjax._formats.graph.grids import CodeGrid, OnGrid, floats_of, on_grid
from mnnjax._formats.graph.instructions import Instruction, on_images
from mnnjax._formats.graph.values import pixelwise
from mnnjax._formats.mnn.nodes import Node, Scope
from mnnjax._formats.mnn.schema import Record

LOWEST, HIGHEST = -128, 127  # MNN's codes, which are ours less 128
FLOAT, INT8 = 1, 6  # MNN's data types
CONVOLUTIONS = ("Convolution", "ConvolutionDepthwise")

_MOVES = ("ConvertTensor", "ExpandDims", "Flatten", "Permute", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
POOLINGS = ("Pooling", "Pooling3D")
_HANDS_GRID_ON = (*_MOVES, *POOLINGS, "Interp", "ReLU", "ReLU6")
_ALWAYS_IN_INT8 = ("BinaryOp", "Eltwise", "Interp", "LayerNorm", "PReLU", "Scale", "Softmax")
_EXACT_IN_INT8 = (0, 1, 22)  # the unary operators abs, negative and sign, which need no table
_PAST_A_TIE, _ALMOST_HALF = np.float32(1 + 2**-22), 0.5 - 2**-10
_FLOAT32 = np.dtype("f4")


class TensorGrid(NamedTuple):
    """The values `(code - zero) * step`, for the codes from `low` to `high`."""

    step: float
    zero: float
    low: float = LOWEST
    high: float = HIGHEST

    @classmethod
    def of_pair(cls, pair: np.ndarray) -> Self:
        return cls(float(pair[0]), float(pair[1]) + LOWEST)

    @property
    def code_grid(self) -> CodeGrid:
        return CodeGrid(np.float32(self.step), np.int8(self.zero))

    @property
    def neighbour(self) -> Self:
        """The grid whose step is the next float32. It rounds alike, but MNN takes it for another."""
        return self._replace(step=float(np.nextafter(np.float32(self.step), np.float32(np.inf))))

    def round(self, x: Any, dtype: np.dtype = _FLOAT32) -> OnGrid:
        """Rounds floats as MNN does, in steps that an op's epilogue can take.

        MNN rounds ties away from zero, and `round_to_grid` to even. Sums meet exact ties only where steps are
        powers of two, as in a fixed-point model, and there a factor just above 1 decides them.
        """
        x = floats_of(x)
        if math.frexp(self.step)[0] == 0.5:
            x = pixelwise(arithmetic.scaled)(x, _PAST_A_TIE)
        low = (self.low - self.zero) * self.step if self.low > LOWEST else None
        high = (self.high - self.zero) * self.step if self.high < HIGHEST else None
        return on_grid(pixelwise(arithmetic.clip)(x, low=low, high=high), self.code_grid, dtype)

    def round_down(self, x: Any) -> OnGrid:
        return self.round(pixelwise(arithmetic.scaled)(x, None, np.float32(-_ALMOST_HALF * self.step)))

    def cast(self, x: Any) -> Any:
        """Rounds an int8 operator's input, unless it lies on this grid or its neighbour already."""
        has_same_zero = isinstance(x, OnGrid) and x.grid.zero == self.zero
        if has_same_zero and math.isclose(x.grid.step, self.step, rel_tol=1e-6):
            return x
        return x if arithmetic.is_integer(x) else self.round(x)


def _checked(info: Record) -> TensorGrid:
    grid = TensorGrid(info["scale"], info["zero"], info["min"], info["max"])
    has_codes = grid.zero in range(LOWEST, HIGHEST + 1) and LOWEST <= grid.low <= grid.high <= HIGHEST
    if not (has_codes and math.isfinite(grid.step) and grid.code_grid.suits_bytes):
        raise info.damaged(
            f"gives a tensor the scale {grid.step}, the zero point {grid.zero} and the codes {grid.low} to "
            f"{grid.high}, which int8 cannot hold"
        )
    return grid


def keeps_codes(node: Node) -> bool:
    """Whether it only picks and moves the elements of its first input, so that rounding may come first."""
    is_max_pooling = node.kind in POOLINGS and not node.parameter.get("type")
    return (node.kind in _MOVES or is_max_pooling) and bool(node.inputs) and len(node.outputs) == 1


def grids_of(scope: Scope) -> dict[Hashable, TensorGrid]:
    """Gives the grid of each value that has one, of its own or inherited."""
    infos = {tensor["index"]: tensor["quantInfo"] for tensor in scope.record["extraTensorDescribe"] or ()}
    grids = {
        key: _checked(info)
        for key, index in scope.tensors.items()
        if (info := infos.get(index)) and info["scale"] and info["type"] in (0, INT8)
    }
    links = [
        (node.inputs[0], node.outputs[0])
        for node in scope.nodes
        if node.kind in _HANDS_GRID_ON and node.inputs and node.outputs
    ]
    for giver, heir in [*links, *(link[::-1] for link in reversed(links))]:
        if giver in grids:
            grids.setdefault(heir, grids[giver])
    return grids


def runs_in_int8(node: Node, grids: Mapping[Hashable, TensorGrid]) -> bool:
    ends = [*node.inputs[: 1 if node.kind in _MOVES else None], *node.outputs]
    if len(node.outputs) != 1 or not node.inputs or not all(key in grids for key in ends):
        return False
    if node.kind in CONVOLUTIONS:
        has_codes = bool(node.parameter.keys() & {"quanParameter", "symmetricQuan"})
        return len(node.inputs) == 1 and has_codes and "weight" not in node.parameter
    if node.kind in (*_MOVES, *POOLINGS):
        return len({(grids[key].step, grids[key].zero) for key in ends}) == 1
    if node.kind == "ReLU":  # only on the very grid that was handed on
        return grids[ends[0]] is grids[ends[-1]] and not node.parameter.get("slope")
    if node.kind == "UnaryOp":
        return "tableInt8" in node.parameter or node.parameter.get("opType", 0) in _EXACT_IN_INT8
    return node.kind in _ALWAYS_IN_INT8


class Roundings:
    """Collects a scope's instructions, with the roundings that its grids cause. Readers share each one."""

    def __init__(self, scope: Scope) -> None:
        self.instructions: list[Instruction] = []
        self.grids = grids_of(scope)
        self._cast: set[Hashable] = set()

    def _apply(self, label: str, function: Callable[[Any], Any], source: Hashable, target: Hashable) -> None:
        self.instructions.append(
            Instruction(label, on_images(function, takes_grids=(0,)), [source], [target])
        )

    def add(self, node: Node, exact: Instruction) -> None:
        exact = exact._replace(operator=exact.operator._replace(keeps_grid=keeps_codes(node)))
        if not runs_in_int8(node, self.grids):
            self.instructions.append(exact)
            return
        inputs, (result,) = list(exact.inputs), node.outputs
        for place, key in enumerate(node.inputs[: 1 if keeps_codes(node) else None]):
            inputs[place] = key, "cast"
            if key not in self._cast:
                self._cast.add(key)
                self._apply(node.label, self.grids[key].cast, key, inputs[place])
        self.instructions.append(exact._replace(inputs=inputs, outputs=[(result, "exact")]))
        is_mean = node.kind in POOLINGS and not keeps_codes(
            node
        )  # MNN divides by a shift, which rounds down.
        grid = self.grids[result]
        self._apply(node.label, grid.round_down if is_mean else grid.cast, (result, "exact"), result)

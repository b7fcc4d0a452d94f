"""Decides which tensors of a .mnn graph get which grids, so that MNN rounds where `accelerate` does.

MNN runs a convolution in int8 only if its input and its result both have grids. Take a ResNet's block:

    x -> first -> a -> second -> b -> sum -> y -> the next block
    +-----------------------------------+

Each reader of a value *asks* for a grid, or for floats. `first` asks for its input's grid on x, and the sum
shares that. `second` asks for its own on a, and the next block for one on y. The sum asks for the grid of
`second`'s result on b. Only that last rounding goes beyond the rule of `accelerate`, in round_inputs.py.

A value is *given* the grid that all its readers ask for. Otherwise each grid goes on a copy, and a layer that
makes the value writes it on its result's grid. A layer that has no such grid runs in floats.
"""

import collections
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from mnnjax._formats.graph.grids import grid_before
from mnnjax._formats.mnn.nodes import Node, Scope
from mnnjax._formats.mnn.tensor_grids import CONVOLUTIONS, POOLINGS, TensorGrid, grids_of, keeps_codes
from mnnjax._formats.mnn.weight_records import channel_scales
from mnnjax._ops.resource import Resource

_ADD, _SUM = 0, 1  # of a BinaryOp, and of an Eltwise
_CONSTANTS, _READ_SHAPES = ("Const", "TrainableParam"), ("Rank", "Shape", "Size")
_ARITHMETIC = ("BinaryOp", "Eltwise", "PReLU", "Scale", "UnaryOp")
_ELEMENTWISE = (*_ARITHMETIC, "Cast", "ELU", "Identity", "ReLU", "ReLU6", "Select", "Selu", "Sigmoid", "TanH")
_ACTIVATIONS = {31: "hard_swish", 32: "gelu_tanh", 33: "gelu", 34: "silu"}  # of a UnaryOp
_LEAST_DEPTHWISE_SCALE = 1e-6  # MNN raises smaller scales to this.


class GridLayer(NamedTuple):
    """A convolution whose resource has grids."""

    input: TensorGrid
    result: TensorGrid
    is_shared: bool  # Only if it is true was the result's grid measured.
    scales: np.ndarray | None  # of its weight's channels; None if MNN's integer kernels cannot take it
    bias: np.ndarray

    @classmethod
    def of(cls, node: Node, resource: Resource, bias: Any) -> Self:
        pairs = np.asarray(resource.byte_grids, np.float32).reshape(2, 2)
        has_kernel = node.kind == "ConvolutionDepthwise" or node.parameter["common"]["group"] == 1
        return cls(
            TensorGrid.of_pair(pairs[0]),
            TensorGrid.of_pair(pairs[1]),
            is_shared=resource._shares_grid,
            scales=channel_scales(resource) if has_kernel else None,
            bias=np.asarray(bias, np.float64),
        )

    def can_write(self, node: Node, result: TensorGrid) -> bool:
        """MNN's depthwise kernel holds the bias and the result's zero point as int32 counts of products."""
        if self.scales is None or node.kind == "Convolution":
            return self.scales is not None
        unit = self.input.step * np.maximum(self.scales, _LEAST_DEPTHWISE_SCALE)
        fits = (np.abs(self.bias) + abs(result.zero) * result.step) / unit < 2**30
        return bool(fits.all())


def passes_rounding(node: Node) -> bool:
    """Whether rounding its input too leaves its rounded result the same."""
    is_clamp = node.kind in ("ReLU", "ReLU6") and not node.parameter.get("slope")
    return keeps_codes(node) or is_clamp


class GridPlan:
    """Goes from the last operator to the first.

    Attributes:
        asked: The grid that an operator, by its number, asks for on one of its inputs.
        given: The values that get a grid.
        written: The grid of the result of each layer that runs in int8.
    """

    def __init__(self, scope: Scope, layers: Mapping[int, GridLayer], vectors: set[Hashable]) -> None:
        self.asked: dict[tuple[int, Hashable], TensorGrid] = {}
        self.given: dict[Hashable, TensorGrid] = {}
        self.written: dict[int, TensorGrid] = {}
        self.layers, self._vectors = layers, vectors
        self._sensitive: set[Hashable] = set()  # These feed a layer without a grid, so no grid may suit them.
        self._makers = {key: node for node in scope.nodes for key in node.outputs}
        self._readers: dict[Hashable, list[Node | None]] = collections.defaultdict(list)  # None is outside
        self._constants: set[Hashable] = set()  # what follows from constants and shapes alone
        for node in scope.nodes:
            reads_only_constants = node.inputs and self._constants >= {*node.inputs}
            if node.kind in (*_CONSTANTS, *_READ_SHAPES) or reads_only_constants:
                self._constants.update(node.outputs)
            for key in node.inputs if node.kind not in _READ_SHAPES else ():
                self._readers[key].append(node)
        writes = collections.Counter(scope.tensors.values())
        overwritten = [key for key, index in scope.tensors.items() if writes[index] > 1]
        for key in [*scope.outputs().values(), *overwritten]:
            self._readers[key].append(None)
        if not grids_of(scope):  # Beside a file's own grids, new ones could turn other operators to int8.
            for node in reversed(scope.nodes):
                if len(node.outputs) == 1:
                    self._visit(node, *node.outputs)

    def _shared_grid(self, key: Hashable) -> TensorGrid | None:
        """Gives the grid of the first layer that shares one on this value."""
        layers = (self.layers.get(node.at) for node in self._readers[key] if node)
        return next((layer.input for layer in layers if layer and layer.is_shared), None)

    def input_grid(self, node: Node) -> TensorGrid:
        layer = self.layers[node.at]
        return (self._shared_grid(node.inputs[0]) if layer.is_shared else None) or layer.input

    def _is_residual_sum(self, node: Node) -> bool:
        """Whether it adds two images or two vectors. A constant, or a vector added to an image, is a bias."""
        is_sum = node.kind == "BinaryOp" and node.parameter.get("opType", _ADD) == _ADD
        is_sum |= node.kind == "Eltwise" and node.parameter.get("type") == _SUM
        if not is_sum or len(node.inputs) != 2:
            return False
        has_constant = not self._constants.isdisjoint(node.inputs)
        return not has_constant and len({key in self._vectors for key in node.inputs}) == 1

    def _result_grid(self, key: Hashable, maker: Node) -> TensorGrid | None:
        """Gives the grid of the result of `maker`, if that is a layer and its grid spans this value.

        It was measured after any scale, bias or activation that follows. A classifier's scores stay floats,
        since rounding would tie them, and that layer has little work.
        """
        layer, readers = self.layers.get(maker.at), self._readers[key]
        while len(readers) == 1 and readers[0] and passes_rounding(readers[0]):
            readers = self._readers[readers[0].outputs[0]]
        is_followed = all(
            node and node.kind in _ELEMENTWISE and not self._is_residual_sum(node) for node in readers
        )
        are_scores = key in self._vectors and all(node is None or node.kind == "Softmax" for node in readers)
        if is_followed or are_scores or key in self._sensitive:
            return None
        return layer.result if layer and layer.is_shared else None

    def _visit_sum(self, node: Node) -> None:
        """Asks for grids on the terms only if both can have one, since MNN adds in int8 only then."""

        def grid_of(key: Hashable) -> TensorGrid | None:
            is_only_reader = len(self._readers[key]) == 1
            return self._result_grid(key, self._makers[key]) if is_only_reader else self._shared_grid(key)

        grids = {key: grid for key in node.inputs if (grid := grid_of(key))}
        if len(grids) == len(node.inputs):
            self.asked |= {(node.at, key): grid for key, grid in grids.items()}

    def _visit_activation(self, node: Node, function: str) -> None:
        """A layer's grid spans what its activation gives, and a grid for what that takes follows from it."""
        (key,) = node.inputs
        if len(self._readers[key]) == 1 and (after := self._result_grid(node.outputs[0], self._makers[key])):
            self.asked[node.at, key] = TensorGrid.of_pair(grid_before(function, after.code_grid.pair))

    def _visit(self, node: Node, key: Hashable) -> None:
        wishes = {
            None if reader is None else self.asked.get((reader.at, key)) for reader in self._readers[key]
        }
        result = wishes.pop() if len(wishes) == 1 else None
        is_sum = self._is_residual_sum(node)
        if node.kind in CONVOLUTIONS and node.at not in self.layers:
            self._sensitive.update(node.inputs)
        elif key in self._sensitive and (passes_rounding(node) or is_sum):
            self._sensitive.update(term for term in node.inputs if not self._shared_grid(term))
        # MNN would hand a grid back through other operators, even to the input of a mean or of a slice.
        if result and (node.kind in (*CONVOLUTIONS, *_ARITHMETIC) or passes_rounding(node)):
            self.given[key] = result
        if layer := self.layers.get(node.at):
            self.asked[node.at, node.inputs[0]] = self.input_grid(node)
            if (result := result or self._result_grid(key, node)) and layer.can_write(node, result):
                self.written[node.at] = result
        elif result and passes_rounding(node):
            # On x86, MNN's int8 max pooling misorders codes of both signs. Unequal steps keep it in floats.
            self.asked[node.at, node.inputs[0]] = result.neighbour if node.kind in POOLINGS else result
        elif is_sum:
            self._visit_sum(node)
        elif node.kind == "UnaryOp" and (function := _ACTIVATIONS.get(node.parameter.get("opType", 0))):
            self._visit_activation(node, function)

"""Decides which tensors of a written ONNX graph are rounded, and to which grids.

Layers and residual sums round their inputs as under `accelerate`, by the rule in round_inputs.py. ONNX
Runtime asks for more: it runs a convolution in integers only if its result is rounded at once. In

    y = relu(batch_norm(conv(x)) + x)

the next layer's grid for `y` moves back across the ReLU, which changes no value, and so reaches the sum. The
batch norm goes into the convolution, whose result is rounded to the second grid of its resource. Only that
last rounding is one that `accelerate` does not do. Before a smooth activation, such as SiLU, there is
another, whose grid follows from the one after it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mnnjax._formats.graph.grids import grid_before
from mnnjax._formats.onnx.layers import layers_of
from mnnjax._formats.onnx.nodes import Node, Scope
from mnnjax._formats.onnx.table import KEEPING_GRIDS
from mnnjax._ops.byte_grid import HIGHEST_CODE
from mnnjax._ops.resource import Resource, is_resource

_PRODUCTS = ("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_FUSED_PRODUCTS = ("FusedConv", "FusedGemm", "FusedMatMul")
_AVERAGES = ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax")
# No epilogue takes these, so a tensor that one of them reads is what a layer's result grid spans.
_BEYOND_EPILOGUES = {*_AVERAGES, "AveragePool", "Concat", "Conv", "ConvTranspose", "MaxPool", "Pad", "Resize"}
_BEYOND_EPILOGUES |= {"LeakyRelu", "PRelu", "Split"}
_ACTIVATIONS = {"Gelu": "gelu", "HardSwish": "hard_swish"}


class StepAndZero(NamedTuple):
    """A grid of the codes 0 to 255."""

    step: float
    zero: float

    def lies_within(self, low: float, high: float) -> bool:
        """Whether clamping to these bounds changes no code."""
        first, last = np.rint(np.array([low, high], "f4") / np.float32(self.step)) + self.zero
        return bool(first <= 0 and last >= HIGHEST_CODE)

    def before(self, function: str) -> "StepAndZero":
        return StepAndZero(*grid_before(function, np.array(self, np.float32)).tolist())


def grids_of(resource: Resource) -> tuple[StepAndZero, StepAndZero]:
    """Gives the grids of a layer's input and of its result."""
    numbers = np.asarray(resource.byte_grids, np.float32).tolist()
    return StepAndZero(*numbers[:2]), StepAndZero(*numbers[2:])


def products_with(scope: Scope, name: str) -> dict[Node, str] | None:
    """Finds the nodes that multiply by a weight, each with its other operand. None means another use too."""
    found: dict[Node, str] = {}
    for node in scope.consumers[name]:
        operands = node.inputs[:2]
        if node.kind in ("Identity", "Transpose"):
            further = products_with(scope, node.outputs[0])
        elif node.kind in (*_PRODUCTS, *_FUSED_PRODUCTS) and len(operands) == 2 and name in operands:
            further = {node: operands[0] if operands[1] == name else operands[1]}
        else:
            further = {} if node.kind in ("Gather", "Shape") else None
        if further is None:
            return None
        found |= further
    return found


class FoldedConv(NamedTuple):
    """A Conv and the steps per channel after it, which give `result = conv(x) * factor + shift`."""

    steps: list[Node]
    result: str
    factor: np.ndarray
    shift: np.ndarray


class RoundingPlaces:
    """Places the grids of the resources in `changed`.

    Attributes:
        layers: The resource of each product that rounds its input.
        convs: The convolutions with a grid.
        made_on: The grid of each tensor that is rounded for all its readers.
        read_on: The grid on which a node reads a tensor.
    """

    def __init__(self, scope: Scope, changed: Mapping[Any, Any]) -> None:
        self._scope, self._changed = scope, changed
        self.layers: dict[Node, Resource] = {}
        self.made_on: dict[str, StepAndZero] = {}
        self.read_on: dict[tuple[Node, str], StepAndZero] = {}
        self._shared: dict[str, StepAndZero] = {}  # the grids that were measured on a whole tensor
        for name, value in changed.items():
            if is_resource(value) and value.input_rounding and not value.stack_shape:
                self._add_layers(name, value)
        with_grids = [node for node, resource in self.layers.items() if resource._has_grid]
        self.convs = {node: folded for node in with_grids if (folded := self._folded(node))}
        self._images = self._find_images()
        self._place()

    def _add_layers(self, name: str, resource: Resource) -> None:
        for node, x in (products_with(self._scope, name) or {}).items():
            self.layers[node] = resource
            if resource._has_grid:
                self.read_on[node, x] = grids_of(resource)[0]
            if resource._shares_grid:
                self.read_on[node, x] = self._shared.setdefault(x, self.read_on[node, x])

    def _readers(self, name: str) -> list[Node]:
        return [node for node in self._scope.consumers[name] if node.kind != "Shape"]

    def _only_reader(self, name: str) -> Node | None:
        readers = self._scope.consumers[name]
        return readers[0] if len(readers) == 1 else None

    def _array(self, name: str) -> np.ndarray | None:
        """Gives the value that is being written for a constant. A resource or any other tensor gives None."""
        weight = self._scope.weights.get(name)
        if not weight or not weight.is_as_stored or is_resource(value := self._changed.get(weight.name)):
            return None
        return np.asarray(weight.constant.read() if value is None else value, np.float64)

    def _affine(self, node: Node, x: str, shape: tuple[int, ...]) -> tuple[Any, Any] | None:
        """Gives the factor and the shift of a node that has one of each per channel, as `shape` lays out."""
        operands: list[Any] = [self._array(name) for name in node.inputs if name != x]
        if node.domain or any(operand is None for operand in operands):
            return None
        if node.kind == "BatchNormalization" and [operand.shape for operand in operands] == [shape[:1]] * 4:
            scale, bias, mean, variance = operands
            factor = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
            return factor, bias - mean * factor
        if node.kind not in ("Add", "Mul") or len(operands) != 1:
            return None
        if operands[0].shape not in ((), (1,), shape, (1, *shape)):
            return None
        return (1, operands[0].ravel()) if node.kind == "Add" else (operands[0].ravel(), 0)

    def _folded(self, conv: Node) -> FoldedConv | None:
        spec = self.layers[conv].spec
        shift = self._array(conv.input(2)) if conv.input(2) else np.zeros(spec.out_channels)
        if conv.kind != "Conv" or shift is None:
            return None
        steps, result, factor = [], conv.outputs[0], np.ones(spec.out_channels)
        shape = (spec.out_channels, *[1] * (len(spec.shape) - 2))
        while (reader := self._only_reader(result)) and (affine := self._affine(reader, result, shape)):
            steps.append(reader)
            result, factor, shift = reader.outputs[0], factor * affine[0], shift * affine[0] + affine[1]
        return FoldedConv(steps, result, factor, shift) if np.isfinite([factor, shift]).all() else None

    def clamp_bounds(self, node: Node) -> tuple[float, float] | None:
        """Gives the bounds of a Relu, or of a Clip whose bounds are constant."""
        if node.kind != "Clip":
            return (0, np.inf) if node.kind == "Relu" else None
        bounds = [node.attributes.get("min", -np.inf), node.attributes.get("max", np.inf)]
        for place, name in enumerate(node.inputs[1:]):
            bounds[place] = self._array(name) if name else bounds[place]
        return None if any(bound is None for bound in bounds) else (np.min(bounds[0]), np.max(bounds[1]))

    def _after_clamp(self, name: str) -> str:
        reader = self._only_reader(name)
        return reader.outputs[0] if reader and self.clamp_bounds(reader) else name

    def _keeps_grid(self, node: Node) -> bool:
        """Whether rounding the node's input as well as its result changes nothing."""
        is_alone = len(node.outputs) == 1 and not node.domain
        return is_alone and (node.kind in KEEPING_GRIDS or self.clamp_bounds(node) is not None)

    def _activation(self, name: str) -> tuple[str, str] | None:
        """Finds a smooth activation that alone reads a tensor. Gives its epilogue's name and its result."""
        readers = self._scope.consumers[name]
        is_gated = len(readers) == 2 and readers[1].kind == "Mul"
        if is_gated and self._only_reader(readers[0].outputs[0]) is readers[1]:
            gate = readers[0]
            is_hard = gate.kind == "HardSigmoid" and np.allclose(
                [gate.attributes.get("alpha", 0.2), gate.attributes.get("beta", 0.5)], [1 / 6, 0.5], 4e-6, 0
            )
            function = "silu" if gate.kind == "Sigmoid" else "hard_swish" if is_hard else None
        else:
            function = _ACTIVATIONS.get(readers[0].kind) if len(readers) == 1 else None
        return (function, readers[-1].outputs[0]) if function else None

    def _find_images(self) -> set[str]:
        """Finds the tensors that surely have pixels. Adding any other may be a bias, and no residual."""
        images: set[str] = set()
        vectors = set(self._scope.weights)
        for node in self._scope.nodes:
            if node.kind in (*_AVERAGES, "Gemm", "Shape") or vectors.issuperset(node.reads):
                vectors.update(node.outputs)
            elif node.kind == "Conv" or images.intersection(node.reads):
                images.update(node.outputs)
        return images

    def _residual_sum(self, name: str) -> Node | None:
        reader = self._only_reader(name)
        return reader if reader and reader.kind == "Add" and self._images.issuperset(reader.inputs) else None

    def _must_stay_float(self, name: str) -> bool:
        """Whether a tensor leaves the graph, or feeds a layer without a grid, which no grid may suit."""

        def needs_floats(node: Node) -> bool:
            if self._keeps_grid(node):
                return self._must_stay_float(node.outputs[0])
            is_sensitive = node.kind == "output" or node.bodies or layers_of(node.domain, node.kind)
            return bool(is_sensitive) and (node, name) not in self.read_on

        return any(map(needs_floats, self._readers(name)))

    def _result_grid(self, conv: Node, name: str) -> StepAndZero | None:
        """Gives the grid of a convolution's result, after any activation, where its readers agree on none."""
        total = self._residual_sum(name)
        is_shared = self.layers[conv]._shares_grid
        if not is_shared or self._must_stay_float(total.outputs[0] if total else name):
            return None
        is_whole_result = total or any(node.kind in _BEYOND_EPILOGUES for node in self._readers(name))
        return self._shared.get(name, grids_of(self.layers[conv])[1] if is_whole_result else None)

    def _place(self) -> None:
        """Goes from the last node to the first, and gives each tensor the grid that its readers agree on."""
        results = {folded.result: conv for conv, folded in self.convs.items()}
        activations = {name: found for name in results if (found := self._activation(name))}
        ends = {
            activations[name][1] if name in activations else self._after_clamp(name): conv
            for name, conv in results.items()
        }
        for total in filter(None, map(self._residual_sum, ends)):
            self.read_on |= {(total, x): self._shared[x] for x in total.inputs if x in self._shared}
        for node in reversed(self._scope.nodes):
            result = node.outputs[0]
            grids = {self.read_on.get((reader, result)) for reader in self._readers(result)}
            grid = grids.pop() if len(grids) == 1 else None
            if not grid and result in ends:
                grid = self._result_grid(ends[result], result)
            elif result in activations and activations[result][1] in self.made_on:
                function, end = activations[result]
                grid = self.made_on[end].before(function)
            if grid:
                self.made_on[result] = grid
                if self._keeps_grid(node):
                    self.read_on[node, node.input(0)] = grid

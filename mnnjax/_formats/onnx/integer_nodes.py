"""Writes the layers that round their inputs as QDQ, in the patterns that ONNX Runtime runs in integers.

Activations are uint8. A weight has one scale for each output channel, and goes through a DequantizeLinear. A
layer that fits no such pattern still rounds its input to its grid, and gets its weight as weight_nodes.py
writes it.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx

from mnnjax._formats.graph.exact_weights import row_scales
from mnnjax._formats.onnx.nodes import RUNTIME, Node
from mnnjax._formats.onnx.parse import OnnxFile
from mnnjax._formats.onnx.rounding_places import FoldedConv, RoundingPlaces, StepAndZero
from mnnjax._formats.onnx.weight_nodes import WeightNodes, kernel_for
from mnnjax._ops.quant.resource import QuantResource

_OPSET_WITH_AXIS = 13  # Before it, only ONNX Runtime's own DequantizeLinear has a scale for each channel.
_OPSET_WITH_AXES_INPUT = 18
# Without VNNI, ONNX Runtime adds pairs of products in 16 bits, which larger signed codes would overflow.
_LARGEST_SIGNED_CODE = 64
_LARGEST_BIAS = 2**30  # steps, which leaves half of int32 to the products
_LEAST_STEP = 1e-30
_ROW_GRID = StepAndZero(1 / 127, 128)  # of a row that is divided by its largest magnitude


def _codes(resource: QuantResource) -> np.ndarray:
    """Gives the codes as [O, I, taps]."""
    return resource._rows(0, resource.spec.out_channels).codes.swapaxes(1, 2)


class IntegerNodes:
    """Rewrites a graph's nodes in order, with `weights` to store what the new ones read."""

    def __init__(self, file: OnnxFile, changed: Mapping[Any, Any], weights: WeightNodes) -> None:
        self._file, self._weights = file, weights
        self._places = RoundingPlaces(file.scope, changed)
        self._integer = {node: found for node in self._places.layers if (found := self._integer_weight(node))}
        self._domain = "" if file.opset >= _OPSET_WITH_AXIS else RUNTIME
        self._nodes: list[Any] = []
        self._rounded: dict[tuple[str, StepAndZero], tuple[str, str]] = {}  # the codes and their floats
        self._stored_codes: dict[tuple[str, bool, bytes], tuple[str, str]] = {}  # and their zero points
        self._folded: set[Node] = set()
        self._grid = functools.cache(self._store_grid)
        self._rounded_rows = functools.cache(self._round_rows)

    def _node(self, kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or self._weights.fresh(f"{inputs[0]}/{kind}")
        domain = self._domain if kind.endswith("Linear") else ""
        self._nodes.append(onnx.helper.make_node(kind, inputs, [output], domain=domain, **attributes))
        return output

    def _store_grid(self, grid: StepAndZero) -> tuple[str, str]:
        store = self._weights.array
        return store("step", np.array(grid.step, "f4")), store("zero_point", np.array(grid.zero, "u1"))

    def _round(self, name: str, grid: StepAndZero) -> tuple[str, str]:
        if (name, grid) not in self._rounded:
            codes = self._node("QuantizeLinear", name, *self._grid(grid))
            self._rounded[name, grid] = codes, self._node("DequantizeLinear", codes, *self._grid(grid))
        return self._rounded[name, grid]

    def _input(self, node: Node, name: str) -> str:
        """Gives what a node reads in place of a tensor."""
        made_on, read_on = self._places.made_on.get(name), self._places.read_on.get((node, name))
        if made_on:
            codes, floats = self._round(name, made_on)
            name = codes if node.kind == "Shape" else floats
        return self._round(name, read_on)[1] if read_on and read_on != made_on else name

    def _weight(self, node: Node, resource: QuantResource, scales: np.ndarray, ratios: np.ndarray) -> str:
        """Makes a layer's weight, with each channel's codes multiplied by its ratio."""
        spec, weight, is_input_first = resource.spec, node.weight(1), node.kind == "MatMul"
        assert weight
        key = (weight.name, is_input_first, ratios.tobytes())
        if key not in self._stored_codes:
            largest = np.abs(_codes(resource), dtype=np.int16).max()
            is_signed = largest <= _LARGEST_SIGNED_CODE or spec.group_inputs == spec.group_outputs == 1
            zeros = np.full(spec.out_channels, 0 if is_signed else 128, "i1" if is_signed else "u1")

            def chunks() -> Iterator[np.ndarray]:
                codes = (np.rint(_codes(resource) * ratios[:, None, None]) + zeros[0]).astype(zeros.dtype)
                yield codes[:, :, 0].T if is_input_first else codes

            shape = spec.shape if node.kind == "Conv" else (spec.out_channels, spec.group_inputs)
            name = self._weights.fresh(f"{weight.name}_quantized")
            self._weights.store(name, shape[::-1] if is_input_first else shape, zeros.dtype, chunks())
            self._stored_codes[key] = name, self._weights.array(f"{weight.name}_zero_point", zeros)
        codes, zero_points = self._stored_codes[key]
        scale = self._weights.array(f"{weight.name}_scale", scales)
        return self._node("DequantizeLinear", codes, scale, zero_points, axis=int(is_input_first))

    def _add_conv(self, node: Node, resource: QuantResource, folded: FoldedConv) -> None:
        """The bias counts in steps of the input's scale times the weight's, and must fit in int32.

        A channel that a batch norm all but silences would break that, so it gets a larger scale.
        """
        input_step = np.float32(self._places.read_on[node, node.input(0)].step)
        wanted = row_scales(resource) * folded.factor * _codes(resource).any(axis=(1, 2))
        least = np.maximum(np.abs(folded.shift) / _LARGEST_BIAS, _LEAST_STEP) / input_step
        scales = np.where(np.abs(wanted) < least, least, wanted)
        weight = self._weight(node, resource, scales.astype("f4"), (wanted / scales).astype("f4"))
        steps, stem = input_step * scales.astype("f4"), f"{node.input(1)}_bias"
        counts = self._weights.array(f"{stem}_quantized", np.rint(folded.shift / steps).astype("i4"))
        bias = self._node("DequantizeLinear", counts, self._weights.array(f"{stem}_scale", steps), axis=0)
        x = self._input(node, node.input(0))
        self._node("Conv", x, weight, bias, output=folded.result, name=node.name, **node.attributes)
        self._folded.update(folded.steps)

    def _round_rows(self, x: str) -> tuple[str, str]:
        """Gives the rounded rows over their largest magnitudes, and those magnitudes.

        DynamicQuantizeLinear has one step for the whole tensor, which is what a layer of "rows" must avoid.
        """
        sizes = self._node("Abs", x)
        if self._file.opset >= _OPSET_WITH_AXES_INPUT:
            largest = self._node("ReduceMax", sizes, self._weights.array("axes", np.array([-1], "i8")))
        else:
            largest = self._node("ReduceMax", sizes, axes=[-1])
        largest = self._node("Max", largest, self._weights.array("least", np.array(_LEAST_STEP, "f4")))
        return self._round(self._node("Div", x, largest), _ROW_GRID)[1], largest

    def _add_product(self, node: Node, resource: QuantResource) -> None:
        """Its result may stay in floats, so a bias needs no rounding."""
        x, steps = self._input(node, node.input(0)), []
        if not resource._has_grid:
            x, largest = self._rounded_rows(x)
            steps.append(("Mul", largest))
        if node.input(2):
            steps.append(("Add", self._input(node, node.input(2))))
        scales = row_scales(resource)
        weight = self._weight(node, resource, scales, np.ones_like(scales))
        attributes: dict[str, Any] = {"transB": 1} if node.kind == "Gemm" else {}
        y = self._node(node.kind, x, weight, name=node.name, **attributes)
        for kind, operand in steps:
            y = self._node(kind, y, operand)
        self._nodes[-1].output[0] = node.outputs[0]

    def _integer_weight(self, node: Node) -> QuantResource | None:
        """Gives the node's weight if the node can run in integers, and DequantizeLinear holds it exactly."""
        resource, weight = self._places.layers.get(node), node.weight(1)
        if not (isinstance(resource, QuantResource) and weight and weight.constant.type == "FLOAT"):
            return None
        layout = resource.layout[::-1] if weight.transposed else resource.layout
        is_product = kernel_for(node, node.input(1), layout) == "MatMulNBits"
        folded = self._places.convs.get(node)
        is_conv = folded and folded.result in self._places.made_on and layout in ("OIW", "OIHW")
        is_by_channel = resource.symmetric and resource.block_size == resource.spec.group_inputs
        return resource if (is_conv or is_product) and is_by_channel else None

    def _add(self, node: Node) -> None:
        resource = self._integer.get(node)
        grid, bounds = self._places.made_on.get(node.outputs[0]), self._places.clamp_bounds(node)
        is_idle_clamp = grid and bounds and grid.lies_within(*bounds)
        if resource and node.kind == "Conv":
            self._add_conv(node, resource, self._places.convs[node])
        elif resource:
            self._add_product(node, resource)
        elif grid and is_idle_clamp and self._places.made_on.get(node.input(0)) == grid:
            self._rounded[node.outputs[0], grid] = self._round(node.input(0), grid)
        else:
            inputs = {name: self._input(node, name) for name in node.inputs}
            for proto in self._weights.replaced.get(node, [node.proto]):
                self._nodes.append(copy := onnx.NodeProto())
                copy.CopyFrom(proto)
                copy.input[:] = [inputs.get(name, name) for name in proto.input]
            if node.kind == "Add" and any(map(self._is_integer_matmul, node.inputs)):
                copy.op_type = "Sum"  # ONNX Runtime would join an Add and a MatMul into a Gemm of floats.

    def _is_integer_matmul(self, name: str) -> bool:
        maker = self._file.scope.producers.get(name)
        return maker in self._integer and maker.kind == "MatMul" and self._integer[maker]._has_grid

    def replaces(self, name: str) -> bool:
        """Whether a tensor is read only as the weight of layers that run in integers."""
        return all(
            self.replaces(node.outputs[0])
            if node.kind in ("Identity", "Transpose")
            else node in self._integer and name not in node.inputs[::2]
            for node in self._file.scope.consumers[name]
        )

    def all_nodes(self) -> list[Any]:
        for node in self._file.scope.nodes:
            if node not in self._folded:
                self._add(node)
        return self._nodes

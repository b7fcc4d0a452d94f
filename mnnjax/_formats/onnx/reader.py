"""Finds the layers of an ONNX graph: the nodes that take a constant weight."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.contents import (
    OUTPUT_FIRST,
    Contents,
    StoredArray,
    StoredLayer,
    UnsupportedLayer,
    dense_layer,
    exact_float32,
    is_float,
    is_matrix,
    stored_spec,
)
from mnnjax._formats.onnx import quantized
from mnnjax._formats.onnx.constants import Constant, ConstantReader, read_model

# A matrix that one of these takes is data, such as a position table, and no layer's weight.
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Where", "Slice", "Concat", "Expand", "Shape", "Tile", "And"}
_PRODUCT = re.compile("Conv|MatMul|Gemm")  # also in QLinearConv, MatMulInteger and their like
_STANDARD, _RUNTIME = ("", "ai.onnx"), ("com.microsoft",)


class _Weight(NamedTuple):
    """A constant, and what the nodes between it and its layer do to it."""

    name: str
    constant: Constant
    transposed: bool = False
    dequantize: "_Node | None" = None


class _Node:
    def __init__(self, proto: Any, scope: Mapping[str, _Weight], source: Source) -> None:
        self.proto, self.source = proto, source
        self.weights = [scope.get(name) for name in proto.input]
        try:
            self.attributes = {each.name: onnx.helper.get_attribute_value(each) for each in proto.attribute}
        except ValueError:  # a reference to a function's attribute, or an unknown type
            raise source.damaged(f"node {proto.name!r} has a malformed attribute") from None

    def weight(self, index: int) -> _Weight | None:
        return self.weights[index] if index < len(self.weights) else None

    def optional(self, index: int, what: str) -> _Weight | None:
        if index < len(self.weights) and self.proto.input[index] and self.weights[index] is None:
            raise UnsupportedLayer(f"its {what} is computed by the graph, not constant")
        return self.weight(index)

    def stored(self, index: int, what: str) -> Constant | None:
        weight = self.optional(index, what)
        if weight and (weight.transposed or weight.dequantize):
            raise UnsupportedLayer(f"its {what} is computed by the graph, not constant")
        return weight.constant if weight else None

    def quantized(self, first: int) -> tuple[Constant, Constant, Constant | None]:
        """The codes, scales and zero points. Gather has its indices between the first two."""
        after = first + (2 if self.proto.op_type == "GatherBlockQuantized" else 1)
        codes, scale = self.stored(first, "weight"), self.stored(after, "scale")
        if codes is None or scale is None:
            raise self.source.damaged(f"node {self.proto.name!r} lacks its codes or scales")
        return codes, scale, self.stored(after + 1, "zero point")

    def integers(self, name: str, default: list[int], low: int) -> tuple[int, ...]:
        values = self.attributes.get(name, default)
        values = values if isinstance(values, list) else [values]
        if len(values) != len(default) or not all(isinstance(each, int) and each >= low for each in values):
            raise self.source.damaged(f"node {self.proto.name!r} has {name}={values!r:.80}")
        return tuple(values)


def _bias(node: _Node, index: int, outputs: int) -> Tensor | None:
    weight = node.optional(index, "bias")
    if weight is None:
        return None
    data = weight.constant.data
    if weight.transposed or data.shape not in ((), (1,), (1, 1), (outputs,), (1, outputs)):
        raise UnsupportedLayer(f"its bias of shape {data.shape} is not one value for each output channel")
    if weight.dequantize:
        codes, scale, zero = weight.dequantize.quantized(0)
        sizes = {part.data.size for part in (scale, zero) if part}
        if codes.type != "INT32" or not sizes <= {1, data.size}:
            raise UnsupportedLayer(f"its bias is quantized as {codes.type}, and only INT32 is read")
        with np.errstate(all="ignore"):
            values = data.read().astype(np.float64).ravel() - (zero.data.read().ravel() if zero else 0)
            values = values.astype(np.float32) * scale.data.read().astype(np.float32).ravel()
    elif not is_float(data.dtype):
        raise UnsupportedLayer(f"its bias is {data.dtype}")
    elif data.size == outputs:
        return data
    else:
        values = data.read().ravel()
    values = np.broadcast_to(exact_float32(values, "the bias"), outputs)
    return Source(node.source.path, values.tobytes()).tensor(0, (outputs,), "f4", data.name)


def _plain(node: _Node, weight: _Weight, layout: str, groups: int = 1) -> StoredLayer:
    """The weight of a Conv, MatMul, Gemm or Gather, with the node's bias."""
    data, shape = weight.constant.data, weight.constant.shape
    if len(shape) != len(layout):
        raise UnsupportedLayer(f"its weight of shape {shape} is not a matrix")
    layout = layout[::-1] if weight.transposed else layout
    spec = stored_spec(node.source, data.name, shape, layout, groups=groups)
    if weight.dequantize:
        parts, attributes = weight.dequantize.quantized(0), weight.dequantize.attributes
        return quantized.dequantize_linear(attributes, spec, parts, _bias(node, 2, spec.out_channels))
    if not is_float(data.dtype):
        raise UnsupportedLayer(f"its weight is {weight.constant.type}, with no scale")
    return dense_layer(data, layout, _bias(node, 2, spec.out_channels), groups)


def _padding(node: _Node, stride: tuple[int, ...], spans: list[int]) -> Any:
    mode, rank = node.attributes.get("auto_pad") or b"NOTSET", len(spans)
    if mode in (b"NOTSET", b"VALID"):
        pads = node.integers("pads", [0] * 2 * rank, 0) if mode == b"NOTSET" else (0,) * 2 * rank
        return tuple(zip(pads[:rank], pads[rank:], strict=True))
    if mode not in (b"SAME_UPPER", b"SAME_LOWER"):
        raise node.source.damaged(f"node {node.proto.name!r} has auto_pad={mode!r:.80}")
    if max(stride) == 1:
        pairs = [((span - 1) // 2, span // 2) for span in spans]
        return tuple(pair if mode == b"SAME_UPPER" else pair[::-1] for pair in pairs)
    may_crop = any(step - span > 1 for step, span in zip(stride, spans, strict=True))
    if may_crop or (mode == b"SAME_LOWER" and max(spans) > 1):
        raise UnsupportedLayer(
            f"{mode.decode()} with stride {stride} pads by the input's size in a way that SAME does not; "
            "export the model with explicit pads"
        )
    return "SAME"


def _conv(node: _Node, weight: _Weight) -> StoredLayer:
    kernel = weight.constant.shape[2:]
    if len(kernel) not in (1, 2):
        raise UnsupportedLayer(f"it convolves {len(kernel)} spatial axes, but conv takes 1 or 2")
    stride, dilation = (node.integers(name, [1] * len(kernel), 1) for name in ("strides", "dilations"))
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
    options = {"stride": stride, "padding": _padding(node, stride, spans), "dilation": dilation}
    layer = _plain(node, weight, OUTPUT_FIRST[2 + len(kernel)], *node.integers("group", [1], 1))
    return dataclasses.replace(layer, options=options)


def _matmul(node: _Node, weight: _Weight) -> StoredLayer:
    """MatMul, and Gemm, which only adds attributes and a bias."""
    neutral = {"transA": 0, "alpha": 1} | ({"beta": 1} if any(node.proto.input[2:]) else {})
    for name, value in neutral.items():
        if node.attributes.get(name, value) != value:
            raise UnsupportedLayer(f"it has {name}={node.attributes[name]}, which a resource cannot carry")
    return _plain(node, weight, "OI" if node.attributes.get("transB") else "IO")


def _gather(node: _Node, weight: _Weight) -> StoredLayer:
    if node.attributes.get("axis", 0) not in (0, -2):
        raise UnsupportedLayer("it gathers columns, not rows")
    return _plain(node, weight, "OI")


def _matmul_nbits(node: _Node, weight: _Weight) -> StoredLayer:
    (outputs,), (block,) = node.integers("N", [0], 1), node.integers("block_size", [0], 1)
    order = node.stored(4, "g_idx")
    if order and not np.array_equal(order.data.read().ravel(), np.arange(order.data.size) // block):
        raise UnsupportedLayer("its g_idx scatters each block over the input channels")
    if outputs > weight.constant.data.nbytes:
        raise node.source.damaged(f"node {node.proto.name!r} has N={outputs}, more than its weight holds")
    return quantized.matmul_nbits(node.attributes, *node.quantized(1), _bias(node, 5, outputs))


def _gather_quantized(node: _Node, weight: _Weight) -> StoredLayer:
    return quantized.gather_block_quantized(node.attributes, *node.quantized(0))


# The domains of each kind of layer, which input its weight is, and its reader.
_LAYERS: dict[str, tuple[tuple[str, ...], int, Callable[[_Node, _Weight], StoredLayer]]] = {
    "Conv": (_STANDARD, 1, _conv),
    "MatMul": (_STANDARD, 1, _matmul),
    "Gemm": (_STANDARD, 1, _matmul),
    "Gather": (_STANDARD, 0, _gather),
    "MatMulNBits": (_RUNTIME, 1, _matmul_nbits),
    "GatherBlockQuantized": (_RUNTIME, 0, _gather_quantized),
}


def _passed_on(node: _Node) -> _Weight | None:
    """The weight that a node hands on without changing a value, if it is such a node."""
    weight, kind = node.weight(0), node.proto.op_type
    if weight is None or kind == "Identity":
        return weight
    if kind == "Cast" and weight.constant.type in ("FLOAT", "FLOAT16", "BFLOAT16"):
        return weight if node.attributes.get("to") == onnx.TensorProto.FLOAT else None
    if kind == "Transpose" and len(weight.constant.shape) == 2 and node.attributes.get("perm") != [0, 1]:
        return weight._replace(transposed=not weight.transposed)
    return weight._replace(dequantize=node) if kind == "DequantizeLinear" else None


class _Reader:
    def __init__(self, source: Source) -> None:
        self.contents = Contents("ONNX")
        self._source, self._read_constant = source, ConstantReader(source)
        self._in_layers: set[str] = set()
        # Values that the graph works out from constants alone, and whether a table is among those.
        self._computed: dict[str, bool] = {}
        self._builders: dict[Any, Callable[..., Any]] = {}

    def _add_constant(self, scope: dict[str, _Weight], name: str, proto: Any) -> None:
        if proto.data_type != onnx.TensorProto.STRING:
            scope[name] = _Weight(name, self._read_constant(proto))

    def _describe(self, node: _Node, weight: _Weight) -> StoredLayer:
        layer = _LAYERS[node.proto.op_type][2](node, weight)
        # Nodes that use the same constants in the same way, as the steps of a loop do, share a resource.
        used = [(each.constant, each.dequantize) for each in node.weights if each]
        build = self._builders.setdefault((layer.spec, layer.encoding, *used), layer.build)
        for each in filter(None, node.weights):
            parts = each.dequantize.weights if each.dequantize else [each]
            self._in_layers.update(part.name for part in parts if part)
        return dataclasses.replace(layer, build=build)

    def _computed_weight(self, proto: Any, is_product: bool, scope: Mapping[str, _Weight]) -> str | None:
        """The name of a node's weight, if the graph works that out from constants."""
        if is_product:
            names = [name for name in proto.input[1:2] if name in self._computed]
        else:
            names = [
                name for name in proto.input[:1] if proto.op_type == "Gather" and self._computed.get(name)
            ]
        return next((name for name in names if name not in scope), None)

    def _visit(self, node: _Node, scope: dict[str, _Weight]) -> None:
        proto = node.proto
        domains, index, _ = _LAYERS.get(proto.op_type, ((), 0, None))
        weight = node.weight(index) if proto.domain in domains else None
        is_product = _PRODUCT.search(str(proto.op_type)) is not None
        matrices = [
            each
            for each in filter(None, node.weights)
            if is_matrix(each.constant.shape) or (is_product and len(each.constant.shape) > 1)
        ]
        inputs = [name for name in proto.input if name]
        if inputs and all(name in scope or name in self._computed for name in inputs):
            from_table = any(map(_is_table, matrices)) or any(map(self._computed.get, inputs))
            self._computed.update(dict.fromkeys(proto.output, from_table and proto.op_type != "Shape"))
        if proto.op_type == "Gather" and weight and not _is_table(weight):
            return
        if isinstance(node.attributes.get("value"), onnx.TensorProto) and proto.op_type == "Constant":
            self._add_constant(scope, "".join(proto.output[:1]), node.attributes["value"])
        elif passed := _passed_on(node):
            scope.update(dict.fromkeys(proto.output[:1], passed))
        elif weight:
            self.contents.add(str(proto.name or weight.name), self._describe, node, weight)
        elif proto.op_type == "MatMulBnb4":
            self.contents.skip(str(proto.name or proto.op_type), "NF4 and FP4 are not uniform grids")
        elif computed := self._computed_weight(proto, is_product, scope):
            reason = "its weight is computed by the graph; export the model with constant folding"
            self.contents.skip(str(proto.name or computed), reason)
        elif proto.op_type == "Conv" and not matrices:
            self.contents.skip(str(proto.name or proto.op_type), "its weight is not a constant of the graph")
        elif matrices and proto.op_type not in _ELEMENTWISE:
            reason = f"no op here uses a weight as this {proto.op_type} node uses {matrices[0].name!r}"
            self.contents.skip(str(proto.name or matrices[0].name), reason)

    def walk(self, graph: Any, outer: Mapping[str, _Weight]) -> None:
        scope = dict(outer)
        for tensor in graph.initializer:
            self._add_constant(scope, tensor.name, tensor)
        for tensor in graph.sparse_initializer:
            self.contents.skip(str(tensor.values.name), "sparse initializers are not read")
        for proto in graph.node:
            node = _Node(proto, scope, self._source)
            self._visit(node, scope)
            for value in node.attributes.values():
                if isinstance(value, onnx.GraphProto):
                    self.walk(value, scope)
        for name, weight in scope.items():
            if name == weight.name and name not in outer and name not in self._in_layers:
                self.contents.arrays[str(name)] = StoredArray.of(weight.constant.data)


def _is_table(weight: _Weight) -> bool:
    """Gather also picks from lists of shapes and indices."""
    is_real = weight.dequantize is not None or is_float(weight.constant.data.dtype)
    return is_matrix(weight.constant.shape) and (is_real or weight.constant.bits <= 8)


def read_onnx(source: Source) -> Contents:
    reader, model = _Reader(source), read_model(source)
    reader.walk(model.graph, {})
    for function in model.functions:
        if any(_PRODUCT.search(str(node.op_type)) or node.op_type in _LAYERS for node in function.node):
            reason = "layers inside a function are not read; apply onnx.inliner.inline_local_functions first"
            reader.contents.skip(str(function.name), reason)
    return reader.contents

"""The ONNX operators that hold a layer, and how each is read."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mnnjax._formats.checked_file import Tensor
from mnnjax._formats.contents import (
    OUTPUT_FIRST,
    StoredLayer,
    UnsupportedLayer,
    dense_layer,
    exact_float32,
    is_float,
    stored_spec,
)
from mnnjax._formats.graph import windows
from mnnjax._formats.onnx import quantized, scale_search
from mnnjax._formats.onnx.constants import Constant
from mnnjax._formats.onnx.functions import halves
from mnnjax._formats.onnx.nodes import COMPUTED, QUANTIZED_BY_GRAPH, RUNTIME, Node, Weight
from mnnjax._formats.onnx.quantized import Codes


class LayerInputs(NamedTuple):
    """Which inputs of a node make up a layer."""

    read: Callable[[Node, "LayerInputs", Weight], StoredLayer]
    weight: int
    bias: int | None = None
    scale: int | None = None
    zero: int | None = None
    input_scale: int | None = None  # an int32 bias counts in steps of this times the weight's scale
    output_zero: int | None = None


def _through(node: Node, step: Node, constant: Constant) -> Codes:
    """`constant` with the grid of a QuantizeLinear or DequantizeLinear node."""
    scale, zero = node.required(step.input(1), "scale"), node.stored(step.input(2), "zero point")
    return Codes(constant, scale, zero, step.attributes.get("axis", 1), step.attributes.get("block_size", 0))


def _dequantized(node: Node, weight: Weight) -> Codes | None:
    if weight.dequantize is None:
        return None
    codes = weight.constant
    if weight.dequantize.kind == "Mul" and not weight.reshaped:  # whose scales broadcast in any way
        raise UnsupportedLayer(COMPUTED)
    if weight.quantize:
        codes = quantized.quantize_linear(_through(node, weight.quantize, codes))
    return _through(node, weight.dequantize, codes)


def _codes(node: Node, at: LayerInputs, weight: Weight, layout: str) -> Codes | None:
    """A weight's codes and grid, wherever its operator keeps them. None for a float weight."""
    if weight.dequantize:
        return _dequantized(node, weight)
    if weight.quantize:
        raise UnsupportedLayer(QUANTIZED_BY_GRAPH)
    zero = node.input(at.zero)
    if at.scale is not None:
        scale = node.input(at.scale)
    elif at.zero is not None:
        scale = scale_search.product_scale(node, weight.name)
    elif node.kind == "Gather" and not is_float(weight.constant.data.dtype):
        scale, zero = scale_search.table_scale(node, weight.name)
    else:
        return None
    codes = Codes(
        weight.constant, node.required(scale, "scale"), node.stored(zero, "zero point"), layout.index("O")
    )
    if at.scale is None and codes.scale.data.size > 1:  # it multiplies the output, by broadcasting
        by_channel = (codes.scale.data.size, *[1] * (len(layout) - 2))
        if node.kind == "Gather" or codes.scale.shape[-len(by_channel) :] != by_channel:
            raise UnsupportedLayer(
                f"its scales of shape {codes.scale.shape} do not follow its output channels"
            )
    return codes


def _floats(constant: Constant | None, outputs: int) -> Any:
    if constant and constant.data.size not in (1, outputs):
        raise UnsupportedLayer(f"its bias has {constant.data.size} scales for {outputs} output channels")
    return constant.data.read().astype(np.float64).ravel() if constant else 0


def _bias(node: Node, at: LayerInputs, outputs: int) -> Tensor | None:
    weight = node.take(node.input(at.bias), "bias")
    if weight is None:
        return None
    data = weight.constant.data
    if weight.offset or weight.reshaped:
        raise UnsupportedLayer("its bias is computed by the graph, not constant")
    if weight.transposed or weight.constant.shape not in ((), (1,), (1, 1), (outputs,), (1, outputs)):
        raise UnsupportedLayer(f"its bias of shape {data.shape} is not one value for each output channel")
    codes = _dequantized(node, weight)
    stored = codes.codes if codes else weight.constant
    with np.errstate(all="ignore"):
        if stored.bits < 8 or not (is_float(stored.data.dtype) or stored.data.dtype.kind in "iu"):
            raise UnsupportedLayer(f"its bias is {stored.type}")
        if codes:
            values = (_floats(stored, outputs) - _floats(codes.zero, outputs)) * _floats(codes.scale, outputs)
        elif at.input_scale is not None:
            scales = (node.required(node.input(index), "scale") for index in (at.input_scale, at.scale))
            values = _floats(stored, outputs) * math.prod(_floats(scale, outputs) for scale in scales)
            node.taken.discard(node.input(at.input_scale))  # which is still the input's
        elif not is_float(data.dtype):
            raise UnsupportedLayer(f"its bias is {stored.type}, with no scale")
        elif data.size == outputs:
            return data
        else:
            values = data.read().ravel()
        values = exact_float32(values.astype(np.float32), "the bias")
    return data.source.hold(np.broadcast_to(values, outputs), data.name)


def _layer(node: Node, at: LayerInputs, weight: Weight, layout: str, groups: int = 1) -> StoredLayer:
    data, shape = weight.constant.data, weight.shape
    if len(shape) != len(layout):
        raise UnsupportedLayer(f"its weight of shape {shape} is not a matrix")
    layout = layout[::-1] if weight.transposed else layout
    spec = stored_spec(data.source, data.name, shape, layout, groups=groups)
    codes = _codes(node, at, weight, layout)
    bias = _bias(node, at, spec.out_channels)
    if codes and (weight.offset or weight.reshaped):
        offset = node.required(weight.offset.input(1), "offset") if weight.offset else None
        return quantized.block_rows(spec, codes, offset, bias)
    if codes:
        return quantized.dequantize_linear(spec, codes, bias)
    if not is_float(data.dtype):
        raise UnsupportedLayer(f"its weight is {weight.constant.type}, with no scale")
    return dense_layer(data, layout, bias, groups)


def matrix_layer(node: Node, weight: Weight) -> StoredLayer:
    """Describes a weight whose rows are output channels, and which has no bias."""
    return _layer(node, LayerInputs(_matmul, 0), weight, "OI")


def _padding(node: Node, stride: tuple[int, ...], spans: list[int]) -> Any:
    mode, rank = node.attributes.get("auto_pad") or "NOTSET", len(spans)
    if mode in ("NOTSET", "VALID"):
        pads = node.integers("pads", [0] * 2 * rank, 0) if mode == "NOTSET" else (0,) * 2 * rank
        return tuple(zip(pads[:rank], pads[rank:], strict=True))
    if mode not in ("SAME_UPPER", "SAME_LOWER"):
        raise UnsupportedLayer(f"it has the unknown auto_pad={mode!r:.80}")
    if max(stride) == 1:
        return tuple(halves(span - 1, mode) for span in spans)
    may_crop = any(step - span > 1 for step, span in zip(stride, spans, strict=True))
    if may_crop or (mode == "SAME_LOWER" and max(spans) > 1):
        raise UnsupportedLayer(
            f"{mode} with stride {stride} pads by the input's size in a way that SAME does not; "
            "export the model with explicit pads"
        )
    return "SAME"


def _folded_activation(node: Node, at: LayerInputs) -> dict[str, Any]:
    """A quantizer drops a ReLU, and makes the output's lowest code stand for 0 instead."""
    zero = node.scope.weights.get(node.input(at.output_zero))
    if zero is None or zero.constant.data.dtype.kind not in "iu":
        return {}
    codes = zero.constant.data.read()
    return {"activation": "relu"} if (codes == np.iinfo(codes.dtype).min).all() else {}


def _conv(node: Node, at: LayerInputs, weight: Weight) -> StoredLayer:
    kernel = weight.shape[2:]
    if len(kernel) not in (1, 2):
        raise UnsupportedLayer(f"it convolves {len(kernel)} spatial axes, but conv takes 1 or 2")
    stride, dilation = (node.integers(name, [1] * len(kernel), 1) for name in ("strides", "dilations"))
    spans = windows.spans(kernel, dilation)
    options = {"stride": stride, "padding": _padding(node, stride, spans), "dilation": dilation}
    layer = _layer(node, at, weight, OUTPUT_FIRST[2 + len(kernel)], node.count("group", 1))
    return dataclasses.replace(layer, options=options | _folded_activation(node, at))


def _matmul(node: Node, at: LayerInputs, weight: Weight) -> StoredLayer:
    """MatMul, and Gemm, which only adds attributes and a bias."""
    neutral = {"transA": 0, "alpha": 1} | ({"beta": 1} if node.input(at.bias) else {})
    for name, value in neutral.items():
        if node.attributes.get(name, value) != value:
            raise UnsupportedLayer(f"it has {name}={node.attributes[name]}, which a resource cannot carry")
    layer = _layer(node, at, weight, "OI" if node.attributes.get("transB") else "IO")
    return dataclasses.replace(layer, options=_folded_activation(node, at))


def _gather(node: Node, at: LayerInputs, weight: Weight) -> StoredLayer:
    if node.attributes.get("axis", 0) not in (0, -len(weight.shape)):
        raise UnsupportedLayer("it gathers columns, not rows")
    return _layer(node, at, weight, "OI")


def _blocks(node: Node, at: LayerInputs) -> Codes:
    codes = node.required(node.input(at.weight), "weight")
    scale = node.required(node.input(at.scale), "scale")
    if not codes.data.size:
        raise UnsupportedLayer(f"its weight of shape {codes.shape} is empty")
    return Codes(codes, scale, node.stored(node.input(at.zero), "zero point"))


def _matmul_nbits(node: Node, at: LayerInputs, weight: Weight) -> StoredLayer:
    codes = _blocks(node, at)
    outputs, block = node.count("N"), node.count("block_size")
    order = node.stored(node.input(4), "g_idx")
    if order and not np.array_equal(order.data.read().ravel(), np.arange(order.data.size) // block):
        raise UnsupportedLayer("its g_idx scatters each block over the input channels")
    if outputs > weight.constant.data.nbytes:
        raise UnsupportedLayer(f"it has N={outputs}, more than its weight holds")
    return quantized.matmul_nbits(node, codes, _bias(node, at, outputs))


def _gather_quantized(node: Node, at: LayerInputs, weight: Weight) -> StoredLayer:
    return quantized.gather_block_quantized(node, _blocks(node, at))


_QLINEAR_CONV = [LayerInputs(_conv, 3, bias=8, scale=4, zero=5, input_scale=1, output_zero=7)]
_STANDARD_LAYERS = {
    "Conv": [LayerInputs(_conv, 1, bias=2)],
    "ConvInteger": [LayerInputs(_conv, 1, zero=3)],
    "Gather": [LayerInputs(_gather, 0)],
    "Gemm": [LayerInputs(_matmul, 1, bias=2)],
    "MatMul": [LayerInputs(_matmul, 1)],
    "MatMulInteger": [LayerInputs(_matmul, 1, zero=3)],
    "QLinearConv": _QLINEAR_CONV,
    "QLinearMatMul": [LayerInputs(_matmul, 3, scale=4, zero=5, output_zero=7)],
}
_RUNTIME_LAYERS = {
    "Attention": [LayerInputs(_matmul, 1, bias=2)],  # queries, keys and values in one product
    "DynamicQuantizeMatMul": [LayerInputs(_matmul, 1, bias=4, scale=2, zero=3)],
    "EmbedLayerNormalization": [LayerInputs(_gather, table) for table in (2, 3, 4)],
    "FusedConv": _STANDARD_LAYERS["Conv"],  # whose layer ends, like any other, before the activation
    "FusedGemm": _STANDARD_LAYERS["Gemm"],
    "GatherBlockQuantized": [LayerInputs(_gather_quantized, 0, scale=2, zero=3)],
    "MatMulIntegerToFloat": [LayerInputs(_matmul, 1, bias=6, scale=3, zero=5)],
    "MatMulNBits": [LayerInputs(_matmul_nbits, 1, bias=5, scale=2, zero=3)],
    "QAttention": [LayerInputs(_matmul, 1, bias=2, scale=4, zero=7)],
    "QEmbedLayerNormalization": [
        LayerInputs(_gather, table, scale=table + 6, zero=table + 11) for table in (2, 3, 4)
    ],
    "QGemm": [LayerInputs(_matmul, 3, bias=6, scale=4, zero=5, input_scale=1, output_zero=8)],
    "QLinearConv": _QLINEAR_CONV,
}


def layers_of(domain: str, kind: str) -> list[LayerInputs]:
    return {"": _STANDARD_LAYERS, RUNTIME: _RUNTIME_LAYERS}.get(domain, {}).get(kind, [])

"""The networks of `flax_models` on the same weights, in the ONNX patterns that PyTorch's exporter writes.

The peers' optimizers look for just those patterns. Images and spectrograms are channels-first.
"""

import functools
import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper, shape_inference

from benchmarks.models.flax_models import (
    EPSILON,
    HEAD_SIZE,
    MOBILENET_STAGES,
    ODD_RESNET_STAGES,
    PADDING_TOKEN,
    RESNET_STAGES,
)


class _Graph:
    """Collects nodes. A value is a name, and any other operand becomes an initializer."""

    def __init__(self, variables, batch, fused_attention, byte_weights):
        self.params, self.statistics = variables["params"], variables.get("batch_stats")
        self.batch, self.fused_attention, self.byte_weights = batch, fused_attention, byte_weights
        self.nodes, self.initializers = [], []

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        value = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        self.initializers.append(numpy_helper.from_array(value, f"constant{len(self.initializers)}"))
        return self.initializers[-1].name

    def __call__(self, operator, *operands, **attributes):
        name = f"{operator}{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(operator, [*map(self._name, operands)], [name], name, **attributes)
        )
        return name

    def conv(self, x, layer, stride=1, groups=1):
        *sizes, _, _ = layer["kernel"].shape
        weight = np.moveaxis(layer["kernel"], (-1, -2), (0, 1))
        geometry = {"strides": [stride] * len(sizes), "pads": [size // 2 for size in sizes] * 2}
        bias = [layer["bias"]] if "bias" in layer else []
        return self("Conv", x, weight, *bias, kernel_shape=sizes, group=groups, **geometry)

    def conv_norm(self, x, name, stride=1, depthwise=False):
        conv, norm = self.params[name]["conv"], self.params[name]["norm"] | self.statistics[name]["norm"]
        y = self.conv(x, conv, stride, len(norm["bias"]) if depthwise else 1)
        operands = (norm[key] for key in ("scale", "bias", "mean", "var"))
        return self("BatchNormalization", y, *operands, epsilon=EPSILON)

    def classifier(self, x):
        head, pooled = self.params["head"], self("Flatten", self("GlobalAveragePool", x))
        return self("Gemm", pooled, head["kernel"].T, head["bias"], transB=1)

    def relu6(self, x):
        return self("Clip", x, 0.0, 6.0)

    def gelu(self, x):
        return self("Mul", self("Mul", x, self("Add", self("Erf", self("Div", x, math.sqrt(2))), 1.0)), 0.5)

    def layer_norm(self, x, layer):
        return self("LayerNormalization", x, layer["scale"], layer["bias"], epsilon=EPSILON, axis=-1)

    def dequantized(self, weight):
        """Unsigned codes with a scale for each output, as OpenVINO's own weight compression writes them."""
        scale = np.abs(weight).max(axis=0) / 127
        codes, zero = (np.rint(weight / scale) + 128).astype(np.uint8), np.full(len(scale), 128, np.uint8)
        return self("DequantizeLinear", codes, scale, zero, axis=1)

    def dense(self, x, layer):
        outputs = layer["bias"].size if "bias" in layer else layer["kernel"].shape[-1]
        weight = layer["kernel"].reshape(-1, outputs)
        y = self("MatMul", x, self.dequantized(weight) if self.byte_weights else weight)
        return self("Add", y, layer["bias"].ravel()) if "bias" in layer else y

    def mlp(self, x, layer):
        return self.dense(self.gelu(self.dense(x, layer["up"])), layer["down"])

    def attention(self, x, layer, is_padding=None):
        heads = layer["out"]["bias"].size // HEAD_SIZE
        projections = [self.dense(x, layer[name]) for name in ("query", "key", "value")]
        if self.fused_attention:
            mask = ["", self("Cast", self("Not", is_padding), to=TensorProto.INT32)] if is_padding else []
            mixed = self("MultiHeadAttention", *projections, *mask, num_heads=heads, domain="com.microsoft")
            return self.dense(mixed, layer["out"])
        query, key, value = (
            self("Transpose", self("Reshape", each, [self.batch, -1, heads, HEAD_SIZE]), perm=order)
            for each, order in zip(projections, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        scores = self("Mul", self("MatMul", query, key), HEAD_SIZE**-0.5)
        if is_padding:
            penalty = self("Mul", self("Cast", is_padding, to=TensorProto.FLOAT), -1e4)
            scores = self("Add", scores, self("Reshape", penalty, [self.batch, 1, 1, -1]))
        mixed = self("Transpose", self("MatMul", self("Softmax", scores, axis=-1), value), perm=[0, 2, 1, 3])
        return self.dense(self("Reshape", mixed, [self.batch, -1, heads * HEAD_SIZE]), layer["out"])


def _resnet(stages, graph, x):
    x = graph("Relu", graph.conv_norm(x, "stem", 2))
    x = graph("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, (_, blocks) in enumerate(stages):
        for block in range(blocks):
            name, stride = f"block{stage}_{block}", 2 if stage and not block else 1
            y = graph("Relu", graph.conv_norm(x, f"{name}_reduce"))
            y = graph("Relu", graph.conv_norm(y, f"{name}_spatial", stride))
            y = graph.conv_norm(y, f"{name}_project")
            x = graph("Relu", graph("Add", y, x if block else graph.conv_norm(x, f"{name}_shortcut", stride)))
    return graph.classifier(x)


def _mobilenet_v2(graph, x):
    x = graph.relu6(graph.conv_norm(x, "stem", 2))
    for stage, (expansion, _, blocks, stride) in enumerate(MOBILENET_STAGES):
        for block in range(blocks):
            name = f"block{stage}_{block}"
            y = graph.relu6(graph.conv_norm(x, f"{name}_expand")) if expansion > 1 else x
            y = graph.relu6(graph.conv_norm(y, f"{name}_spatial", 1 if block else stride, depthwise=True))
            y = graph.conv_norm(y, f"{name}_project")
            x = graph("Add", x, y) if block else y
    return graph.classifier(graph.relu6(graph.conv_norm(x, "top")))


def _bert_base(graph, tokens):
    params, is_padding = graph.params, graph("Equal", tokens, np.int32(PADDING_TOKEN))
    x = graph("Add", graph("Gather", params["words"]["embedding"], tokens), params["positions"][None, :128])
    x = graph.layer_norm(x, params["norm"])
    for layer in (params[f"layer{index}"] for index in range(12)):
        x = graph("Add", graph.attention(x, layer["attention"], is_padding), x)
        x = graph.layer_norm(x, layer["attention_norm"])
        x = graph.layer_norm(graph("Add", graph.mlp(x, layer), x), layer["mlp_norm"])
    return x


def _whisper_tiny(graph, x):
    params = graph.params
    x = graph.gelu(graph.conv(graph.gelu(graph.conv(x, params["conv1"])), params["conv2"], 2))
    x = graph("Add", graph("Transpose", x, perm=[0, 2, 1]), params["positions"][None])
    for layer in (params[f"layer{index}"] for index in range(4)):
        x = graph("Add", x, graph.attention(graph.layer_norm(x, layer["attention_norm"]), layer["attention"]))
        x = graph("Add", x, graph.mlp(graph.layer_norm(x, layer["mlp_norm"]), layer))
    return graph.layer_norm(x, params["norm"])


_BUILDERS = {
    "resnet50": functools.partial(_resnet, RESNET_STAGES),
    "odd_resnet": functools.partial(_resnet, ODD_RESNET_STAGES),
    "mobilenet_v2": _mobilenet_v2,
    "bert_base": _bert_base,
    "whisper_tiny": _whisper_tiny,
}


def channels_first(x):
    return np.ascontiguousarray(np.moveaxis(x, -1, 1))


def build(name, variables, x, *, fused_attention=False, byte_weights=False):
    """A model from "x" to "y".

    `fused_attention` uses ONNX Runtime's own operator, which only it can run. With `byte_weights`, the
    products' weights have 8 bits, and the runtime may round their inputs as it runs.
    """
    graph = _Graph(variables, len(x), fused_attention, byte_weights)
    _BUILDERS[name](graph, "x")
    graph.nodes[-1].output[0] = "y"
    inputs = [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)]
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)]
    opsets = [helper.make_opsetid("", 17)] + [helper.make_opsetid("com.microsoft", 1)] * fused_attention
    whole = helper.make_graph(graph.nodes, name, inputs, outputs, graph.initializers)
    return shape_inference.infer_shapes(helper.make_model(whole, opset_imports=opsets, ir_version=8))

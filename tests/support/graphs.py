"""Small ONNX models, and the tools that build and convert them."""

import functools

import numpy as np
import onnx

from benchmarks.runtimes import convert as convert
from benchmarks.runtimes import mnn_tool as mnn_tool
from benchmarks.writers import Builder


def vision_model(path, opset=17, **options):
    """A residual block, a depthwise layer and a classifier. Gives the path and its inputs."""
    g = Builder(opset)
    x = g.input("x", g.normal(2, 3, 12, 12, scale=1), ["batch", 3, "height", "width"])
    x = g.MaxPool(
        g.Relu(g.conv(x, 32, 3, 3, 3, pads=[1] * 4, name="stem")), kernel_shape=[2, 2], strides=[2, 2]
    )
    y = g.conv(x, 32, 32, 3, 3, pads=[1] * 4, name="block")
    y = g.BatchNormalization(y, *(1 + g.normal(32, scale=0.1) for _ in range(4)))
    x = g.Relu(g.Add(y, x))
    x = g.Concat(
        x, g.Clip(g.conv(x, 32, 1, 3, 3, pads=[1] * 4, group=32, name="depthwise"), 0.0, 6.0), axis=1
    )
    x = g.conv(g.LeakyRelu(x), 96, 64, 1, 1, name="wide")
    head = g.constant(g.normal(40, 96), "head")
    y = g.Gemm(g.Flatten(g.GlobalAveragePool(x)), head, g.normal(40), transB=1)
    return g.save(path, {"y": y}, **options), g.inputs


def text_model(path, opset=14):
    """A transformer block, with its shapes worked out by the graph, as PyTorch exports one."""
    g = Builder(opset)
    ids = g.input("ids", g.rng.integers(0, 50, (2, 6)), ["batch", "tokens"])
    mask = g.input("mask", np.int64([[1] * 6, [1] * 4 + [0] * 2]), ["batch", "tokens"])
    positions = g.Range(0, g.Gather(g.Shape(ids), 1), 1)
    x = g.Add(
        g.Gather(g.constant(g.normal(50, 64, scale=1), "table"), ids), g.Gather(g.normal(12, 64), positions)
    )

    def dense(x, name, inputs=64, outputs=64):
        return g.Add(g.normal(outputs, scale=0.1), g.MatMul(x, g.constant(g.normal(outputs, inputs).T, name)))

    def reshaped(x, *last):
        sizes = [g.Unsqueeze(g.Gather(g.Shape(ids), axis), [0]) for axis in (0, 1)]
        return g.Reshape(x, g.Concat(*sizes, last, axis=0))

    orders = {"query": [0, 2, 1, 3], "key": [0, 2, 3, 1], "value": [0, 2, 1, 3]}
    query, key, value = (
        g.Transpose(reshaped(dense(x, name), 2, 32), perm=order) for name, order in orders.items()
    )
    hidden = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze(mask, [1, 2]), to=onnx.TensorProto.FLOAT)), -1e4)
    weights = g.Softmax(g.Add(g.Div(g.MatMul(query, key), 32**0.5), hidden), axis=3)
    x = g.Add(dense(reshaped(g.Transpose(g.MatMul(weights, value), perm=[0, 2, 1, 3]), 64), "out"), x)
    mean = functools.partial(g.ReduceMean, axes=[-1]) if opset < 18 else lambda x: g.ReduceMean(x, [-1])
    x = g.Sub(x, mean(x))
    x = g.Div(x, g.Sqrt(g.Add(mean(g.Pow(x, 2.0)), 1e-6)))
    x = dense(g.Add(g.Mul(x, 1 + g.normal(64, scale=0.1)), g.normal(64, scale=0.1)), "up", 64, 96)
    x = g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)
    return g.save(path, {"y": dense(x, "down", 96, 64)}), g.inputs


def residual_model(path, opset=17, *, has_norms=True):
    """A ResNet's stem and two of its blocks, then a MobileNetV2's block. Gives the path and its inputs."""
    g = Builder(opset)

    def layer(x, name, *shape, **options):
        y = g.conv(x, *shape, name=name, pads=[shape[2] // 2] * 4, **options)
        if not has_norms:
            return y
        gain = 1 + g.normal(shape[0], scale=0.2)
        gain[:3] = -1, 0, 1e-12  # Trained networks have such channels.
        shift, mean, spread = (g.normal(shape[0], scale=0.2) for _ in range(3))
        return g.BatchNormalization(y, gain, shift, mean, np.exp(spread))

    x = g.input("x", g.normal(4, 3, 16, 16, scale=1), ["batch", 3, 16, 16])
    x = g.MaxPool(g.Relu(layer(x, "stem", 32, 3, 3, 3)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = g.Relu(g.Add(layer(g.Relu(layer(x, "first", 32, 32, 3, 3)), "second", 32, 32, 3, 3), x))
    y = layer(x, "strided", 48, 32, 3, 3, strides=[2, 2])
    x = g.Relu(g.Add(y, layer(x, "shortcut", 48, 32, 1, 1, strides=[2, 2])))
    y = g.Clip(layer(x, "expand", 96, 48, 1, 1), 0.0, 6.0)
    y = g.Clip(layer(y, "depthwise", 96, 1, 3, 3, group=96), 0.0, 6.0)
    x = g.Relu(layer(g.Add(x, layer(y, "project", 48, 96, 1, 1)), "top", 64, 48, 1, 1))
    head = g.constant(g.normal(40, 64), "head")
    y = g.Gemm(g.Flatten(g.GlobalAveragePool(x)), head, g.normal(40), transB=1)
    return g.save(path, {"y": y}), g.inputs

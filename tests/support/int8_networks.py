"""Small convolutional networks as .mnn files, and MNN's quantizer."""

import json

import numpy as np

from support.graphs import Builder, convert, mnn_tool

SIDE = 16


def _resnet(g, x):
    x = g.Relu(g.conv(x, 16, 3, 3, 3, pads=[1] * 4))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for inputs, outputs, stride in ((16, 16, 1), (16, 24, 2), (24, 24, 1)):
        y = g.Relu(g.conv(x, outputs, inputs, 3, 3, pads=[1] * 4, strides=[stride] * 2))
        y = g.conv(y, outputs, outputs, 3, 3, pads=[1] * 4)
        x = g.Relu(g.Add(y, x if stride == 1 else g.conv(x, outputs, inputs, 1, 1, strides=[stride] * 2)))
    return x


def _mobilenet(g, x):
    x = g.conv(g.Clip(g.conv(x, 16, 3, 3, 3, pads=[1] * 4), 0.0, 6.0), 12, 16, 1, 1)
    for stride in (1, 2, 1):
        y = g.Clip(g.conv(x, 36, 12, 1, 1), 0.0, 6.0)
        y = g.Clip(g.conv(y, 36, 1, 3, 3, pads=[1] * 4, strides=[stride] * 2, group=36), 0.0, 6.0)
        y = g.conv(y, 12, 36, 1, 1)
        x = g.Add(x, y) if stride == 1 else y
    return g.Clip(g.conv(x, 24, 12, 1, 1), 0.0, 6.0)


def images(count, seed=0):
    """Gives images that are spread as those which `quantize` calibrates on."""
    return np.random.default_rng(seed).uniform(-2.56, 2.54, (count, 3, SIDE, SIDE)).astype(np.float32)


def network(folder, body):
    """Converts the graph from "x" to "y" that `body(builder, x)` adds."""
    g = Builder()
    x = g.input("x", images(1), ["batch", 3, SIDE, SIDE])
    return convert(g.save(folder / "float.onnx", {"y": body(g, x)}))


def _classifier(features):
    return lambda g, x: g.Gemm(
        g.Flatten(g.GlobalAveragePool(features(g, x))), g.normal(40, 24), g.normal(40), transB=1
    )


CLASSIFIERS = {"resnet": _classifier(_resnet), "mobilenet": _classifier(_mobilenet)}


def quantize(source, **settings):
    """Runs MNN's quantizer on a float file."""
    folder, rng = source.parent, np.random.default_rng(0)
    (photos := folder / "photos").mkdir(exist_ok=True)
    for at in range(8):
        (photos / f"{at}.ppm").write_bytes(b"P6 %d %d 255\n" % (SIDE, SIDE) + rng.bytes(SIDE * SIDE * 3))
    settings |= {"format": "RGB", "mean": [128] * 3, "normal": [0.02] * 3, "width": SIDE, "height": SIDE}
    (folder / "settings.json").write_text(json.dumps(settings | {"path": f"{photos}/"}))
    mnn_tool("mnnquant", source, path := folder / "quantized.mnn", folder / "settings.json", makes=path)
    return path

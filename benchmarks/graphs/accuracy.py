"""ResNet-18 at 4 bits, as each runtime runs the written file, on photos that it was not calibrated on."""

import tempfile
from pathlib import Path

import jax
import numpy as np

import mnnjax as mj
from benchmarks.accuracy import target
from benchmarks.runtimes import convert, mnn_runner, ort_runner
from benchmarks.writers import Builder
from mnnjax import models
from mnnjax._divergence import row_sums

IMAGE_MODEL = "timm/resnet18.a1_in1k"

# Every photograph that ships inside scikit-image, by name. Calibration takes every other one.
PHOTOS = (
    *("astronaut", "brick", "camera", "chelsea", "clock", "coffee", "coins", "grass", "gravel"),
    *("hubble_deep_field", "immunohistochemistry", "moon", "page", "retina", "rocket", "stereo_motorcycle"),
    "text",
)


def crops(names: tuple[str, ...], count: int, size: int) -> np.ndarray:
    """`count` random squares of each photo, of a third of its shorter side or more, as uint8 RGB."""
    import skimage.data
    from PIL import Image

    rng, found = np.random.default_rng(0), []
    for name in names:
        pixels = getattr(skimage.data, name)()
        photo = Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels).convert("RGB")
        for _ in range(count):
            side = min(photo.size) * rng.uniform(1 / 3, 1)
            left, top = rng.uniform(0, np.subtract(photo.size, side))
            found.append(photo.resize((size, size), box=(left, top, left + side, top + side)))
    return rng.permutation(np.stack(found))


def photos(model: models.ResNet, names: tuple[str, ...]) -> list[jax.Array]:
    """Takes 16 crops of each photo, and shuffles them into batches of 16."""
    return list(
        model.normalize(crops(names, 16, model.image_size)).reshape(-1, 16, *[model.image_size] * 2, 3)
    )


def _write_resnet(path, params):
    """Writes the ResNet to ONNX as PyTorch exports it, with batch norm folded."""
    g = Builder(opset=21)

    def conv(layer, x, stride=1):
        weight = np.transpose(layer["kernel"], (3, 2, 0, 1))
        window = {
            "kernel_shape": weight.shape[2:],
            "pads": [weight.shape[2] // 2] * 4,
            "strides": [stride] * 2,
        }
        return g.Conv(x, weight, layer["bias"], **window)

    x = g.Relu(conv(params["conv1"], g.input("x", g.normal(1, 3, 224, 224), ["batch", 3, 224, 224]), 2))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (block for stage in range(1, 5) for block in params[f"layer{stage}"]):
        stride = 2 if "downsample" in block else 1
        y = conv(block["conv2"], g.Relu(conv(block["conv1"], x, stride)))
        x = g.Relu(g.Add(y, conv(block["downsample"], x, stride) if stride > 1 else x))
    head = params["fc"]
    return g.save(
        path, {"y": g.Gemm(g.Flatten(g.GlobalAveragePool(x)), head["kernel"].T, head["bias"], transB=1)}
    )


def _ours(source, name, scheme, **options):
    model, params = mj.import_model(source)
    example = jax.ShapeDtypeStruct((1, 3, 224, 224), np.float32)
    small = mj.compress(model.apply, params, example, scheme=model.exportable(scheme), **options)
    mj.export_model(path := source.with_stem(name), model, small)
    return path


def _ort_static(source, batches):
    """Writes ONNX Runtime's only 4-bit convolutions, with a scale per channel. Activations get 16 bits."""
    from onnxruntime import quantization

    remaining = ({"x": x} for x in batches)
    reader = type("Reader", (), {"get_next": lambda self: next(remaining, None)})()
    types = {"weight_type": quantization.QuantType.QInt4, "activation_type": quantization.QuantType.QUInt16}
    quantization.quantize_static(
        source, path := source.with_stem("static"), reader, per_channel=True, **types
    )
    return path


def _logits(path, batches):
    run = mnn_runner(path, ["x"], ["y"], winograd=True) if path.suffix == ".mnn" else ort_runner(path)
    return np.concatenate([run(x)["y"] for x in batches])


def measure(options):
    model, params = models.load_resnet(IMAGE_MODEL)
    seen, unseen = (
        [np.moveaxis(np.asarray(x), -1, 1).copy() for x in photos(model, PHOTOS[at::2])] for at in (0, 1)
    )
    with tempfile.TemporaryDirectory() as folder:
        onnx_file = _write_resnet(Path(folder, "float.onnx"), params)
        mnn_file, flags = convert(onnx_file), ("--weightQuantBits", "4", "--weightQuantBlock", "64")
        files = {
            "MNN": {
                "ours": _ours(mnn_file, "ours", mj.Quant(4), calibration=seen),
                "its own": convert(onnx_file, *flags, name="own"),
                "its own, with HQQ": convert(onnx_file, *flags, "--hqq", name="hqq"),
            },
            "ONNX Runtime": {
                "ours": _ours(onnx_file, "ours", mj.Quant(4), calibration=seen),
                "its own": _ort_static(onnx_file, seen[:2]),
                "min/max": _ours(onnx_file, "minmax", mj.Quant(4, method="minmax")),
            },
        }
        expected, rows, targets = _logits(onnx_file, unseen), {}, []
        for runtime, paths in files.items():
            rows[runtime] = {}
            for name, path in paths.items():
                kl, top1 = np.mean(row_sums(expected, _logits(path, unseen), True)[:2], axis=1).tolist()
                rows[runtime][name] = {"kl": kl, "top1": top1, "bytes": path.stat().st_size}
            ours, *others = (row["kl"] for row in rows[runtime].values())
            targets.append(target(f"KL over the best other's, in {runtime}", ours / min(others), 0.2))
        return {"float_bytes": onnx_file.stat().st_size, "rows": rows, "targets": targets}

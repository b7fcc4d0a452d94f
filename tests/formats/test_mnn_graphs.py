"""Whole .mnn graphs against MNN, on files from its own converter and on some written here."""

import functools

import jax
import numpy as np
import onnx
import pytest

import mnnjax as mj
from mnnjax._formats.mnn.schema import OPERATORS
from mnnjax._formats.mnn.table import ROWS
from support.file_checks import assert_close, normal
from support.graphs import Builder, convert, text_model, vision_model
from support.paths import MNN_CASES
from support.runtimes import run_mnn
from support.writers import MnnGraph, mnn_conv

slow = pytest.mark.slow


def assert_agrees(path, inputs, bound=1e-4, **options):
    """Also once it has been written back."""
    model, params = mj.import_model(path, **options)
    got = jax.jit(model.apply)(params, **inputs)
    mj.export_model(again := path.with_name("again.mnn"), model, params)
    for file in [again] if options else [path, again]:
        want = run_mnn(file, inputs, model.outputs)
        wrong = {
            name: (got[name].shape, each.shape)
            if got[name].shape != each.shape
            else np.abs(got[name] - each).max() / np.abs(each).max()
            for name, each in want.items()
            if got[name].shape != each.shape
            or not np.abs(got[name] - each).max() <= bound * np.abs(each).max()
        }
        assert not wrong
    return model, params


def windows(g, x):
    found = {}
    for name, options in {
        "pads": {"pads": [1, 0, 2, 1], "strides": [2, 1]},
        "same": {"auto_pad": "SAME_UPPER", "strides": [2, 2]},
        "dilated": {"dilations": [2, 2], "pads": [2] * 4},
    }.items():
        found[f"conv {name}"] = g.conv(x, 5, 8, 3, 2, **options)
        found[f"deconv {name}"] = g.ConvTranspose(x, g.normal(8, 5, 3, 2), g.normal(5), **options)
    found["deconv extra"] = g.Relu(
        g.ConvTranspose(x, g.normal(8, 4, 3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
    )
    found["deconv depthwise"] = g.ConvTranspose(x, g.normal(8, 1, 2, 2), strides=[2, 2], group=8)
    found["groups"] = g.conv(x, 6, 4, 1, 1, group=2)
    found["given weight"] = g.Conv(
        x, g.input("weight", g.normal(4, 8, 3, 3)), g.normal(4), kernel_shape=[3, 3]
    )
    found["one axis"] = g.conv(g.Reshape(x, [2, 8, -1]), 4, 8, 3, strides=[2])
    for kind in ("MaxPool", "AveragePool"):
        pool = functools.partial(getattr(g, kind), x, kernel_shape=[3, 3], strides=[2, 2])
        found |= {
            f"{kind} {at}": pool(**options)
            for at, options in enumerate(
                [{}, {"ceil_mode": 1}, {"pads": [1] * 4}, {"pads": [0, 0, 1, 1]}, {"auto_pad": "SAME_UPPER"}]
            )
        }
        found[f"{kind} of one axis"] = getattr(g, kind)(
            g.Reshape(x, [2, 8, -1]), kernel_shape=[3], strides=[2]
        )
        found[f"global {kind}"] = getattr(g, f"Global{kind}")(x)
    found["counted"] = g.AveragePool(
        x, kernel_shape=[3, 3], strides=[1, 1], pads=[1] * 4, count_include_pad=1
    )
    for mode in ("nearest", "linear", "cubic"):
        for place in ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"):
            resize = functools.partial(g.Resize, x, "", mode=mode, coordinate_transformation_mode=place)
            found[f"{mode} {place}"] = resize([1.0, 1, 2, 1.5])
            found[f"{mode} {place} sizes"] = resize("", [2, 8, 5, 13], nearest_mode="floor")
    return found


def arithmetic(g, x):
    small, positive, whole = g.Tanh(x), g.Add(g.Abs(x), 1.5), g.Cast(g.Mul(x, 9.0), to=onnx.TensorProto.INT32)
    names = "Neg Floor Ceil Round Sign Exp Sin Cos Atan Sinh Cosh Asinh Erf Sigmoid Relu LeakyRelu Elu Selu"
    found = {name: getattr(g, name)(x) for name in f"{names} Softplus Softsign HardSigmoid HardSwish".split()}
    found |= {name: getattr(g, name)(positive) for name in ("Sqrt", "Log", "Reciprocal", "Acosh")}
    found |= {name: getattr(g, name)(g.Mul(small, 0.9)) for name in ("Asin", "Acos", "Atanh", "Tan")}
    found |= {name: getattr(g, name)(positive, small) for name in ("Sub", "Pow", "Min", "Max", "Sum")}
    for name in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"):
        found[name] = g.Where(getattr(g, name)(whole, np.int32(2)), x, positive)
    for name in ("And", "Or", "Xor"):  # MNN compares two negative floats as integers, so wrongly
        found[name] = g.Cast(
            getattr(g, name)(g.Less(x, 0.5), g.Not(g.Less(x, 0.1))), to=onnx.TensorProto.FLOAT
        )
    for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare"):
        axes = {"axes": [1, -1]} if name != "Sum" else {}
        found[f"Reduce{name}"] = getattr(g, f"Reduce{name}")(
            x, *[[1]] * (not axes), keepdims=len(name) % 2, **axes
        )
    vector, flat = g.normal(8, scale=1), g.Reshape(x, [2, 8, -1])
    return found | {
        "whole quotient": g.Div(whole, np.int32(4)),
        "whole remainder": g.Mod(whole, np.int32(4)),
        "remainder": g.Mod(x, 0.3, fmod=1),
        "clip": g.Clip(x, -0.5, 0.7),
        "prelu": g.PRelu(x, vector.reshape(8, 1, 1)),
        "batch norm": g.BatchNormalization(x, vector, -vector, vector / 2, vector**2 + 1),
        "instance norm": g.InstanceNormalization(x, vector, -vector),
        "layer norm": g.LayerNormalization(x, g.normal(10, scale=1), g.normal(10, scale=1)),
        "silu": g.Mul(positive, g.Sigmoid(positive)),
        "softmax": g.Softmax(x, axis=1),
        "products": g.MatMul(flat, g.Transpose(flat, perm=[0, 2, 1])),
        "argmax": g.ArgMax(x, axis=1),
        "argmin": g.ArgMin(x, axis=-1, keepdims=0),
        "cumsum": g.CumSum(x, 2, reverse=1, exclusive=1),
        **dict(zip(("top", "top places"), g.TopK(x, [3], axis=1, outputs=2), strict=True)),
    }


def moves(g, x):
    places, rows = g.ArgMax(x, axis=1), g.Reshape(x, [16, -1])
    return {
        "flatten": g.Flatten(x, axis=2),
        "slice": g.Slice(x, [1, -2], [100, 9], [1, 3], [2, 1]),
        "gather": g.Gather(x, [[3, 0], [-1, 2]], axis=2),
        "elements": g.GatherElements(x, places, axis=1),
        "gather nd": g.GatherND(x, [[1, 2], [0, 7]]),
        "scatter nd": g.ScatterND(rows, [[1], [5]], g.Slice(rows, [7], [9])),
        "scatter": g.ScatterElements(x, places, g.ReduceMin(x, axes=[1]), axis=1),
        "expand": g.Expand(g.Unsqueeze(x, [0]), [3, 1, 1, 1, 1]),
        "tile": g.Tile(rows, [2, 3]),
        "to space": g.DepthToSpace(x, blocksize=2),
        "to space, by channel": g.DepthToSpace(x, blocksize=2, mode="CRD"),
        "to depth": g.SpaceToDepth(g.Slice(x, [0], [6], [2]), blocksize=2),
        "one hot": g.OneHot(g.Squeeze(places, [1]), 8, [0.5, 2.0], axis=1),
        "fill": g.Add(
            g.ConstantOfShape(g.Shape(x, start=2), value=onnx.numpy_helper.from_array(np.float32([2]))), x
        ),
        "size": g.Mul(g.Cast(g.Size(x), to=onnx.TensorProto.FLOAT), x),
        **{f"pad {mode}": g.Pad(x, [0, 0, 1, 2, 0, 0, 2, 1], mode=mode) for mode in ("reflect", "edge")},
        "pad": g.Pad(x, [0, 1, 1, 2, 0, 0, 2, 1], 0.5),
        **dict(zip("ab", g.Split(x, [3, 5], axis=1, outputs=2), strict=True)),
        **dict(zip("cd", g.Split(x, axis=3, outputs=2), strict=True)),
    }


@slow
@pytest.mark.parametrize("family", [windows, arithmetic, moves])
def test_converted_operators(tmp_path, family):
    g = Builder()
    x = g.input("x", g.normal(2, 8, 7, 10, scale=1), ["batch", 8, "height", "width"])
    assert_agrees(convert(g.save(tmp_path / "a.onnx", family(g, x))), g.inputs)


@slow
def test_operators_from_other_frameworks(tmp_path):
    """TensorFlow's and Caffe's, which no ONNX model converts to."""
    g, ints, byte = MnnGraph(), np.int32, np.int8
    x = g.input("x", (2, 6, 7, 4), layout=1)
    packed = g.op("ConvertTensor", [x], 66, {0: byte(1), 1: byte(2)})
    conv = mnn_conv(
        (8, 4, 3, 3), {1: normal(8, 4, 3, 3), 2: normal(8)}, {8: byte(2), 4: 2, 5: 2, 11: 4, 13: True}
    )
    y = g.op("Convolution", [packed], 9, conv)
    g.op(
        "ConvertTensor",
        [g.op("Scale", [y], 58, {0: 8, 1: normal(8), 2: -normal(8)})],
        66,
        {0: byte(2), 1: byte(1)},
    )
    g.op("Reshape", [y], 55, {0: ints([2, -1, 1, 1]), 1: byte(1)})
    g.op("Shape", [y])
    for kind in range(4):
        g.op("Eltwise", [y, g.op("TanH", [y])], 14, {0: byte(kind)})
    for kind, mode in np.ndindex(2, 3):
        pads = {} if mode else {0: 1, 1: 1}
        g.op("Pooling", [packed], 31, {3: 3, 4: 3, 5: 2, 6: 2, 7: byte(kind), 8: byte(mode), **pads})
    g.op("Pooling", [packed], 31, {3: 1, 4: 1, 5: 2, 6: 2})  # its last window lies outside
    for flags in ({}, {5: True}, {6: True}):
        g.op("Interp", [packed, g.constant(ints([9, 11]))], 22, {4: 2, **flags})
    g.op("Interp", [packed], 22, {0: 2.0, 1: 2.0, 4: 1})
    g.op("Slice", [packed], 61, {0: 1, 1: ints([1, 3])}, outputs=3)
    g.op("Slice", [x], 61, {0: 1, 1: ints([2, -1]), 2: byte(1)}, outputs=2)
    bounds = [g.constant(ints(each)) for each in ([1, 0, 0, 1], [2, 0, 0, 4], [1, 1, 1, 2])]
    for masks in ({2: 8, 3: 6, 6: 1}, {3: 6, 5: 2}, {3: 4, 4: 2}):
        g.op("StridedSlice", [x, *bounds], 65, masks)
    g.op("SliceTf", [x, bounds[0], g.constant(ints([1, -1, 3, 2]))])
    g.op("Pack", g.op("Unpack", [x], 4, {0: 3}, outputs=4)[::-1], 28, {1: 1})
    g.op("Transpose", [g.op("ExpandDims", [x], 15, {2: 1}), g.constant(ints([0, 3, 2, 1, 4]))])
    g.op("BatchMatMul", [x, x], 73, {1: True})
    rows = g.op("Reshape", [x, g.constant(ints([-1, 4]))], 55, {1: byte(1)})
    g.op("MatMul", [rows, g.constant(normal(5, 4)), g.constant(normal(5))], 25, {2: True})
    g.op("Gather", [x, g.constant(ints([1, 1, 0]))])
    g.op("Flatten", [x], 17, {0: 1, 1: 3})
    g.op("Padding", [x, g.constant(ints([[0, 0], [1, 2], [2, 1], [0, 0]]))], 84, {0: byte(2)})
    g.op("BinaryOp", [g.op("ZerosLike", [x]), g.op("Identity", [x])], 6, {0: 1, 2: 1})
    for kind in (13, 14, 17, 20):
        g.op("BinaryOp", [x, g.constant(np.float32(0.7))], 6, {0: kind})
    for kind in (4, 17, 26, 28, 32, 33):
        g.op("UnaryOp", [x], 70, {0: kind})
    g.op("LayerNorm", [x], 88, {0: ints([-1]), 1: 1e-5, 6: True})
    g.op("LayerNorm", [x], 88, {0: ints([-1]), 1: 1e-5, 4: 2})
    assert_agrees(g.save(tmp_path / "a.mnn"), {"x": normal(2, 6, 7, 4)})


def test_every_row_is_an_operator():
    assert set(ROWS) <= set(OPERATORS.values())


@pytest.mark.parametrize(
    "flags",
    [
        (),
        pytest.param(("--fp16", "--saveExternalData"), marks=slow),
        pytest.param(
            ("--weightQuantBits", "4", "--weightQuantBlock", "32", "--saveExternalData"), marks=slow
        ),
    ],
)
def test_a_vision_model(tmp_path, flags):
    source, inputs = vision_model(tmp_path / "a.onnx")
    model, params = assert_agrees(convert(source, *flags), inputs)
    assert model.inputs["x"].shape[1:] == (3, None, None)
    assert any(isinstance(each, mj.QuantResource) for each in params.values()) == ("4" in flags)


@slow
@pytest.mark.parametrize("flags", [(), ("--saveExternalData",)])
def test_a_text_model(tmp_path, flags):
    source, inputs = text_model(tmp_path / "a.onnx")
    model, params = assert_agrees(convert(source, *flags), inputs)
    small = mj.compress(model.apply, params, *(inputs[name] for name in model.inputs), scheme=mj.Dense())
    assert "attention" in str(mj.summary(model.apply, small, *(inputs[name] for name in model.inputs)))


@slow
@pytest.mark.parametrize("name", [path.stem for path in sorted(MNN_CASES.glob("*.mnn"))])
def test_every_encoding(name):
    model, params = mj.import_model(MNN_CASES / f"{name}.mnn")
    case = np.load(MNN_CASES / f"{name}.npz")
    (got,) = jax.jit(model.apply)(params, case["input"]).values()
    assert_close(got, case["output"], 1e-4)


def test_a_model_without_weights(tmp_path):
    g = MnnGraph()
    y = g.op("Convolution", [g.input("x", (1, 4, 5, 5), layout=2)], 9, mnn_conv((8, 4, 3, 3), {}, {11: 4}))
    g.op("Scale", [y], 58, {0: 8})
    with pytest.raises(ValueError, match=r"holds no weights.* pass random_weights=True"):
        mj.import_model(path := g.save(tmp_path / "a.mnn"))
    _, params = assert_agrees(path, {"x": normal(1, 4, 5, 5)}, random_weights=True)
    assert [each.shape for each in params.values()] == [(8, 4, 3, 3), (8,), (8,), (8,)]


def test_an_operator_may_overwrite_its_input(tmp_path):
    g = MnnGraph()
    y = g.op("UnaryOp", [g.input("x", (4,))], 70, {0: 1})
    g.op("ReLU", [y], 51, {})
    g.ops[-1][4] = np.int32([y])
    model, params = mj.import_model(g.save(tmp_path / "a.mnn"))
    assert [each.tolist() for each in model.apply(params, np.float32([1, -2, 3, -4])).values()] == [
        [0, 2, 0, 4]
    ]


def test_an_integer_input_that_32_bits_cannot_hold_is_refused(tmp_path):
    g = MnnGraph()
    g.op("Identity", [g.op("Input", [], 21, {0: np.int32([1]), 1: 9, 2: np.int8(0)}, name="x")], name="y")
    model, params = mj.import_model(g.save(tmp_path / "a.mnn"))
    assert model.apply(params, np.int64([-(2**31)]))["y"] == -(2**31)
    with pytest.raises(ValueError, match=str(2**40)):
        model.apply(params, np.int64([2**40]))


def test_import_weights_has_the_vectors_inside_operators(tmp_path):
    g = MnnGraph()
    y = g.op("LayerNorm", [g.input("x", (1, 4))], 88, {2: normal(4), 3: -normal(4)}, name="norm")
    g.op("Scale", [y], 58, {0: 4, 1: 2 * normal(4)}, name="gain")
    want = {"norm.gamma": normal(4), "norm.beta": -normal(4), "gain.scale": 2 * normal(4)}
    np.testing.assert_equal(mj.import_weights(g.save(tmp_path / "a.mnn")).arrays, want)


def test_all_that_is_not_covered_is_named(tmp_path):
    g = MnnGraph()
    x = g.input("x", (4,))
    for kind in ("Where", "While", "Where"):
        g.op(kind, [x])
    g.op("BinaryOp", [x, x], 6, {0: 27})
    g.op("ReLU", [x], 51, {5: 1})
    with pytest.raises(ValueError) as caught:
        mj.import_model(g.save(tmp_path / "a.mnn"))
    assert str(caught.value).split("\n  ")[1:] == [
        "BinaryOp with opType=27",
        "ReLU with parameters that are not covered",
        "Where (2 times)",
        "While without a subgraph",
    ]

"""The files that ONNX Runtime's own quantizers write."""

import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node
from onnxruntime import quantization

import mnnjax as mj
from support.file_checks import assert_close, assert_reasons, normal, only_layer, quietly
from support.writers import write_onnx

FLOATS = {"table": normal(9, 6), "dense": normal(6, 4), "gemm": normal(12, 4), "conv": normal(5, 3, 2, 2)}
BIASES = {"gemm": normal(12, seed=1), "conv": normal(5, seed=1)}


class Inputs(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [{"x": np.arange(9)}]

    def get_next(self):
        return self.left.pop() if self.left else None


@pytest.fixture
def floats(tmp_path):
    nodes = [
        make_node("Gather", ["table", "x"], ["a"], "table_"),
        make_node("MatMul", ["a", "dense"], ["b"], "dense_"),
        make_node("Gemm", ["b", "gemm", "gemm.bias"], ["c"], "gemm_", transB=1),
        make_node("Reshape", ["c", "shape"], ["d"]),
        make_node("Conv", ["d", "conv", "conv.bias"], ["y"], "conv_", pads=[1, 0, 0, 1]),
    ]
    constants = FLOATS | {f"{name}.bias": bias for name, bias in BIASES.items()}
    constants["shape"] = np.int64([-1, 3, 2, 2])
    return write_onnx(tmp_path / "floats.onnx", nodes, constants, onnx.TensorProto.INT64)


def assert_exact(path, has_biases):
    """Each layer is (codes - zero point) * scale of the tensors that the quantizer names after it."""
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}
    layers = mj.import_weights(path)
    assert not layers.skipped and len(layers) == len(FLOATS)
    for (name, original), layer in zip(FLOATS.items(), layers.values(), strict=True):
        resource = layer.resource
        stem = name if f"{name}_scale" in stored else f"{name}_Transposed"
        scale, zero = (np.float64(stored[f"{stem}_{part}"]) for part in ("scale", "zero_point"))
        shape = [-1 if axis == "O" else 1 for axis in resource.layout]
        scale, zero = scale.reshape(shape), zero.reshape(shape)
        codes = stored.get(f"{stem}_quantized")
        if codes is None:  # the graph rounds the floats
            limits = np.iinfo(stored[f"{stem}_zero_point"].dtype)
            codes = (np.rint(original / np.float32(scale)) + zero).clip(limits.min, limits.max)
        assert resource.bits == 8
        assert_close(mj.unpack(resource), (codes - zero) * scale, 2**-23)
        assert_close(mj.unpack(resource), original if stem == name else original.T, 0.02)
        if has_biases and name in BIASES:
            assert_close(mj.canonical(resource)["bias"], BIASES[name], 0.01)
    assert layer.options["padding"] == ((1, 0), (0, 1))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("kind", ["QInt8", "QUInt8"])
def test_dynamic(floats, kind, per_channel):
    path = floats.with_name("small.onnx")
    quantization.quantize_dynamic(
        floats, path, per_channel=per_channel, weight_type=quantization.QuantType[kind]
    )
    assert_exact(path, has_biases=False)  # which are in the Add nodes after the layers


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("kind", ["QInt8", "QUInt8"])
@pytest.mark.parametrize("form", ["QOperator", "QDQ", "QDQ of floats"])
def test_static(floats, form, kind, per_channel):
    path = floats.with_name("small.onnx")
    quantization.quantize_static(
        floats,
        path,
        Inputs(),
        quantization.QuantFormat[form.split()[0]],
        per_channel=per_channel,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType[kind],
        extra_options={"AddQDQPairToWeight": "floats" in form},
    )
    assert_exact(path, has_biases=True)


@pytest.mark.parametrize("kind", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat"])
def test_the_optimizers_fused_products(tmp_path, kind):
    constants = {"q": np.arange(24, dtype=np.uint8).reshape(6, 4), "s": normal(4), "b": normal(4, seed=1)}
    constants |= {"z": np.uint8([1, 9, 4, 200]), "one": np.float32(1), "zero": np.uint8(0)}
    inputs = ["x", "q", "s", "z", "b"] if kind.startswith("Dyn") else ["u", "q", "one", "s", "zero", "z", "b"]
    nodes = [make_node("Cast", ["x"], ["u"], to=2), make_node(kind, inputs, ["y"], domain="com.microsoft")]
    path = write_onnx(tmp_path / "a.onnx", nodes, constants)
    x = np.float32([[0, 255, 3, 17, 90, 1]])  # which rounding to uint8 leaves as it is
    want = onnxruntime.InferenceSession(path).run(None, {"x": x})[0]
    assert_close(mj.linear(x, only_layer(path).resource, backend="reference"), want)


def test_the_quantizers_transformer_operators(tmp_path):
    tables = {
        name: normal(rows, 4, seed=rows) for name, rows in [("words", 9), ("places", 5), ("segments", 2)]
    }
    constants = tables | {
        "gain": normal(4),
        "shift": normal(4, seed=1),
        "qkv": normal(4, 12),
        "b": normal(12),
    }
    runtime = {"domain": "com.microsoft"}
    nodes = [
        make_node(
            "EmbedLayerNormalization", ["x", "x", *tables, "gain", "shift"], ["e", "m"], "embed", **runtime
        ),
        make_node("Attention", ["e", "qkv", "b"], ["y"], "attend", num_heads=2, **runtime),
    ]
    floats, small = write_onnx(tmp_path / "a.onnx", nodes, constants, 6), tmp_path / "b.onnx"
    quantization.quantize_dynamic(floats, small, extra_options={"DefaultTensorType": 1})
    for path, bound in [(floats, 0), (small, 0.01)]:
        resources = [layer.resource for layer in mj.import_weights(path).values()]
        for resource, want in zip(resources, [*tables.values(), constants["qkv"]], strict=True):
            assert isinstance(resource, mj.QuantResource) == (path == small)
            assert_close(mj.unpack(resource), want, bound)
        np.testing.assert_array_equal(mj.canonical(resources[-1])["bias"], constants["b"])


def test_one_odd_node_costs_no_other_layer(tmp_path):
    runtime, sizes = {"domain": "com.microsoft"}, {"K": 32, "N": 8, "block_size": 32}
    constants = {
        "w": normal(4, 4),
        "one": np.float32(1),
        "three": normal(3),
        "fp8": np.ones((4, 4), jnp.float8_e4m3fn),
        "int8": np.ones((4, 4), np.int8),
        "empty": np.zeros((0, 1, 16), np.uint8),
        "future": onnx.TensorProto(name="future", dims=[4, 4], data_type=99, raw_data=bytes(3)),
        "indices": np.zeros((2, 2), np.int64),
    }
    nodes = [
        make_node("MatMul", ["x", "w"], ["y"], "plain"),
        make_node("GatherBlockQuantized", ["fp8", "x", "one"], ["a"], "fp8", block_size=0, **runtime),
        make_node("MatMulNBits", ["x", "empty", "one"], ["b"], "omitted", **sizes, **runtime),
        make_node("DequantizeLinear", ["future", "one"], ["c"]),
        make_node("MatMul", ["x", "c"], ["d"], "future"),
        make_node("DequantizeLinear", ["int8", "three"], ["e"]),
        make_node("MatMul", ["x", "e"], ["f"], "misfit"),
        make_node("Gather", ["int8", "x"], ["g"], "integers"),
        make_node("MatMulInteger", ["x", "int8"], ["h"], "no scale"),
        make_node("Reshape", ["w", "indices"], ["i"], "reshape"),
        make_node("LSTM", ["x", "i", "i"], ["j"], "recurrent"),
        make_node("ScatterND", ["x", "indices", "w"], ["k"], "data"),
    ]
    layers = quietly(write_onnx(tmp_path / "a.onnx", nodes, constants))
    assert list(layers) == ["plain"]
    expected = {"fp8": "FP8", "omitted": "empty", "future": "type 99", "misfit": "do not fit"}
    expected |= {"integers": "0 scales", "no scale": "weight's scale", "recurrent": "LSTM"}
    assert_reasons(layers.skipped, expected)


@pytest.mark.parametrize(("zero", "activation"), [(0, "relu"), (128, None)])
def test_a_relu_that_is_folded_into_the_outputs_grid_is_among_the_options(tmp_path, zero, activation):
    node = make_node("QLinearConv", ["x", "s", "x_zero", "w", "s", "w_zero", "s", "y_zero"], ["y"])
    constants = {"s": np.float32(0.5), "w": np.ones((2, 2, 1, 1), np.int8), "w_zero": np.int8(0)}
    constants |= {"x_zero": np.uint8(0), "y_zero": np.uint8(zero)}
    (layer,) = mj.import_weights(write_onnx(tmp_path / "a.onnx", [node], constants)).values()
    assert layer.options.get("activation") == activation

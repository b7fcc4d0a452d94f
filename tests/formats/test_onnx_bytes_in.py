"""What ONNX Runtime's quantizers write runs on the integer kernels, and passes bytes between its layers."""

import jax
import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import mnnjax as mj
from support.file_checks import assert_close
from support.graphs import Builder, residual_model, text_model
from support.runtimes import run_ort

slow = pytest.mark.slow


def statically_quantized(source, inputs, form, activations, weights, *, symmetric=False, **options):
    batches, path = iter([inputs]), source.with_name("small.onnx")
    quantization.quantize_static(
        source,
        path,
        type("Reader", (), {"get_next": lambda self: next(batches, None)})(),
        QuantFormat[form],
        activation_type=QuantType[activations],
        weight_type=QuantType[weights],
        extra_options={"ActivationSymmetric": symmetric},
        **options,
    )
    return path


def assert_agrees(got, path, source, inputs):
    """A value near a tie may round the other way, so the error is measured against what quantizing costs."""
    want = run_ort(path, inputs, optimize=False)["y"]
    assert np.linalg.norm(got - want) < 0.3 * np.linalg.norm(want - run_ort(source, inputs)["y"])


# Without VNNI, the sums of its QOperator nodes saturate on signed weights of 8 bits. So those have 7.
@pytest.mark.parametrize(
    ("form", "activations", "weights", "options"),
    [
        pytest.param(*case, marks=slow)
        for case in [
            ("QDQ", "QUInt8", "QInt8", {"per_channel": True}),
            ("QDQ", "QInt8", "QInt8", {}),
            ("QDQ", "QInt8", "QInt8", {"per_channel": True, "symmetric": True, "reduce_range": True}),
            ("QDQ", "QUInt8", "QUInt8", {"per_channel": True}),
            ("QOperator", "QUInt8", "QInt8", {"per_channel": True, "reduce_range": True}),
            ("QOperator", "QInt8", "QInt8", {"reduce_range": True}),
            ("QOperator", "QUInt8", "QUInt8", {}),
        ]
    ],
    ids=str,
)
def test_a_static_file_has_floats_only_at_its_ends(
    tmp_path, kernels_ran, form, activations, weights, options
):
    source, inputs = residual_model(tmp_path / "a.onnx", has_norms=False)
    path = statically_quantized(source, inputs, form, activations, weights, **options)
    model, params = mj.import_model(path)
    rows = mj.summary(model.apply, params, inputs["x"])
    assert len(rows.rows) == 10 and all(row.reason.endswith("bytes to bytes") for row in rows), rows
    assert "max pooling of bytes" in rows.others
    assert_agrees(jax.jit(mj.accelerate(model.apply))(params, **inputs)["y"], path, source, inputs)


@slow
@pytest.mark.parametrize(
    ("make", "weights", "options"),
    [
        (text_model, "QInt8", {"per_channel": True, "reduce_range": True}),
        (text_model, "QUInt8", {}),
        (residual_model, "QUInt8", {}),
    ],
)
def test_a_dynamic_file_multiplies_bytes(tmp_path, kernels_ran, make, weights, options):
    (source, inputs), path = make(tmp_path / "a.onnx"), tmp_path / "small.onnx"
    quantization.quantize_dynamic(source, path, weight_type=QuantType[weights], **options)
    model, params = mj.import_model(path)
    uses = [row.reason for row in mj.summary(model.apply, params, *inputs.values()) if row.reason != "lookup"]
    assert len(uses) >= 6 and all("from bytes" in use for use in uses), uses
    assert make is residual_model or not any("scale" in use for use in uses), uses
    assert_agrees(jax.jit(mj.accelerate(model.apply))(params, **inputs)["y"], path, source, inputs)


@pytest.mark.parametrize("zero", [np.uint8(100), np.int8(-20)])
def test_codes_are_real_integers_for_whatever_reads_them_so(tmp_path, zero):
    g = Builder()
    codes = g.QuantizeLinear(g.input("x", g.normal(2, 4, 6, 6, scale=4)), 0.05, zero)
    pooled = g.MaxPool(codes, kernel_shape=[2, 2], strides=[2, 2])
    floats = g.DequantizeLinear(g.Transpose(pooled), 0.05, zero)
    outputs = {
        "codes": g.Flatten(pooled),
        "cast": g.Cast(codes, to=onnx.TensorProto.INT32),
        "another grid": g.DequantizeLinear(pooled, 0.5, zero + 1),
        "rounded again": g.QuantizeLinear(floats, 0.15, zero),
        "padded": g.DequantizeLinear(g.Pad(codes, [0, 0, 1, 0, 0, 0, 0, 1]), 0.05, zero),
    }
    model, params = mj.import_model(path := g.save(tmp_path / "a.onnx", outputs))
    got = jax.jit(model.apply)(params, **g.inputs)
    for name, want in run_ort(path, g.inputs, optimize=False).items():
        assert got[name].dtype == want.dtype
        np.testing.assert_array_equal(got[name], want, name)


def test_an_input_of_codes_is_read_as_bytes(tmp_path, kernels_ran):
    g = Builder()
    x = g.DequantizeLinear(g.input("x", g.rng.integers(0, 256, (8, 64), "u1")), 0.02, np.uint8(9))
    weight = g.DequantizeLinear(g.constant(g.rng.integers(-128, 128, (64, 32), "i1"), "w"), 0.01)
    model, params = mj.import_model(path := g.save(tmp_path / "a.onnx", {"y": g.MatMul(x, weight)}))
    assert mj.summary(model.apply, params, g.inputs["x"])["w"].reason == "linear, from bytes"
    got = jax.jit(mj.accelerate(model.apply))(params, **g.inputs)["y"]
    assert_close(got, run_ort(path, g.inputs, optimize=False)["y"])


@pytest.mark.parametrize("rounds_result", [False, pytest.param(True, marks=slow)])
def test_a_dynamic_grid_spans_the_batch_and_shows_a_nan(tmp_path, kernels_ran, rounds_result):
    g = Builder()
    x = g.input("x", g.normal(8, 64, scale=1) * np.float32([30, *[1] * 7])[:, None])
    codes, step, zero = g.DynamicQuantizeLinear(x, outputs=3)
    sums = g.MatMulInteger(codes, g.constant(g.rng.integers(-64, 65, (64, 32), "i1"), "w"), zero)
    y = g.Mul(g.Cast(sums, to=onnx.TensorProto.FLOAT), g.Mul(step, 0.01))
    if rounds_result:
        y = g.DequantizeLinear(g.QuantizeLinear(y, 0.5, np.int8(0)), 0.5, np.int8(0))
    model, params = mj.import_model(path := g.save(tmp_path / "a.onnx", {"y": y}))
    run = jax.jit(mj.accelerate(model.apply))
    assert_close(run(params, **g.inputs)["y"], run_ort(path, g.inputs)["y"])
    g.inputs["x"][5, 7] = np.nan
    assert np.isnan(run(params, **g.inputs)["y"]).all()

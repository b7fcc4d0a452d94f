"""Graphs of 16-bit floats are rounded once, their 64-bit integers keep every bit, and a NaN stays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import mnnjax as mj
from support.graphs import Builder
from support.runtimes import run_ort


def imported(builder, folder, **outputs):
    path = builder.save(folder / "a.onnx", outputs)
    return path, *mj.import_model(path)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_halves_are_rounded_once(tmp_path, dtype):
    g = Builder(22)
    x = g.input("x", g.rng.uniform(200, 400, (1, 2, 48, 48)).astype(dtype))
    _, model, params = imported(
        g,
        tmp_path,
        pool=g.AveragePool(x, kernel_shape=[48, 48]),
        sums=g.CumSum(x, 3),
        root=g.Sqrt(g.ReduceMean(g.Mul(x, x), [3])),  # whose squares float16 cannot hold
        rounded=g.Cast(g.Add(x, np.array(0.3, dtype)), to=TensorProto.FLOAT),
    )
    got, exact = jax.jit(model.apply)(params, **g.inputs), g.inputs["x"].astype(np.float64)
    wanted = {
        "pool": exact.mean((2, 3), keepdims=True),
        "sums": exact.cumsum(3),
        "root": np.sqrt((exact**2).mean(3, keepdims=True)),
    }
    for name, want in wanted.items():
        assert got[name].dtype == dtype
        np.testing.assert_allclose(np.float64(got[name]), want, rtol=0.501 * float(jnp.finfo(dtype).eps))
    np.testing.assert_array_equal(got["rounded"], np.float32(g.inputs["x"] + np.array(0.3, dtype)))


@pytest.mark.parametrize("axis", [0, 1])
def test_the_extremes_of_a_large_array_keep_a_nan(tmp_path, axis):
    g = Builder()
    values = g.normal(64, 256)
    values[9, 17] = np.nan
    values[20, 5:7] = values[5:7, 20] = np.inf, -np.inf  # Their sum is NaN, but neither extreme is.
    x = g.input("x", values)
    _, model, params = imported(g, tmp_path, high=g.ReduceMax(x, [axis]), low=g.ReduceMin(x, [axis]))
    got = jax.jit(model.apply)(params, values)
    np.testing.assert_array_equal(got["high"], values.max(axis, keepdims=True))
    np.testing.assert_array_equal(got["low"], values.min(axis, keepdims=True))


def test_a_half_layer_is_fused_like_any_other(tmp_path):
    g = Builder()
    x = g.input("x", np.float16(g.normal(2, 32)))
    y = g.Relu(g.Add(g.MatMul(x, g.constant(np.float16(g.normal(32, 32)), "w")), np.float16(g.normal(32))))
    _, model, params = imported(g, tmp_path, y=y)
    small = mj.compress(model.apply, params, g.inputs["x"], scheme=mj.Dense())
    assert mj.summary(model.apply, small, g.inputs["x"])["w"].reason == "linear + bias + relu"


def test_large_integer_inputs_keep_their_value(tmp_path):
    g = Builder()
    x = g.input("x", np.int64([1_700_000_000_123, -9_876_543_210, 5]))
    path, model, params = imported(g, tmp_path, same=x, rest=g.Mod(x, 1000), real=g.Cast(x, to=1))
    got = model.apply(params, **g.inputs)
    for name, want in run_ort(path, g.inputs).items():
        np.testing.assert_array_equal(np.asarray(got[name]), want)


@pytest.mark.parametrize("transform", [jax.jit, lambda apply: jax.jit(mj.accelerate(apply))])
def test_large_constants_and_products_keep_their_value(tmp_path, transform):
    g = Builder()
    x = g.input("x", np.int64([70_000, -2_000_000_000, 5]))
    hashed = g.Mod(g.Add(g.Mul(x, 1_000_003), 2**40), 64)
    path, model, params = imported(
        g,
        tmp_path,
        rows=g.Gather(g.normal(64, 16), hashed),
        square=g.Mul(x, x),
        constant=g.Add([2**50], [1]),
        cast=g.Cast(g.Mul(g.Cast(x, to=TensorProto.FLOAT), 1024.0), to=TensorProto.INT64),
        wrapped=g.Mul(*[g.Cast(x, to=TensorProto.INT32)] * 2),
        doubles=g.Sub(g.Cast([2**40 + 1], to=TensorProto.DOUBLE), g.Cast([2**40], to=TensorProto.DOUBLE)),
        filled=g.ConstantOfShape([70_000], value=numpy_helper.from_array(np.int64([2**40]))),
        moved=g.Unsqueeze(x, [0]),
        backwards=g.Slice(x, [-1], [2**63 - 1], [0], [-1]),
        first=g.Slice(x, [1], [2**63 - 1], [0], [2**63 - 1]),
    )
    small = mj.compress(model.apply, params, g.inputs["x"], scheme=mj.Quant(8))
    got = transform(model.apply)(small, **g.inputs)
    assert got["moved"].dtype == np.int32
    for name, want in run_ort(path, g.inputs).items():
        np.testing.assert_allclose(np.asarray(got[name]) - want, 0, atol=0.01, err_msg=name)


def test_an_index_outside_a_table_is_refused_outside_jit(tmp_path):
    g = Builder()
    _, model, params = imported(g, tmp_path, y=g.Gather([5, 6, 7], g.input("x", np.int64([0]))))
    for index in (3, -4, 2**32):
        with pytest.raises(ValueError, match="an index lies outside an axis of size 3"):
            model.apply(params, np.int64([index]))


def test_an_input_that_its_type_cannot_hold_is_refused(tmp_path):
    g = Builder()
    _, model, params = imported(g, tmp_path, y=g.Neg(g.input("x", np.int32([1]))))
    with pytest.raises(ValueError, match=r"'x' holds 4294967297, but .* takes int32"):
        model.apply(params, np.int64([2**32 + 1]))

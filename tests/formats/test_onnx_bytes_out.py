"""A model whose layers round their inputs goes out as QDQ, which ONNX Runtime runs on its integer kernels."""

import collections

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

import mnnjax as mj
from support.file_checks import assert_close
from support.graphs import Builder, residual_model, text_model
from support.runtimes import run_ort

slow = pytest.mark.slow


def kinds_in_runtime(path):
    """Counts the nodes that ONNX Runtime runs for a file."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options)
    return collections.Counter(
        node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node
    )


def accelerated(model, params, inputs):
    return np.asarray(jax.jit(mj.accelerate(model.apply, backend="reference"))(params, **inputs)["y"])


def exported(source, inputs, scheme):
    model, params = mj.import_model(source)
    arguments = tuple(inputs.values())
    small = mj.compress(model.apply, params, calibration=[arguments] * 2, scheme=scheme(model))
    mj.export_model(path := source.with_name("small.onnx"), model, small)
    return path, model, small


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def on_grids(weight, low, high, **options):
    return mj.pack_quant(weight, bits=8, block_size=None, symmetric=True, input_range=(low, high), **options)


@slow
@pytest.mark.parametrize(
    ("opset", "scheme"),
    [
        (17, lambda model: model.exportable(mj.Int8(inputs="grid"))),
        (11, lambda model: mj.Int8(weight_bits=8, inputs="grid")),
    ],
    ids=["exportable", "8 bits in an old operator set"],
)
def test_a_network_runs_in_integers_there(tmp_path, opset, scheme):
    source, inputs = residual_model(tmp_path / "a.onnx", opset)
    path, model, small = exported(source, inputs, scheme)
    onnx.checker.check_model(path)
    kinds = kinds_in_runtime(path)
    assert (kinds["QLinearConv"], kinds["QLinearAdd"], kinds["QGemm"]) == (9, 3, 1), kinds
    assert not kinds.keys() & {"BatchNormalization", "Clip", "Conv", "FusedConv", "Relu"}, kinds
    assert path.stat().st_size < 0.4 * source.stat().st_size
    # It also rounds the branch that a residual is added to, so it differs by about what rounding costs.
    ours, theirs = accelerated(model, small, inputs), run_ort(path, inputs)["y"]
    assert distance(theirs, ours) < 1.5 * distance(ours, run_ort(source, inputs)["y"]) < 0.03
    again, params = mj.import_model(path)
    assert distance(accelerated(again, params, inputs), theirs) < distance(theirs, ours)
    for name in ("first", "depthwise", "head"):  # whose first three channels the batch norms all but silence
        np.testing.assert_array_equal(*(mj.canonical(tree[name])["codes"][3:] for tree in (params, small)))
    assert all("bytes" in row.reason for row in mj.summary(again.apply, params, inputs["x"]))


@slow
@pytest.mark.parametrize("kind", ["rows", "grid"])
def test_a_transformers_products_run_in_integers_there(tmp_path, kind):
    source, inputs = text_model(tmp_path / "a.onnx")
    path, model, small = exported(source, inputs, lambda model: model.exportable(mj.Int8(inputs=kind)))
    kinds = kinds_in_runtime(path)
    assert kinds["MatMulIntegerToFloat"] + kinds["QLinearMatMul"] == 6, kinds
    ours = accelerated(model, small, inputs)
    assert distance(run_ort(path, inputs)["y"], ours) < 0.2 * distance(ours, run_ort(source, inputs)["y"])
    assert distance(accelerated(*mj.import_model(path), inputs), ours) < 2e-3


@pytest.mark.parametrize("shape", [(8, 64), (2, 4, 64)])
def test_a_product_keeps_its_codes_and_its_grid(tmp_path, shape):
    """The weights are as large as they can be, so sums of pairs in 16 bits would saturate."""
    g = Builder()
    x, weight = (
        g.input("x", 1 + g.normal(*shape, scale=0.5)),
        np.sign(g.normal(64, 32)) + g.normal(64, 32) / 9,
    )
    y = g.Add(g.MatMul(x, g.constant(weight, "w")), g.normal(32))
    model, params = mj.import_model(path := g.save(tmp_path / "a.onnx", {"y": y}))
    small = params | {"w": on_grids(weight, -0.5, 1.5)}
    mj.export_model(path, model, small)
    ours, (again, params) = accelerated(model, small, g.inputs), mj.import_model(path)
    assert "MatMulIntegerToFloat" in kinds_in_runtime(path)
    assert_close(run_ort(path, g.inputs)["y"], ours)
    assert_close(accelerated(again, params, g.inputs), ours)
    np.testing.assert_array_equal(*(mj.canonical(tree["w"])["codes"] for tree in (params, small)))


@slow
def test_a_result_keeps_its_floats_where_no_grid_was_measured_for_it(tmp_path):
    """A layer's second grid spans what follows its activation, and its bias even if the graph computes it."""
    g = Builder()
    x = g.Relu(g.conv(g.input("x", g.normal(1, 16, 8, 8, scale=1)), 32, 16, 3, 3))
    x = g.Tanh(g.conv(x, 32, 32, 1, 1))
    x = g.Add(g.conv(x, 32, 32, 1, 1), g.Add(g.GlobalAveragePool(x), 9.0))
    source = g.save(tmp_path / "a.onnx", {"y": g.conv(x, 32, 32, 1, 1)})
    path, model, small = exported(source, g.inputs, lambda model: mj.Int8(inputs="grid"))
    assert kinds_in_runtime(path)["QLinearConv"] == 1
    ours = accelerated(model, small, g.inputs)
    assert distance(run_ort(path, g.inputs)["y"], ours) < 0.3 * distance(ours, run_ort(source, g.inputs)["y"])


@slow
def test_convolutions_before_other_activations_run_in_integers_too(tmp_path):
    g = Builder(opset=20)
    x = g.input("x", g.normal(4, 16, 8, 8, scale=3))
    activations = [
        lambda y: g.Mul(y, g.Sigmoid(y)),
        lambda y: g.Mul(g.HardSigmoid(y, alpha=1 / 6), y),
        *(g.HardSwish, g.Gelu, g.LeakyRelu, lambda y: g.PRelu(y, g.normal(16, 1, 1, scale=0.3))),
    ]
    parts = [activation(g.conv(x, 16, 16, 3, 3)) for activation in activations]
    source = g.save(tmp_path / "a.onnx", {"y": g.Neg(g.Concat(*parts, axis=1))})
    path, model, small = exported(source, g.inputs, lambda model: mj.Int8(inputs="grid"))
    assert kinds_in_runtime(path)["QLinearConv"] == len(parts)
    ours, theirs = accelerated(model, small, g.inputs), run_ort(path, g.inputs)["y"]
    # Each further rounding adds a third of a step on average. A grid that cut a range short would add more.
    for got, want in zip(*(np.split(y, len(parts), 1) for y in (theirs, ours)), strict=True):
        assert np.std(got - want) < 0.7 * np.ptp(want) / 255


@slow
@pytest.mark.parametrize("input_range", [None, (-2, 3)])
def test_sparse_codes_go_out_dense(tmp_path, input_range):
    g = Builder()
    x, weight = g.input("x", g.normal(8, 64, scale=1)), g.normal(64, 32) * (g.normal(64, 1) > 0)
    model, _ = mj.import_model(
        path := g.save(tmp_path / "a.onnx", {"y": g.MatMul(x, g.constant(weight, "w"))})
    )
    small = {"w": mj.pack_sparse(weight, bits=8, input_range=input_range)}
    mj.export_model(path, model, small)
    assert_close(run_ort(path, g.inputs)["y"], accelerated(model, small, g.inputs))
    assert_close(mj.unpack(mj.import_model(path)[1]["w"], layout="IO"), mj.unpack(small["w"]), 2**-23)
    assert path.stat().st_size < 0.4 * weight.nbytes


@slow
@pytest.mark.filterwarnings("ignore:.*wrecks the model")  # whose weights are random
def test_a_pruned_network_runs_in_integers_there(tmp_path):
    source, inputs = residual_model(tmp_path / "a.onnx")
    path, model, small = exported(source, inputs, lambda model: model.exportable(mj.Sparse(0.5, bits=8)))
    assert isinstance(small["first"], mj.SparseResource)
    with_grids = [name for name, value in small.items() if value.shape[2:] and value.byte_grids is not None]
    assert kinds_in_runtime(path)["QLinearConv"] >= len(with_grids) - 1 > 3
    assert distance(run_ort(path, inputs)["y"], accelerated(model, small, inputs)) < 0.03


def test_a_grid_that_has_no_place_is_refused(tmp_path):
    g = Builder()
    x, weight = g.input("x", np.float16(g.normal(8, 64))), np.float16(g.normal(64, 64))
    model, params = mj.import_model(g.save(tmp_path / "a.onnx", {"y": g.MatMul(x, g.constant(weight, "w"))}))
    with pytest.raises(ValueError, match=r"'w': only a float32 product .* Use Quant\(8\)"):
        mj.export_model(tmp_path / "b.onnx", model, {"w": on_grids(weight, -1, 1)})
    scheme = model.exportable(mj.Int8(inputs="grid"))
    small = mj.compress(model.apply, params, g.inputs["x"], scheme=scheme)
    mj.export_model(tmp_path / "b.onnx", model, small)
    assert small["w"].bits == 8 and not small["w"].input_rounding

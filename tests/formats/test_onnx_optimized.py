"""Files that ONNX Runtime has optimized come in, and compressed ones cost it no more than float ones."""

import collections

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

import mnnjax as mj
from support.file_checks import assert_close
from support.graphs import Builder, text_model, vision_model
from support.runtimes import run_ort

LEVELS = onnxruntime.GraphOptimizationLevel


def optimized(path, level=LEVELS.ORT_ENABLE_ALL):
    """Saves the graph that the runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 3
    options.optimized_model_filepath = str(result := path.with_suffix(".optimized.onnx"))
    onnxruntime.InferenceSession(path, options)
    return result


def kinds(path):
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize(
    ("make", "fused"),
    [(vision_model, "FusedConv"), pytest.param(text_model, "FusedMatMul", marks=pytest.mark.slow)],
)
def test_an_optimized_file_runs_and_compresses(tmp_path, make, fused):
    source, inputs = make(tmp_path / "a.onnx")
    path = optimized(source, LEVELS.ORT_ENABLE_EXTENDED)
    assert fused in kinds(path)
    model, params = mj.import_model(path)
    assert_close(jax.jit(model.apply)(params, **inputs)["y"], run_ort(source, inputs)["y"])
    small = mj.compress(model.apply, params, *inputs.values(), scheme=model.exportable(mj.Quant(8)))
    mj.export_model(path, model, small)
    assert path.stat().st_size < source.stat().st_size / 2
    assert_close(jax.jit(model.apply)(small, **inputs)["y"], run_ort(path, inputs)["y"], 1e-4)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("make", [vision_model, pytest.param(text_model, marks=pytest.mark.slow)])
def test_the_runtime_runs_the_same_nodes_as_for_floats(tmp_path, make, bits):
    source, inputs = make(tmp_path / "a.onnx")
    model, params = mj.import_model(source)
    small = mj.compress(
        model.apply, params, *inputs.values(), scheme=model.exportable(mj.Quant(bits, method="minmax"))
    )
    mj.export_model(path := tmp_path / "small.onnx", model, small)
    assert path.stat().st_size < source.stat().st_size / 2
    assert kinds(optimized(path)) == kinds(optimized(source))


@pytest.mark.slow
def test_large_symmetric_matrices_of_4_bits_go_to_its_integer_kernels(tmp_path):
    g = Builder()
    rows = g.Gather(g.constant(g.normal(1024, 1024), "table"), g.input("ids", np.int64([3, 1000])))
    y = g.Gemm(rows, g.constant(g.normal(1024, 1024), "w"), g.normal(1024), transB=1)
    model, params = mj.import_model(path := g.save(tmp_path / "a.onnx", {"y": y}))
    scheme = mj.Quant(4, symmetric=True, method="minmax")
    small = mj.compress(model.apply, params, g.inputs["ids"], scheme=scheme)
    mj.export_model(path, model, small)
    assert {"GatherBlockQuantized", "MatMulNBits"} <= kinds(path).keys()
    (product,) = (node for node in onnx.load(path).graph.node if node.op_type == "MatMulNBits")
    assert onnx.helper.get_node_attr_value(product, "accuracy_level") == 4
    # Its kernel rounds the inputs to 8 bits.
    assert_close(run_ort(path, g.inputs)["y"], model.apply(small, **g.inputs)["y"], 2e-2)
    for name, again in mj.import_model(path)[1].items():
        if isinstance(again, mj.QuantResource):
            np.testing.assert_array_equal(*(mj.unpack(w, layout="OI") for w in (again, small[name])))


@pytest.mark.parametrize("by_channel", [True, False])
def test_a_batch_norm_without_spatial(tmp_path, by_channel):
    """MXNet writes that attribute with a value for each channel, which the runtime folds into the Conv."""
    g = Builder(8)
    x = g.conv(g.input("x", g.normal(2, 3, 4, 4)), 5, 3, 2, 2)
    statistics = [g.rng.uniform(1, 2, (5,) if by_channel else (5, 3, 3)) for _ in range(4)]
    path = g.save(tmp_path / "a.onnx", {"y": g.BatchNormalization(x, *statistics, spatial=0)})
    model, params = mj.import_model(path)
    assert_close(jax.jit(model.apply)(params, **g.inputs)["y"], run_ort(path, g.inputs)["y"])


@pytest.mark.parametrize(("groups", "outputs"), [(2, 12), pytest.param(8, 1, marks=pytest.mark.slow)])
def test_a_grouped_transposed_convolution_is_compressed(tmp_path, groups, outputs, kernels_ran):
    g = Builder()
    x, weight = g.input("x", g.normal(1, 128, 3, 3)), g.constant(g.normal(128, outputs, 4, 4), "w")
    source = g.save(tmp_path / "a.onnx", {"y": g.ConvTranspose(x, weight, strides=[2, 2], group=groups)})
    model, params = mj.import_model(source)
    assert params["w"].shape == (128, outputs, 4, 4)
    assert_close(jax.jit(model.apply)(params, **g.inputs)["y"], run_ort(source, g.inputs)["y"])
    small = mj.compress(model.apply, params, g.inputs["x"], scheme=model.exportable(mj.Quant(8)))
    mj.export_model(path := tmp_path / "small.onnx", model, small)
    assert path.stat().st_size < source.stat().st_size / 2
    assert kinds(optimized(path)) == {"ConvTranspose": 1}
    assert_close(
        jax.jit(mj.accelerate(model.apply))(small, **g.inputs)["y"], run_ort(path, g.inputs)["y"], 1e-4
    )

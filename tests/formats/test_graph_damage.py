"""Whatever is wrong with a graph, only a ValueError that names the file comes out, and quickly."""

import itertools

import jax
import numpy as np
import pytest
from onnx.helper import make_node

import mnnjax as mj
from support.file_checks import normal
from support.graphs import Builder
from support.writers import MnnGraph, mnn_conv, mutations, write_onnx


def onnx_graph(path):
    g = Builder()
    x = g.input("x", normal(1, 2, 4, 4))
    x = g.AveragePool(g.Relu(g.conv(x, 16, 2, 1, 1, pads=[1] * 4)), kernel_shape=[2, 2], strides=[2, 2])
    x = g.Reshape(g.Resize(x, "", [1.0, 1, 2, 2]), g.Concat(g.Shape(x, end=2), [-1], axis=0))
    x = g.MatMul(g.Transpose(g.Slice(x, [1], [9], [2]), perm=[0, 2, 1]), g.normal(16, 2))
    model, params = mj.import_model(g.save(path, {"y": g.Softmax(x)}))
    schemes = {"conv": mj.Quant(4, method="minmax"), "linear": mj.Quant(4, symmetric=True, method="minmax")}
    mj.export_model(
        path,
        model,
        mj.compress(model.apply, params, g.inputs["x"], scheme=lambda layer: schemes[layer.uses[0]]),
    )


def mnn_graph(path):
    g = MnnGraph()
    conv = mnn_conv((2, 2, 1, 1), {1: normal(2, 2), 2: normal(2)}, {11: 2})
    x = g.op("Convolution", [g.input("x", (1, 2, 4, 4), layout=2)], 9, conv)
    x = g.op("Pooling", [g.op("PReLU", [x], 32, {0: 2, 1: normal(2)})], 31, {3: 2, 4: 2, 5: 2, 6: 2})
    x = g.op("ConvertTensor", [g.op("Interp", [x], 22, {0: 2.0, 1: 2.0, 4: 2})], 66, {1: np.int8(1)})
    x = g.op(
        "BinaryOp", [g.op("Reshape", [x, g.constant(np.int32([-1, 2]))]), g.constant(normal(2))], 6, {0: 2}
    )
    g.op("Softmax", [x], 4, {0: 1})
    g.save(path)


@pytest.mark.parametrize("count", [150, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "write"), [("a.onnx", onnx_graph), ("a.mnn", mnn_graph)])
def test_mutated_graphs(tmp_path, name, write, count):
    write(path := tmp_path / name)
    refused, x = 0, jax.ShapeDtypeStruct((1, 2, 4, 4), np.float32)
    for mutant in mutations(path.read_bytes(), count):
        path.write_bytes(mutant)
        try:
            model, params = mj.import_model(path)
            mj.export_model(tmp_path / f"again{path.suffix}", model, params)
            jax.eval_shape(model.apply, mj.decompress(params), *[x] * len(model.inputs))
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
    assert 0 < refused < count


@pytest.mark.parametrize(
    ("edges", "words"),
    [
        ([("x", "a"), ("b", "y")], "the tensor 'b', which is missing"),
        ([("x", "a")], "the tensor 'y', which is missing"),
        ([("b", "a"), ("a", "b"), ("b", "y")], "a cycle through the tensor"),
        ([("y", "y")], "a cycle through the tensor 'y'"),
        ([("x", "y"), ("x", "y")], "defines the tensor 'y' twice"),
    ],
)
def test_a_miswired_onnx_graph(tmp_path, edges, words):
    with pytest.raises(ValueError, match=f"a.onnx: .*{words}"):
        mj.import_model(write_onnx(tmp_path / "a.onnx", [make_node("Neg", [a], [b]) for a, b in edges], {}))


def test_an_endless_resize_is_refused_before_its_positions_are_listed(tmp_path):
    g, x = Builder(), normal(1, 1, 1, 4)
    model, params = mj.import_model(
        g.save(tmp_path / "a.onnx", {"y": g.Resize(g.input("x", x), "", [1, 1, 1, 1e8])})
    )
    with pytest.raises(ValueError, match=r"resizes an axis to 400000000.*2\^24"):
        jax.eval_shape(model.apply, params, x)


def test_a_long_onnx_graph_may_be_out_of_order(tmp_path):
    names = ["x", *map(str, range(1500)), "y"]
    nodes = [make_node("Identity", [a], [b]) for a, b in itertools.pairwise(names)]
    model, params = mj.import_model(write_onnx(tmp_path / "a.onnx", nodes[::-1], {}))
    assert model.apply(params, np.float32([3]))["y"] == 3


def test_a_miswired_mnn_graph(tmp_path):
    g = MnnGraph()
    g.op("TanH", [g.op("TanH", [1])])
    with pytest.raises(ValueError, match=r"a\.mnn: the tensor 'TanH_1' .* missing or the graph has a cycle"):
        mj.import_model(g.save(tmp_path / "a.mnn"))


@pytest.mark.parametrize(("name", "write"), [("a.onnx", onnx_graph), ("a.mnn", mnn_graph)])
def test_truncation_and_too_many_nodes(tmp_path, monkeypatch, name, write):
    write(path := tmp_path / name)
    mj.export_model(path, *mj.import_model(path))
    data = path.read_bytes()
    for size in [0, *range(10, len(data), len(data) // 30), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"truncated|empty"):
            mj.import_model(path)
    path.write_bytes(data)
    module = {".mnn": "mnn.record_reader", ".onnx": "onnx.model"}[path.suffix]
    monkeypatch.setattr(f"mnnjax._formats.{module}.MOST_NODES", 5)
    with pytest.raises(ValueError, match=r"more than 5\b.*, the limit"):
        mj.import_model(path)


@pytest.mark.parametrize(
    "grow",
    [
        lambda g: g.ConstantOfShape([2**20, 2**20]),
        lambda g: g.Range(0, 2**40, 1),
        lambda g: g.Tile([1], [2**40]),
        lambda g: g.Pad("x", [0, 0, 2**40, 0, 0, 0]),
        lambda g: g.Resize("x", "", [1.0, 1, 2**40]),
        lambda g: g.Add(g.Expand(1, [2**16, 1]), g.Expand(1, [2**16])),
    ],
)
def test_a_huge_value_allocates_nothing(tmp_path, grow):
    g = Builder()
    g.input("x", x := normal(1, 1, 2))
    model, params = mj.import_model(g.save(tmp_path / "a.onnx", {"y": grow(g)}))
    with pytest.raises(ValueError, match="over the limit of 2147483647"):
        model.apply(params, x)


def test_names_stay_text(tmp_path):
    g, names = Builder(), ["../[bold]{0}%s", "params", "é\n'\"*/"]
    x = g.MatMul(
        g.MatMul(g.input(names[1], normal(1, 32)), g.constant(normal(32, 32), names[0])),
        g.constant(normal(32, 32), names[2]),
    )
    model, params = mj.import_model(path := g.save(tmp_path / "a.onnx", {"self": x}))
    mj.export_model(path, model, mj.compress(model.apply, params, normal(1, 32)))
    model, params = mj.import_model(path)
    assert set(params) == set(names[::2]) and list(
        jax.eval_shape(lambda: model.apply(params, **g.inputs))
    ) == ["self"]

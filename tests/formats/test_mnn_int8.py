"""Models with int8 activations, from .mnn files and into them, against MNN."""

import jax
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._formats.checked_file import Source
from mnnjax._formats.mnn.nodes import Scope
from mnnjax._formats.mnn.record_reader import read_net
from mnnjax._formats.mnn.record_writer import write_records
from mnnjax._formats.mnn.schema import Record
from mnnjax._formats.mnn.tensor_grids import grids_of
from support.file_checks import assert_close, normal
from support.graphs import Builder, convert
from support.int8_networks import CLASSIFIERS, images, network, quantize
from support.runtimes import run_mnn
from support.writers import MnnGraph, mnn_conv, mutations

slow = pytest.mark.slow
X, CALIBRATION = images(2, seed=1), [images(4, seed) for seed in (2, 3)]


def accelerated(model, params, x=X, **options):
    return jax.jit(mj.accelerate(model.apply, **options))(params, x)


def layers_from_bytes_to_bytes(model, params, x=X):
    return str(mj.summary(model.apply, params, x)).count("bytes to bytes")


def count_resources(params, kind=mj.QuantResource):
    return sum(isinstance(value, kind) for value in params.values())


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def with_grids(path, grids):
    """Gives tensors, by their numbers, the fields of a TensorQuantInfo."""
    net = read_net(Source(path))
    described = [
        Record("TensorDescribe", index=index, quantInfo=Record("TensorQuantInfo", type=6, **fields))
        for index, fields in grids.items()
    ]
    with (output := path.with_name("grids.mnn")).open("wb") as stream:
        write_records(stream, net.replace(extraTensorDescribe=described))
    return output


def test_int8_operators_pass_bytes(tmp_path):
    """As MNN's first quantizer wrote them. Their scales are powers of two, so many sums are exact ties."""
    g, rng, x = MnnGraph(), np.random.default_rng(0), normal(1, 16, 6, 6)
    y = g.op("FloatToInt8", [g.input("x", x.shape, layout=2)], 74, {3: np.full(16, 8, "f")})
    for kind, inputs in (("ConvInt8", 16), ("DepthwiseConvInt8", 1)):
        codes, bias = rng.integers(-3, 4, 16 * inputs * 9, "i1"), rng.integers(-9, 9, 16, "i4")
        common = {9: 16 // inputs, 11: 16, 12: inputs > 1}
        y = g.op(
            kind,
            [y],
            9,
            mnn_conv((16, inputs, 3, 3), {4: {0: codes, 1: bias, 2: np.full(16, 0.25, "f")}}, common),
        )
    g.op("Int8ToFloat", [y], 74, {3: np.full(16, 0.125, "f")}, name="y")
    model, params = mj.import_model(path := g.save(tmp_path / "a.mnn"))
    summary = str(mj.summary(model.apply, params, x))
    assert summary.count("bytes to bytes") == summary.count("from bytes") == 1
    want = run_mnn(path, {"x": x}, ["y"])["y"]
    np.testing.assert_array_equal(accelerated(model, params, x)["y"], want)
    assert want.max() > 5
    with pytest.raises(ValueError, match="'ConvInt8_2': the file runs it on int8 inputs"):
        mj.export_model(path, model, mj.decompress(params))


def _sum(folder, **result_grid):
    g = MnnGraph()
    g.op("BinaryOp", [g.input(name, (256,)) for name in "ab"], 6, {0: 0}, name="y")
    grids = {0: {"scale": 0.5, "zero": 3}, 1: {"scale": 0.5}, 2: {"scale": 1.0} | result_grid}
    return with_grids(g.save(folder / "a.mnn"), grids)


def test_ties_go_away_from_zero_and_codes_stay_in_their_range(tmp_path):
    model, params = mj.import_model(path := _sum(tmp_path, zero=-9, min=-30, max=20))
    inputs = {"a": 20 * normal(256), "b": 20 * normal(256, seed=1)}
    want = run_mnn(path, inputs, ["y"])["y"]
    np.testing.assert_array_equal(jax.jit(model.apply)(params, **inputs)["y"], want)
    assert (want.min(), want.max()) == (-21, 29)


@pytest.mark.parametrize("holder", [0, 3], ids=["forwards", "backwards"])
def test_a_grid_is_handed_on_through_a_mean(tmp_path, holder):
    g, x = MnnGraph(), 3 * normal(1, 16, 4, 4)
    mean = g.op("Pooling", [g.input("x", x.shape, layout=2)], 31, {3: 2, 4: 2, 5: 2, 6: 2, 7: np.int8(1)})
    rows = g.op("Flatten", [g.op("ConvertTensor", [mean], 66, {0: np.int8(2), 1: np.int8(0)})], 17, {0: 1})
    g.op("TanH", [rows], name="y")
    path = with_grids(g.save(tmp_path / "a.mnn"), {holder: {"scale": 0.02, "zero": 5}})
    model, params = mj.import_model(path)
    assert_close(jax.jit(model.apply)(params, x)["y"], run_mnn(path, {"x": x}, ["y"])["y"], 1e-3)


@pytest.mark.parametrize(
    "fault", [{"scale": -1.0}, {"scale": np.inf}, {"zero": 0.5}, {"zero": 128}, {"max": 255}]
)
def test_a_grid_that_int8_cannot_hold_is_refused(tmp_path, fault):
    with pytest.raises(ValueError, match="which int8 cannot hold"):
        mj.import_model(_sum(tmp_path, **fault))


@slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [("resnet", {}), ("mobilenet", {"weight_clamp_value": 15, "feature_clamp_value": 100})],
)
def test_what_mnns_quantizer_writes_stays_in_bytes(tmp_path, name, settings):
    model, params = mj.import_model(path := quantize(network(tmp_path, CLASSIFIERS[name]), **settings))
    assert (
        layers_from_bytes_to_bytes(model, params)
        == count_resources(params)
        == {"resnet": 9, "mobilenet": 13}[name]
    )
    mj.export_model(path, model, params)
    got, want = accelerated(model, params)["y"], run_mnn(path, {"x": X}, ["y"])["y"]
    scope = Scope(read_net(Source(path)), 0)
    step = grids_of(scope)[scope.outputs()["y"]].step
    # A sum near a tie may round to the next code, and MNN's depthwise kernel rounds its bias.
    assert np.abs(got - want).max() < 1.01 * step and np.isclose(got, want).mean() > 0.7
    assert want.max() > 30 * step


@slow
def test_grids_with_zero_points_stay_in_bytes(tmp_path):
    """It has no max pooling, ReLU after a sum or 3x3 layer, which MNN would run wrongly in such a file."""

    def body(g, x):
        x = g.conv(g.Relu(g.conv(x, 16, 3, 1, 1)), 16, 16, 1, 1)
        return g.conv(g.Add(x, g.conv(x, 16, 16, 1, 1)), 16, 16, 2, 2, pads=[1] * 4, strides=[2, 2])

    path = quantize(network(tmp_path, body), feature_quantize_method="EMA", batch_size=8)
    assert any(grid.zero for grid in grids_of(Scope(read_net(Source(path)), 0)).values())
    model, params = mj.import_model(path)
    assert layers_from_bytes_to_bytes(model, params) == 4
    assert relative_error(accelerated(model, params)["y"], run_mnn(path, {"x": X}, ["y"])["y"]) < 0.003


@slow
@pytest.mark.parametrize("last", ["convolution", "sum", "mean"])
def test_each_kind_of_int8_operator_gives_mnns_codes(tmp_path, last):
    def body(g, x):
        x = g.Relu(g.conv(x, 16, 3, 3, 3))
        y = g.conv(x, 16, 1, 3, 3, group=16, pads=[1] * 4)
        mean = g.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2])
        return {"convolution": y, "sum": g.Add(x, y), "mean": mean}[last]

    model, params = mj.import_model(path := quantize(network(tmp_path, body)))
    got, want = jax.jit(model.apply)(params, X)["y"], run_mnn(path, {"x": X}, ["y"])["y"]
    step = np.abs(want[want != 0]).min()
    assert np.abs(got - want).max() < 1.01 * step and np.isclose(got, want).mean() > 0.98
    assert want.max() > 30 * step


def operators_that_mnn_runs(path, x):
    """Gives the type of each operator that MNN runs, in which it marks those with an int8 result."""
    import MNN

    interpreter, found = MNN.Interpreter(str(path)), []
    session = interpreter.createSession({"numThread": 1})
    interpreter.resizeTensor(interpreter.getSessionInput(session), x.shape)
    interpreter.resizeSession(session)

    def note(tensors, operator):
        found.append(operator.getType())
        return True

    interpreter.runSessionWithCallBackInfo(session, lambda *_: True, note)
    return found


def count_int8_layers(path):
    return sum("Convolution" in kind and "INT8" in kind for kind in operators_that_mnn_runs(path, X))


def exported(path, scheme):
    model, params = mj.import_model(path)
    small = mj.compress(model.apply, params, calibration=CALIBRATION, scheme=model.exportable(scheme))
    mj.export_model(output := path.with_name("small.mnn"), model, small)
    return model, small, output


def assert_keeps_codes_and_grids(path, small):
    model, params = mj.import_model(path)
    scope = Scope(read_net(Source(path)), 0)
    grids = grids_of(scope)
    inputs = {node.name: grids.get(node.inputs[0]) for node in scope.nodes if node.inputs}
    for name, resource in small.items():
        if getattr(resource, "byte_grids", None) is not None:
            np.testing.assert_array_equal(mj.unpack(params[name]), mj.unpack(resource))
            assert type(params[name]) is type(resource) and params[name].bits == resource.bits
            if grid := inputs[name]:  # which all but the classifier have
                assert [grid.step, grid.zero + 128] == resource.byte_grids[:2].tolist()
    return model, params


@slow
@pytest.mark.parametrize(("name", "bits", "layers"), [("resnet", 8, 8), ("mobilenet", 7, 12)])
def test_mnn_runs_an_exported_network_in_int8(tmp_path, name, bits, layers):
    model, small, path = exported(
        network(tmp_path, CLASSIFIERS[name]), mj.Int8(weight_bits=bits, inputs="grid")
    )
    theirs = run_mnn(path, {"x": X}, ["y"])["y"]
    # MNN also rounds each result before a residual sum, by half a step of 255 at most.
    assert relative_error(theirs, accelerated(model, small)["y"]) < 0.01
    again, params = assert_keeps_codes_and_grids(path, small)
    assert layers_from_bytes_to_bytes(again, params) >= layers - 1  # the last may give floats
    assert relative_error(accelerated(again, params)["y"], theirs) < 0.003

    ran = operators_that_mnn_runs(path, X)
    in_int8 = [at for at, kind in enumerate(ran) if kind.startswith("Convolution") and "INT8" in kind]
    assert len(in_int8) == layers
    in_floats = {kind for kind in ran[in_int8[0] : in_int8[-1]] if "INT8" not in kind}
    assert in_floats == ({"Int8ToFloat", "Pooling"} if name == "resnet" else set())


def _between(g, x):
    """Puts between layers each operator through which MNN could hand a grid to the wrong tensor."""
    x = g.conv(x, 16, 3, 3, 3)
    pointwise = lambda x, inputs=16: g.conv(x, 16, inputs, 1, 1)  # noqa: E731
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    branches = [
        pointwise(g.AveragePool(pointwise(x), **window)),
        pointwise(g.MaxPool(pointwise(x), **window)),
        pointwise(
            g.Slice(g.Mul(pointwise(x), np.float32([1] * 8 + [3] * 8)[:, None, None]), [0], [8], [1]), 8
        ),
        pointwise(g.Resize(pointwise(x), "", [1.0, 1, 2, 2], mode="linear")),
        pointwise(g.Concat(pointwise(x), g.Tanh(x), axis=1), 32),
        pointwise(g.Tanh(g.conv(x, 16, 1, 3, 3, group=16))),
        pointwise(g.Sigmoid(pointwise(x))),
        pointwise(g.Transpose(g.LeakyRelu(pointwise(x)), perm=[0, 1, 3, 2])),
        g.conv(pointwise(x), 16, 8, 1, 1, group=2),
    ]
    return {f"y{at}": branch for at, branch in enumerate(branches)}


@slow
@pytest.mark.parametrize("flags", [(), ("--groupConvNative",)])
def test_grids_reach_only_the_tensors_that_they_span(tmp_path, flags):
    g = Builder()
    outputs = _between(g, g.input("x", X, ["batch", *X.shape[1:]]))
    model, small, path = exported(
        convert(g.save(tmp_path / "a.onnx", outputs), *flags), mj.Int8(inputs="grid")
    )
    x = CALIBRATION[0]
    ours, theirs = accelerated(model, small, x, backend="reference"), run_mnn(path, {"x": x}, outputs)
    again, params = mj.import_model(path)
    imported = jax.jit(again.apply)(params, x)
    for name in outputs:  # A rounding more costs about 1%, and a wrong grid several times that.
        assert relative_error(theirs[name], ours[name]) < 0.025, name
        assert relative_error(imported[name], theirs[name]) < 0.003, name


@slow
def test_mnn_runs_layers_before_smooth_activations_in_int8(tmp_path):
    def body(g, x):
        x = g.conv(g.HardSwish(g.conv(x, 16, 3, 3, 3)), 16, 1, 3, 3, group=16)
        return g.conv(g.Mul(x, g.Sigmoid(x)), 16, 16, 1, 1)

    model, small, path = exported(network(tmp_path, body), mj.Int8(inputs="grid"))
    assert count_int8_layers(path) == 3
    x = CALIBRATION[0]
    assert relative_error(run_mnn(path, {"x": x}, ["y"])["y"], accelerated(model, small, x)["y"]) < 0.025


@slow
def test_nothing_is_rounded_on_its_way_to_a_layer_without_a_grid(tmp_path):
    def body(g, x):
        x = g.conv(x, 16, 3, 1, 1)
        return g.conv(g.Relu(g.Add(x, g.conv(x, 16, 16, 1, 1))), 8, 16, 1, 1)

    model, small, path = exported(network(tmp_path, body), mj.Int8(inputs="grid"))
    (last,) = (name for name, value in small.items() if value.shape == (8, 16, 1, 1))
    small[last] = mj.unpack(small[last])
    mj.export_model(path, model, small)
    assert count_int8_layers(path) == 1
    # A sum near a tie may round to the next code. One more rounding would cost about 1%.
    assert relative_error(run_mnn(path, {"x": X}, ["y"])["y"], accelerated(model, small)["y"]) < 0.001


def one_layer(folder, shape=(16, 32, 3, 3)):
    g = MnnGraph()
    conv = mnn_conv(shape, {1: normal(*shape), 2: normal(shape[0])}, {11: shape[1]})
    g.op("Convolution", [g.input("x", (1, shape[1], 6, 6), layout=2)], 9, conv, name="y")
    return *mj.import_model(g.save(folder / "a.mnn")), normal(1, shape[1], 6, 6)


@pytest.mark.parametrize(
    "options", [{"bits": 4, "block_size": 16}, {"bits": 8, "block_size": None, "symmetric": True}]
)
def test_a_layer_that_mnn_cannot_run_in_int8_still_rounds_its_input(tmp_path, options):
    model, params, x = one_layer(tmp_path)
    small = params | {"y": mj.pack_quant(params["y"], layout="OIHW", input_range=(-0.5, 2), **options)}
    mj.export_model(path := tmp_path / "small.mnn", model, small)
    want = accelerated(model, small, x, backend="reference")["y"]
    assert_close(run_mnn(path, {"x": x}, ["y"])["y"], want, 1e-5)
    again, params = mj.import_model(path)
    assert_close(jax.jit(again.apply)(params, x)["y"], want, 1e-5)


@pytest.mark.parametrize("bits", [7, 8])
def test_mnn_can_round_the_rows_of_a_layer_without_a_grid(tmp_path, bits):
    model, params, x = one_layer(tmp_path)
    small = mj.compress(model.apply, params, x, scheme=mj.Int8(weight_bits=bits))
    assert small["y"].input_rounding == "rows"
    mj.export_model(path := tmp_path / "small.mnn", model, small)
    exact = jax.jit(model.apply)(small, x)["y"]
    assert_close(run_mnn(path, {"x": x}, ["y"])["y"], exact, 1e-5)
    assert 1e-3 < relative_error(run_mnn(path, {"x": x}, ["y"], low_memory=True)["y"], exact) < 0.02


@pytest.mark.parametrize(("sparsity", "block_oc"), [(0.5, 4), (0.9, 1), (0.998, 4), (1, 1)])
def test_sparse_codes_stay_sparse(tmp_path, sparsity, block_oc):
    model, params, x = one_layer(tmp_path)
    pruned = mj.prune(params["y"], sparsity, layout="OIHW", block_oc=block_oc)
    sparse = mj.pack_sparse(pruned, layout="OIHW", block_oc=block_oc, bits=8)
    mj.export_model(path := tmp_path / "small.mnn", model, small := params | {"y": sparse})
    assert path.stat().st_size < 900 + 2 * np.count_nonzero(pruned)
    assert_close(run_mnn(path, {"x": x}, ["y"])["y"], jax.jit(model.apply)(small, x)["y"], 1e-5)
    np.testing.assert_equal(mj.canonical(mj.import_model(path)[1]["y"]), mj.canonical(sparse))
    dense = mj.import_model(path, storage_bits=None)[1]["y"]
    assert isinstance(dense, mj.QuantResource)
    np.testing.assert_array_equal(mj.unpack(dense), mj.unpack(sparse))


@slow
def test_a_pruned_model_with_grids_goes_out_and_comes_back(tmp_path):
    def body(g, x):
        x = g.Relu(g.conv(g.Relu(g.conv(x, 32, 3, 1, 1)), 32, 32, 3, 3))
        return g.conv(x, 48, 32, 1, 1)

    model, small, path = exported(network(tmp_path, body), mj.Sparse(0.75, bits=8))
    assert count_resources(small, mj.SparseResource) == 2 and count_int8_layers(path) == 3
    assert_keeps_codes_and_grids(path, small)
    x = CALIBRATION[0]  # MNN also rounds the result.
    assert relative_error(run_mnn(path, {"x": x}, ["y"])["y"], accelerated(model, small, x)["y"]) < 0.02


@slow
def test_a_pruned_model_from_mnns_tools_stays_sparse(tmp_path):
    def body(g, x):
        weight = np.asarray(mj.prune(g.normal(32, 32, 3, 3), 0.8, layout="OIHW", block_oc=4))
        return g.Conv(g.Relu(g.conv(x, 32, 3, 1, 1)), weight, g.normal(32), kernel_shape=[3, 3])

    in_int8 = quantize(network(tmp_path, body))
    flags = ("--weightQuantBits", "8", "--weightQuantAsymmetric=0", "--detectSparseSpeedUp")
    for path, bound in ((in_int8, 2e-3), (convert(tmp_path / "float.onnx", *flags, name="weights"), 1e-5)):
        model, params = mj.import_model(path)
        (sparse,) = (value for value in params.values() if isinstance(value, mj.SparseResource))
        assert (sparse.bits, sparse.block_oc) == (8, 4)
        mj.export_model(again := tmp_path / "again.mnn", model, params)
        assert count_resources(mj.import_model(again)[1], mj.SparseResource) == 1
        assert relative_error(accelerated(model, params)["y"], run_mnn(again, {"x": X}, ["y"])["y"]) < bound
        assert layers_from_bytes_to_bytes(model, params) == (2 if path == in_int8 else 0)


@slow
def test_damage_gives_a_value_error_or_a_result(tmp_path):
    *_, path = exported(
        network(tmp_path, lambda g, x: g.conv(g.Relu(g.conv(x, 2, 3, 1, 1)), 2, 2, 1, 1)),
        mj.Int8(inputs="grid"),
    )
    refused = 0
    for mutant in mutations(path.read_bytes(), 200):
        path.write_bytes(mutant)
        try:
            model, params = mj.import_model(path)
            if len(model.inputs) == 1:
                jax.eval_shape(model.apply, params, X)
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
    assert 0 < refused < 200

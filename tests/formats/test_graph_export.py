"""MNN and ONNX Runtime hold the very weights that `export_model` is given."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import mnnjax as mj
from support.file_checks import assert_close, normal
from support.graphs import Builder, convert, text_model, vision_model
from support.runtimes import run_mnn, run_ort
from support.writers import MnnGraph, mnn_conv

slow = pytest.mark.slow

SCHEMES = [
    mj.Quant(4, method="minmax"),
    mj.Quant(4, symmetric=True, block_size=32, method="minmax"),
    pytest.param(mj.Quant(4, block_size=16, method="minmax"), marks=slow),
    pytest.param(mj.Quant(2, block_size=None, method="minmax"), marks=slow),
    pytest.param(mj.Quant(3, block_size=32, scale_dtype=jnp.float32, method="minmax"), marks=slow),
    pytest.param(mj.Quant(5, symmetric=True, method="search"), marks=slow),
    pytest.param(mj.Quant(8), marks=slow),
    pytest.param(mj.Quant(8, symmetric=True, block_size=None), marks=slow),
    pytest.param(mj.Dense(storage_dtype=jnp.float16), marks=slow),
    pytest.param(mj.Strassen(), marks=slow),
]


def one_layer(path, weight):
    """A model that is one product, without a bias. For the rows of an identity, it gives its weight."""
    outputs, inputs = weight.shape
    if path.suffix == ".onnx":
        g = Builder()
        g.save(path, {"y": g.MatMul(g.input("x", np.eye(inputs, dtype="f")), g.constant(weight.T, "w"))})
    else:
        g, fields = MnnGraph(), {1: weight, 2: np.zeros(outputs, "f")}
        conv = mnn_conv((outputs, inputs, 1, 1), fields, {11: inputs})
        g.op("Convolution", [g.input("x", (inputs, inputs, 1, 1), layout=2)], 9, conv, name="w")
        g.save(path)
    return *mj.import_model(path), np.eye(inputs, dtype="f").reshape(
        -1, inputs, *[1, 1] * (path.suffix == ".mnn")
    )


def run(path, model, inputs, **options):
    is_onnx = path.suffix == ".onnx"
    (y,) = (run_ort(path, inputs) if is_onnx else run_mnn(path, inputs, model.outputs, **options)).values()
    return y


@pytest.mark.parametrize("suffix", [".onnx", ".mnn"])
@pytest.mark.filterwarnings("error::UserWarning", "ignore:.*wrecks the model")  # as 2 bits do
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_weights_are_exact_and_as_small(tmp_path, suffix, scheme):
    path = tmp_path / f"a{suffix}"
    model, params, x = one_layer(path, normal(48, 1056) * np.logspace(-3, 0, 48, dtype="f")[:, None])
    small = mj.compress(model.apply, params, x, scheme=scheme)
    mj.export_model(path, model, small)
    weight = np.asarray(mj.unpack(small["w"], layout="IO"))
    np.testing.assert_array_equal(
        run(path, model, {"x": x[::7]} if suffix == ".mnn" else {"x": x}).reshape(-1, 48),
        weight[::7] if suffix == ".mnn" else weight,
    )
    spare_bits = -getattr(scheme, "bits", 0) % 4 if suffix == ".onnx" else 0  # whose codes take 4 or 8
    assert path.stat().st_size < 1.1 * (small["w"].nbytes + weight.size * spare_bits / 8) + 1500
    if isinstance(scheme, mj.Quant):
        for again in (
            mj.import_model(path)[1]["w"],
            *(each.resource for each in mj.import_weights(path).values()),
        ):
            np.testing.assert_array_equal(mj.unpack(again, layout="IO"), weight)


@slow
@pytest.mark.parametrize("make", [vision_model, text_model])
@pytest.mark.parametrize(
    ("suffix", "scheme"),
    [
        *(
            (suffix, mj.Quant(4, symmetric=each, method="minmax"))
            for suffix in (".onnx", ".mnn")
            for each in (False, True)
        ),
        (".onnx", mj.Quant(8, block_size=24)),
        (".onnx", mj.Dense(storage_dtype=jnp.bfloat16)),
        (".mnn", mj.Sparse(0.75)),
    ],
    ids=str,
)
def test_whole_models_agree(tmp_path, make, suffix, scheme):
    source, inputs = (
        make(tmp_path / "a.onnx", save_as_external_data=True)
        if make is vision_model
        else make(tmp_path / "a.onnx")
    )
    model, params = mj.import_model(source if suffix == ".onnx" else convert(source, "--saveExternalData"))
    params = jax.tree.map(lambda each: np.asarray(each) * np.float32(1.01), params)  # as after fine-tuning
    chosen = scheme if suffix == ".onnx" else model.exportable(scheme)
    small = mj.compress(model.apply, params, *map(inputs.get, model.inputs), scheme=chosen)
    (tmp_path / "elsewhere").mkdir()
    mj.export_model(path := tmp_path / "elsewhere" / f"small{suffix}", model, small)
    want = jax.jit(model.apply)(small, **inputs)["y"]
    assert_close(run(path, model, inputs), want, 1e-4)
    if suffix == ".onnx":
        onnx.checker.check_model(path)
    else:  # its integer kernels, which round their inputs
        assert_close(run(path, model, inputs, low_memory=True), want, 3e-2)


@slow
@pytest.mark.parametrize("opset", [9, 21])
def test_unusual_layers_in_onnx(tmp_path, opset):
    g = Builder(opset)
    x, tied = g.input("x", g.normal(1, 6, 5, 5, scale=1)), g.constant(g.normal(7, 5), "tied")
    outputs = {
        "odd": g.conv(x, 5, 6, 1, 3),
        "depthwise": g.conv(x, 6, 1, 3, 3, group=6),
        "groups": g.conv(g.Reshape(x, [1, 6, 25]), 9, 2, 3, group=3),
        "transposed": g.ConvTranspose(x, g.normal(6, 3, 2, 2), strides=[2, 2]),
        "tied head": g.MatMul(g.Gather(tied, [1, 6]), g.Transpose(tied)),
        "halves": g.Cast(g.MatMul(g.Cast(x, to=10), np.float16(g.normal(5, 4))), to=1),
    }
    model, params = mj.import_model(g.save(path := tmp_path / "a.onnx", outputs))
    small = mj.compress(
        model.apply, params, g.inputs["x"], scheme=lambda layer: mj.Quant(4, block_size=4, method="minmax")
    )
    assert sum(isinstance(each, mj.QuantResource) for each in small.values()) == len(outputs)
    mj.export_model(path, model, small)
    assert {each.domain: each.version for each in onnx.load(path).opset_import} == {"": opset}
    got = jax.jit(model.apply)(small, **g.inputs)
    for name, want in run_ort(path, g.inputs).items():
        assert_close(got[name], want, 2e-3 if name == "halves" else 1e-4)


@slow
def test_grouped_layers_in_mnn(tmp_path):
    g = Builder()
    x = g.input("x", g.normal(1, 64, 5, 5, scale=1))
    y = g.conv(g.conv(x, 64, 1, 3, 3, group=64), 10, 32, 3, 3, group=2)
    model, params = mj.import_model(
        path := convert(g.save(tmp_path / "a.onnx", {"y": y}), "--groupConvNative")
    )
    small = mj.compress(
        model.apply, params, g.inputs["x"], scheme=lambda layer: mj.Quant(4, block_size=16, method="minmax")
    )
    mj.export_model(path, model, small)
    assert_close(run(path, model, g.inputs), jax.jit(model.apply)(small, **g.inputs)["y"], 1e-4)
    with pytest.raises(ValueError, match="sparse kernels take no groups"):
        mj.export_model(path, model, mj.compress(model.apply, params, g.inputs["x"], scheme=mj.Sparse(0.5)))


@pytest.mark.parametrize(
    ("block_oc", "sparsity"),
    [(4, 0.75), *(pytest.param(*each, marks=slow) for each in [(1, 0.9), (2, 0.9), (8, 0.6), (4, 1)])],
)
def test_mnn_takes_its_sparse_kernels(tmp_path, block_oc, sparsity):
    """A dense kernel would multiply the NaN by its zeros."""
    weight = normal(35, 64) * (np.arange(64) != 5)
    model, params, x = one_layer(path := tmp_path / "a.mnn", weight)
    small = mj.compress(model.apply, params, x, scheme=mj.Sparse(sparsity, block_oc=block_oc))
    mj.export_model(path, model, small)
    x[:, 5] = np.nan
    np.testing.assert_array_equal(run(path, model, {"x": x})[..., 0, 0], mj.unpack(small["w"], layout="IO"))
    np.testing.assert_array_equal(mj.unpack(mj.import_model(path)[1]["w"]), mj.unpack(small["w"]))


@pytest.mark.parametrize(
    ("kernel", "image", "block_oc", "sparsity"),
    [(3, 8, 4, 0.7), (1, 1, 4, 0.8), (1, 8, 1, 0.7), (3, 8, 4, 0.3)],
)
def test_mnn_keeps_its_dense_kernels_where_they_are_faster(tmp_path, kernel, image, block_oc, sparsity):
    """Only a dense kernel multiplies the NaN by its zeros."""
    g, weight = MnnGraph(), normal(32, 64, kernel, kernel) * (np.arange(64) != 5)[:, None, None]
    conv = mnn_conv(weight.shape, {1: weight, 2: np.zeros(32, "f")}, {11: 64})
    g.op("Convolution", [g.input("x", (x := normal(1, 64, image, image)).shape, layout=2)], 9, conv, name="w")
    model, params = mj.import_model(source := g.save(tmp_path / "a.mnn"))
    small = mj.compress(model.apply, params, x, scheme=mj.Sparse(sparsity, block_oc=block_oc))
    mj.export_model(path := tmp_path / "b.mnn", model, small)
    bent = model.exportable(mj.Sparse(sparsity, block_oc=block_oc))
    mj.export_model(halves := tmp_path / "c.mnn", model, mj.compress(model.apply, params, x, scheme=bent))
    assert halves.stat().st_size < 0.55 * source.stat().st_size
    want = model.apply(small, x)["w"]
    assert_close(run(path, model, {"x": x}), want, 1e-5)
    x[:, 5] = np.nan
    assert not np.isclose(run(path, model, {"x": x}), np.nan_to_num(want), atol=1e-3).any()


@pytest.mark.parametrize(("release", "dtype"), [("3.6.0", "float16"), ("3.5.0", "float32"), ("", "float32")])
def test_float16_scales_go_only_to_releases_of_mnn_that_read_them(tmp_path, release, dtype):
    g, weight = MnnGraph(), normal(32, 128, 1, 1)
    conv = mnn_conv(weight.shape, {1: weight, 2: np.zeros(32, "f")}, {11: 128})
    g.op("Convolution", [g.input("x", (1, 128, 1, 1), layout=2)], 9, conv, name="w")
    model, params = mj.import_model(path := g.save(tmp_path / "a.mnn", release))
    mj.export_model(path, model, params | {"w": mj.pack_quant(weight, layout="OIHW", bits=4)})
    record = mj.import_model(path)[0]._ops[1]["main"]["quanParameter"]
    assert ("alphaFp16" in record, "alpha" in record) == (dtype == "float16", dtype == "float32")


@pytest.mark.parametrize(
    ("suffix", "scheme", "way_out"),
    [(".onnx", mj.Sparse(0.5), "Use Quant"), (".mnn", mj.Quant(4), r"Use Quant\(4, block_size=None\)")],
)
def test_what_a_format_cannot_hold_is_refused_by_layer(tmp_path, suffix, scheme, way_out):
    model, params, x = one_layer(path := tmp_path / f"a{suffix}", normal(16, 72))
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"'w': .*{way_out}"):
        mj.export_model(path, model, mj.compress(model.apply, params, x, scheme=scheme))
    with pytest.raises(ValueError, match=f"must end in {suffix}"):
        mj.export_model(tmp_path / "a.gguf", model, params)
    assert path.read_bytes() == before
    mj.export_model(path, model, mj.compress(model.apply, params, x, scheme=model.exportable(mj.Quant(4))))
    assert isinstance(mj.import_model(path)[1]["w"], mj.QuantResource)


@pytest.mark.parametrize("suffix", [".onnx", ".mnn"])
def test_a_failure_leaves_the_old_file(tmp_path, suffix, monkeypatch):
    model, params, _ = one_layer(source := tmp_path / f"a{suffix}", normal(16, 72))
    (path := tmp_path / f"b{suffix}").write_bytes(b"old")
    monkeypatch.setattr("mnnjax._formats.graph.model.LARGEST_FILE", 1000)
    with pytest.raises(ValueError, match="would pass 2 GB"):
        mj.export_model(path, model, params)
    os.utime(source, ns=(0, 0))
    with pytest.raises(ValueError, match="changed since it was imported"):
        mj.export_model(path, model, params)
    assert path.read_bytes() == b"old" and sorted(tmp_path.iterdir()) == [source, path]

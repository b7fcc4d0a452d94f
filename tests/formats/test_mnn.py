import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from support.file_checks import assert_close, assert_reasons, normal, only_layer, quietly, skipped
from support.paths import MNN_CASES
from support.writers import bit_stream, mnn_buffer, mnn_conv, mnn_op, write_mnn

CASES = json.loads((MNN_CASES / "cases.json").read_text())["cases"]


@pytest.fixture
def write(tmp_path):
    def write(shape, fields, common=(), kind=12):
        return write_mnn(tmp_path / "model.mnn", [mnn_op("layer", mnn_conv(shape, fields, common), kind)])

    return write


def oihw_codes(resource):
    return mj.canonical(resource)["codes"].swapaxes(1, 2).reshape(resource.shape)


@pytest.mark.parametrize("backend", ["reference", "opencl"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reproduces_mnn(case, backend):
    layer, arrays = only_layer(MNN_CASES / case["model"]), np.load(MNN_CASES / case["arrays"])
    launches = opencl_ffi.stats().launches

    y = mj.conv(arrays["input"], layer.resource, data_format="NCHW", backend=backend, **layer.options)

    assert_close(y, arrays["output"])
    assert (opencl_ffi.stats().launches > launches) == (backend == "opencl")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_keeps_the_encoding(case):
    resource, flags = only_layer(MNN_CASES / case["model"]).resource, case["flags"]
    if "--weightQuantBits" in flags:
        assert resource.bits == int(flags[flags.index("--weightQuantBits") + 1])
        assert resource.symmetric == ("--weightQuantAsymmetric=0" in flags)
        assert resource.scale.dtype == (np.float16 if "--weightQuantScaleBit" in flags else np.float32)
    else:
        assert getattr(resource, "block_oc", None) == case["sparse_block_oc"]
        if "--fp16" not in flags:
            np.testing.assert_array_equal(mj.unpack(resource), np.load(MNN_CASES / case["arrays"])["weight"])


def test_worked_example(write):
    buffer = bytes.fromhex("020100040010f8f9fafbfcfdfeff0001020304050607048f")
    quan = {0: buffer, 1: np.float32([-1, 0.2]), 2: 1, 4: 1.0, 8: -8, 9: 1}
    arrays = mj.canonical(only_layer(write((1, 4, 1, 1), {3: quan})).resource)
    assert arrays["codes"].ravel().tolist() == [-8, -4, 0, 7]
    assert (arrays["scale"].item(), arrays["offset"].item()) == (np.float32(0.2), np.float32(0.6))


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("lowest", ["minimum", "offset", "symmetric"])
def test_every_width_arrives_exactly(write, monkeypatch, bits, lowest):
    monkeypatch.setattr("mnnjax._formats.checked_file.CHUNK", 100)  # so that chunks start inside bytes
    shape, half = (7, 6, 1, 3), 2 ** (bits - 1)
    codes = np.random.default_rng(bits).integers(-half, half, shape)
    first, scale = normal(2, 7, 2)
    quan = {0: mnn_buffer(codes, range(-half, half)), 2: 1, 4: 1.0, 8: 1 if lowest == "offset" else -half}
    quan |= {1: scale} if lowest == "symmetric" else {1: np.stack([first, scale], -1), 9: 14}

    resource = only_layer(write(shape, {3: quan})).resource

    assert (resource.bits, resource.block_size) == (bits, 3)
    np.testing.assert_array_equal(oihw_codes(resource), codes)
    np.testing.assert_array_equal(mj.canonical(resource)["scale"], scale)
    offset = {"minimum": first + np.float32(half) * scale, "offset": first, "symmetric": 0}[lowest]
    np.testing.assert_array_equal(mj.canonical(resource)["offset"], offset)


def test_old_files_list_only_the_codes_in_use(write):
    codes = np.random.default_rng(0).choice([90, -3, 17], (2, 5, 1, 1))
    quan = {
        0: mnn_buffer(codes, [90, -3, 17], wide=True),
        1: np.float32([1, 2, 3, 4]),
        2: 1,
        4: 0.5,
        9: 2,
        11: True,
    }
    weight = mj.unpack(only_layer(write(codes.shape, {3: quan})).resource, layout="OI")
    np.testing.assert_array_equal(weight, ((codes[..., 0, 0] + 128) * [[2], [4]] + [[1], [3]]) / 2)


def test_raw_int8(write):
    codes = np.int8([[-128, 5], [127, 0]])
    legacy = {0: codes.tobytes(), 1: np.float32([1, 2, 3, 4]), 2: 4}
    weight = mj.unpack(only_layer(write((2, 2, 1, 1), {3: legacy})).resource, layout="OI")
    np.testing.assert_array_equal(weight, (codes + 128.0) * [[2], [4]] + [[1], [3]])

    symmetric = legacy | {1: np.float32([2, 4]), 4: 1.0}
    weight = mj.unpack(only_layer(write((2, 2, 1, 1), {3: symmetric})).resource, layout="OI")
    np.testing.assert_array_equal(weight, codes * np.float32([[2], [4]]))


@pytest.mark.parametrize("symmetric", [True, False])
def test_sparse_codes(write, monkeypatch, symmetric):
    monkeypatch.setattr("mnnjax._formats.checked_file.CHUNK", 200)
    monkeypatch.setattr("mnnjax._formats.mnn.weights._STEPS_AT_A_TIME", 24)
    rng, shape = np.random.default_rng(0), (9, 32, 3, 1)
    listed = np.cumsum(rng.integers(1, 8, 150))
    codes = np.full(shape, 0 if symmetric else -5)  # 0.0 is 2.5 steps above the minimum, which rounds up
    codes.ravel()[listed] = rng.integers(-8, 8, len(listed))
    quan = {0: mnn_buffer(codes, range(-8, 8), listed=listed, step_bits=3), 2: 2, 4: 1.0, 8: -8}
    quan |= {1: np.ones(18, np.float32)} if symmetric else {1: np.float32([-2.5, 1] * 18), 9: 18}
    np.testing.assert_array_equal(oihw_codes(only_layer(write(shape, {3: quan})).resource), codes)


@pytest.mark.parametrize(("stored", "block_oc"), [(1, 1), (3, 1), (4, 4), (16, 8)])
@pytest.mark.parametrize("groups", [1, 2])
def test_sparse_floats(write, stored, block_oc, groups):
    weight = normal(10, 3, 2, 2) * (normal(10, 3, 2, 2, seed=1) > 1)
    positions = np.flatnonzero(weight).astype(np.uint32)
    quan = {1: weight.ravel()[positions], 12: np.uint32(weight.size), 13: positions}
    sparse = {1: [{1: stored, 3: "sparseBlockOC"}]}
    resource = only_layer(write(weight.shape, {3: quan, 5: sparse}, {9: groups})).resource
    packed = mj.pack_sparse(weight, layout="OIHW", groups=groups, block_oc=block_oc)
    np.testing.assert_equal(mj.canonical(resource), mj.canonical(packed))


def test_a_sparse_layer_cannot_claim_any_size(write):
    quan = {1: np.float32([1]), 12: np.uint32(2**32 - 1), 13: np.uint32([0])}
    with pytest.raises(ValueError, match="claims 4294967295 weights from 8 bytes"):
        mj.import_weights(write((2**16 + 1, 1, 1, 1), {3: quan}))


@pytest.mark.parametrize(
    ("common", "expected"),
    [
        ({0: 1, 1: 2}, {"padding": ((2, 2), (1, 1))}),
        ({0: 9, 14: np.int32([1, 2, 3, 4])}, {"padding": ((1, 3), (2, 4))}),
        ({0: 1, 8: np.int8(1)}, {"padding": ((0, 0), (1, -1))}),
        ({4: 2, 5: 3, 6: 4, 7: 5}, {"stride": (3, 2), "dilation": (5, 4)}),
        ({12: True, 13: True}, {"activation": "relu6"}),
    ],
)
def test_options(write, common, expected):
    options = only_layer(write((2, 2, 3, 3), {1: normal(36)}, common)).options
    assert (
        options
        == {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1), "activation": None} | expected
    )


def test_fused_linear_subgraphs_and_repeated_names(tmp_path):
    weights = normal(4, 3, 2, 1, 1)
    (tmp_path / "llm.mnn.weight").write_bytes(b"pad" + weights[1].tobytes())
    convs = [mnn_conv((3, 2, 1, 1), {1: weight}) for weight in weights]
    convs[1] = mnn_conv((3, 2, 1, 1), {6: np.int64([3, 24, 0])})
    ops = [mnn_op("qk", {0: convs[:2]}, 307, 103), mnn_op("head", convs[2]), mnn_op("head", {}, 31, 21)]

    layers = mj.import_weights(write_mnn(tmp_path / "llm.mnn", ops, [[mnn_op("head", convs[3])]]))

    assert list(layers) == ["qk/0", "qk/1", "head", "head#2"]
    np.testing.assert_array_equal([mj.unpack(layer.resource) for layer in layers.values()], weights)


def test_a_tied_table_is_gathered_from_the_head():
    resource = only_layer(MNN_CASES / "q4_llm_layout.mnn").resource
    rows = mj.shared_gather(np.array([20, 0]), resource, backend="reference")
    assert_close(rows, np.asarray(mj.unpack(resource, layout="OI"))[[20, 0]], 1e-7)


def test_embedding_files(tmp_path):
    model, config = write_mnn(tmp_path / "llm.mnn", []), tmp_path / "llm_config.json"
    config.write_text(json.dumps({"hidden_size": 8}))
    assert "embeddings_bf16.bin" in skipped(model)["embeddings"]

    table = normal(5, 8).astype(jnp.bfloat16)
    (tmp_path / "embeddings_bf16.bin").write_bytes(table.tobytes())
    np.testing.assert_array_equal(mj.unpack(only_layer(model).resource), table.astype(np.float32))

    codes, pairs = np.random.default_rng(0).integers(-8, 8, (5, 2, 4)), normal(5, 2, 2).astype(np.float16)
    (tmp_path / "embeddings_int4.bin").write_bytes(bit_stream(codes + 8, 4) + pairs.tobytes())
    keys = ["weight_offset", "alpha_offset", "alpha_size", "quant_bit", "quant_block", "alpha_dtype"]
    for tie in ([0, 20, 40, 4, 4, 1], dict(zip(keys, [0, 20, 40, 4, 4, "fp16"], strict=True))):
        config.write_text(json.dumps({"hidden_size": 8, "tie_embeddings": tie}))
        assert_close(
            mj.unpack(only_layer(model).resource),
            (codes * pairs[..., 1:] + pairs[..., :1]).reshape(5, 8),
            1e-7,
        )

    for tie, key in [(["0", 20, 40, 4, 4], "weight_offset"), ([0, 20, 40, 4, 4, "bf16"], "alpha_dtype")]:
        config.write_text(json.dumps({"hidden_size": 8, "tie_embeddings": tie}))
        assert f"llm_config.json has tie_embeddings.{key}=" in skipped(model)["embeddings"]

    config.write_text(json.dumps({"hidden_size": 8, "tie_embeddings": [22, 42, 40, 4, 4]}))
    assert mj.import_weights(model) == {}


def test_constants_are_kept_as_arrays(tmp_path):
    ops = [mnn_op("table", {0: np.int32([3, 2]), 7: normal(3, 2)}, 11, 7)]
    np.testing.assert_equal(
        mj.import_weights(write_mnn(tmp_path / "a.mnn", ops)).arrays, {"table": normal(3, 2)}
    )


@pytest.mark.parametrize(
    ("fields", "common", "kind", "reason"),
    [
        ({1: normal(4)}, {}, 17, "Deconvolution"),
        ({}, {}, 12, "holds no weights"),
        ({3: {2: 1, 5: 0.5}}, {}, 12, "holds no weights"),
        ({3: {}, 4: {}}, {}, 513, "holds no weights"),
        ({4: {0: bytes(4), 2: normal(1)}}, {}, 513, "1 scales for 2 output channels"),
        ({3: {2: 9}}, {}, 12, "type 9"),
        ({1: normal(4)}, {4: 4, 8: np.int8(2)}, 12, "SAME padding is negative"),
        ({1: np.float32([1, 2, np.nan, 4])}, {}, 12, "output channel 1 is nan"),
        ({3: {0: bytes(4), 1: np.float32([1]), 2: 4, 4: 1.0}}, {}, 12, "do not follow the channels"),
    ],
)
def test_reports_what_it_cannot_hold(write, fields, common, kind, reason):
    assert reason in skipped(write((2, 2, 1, 1), fields, common, kind))["layer"]


@pytest.mark.parametrize(("kind", "shape"), [(513, (3, 2, 1, 2)), (515, (3, 1, 2, 2)), (12, (3, 2, 1, 2))])
@pytest.mark.parametrize(
    "form", ["coded", "raw", "in codes", "in codes, coded", "in codes, with zero points"]
)
def test_layers_for_int8_inputs(write, kind, shape, form):
    codes = np.random.default_rng(0).integers(-127, 128, shape, np.int8)
    scale, bias, steps = np.float32([0.5, 0.25, 2]), normal(3), np.int32([3, -70000, 5])
    quan = {0: mnn_buffer(codes, range(-128, 128)), 1: scale, 2: 1, 4: 1.0, 5: 0.1, 6: 0.2, 8: -127}
    fields = {
        "coded": {2: bias, 3: quan, 4: {5: 8}},
        "raw": {2: bias, 3: {1: scale, 5: 0.1, 6: 0.2}, 4: {0: codes}},
        "in codes": {4: {0: codes, 1: steps, 2: scale}},
        "in codes, coded": {3: {0: quan[0], 1: np.float32([1]), 2: 1}, 4: {1: steps, 2: scale}},
        "in codes, with zero points": {4: {0: codes, 1: steps, 2: scale, 6: np.int8(-3), 7: np.int8(9)}},
    }[form]
    if form.startswith("in codes"):
        bias = (steps - 3 * codes.sum((1, 2, 3))) * scale - 9 if "zero" in form else steps * scale

    layer = only_layer(write(shape, fields, {13: True}, kind))

    np.testing.assert_array_equal(oihw_codes(layer.resource), codes)
    np.testing.assert_array_equal(mj.unpack(layer.resource), codes * scale[:, None, None, None])
    np.testing.assert_array_equal(mj.canonical(layer.resource)["bias"], bias)
    assert layer.resource.spec.groups == (3 if kind == 515 else 1)
    assert layer.options["activation"] == ("relu" if form.startswith("in codes") else "relu6")


def test_weights_that_are_constants_of_the_graph(tmp_path):
    def constant(name, array):
        return mnn_op(name, {0: np.int32(array.shape), 7: array}, 11, 7)

    weight, kernel, bias = normal(3, 2), normal(2, 3, 1, 1), normal(2)
    graph = [  # each operator, with the positions of those that it reads
        (constant("w", weight), []),
        (constant("k", kernel), []),
        (constant("b", bias), []),
        (mnn_op("x", {}, 34, 21), []),
        (mnn_op("product", {}, 39, 25), [3, 0, 2]),
        (mnn_op("turned", {1: True}, 106, 73), [3, 0]),
        (mnn_op("table", {}, 31, 19), [0, 3]),
        (mnn_op("conv", mnn_conv(kernel.shape, {})), [3, 1, 2]),
        (mnn_op("attention", {}, 39, 25), [3, 3]),
        (mnn_op("left", {}, 39, 25), [0, 3]),
        (mnn_op("columns", {0: 1}, 31, 4), [0, 3]),
        (mnn_op("dynamic", mnn_conv(kernel.shape, {})), [3, 3]),
        (mnn_op("square", {}, 7, 6), [0, 0]),
        (mnn_op("computed", {}, 39, 25), [3, 12]),
    ]
    ops = [op | {0: np.int32(reads), 4: np.int32([index])} for index, (op, reads) in enumerate(graph)]
    path = write_mnn(tmp_path / "a.mnn", ops)

    expected = {"left": "left factor", "columns": "axis", "dynamic": "input of the", "computed": "computed"}
    assert_reasons(skipped(path), expected)
    layers = quietly(path)
    layouts = {name: layer.resource.layout for name, layer in layers.items()}
    assert layouts == {"product": "IO", "turned": "OI", "table": "OI", "conv": "OIHW"} and not layers.arrays
    for name, layer in layers.items():
        np.testing.assert_array_equal(mj.unpack(layer.resource), kernel if name == "conv" else weight)
        np.testing.assert_equal(
            mj.canonical(layer.resource).get("bias"), bias if name in ("product", "conv") else None
        )


def test_weight_file(tmp_path):
    model = tmp_path / "Modèle un.MNN"
    shutil.copy(MNN_CASES / "f32_external.mnn", model)
    with pytest.raises(FileNotFoundError, match=r"'Modèle un\.MNN\.weight' is missing"):
        mj.import_weights(model)

    data, weight_file = (
        (MNN_CASES / "f32_external.mnn.weight").read_bytes(),
        tmp_path / "Modèle un.MNN.WEIGHT",
    )
    weight_file.write_bytes(data[:-1])
    with pytest.raises(ValueError, match=r"WEIGHT: .*truncated"):
        mj.import_weights(model)

    weight_file.write_bytes(data)
    assert only_layer(str(model)).resource.shape == (7, 9, 3, 3)


def test_external_path_stays_beside_the_model(tmp_path):
    (tmp_path / "outside").write_bytes(bytes(16))
    (tmp_path / "model").mkdir()
    op = mnn_op("layer", mnn_conv((2, 2, 1, 1), {6: np.int64([0, 16, 0])})) | {7: "../outside"}
    with pytest.raises(ValueError, match="outside its folder"):
        mj.import_weights(write_mnn(tmp_path / "model" / "a.mnn", [op]))

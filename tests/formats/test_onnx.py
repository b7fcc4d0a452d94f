import sys

import jax.numpy as jnp
import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import pytest
from onnx.helper import make_node

import mnnjax as mj
from support.file_checks import assert_close, normal, only_layer, skipped
from support.writers import write_onnx

RNG = np.random.default_rng
INT64, FLOAT16 = onnx.TensorProto.INT64, onnx.TensorProto.FLOAT16


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr("mnnjax._formats.checked_file.CHUNK", 300)  # several chunks in a small layer
    monkeypatch.setattr("mnnjax._formats.contents.CHUNK", 300)
    return tmp_path / "model.onnx"


def run(path, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]


def assert_linear_matches(path, inputs):
    layer, x = only_layer(path), normal(3, inputs)
    assert_close(mj.linear(x, layer.resource, backend="reference", **layer.options), run(path, x))
    return layer.resource


def assert_conv_matches(path, x):
    layer, data_format = only_layer(path), "NCHW" if x.ndim == 4 else "NCW"
    assert_close(
        mj.conv(x, layer.resource, data_format=data_format, backend="reference", **layer.options),
        run(path, x),
    )


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((37, 6, 3, 2), {}),
        ((4, 3, 3, 3), {"group": 2, "pads": [0, 1, 2, 3], "strides": [2, 1], "dilations": [1, 2]}),
        ((4, 6, 3, 2), {"auto_pad": "SAME_UPPER", "strides": [2, 3]}),
        ((4, 6, 2, 4), {"auto_pad": "SAME_UPPER"}),
        ((4, 6, 2, 4), {"auto_pad": "SAME_LOWER"}),
        ((4, 6, 3, 3), {"auto_pad": "VALID"}),
        ((6, 1, 5), {"group": 6, "pads": [4, 0]}),
    ],
)
def test_conv(path, shape, attributes):
    write_onnx(
        path,
        [make_node("Conv", ["x", "w", "b"], ["y"], **attributes)],
        {"w": normal(*shape), "b": normal(shape[0])},
    )
    assert_conv_matches(path, normal(2, 6, *(8, 9)[: len(shape) - 2]))


@pytest.mark.parametrize("bias", [(), (1, 37), (37,)])
@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm(path, transposed, bias):
    constants = {"w": normal(37, 21) if transposed else normal(21, 37), "b": normal(*bias)}
    write_onnx(path, [make_node("Gemm", ["x", "w", "b"], ["y"], transB=transposed)], constants)
    assert_linear_matches(path, 21)


@pytest.mark.parametrize("size", [3, 40], ids=["parsed", "left in the file"])
@pytest.mark.parametrize("form", ["raw", "float_data", "constant node", "external", "float16 transposed"])
def test_matmul_weights_in_every_form(path, form, size):
    weight, nodes, options = normal(size, 37), [make_node("MatMul", ["x", "w"], ["y"])], {}
    constants = {"w": weight}
    if form == "float_data":
        constants = {"w": onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, weight.shape, weight.ravel())}
    elif form == "constant node":
        nodes, constants = (
            [make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(weight)), *nodes],
            {},
        )
    elif form == "external":
        options = {"save_as_external_data": True, "location": "données 1.bin", "size_threshold": 0}
        constants = {"unused": normal(5)} | constants
    elif form == "float16 transposed":
        constants = {"h": onnx.helper.make_tensor("h", FLOAT16, weight.T.shape, weight.T.ravel())}
        nodes = [make_node("Cast", ["h"], ["t"], to=1), make_node("Transpose", ["t"], ["w"]), *nodes]
    assert_linear_matches(write_onnx(path, nodes, constants, **options), size)


@pytest.mark.parametrize("zero", ["absent", "packed", "float", "flat"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_matmul_nbits(path, bits, zero):
    inputs, outputs, block, blocks = 72, 19, 32, 3  # a padded last block, and an odd number of zero points
    data = RNG(0).integers(0, 256, (outputs, blocks, block * bits // 8), np.uint8)
    constants = {"w": data, "s": normal(outputs, blocks), "b": normal(outputs)}
    if zero == "float":
        constants["z"] = normal(outputs, blocks, seed=1) + 2
    elif zero != "absent":
        constants["z"] = RNG(1).integers(0, 256, (outputs, -(-blocks * bits // 8)), np.uint8)
    if zero == "flat":
        constants |= {"s": constants["s"].ravel(), "z": constants["z"].ravel()}
    names = ["x", "w", "s", "z" if "z" in constants else "", "", "b"]
    node = make_node(
        "MatMulNBits", names, ["y"], domain="com.microsoft", K=inputs, N=outputs, bits=bits, block_size=block
    )
    write_onnx(path, [node], constants)

    if (zero, bits) == ("float", 8):  # ONNX Runtime has no kernel for this
        want = (data - constants["z"][..., None]) * constants["s"][..., None]
        assert_close(
            mj.unpack(only_layer(path).resource, layout="OI"), want.reshape(outputs, -1)[:, :inputs], 1e-6
        )
        return
    resource = assert_linear_matches(path, inputs)
    assert (resource.bits, resource.block_size, resource.symmetric) == (bits, block, zero == "absent")
    np.testing.assert_array_equal(mj.canonical(resource)["scale"], normal(outputs, blocks))


@pytest.mark.parametrize("has_zero", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits"), [(jnp.int4, 4), (jnp.uint4, 4), (np.uint8, 4), (np.uint8, 8), (np.uint8, 2)]
)
def test_gather_block_quantized(path, dtype, bits, has_zero):
    limits, is_bytes = jnp.iinfo(dtype), dtype == np.uint8
    widths = (40 * bits // 8, -(-3 * bits // 8)) if is_bytes else (41, 3)
    codes, zero = (RNG(0).integers(limits.min, limits.max + 1, (19, width)).astype(dtype) for width in widths)
    constants = {"w": codes, "s": normal(19, 3)} | ({"z": zero} if has_zero else {})
    names = ["w", "x", *list(constants)[1:]]
    node = make_node("GatherBlockQuantized", names, ["y"], domain="com.microsoft", block_size=16, bits=bits)
    ids = np.arange(-1, 19)

    resource = only_layer(write_onnx(path, [node], constants, INT64)).resource

    assert_close(mj.shared_gather(ids, resource, backend="reference"), run(path, ids), 1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, jnp.int4, jnp.uint4])
@pytest.mark.parametrize(
    ("scales", "attributes"),
    [((), {}), ((19,), {"axis": 1}), ((40,), {"axis": 0}), ((3, 19), {"axis": 0, "block_size": 16})],
)
def test_dequantize_linear_before_matmul(path, dtype, scales, attributes):
    limits = jnp.iinfo(dtype)
    codes, zero = (
        RNG(0).integers(limits.min, limits.max + 1, shape).astype(dtype) for shape in [(40, 19), scales]
    )
    nodes = [
        make_node("DequantizeLinear", ["q", "s", "z"], ["w"], **attributes),
        make_node("MatMul", ["x", "w"], ["y"]),
    ]
    write_onnx(path, nodes, {"q": codes, "s": normal(*scales), "z": np.asarray(zero)})
    assert assert_linear_matches(path, 40).bits == limits.bits
    assert not mj.import_weights(path).arrays


def test_dequantize_linear_before_conv(path):
    nodes = [
        make_node("DequantizeLinear", ["q", "s"], ["w"], axis=0),
        make_node("DequantizeLinear", ["c", "s"], ["b"], axis=0),
        make_node("Conv", ["x", "w", "b"], ["y"]),
    ]
    codes = RNG(0).integers(-128, 128, (5, 3, 3, 2), np.int8)
    write_onnx(path, nodes, {"q": codes, "s": normal(5), "c": np.int32([1, -700, 3, 400, 5])})
    assert_conv_matches(path, normal(1, 3, 5, 5))
    assert only_layer(path).resource.symmetric


def test_subgraphs_shared_weights_and_other_constants(path):
    branch = onnx.helper.make_graph([make_node("MatMul", ["a", "w"], ["b"], "inner")], "branch", [], [])
    nodes = [
        make_node("Gather", ["table", "x"], ["e"]),
        make_node("Add", ["e", "positions"], ["p"]),
        make_node("MatMul", ["p", "w"], ["a"], "outer"),
        make_node("MatMul", ["a", "a"], ["scores"]),
        make_node("If", ["c"], ["y"], then_branch=branch),
    ]
    layers = mj.import_weights(
        write_onnx(path, nodes, {"table": normal(9, 4), "positions": normal(2, 4), "w": normal(4, 4)})
    )
    assert list(layers) == ["table", "outer", "inner"]
    assert layers["outer"].resource is layers["inner"].resource
    assert layers["table"].resource.layout == "OI"
    np.testing.assert_equal(layers.arrays, {"positions": normal(2, 4)})


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "reason"),
    [
        ("ConvTranspose", ["x", "kernel"], {}, "ConvTranspose"),
        ("Conv", ["x", "kernel"], {"domain": "com.microsoft.nchwc"}, "Conv node"),
        ("Conv", ["x", "volume"], {}, "3 spatial axes"),
        ("Conv", ["x", "kernel", "x"], {}, "bias is computed"),
        ("Conv", ["x", "kernel"], {"auto_pad": "SAME_LOWER", "strides": [2, 2]}, "SAME_LOWER"),
        ("Gemm", ["x", "matrix"], {"alpha": 0.5}, "alpha=0.5"),
        ("Gemm", ["x", "matrix"], {"transA": 1}, "transA=1"),
        ("Gemm", ["x", "matrix", "matrix"], {}, "bias of shape (2, 2)"),
        ("MatMul", ["matrix", "x"], {}, "MatMul node"),
        ("MatMul", ["x", "kernel"], {}, "not a matrix"),
        ("MatMul", ["x", "fp8"], {}, "FLOAT8E4M3FN"),
        ("MatMulBnb4", ["x", "flat"], {"domain": "com.microsoft"}, "NF4"),
        (
            "MatMulNBits",
            ["x", "flat", "matrix", "", "order"],
            {"domain": "com.microsoft", "K": 32, "N": 2, "block_size": 16},
            "g_idx",
        ),
    ],
)
def test_reports_what_it_cannot_hold(path, kind, inputs, attributes, reason):
    constants = {
        "matrix": normal(2, 2),
        "kernel": normal(2, 2, 3, 3),
        "volume": normal(2, 2, 3, 3, 3),
        "fp8": normal(2, 2).astype(jnp.float8_e4m3fn),
        "flat": np.zeros(32, np.uint8),
        "order": np.int32([0, 1] * 16),
    }
    assert (
        reason
        in skipped(write_onnx(path, [make_node(kind, inputs, ["y"], "node", **attributes)], constants))[
            "node"
        ]
    )


def test_no_layer_goes_unreported(path):
    nodes = [
        make_node("Mul", ["w", "mask"], ["pruned"]),
        make_node("Transpose", ["pruned"], ["turned"]),
        make_node("MatMul", ["x", "turned"], ["a"], "masked"),
        make_node("Gather", ["pruned", "x"], ["rows"], "masked table"),
        make_node("Shape", ["w"], ["shape"]),
        make_node("Gather", ["shape", "x"], ["size"], "one size"),
        make_node("MatMul", ["a", "a"], ["b"], "attention"),
        make_node("Conv", ["b", "x"], ["c"], "no weight"),
        make_node("MatMulInteger", ["c", "column"], ["y"], "one output"),
    ]
    constants = {"w": normal(2, 2), "mask": normal(2, 2), "column": np.ones((2, 1), np.int8)}
    reasons = skipped(write_onnx(path, nodes, constants))
    assert list(reasons) == ["masked", "masked table", "no weight", "one output"]
    assert "constant folding" in reasons["masked"]


def test_layers_inside_a_function_are_read(path):
    model = onnx.load(write_onnx(path, [make_node("Block", ["x"], ["y"], domain="com.microsoft")], {}))
    body = [
        make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(normal(4, 3))),
        make_node("MatMul", ["x", "w"], ["y"]),
    ]
    model.functions.append(
        onnx.helper.make_function("com.microsoft", "Block", ["x"], ["y"], body, model.opset_import)
    )
    onnx.save(model, path)
    assert_linear_matches(path, 4)


def test_external_data_is_read_only_from_beside_the_model(tmp_path):
    (tmp_path / "outside").write_bytes(normal(2, 2).tobytes())
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "link").symlink_to(tmp_path / "outside")
    for location in ("../outside", str(tmp_path / "outside"), "link", "absent"):
        tensor = onnx.TensorProto(
            name="w",
            dims=[2, 2],
            data_type=1,
            data_location=1,
            external_data=[{"key": "location", "value": location}],
        )
        write_onnx(folder / "a.onnx", [make_node("MatMul", ["x", "w"], ["y"])], {"w": tensor})
        with pytest.raises(ValueError, match="is missing" if location == "absent" else "outside its folder"):
            mj.import_weights(folder / "a.onnx")


def test_a_missing_extra_is_named(path, monkeypatch):
    write_onnx(path, [], {})
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"mnnjax\[formats\]"):
        mj.import_weights(path)

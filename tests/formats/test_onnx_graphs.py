"""Whole ONNX graphs against ONNX Runtime, under JAX's transformations, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import mnnjax as mj
from support.file_checks import assert_close, normal
from support.graphs import Builder, text_model, vision_model
from support.runtimes import run_ort
from support.writers import write_onnx

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    path, inputs = vision_model(tmp_path_factory.mktemp("vision") / "a.onnx")
    return path, *mj.import_model(path), inputs["x"]


def test_sizes_follow_the_input(vision):
    path, model, params, _ = vision
    assert model.inputs == {"x": ((None, 3, None, None), jnp.float32)}
    assert model.outputs == ("y",) and params["stem"].shape == (32, 3, 3, 3)
    x = normal(3, 3, 8, 14)
    assert_close(jax.jit(model.apply)(params, x=x)["y"], run_ort(path, {"x": x})["y"])


def test_an_image_is_transposed_once_and_its_steps_fuse(vision):
    _, model, params, x = vision
    equations = jax.make_jaxpr(model.apply)(params, x).eqns
    images = [eqn.invars[0].aval.shape for eqn in equations if eqn.primitive.name == "transpose"]
    assert [shape for shape in images if len(shape) == 4 and shape[0] == 2 and shape[2] > 1] == [x.shape]
    rows = mj.summary(
        model.apply, mj.compress(model.apply, params, x, scheme=mj.Quant(4, method="minmax")), x
    )
    assert rows["block"].reason == "conv + scale + bias + residual + relu"
    assert rows["head"].reason == "linear + bias"


@slow
def test_vmap_and_grad(vision):
    path, model, params, x = vision
    want = run_ort(path, {"x": x})["y"]
    assert_close(jax.jit(jax.vmap(model.apply, (None, 0)))(params, x[:, None])["y"][:, 0], want)
    slopes = jax.jit(jax.grad(lambda params: model.apply(params, x)["y"].sum()))(params)
    moved = params | {"head": params["head"] + 1}  # in which the result is linear
    assert np.isclose(slopes["head"].sum(), (jax.jit(model.apply)(moved, x)["y"] - want).sum(), rtol=1e-4)
    assert all(np.abs(slope).max() > 0 for slope in slopes.values())


@slow
def test_a_text_model_is_accelerated_and_explored(tmp_path, kernels_ran):
    from mnnjax import explore

    path, inputs = text_model(tmp_path / "a.onnx")
    (model, params), given = mj.import_model(path), tuple(inputs.values())
    small = mj.compress(model.apply, params, *given, scheme=mj.Dense())
    assert_close(jax.jit(mj.accelerate(model.apply))(small, *given)["y"], run_ort(path, inputs)["y"])
    rows = mj.summary(model.apply, small, *given)
    assert rows["up"].reason == "linear + bias + gelu" and "merged" in rows["query"].reason
    assert "attention" in str(rows)
    small = mj.compress(model.apply, params, *given, scheme=mj.Quant(8))
    assert 30 < explore.compare(model.apply, params, small, [given], logits=False).snr_db < 80


def quantized(source, inputs, way):
    from onnxruntime import quantization

    path = source.with_name("small.onnx")
    if way == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    elif way == "nbits":
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(
            onnx.load(source), block_size=32, op_types_to_quantize=("MatMul", "Gather")
        )
        quantizer.process()
        onnx.save(quantizer.model.model, path)
    else:
        batches = iter([inputs])
        reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
        # Seven bits, since without VNNI its sums of 8-bit products saturate.
        options = {
            "per_channel": True,
            "reduce_range": True,
            "activation_type": quantization.QuantType.QUInt8,
        }
        quantization.quantize_static(
            source, path, reader, quantization.QuantFormat.from_string(way), **options
        )
    return path


@slow
@pytest.mark.parametrize(
    ("make", "way"),
    [
        *((make, way) for make in (vision_model, text_model) for way in ("dynamic", "QDQ", "QOperator")),
        (text_model, "nbits"),
    ],
)
def test_what_onnx_runtimes_quantizers_write(tmp_path, make, way):
    source, inputs = make(tmp_path / "a.onnx", **({"opset": 21} if way == "nbits" else {}))
    model, params = mj.import_model(path := quantized(source, inputs, way))
    weights = ["stem", "block", "depthwise", "wide"] if make is vision_model else ["table", "query", "down"]
    assert all(isinstance(params[name], mj.QuantResource) for name in weights)
    got, want = (
        jax.jit(mj.accelerate(model.apply, backend="reference"))(params, **inputs)["y"],
        run_ort(path, inputs, optimize=False)["y"],
    )
    # An activation near a tie may round the other way, so measure against what quantizing costs.
    loss = np.linalg.norm(want - run_ort(source, inputs)["y"])
    assert np.linalg.norm(got - want) < (1e-4 if way == "nbits" else 0.2) * loss
    mj.export_model(source, model, params)
    np.testing.assert_array_equal(run_ort(source, inputs, optimize=False)["y"], want)
    with pytest.raises(ValueError, match="quantized already"):
        mj.export_model(source, model, mj.decompress(params))


@slow
def test_onnx_runtimes_own_operators_and_older_sets(tmp_path):
    g = Builder(opset=9)
    x, own = g.input("x", g.normal(2, 4, 6, 8, scale=1)), {"domain": "com.microsoft"}
    image = g.conv(x, 4, 4, 1, 1)
    codes, grid = g.QuantizeLinear(image, 0.02, np.uint8(128), **own), (0.02, np.uint8(128))
    rounded = {
        "sigmoid": g.QLinearSigmoid(codes, *grid, 0.004, np.uint8(0), **own),
        "pool": g.QLinearAveragePool(codes, *grid, 0.013, np.uint8(99), kernel_shape=[2, 3], **own),
        "where": g.QLinearWhere(
            g.Less(x, 0.0), codes, *grid, codes, 0.01, np.uint8(9), 0.023, np.uint8(99), **own
        ),
    }
    weight = g.rng.integers(0, 255, (8, 5), "u1")
    outputs = {
        **{name: getattr(g, name)(image, **own) for name in ("Gelu", "QuickGelu")},
        **{name: getattr(g, name)(image, g.normal(8, scale=1), **own) for name in ("BiasGelu", "FastGelu")},
        **{name: g.Cast(value, to=onnx.TensorProto.FLOAT) for name, value in rounded.items()},
        "dynamic": g.DynamicQuantizeMatMul(x, weight, 0.01, np.uint8(120), g.normal(5), **own),
        "to float": g.MatMulIntegerToFloat(codes, weight, 0.02, 0.01, np.uint8(128), np.uint8(120), **own),
        "softmax": g.Softmax(image),
        "clip": g.Clip(image, min=-0.5),
        "pad": g.Pad(image, pads=[0, 1, 2, 0, 0, 0, -1, 3], value=1.5),
        "slice": g.Slice(image, starts=[1, -5], ends=[3, 2**62], axes=[1, 3]),
        "split": g.Split(image, split=[1, 3], axis=1, outputs=2)[1],
        "top": g.TopK(image, k=2, outputs=2)[0],
        "gather": g.Gather(image, [3, 0, 0], axis=1),
        "gather by an image": g.Gather(g.normal(4), g.Cast(g.Less(image, 0.0), to=onnx.TensorProto.INT64)),
        "mean": g.ReduceMean(image, axes=[1, 2], keepdims=0),
        "broadcast": g.Add(g.Mul(g.normal(6, 1), image), g.normal(3, 1, 1, 1, 1)),
        "lrn": g.LRN(image, size=3, alpha=0.5),
        **{mode: g.Upsample(image, [1.0, 1, 2, 1.5], mode=mode) for mode in ("nearest", "linear")},
    }
    model, params = mj.import_model(path := g.save(tmp_path / "a.onnx", outputs))
    got = jax.jit(model.apply)(params, **g.inputs)
    for name, want in run_ort(path, g.inputs, optimize=False).items():
        assert got[name].shape == want.shape, name
        assert np.abs(got[name] - want).max() <= 2e-5 * np.abs(want).max(), name


def test_attention_with_pytorchs_guard_against_hidden_rows(tmp_path, kernels_ran):
    g = Builder()
    query, key, value = (g.input(name, g.normal(2, 8, 8, scale=1)) for name in ("query", "key", "value"))
    g.inputs["value"][1, 0, 3] = np.nan
    seen = g.input("seen", np.tri(8, k=-1, dtype=bool))  # so the first row sees no key
    weights = g.Softmax(g.Add(g.MatMul(query, key), g.Where(seen, 0.0, -np.inf)), axis=-1)
    y = g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), value)
    model, params = mj.import_model(path := g.save(tmp_path / "a.onnx", {"y": y}))
    assert mj.summary(model.apply, params, *g.inputs.values()).others == ("attention",)
    want = run_ort(path, g.inputs)["y"]
    np.testing.assert_allclose(jax.jit(model.apply)(params, **g.inputs)["y"], want, atol=1e-5)
    got = jax.jit(mj.accelerate(model.apply, backend="opencl"))(params, **g.inputs)["y"]
    np.testing.assert_allclose(got[0], want[0], atol=1e-5)


def test_attention_with_a_softmax_that_is_spelled_out(tmp_path, kernels_ran):
    g = Builder()
    query, key, value = (g.input(name, g.normal(2, 8, 8, scale=1)) for name in ("query", "key", "value"))
    g.inputs["query"][1, 2, 3] = g.inputs["key"][0, 4, 5] = np.nan  # They spoil a row, and a score of each.
    scores = g.MatMul(query, key)
    powers = g.Exp(g.Sub(scores, g.ReduceMax(scores, axes=[-1])))
    y = g.MatMul(g.Div(powers, g.ReduceSum(powers, [-1])), value)
    model, params = mj.import_model(path := g.save(tmp_path / "a.onnx", {"y": y}))
    assert mj.summary(model.apply, params, *g.inputs.values()).others == ("attention",)
    got = jax.jit(mj.accelerate(model.apply, backend="opencl"))(params, **g.inputs)["y"]
    np.testing.assert_allclose(got, run_ort(path, g.inputs)["y"], atol=1e-5)


def test_floats_that_decide_a_shape_stay_constants(tmp_path):
    g = Builder()
    x = g.input("x", normal(1, 2, 3, 3))
    y = g.Mul(g.Resize(x, "", g.Concat([1.0, 1], [2.0, 2], axis=0)), g.constant(normal(2, 1, 1), "gain"))
    model, params = mj.import_model(g.save(tmp_path / "a.onnx", {"y": y}))
    assert list(params) == ["gain"]
    assert jax.eval_shape(model.apply, params, **model.inputs)["y"].shape == (1, 2, 6, 6)


def test_all_that_is_not_covered_is_named(tmp_path):
    branch = onnx.helper.make_graph([], "branch", [], [])
    nodes = [
        make_node("NonZero", ["x"], ["a"]),
        make_node("NonZero", ["a"], ["b"]),
        make_node("SequenceMap", ["b"], ["c"], body=branch),
        make_node("Resize", ["c"], ["d"], antialias=1),
        make_node("Relu", ["d"], ["e"], slope=1),
        make_node("\x1b[2J", ["e"], ["y"], domain="mine"),
    ]
    with pytest.raises(ValueError) as caught:
        mj.import_model(write_onnx(tmp_path / "a.onnx", nodes, {}))
    assert str(caught.value).split("\n  ")[1:] == [
        r"'mine.\x1b[2J'",
        "NonZero (2 times)",
        "Relu with the attribute 'slope'",
        "Resize with antialias=1",
        "SequenceMap",
    ]


def test_a_shape_from_an_inputs_values_is_explained(tmp_path):
    path = write_onnx(
        tmp_path / "a.onnx",
        [make_node("Reshape", ["w", "x"], ["y"], "flat")],
        {"w": normal(2, 3)},
        onnx.TensorProto.INT64,
    )
    model, params = mj.import_model(path)
    assert model.apply(params, [3, 2])["y"].shape == (3, 2)
    with pytest.raises(ValueError, match=r"node 'flat' \(Reshape\).* depends on an input's values"):
        jax.jit(model.apply)(params, np.int32([3, 2]))


def test_wrong_arguments_are_named(vision):
    _, model, params, x = vision
    with pytest.raises(
        ValueError, match=r"'x' is float32\[2, 12, 12, 3\], but .* \[?float32\[None, 3, None, None\]"
    ):
        model.apply(params, x.transpose(0, 2, 3, 1))
    with pytest.raises(TypeError, match=r"the inputs \['x'\], but got 1 in order and \['x'\] by name"):
        model.apply(params, x, x=x)
    with pytest.raises(ValueError, match="params lacks 'stem'"):
        model.apply({name: each for name, each in params.items() if name != "stem"}, x)
    with pytest.raises(ValueError, match=r"params\['head'\] has shape \(96, 40\)"):
        model.apply(params | {"head": params["head"].T}, x)
    with pytest.raises(ValueError, match=r"no \.mnn or \.onnx file"):
        mj.import_model("model.gguf")
    with pytest.raises(FileNotFoundError):
        mj.import_model("absent.onnx")


@pytest.mark.real_model
@pytest.mark.parametrize(("name", "bound"), [("model", 1e-4), ("model_quantized", 5e-2)])
def test_minilm(name, bound, kernels_ran):
    from huggingface_hub import hf_hub_download

    model, params = mj.import_model(path := hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))
    ids = np.int64([[101, 1996, 4937, 2938, 2006, 1996, 13523, 102], [101, 7592, 2088, 102, 0, 0, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": np.int64(ids > 0), "token_type_ids": 0 * ids}
    small = (
        mj.compress(model.apply, params, *inputs.values(), scheme=mj.Dense()) if name == "model" else params
    )
    (got,), (want,) = (
        jax.jit(mj.accelerate(model.apply))(small, **inputs).values(),
        run_ort(path, inputs).values(),
    )
    assert_close(got, want, bound)

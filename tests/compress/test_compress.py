"""Schemes, ties, static arguments and errors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mnnjax as mj
from support.model_checks import assert_close, check, normal, reasons


def conv(x, w, groups=1):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=numbers, feature_group_count=groups
    )


def network(params, ids):
    x = jax.nn.relu(conv(params["table"][ids], params["conv"]) + params["bias"])
    x = conv(x, params["depthwise"], groups=128) @ params["linear"]
    return x @ params["table"].T, x @ params["tiny"]


SHAPES = {"table": (70, 16), "conv": (3, 3, 16, 128), "depthwise": (3, 3, 1, 128), "linear": (128, 16)}
PARAMS = {name: normal(*shape) for name, shape in (SHAPES | {"tiny": (16, 2), "bias": (128,)}).items()}
IDS = np.arange(64, dtype=np.int32).reshape(1, 8, 8)


@pytest.mark.parametrize(
    ("scheme", "forms"),
    [
        (
            mj.Quant(method="minmax"),
            {"table": "Quant, 8 bits", "conv": "Quant, 4 bits", "linear": "Quant, 4 bits"},
        ),
        (mj.Sparse(0.75), dict.fromkeys(("conv", "linear"), "Sparse, block_oc=4, 75% of blocks empty")),
        (mj.Dense(), {"conv": "Dense, winograd", "depthwise": "Dense", "linear": "Dense"}),
        (
            mj.Strassen(max_depth=2),
            {"conv": "Dense, winograd", "depthwise": "Dense", "linear": "Strassen, min_depth=0, max_depth=2"},
        ),
    ],
)
def test_default_choices(scheme, forms, kernels_ran):
    summary = check(network, PARAMS, IDS, scheme=scheme, backend="opencl", bound=1e-4)  # as for Winograd
    assert {row.path: row.form for row in summary if row.form != "array"} == forms
    assert not any(row.is_unpacked for row in summary)
    assert summary["tiny"].reason.startswith("tiny")


def test_scheme_function_sees_each_layer_and_overrides_the_defaults():
    layers = []
    small = mj.compress(network, PARAMS, IDS, scheme=lambda layer: layers.append(layer) or mj.Quant(bits=3))
    assert layers == [
        mj.Layer("conv", SHAPES["conv"], ("conv",), "HWIO"),
        mj.Layer("depthwise", SHAPES["depthwise"], ("depthwise",), "HWIO", 128),
        mj.Layer("linear", SHAPES["linear"], ("linear",)),
        mj.Layer("table", SHAPES["table"], ("linear", "lookup"), "OI"),
        mj.Layer("tiny", (16, 2), ("linear",)),
    ]
    assert [small[layer.path].bits for layer in layers] == [3] * 5
    assert small["bias"] is PARAMS["bias"]


def test_summary_explains_and_adds_up():
    def scheme(layer):
        return {"table": mj.Dense(), "conv": mj.Quant()}.get(layer.path)

    summary = check(network, PARAMS, IDS, scheme=scheme)
    assert reasons(summary) == {
        "conv": "conv + bias + relu",
        "depthwise": "depthwise: Quant and Sparse leave it; runs as depthwise",
        "linear": "linear: the scheme left it",
        "table": "linear; unpacked: only a quantized table has a lookup op",
        "tiny": "tiny: under 1024 weights",
    }
    assert summary.nbytes == sum(row.nbytes for row in summary) + PARAMS["bias"].nbytes
    assert summary.dense_nbytes == sum(leaf.nbytes for leaf in PARAMS.values())


def test_names_stay_text():
    name = "[bold]層[/bold]"
    summary = check(lambda params, x: x @ params[name], {name: normal(8, 8)}, normal(8))
    assert name in str(summary)


def test_options_reach_the_packers():
    w, x = normal(64, 32), normal(64)
    options = {"bits": 3, "block_size": 16, "symmetric": True, "scale_dtype": jnp.float32, "method": "search"}
    got = mj.compress(jnp.dot, w.T, x, scheme=mj.Quant(**options))
    assert_close(got, mj.pack_quant(w.T, layout="OI", **options), bound=0)
    got = mj.compress(jnp.dot, w.T, x, scheme=mj.Sparse(0.5, block_oc=2))
    assert_close(mj.decompress(got), mj.prune(w.T, 0.5, layout="OI", block_oc=2), bound=0)


def test_global_sparsity_takes_more_from_layers_that_can_spare_it():
    def apply(stack, x):
        return lax.scan(lambda x, w: (x @ w, None), x, stack)[0]

    stack = np.stack([np.sign(normal(32, 32)), normal(32, 32) ** 5])
    scheme = mj.Sparse(0.5, scope="global", block_oc=None)
    zeros = (mj.decompress(mj.compress(apply, stack, normal(32), scheme=scheme)) == 0).mean(axis=(1, 2))
    assert zeros.mean() == pytest.approx(0.5, abs=0.01)
    assert zeros[0] < 0.4 < 0.6 < zeros[1]


def test_tied_weight_is_stored_once_also_after_jit_and_a_file(tmp_path):
    def apply(params, ids):
        return params["input"]["table"][ids] @ params["output"].T

    table = jnp.asarray(normal(70, 16))
    small = mj.compress(apply, {"input": {"table": table}, "output": table}, IDS)
    assert small["input"]["table"].bits == 8 and jax.tree.leaves(small["output"]) == []
    assert mj.summary(apply, small, IDS)["output"].reason == "tied to input/table"
    restored = mj.decompress(jax.jit(lambda tree: tree)(small))
    assert restored["output"] is restored["input"]["table"]
    mj.save(tmp_path / "small.safetensors", small)
    assert_close(
        jax.jit(mj.accelerate(apply))(mj.load(tmp_path / "small.safetensors"), IDS), apply(restored, IDS)
    )
    with pytest.raises(ValueError, match="'output' is tied to 'input/table'"):
        mj.decompress({"output": small["output"]})


@pytest.mark.parametrize(
    ("first", "second"), [("a", "b"), ("a", "b/c/d"), ("a/b/c", "d"), ("a/b", "a/c"), ("a/b/c", "a/d/c")]
)
def test_tie_holds_inside_another_tree(first, second):
    small = mj.compress(lambda params, x: x @ params[first], {first: W, second: W}, X)
    restored = mj.decompress({first: -W, "inner": small})["inner"]
    assert restored[second] is restored[first]


class Attention(NamedTuple):
    value: Any
    query: Any


def test_a_field_named_value_keeps_its_path_and_its_tie_through_a_file(tmp_path):
    params = {"attention": Attention(W, W)}
    small = mj.compress(lambda params, x: x @ params["attention"].query, params, X)
    assert [row.path for row in mj.summary(lambda params: 0, small)] == ["attention/value", "attention/query"]
    mj.save(tmp_path / "small.safetensors", small)
    restored = mj.decompress(mj.load(tmp_path / "small.safetensors"))["attention"]
    assert restored["query"] is restored["value"]


def test_stack_is_pruned_in_blocks_of_four_whatever_height_it_is_packed_in():
    stack = np.stack([np.eye(32, dtype=np.float32), W])
    small = mj.compress(lambda w, x: x @ w[0] @ w[1], stack, X, scheme=mj.Sparse(0.5, block_oc=None))
    assert small.block_oc == 1
    np.testing.assert_array_equal(mj.decompress(small)[1], mj.prune(W, 0.5, block_oc=4))


def test_unsigned_layer_index_is_clamped():
    def apply(stack, x, index):
        return x @ jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)

    small = mj.stack([mj.pack_dense(W), mj.pack_dense(-W)])
    assert_close(jax.jit(mj.accelerate(apply, backend="reference"))(small, X, np.uint32(2**32 - 1)), X @ -W)


def test_static_leaves_arguments_and_results():
    def apply(params, x, repeats, *, mode, scale=None):
        for _ in range(repeats):
            x = params["activation"](x @ params["w"])
        return {"y": x * scale if mode == "scaled" else x, "mode": mode}

    params, x = {"w": normal(32, 32), "activation": jnp.tanh}, normal(2, 32)
    kwargs = {"mode": "scaled", "scale": np.float32(3)}
    small = mj.compress(apply, params, jax.ShapeDtypeStruct((7, 32), jnp.float32), 1, kwargs=kwargs)
    got = mj.accelerate(apply)(small, x, 2, **kwargs)
    assert got["mode"] == "scaled"
    assert_close(got["y"], apply(mj.decompress(small), x, 2, **kwargs)["y"])
    assert mj.summary(apply, small, x, 2, kwargs=kwargs)["w"].reason == "linear + tanh; linear + tanh + scale"


def test_new_weights_of_one_shape_do_not_retrace():
    traces = []
    fast = jax.jit(mj.accelerate(lambda w, x: traces.append(1) or x @ w))
    for seed in range(3):
        w = mj.pack_quant(normal(32, 32, seed=seed))
        assert_close(fast(w, normal(32)), normal(32) @ mj.unpack(w))
    assert len(traces) == 1


def test_nothing_to_pack_warns():
    w = normal(64, 64)
    with pytest.warns(UserWarning, match="no weight was packed"):
        mj.compress(lambda params, x: x @ w, {}, normal(64))


W, X = normal(32, 32), normal(32)


def product(params, x):
    return x @ params["w"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mj.Quant(bits=9), "Quant: bits=9"),
        (lambda: mj.Quant(method="best"), "Quant: method='best'"),
        (lambda: mj.Sparse(90), "For 90%, pass 0.9"),
        (lambda: mj.Sparse(0.5, block_oc=3), "block_oc=3"),
        (lambda: mj.Sparse(0.5, scope="all"), "scope='all'"),
        (lambda: mj.Strassen(max_depth=6), "max_depth=6"),
        (lambda: mj.accelerate(product, backend="cuda"), "backend='cuda'"),
        (lambda: mj.accelerate(product, compute_dtype=jnp.int32), "compute_dtype"),
        (lambda: mj.accelerate({"w": W}), "expected a function"),
        (lambda: mj.compress({"w": W}, product, X), "compress: expected a function"),
        (lambda: mj.calibrate({"w": W}, product, [X]), "calibrate: expected a function"),
        (lambda: mj.compress(product, {"w": W}, X, mj.Quant(8)), "Pass it as scheme="),
        (lambda: mj.compress(product, {"w": W}, X, scheme=mj.Quant), "such as Quant"),
        (lambda: mj.compress(product, {"w": W}, X, scheme=lambda layer: 4), "gave 4 for 'w'"),
        (lambda: mj.compress(product, {"w": W * np.inf}, X), r"'w': pack_quant: weight\[0, 0\]"),
        (lambda: mj.compress(product, {"w": W}, X, scheme=mj.Quant(method="gptq")), "'w'.*input_moment"),
        (lambda: mj.compress(product, {"w": W}, X, moments={}), "no entry for 'w'"),
        (lambda: mj.compress(product, {"w": W}, X, moments={"w": np.eye(3)}), "'w'.*shape"),
        (lambda: mj.compress(product, {"w": mj.pack_dense(W)}, X), "'w' is already"),
        (lambda: mj.compress(product, {"w": W, "a/b": X, "a": {"b": -X}}, X), "path 'a/b'"),
        (lambda: jax.jit(lambda w: mj.compress(product, {"w": w}, X))(W), "outside jit"),
        (lambda: mj.accelerate(product)({"w": mj.pack_dense(W, X)}, X), "with a bias"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_warns_when_most_bytes_stay_arrays(recwarn):
    def apply(params, x):
        return x @ params["w"] + params["other"].sum()

    params, x = {"w": normal(64, 64), "other": normal(63, 64)}, normal(64)
    mj.compress(apply, params, x)
    assert not recwarn
    with pytest.warns(UserWarning, match="75% of the weights' bytes stay arrays, .* largest is 'other'"):
        mj.compress(apply, params | {"other": normal(192, 64)}, x)

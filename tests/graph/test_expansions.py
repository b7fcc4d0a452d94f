"""Weights are found behind a concatenation or a flip, and padding joins its convolution."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import mnnjax as mj
from support.model_checks import assert_all_on_ops, assert_close, check, everything, normal, reasons

CONCATENATED = {
    "outputs": lambda ws, x: x @ jnp.concatenate(ws, 1),
    "inputs": lambda ws, x: jnp.tile(x, 2) @ jnp.concatenate(ws, 0),
    "on the left": lambda ws, x: jnp.concatenate(ws, 0) @ x.T,
    "transposed": lambda ws, x: x @ jnp.concatenate(ws, 0).T,
}


@pytest.mark.parametrize("name", CONCATENATED)
def test_concatenated_weights(name):
    assert_all_on_ops(check(CONCATENATED[name], [normal(8, 8), normal(8, 8, seed=1)], normal(3, 8)))


def test_resource_concatenated_with_an_array():
    def scheme(layer):
        return everything(layer) if layer.path == "1" else None

    summary = check(CONCATENATED["transposed"], [normal(2, 8), normal(6, 8)], normal(3, 8), scheme=scheme)
    assert summary["1"].reason == "linear"


@pytest.mark.slow
def test_optimized_lstm_cell():
    model, x = nn.RNN(nn.OptimizedLSTMCell(8)), normal(2, 3, 8)
    leaves, structure = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), x))
    params = structure.unflatten(normal(*leaf.shape, seed=seed) for seed, leaf in enumerate(leaves))
    summary = check(model.apply, params, x)
    assert_all_on_ops(summary)
    assert all("merged with" in reason for reason in reasons(summary).values())


FLIPPED = {
    "transposed": lambda w, x: lax.conv_transpose(x, w, (2, 3), "SAME", transpose_kernel=True),
    "valid": lambda w, x: lax.conv_transpose(x, w, (2, 2), "VALID", (2, 1), transpose_kernel=True),
    "strided, one axis": lambda w, x: lax.conv_general_dilated(
        x, w[::-1], (3, 2), ((2, 0), (0, 1)), dimension_numbers=("NHWC", "HWIO", "NHWC")
    ),
}


@pytest.mark.parametrize("name", FLIPPED)
def test_flipped_kernel(name):
    summary = check(FLIPPED[name], normal(3, 2, 4, 4), normal(2, 6, 5, 4))
    assert summary[""].reason == ("conv" if "strided" in name else "transposed conv")


@pytest.mark.parametrize(("groups", "stride"), [(1, 1), (2, 1), (4, 1), (1, 2)])
@pytest.mark.slow
def test_dilated_input_with_groups_and_cropping(groups, stride):
    def apply(w, x):
        y = lax.conv_general_dilated(x, w, (stride,), [(-1, 3)], (3,), (2,), feature_group_count=groups)
        return jax.nn.relu(y)

    summary = check(apply, normal(8, 4 // groups, 3), normal(2, 4, 6))
    assert summary[""].reason.startswith("transposed") == (stride == 1)


@pytest.mark.parametrize(
    ("value", "config", "stays"),
    [
        (0.0, ((0, 0, 0), (0, 0, 0), (1, 2, 0), (0, 3, 0)), False),
        (1.0, ((0, 0, 0), (0, 0, 0), (1, 2, 0), (0, 3, 0)), True),
        (0.0, ((1, 0, 0), (0, 0, 0), (1, 2, 0), (0, 0, 0)), True),
        (0.0, ((0, 0, 0), (0, 0, 0), (0, 0, 1), (0, 0, 0)), True),
        (0.0, ((0, 0, 0), (0, 0, 0), (-1, 0, 0), (0, 0, 0)), True),
    ],
)
def test_only_zeros_around_the_image_join_the_convolution(value, config, stays):
    def apply(w, x):
        return lax.conv(lax.pad(x, value, config), w, (2, 1), "SAME")

    w, x = normal(4, 4, 3, 3), normal(1, 4, 6, 5)
    check(apply, w, x)
    jaxpr = jax.make_jaxpr(mj.accelerate(apply))(mj.pack_dense(w, layout="OIHW"), x)
    assert any(eqn.primitive.name == "pad" for eqn in jaxpr.eqns) == stays


def test_a_product_with_booleans_hides_nan_as_in_xla():
    def apply(w, x, mask):
        return (x @ w) * mask

    w, x = mj.pack_dense(normal(8, 8)), jnp.asarray(normal(4, 8)).at[1].set(jnp.nan)
    mask = jnp.ones((4, 8), bool).at[1].set(False)
    got = jax.jit(mj.accelerate(apply, backend="opencl"))(w, x, mask)
    assert (got[1] == 0).all()
    assert_close(got, jax.jit(apply)(mj.decompress(w), x, mask))

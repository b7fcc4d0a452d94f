"""Every way of writing a layer is found, and what no op can do still gives the right answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mnnjax as mj
from support.layers import LAYERS
from support.model_checks import assert_all_on_ops, check, normal, reasons


@pytest.mark.parametrize("name", LAYERS)
def test_layer_is_found(name):
    apply, weight_shape, x_shape, layout = LAYERS[name]
    w, x = normal(*weight_shape), normal(*x_shape, seed=1)
    assert_all_on_ops(check(apply, w, x))
    small = mj.compress(apply, w, x, scheme=lambda layer: mj.Dense())
    assert small.layout == layout
    assert small.shape == weight_shape


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16])
def test_casts_keep_their_dtypes(stored):
    def apply(w, x):
        w = w.astype(jnp.bfloat16)
        return x @ w, jnp.dot(x, w, preferred_element_type=jnp.float32)

    w, x = jnp.asarray(normal(16, 8), stored), jnp.asarray(normal(3, 16), jnp.bfloat16)
    assert_all_on_ops(check(apply, w, x, bound=2**-7))  # the original rounds each weight to bfloat16
    assert (
        mj.decompress(mj.compress(apply, w, x, scheme=lambda layer: mj.Quant(4, method="minmax"))).dtype
        == stored
    )


IDS = np.array([[0, 9, -1, -10], [10, -11, 3, 300]], np.int32)
LOOKUPS = {
    "take": lambda table, ids: jnp.take(table, ids, axis=0),
    "clip": lambda table, ids: jnp.take(table, ids, axis=0, mode="clip"),
    "fill": lambda table, ids: table.at[ids].get(mode="fill", fill_value=7.0),
    "index": lambda table, ids: table[ids],
    "narrow ids": lambda table, ids: table[ids.astype(jnp.uint8)],
    "one id": lambda table, ids: table[ids[0, 2]],
    "mapped": jax.vmap(jax.vmap(lambda table, id: table[id], (None, 0)), (None, 0)),
    "columns": lambda table, ids: jnp.take(table, ids, axis=1),
    "heads": lambda table, ids: table.reshape(10, 2, 8).swapaxes(1, 2)[ids],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookup_treats_bad_ids_as_the_original_does(name):
    assert reasons(check(LOOKUPS[name], normal(10, 16), IDS)) == {"": "lookup"}


UNMAPPED = {
    "reduce_sum": lambda w: w.sum(),
    "slice": lambda w: jnp.ones(6) @ w[:6],
    "reads it as OI": lambda w: w @ jnp.ones(12),
    "batch axis": lambda w: jnp.einsum("bi,bi->b", w, jnp.ones((12, 12))),
    "two roles": lambda w: jnp.ones(24) @ w.reshape(24, 6),
    "reshape": lambda w: jnp.ones(9) @ w.reshape(9, 16),
    "rounded to bfloat16": lambda w: jnp.ones(12) @ w.astype(jnp.bfloat16).astype(jnp.float32),
    "convert_element_type": lambda w: w.astype(jnp.int32) * 1.0,
    "whole rows": lambda w: w[jnp.arange(3), jnp.arange(3)],
    "returned": lambda w: w.T,
    "loop changes": lambda w: lax.while_loop(lambda w: jnp.abs(w).max() < 9, lambda w: w * 2, w),
    "scan": lambda w: lax.scan(lambda total, row: (total + row, total), jnp.zeros(12), w),
}


@pytest.mark.parametrize("reason", UNMAPPED)
def test_other_uses_run_on_the_unpacked_weight(reason):
    (row,) = check(lambda w, x: (x @ w, UNMAPPED[reason](w)), normal(12, 12), normal(3, 12))
    assert row.is_unpacked
    assert row.reason.startswith("linear; unpacked: ") and reason in row.reason


def test_weights_without_an_op_stay_arrays_with_a_reason():
    def apply(params, x):
        volume = lax.conv(x.reshape(1, 1, 3, 3, 4), params["3d"], (1, 1, 1), "SAME")
        return volume, x + params["positions"], x @ (params["a"] @ params["b"])

    shapes = {"3d": (2, 1, 2, 2, 2), "positions": (3, 12), "unused": (4, 4), "a": (12, 2), "b": (2, 20)}
    assert reasons(check(apply, {name: normal(*shape) for name, shape in shapes.items()}, normal(3, 12))) == {
        "3d": "no op applies: the convolution has 3 spatial axes, and the ops take 1 or 2",
        "positions": "no op applies: it goes into add",
        "unused": "the result does not depend on it",
        "a": "no op applies: it is the input of another weight's layer",
        "b": "linear",
    }


def test_resource_packed_by_hand_in_another_layout_is_still_right():
    w, x = normal(12, 12), normal(3, 12)
    got = mj.accelerate(lambda w, x: x @ w)(mj.pack_dense(w, layout="OI"), x)
    np.testing.assert_allclose(got, x @ w, atol=1e-6)


def test_numpy_float64_weights_are_float32_as_in_jax(recwarn):
    assert_all_on_ops(check(jnp.dot, normal(5, 12).astype(np.float64), normal(12)))
    assert not recwarn


def test_float64_runs_unpacked():
    with jax.enable_x64():
        w, x = mj.pack_dense(normal(12, 5)), normal(3, 12).astype(np.float64)
        got = mj.accelerate(lambda w, x: x @ w)(w, x)
        np.testing.assert_allclose(got, x @ normal(12, 5), atol=1e-14)


def test_a_weight_that_is_rounded_beside_a_wider_input_stays_rounded():
    summary = check(lambda w, x: x @ w.astype(jnp.bfloat16), normal(16, 8), normal(3, 16), bound=1e-6)
    assert "rounded to bfloat16" in summary[""].reason

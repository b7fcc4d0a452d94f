"""`summary` describes the graph that `accelerate` runs with the same options."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import mnnjax as mj
from support.model_checks import assert_close, normal


def block(params, x):
    numbers = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, params["wide"], (1, 1), "SAME", dimension_numbers=numbers)
    return lax.conv_general_dilated(
        y, params["taps"], (1, 1), "SAME", dimension_numbers=numbers, feature_group_count=64
    )


@pytest.mark.parametrize(
    ("options", "reason", "ops"),
    [
        ({}, "conv, joined with taps", 1),
        ({"compute_dtype": jnp.int8}, "conv", 2),
        ({"backend": "reference"}, "conv", 0),
    ],
)
def test_options_change_the_table_as_they_change_the_program(options, reason, ops):
    small = {"wide": mj.pack_quant(normal(1, 1, 32, 64)), "taps": normal(3, 3, 1, 64)}
    x = normal(1, 16, 16, 32)
    assert mj.summary(block, small, x, **options)["wide"].reason == reason
    assert str(jax.make_jaxpr(mj.accelerate(block, **options))(small, x)).count("mnnjax_op[") == ops


def test_a_bad_option_is_refused():
    with pytest.raises(ValueError, match="summary: backend='cuda' must be"):
        mj.summary(block, {}, backend="cuda")


@pytest.mark.slow
def test_a_long_run_of_steps_is_cut(kernels_ran):
    def apply(w, x, terms):
        return sum(terms, x @ w)

    w, x = mj.pack_dense(normal(32, 32)), normal(8, 32)
    terms = [x + index for index in range(120)]
    assert mj.summary(apply, w, x, terms)[""].reason == "linear" + " + residual" * 16
    assert_close(
        jax.jit(mj.accelerate(apply, backend="opencl"))(w, x, terms), apply(mj.decompress(w), x, terms)
    )


def test_a_product_that_names_a_narrow_algorithm_keeps_it():
    def apply(w, x):
        return jnp.dot(x, w, precision=lax.DotAlgorithmPreset.BF16_BF16_F32)

    w, x = mj.pack_dense(normal(32, 32)), normal(8, 32)
    assert mj.summary(apply, w, x)[""].is_unpacked
    assert_close(jax.jit(mj.accelerate(apply))(w, x), jax.jit(apply)(mj.decompress(w), x))

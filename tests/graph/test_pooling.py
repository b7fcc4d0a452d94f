"""Max pooling is restated without changing a bit of its result or its gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mnnjax as mj
from mnnjax._graph.passes.pooling import max_pool
from support.model_checks import normal

# The window, the strides, the padding, and whether it is restated.
POOLS = [
    ((1, 3, 3, 1), (1, 2, 2, 1), "SAME", True),
    ((1, 1, 2, 3), (1, 1, 3, 1), ((0, 0), (0, 0), (1, 0), (2, 2)), True),
    ((1, 2, 2, 1), (1, 2, 2, 1), ((0, 0), (2, 0), (0, 0), (0, 0)), True),  # a window of padding alone
    ((1, 3, 3, 1), (1, 9, 2, 1), ((0, 0), (1, 1), (0, 0), (0, 0)), True),  # a tap of padding alone
    ((1, 6, 6, 1), (1, 1, 1, 1), "VALID", False),
]


@pytest.mark.parametrize(("window", "strides", "padding", "is_restated"), POOLS)
def test_max_pooling(window, strides, padding, is_restated):
    def apply(params, x):
        return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, padding)

    def results(run):
        return run({}, x.at[0, 0, 0, 0].set(jnp.nan)), jax.grad(lambda x: run({}, x).sum())(x)

    x = jnp.round(normal(2, 7, 8, 5) * 4) - 3  # negative, and with ties
    np.testing.assert_equal(
        *jax.device_get(jax.jit(lambda: (results(mj.accelerate(apply)), results(apply)))())
    )
    assert mj.summary(apply, {}, x).others == ("max pooling",) * is_restated


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0))),
        ((1, 1, 2, 3), (1, 1, 3, 1), ((0, 0), (0, 0), (3, -1), (0, 2))),
    ],
)
def test_codes_are_pooled_as_the_floats_are_with_zero_for_padding(window, strides, padding):
    def pool(x):
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, strides, padding)

    codes = np.random.default_rng(0).integers(0, 256, (2, 7, 8, 5), np.uint8)
    (eqn,) = jax.make_jaxpr(pool)(np.float32(codes)).eqns
    got = jax.jit(lambda codes: max_pool(eqn, codes))(codes)
    np.testing.assert_array_equal(got, np.maximum(pool(np.float32(codes)), 0))

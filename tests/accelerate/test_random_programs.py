"""Seeded random chains of layers: fusion changes no value, no gradient, and no place of a NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from support.model_checks import assert_close, normal
from support.random_programs import CASTS_AND_MASKS, SHAPE, UNARY, random_program


def dense(layer):
    return mj.Dense(winograd=False)


def dense_but_depthwise(layer):
    return None if "depthwise" in layer.uses else dense(layer)


def check_program(seed, backend, unary=UNARY):
    (apply, params), x = random_program(seed, unary), normal(*SHAPE, seed=seed) * 4
    x[0] = 0
    small = mj.compress(apply, params, x, scheme=dense if backend == "reference" else dense_but_depthwise)
    arrays = {at: each for at, each in small.items() if isinstance(each, np.ndarray)}

    def results(run, params):
        def loss(arrays, x):
            return sum(jnp.sin(y).sum() for y in run(params | arrays, x))

        return (
            run(params, x),
            run(params, jnp.asarray(x).at[1, 2, 3, 0].set(jnp.nan)),
            jax.grad(loss, 1)(arrays, x),
        )

    fast = mj.accelerate(apply, backend=backend)
    assert_close(
        *jax.jit(lambda small, params: (results(fast, small), results(apply, params)))(small, params)
    )


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 24))]
)
def test_on_the_reference(seed):
    check_program(seed, "reference")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40, 42))
def test_on_the_kernels(seed, kernels_ran):
    check_program(seed, "opencl")


@pytest.mark.parametrize("seed", [100, *(pytest.param(n, marks=pytest.mark.slow) for n in range(101, 112))])
def test_with_casts_and_masks(seed):
    check_program(seed, "reference", [*CASTS_AND_MASKS, jax.nn.relu])

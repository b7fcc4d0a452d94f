"""Seeded random programs, as regions, against the reference."""

import os
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import mnnjax as mj
from support.model_checks import normal
from support.region_checks import assert_equal_or_close, measured

SEED, WIDTH = int(os.environ.get("RANDOM_TEST_SEED", 0)), 8
WEIGHTS = {"dense": mj.pack_dense(normal(WIDTH, WIDTH)), "gain": normal(WIDTH) + 1}
WEIGHTS["stack"] = mj.stack([mj.pack_dense(normal(WIDTH, WIDTH, seed=seed)) for seed in (1, 2)])

# Each takes the parameters and two arrays of WIDTH x WIDTH, and gives another.
STEPS = [
    lambda p, a, b: a @ p["dense"],
    lambda p, a, b: jax.nn.relu(a @ p["dense"] + b),
    lambda p, a, b: lax.scan(lambda x, w: (jnp.tanh(x @ w) + b, None), a, p["stack"])[0],
    lambda p, a, b: a.T * p["gain"] - b,
    lambda p, a, b: jax.nn.standardize(a + jnp.eye(WIDTH), 0),
    lambda p, a, b: jax.nn.softmax(a) @ b,
    lambda p, a, b: b - a.mean(1, keepdims=True),
    lambda p, a, b: a.max(1) + b.min(0)[:, None],
    lambda p, a, b: jnp.concatenate([a[:, 3:], b[::-1, :3]], 1),
    lambda p, a, b: a.reshape(2, 4, 4, 2).transpose(2, 0, 3, 1).reshape(a.shape),
    lambda p, a, b: a.at[2].set(b[:, 1]),
    lambda p, a, b: lax.dynamic_update_slice(a, b[:2, :3], (jnp.sum(b == b) - 61, 6)),
    lambda p, a, b: lax.reduce_window(a, 0.0, lax.add, (3, 2), (1, 1), "SAME") / 3,
    lambda p, a, b: lax.fori_loop(0, 3, lambda i, x: (x[1], x[0].at[i].set(x[1][i] / 2)), (a, b))[0],
    lambda p, a, b: jnp.sort(a, 0),  # which ends a region
    lambda p, a, b: lax.cond(jnp.all(b == b), lambda: a @ p["dense"], lambda: b),
]


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=pytest.mark.gpu_cases),
        *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8)),
    ],
)
def test_a_random_program_equals_the_reference(seed):
    def apply(params, x, y):
        draw = random.Random(1000 * SEED + seed)
        values = [x @ params["dense"], y]
        for step in draw.choices(STEPS, k=8):
            values.append(step(params, draw.choice(values[-2:]), draw.choice(values)))
        return values[-1], values[0], draw.choice(values)

    arguments = WEIGHTS, normal(WIDTH, WIDTH, seed=3), normal(WIDTH, WIDTH, seed=4)
    got, launches, _ = measured(jax.jit(mj.accelerate(apply)), *arguments)
    assert launches
    assert_equal_or_close(got, jax.jit(mj.accelerate(apply, backend="reference"))(*arguments))

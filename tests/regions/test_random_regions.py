"""Seeded random programs, as regions, against the reference."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mnnjax as mj
from support.model_checks import normal
from support.region_checks import SMALL, assert_equal_or_close, measured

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


EDGES = np.float32([0, -0.0, 0, -0.0, 1, -1, 0.5, -2.5, 1 + 2**-9, 300, -70000, np.inf, -np.inf, np.nan])
# Each of these is exact or rounds once, so the results must be equal to the sign of a zero.
EXACT_STEPS = [
    lambda a, b: jnp.maximum(a, b),
    lambda a, b: jnp.minimum(a, -b),
    lambda a, b: jax.nn.relu(-a),
    lambda a, b: jnp.clip(a, b, 0.5),
    lambda a, b: lax.clamp(-jnp.abs(b), a, jnp.abs(b)),
    lambda a, b: jnp.minimum(a[:, :2].max(1, keepdims=True), b[:2].min(0)),
    lambda a, b: lax.reduce_window(a, -np.inf, lax.max, (1, 2), (1, 1), "SAME"),
    lambda a, b: jnp.where(a > b, a, b.T),
    lambda a, b: jnp.where(jnp.tri(WIDTH, dtype=bool) & ~(b <= 0), a, -jnp.inf),
    lambda a, b: (a[0] != 0) * jnp.sign(b),
    lambda a, b: jnp.sign(1 / a) * jnp.round(b),
    lambda a, b: jnp.nan_to_num(a, 2.0, 3.0, -0.0),
    lambda a, b: jnp.take_along_axis(b, a.argmax(1, keepdims=True), 1) - jnp.trunc(a),
    *(
        lambda a, b, dtype=dtype: jnp.maximum(a.astype(dtype), b.astype(dtype)).astype("float32")
        for dtype in ("float16", "bfloat16", "int8", "uint8", "int32", "bool")
    ),
]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))])
def test_casts_masks_zeros_and_nan_give_xla_s_bits(seed):
    def steps(x, y):
        draw, values = random.Random(1000 * SEED + seed), [x, y]
        for step in draw.choices(EXACT_STEPS, k=10):
            values.append(step(draw.choice(values[-2:]), draw.choice(values[:4])))
        return jnp.stack(values[2:])

    def apply(params, probe, x, y):
        return steps(*jnp.where((probe @ params["w"])[0] < jnp.inf, jnp.stack([x, y]), 1))

    x, y = np.random.default_rng([SEED, seed]).choice(EDGES, (2, WIDTH, WIDTH))
    got, launches, _ = measured(jax.jit(mj.accelerate(apply)), SMALL, normal(8), x, y)
    want = np.asarray(jax.jit(steps)(x, y))
    assert launches > 1
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got)[want == 0], np.signbit(want)[want == 0])

"""Seeded random spellings of attention give what JAX gives for them, in value and in gradient."""

import math
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi

SEED = int(os.environ.get("RANDOM_TEST_SEED", 0))
BATCH, HEADS, FEATURES = 2, 4, 16
SMALLEST = float(np.finfo(np.float32).min)
FILLS = [-math.inf, SMALLEST, SMALLEST, 0.7 * SMALLEST, -1e30, -1e9, -1e4, -100.0, -2.0]
NARROW = ["bfloat16", "float16", "float8_e4m3fn", "int8"]


def visible(draw, inputs, queries, keys):
    """Draws booleans that broadcast to [batch, heads, queries, keys]."""
    row, key = jnp.arange(queries)[:, None], jnp.arange(keys)
    iotas = [jax.lax.broadcasted_iota("int32", (queries, keys), axis) for axis in (0, 1)]
    offset, pads = draw.choice([0, 0, keys - queries, -2]), inputs["pads"][:, None, None, None]
    spellings = [
        lambda: jnp.tri(queries, keys, offset, dtype=bool),
        lambda: jnp.tril(jnp.ones((queries, keys)), offset) > 0,
        lambda: ~jnp.triu(jnp.ones((queries, keys), bool), offset + 1),
        lambda: iotas[0] + offset >= iotas[1],
        lambda: np.arange(1, keys + 1) <= row + inputs["pads"][1],
        lambda: (row - key < 5) & (row + offset >= key),
        lambda: jnp.abs(row - key) <= 3,
        lambda: jnp.abs(row - key) > 1,
        lambda: key - row - 1 < np.iinfo(np.int32).max - 1,
        lambda: (row - key).astype("uint32") < 4,
        lambda: (key <= row) | (key < 3),
        lambda: 2 * key <= row,
        lambda: key >= pads,
        lambda: key < keys - pads,
        lambda: inputs["tokens"][:, None, None, :] != 0,
        lambda: inputs["tokens"][:, None, :queries, None] != 0,
        lambda: inputs["scattered"],
    ]
    mask = draw.choice(spellings)()
    while draw.random() < 0.45:
        other = draw.choice(spellings)()
        mask = draw.choice([mask & other, ~(~mask | ~other), mask * other.astype("float32") != 0])
    return mask


def step(draw, scores, inputs):
    """Draws a bias or a mask, and applies it."""
    fill, mask = draw.choice(FILLS), visible(draw, inputs, *scores.shape[2:])
    bias = draw.choice([inputs["bias"], inputs["bias"][0], inputs["bias"][:, :1, :1]])
    steps = [
        lambda: jnp.where(mask, scores, fill),
        lambda: jnp.where(mask == 0, fill, scores),
        lambda: scores + jnp.where(mask, 0, fill),
        lambda: (1 - mask.astype("float32")) * max(fill, SMALLEST) + scores,
        lambda: scores - jnp.where(mask, 0, -fill),
        lambda: scores + bias,
        lambda: scores - bias,
        lambda: scores + inputs["huge"] - inputs["huge"],
    ]
    return draw.choice(steps)()


def attention(seed, arrays, inputs):
    draw = random.Random(seed)
    inputs = inputs | {"bias": arrays["bias"]}
    q, k, v = (arrays[name] for name in "qkv")

    def sometimes_rounded(x, widens=True):
        if draw.random() > 0.04:
            return x
        return x.astype(draw.choice(NARROW)).astype("float32") if widens else x.astype(draw.choice(NARROW))

    if (groups := HEADS // k.shape[2]) > 1:
        repeat = draw.choice([lambda x: jnp.repeat(x, groups, 2), lambda x: jnp.tile(x, (1, 1, groups, 1))])
        k, v = repeat(k), repeat(v)
    q, k, v = (sometimes_rounded(x) for x in (q, k, v))
    scale, place = draw.choice([0.25, 0.25, arrays["scale"]]), draw.choice(["q", "k", "scores", "last"])
    q, k = q * scale if place == "q" else q, k / (1 / scale) if place == "k" else k
    q, k = sometimes_rounded(q, widens=False), sometimes_rounded(k, widens=False)

    def product(spec, first, second):
        return jnp.einsum(spec, first, second, preferred_element_type="float32")

    if q.dtype != k.dtype:
        q, k = (x.astype(k.dtype if q.dtype == "float32" else q.dtype) for x in (q, k))
    layouts = [
        lambda: product("bthd,bshd->bhts", q, k),
        lambda: product("bshd,bthd->sbth", k, q).transpose(1, 3, 2, 0),
        lambda: product(
            "ntd,nsd->nts", *(x.swapaxes(1, 2).reshape(BATCH * HEADS, -1, FEATURES) for x in (q, k))
        ).reshape(BATCH, HEADS, q.shape[1], -1),
    ]
    scores = sometimes_rounded(draw.choice(layouts)())
    scores = scores * scale if place == "scores" else scores
    for _ in range(draw.choice([0, 1, 1, 2, 2, 3])):
        scores = step(draw, scores, inputs)
    scores = scores / 4 if place == "last" else scores
    if draw.random() < 0.7:
        weights = jax.nn.softmax(scores)
    else:
        powers = jnp.exp(scores - scores.max(-1, keepdims=True))
        weights = powers / powers.sum(-1, keepdims=True)
    weights = sometimes_rounded(weights)
    if draw.random() < 0.5:
        return jnp.einsum("bhts,bshd->bthd", weights, v)
    return (weights @ v.swapaxes(1, 2)).swapaxes(1, 2).reshape(BATCH, -1, HEADS * FEATURES)


def drawn_inputs(seed):
    """Products of these are exact, so that a cast or a large bias rounds both sides the same way."""
    rng = np.random.default_rng(seed)
    queries, keys = [(2, 19), (18, 18), (20, 150)][rng.integers(3)]
    key_heads = rng.choice([2, HEADS])

    def coarse(*shape):
        return np.float32(rng.integers(-300, 300, shape) / 128)

    arrays = {name: coarse(BATCH, keys, key_heads, FEATURES) for name in "kv"}
    arrays |= {"q": coarse(BATCH, queries, HEADS, FEATURES), "bias": coarse(BATCH, HEADS, queries, keys)}
    pads = np.int32([0, 5])
    return arrays | {"scale": np.float32(0.5)}, {
        "pads": pads,
        "tokens": np.int32(np.arange(keys) >= pads[:, None]),
        "scattered": rng.random((BATCH, 1, queries, keys)) < 0.6,
        "huge": np.float32(rng.choice([0, -1e9], keys)),
    }


def is_rewritten_and_right(seed):
    def apply(params, arrays, inputs):
        return attention(seed, arrays, inputs)

    def with_gradient(function, arrays, inputs):
        y, pull_back = jax.vjp(lambda arrays: function({}, arrays, inputs), arrays)
        return y, pull_back(jnp.cos(jnp.arange(y.size, dtype="float32")).reshape(y.shape))

    arguments, before = drawn_inputs(seed), opencl_ffi.stats().launches
    run = jax.jit(with_gradient, static_argnums=0)
    got = jax.block_until_ready(run(mj.accelerate(apply, backend="opencl"), *arguments))
    if opencl_ffi.stats().launches == before:
        return False
    (y, gradients), (want_y, want_gradients) = got, run(apply, *arguments)
    np.testing.assert_allclose(y, want_y, rtol=0, atol=2e-5, err_msg=f"seed {seed}")
    for name, want in want_gradients[0].items():
        # The scale's gradient is the sum of these terms, which cancel, so they decide its rounding.
        size = np.linalg.norm(want_gradients[0]["q"] * arguments[0]["q"]) if name == "scale" else want
        # A gradient that a cast rounds may fall on either side of a tie.
        errors = np.abs(gradients[0][name] - want) / max(1, np.abs(np.nan_to_num(size)).max())
        np.testing.assert_array_equal(np.isnan(gradients[0][name]), np.isnan(want), f"seed {seed}: {name}")
        assert np.mean(errors > 1e-4) < 0.01, f"seed {seed}: {name}"
    return True


@pytest.mark.parametrize(
    ("first", "count"), [(0, 4), *(pytest.param(first, 20, marks=pytest.mark.slow) for first in (20, 40, 60))]
)
@pytest.mark.parametrize("every_backend", ["opencl", "gpu"], indirect=True)
def test_rewritten_attention_is_the_model_s_own(first, count, every_backend):
    start = 1000 * SEED + first + 100 * opencl_ffi.current_device().is_gpu
    rewritten = [is_rewritten_and_right(seed) for seed in range(start, start + count)]
    assert sum(rewritten) >= count / 4

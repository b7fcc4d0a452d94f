"""Seeded random chains of layers and element-wise steps."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support.model_checks import normal

SIZE = 4  # of every axis, so that only the values can show a wrong one


SHAPE = (SIZE,) * 4


UNARY = [
    jax.nn.relu,
    jax.nn.relu6,
    jax.nn.gelu,
    jax.nn.silu,
    jax.nn.hard_swish,
    jax.nn.hard_sigmoid,
    jax.nn.hard_tanh,
    jax.nn.leaky_relu,
    jax.nn.sigmoid,
    jnp.tanh,
    lax.stop_gradient,
    lambda y: jax.nn.gelu(y, approximate=False),
    lambda y: jnp.clip(y, -0.3, 0.4),
    lambda y: jnp.where(y > 0, y, 0),
    lambda y: y * jax.nn.sigmoid(1.702 * y),
    lambda y: y * 2 - 1,
]
# Their inputs are kept away from the points where they jump, or the ops' own rounding could tip them.
CASTS_AND_MASKS = [
    lambda y: (jnp.tanh(y) / 1024 + 1).astype(jnp.bfloat16).astype(y.dtype),
    lambda y: (jnp.clip(y, -1, 1) / 8192 + 1).astype(jnp.float16).astype(y.dtype),
    lambda y: (jnp.tanh(y) / 64 + 1).astype(jnp.float8_e4m3fn).astype(y.dtype),
    lambda y: (jnp.tanh(y) / 4 + 2.5).astype(jnp.int8).astype(y.dtype),
    lambda y: jnp.where(jnp.tri(SIZE, dtype=bool), y, 0),
    lambda y: y * jnp.tri(SIZE, dtype=bool),
    lambda y: jnp.maximum(y + jnp.where(jnp.arange(SIZE) < 2, 0, -1e9), -1),
    jax.checkpoint(jnp.tanh),
]


BINARY = [
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    lambda y, other: other + y,
    lambda y, other: other - y,
    lambda y, other: y / (1 + other * other),
]


PRODUCTS = [
    (lambda w, x: x @ w, (SIZE, SIZE)),
    (lambda w, x: jnp.einsum("oi,aibc->aobc", w, x), (SIZE, SIZE)),
    (lambda w, x: jnp.einsum("abij,ijpo->opab", x, w) / 2, SHAPE),
    (lambda w, x: lax.conv(x, w, (1, 1), "SAME") / 2, (SIZE, SIZE, 3, 3)),
    (
        lambda w, x: lax.conv_general_dilated(
            x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), feature_group_count=SIZE
        ),
        (3, 3, 1, SIZE),
    ),
]


def random_program(seed, unary=UNARY):
    """Its function and parameters. Steps mostly read the newest value, so that chains are long."""
    rng, steps, params = np.random.default_rng(seed), [], {}

    def pick(options):
        return options[rng.integers(len(options))]

    for at in range(14):
        source = at if rng.random() < 0.85 else rng.integers(at + 1)
        kind = rng.choice(5, p=[0.25, 0.25, 0.25, 0.15, 0.1]) if at else 0
        other, shape = rng.integers(at + 1), None
        if kind == 0:
            function, shape = pick(PRODUCTS)
        elif kind == 1:
            function = lambda _, y, f=pick(unary): f(y)  # noqa: B008, E731
        elif kind in (2, 3):
            function = lambda other, y, f=pick(BINARY): f(y, other)  # noqa: B008, E731
            shape = pick([(SIZE,), (SIZE,), (SIZE, 1, 1), (SIZE, SIZE), (), SHAPE]) if kind == 2 else None
        else:
            function = lambda _, y, order=tuple(rng.permutation(4)): y.transpose(order)  # noqa: B008, E731
        if shape is not None:
            params[at] = normal(*shape, seed=seed * 100 + at)
        steps.append((function, source, other))
    also = rng.integers(len(steps))

    def apply(params, x):
        values = [x]
        for at, (function, source, other) in enumerate(steps):
            values.append(function(params.get(at, values[other]), values[source]))
        return values[-1], values[also]

    return apply, params

"""Each primitive that a region takes gives what XLA gives."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from regions.checks import check_on_device
from transform.checks import normal

pytestmark = pytest.mark.slow

EDGES = np.float32([0, -0.0, 0.5, -0.5, 1.5, 2.5, -3, 1e-3, 7, np.inf, -np.inf, np.nan])
X, IDS = 5 * normal(3, 4, 5), np.int32([[2, -1, 7], [0, -9, 1]])


def every_pair(values):
    return [np.array(each, values.dtype) for each in zip(*itertools.product(values, values), strict=True)]


def test_functions_of_one_float():
    names = "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor log log1p"
    names += " rsqrt sin sinh sqrt tan tanh neg abs square logistic sign round"
    powers = [functools.partial(lax.integer_pow, y=y) for y in (-2, 0, 3)]
    functions = [*(getattr(lax, name) for name in names.split()), *powers, jnp.round]
    # Stacked, so that few programs are built, and squashed, so that large values hide no error in small ones.
    check_on_device(
        lambda x: (jnp.arcsinh(jnp.stack([each(x) for each in functions])), jnp.isfinite(x)), EDGES
    )


def test_functions_of_two_floats():
    def function(a, b):
        values = [getattr(lax, name)(a, b) for name in ("add", "sub", "mul", "div", "rem", "pow", "atan2")]
        values += [lax.max(a, b), lax.min(a, b), lax.clamp(b, a, b + 1), jnp.where(a > 0, a, b)]
        tests = [getattr(lax, name)(a, b) for name in ("eq", "ne", "lt", "le", "gt", "ge")]
        tests += [tests[2] & tests[1], tests[2] | tests[0], tests[3] ^ tests[5], ~tests[0]]
        return jnp.arcsinh(jnp.stack(values)), jnp.stack(tests)

    check_on_device(function, *every_pair(EDGES))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64"])
def test_integers_wrap_and_divide_by_zero(dtype):
    names = "add sub mul div rem max min shift_left shift_right_logical shift_right_arithmetic bitwise_xor"
    limits = np.iinfo(dtype)
    values = np.array([*np.int64([0, 1, -1, 3, -7, 8, 31, 32]).astype(dtype), limits.min, limits.max], dtype)

    def function(a, b):
        others = [-a, ~a, jnp.abs(a), jnp.sign(a), a**3, a // b, a % b]
        return jnp.stack([*(getattr(lax, name)(a, b) for name in names.split()), *others])

    with jax.enable_x64(dtype == "int64"):
        check_on_device(function, *every_pair(values))


def test_conversions_round_and_saturate():
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 3 * 2**-25, 65519, 65520, 3e9, -3e9, 200.7]
    values = np.float32([*EDGES, *ties])

    def function(x):
        casts = [x.astype(each) for each in ("float16", "bfloat16", "int32", "uint8", "bool")]
        return *casts, jnp.stack([each.astype("float32") == x for each in casts[2:]])

    check_on_device(function, values)


def test_arithmetic_in_16_bits():
    check_on_device(lambda a, b: (a * a, b + 1, b.max(1), b[1:]), X.astype("float16"), X.astype(jnp.bfloat16))


def flat(*arrays):
    return jnp.concatenate([each.ravel() for each in arrays])


MOVES = {
    "static": lambda x, ids: flat(
        x.transpose(2, 0, 1).reshape(10, 6)[1:9:3, ::-1],
        lax.pad(x, x[0, 0, 0], [(1, -1, 0), (-1, 2, 2), (0, 1, 1)]),
        jnp.broadcast_to(x[:, None, :1], (3, 2, 4, 5)) + lax.broadcasted_iota("float32", (3, 2, 4, 5), 2),
        jnp.tile(x[0], (2, 3)),
        *jnp.split(x, [1], axis=1)[::-1],
        *jnp.unstack(x, axis=2)[:2],
        jnp.roll(x, 2, 1),
    ),
    "lookups": lambda x, ids: flat(
        x[ids],
        jnp.take(x, ids, axis=2),
        x[ids, :, ids],
        jnp.take_along_axis(x[:2, :3], ids[..., None], axis=2, mode="clip"),
        lax.dynamic_slice(x, ids[0], (2, 2, 2)),
        jax.vmap(lambda row, at: lax.dynamic_slice_in_dim(row, at, 2))(x, ids[1]),
    ),
    "updates": lambda x, ids: flat(
        lax.dynamic_update_slice(x, x[1:, :2, 2:], ids[0]),
        x.at[ids[0, 0], 1:3].set(7.0),
        x.at[ids[0, 2]].set(7.0),
        x.at[:, :, ids[0]].set(x[:, :, :3] * 2, unique_indices=True),
        jax.vmap(lambda row, at: lax.dynamic_update_slice_in_dim(row, -row[:2], at, 0))(x, ids[0]),
        x,
    ),
    "reductions": lambda x, ids: (
        flat(
            x.sum((0, 2)), x.max(1), x.min(), x[0].prod(0), jnp.cumsum(x, 1), lax.cumsum(x, 2, reverse=True)
        ),
        flat(jnp.floor(x).argmax(1), jnp.log(x).argmin(2), ids.sum(0), ids.max(1)),
        flat((x > 2).any(0), (x > -2).all(2)),
    ),
    "totals of the same row": lambda x, ids: (
        jax.nn.log_softmax(jax.nn.standardize(x, (1, 2)).reshape(3, 20)),
        x / x.sum() - x.max(),
        jnp.tanh(x.sum(0)) * x[0],
    ),
    "totals of other rows": lambda x, ids: flat(
        x - x.mean(1, keepdims=True),
        x[0, :, :4] - x[0].sum(1),
        x[0, :, :4].sum(0)[:, None] * x[0, :, :4].max(1),
        x - x.sum(2, keepdims=True) * x.max((1, 2), keepdims=True),
        (x - x.max(2, keepdims=True)).sum(1),
        (x - x.max(2, keepdims=True)).sum((1, 2)),
        lax.reshape(x.sum(2), (12,), (1, 0)) + x.min(2).ravel(),
        functools.reduce(lambda y, _: jax.nn.softmax(y), range(4), x),
    ),
    "windows": lambda x, ids: flat(
        lax.reduce_window(x, 0.0, lax.add, (1, 3, 2), (1, 2, 1), "SAME"),
        lax.reduce_window(
            x, np.inf, lax.min, (2, 2, 2), (1, 1, 2), [(0, 1), (1, 0), (2, 2)], (1, 2, 1), (1, 1, 2)
        ),
        lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2), (1, 2, 2), "VALID"),
    ),
    "products": lambda x, ids: (
        flat(jnp.einsum("abc,abd->dac", x, x), jnp.einsum("abc,dbc", x, x)),
        ids @ ids.T,
    ),
}


@pytest.mark.parametrize("kind", MOVES)
def test_moves_and_reductions(kind):
    check_on_device(MOVES[kind], X, IDS)


def test_a_long_flat_sum_keeps_the_bound():
    x = np.full((70_000, 40), 0.7, np.float32)
    check_on_device(lambda x: (x.sum(0) / 49_000 - 1 < 2e-5) & (x.sum() / 1_960_000 - 1 > -2e-5), x)


def test_few_long_rows_are_combined_in_stretches():
    x = normal(2, 40_001)
    x[0, -1], x[1, [17, 39_000]] = 9, 9
    check_on_device(
        lambda x: (x.argmax(1), jax.nn.softmax(x), x.astype(jnp.bfloat16).min(1), (x < 9).all()), x
    )


def test_a_total_is_the_same_wherever_it_is_used():
    def function(a, b):
        sums = a.sum(1)
        return jnp.where(b.max(1) > 0, sums, 0) == jnp.flip(jnp.flip(2 * sums) / 2)

    check_on_device(function, normal(64, 12), np.ones((64, 512), np.float32))


def test_a_formula_of_many_inputs_is_cut():
    check_on_device(
        lambda *arrays: (sum(arrays), jnp.stack(arrays)), *(normal(3, seed=n) for n in range(150))
    )


def swapping(carry, row):
    first, second = carry
    return (second, first.T + row), first.sum(0)


LOOPS = {
    "scan": lambda x: lax.scan(swapping, (x[0, :, :4], x[1, :, :4]), x[:, 0, :4], reverse=True),
    "nested": lambda x: lax.fori_loop(
        0, 3, lambda i, y: lax.fori_loop(0, i, lambda j, z: z.at[i, j].set(z[j, i] + x[j, j]), y), x
    ),
    "totals of the carry": lambda x: lax.scan(lambda y, _: (y / y.sum(), y.max(2)), x * x, length=3),
    "totals from outside": lambda x: (lambda top: (x - top, lax.fori_loop(0, 2, lambda _, y: y * top, x)))(
        x.max(2, keepdims=True)
    ),
    "no step": lambda x: lax.while_loop(lambda y: y.sum() > 1e9, lambda y: y / 2, x),
    "old value read later": lambda x: lax.fori_loop(0, 3, lambda i, y: y.at[i].set(1.0) + y[::-1], x),
    "invariant updated": lambda x: lax.map(lambda i: (2 * x).at[i].set(0.0).sum(0), jnp.arange(3)),
}


@pytest.mark.parametrize("kind", LOOPS)
def test_loops(kind):
    check_on_device(LOOPS[kind], X)

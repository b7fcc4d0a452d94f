"""Each primitive that a region takes gives what XLA gives."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from mnnjax._ops import kernel_source
from opencl_ffi.queue import Queue
from support.model_checks import normal
from support.region_checks import check_on_device
from support.region_programs import IDS, LOOPS, MOVES, X

pytestmark = pytest.mark.slow

EDGES = np.float32([0, -0.0, 0.5, -0.5, 1.5, 2.5, -3, 1e-3, 7, np.inf, -np.inf, np.nan])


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


NAIVE_DRIVER = {
    "exp": "(fabs(x) > 1e9f ? NAN : exp10((x) * M_LOG10E_F))",
    "tanh": "((exp(2 * (x)) - 1) / (exp(2 * (x)) + 1))",
    "asinh": "copysign(log(fabs(x) + sqrt((x) * (x) + 1)), x)",
}


def test_large_arguments_on_a_driver_whose_functions_overflow(monkeypatch):
    macros = "".join(f"#undef {name}\n#define {name}(x) {text}\n" for name, text in NAIVE_DRIVER.items())
    source = kernel_source._source
    monkeypatch.setattr(
        kernel_source, "_source", lambda name: (macros if name == "gpu/generated.cl" else "") + source(name)
    )
    values = np.float32([2, 50, 1e4, 1e30, np.inf, np.nan])
    check_on_device(
        lambda x: (jnp.tanh(x), lax.logistic(x), jnp.exp(-jnp.abs(x)), jnp.arcsinh(x)), np.r_[values, -values]
    )


@pytest.mark.parametrize("limit", [1, 96])
def test_a_reduction_takes_no_larger_group_than_its_kernel_may_have(limit, monkeypatch):
    largest = Queue.largest_group

    def largest_group(queue, launch):
        return limit if launch.kernel == "generated" else largest(queue, launch)

    monkeypatch.setattr(Queue, "largest_group", largest_group)
    check_on_device(jax.nn.softmax, normal(3, 1000 + limit))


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


@pytest.mark.parametrize("kind", LOOPS)
def test_loops(kind):
    check_on_device(LOOPS[kind], X)

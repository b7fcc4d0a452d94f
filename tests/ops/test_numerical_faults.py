"""Inputs on which a kernel's rounding errors add up, or pixels leak that no output reads."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from support.cases import PACKERS, Case, assert_within_bound, oracle

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
# None is a short binary fraction, so each addition of one rounds, and many times the same way.
CONSTANTS = np.float32([0.1, 200 / 255, 0.3, 1 / 3, 0.7, 0.9, 1.3, 1.7])


def _crossed():
    for variant in PACKERS:
        for dtype in ("float32", "float16", "bfloat16"):
            is_short = (variant, dtype) == ("sparse", "float16")
            yield pytest.param(variant, dtype, marks=() if is_short else pytest.mark.slow)


@pytest.mark.parametrize(("variant", "dtype"), list(_crossed()))
@pytest.mark.parametrize("every_backend", [slow("opencl"), "gpu"], indirect=True)
def test_each_input_type_with_whole_and_broken_quads_of_channels(every_backend, variant, dtype):
    kernel, algorithm = (
        (1, 1) if variant == "strassen" else (3, 3),
        "winograd" if variant == "winograd" else "auto",
    )
    for inputs, outputs in ((32, 32), (30, 30)):
        x, resource, bias = Case(variant, (1, 8, 8, inputs), (*kernel, inputs, outputs), dtype=dtype).make()
        got = mj.conv(x, resource, backend=every_backend, algorithm=algorithm)
        assert_within_bound(got, *oracle(x, resource, bias), variant)


@pytest.mark.parametrize("padding", [slow(((1, -1), (1, 1))), ((-2, -3), (-1, -2))], ids=str)
def test_winograd_reads_no_pixel_that_padding_crops(every_backend, padding):
    x, resource, bias = Case("winograd", (2, 16, 14, 19), (3, 3, 19, 21)).make()
    (top, bottom), (left, right) = np.maximum(0, -np.array(padding))
    poisoned = np.full(x.shape, np.nan, np.float32)
    kept = np.s_[:, top : 16 - bottom, left : 14 - right]
    poisoned[kept] = np.asarray(x)[kept]
    got = mj.conv(poisoned, resource, padding=padding, backend=every_backend, algorithm="winograd")
    assert_within_bound(got, *oracle(x, resource, bias, padding=padding), "winograd")


@pytest.mark.parametrize(
    ("pack", "rows", "depth"),
    [
        (mj.pack_sparse, 8, 4096),
        (mj.pack_dense, 1, 14336),
        slow(mj.pack_dense, 8, 4099),
        slow(mj.pack_sparse, 8, 40000),
        slow(mj.pack_quant, 4, 65536),
        slow(mj.pack_quant, 40, 14336),
    ],
)
def test_a_long_sum_of_equal_terms(every_backend, pack, rows, depth):
    resource = pack(np.broadcast_to(CONSTANTS, (depth, 8)))
    x = np.resize(np.float32([1, 0.6, 1.1]), rows)[:, None].repeat(depth, axis=1)
    expected = x @ np.asarray(mj.unpack(resource), np.float64)
    np.testing.assert_allclose(mj.linear(x, resource, backend=every_backend), expected, rtol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pack", "kernel", "inputs", "groups"),
    [
        (mj.pack_dense, (1, 4096), 1, 8),
        (mj.pack_dense, (70, 61), 1, 8),
        (mj.pack_dense, (1, 4096), 2, 1),
        (mj.pack_dense, (3, 3), 1001, 8),
        (mj.pack_sparse, (3, 3), 1001, 1),
        (mj.pack_sparse, (1, 1500), 3, 1),
    ],
)
def test_a_long_sum_over_taps(every_backend, pack, kernel, inputs, groups):
    resource = pack(np.broadcast_to(CONSTANTS, (*kernel, inputs, 8)), groups=groups)
    x = np.ones((1, kernel[0] + 1, kernel[1] + 7, inputs * groups), np.float32)
    got = mj.conv(x, resource, padding="VALID", backend=every_backend)
    expected = np.broadcast_to(np.prod(kernel) * inputs * CONSTANTS.astype(float), (1, 2, 8, 8))
    np.testing.assert_allclose(got, expected, rtol=2e-5)


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((2, 5, 6, 262), (3, 3, 131, 6), {"stride": 2}),
        slow((1, 44, 70, 4), (40, 31, 2, 6), {"dilation": (1, 2), "padding": ((3, -2), (-1, 20))}),
    ],
)
def test_the_references_chains_have_the_value_and_gradient_of_one_sum(x, weight, options):
    x, resource, bias = Case("dense", x, weight, {"groups": 2}).make()
    conv = functools.partial(mj.conv, resource=resource, backend="reference", **options)
    y, backward = jax.vjp(conv, x)
    assert_within_bound(y, *oracle(x, resource, bias, **options))
    unbiased = np.asarray(y, float) - bias
    np.testing.assert_allclose(np.vdot(backward(y)[0], np.asarray(x, float)), np.vdot(y, unbiased), rtol=1e-5)


@pytest.mark.parametrize("compute_dtype", [None, jnp.int8])
@pytest.mark.parametrize(
    ("rows", "grid"),
    [
        (4, {}),
        slow(1, {"bits": 8, "block_size": None}),
        slow(1, {}),
        slow(3, {"bits": 8, "block_size": None}),
        slow(2, {"bits": 3, "scale_dtype": jnp.float32}),
        slow(20, {"bits": 8, "block_size": None}),
    ],
    ids=str,
)
def test_a_flat_input_on_a_weight_with_outliers(rows, grid, compute_dtype, kernels_ran):
    """Outliers move a block's zero far from its middle code, so codes and offsets nearly cancel."""
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((14336, 32)) * np.where(rng.random((14336, 1)) < 0.02, 100, 1)
    resource = mj.pack_quant(weight.astype(np.float32), **grid)
    column_sums = np.asarray(mj.unpack(resource), np.float64).sum(axis=0)
    linear = jax.jit(functools.partial(mj.linear, backend="opencl", compute_dtype=compute_dtype))
    for value in np.arange(1, 40, dtype=np.float32) / 20:
        expected = np.broadcast_to(value * column_sums, (rows, 32))
        got = linear(np.full((rows, 14336), value), resource)
        assert_within_bound(got, expected, np.abs(expected).max())

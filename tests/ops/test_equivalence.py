"""Every variant on every back end, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from support.cases import CASES, assert_within_bound, oracle


# A case's back ends run in a row, so that one worker compiles its oracle.
@pytest.mark.parametrize("every_backend", ["reference", "opencl", "gpu"], indirect=True)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_float64(every_backend, case):
    x, resource, bias = case.make()
    op = functools.partial(case.op, backend=every_backend, **case.call)

    got = jax.jit(op)(x, resource)

    algorithm = mj.explain(op, x, resource).algorithm
    assert got.dtype == x.dtype
    assert_within_bound(got, *oracle(x, resource, bias, **case.call), algorithm)
    if every_backend == "opencl":
        assert algorithm == case.call.get("algorithm", algorithm)


@pytest.mark.parametrize(
    ("bits", "features", "block_size", "symmetric", "dtype"),
    [
        (4, 576, 64, False, jnp.float32),
        (4, 45, 21, True, jnp.float32),
        (8, 130, 32, False, jnp.float32),
        (8, 37, 13, True, jnp.float32),
        (4, 70, None, False, jnp.float16),
        (8, 70, 64, False, jnp.bfloat16),
    ],
)
def test_gather_matches_take(every_backend, bits, features, block_size, symmetric, dtype):
    table = np.random.default_rng(0).standard_normal((37, features), np.float32)
    resource = mj.pack_quant(
        table, np.ones(37), layout="OI", bits=bits, block_size=block_size, symmetric=symmetric
    )
    ids = np.array([[[0, 36, 17], [-1, -37, 5]], [[37, -38, 2**31 - 1], [-(2**31), 16, 16]]], np.int32)

    got = mj.shared_gather(ids, resource, dtype=dtype, backend=every_backend)

    expected = np.asarray(jnp.take(mj.unpack(resource), ids, axis=0), np.float64)
    assert got.dtype == dtype
    np.testing.assert_array_equal(np.isnan(np.asarray(got, np.float64)), np.isnan(expected))
    assert_within_bound(jnp.nan_to_num(got), np.nan_to_num(expected), np.abs(table).max())


@pytest.mark.parametrize("features", [576, 580])
def test_a_gather_larger_than_the_cache(features, kernels_ran):
    table = np.random.default_rng(0).standard_normal((37, features), np.float32)
    resource, ids = mj.pack_quant(table, layout="OI"), np.arange(2000) % 37
    got = mj.shared_gather(ids, resource, backend="opencl")
    assert_within_bound(got, np.asarray(mj.unpack(resource), np.float64)[ids], np.abs(table).max())

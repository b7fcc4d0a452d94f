"""Dense weights in 16 bits. The table of cases has their products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj

WEIGHT = np.random.default_rng(0).standard_normal((96, 32), np.float32)
X = np.random.default_rng(1).standard_normal((1, 96), np.float32)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_weight_is_rounded_once_and_stays_narrow(dtype):
    resource, rounded = mj.pack_dense(WEIGHT, storage_dtype=dtype), WEIGHT.astype(dtype)
    traced = jax.jit(lambda weight: mj.pack_dense(weight, storage_dtype=dtype))(WEIGHT)
    assert resource.nbytes == rounded.nbytes
    assert repr(resource) == f"DenseResource(96x32 IO, {np.dtype(dtype)}, 6.1 kB)"
    np.testing.assert_array_equal(mj.unpack(resource), np.float32(rounded), strict=True)
    np.testing.assert_array_equal(traced.weight, resource.weight, strict=True)
    np.testing.assert_array_equal(mj.canonical(resource)["weight"][:, 0], rounded.T, strict=True)
    for other in (mj.split(resource, 2), mj.stack([resource]), mj.pack_strassen(resource)):
        assert other.storage_dtype == dtype


def test_one_row_streams_it_and_gradients_reach_it(backend):
    resource = mj.pack_dense(WEIGHT, storage_dtype=jnp.bfloat16)
    assert mj.explain(mj.linear, X, resource, backend="opencl").algorithm == "gemv"
    of_x, of_resource = jax.grad(lambda *a: mj.linear(*a, backend=backend).sum(), (0, 1))(X, resource)
    np.testing.assert_allclose(of_x[0], mj.unpack(resource).sum(axis=1), atol=1e-4)
    np.testing.assert_array_equal(
        mj.unpack(of_resource), np.float32(X.T.astype(jnp.bfloat16)).repeat(32, axis=1)
    )


def test_the_scheme_passes_it_on():
    small = mj.compress(lambda w, x: x @ w, WEIGHT, X, scheme=mj.Dense(storage_dtype=jnp.float16))
    assert small.storage_dtype == jnp.float16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mj.pack_dense(WEIGHT, storage_dtype=jnp.int8), "storage_dtype=.*int8.*pack_quant"),
        (lambda: mj.Dense(storage_dtype="half precision"), "Dense: storage_dtype='half precision'"),
        (lambda: mj.pack_dense(np.full((2, 2), -7e4), storage_dtype=jnp.float16), "70000.*at most 65504"),
    ],
)
def test_what_it_cannot_hold_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()

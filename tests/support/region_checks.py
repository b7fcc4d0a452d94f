"""What the tests of regions share."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
import opencl_ffi
from support.model_checks import normal

SMALL = {"w": mj.pack_dense(normal(8, 8))}


def measured(function, *arguments):
    """The result, and the launches and uploaded bytes that it took."""
    before = opencl_ffi.stats()
    with warnings.catch_warnings(action="error", category=RuntimeWarning):  # of ops that run one by one
        result = jax.block_until_ready(function(*arguments))
    after = opencl_ffi.stats()
    return result, after.launches - before.launches, after.uploaded_bytes - before.uploaded_bytes


def assert_equal_or_close(got, want):
    """Floats within the ops' bound, or a unit in the last place of 16 bits. Other types exactly."""
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    for at, (mine, theirs) in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)):
        if not jnp.issubdtype(theirs.dtype, jnp.floating):
            np.testing.assert_array_equal(mine, theirs, f"result {at}")
            continue
        last_place, theirs = float(jnp.finfo(theirs.dtype).eps), np.float64(theirs)
        largest = np.abs(theirs).max(initial=0, where=np.isfinite(theirs))
        np.testing.assert_allclose(
            np.float64(mine), theirs, last_place, 2e-5 * largest, err_msg=f"result {at}"
        )


def check(apply, small, *arguments, regions=1, **options):
    """Compares with the reference, also in the calls that reuse the first's bindings. Returns the summary's
    lines for regions, and the bytes that a later call uploads."""
    want = jax.jit(mj.accelerate(apply, backend="reference", **options))(small, *arguments)
    fast = jax.jit(mj.accelerate(apply, **options))
    for _ in range(3):
        got, launches, uploaded = measured(fast, small, *arguments)
        assert launches
        assert_equal_or_close(got, want)
    lines = mj.summary(apply, small, *arguments).regions
    assert len(lines) == regions, lines
    return lines, uploaded


def check_on_device(function, *arrays):
    """Runs `function` in one region. Its inputs depend on an op, which leaves them as they are."""

    def apply(params, x, *arrays):
        is_real = (x @ params["w"])[0] < jnp.inf
        return function(*(jnp.where(is_real, each, jnp.zeros_like(each)) for each in arrays))

    (line,), _ = check(apply, SMALL, normal(8), *arrays)
    assert "ended by" not in line

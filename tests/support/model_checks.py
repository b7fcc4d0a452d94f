"""What every test of a whole model asserts."""

import jax
import numpy as np

import mnnjax as mj


def normal(*shape, seed=0):
    """Small enough that a few layers neither vanish nor blow up."""
    return np.random.default_rng([seed, *shape]).normal(0, 0.3, shape).astype(np.float32)


def everything(layer):
    """A scheme that packs tiny layers too, so that tests can be small."""
    return mj.Quant(bits=4, block_size=8, scale_dtype=np.float32, method="minmax")


def assert_close(got, want, bound=2e-5):
    """The ops' bound, relative to the largest value of each leaf."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for mine, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        mine, theirs = np.asarray(mine, np.float64), np.asarray(theirs, np.float64)
        largest = np.abs(np.nan_to_num(theirs)).max(initial=0)
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=bound * largest)


def check(apply, params, *args, scheme=everything, backend="reference", bound=2e-5):
    """Compresses, compares with the original on the decompressed weights, and returns the summary."""
    small = mj.compress(apply, params, *args, scheme=scheme)

    @jax.jit
    def both(small, *args):
        return mj.accelerate(apply, backend=backend)(small, *args), apply(mj.decompress(small), *args)

    assert_close(*both(small, *args), bound)
    return mj.summary(apply, small, *args)


def reasons(summary):
    return {row.path: row.reason for row in summary}


def assert_all_on_ops(summary):
    for row in summary:
        assert row.form != "array" and not row.is_unpacked, summary

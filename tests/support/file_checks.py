"""What the tests of files share."""

import warnings

import jax
import numpy as np
import pytest

import mnnjax as mj


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(got, want, bound=2e-5):
    assert got.shape == want.shape
    assert np.abs(np.asarray(got) - want).max() <= bound * np.abs(want).max()


def assert_same(got, want):
    """The same structure, static fields, dtypes and bits."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        one, other = np.asarray(one), np.asarray(other)
        assert (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())


def only_layer(path):
    weights = mj.import_weights(path)
    assert not weights.skipped
    (layer,) = weights.values()
    return layer


def skipped(path):
    """The reasons for the layers left out, which the warning has to name."""
    with pytest.warns(UserWarning, match="left out") as caught:
        weights = mj.import_weights(path)
    for name, reason in weights.skipped.items():
        assert name not in weights
        assert f"{name!r}: {reason}" in str(caught[0].message)
    return weights.skipped


def quietly(path, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*left out")
        return mj.import_weights(path, **options)


def assert_reasons(reasons, expected):
    """Just these are left out, each for a reason with the given words."""
    assert {
        name: expected.get(name) if expected.get(name, "?") in reason else reason
        for name, reason in reasons.items()
    } == expected

"""Inputs to calibrate a single layer on."""

import numpy as np
import pytest


def _correlated_inputs(depth, samples=2048, seed=0):
    """Two samples `[samples, depth]` of inputs that are correlated and of very unequal size."""
    rng = np.random.default_rng(seed)
    mixing = rng.standard_normal((max(1, depth // 4), depth)) / np.sqrt(max(1, depth // 4))
    x = rng.standard_normal((2, samples, len(mixing))) @ mixing + 0.2 * rng.standard_normal(
        (2, samples, depth)
    )
    return (x * np.exp(rng.standard_normal(depth))).astype(np.float32)


@pytest.fixture(scope="session")
def calibration():
    """A function from K to an `input_moment`, and inputs of the same kind that it was not taken from."""

    def make(depth, samples=2048, seed=0):
        seen, unseen = _correlated_inputs(depth, samples, seed)
        return seen.T @ seen / len(seen), unseen

    return make

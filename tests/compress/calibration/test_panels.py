"""Moments that are summed in panels."""

import numpy as np
import pytest

from mnnjax._compress.calibration.panels import mirrored, sum_panels


@pytest.mark.parametrize("depth", [200, 2048])  # XLA's compiler can crash on a power of two.
def test_panels_give_the_whole_moment(depth):
    x = np.float32(np.random.default_rng(0).integers(-4, 5, (3, 1, depth)))
    np.testing.assert_array_equal(mirrored(sum_panels(x))[0], x[:, 0].T @ x[:, 0])

"""`Int8`, and the grids that calibration gives it."""

import jax
import numpy as np

import mnnjax as mj


def conv(x, w, groups=1):
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, groups)


def cnn(p, x):
    x = jax.nn.relu(conv(x, p["stem"]) + p["bias"])
    y = jax.nn.relu(conv(jax.nn.relu(conv(x, p["expand"])), p["depthwise"], 48))
    x = jax.nn.relu(conv(y, p["project"]) + conv(x, p["shortcut"]))
    return x.mean((1, 2)) @ p["head"]


def test_a_cnn_passes_bytes_from_layer_to_layer():
    rng = np.random.default_rng(0)
    shapes = {"stem": (3, 3, 3, 32), "expand": (1, 1, 32, 48), "depthwise": (3, 3, 1, 48), "bias": (32,)}
    shapes |= {"project": (1, 1, 48, 32), "shortcut": (1, 1, 32, 32), "head": (32, 40)}
    p = {k: (rng.standard_normal(s) / np.sqrt(np.prod(s[:-1]))).astype(np.float32) for k, s in shapes.items()}
    *batches, x = rng.standard_normal((5, 4, 8, 8, 3), np.float32)
    small = mj.compress(cnn, p, calibration=batches, scheme=mj.Int8())
    assert str(mj.summary(cnn, small, x)).count("bytes to bytes") == 4
    assert small["head"].input_rounding == "rows"
    np.testing.assert_allclose(jax.jit(mj.accelerate(cnn))(small, x), cnn(p, x), atol=0.05)

"""Convolutions run on the kernels also where their weight is no resource."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mnnjax as mj
import opencl_ffi
from support.model_checks import assert_close, normal
from support.region_checks import check


def depthwise(w, x):
    x = jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)))
    numbers = ("NHWC", "HWIO", "NHWC")
    kernel = w.reshape(3, 3, 1, -1)
    y = lax.conv_general_dilated(
        x, kernel, (2, 2), "VALID", dimension_numbers=numbers, feature_group_count=16
    )
    return jax.nn.relu6(y)


W, X = normal(3, 3, 16, 1), normal(2, 12, 12, 16)
PLACES = {
    "parameter": depthwise,
    "closed over": lambda _, x: depthwise(W, x),
    "computed": lambda w, x: depthwise(w / jnp.linalg.norm(w), x),
    "scanned": lambda w, x: lax.map(lambda w: depthwise(w, x), jnp.stack([w, -w])),
}


@pytest.mark.parametrize("place", PLACES)
def test_depthwise_array_runs_on_the_kernels(place, kernels_ran):
    apply = PLACES[place]
    fast = jax.jit(mj.accelerate(apply))
    assert_close(fast(W, X), jax.jit(apply)(W, X))
    assert "depthwise + relu6" in repr(mj.summary(apply, W, X))


def test_array_can_be_trained_and_may_hold_nan():
    def gradient(run):
        return jax.jit(jax.grad(lambda w, x: jnp.sin(run(w, x)).sum(), (0, 1)))(W, X)

    assert_close(gradient(mj.accelerate(depthwise)), gradient(depthwise))
    broken = np.where(np.arange(16)[:, None] == 3, np.float32("nan"), W)
    assert_close(mj.accelerate(depthwise)(broken, X), depthwise(broken, X))


def test_xla_keeps_a_large_weight_that_few_pixels_share():
    def apply(w, x):
        return lax.conv(x, w, (1, 1), "SAME")

    w = normal(64, 64, 3, 3)
    assert mj.summary(apply, w, normal(1, 64, 4, 4))[""].reason == "conv: the scheme left it"
    assert mj.summary(apply, w, normal(1, 64, 32, 32))[""].reason.endswith("; runs as conv")


@pytest.mark.gpu_cases
def test_no_array_is_uploaded_on_every_call():
    device = dataclasses.replace(opencl_ffi.current_device(), is_gpu=True, shares_memory=False)
    with opencl_ffi.use_device(device):
        assert check(depthwise, W, X)[1] == X.nbytes

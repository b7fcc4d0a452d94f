"""What "auto" does on machines that a test builds a `Target` for."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax._ops import planning, policy
from mnnjax._ops.target import Route, Target, current_target, use_target
from support.cases import op_of


def device_with(**traits):
    return dataclasses.replace(opencl_ffi.current_device(), **traits)


def two_layers(weight, x):
    return x @ weight @ weight


def test_this_machine_is_resolved_alike_each_time():
    target = current_target()
    assert target.device == opencl_ffi.current_device()
    assert {target, current_target()} == {target}
    assert current_target("reference").device is None


def test_another_target_retraces_and_says_why_it_has_no_device():
    x, resource, reasons = jnp.ones((8, 256)), mj.pack_quant(np.ones((256, 256))), []
    traced = jax.jit(lambda x: reasons.append(mj.explain(mj.linear, x, resource).reason))
    traced(x)
    with use_target(Target(why_no_device="the driver is missing")):
        assert current_target().route is Route.NO_DEVICE
        traced(x)
        with pytest.raises(opencl_ffi.DeviceError, match="the driver is missing"):
            mj.linear(x, resource, backend="opencl")
    assert "kernels are faster" in reasons[0] and reasons[1] == "the driver is missing"


def test_cuda_leaves_a_long_dense_product_to_xla():
    cuda = Target("gpu", device_with(is_gpu=True, shares_memory=False, runs_in_xla=True))
    weight = mj.pack_dense(np.ones((512, 512), np.float32))
    with use_target(cuda):
        few, many = (str(mj.summary(two_layers, weight, jnp.ones((rows, 512)))) for rows in (1, 4096))
    assert cuda.route is Route.CUDA and "tensor cores" in many and "tensor cores" not in few


def test_a_gpu_with_its_own_memory_runs_regions():
    gpu = Target(device=device_with(is_gpu=True, shares_memory=False), is_chosen=True)
    weight = mj.pack_dense(np.ones((64, 64), np.float32))
    with use_target(gpu):
        (region,) = mj.summary(two_layers, weight, jnp.ones((1, 64))).regions
    assert gpu.route is Route.GPU and region.startswith("region 1: 2 ops")


def test_an_arm_cpu_gets_tiles_for_its_32_registers_whatever_its_driver_reports():
    op, _ = op_of(np.ones((96, 64), np.float32), mj.pack_dense(np.ones((64, 64), np.float32)))

    def source(architecture):
        target = Target(
            device=device_with(
                is_gpu=False, shares_memory=True, vector_width=1, features=frozenset({architecture})
            )
        )
        device = policy.place(op, target).device
        return planning.plan(planning.select(op, device)[0], op, device).launches[0].program.source

    assert "#define ROWS 6\n" in source("arm") and "#define ROWS 2\n" in source("x86")

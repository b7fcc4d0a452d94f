"""A quick run of a region, whose kernels are generated for its sizes and must not outlive it."""

import gc

import jax
import pytest

import mnnjax as mj
import opencl_ffi
from opencl_ffi.memory import memory_of
from opencl_ffi.queue import queue_for
from support.model_checks import normal
from support.region_checks import SMALL, check


def apply(params, x):
    return jax.numpy.cos(x @ params["w"])


@pytest.mark.gpu_cases
def test_a_region_is_right_and_frees_its_programs_with_its_last_executable(gpu):
    def kept():
        gc.collect()
        return len(queue_for(gpu.handle)._builds), len(memory_of(gpu)._entries)

    first, second = (jax.jit(mj.accelerate(lambda *inputs: apply(*inputs))) for _ in range(2))
    (line,), _ = check(apply, SMALL, normal(5, 8))
    assert line == "region 1: 1 op, 160 B up, 160 B down"
    first(SMALL, normal(5, 8)).block_until_ready()
    builds = opencl_ffi.stats().builds
    second(SMALL, normal(5, 8)).block_until_ready()
    assert opencl_ffi.stats().builds == builds
    before = kept()
    other = jax.jit(mj.accelerate(lambda *inputs: apply(*inputs)))
    other(SMALL, normal(4, 8)).block_until_ready()
    assert kept()[0] > before[0]
    del other
    assert kept() == before

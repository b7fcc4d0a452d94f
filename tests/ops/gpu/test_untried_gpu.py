"""A GPU of an unknown kind becomes the default only if real kernels are right on it."""

import dataclasses

import jax
import pytest

import opencl_ffi
from mnnjax._ops import kernel_source
from opencl_ffi import choice

pytestmark = pytest.mark.gpu_cases


@pytest.fixture
def machine(tuned_folder, monkeypatch):
    """A GPU beside a CPU. Each test's GPU has its own name, so that JAX has compiled nothing for it."""
    cpu = opencl_ffi.current_device()
    gpu = dataclasses.replace(cpu, name=str(tuned_folder), platform="Apple", is_gpu=True, shares_memory=False)
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    monkeypatch.setattr(choice, "devices", lambda: [gpu, cpu])
    return gpu, cpu


def default_and_launches():
    before, found = opencl_ffi.stats().launches, []
    with choice._lock:  # `current_device` holds this, and is often first called while tracing.
        jax.eval_shape(lambda: found.append(choice._default.__wrapped__()))
    return found[0], opencl_ffi.stats().launches - before


def test_a_right_gpu_is_checked_once(machine):
    gpu, _ = machine
    device, launches = default_and_launches()
    assert device is gpu and launches >= 5
    assert default_and_launches() == (gpu, 0)


def test_a_wrong_gpu_is_passed_over_and_remembered(machine, monkeypatch):
    source = kernel_source._source
    kernel_source.sources_digest("gpu")
    monkeypatch.setattr(kernel_source, "_source", lambda name: source(name).replace("1.15107012f", "1.2f"))
    for is_first in (True, False):
        with pytest.warns(
            RuntimeWarning, match="left unused.*failed a check of real kernels: The back ends differ"
        ):
            device, launches = default_and_launches()
        assert device is machine[1] and bool(launches) == is_first

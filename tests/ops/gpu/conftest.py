import contextlib
import dataclasses
import gc

import jax
import pytest

import opencl_ffi


@pytest.fixture
def use_gpu(request, kernels_ran):
    """Makes the current device a GPU with the given traits, and with a memory that no other test shares."""
    real = opencl_ffi.current_device()
    own = {"is_gpu": True, "shares_memory": False, "driver": f"{real.driver} {request.node.nodeid}"}
    with contextlib.ExitStack() as stack:
        yield lambda **traits: stack.enter_context(
            opencl_ffi.use_device(dataclasses.replace(real, **own | traits))
        )


@pytest.fixture
def uploaded():
    """The bytes that a call uploads."""

    def count(run, *args):
        before = opencl_ffi.stats().uploaded_bytes
        jax.block_until_ready(run(*args))
        return opencl_ffi.stats().uploaded_bytes - before

    return count


@pytest.fixture
def resident():
    """The bytes of weights on the current device."""

    def count():
        jax.effects_barrier()
        for _ in range(2):  # JAX lets go of an array's host memory at the collection after its own
            gc.collect()
        return opencl_ffi.memory.memory_of(opencl_ffi.current_device()).resident_bytes()

    return count

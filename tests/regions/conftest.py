import dataclasses

import pytest

import opencl_ffi


@pytest.fixture(autouse=True)
def gpu():
    """The current device, which a CPU is made to imitate."""
    device = dataclasses.replace(opencl_ffi.current_device(), is_gpu=True, shares_memory=False)
    with opencl_ffi.use_device(device):
        yield device

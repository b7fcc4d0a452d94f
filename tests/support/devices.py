"""The device on which the CPU's kernels are tested."""

import opencl_ffi


def cpu_device():
    """The current device, unless that is a GPU."""
    return next(
        device for device in (opencl_ffi.current_device(), *opencl_ffi.devices()) if not device.is_gpu
    )

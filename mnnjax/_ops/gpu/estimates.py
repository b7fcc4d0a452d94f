"""How long the kernels of a matrix product take on an NVIDIA GPU, by class of shape.

The figures were fitted on an H200, and are those of one compute unit, so they scale with the device. They
need only rank plans, and tell when to unpack for XLA.
"""

from typing import Any

from mnnjax._ops.convolution.op import Convolution
from opencl_ffi import Device

LAUNCH_SECONDS = 2e-6  # to start a kernel, and for its first loads to arrive
_UNIT_BYTES_PER_SECOND = 32e9  # from memory, while all compute units read
_UNIT_PARTIAL_BYTES_PER_SECOND = 20e9  # of partial sums, which are written and then read


def reading_seconds(size: float, device: Device) -> float:
    return size / (device.compute_units * _UNIT_BYTES_PER_SECOND)


def overlapped(multiplying: float, reading: float) -> float:
    """The time of a kernel that does both at once. Neither hides the other where they take about as long."""
    return (multiplying**4 + reading**4) ** 0.25


def adding_seconds(op: Convolution[Any], device: Device, splits: int, share: float = 1) -> float:
    """The time of the launch that ends a product, of which this share is split. The cache has its loads."""
    passing = 4 * splits * share * op.result.size / (device.compute_units * _UNIT_PARTIAL_BYTES_PER_SECOND)
    return 0 if splits == 1 else 0.8 * LAUNCH_SECONDS + passing

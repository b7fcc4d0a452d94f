"""How long the kernels of a matrix product take on an NVIDIA GPU, by class of shape.

The figures were fitted on an H200, and are those of one compute unit, so they scale with the device. They
need only rank plans, and tell when to unpack for XLA.
"""

from collections.abc import Iterator
from typing import Any

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.gpu.launch import most_splits
from mnnjax._ops.resource import ceil_div
from opencl_ffi import Device

LAUNCH_SECONDS = 3e-6  # to start a kernel, and for its first loads to arrive
_UNIT_BYTES_PER_SECOND = 23e9  # from memory, while all compute units read
_UNIT_CACHED_BYTES_PER_SECOND = 45e9


def reading_seconds(size: float, device: Device) -> float:
    return size / (device.compute_units * _UNIT_BYTES_PER_SECOND)


def adding_seconds(op: Convolution[Any], device: Device, splits: int) -> float:
    """The time of the launch that ends a split-K product."""
    size = 4 * splits * op.result.size
    return (
        0 if splits == 1 else LAUNCH_SECONDS + size / (device.compute_units * _UNIT_CACHED_BYTES_PER_SECOND)
    )


def row_tiles(op: Convolution[Any]) -> int:
    """The tiles of 8 rows that a work-group of a streaming kernel takes. It has 32 channels."""
    return 1 if op.geometry.rows <= 8 else 2


def streaming_groups(op: Convolution[Any]) -> int:
    return ceil_div(op.geometry.rows, 8 * row_tiles(op)) * ceil_div(op.out_channels, 32)


def streaming(op: Convolution[Any], device: Device, picoseconds: float) -> Iterator[tuple[int, int, float]]:
    """For each count of splits, gives that, the groups of the busiest compute unit, and the seconds.

    `picoseconds` is what a compute unit takes for one weight.
    """
    for splits in (1, 2, 3, 4, 6, 8):
        if splits == 1 or 8 * splits <= most_splits(op, device):
            load = ceil_div(streaming_groups(op) * splits, device.compute_units)
            weights = load * 32 * op.resource.spec.depth / splits * (1.1 if load > 4 else 1)
            busy = max(weights * picoseconds * 1e-12, reading_seconds(op.weight_bytes, device))
            yield splits, load, LAUNCH_SECONDS + busy + adding_seconds(op, device, splits)

"""Launches of the GPU kernels, and the groups of arguments that several of them take."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mnnjax._ops import epilogue
from mnnjax._ops.convolution.geometry import Geometry
from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.gpu.merged import later_weights
from mnnjax._ops.kernel_source import Buffer, Group, Signature
from mnnjax._ops.op import Buffers
from mnnjax._ops.resource import TILE, Resource, ceil_div
from mnnjax._ops.weight_format import format_of
from opencl_ffi import Constant, Device, Launch, Program, Scratch

_ELEMENTWISE_GROUP = 128
_SHORTEST_SPLIT = 128  # steps of a sum; a shorter split-K part costs more to add up than to compute
_PARTIAL_SLOT = 9


class Kernel(NamedTuple):
    """A kernel with its arguments."""

    program: Program
    name: str
    args: tuple[Any, ...]

    def launch(self, groups: int, group_size: int) -> Launch:
        return Launch(self.program, self.name, (groups * group_size,), (group_size,), self.args)

    def elementwise(self, items: int, device: Device) -> Launch:
        """A launch of at least `items` items that do not cooperate."""
        size = min(_ELEMENTWISE_GROUP, device.max_group_size)
        return Launch(
            self.program, self.name, (ceil_div(items, size) * size,), (size,), self.args, independent=True
        )


def kernel(
    files: Sequence[str],
    arguments: Mapping[str, Any],
    *,
    name: str | None = None,
    dtype: Any = "float32",
    defines: Mapping[str, Any] = {},
    restrict: bool = True,
) -> Kernel:
    """By default, the kernel is named after the last of `files`. A file with several tests KERNEL_name.

    Args:
        arguments: As for `Signature`.
        restrict: False if items read what others of their group write.
    """
    signature, name = Signature(arguments, restrict=restrict), name or files[-1].removesuffix(".cl")
    return Kernel(
        signature.program("gpu", files, dtype, {**defines, f"KERNEL_{name}": 1}), name, signature.values
    )


def fits(device: Device, group_size: int, local_bytes: int) -> bool:
    return group_size <= device.max_group_size and local_bytes <= device.local_memory


def is_desktop(device: Device) -> bool:
    """Whether an item may have many registers, and buffers are read as fast as images."""
    return any(vendor in device.platform for vendor in ("NVIDIA", "AMD", "Intel"))


def input_group(x: Any, geometry: Geometry, channels: int) -> Group:
    """The input x[batch, height, width, in_channels], and how output pixels map to it."""
    named = {
        ("height", "width", "in_channels"): (*geometry.image, channels),
        ("out_height", "out_width"): geometry.output,
        ("kernel_height", "kernel_width"): geometry.kernel,
        ("stride_y", "stride_x"): geometry.stride,
        ("dilation_y", "dilation_x"): geometry.dilation,
        ("pad_y", "pad_x"): (geometry.padding[0][0], geometry.padding[1][0]),
    }
    sizes = {name: size for names, row in named.items() for name, size in zip(names, row, strict=True)}
    return Group({"x": Buffer("io", x), **sizes})


def layer_input(op: Convolution[Any], buffers: Buffers) -> Group:
    return input_group(buffers["x"], op.geometry, op.resource.spec.in_channels)


def _output(y: Any, bias: Buffer, steps: Group, rows: int, channels: int, is_partial: bool) -> Group:
    sizes = {"rows": rows, "channels": channels, "is_partial": is_partial}
    return Group({"y": Buffer("io", y, is_written=True), "bias": bias, **sizes, "epilogue": steps})


def layer_output(op: Convolution[Any], device: Device, buffers: Buffers) -> Group:
    """What kernels/gpu/output.h takes."""
    steps = op.epilogue_group(device, buffers)
    return _output(buffers.result, op.bias_buffer(buffers), steps, op.geometry.rows, op.out_channels, False)


def partial_output(sums: Scratch, rows: int, channels: int) -> Group:
    """Output of bare float32 sums, with no bias and no epilogue."""
    return _output(
        sums, Buffer("float", Constant(bytes(16))), epilogue.kernel_group((), (), "gpu"), rows, channels, True
    )


def storages(resource: Resource, device: Device) -> list[bool]:
    """Whether the weight is an image: the ways in which it can be stored, best guess first."""
    size = format_of(resource).image_size(resource)
    if size is None or size[0] > device.max_image[0] or size[1] > device.max_image[1]:
        return [False]
    return [False, True] if is_desktop(device) else [True, False]


def float_weight(weight: Any, tile_stride: int, step_stride: int) -> Group:
    """What kernels/gpu/dense_weights.h takes."""
    arguments = {
        "weight": Buffer("float", weight),
        "tile_stride": np.int64(tile_stride),
        "step_stride": step_stride,
    }
    return Group(arguments, headers=("gpu/dense_weights.h",))


def matrix_weight(matrix: Any, width: int) -> Group:
    """A row-major float32 weight. `width` is a multiple of 4."""
    return float_weight(matrix, TILE, width)


def most_splits(op: Convolution[Any], device: Device) -> int:
    """The most split-K parts that a sum is worth, and that the device has room for."""
    room = min(device.max_allocation, device.memory // 8) // (4 * op.geometry.rows * op.out_channels)
    return max(1, min(op.resource.spec.depth // _SHORTEST_SPLIT, room))


def reduced(
    op: Convolution[Any],
    device: Device,
    buffers: Buffers,
    splits: int,
    summing: Callable[[Group], Launch],
    first_channel: int = 0,
) -> list[Launch]:
    """The launch that `summing` makes for an output group, and with split-K, one that adds the parts.

    Args:
        first_channel: A multiple of 4. The parts have only the channels from this one on.
    """
    output, rows = layer_output(op, device, buffers), op.geometry.rows
    if splits == 1:
        return [summing(output)]
    width = op.out_channels - first_channel
    sums = Scratch(4 * splits * rows * width, _PARTIAL_SLOT)
    arguments = {"partial": Buffer("float", sums), "splits": splits, "first_channel": first_channel}
    arguments["output"] = output
    arguments["later"] = later_weights(op, device, buffers, only_biases=True)
    finish = kernel(["finish.cl"], arguments, dtype=op.dtype)
    return [
        summing(partial_output(sums, rows, op.out_channels)),
        finish.elementwise(rows * ceil_div(width, 4), device),
    ]

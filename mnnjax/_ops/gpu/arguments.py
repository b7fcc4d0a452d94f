"""Launches of the GPU kernels, and the argument lists that common.h and weights.h declare."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from mnnjax._ops.geometry import Geometry
from mnnjax._ops.launching import INPUT, clamp_bounds, dtype_code, leaf, program
from mnnjax._ops.problem import Problem
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import TILE, ceil_div
from opencl_ffi import Constant, Device, Image, Launch, Program, Result, Scratch

_ELEMENTWISE_GROUP = 128
_SHORTEST_SLAB = 128  # steps of a sum; a shorter stretch costs more to add up than to compute
_PARTIAL_SLOT = 9


@dataclasses.dataclass(frozen=True)
class Weight:
    """The WEIGHT_PARAMETERS of a kernel, and the defines that go with them."""

    args: tuple[Any, ...] = ()
    bits: int = 0
    is_image: bool = False


def build(file: str, dtype: str, weight: Weight | None = None, *headers: str, **defines: Any) -> Program:
    weight = weight or Weight()
    files = [f"gpu/{name}" for name in ("common.h", "weights.h", *headers, file)]
    quiet = ("-w",)  # some compilers print their warnings to the terminal
    return program(
        *files, options=quiet, IO_TYPE=dtype_code(dtype), BITS=weight.bits, IMAGE=weight.is_image, **defines
    )


def launch(built: Program, kernel: str, groups: int, group_size: int, *args: Any) -> Launch:
    """Python's ints and bools are passed as `int`."""
    typed = tuple(np.int32(argument) if isinstance(argument, int) else argument for argument in args)
    return Launch(built, kernel, (groups * group_size,), (group_size,), typed)


def elementwise(built: Program, kernel: str, items: int, device: Device, *args: Any) -> Launch:
    """A launch of at least `items` items that do not cooperate."""
    group_size = min(_ELEMENTWISE_GROUP, device.max_group_size)
    return launch(built, kernel, ceil_div(items, group_size), group_size, *args)


def fits(device: Device, group_size: int, local_bytes: int) -> bool:
    return group_size <= device.max_group_size and local_bytes <= device.local_memory


def is_desktop(device: Device) -> bool:
    """Whether an item may have many registers, and buffers are read as fast as images."""
    return any(vendor in device.platform for vendor in ("NVIDIA", "AMD", "Intel"))


def input_args(geometry: Geometry, channels: int, x: Any = INPUT) -> tuple[Any, ...]:
    sizes = (*geometry.image, channels, *geometry.output, *geometry.kernel, *geometry.stride)
    return (x, *sizes, *geometry.dilation, geometry.padding[0][0], geometry.padding[1][0])


def output_args(problem: Problem) -> tuple[Any, ...]:
    sizes = (problem.geometry.rows, problem.resource.spec.out_channels)
    return (Result(), leaf(problem, "bias"), *sizes, False, *clamp_bounds(problem))


def bare_output_args(sums: Scratch, rows: int, channels: int) -> tuple[Any, ...]:
    """Output to float32 slabs, with no bias and no activation."""
    return (sums, Constant(bytes(16)), rows, channels, True, np.float32(0), np.float32(0))


def storages(problem: Problem, device: Device) -> list[bool]:
    """Whether the weight is an image: the ways in which it can be stored, best guess first."""
    resource = problem.resource
    if not (isinstance(resource, QuantResource) and resource.spec.is_pointwise):
        return [False]
    tiles, words, _ = resource.codes.shape
    if words * TILE // 4 > device.max_image[0] or tiles > device.max_image[1]:
        return [False]
    return [False, True] if is_desktop(device) else [True, False]


def matrix_weight(matrix: Any, width: int) -> Weight:
    """A row-major float32 weight. `width` is a multiple of 4."""
    return Weight((matrix, np.int64(TILE), width))


def resource_weight(problem: Problem, image: bool = False) -> Weight:
    resource = problem.resource
    if not isinstance(resource, QuantResource):
        return Weight((leaf(problem, "weight"), np.int64(resource.spec.depth * TILE), TILE))
    tiles, words, _ = resource.codes.shape
    codes: Any = leaf(problem, "codes")
    args = (
        Image(codes.index, words * TILE // 4, tiles) if image else codes,
        *(leaf(problem, name) for name in ("scale", "offset", "coefficient")),
        *(words, resource.scale.shape[1], resource.block_size, resource.spec.group_inputs),
        *(resource.scale.dtype == np.float16, resource.symmetric),
    )
    return Weight(args, resource._storage_bits, image)


def scale_defines(resource: QuantResource) -> dict[str, Any]:
    return {"HALF_SCALES": resource.scale.dtype == np.float16, "SYMMETRIC": resource.symmetric}


def most_slabs(problem: Problem, device: Device) -> int:
    """The most stretches that a sum is worth splitting into, and that the device has room for."""
    spec = problem.resource.spec
    slab_bytes = 4 * problem.geometry.rows * spec.out_channels
    room = min(device.max_allocation, device.memory // 8) // slab_bytes
    return max(1, min(spec.depth // _SHORTEST_SLAB, room))


def reduced(
    problem: Problem, device: Device, slabs: int, summing: Callable[[tuple[Any, ...]], Launch]
) -> list[Launch]:
    """The launch that `summing` makes from OUTPUT_PARAMETERS, and, for several slabs, one that adds them."""
    if slabs == 1:
        return [summing(output_args(problem))]
    rows, channels = problem.geometry.rows, problem.resource.spec.out_channels
    sums = Scratch(4 * slabs * rows * channels, _PARTIAL_SLOT)
    finish = build("finish.cl", problem.dtype)
    return [
        summing(bare_output_args(sums, rows, channels)),
        elementwise(
            finish, "finish", rows * ceil_div(channels, 4), device, sums, slabs, *output_args(problem)
        ),
    ]

"""Plans for quantized products on NVIDIA's tensor cores, through inline PTX."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from mnnjax._ops.gpu import arguments
from mnnjax._ops.launching import INPUT, Candidate, candidate, plan_of
from mnnjax._ops.problem import Problem
from mnnjax._ops.resource import ceil_div
from opencl_ffi import Device, DeviceError, Plan, Program, Scratch
from opencl_ffi.queue import queue_for

_MOST_GEMV_ROWS = 32


class Warps(NamedTuple):
    """The defines of tensor.cl."""

    warps: int
    row_tiles: int
    strips: int

    def __repr__(self) -> str:
        return "x".join(map(str, self))


def _is_bfloat(problem: Problem) -> bool:
    return (problem.compute_dtype or problem.dtype) == "bfloat16"


def _steps(problem: Problem) -> int:
    """The steps of 32 inputs in a unit, or 0 if blocks are not whole steps."""
    return math.gcd(problem.resource.block_size, problem.resource.spec.depth, 128) // 32


def _program(problem: Problem, shape: Warps, few_rows: bool, ahead: int = 1) -> Program:
    defines: dict[str, Any] = {name.upper(): value for name, value in shape._asdict().items()}
    defines |= arguments.scale_defines(problem.resource) | {
        "BFLOAT": _is_bfloat(problem),
        "STEPS": _steps(problem),
    }
    weight = arguments.resource_weight(problem)
    return arguments.build(
        "tensor.cl", problem.dtype, weight, "ptx.h", FEW_ROWS=few_rows, AHEAD=ahead, **defines
    )


@functools.cache
def _builds(device: Device, built: Program) -> bool:
    try:
        queue_for(device.handle).build(built)
    except DeviceError:
        return False
    return True


def tensor_gemv(problem: Problem, device: Device, shape: Warps, ahead: int = 1) -> Plan:
    rows, channels = problem.geometry.rows, problem.resource.spec.out_channels
    groups = ceil_div(rows, 8 * shape.row_tiles) * ceil_div(channels, 32 * shape.strips)
    args = (INPUT, *arguments.resource_weight(problem).args, *arguments.output_args(problem))
    built = _program(problem, shape, True, ahead)
    return plan_of(problem, arguments.launch(built, "tensor_gemv", groups, 32 * shape.warps, *args))


def _stage_bytes(problem: Problem, shape: Warps) -> int:
    return 8 * shape.row_tiles * (64 * _steps(problem) + 4)


def _gemm_groups(problem: Problem, shape: Warps) -> int:
    channel_blocks = ceil_div(problem.resource.spec.out_channels, 32 * shape.strips * shape.warps)
    return ceil_div(problem.geometry.rows, 8 * shape.row_tiles) * channel_blocks


def tensor_gemm(problem: Problem, device: Device, shape: Warps, slabs: int) -> Plan:
    rows, inputs = problem.geometry.rows, problem.resource.spec.depth
    built, units = _program(problem, shape, False), inputs // (32 * _steps(problem))
    stage_count, slab_units = ceil_div(rows, 8 * shape.row_tiles) * units, ceil_div(units, slabs)
    stages, slabs = Scratch(stage_count * _stage_bytes(problem, shape)), ceil_div(units, slab_units)
    staging = arguments.elementwise(
        built, "tensor_stages", stage_count * 8 * shape.row_tiles, device, INPUT, stages, rows, inputs
    )
    operands, groups = (
        (stages, *arguments.resource_weight(problem).args),
        _gemm_groups(problem, shape) * slabs,
    )
    launches = arguments.reduced(
        problem,
        device,
        slabs,
        lambda output: arguments.launch(
            built, "tensor_gemm", groups, 32 * shape.warps, *operands, *output, slab_units
        ),
    )
    return plan_of(problem, staging, *launches)


def _applies(problem: Problem, device: Device) -> bool:
    if "NVIDIA" not in device.platform or not problem.geometry.is_plain_product or not _steps(problem):
        return False
    if _is_bfloat(problem):  # its mantissa has no room for a code of 8 bits
        return problem.resource._storage_bits == 4
    return (problem.compute_dtype or problem.dtype) == "float16"


def candidates(problem: Problem, device: Device) -> Iterator[Candidate]:
    """Those that the device's compiler accepts, which older GPUs and other vendors' do not."""
    if not _applies(problem, device):
        return
    rows = problem.geometry.rows
    options: dict[str, Any] = {"reads_halves": True, "rounds_input": True}
    row_tiles = 1 if rows <= 8 else 2
    for shape in [Warps(8, row_tiles, 1), Warps(4, row_tiles, 2)] if 1 < rows <= _MOST_GEMV_ROWS else []:
        local_bytes = 16 * shape.warps * 8 * shape.row_tiles * (8 * shape.strips + 1)
        if arguments.fits(device, 32 * shape.warps, local_bytes) and _builds(
            device, _program(problem, shape, True)
        ):
            yield candidate("batched_gemv", tensor_gemv, shape=shape, **options)
    for shape in [Warps(4, 8, 1), Warps(8, 8, 1)] if rows > 8 else []:
        wanted = 2 * device.compute_units // _gemm_groups(problem, shape)
        slabs = max(1, min(wanted, arguments.most_slabs(problem, device) // 4))
        if arguments.fits(device, 32 * shape.warps, 2 * _stage_bytes(problem, shape)) and _builds(
            device, _program(problem, shape, False)
        ):
            yield candidate("gemm", tensor_gemm, shape=shape, slabs=slabs, **options)

"""Plans for quantized products on NVIDIA's tensor cores, through inline PTX."""

import dataclasses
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
_TO_SM_90A = ((b".target sm_90,", b".target sm_90a,"), (b"//sm_90a ", b""))  # see ptx.h


class Warps(NamedTuple):
    """The defines of tensor.cl."""

    warps: int
    row_tiles: int
    strips: int
    warpgroups: int = 0

    def __repr__(self) -> str:
        return "x".join(map(str, self))


def _is_bfloat(problem: Problem) -> bool:
    return (problem.compute_dtype or problem.dtype) == "bfloat16"


def _steps(problem: Problem) -> int:
    """The steps of 32 inputs in a unit, or 0 if blocks are not whole steps."""
    return math.gcd(problem.resource.block_size, problem.resource.spec.depth, 128) // 32


def _program(problem: Problem, shape: Warps, few_rows: bool) -> Program:
    resource, steps = problem.resource, _steps(problem)
    defines: dict[str, Any] = {name.upper(): value for name, value in shape._asdict().items()}
    defines |= {"FEW_ROWS": few_rows, "BFLOAT": _is_bfloat(problem), "STEPS": steps}
    defines |= {"UNIT_IS_BLOCK": resource.block_size == 32 * steps, **arguments.scale_defines(resource)}
    defines["WHOLE_QUADS"] = resource.spec.out_channels % 4 == 0
    built = arguments.build(
        "tensor.cl", problem.dtype, arguments.resource_weight(problem), "ptx.h", **defines
    )
    return dataclasses.replace(built, edits=_TO_SM_90A) if shape.warpgroups else built


@functools.cache
def _builds(device: Device, built: Program) -> bool:
    try:
        queue_for(device.handle).build(built)
    except DeviceError:
        return False
    return True


def tensor_gemv(problem: Problem, device: Device, shape: Warps) -> Plan:
    rows, channels = problem.geometry.rows, problem.resource.spec.out_channels
    groups = ceil_div(rows, 8 * shape.row_tiles) * ceil_div(channels, 32 * shape.strips)
    args = (INPUT, *arguments.resource_weight(problem).args, *arguments.output_args(problem))
    built = _program(problem, shape, True)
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


def _few_rows(problem: Problem, device: Device) -> Iterator[Candidate]:
    fills_device = problem.resource.spec.out_channels > 64 * device.compute_units
    for warps in (4, 8) if fills_device else (8, 4):
        shape = Warps(warps, 1 if problem.geometry.rows <= 8 else 2, 1)
        local_bytes = 16 * warps * 8 * shape.row_tiles * (8 * shape.strips + 1)
        if arguments.fits(device, 32 * warps, local_bytes) and _builds(
            device, _program(problem, shape, True)
        ):
            yield candidate("batched_gemv", tensor_gemv, reads_halves=True, rounds_input=True, shape=shape)


def _many_rows(problem: Problem, device: Device) -> Iterator[Candidate]:
    rows = problem.geometry.rows
    large = [Warps(4, 8, 1, warpgroups=1), Warps(4, 8, 1), Warps(4, 4, 1)]
    for shape in [Warps(4, 2 if rows <= 16 else 4, 1)] if rows <= _MOST_GEMV_ROWS else large:
        wanted = 2 * device.compute_units // _gemm_groups(problem, shape)
        slabs = max(1, min(wanted, arguments.most_slabs(problem, device) // 4))
        fits = arguments.fits(device, 32 * shape.warps, 2 * _stage_bytes(problem, shape))
        if fits and _builds(device, _program(problem, shape, False)):
            yield candidate(
                "gemm", tensor_gemm, reads_halves=True, rounds_input=True, shape=shape, slabs=slabs
            )


def candidates(problem: Problem, device: Device) -> Iterator[Candidate]:
    """Those that the device's compiler accepts, which that of an older GPU does not."""
    rows = problem.geometry.rows
    if rows == 1 or not _applies(problem, device):
        return
    # Sharing the input through local memory takes a launch more, which only many channels repay.
    has_many_channels = problem.resource.spec.out_channels > 400 * device.compute_units
    if rows > _MOST_GEMV_ROWS:
        families = [_many_rows]
    else:
        families = [_many_rows, _few_rows] if has_many_channels else [_few_rows, _many_rows]
    for family in families:
        yield from family(problem, device)

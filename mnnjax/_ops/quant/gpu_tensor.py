"""Plans for quantized products on NVIDIA's tensor cores, through inline PTX."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.gpu import estimates, launch, tensor_cores
from mnnjax._ops.gpu.merged import later_weights
from mnnjax._ops.kernel_source import Buffer, Config, Group
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.quant.readers import scale_defines
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import ceil_div
from opencl_ffi import Device, Launch, Scratch

_MOST_GEMV_ROWS = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Warps(Config):
    """The defines of tensor.cl."""

    warps: int
    row_tiles: int
    units: int = 1
    warpgroups: bool = False


def _steps(op: Convolution[QuantResource]) -> int:
    """The steps of 32 inputs in a unit, or 0 if blocks are not whole steps."""
    return math.gcd(op.resource.block_size, op.resource.spec.depth, 128) // 32


def _stage_bytes(op: Convolution[QuantResource], shape: Warps) -> int:
    """A unit of input as the warps read it, then its rows' sums."""
    return 8 * shape.row_tiles * (64 * _steps(op) + 4)


def _kernel(
    op: Convolution[QuantResource], shape: Warps, file: str, name: str, **arguments: Any
) -> launch.Kernel:
    resource, steps = op.resource, _steps(op)
    defines = shape.defines() | scale_defines(resource)
    defines |= {"STEPS": steps, "STAGE": _stage_bytes(op, shape) // 16}
    defines |= {"UNIT_IS_BLOCK": resource.block_size == 32 * steps, "WHOLE_QUADS": op.out_channels % 4 == 0}
    return tensor_cores.kernel(
        ["tensor_inputs.h", file],
        arguments,
        name=name,
        dtype=op.dtype,
        operand_type=op.compute_dtype or op.dtype,
        defines=defines,
        for_sm_90a=shape.warpgroups and name == "tensor_gemm",
    )


def _row_tiles(op: Convolution[QuantResource]) -> int:
    """The tiles of 8 rows that a work-group of tensor_gemv takes. It has 32 channels."""
    return 1 if op.geometry.rows <= 8 else 2


def _gemv_groups(op: Convolution[QuantResource]) -> int:
    return ceil_div(op.geometry.rows, 8 * _row_tiles(op)) * ceil_div(op.out_channels, 32)


def tensor_gemv(
    op: Convolution[QuantResource], device: Device, buffers: Buffers, shape: Warps, splits: int
) -> list[Launch]:
    units = op.resource.spec.depth // (32 * _steps(op))
    split_units = ceil_div(units, splits)
    splits = ceil_div(units, split_units)

    def summing(output: Group) -> Launch:
        operands = {
            "x": Buffer("io", buffers["x"]),
            "weight": op.weight_group(device, buffers),
            "output": output,
        }
        operands["later"] = later_weights(op, device, buffers)
        kernel = _kernel(op, shape, "tensor.cl", "tensor_gemv", **operands, split_units=split_units)
        return kernel.launch(_gemv_groups(op) * splits, 32 * shape.warps)

    return launch.reduced(op, device, buffers, splits, summing)


def _gemm_groups(op: Convolution[QuantResource], shape: Warps) -> int:
    channel_blocks = ceil_div(op.out_channels, 32 * shape.warps)
    return ceil_div(op.geometry.rows, 8 * shape.row_tiles) * channel_blocks


def tensor_gemm(
    op: Convolution[QuantResource], device: Device, buffers: Buffers, shape: Warps, splits: int
) -> list[Launch]:
    rows, inputs = op.geometry.rows, op.resource.spec.depth
    units = inputs // (32 * _steps(op))
    stage_count, split_units = ceil_div(rows, 8 * shape.row_tiles) * units, ceil_div(units, splits)
    stages, splits = Scratch(stage_count * _stage_bytes(op, shape)), ceil_div(units, split_units)
    x, staged = Buffer("io", buffers["x"]), Buffer("uint4", stages, is_written=True)
    staging = _kernel(
        op, shape, "tensor_stages.cl", "tensor_stages", x=x, stages=staged, rows=rows, inputs=inputs
    )

    def summing(output: Group) -> Launch:
        operands = {
            "stages": Buffer("uint4", stages),
            "weight": op.weight_group(device, buffers),
            "output": output,
            "later": later_weights(op, device, buffers),
        }
        kernel = _kernel(op, shape, "tensor.cl", "tensor_gemm", **operands, split_units=split_units)
        return kernel.launch(_gemm_groups(op, shape) * splits, 32 * shape.warps)

    return [
        staging.elementwise(stage_count * 8 * shape.row_tiles, device),
        *launch.reduced(op, device, buffers, splits, summing),
    ]


def applies(op: Convolution[QuantResource], device: Device) -> bool:
    if "tensor_cores" not in device.features or not op.geometry.is_plain_product or not _steps(op):
        return False
    if op.resource.levels:
        return False
    return (op.compute_dtype or op.dtype) in ("float16", "bfloat16")


def _few_rows(op: Convolution[QuantResource], device: Device) -> list[Candidate]:
    """Gives the three plans that stream the codes soonest, by estimate."""
    tiles, found = _row_tiles(op), {}
    for splits in (1, 2, 3, 4, 6, 8):
        if splits > 1 and 8 * splits > launch.most_splits(op, device):
            break
        load = ceil_div(_gemv_groups(op) * splits, device.compute_units)  # of the busiest compute unit
        weights = load * 32 * op.resource.spec.depth / splits * (1.1 if load > 4 else 1)
        busy = max(
            weights * (23e-12 if tiles == 1 else 35e-12), estimates.reading_seconds(op.weight_bytes, device)
        )
        # A compute unit has registers for 16 warps, or for more with fewer loads each.
        ahead = 128 if tiles == 1 and load <= 4 and op.resource.storage_bits <= 4 else 64
        shape = Warps(
            warps={1: 16, 2: 8}.get(load, 4), row_tiles=tiles, units=ceil_div(ahead, 32 * _steps(op))
        )
        plan = candidate("batched_gemv", tensor_gemv, rounds_input=True, shape=shape, splits=splits)
        found[plan] = busy + estimates.adding_seconds(op, device, splits)
    return sorted(found, key=found.__getitem__)[:3]


def _many_rows(op: Convolution[QuantResource], device: Device) -> Iterator[Candidate]:
    rows = op.geometry.rows
    large = [Warps(warps=4, row_tiles=8), Warps(warps=4, row_tiles=4)]
    if "warpgroups" in device.features:
        large.insert(0, Warps(warps=4, row_tiles=8, warpgroups=True))
    for shape in [Warps(warps=4, row_tiles=2 if rows <= 16 else 4)] if rows <= _MOST_GEMV_ROWS else large:
        wanted = 2 * device.compute_units // _gemm_groups(op, shape)
        splits = max(1, min(wanted, launch.most_splits(op, device) // 4))
        if launch.fits(device, 32 * shape.warps, 2 * _stage_bytes(op, shape)):
            yield candidate("gemm", tensor_gemm, rounds_input=True, shape=shape, splits=splits)


def candidates(op: Convolution[QuantResource], device: Device) -> Iterator[Candidate]:
    rows = op.geometry.rows
    if rows == 1 or not applies(op, device):
        return
    # Sharing the input through local memory takes a launch more, which only many channels repay.
    has_many_channels = op.out_channels > 400 * device.compute_units
    if rows <= _MOST_GEMV_ROWS and not has_many_channels:
        yield from _few_rows(op, device)
    yield from _many_rows(op, device)
    if rows <= _MOST_GEMV_ROWS and has_many_channels:
        yield from _few_rows(op, device)

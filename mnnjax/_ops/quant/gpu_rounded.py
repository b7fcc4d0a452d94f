"""Plans for kernels/gpu/rounded_gemm.cl: many rows of a model's own product, on NVIDIA's warpgroups."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.gpu import estimates, launch, tensor_cores
from mnnjax._ops.gpu.merged import later_starts, later_weights
from mnnjax._ops.kernel_source import Buffer, Config, Group
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.quant.readers import scale_defines
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import ceil_div, round_up
from opencl_ffi import Device, Launch, Scratch

Product = Convolution[QuantResource]

_FILLERS = 128
_MOST_ROWS = 160  # of a work-group, whose sums then fill the registers
_WIDE_TYPES = {"float32": "k8.f32.tf32.tf32", "float16": "k16.f32.f16.f16", "bfloat16": "k16.f32.bf16.bf16"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ManyRows(Config):
    """The defines of rounded_gemm.cl."""

    rows: int
    warps: int
    stages: int


def _span(op: Product) -> int:
    """The inputs that surely share a block, wherever a multiple of that many starts."""
    return math.gcd(op.resource.block_size, 64)


def _k_tile(op: Product) -> int:
    return 128 // op.result.dtype.itemsize


def _stage_bytes(op: Product, rows: int, warps: int) -> int:
    resource, spans = op.resource, ceil_div(_k_tile(op), _span(op))
    block_bytes = spans * (1 if resource.symmetric else 2) * resource.scale.dtype.itemsize
    return round_up(128 * rows + 32 * warps * (_k_tile(op) * resource.storage_bits // 8 + block_bytes), 1024)


def _wide_product(op: Product, rows: int) -> dict[str, str]:
    """Spells out the warpgroups' instruction for this many rows, as ptx.h takes it."""
    count = rows // 2
    sums, weights = (
        ",".join(f"%{n}" for n in numbers) for numbers in (range(count), range(count, count + 4))
    )
    options = "1, 1, 1" if op.dtype == "float32" else "1, 1, 1, 0"  # Add, negate nothing, transpose nothing.
    name = f"wgmma.mma_async.sync.aligned.m64n{rows}{_WIDE_TYPES[op.dtype]}"
    return {
        "WIDE_PRODUCT": f'"{name} {{{sums}}}, {{{weights}}}, %{count + 4}, {options};"',
        "WIDE_SUMS(sums)": ", ".join(f'"+f"(sums[{n}])' for n in range(count)),
    }


def _rounded_input(op: Product, device: Device, buffers: Buffers) -> tuple[Any, list[Launch]]:
    """Gives the input as the warpgroups read it, and the launch that rounds one of float32."""
    if op.dtype != "float32":
        return buffers["x"], []
    quads = op.operands["x"].size // 4
    rounded = Scratch(16 * quads)
    arguments = {"x": Buffer("float4", buffers["x"]), "rounded": Buffer("uint4", rounded, is_written=True)}
    kernel = launch.kernel(["tf32.h", "round_to_tf32.cl"], arguments | {"quads": np.int64(quads)})
    return rounded, [kernel.elementwise(quads, device)]


def _gemm_groups(op: Product, shape: ManyRows) -> int:
    return ceil_div(op.geometry.rows, shape.rows) * ceil_div(op.out_channels, 32 * shape.warps)


def rounded_gemm(op: Product, device: Device, buffers: Buffers, shape: ManyRows, splits: int) -> list[Launch]:
    k_tiles = op.resource.spec.depth // _k_tile(op)
    split_tiles = ceil_div(k_tiles, splits)
    splits = ceil_div(k_tiles, split_tiles)
    # A third warpgroup leaves an item 168 registers, unless the fillers give up all but 56 of theirs.
    shares_registers = shape.warps == 8 and shape.rows > 96
    defines = shape.defines() | _wide_product(op, shape.rows) | scale_defines(op.resource)
    defines |= {
        "WARPGROUPS": True,
        "NATIVE_MATH": True,
        "FILLERS": _FILLERS,
        "SUM_REGISTERS": 224 if shares_registers else 0,
    }
    defines |= {
        "SPAN": _span(op),
        "WHOLE_QUADS": True,
        "BLOCK_SIZE": op.resource.block_size,
        "STAGE": _stage_bytes(op, shape.rows, shape.warps) // 16,
    }
    x, rounding = _rounded_input(op, device, buffers)

    def summing(output: Group) -> Launch:
        arguments = {"x": Buffer("io", x), "weight": op.weight_group(device, buffers), "output": output}
        kernel = tensor_cores.kernel(
            ["tf32.h", "rounded_weights.h", "rounded_gemm.cl"],
            arguments | {"split_tiles": split_tiles, "later": later_weights(op, device, buffers)},
            dtype=op.dtype,
            operand_type=op.dtype,
            defines=defines,
            for_sm_90a=True,
            registers=168 if shares_registers else None,
        )
        return kernel.launch(_gemm_groups(op, shape) * splits, 32 * shape.warps + _FILLERS)

    return [*rounding, *launch.reduced(op, device, buffers, splits, summing)]


def _gemm_seconds(op: Product, device: Device, shape: ManyRows, splits: int) -> float:
    """Work-groups run in waves of one per compute unit. A k-tile's time is part decoding and part rows."""
    warpgroups, is_float32 = shape.warps // 4, op.dtype == "float32"
    decoding = 0.26 * warpgroups * (1.4 if op.resource.storage_bits in (5, 6, 7) or op.resource.levels else 1)
    decoding += 0.004 * warpgroups * (op.resource.storage_bits - 4)
    per_tile = (decoding + max(0.0036, 0.0016 * warpgroups) * shape.rows) * (0.8 if is_float32 else 1)
    per_group = per_tile * ceil_div(op.resource.spec.depth // _k_tile(op), splits) + 0.7
    per_group += 0.008 * shape.rows * warpgroups  # for its stores, with a typical epilogue
    waves = ceil_div(_gemm_groups(op, shape) * splits, device.compute_units)
    busy = max(waves * per_group * 1e-6, estimates.reading_seconds(op.weight_bytes, device))
    rounding = 2e-6 + estimates.reading_seconds(op.operands["x"].size * 4, device) if is_float32 else 0
    return 2e-6 + rounding + busy + estimates.adding_seconds(op, device, splits)


def _applies(op: Product, device: Device) -> bool:
    if not (op.may_round and tensor_cores.has_large_local_memory(device) and op.geometry.is_plain_product):
        return False
    return _span(op) >= 16 and op.resource.spec.depth % _k_tile(op) == op.out_channels % 4 == 0


def plans(op: Product, device: Device) -> dict[Candidate, float]:
    """Gives the plans that apply, with their estimated seconds."""
    if not _applies(op, device):
        return {}
    fewest_blocks, found = ceil_div(op.geometry.rows, _MOST_ROWS), {}
    heights = {round_up(ceil_div(op.geometry.rows, fewest_blocks + more), 16) for more in range(4)}
    for rows, warps in itertools.product(sorted(heights), (8, 4, 12)):
        # A third warpgroup leaves few registers. A warp of fillers copies from one weight.
        if (warps == 12 and rows > 64) or any(start % (8 * warps) for start in later_starts(op)):
            continue
        stages = min(6, tensor_cores.local_bytes(device) // _stage_bytes(op, rows, warps))
        shape = ManyRows(rows=rows, warps=warps, stages=stages)
        for splits in range(1, min(launch.most_splits(op, device) // 2, 16) + 1) or [1]:
            plan = candidate("rounded", rounded_gemm, shape=shape, splits=splits)
            found[plan] = _gemm_seconds(op, device, shape, splits)
    return found

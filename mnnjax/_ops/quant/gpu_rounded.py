"""Plans for kernels/gpu/rounded_gemm.cl: many rows of a model's own product, on NVIDIA's warpgroups."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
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
# A *team* is the warps that multiply, and the slices among them, which divide a sum without a second launch.
# Each of its warpgroups adds these microseconds to a k-tile: to decode, and for each row. Decoding is limited
# by the instructions issued, and hardly overlaps with the tensor cores' work.
# A row costs more in slices, since each reads inputs of its own.
_TEAMS = {
    (8, 1): (0.27, 0.0015),
    (8, 2): (0.26, 0.0019),
    (4, 1): (0.37, 0.0013),
    (12, 1): (0.21, 0.002),
    (12, 3): (0.23, 0.002),
}
_WIDE_TYPES = {"float32": "k8.f32.tf32.tf32", "float16": "k16.f32.f16.f16", "bfloat16": "k16.f32.bf16.bf16"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ManyRows(Config):
    """The defines of rounded_gemm.cl."""

    rows: int
    warps: int
    stages: int
    slices: int = 1

    @property
    def channels(self) -> int:
        return 32 * self.warps // self.slices


def _span(op: Product) -> int:
    """The inputs that surely share a block, wherever a multiple of that many starts."""
    return math.gcd(op.resource.block_size, 64)


def _k_tile(op: Product) -> int:
    return 128 // op.result.dtype.itemsize


def _stage_bytes(op: Product, rows: int, channels: int) -> int:
    resource, spans = op.resource, ceil_div(_k_tile(op), _span(op))
    block_bytes = spans * (1 if resource.symmetric else 2) * resource.scale.dtype.itemsize
    return round_up(128 * rows + channels * (_k_tile(op) * resource.storage_bits // 8 + block_bytes), 1024)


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


def _row_blocks(op: Product, shape: ManyRows) -> int:
    return ceil_div(op.geometry.rows, shape.rows)


def _channel_blocks(op: Product, shape: ManyRows) -> int:
    return ceil_div(op.out_channels, shape.channels)


def _k_tiles(op: Product) -> int:
    return op.resource.spec.depth // _k_tile(op)


def rounded_gemm(
    op: Product, device: Device, buffers: Buffers, shape: ManyRows, splits: int, whole_blocks: int = 0
) -> list[Launch]:
    """The first `whole_blocks` of channels are not split, and have a launch of their own."""
    split_tiles = ceil_div(_k_tiles(op), splits)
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
        "STAGE": _stage_bytes(op, shape.rows, shape.channels) // 16,
    }
    x, launches = _rounded_input(op, device, buffers)

    def summing(blocks: range, tiles: int, output: Group) -> Launch:
        arguments = {"x": Buffer("io", x), "weight": op.weight_group(device, buffers), "output": output}
        arguments |= {"first_channel": shape.channels * blocks.start, "channel_blocks": len(blocks)}
        kernel = tensor_cores.kernel(
            ["tf32.h", "rounded_weights.h", "rounded_gemm.cl"],
            arguments | {"split_tiles": tiles, "later": later_weights(op, device, buffers)},
            dtype=op.dtype,
            operand_type=op.dtype,
            defines=defines,
            for_sm_90a=True,
            registers=168 if shares_registers else None,
        )
        groups = _row_blocks(op, shape) * len(blocks) * ceil_div(_k_tiles(op), tiles)
        return kernel.launch(groups, 32 * shape.warps + _FILLERS)

    if whole_blocks:
        launches.append(summing(range(whole_blocks), _k_tiles(op), launch.layer_output(op, device, buffers)))
    splitting = functools.partial(summing, range(whole_blocks, _channel_blocks(op, shape)), split_tiles)
    splits, first_channel = ceil_div(_k_tiles(op), split_tiles), shape.channels * whole_blocks
    return launches + launch.reduced(op, device, buffers, splits, splitting, first_channel)


def _launch_seconds(op: Product, device: Device, shape: ManyRows, blocks: int, splits: int) -> float:
    """Work-groups run in waves of one per compute unit."""
    decoding, per_row = _TEAMS[shape.warps, shape.slices]
    decoding += 0.22 if op.resource.storage_bits in (5, 6, 7) else 0.1 if op.resource.levels else 0
    per_turn = shape.warps / 4 * (decoding + per_row * shape.rows) * (0.8 if op.dtype == "float32" else 1)
    per_group = 0.7 + per_turn * ceil_div(_k_tiles(op), splits * shape.slices)
    per_group += 0.001 * shape.rows * (shape.warps + shape.channels / 32)  # for its sums and their epilogue
    waves = ceil_div(_row_blocks(op, shape) * blocks * splits, device.compute_units)
    reading = estimates.reading_seconds(op.weight_bytes * blocks / _channel_blocks(op, shape), device)
    return estimates.LAUNCH_SECONDS + estimates.overlapped(waves * per_group * 1e-6, reading)


def _seconds(op: Product, device: Device, shape: ManyRows, splits: int, whole_blocks: int) -> float:
    split_blocks = _channel_blocks(op, shape) - whole_blocks
    seconds = _launch_seconds(op, device, shape, split_blocks, splits)
    seconds += estimates.adding_seconds(op, device, splits, split_blocks / _channel_blocks(op, shape))
    if whole_blocks:
        seconds += _launch_seconds(op, device, shape, whole_blocks, 1)
    if op.dtype == "float32":
        seconds += estimates.LAUNCH_SECONDS + estimates.reading_seconds(op.operands["x"].size * 4, device)
    return seconds


def _applies(op: Product, device: Device) -> bool:
    if not (op.may_round and tensor_cores.has_large_local_memory(device) and op.geometry.is_plain_product):
        return False
    return _span(op) >= 16 and op.resource.spec.depth % _k_tile(op) == op.out_channels % 4 == 0


def _shapes(op: Product, device: Device) -> Iterator[ManyRows]:
    fewest_blocks = ceil_div(op.geometry.rows, _MOST_ROWS)
    heights = {round_up(ceil_div(op.geometry.rows, fewest_blocks + more), 8) for more in range(4)}
    for rows, (warps, slices) in itertools.product(sorted(heights), _TEAMS):
        channels = 32 * warps // slices
        # A third warpgroup leaves few registers. A warp of fillers copies from one weight.
        if (warps == 12 and rows > 64) or any(start % (channels // 4) for start in later_starts(op)):
            continue
        stages = min(3 * slices + 3, tensor_cores.local_bytes(device) // _stage_bytes(op, rows, channels))
        yield ManyRows(rows=rows, warps=warps, slices=slices, stages=stages // slices * slices)


def _divisions(op: Product, device: Device, shape: ManyRows) -> Iterator[tuple[int, int]]:
    """Yields numbers of splits and of whole blocks. All blocks are split, or just those of the last wave."""
    most_splits, row_blocks = min(launch.most_splits(op, device) // 2, 16), _row_blocks(op, shape)
    yield from ((splits, 0) for splits in range(1, max(1, most_splits) + 1))
    blocks, units = _channel_blocks(op, shape), device.compute_units
    whole_blocks = row_blocks * blocks // units * units // row_blocks
    if 0 < whole_blocks < blocks:
        filling = units // (row_blocks * (blocks - whole_blocks))
        yield from ((splits, whole_blocks) for splits in range(2, min(most_splits, filling) + 1))


def plans(op: Product, device: Device) -> dict[Candidate, float]:
    """Gives the plans that apply, with their estimated seconds."""
    found = {}
    for shape in _shapes(op, device) if _applies(op, device) else ():
        for splits, whole_blocks in _divisions(op, device, shape):
            plan = candidate("rounded", rounded_gemm, shape=shape, splits=splits, whole_blocks=whole_blocks)
            found[plan] = _seconds(op, device, shape, splits, whole_blocks)
    return found

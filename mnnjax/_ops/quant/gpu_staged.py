"""Plans for kernels/gpu/staged_gemv.cl: few rows of a model's own product, on NVIDIA's tensor cores."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.gpu import estimates, launch, tensor_cores
from mnnjax._ops.gpu.merged import later_weights
from mnnjax._ops.gpu.prologue import GATE, Formula, GatedResult
from mnnjax._ops.kernel_source import Buffer, Config, Group
from mnnjax._ops.op import Buffers, Candidate, candidate, nbytes
from mnnjax._ops.quant.readers import scale_defines
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import TILE, ceil_div, round_up
from opencl_ffi import Device, Launch

Product = Convolution[QuantResource]

_MOST_COLUMNS = 32
_MOST_WARPS, _STAGES = 16, 2
_STAGE_STEPS = 256  # the inputs of a chunk times a warp's tiles, which repay a turn's own instructions
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_LEVEL_TABLE_BYTES = 32 << 10
_MOST_COMPUTED_BYTES = 40 << 10  # Every work-group computes them all, so more cost more than a launch.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Warps(Config):
    """The defines of staged_gemv.cl that a plan chooses."""

    groups: int
    slices: int
    tiles: int
    chunk: int
    stages: int
    in_bytes: bool  # whether the arithmetic is that of staged_bytes.h

    @property
    def count(self) -> int:
        return self.groups * self.slices


def _span(op: Product) -> int:
    return math.gcd(op.resource.block_size, op.resource.spec.depth, 64)


def _columns(op: Product) -> int:
    return op.geometry.rows * op.result.dtype.itemsize // 2


def _operand_type(op: Product, shape: Warps) -> str:
    """As staged_halves.h explains, float32 meets levels in float16."""
    is_float16 = op.dtype == "float16" or (op.dtype == "float32" and op.resource.levels)
    return "float16" if is_float16 and not shape.in_bytes else "bfloat16"


def _split_chunks(op: Product, shape: Warps, splits: int) -> int:
    return ceil_div(op.resource.spec.depth // shape.chunk, splits)


def _stage_bytes(op: Product, shape: Warps) -> int:
    resource = op.resource
    block_bytes = (1 if resource.symmetric else 2) * resource.scale.dtype.itemsize
    channel_bytes = shape.chunk * resource.storage_bits // 8 + shape.chunk // _span(op) * block_bytes
    return shape.tiles * round_up(TILE * channel_bytes, 128)


def _ring_bytes(op: Product, shape: Warps) -> int:
    return max(
        shape.stages * _stage_bytes(op, shape),
        round_up(op.geometry.rows * (4 * shape.tiles * TILE + 16), 128),
    )


def _local_bytes(op: Product, shape: Warps, splits: int) -> int:
    """Counts all that the kernel declares, but for the sources of a prologue."""
    rows, span = op.geometry.rows, _span(op)
    spans = rows * _split_chunks(op, shape, splits) * shape.chunk // span
    table = _LEVEL_TABLE_BYTES if op.resource.levels else 0
    staged = spans * (3 * span + 16) if shape.in_bytes else table + 4 * spans * _columns(op) // rows + 16
    inputs = spans * span * op.result.dtype.itemsize + 64 * rows
    return inputs + staged + shape.count * (_ring_bytes(op, shape) + 128)


def _channel_blocks(op: Product, shape: Warps) -> int:
    return ceil_div(op.out_channels, shape.groups * shape.tiles * TILE)


def staged_gemv(op: Product, device: Device, buffers: Buffers, shape: Warps, splits: int) -> list[Launch]:
    x, resource, items = buffers["x"], op.resource, 32 * shape.count
    chunks, split_chunks = resource.spec.depth // shape.chunk, _split_chunks(op, shape, splits)
    splits = ceil_div(chunks, split_chunks)
    defines = (
        shape.defines() | scale_defines(resource) | {"BLOCK_SIZE": resource.block_size, "SPAN": _span(op)}
    )
    defines |= {"ROWS": op.geometry.rows, "CHUNKS": chunks, "SPLIT_CHUNKS": split_chunks, "NATIVE_MATH": True}
    defines |= {"RING_UNITS": _ring_bytes(op, shape) // 16, "WHOLE_QUADS": op.out_channels % 4 == 0}
    arithmetic = "staged_bytes.h" if shape.in_bytes else "staged_halves.h"
    room = tensor_cores.local_bytes(device) - _local_bytes(op, shape, splits)
    inputs: dict[str, Any] = (
        {"sources": x.whole("x", items, room)} if isinstance(x, Formula) else {"x": Buffer("io", x)}
    )
    if isinstance(result := buffers.result, GatedResult):
        inputs["gating"], buffers = result.gate, Buffers(buffers.operands, result.place)

    def summing(output: Group) -> Launch:
        weights = {"weight": op.weight_group(device, buffers), "later": later_weights(op, device, buffers)}
        kernel = tensor_cores.kernel(
            ["formulas.h", "staged_weights.h", arithmetic, "staged_gemv.cl"],
            {**inputs, **weights, "output": output},
            dtype=op.dtype,
            operand_type=_operand_type(op, shape),
            defines=defines,
            registers=tensor_cores.registers_for(shape.count),
            for_sm_90a=tensor_cores.has_large_local_memory(device),
        )
        return kernel.launch(_channel_blocks(op, shape) * splits, items)

    return launch.reduced(op, device, buffers, splits, summing)


def _seconds(op: Product, device: Device, shape: Warps, splits: int) -> float:
    """A compute unit stages its inputs, then multiplies while the codes arrive. Its warps run in fours."""
    chunks = _split_chunks(op, shape, splits)
    waves = ceil_div(_channel_blocks(op, shape) * splits, device.compute_units)
    decoding = 9.0 if op.resource.levels else 5.8
    picoseconds = 8.3 if shape.in_bytes else decoding + 6.5 * ceil_div(_columns(op), 8)
    weights = round_up(shape.count, 4) * shape.tiles * TILE * ceil_div(chunks, shape.slices) * shape.chunk
    multiplying, reading = (
        waves * weights * picoseconds * 1e-12,
        estimates.reading_seconds(op.weight_bytes, device),
    )
    staging = waves * estimates.reading_seconds(
        2 * _columns(op) * chunks * shape.chunk * device.compute_units, device
    )
    busy = estimates.overlapped(multiplying, reading)
    return estimates.LAUNCH_SECONDS + staging + busy + estimates.adding_seconds(op, device, splits)


def _has_halves(op: Product) -> bool:
    return [2 * resource.spec.out_channels for resource in op.resources] == [op.out_channels] * 2


def _shapes(op: Product, device: Device) -> Iterator[tuple[Warps, int]]:
    """Each compute unit gets one work-group, unless that would need too many warps."""
    depth, in_bytes = op.resource.spec.depth, op.geometry.rows <= 2 and not op.resource.levels
    # In a tie, few rows prefer the finer tiles, and more rows prefer those that share a read of the inputs.
    for tiles, splits in itertools.product((1, 2) if _columns(op) <= 8 else (2, 1), _SPLITS):
        chunk, all_groups = math.gcd(depth, _STAGE_STEPS // tiles), ceil_div(op.out_channels, tiles * TILE)
        if splits > min(launch.most_splits(op, device), depth // chunk):
            continue
        groups = ceil_div(all_groups, max(1, device.compute_units // splits))
        groups = round_up(ceil_div(groups, ceil_div(groups, _MOST_WARPS)), 2 if _has_halves(op) else 1)
        chunks = ceil_div(depth // chunk, splits)
        for most_warps in (_MOST_WARPS, _MOST_WARPS // 2):
            turns = ceil_div(chunks, max(1, most_warps // groups))
            sizes = {"groups": groups, "slices": ceil_div(chunks, turns), "tiles": tiles, "chunk": chunk}
            shape = Warps(**sizes, stages=min(_STAGES, turns), in_bytes=in_bytes)
            if _local_bytes(op, shape, splits) <= tensor_cores.local_bytes(device):
                yield shape, splits
                break


def applies(op: Product, device: Device) -> bool:
    if not (op.may_round and "tensor_cores" in device.features and op.geometry.is_plain_product):
        return False
    return _columns(op) <= _MOST_COLUMNS and _span(op) >= max(32, 4 * op.resource._planes.per_word)


def plans(op: Product, device: Device) -> dict[Candidate, float]:
    """Gives the plans that apply, with their estimated seconds."""
    found = {}
    for shape, splits in _shapes(op, device) if applies(op, device) else ():
        can_compute = {"x": nbytes(op.operands["x"]) <= _MOST_COMPUTED_BYTES, GATE: _has_halves(op)}
        computes = tuple(name for name, can in can_compute.items() if can and splits == 1)
        plan = candidate("rounded", staged_gemv, computes=computes, shape=shape, splits=splits)
        found[plan] = _seconds(op, device, shape, splits)
    return found

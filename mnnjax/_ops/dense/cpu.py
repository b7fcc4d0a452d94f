"""CPU plans for float weights. The direct and depthwise plans serve quantized weights too."""

from collections.abc import Iterator
from typing import Any

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.cpu.launch import layer_arguments, task_launch
from mnnjax._ops.cpu.work import group_tiles, product_cycles, register_tile, split_work, worker_count
from mnnjax._ops.long_sums import long_sum_defines
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.resource import TILE, ceil_div, round_up
from opencl_ffi import Device, Launch

_WINOGRAD_INPUT_BYTES = 1 << 21  # of a worker's transformed patches
_FEW_ROWS = 8  # Above this, widening a panel once costs less than doing so for every four rows.


def _reads_in_place(op: Convolution[Any], register_rows: int) -> bool:
    """Whether the kernel reads the input where it lies, since with few outputs a copy does not pay.

    It cannot with twelve rows in registers, since their addresses would need more registers than there are.
    """
    is_plain = op.geometry.is_plain_product and op.resource.groups == 1 and op.dtype == "float32"
    return is_plain and op.out_channels <= 192 and op.geometry.rows >= 32 and register_rows <= 6


def direct(
    op: Convolution[Any],
    device: Device,
    buffers: Buffers,
    *,
    block_rows: int,
    chunk: int,
    part_tiles: int = 32,
) -> list[Launch]:
    spec, (rows, tiles) = op.resource.spec, register_tile(device)
    workers = worker_count(device, product_cycles(op, device))
    split = split_work(
        op.geometry.rows,
        group_tiles(op),
        ceil_div(workers, spec.groups),
        unit=(rows, tiles),
        largest=(block_rows, part_tiles),
        row_cost=0.3,
        tile_cost=3,
    )
    pitch = chunk + TILE
    arguments = layer_arguments(op, device, buffers) | split.sizes()
    arguments["weight"] = op.weight_group(device, buffers)
    arguments["chunk"] = round_up(ceil_div(spec.depth, ceil_div(spec.depth, chunk)), 8)
    scratch = {
        "panels": (tiles * pitch + 2 * TILE) * TILE,  # with room for view.h
        "inputs": split.block_rows * pitch,
        "partial": split.part_tiles * split.block_rows * TILE,
    }
    return [
        task_launch(
            ["multiply.h", "unfold.h", "direct.cl"],
            arguments,
            dtype=op.dtype,
            defines={"ROWS": rows, "TILES": tiles, "PITCH": pitch, "IN_PLACE": _reads_in_place(op, rows)},
            tasks=split.tasks * spec.groups,
            workers=workers,
            scratch=scratch,
        )
    ]


def direct_candidates(algorithm: str) -> Iterator[Candidate]:
    sizes = ((144, 256, 32), (72, 256, 32), (288, 256, 16), (48, 256, 64), (96, 384, 32))
    for block_rows, chunk, part_tiles in sizes:
        yield candidate(algorithm, direct, block_rows=block_rows, chunk=chunk, part_tiles=part_tiles)


def depthwise(op: Convolution[Any], device: Device, buffers: Buffers, *, pixels: int) -> list[Launch]:
    geometry, spec = op.geometry, op.resource.spec
    workers = worker_count(device, 2 * product_cycles(op, device))
    lines = 1 if geometry.is_plain_product else geometry.batch * geometry.output[0]
    shares = min(lines, 4 * workers)
    line_parts = ceil_div(workers, shares)
    defines = {"PIXELS": pixels, "MULTIPLIED": int(spec.group_outputs > 1), **long_sum_defines(spec.depth)}
    if geometry.kernel[1] in (3, 5) and geometry.stride[1] <= 2 and geometry.dilation[1] == 1:
        defines |= {"KERNEL_W": geometry.kernel[1], "STRIDE_W": geometry.stride[1]}
    own = {"weight": op.weight_group(device, buffers), "line_parts": line_parts}
    return [
        task_launch(
            ["depthwise.cl"],
            layer_arguments(op, device, buffers) | own,
            dtype=op.dtype,
            defines=defines,
            tasks=shares * line_parts,
            workers=workers,
            scratch={"panels": round_up(spec.out_channels, TILE) * spec.depth},
        )
    ]


def depthwise_candidates(algorithm: str) -> list[Candidate]:
    return [candidate(algorithm, depthwise, pixels=pixels) for pixels in (6, 4)]


def suits_depthwise(op: Convolution[Any]) -> bool:
    """With many outputs for each input channel, the direct kernel fills its tiles and is faster."""
    return op.resource.spec.is_depthwise and op.resource.spec.group_outputs < 8


def _patch_grid(op: Convolution[Any]) -> tuple[int, int]:
    height, width = op.geometry.output
    return ceil_div(height, 4), ceil_div(width, 4)


def winograd(
    op: Convolution[Any], device: Device, buffers: Buffers, *, block_rows: int, chunk: int
) -> list[Launch]:
    spec, (rows, tiles) = op.resource.spec, register_tile(device)
    patches_h, patches_w = _patch_grid(op)
    chunks = ceil_div(spec.in_channels, chunk)
    workers = worker_count(device, product_cycles(op, device) / 3)
    split = split_work(
        op.geometry.batch * patches_h * patches_w,
        ceil_div(spec.out_channels, TILE),
        workers,
        unit=(2, tiles),
        largest=(min(block_rows, _WINOGRAD_INPUT_BYTES // (36 * 4 * chunks * chunk)), spec.out_channels),
        row_cost=0.6,
        tile_cost=3.5,
        keeps_rows=True,
    )
    zeros = round_up(max(spec.in_channels, tiles * TILE), TILE)
    # Each point's matrix has a tile of slack, so that they fall in different cache sets.
    weight_plane, sum_plane = tiles * chunk * TILE + TILE, split.block_rows * tiles * TILE + TILE
    input_plane = split.block_rows * chunk + TILE
    arguments = layer_arguments(op, device, buffers) | split.sizes()
    arguments |= {"weight": op.weight_group(device, buffers), "patches_h": patches_h, "patches_w": patches_w}
    arguments |= {"zero_floats": zeros, "sum_plane": sum_plane, "input_plane": input_plane}
    return [
        task_launch(
            ["multiply.h", "winograd.cl"],
            arguments,
            dtype=op.dtype,
            defines={
                "ROWS": rows,
                "TILES": tiles,
                "PITCH": chunk,
                "TRANSFORMED": 1,
                "WEIGHT_PLANE": weight_plane,
            },
            tasks=split.tasks,
            workers=workers,
            scratch={
                "zeros": zeros,
                "weights": 6 * weight_plane,
                "sums": 36 * sum_plane,
                "inputs": 36 * chunks * input_plane,
            },
        )
    ]


def _winograd_pays(op: Convolution[Any]) -> bool:
    """Compares cycles: 36 products per patch and the three transforms, against 9 products per pixel."""
    spec, (patches_h, patches_w) = op.resource.spec, _patch_grid(op)
    patches, tiles = op.geometry.batch * patches_h * patches_w, ceil_div(spec.out_channels, TILE)
    pairs = spec.in_channels * tiles
    cycles = (40 * patches + 130) * pairs + patches * (24 * round_up(spec.in_channels, 8) + 900 * tiles)
    return cycles < 9 * op.geometry.rows * pairs


def few_rows(
    op: Convolution[Any], device: Device, buffers: Buffers, *, tasks_per_worker: int
) -> list[Launch]:
    workers = worker_count(device, product_cycles(op, device))
    pitch = round_up(op.resource.spec.depth, TILE) + TILE
    rows = min(op.geometry.rows, 4)
    tasks = min(ceil_div(op.out_channels, TILE), tasks_per_worker * workers)
    own = {"weight": op.weight_group(device, buffers), "pitch": pitch, "tile_parts": tasks}
    return [
        task_launch(
            ["unfold.h", "dense_rows.cl"],
            layer_arguments(op, device, buffers) | own,
            dtype=op.dtype,
            defines={"ROWS": rows},
            tasks=tasks * ceil_div(op.geometry.rows, rows),
            workers=workers,
            scratch={"inputs": rows * pitch},
        )
    ]


def candidates(op: Convolution[Any], device: Device) -> Iterator[Candidate]:
    winograds = [
        candidate("winograd", winograd, reads_halves=False, block_rows=block_rows, chunk=chunk)
        for block_rows, chunk in ((60, 64), (36, 64), (24, 64), (60, 128))
    ]
    depthwises = depthwise_candidates("depthwise")
    directs = list(direct_candidates("direct"))
    streaming = [
        candidate(name, few_rows, tasks_per_worker=count)
        for name in ("gemv", "batched_gemv")
        for count in (8, 2)
    ]
    directs = streaming + directs if op.geometry.rows <= _FEW_ROWS else directs + streaming
    if "winograd" in op.algorithms() and _winograd_pays(op):
        return iter(winograds + directs + depthwises)
    if suits_depthwise(op):
        return iter(depthwises + directs)
    return iter(directs + winograds + depthwises)

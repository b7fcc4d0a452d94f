"""CPU plans for float weights. The direct and depthwise plans serve quantized weights too."""

from collections.abc import Iterator

from mnnjax._ops.algorithms import applicable
from mnnjax._ops.cpu import product_cycles, register_tile, split_work, task_plan, weight_access, worker_count
from mnnjax._ops.launching import Candidate, candidate, leaf
from mnnjax._ops.problem import Problem
from mnnjax._ops.resource import TILE, ceil_div, round_up
from opencl_ffi import Device, Plan

_WINOGRAD_INPUT_BYTES = 1 << 21  # of a worker's transformed patches


def direct(problem: Problem, device: Device, *, block_rows: int, chunk: int, part_tiles: int = 32) -> Plan:
    spec, (rows, tiles) = problem.resource.spec, register_tile(device)
    header, weights, defines = weight_access(problem)
    workers = worker_count(device, product_cycles(problem, device))
    # A group that does not start on a tile's edge can reach into one tile more.
    straddles = spec.groups > 1 and spec.group_outputs % TILE != 0
    split = split_work(
        problem.geometry.rows,
        ceil_div(spec.group_outputs, TILE) + straddles,
        ceil_div(workers, spec.groups),
        unit=(rows, tiles),
        largest=(block_rows, part_tiles),
        row_cost=0.3,
        tile_cost=3,
    )
    pitch = chunk + TILE
    return task_plan(
        problem,
        ["multiply.h", "unfold.h", header, "direct.cl"],
        [leaf(problem, "bias"), *weights],
        defines=defines | {"ROWS": rows, "TILES": tiles, "PITCH": pitch},
        sizes=split.sizes() | {"chunk": round_up(ceil_div(spec.depth, ceil_div(spec.depth, chunk)), 8)},
        tasks=split.tasks * spec.groups,
        workers=workers,
        worker_floats=tiles * pitch * TILE + split.block_rows * (pitch + split.part_tiles * TILE),
    )


def direct_candidates(algorithm: str) -> Iterator[Candidate]:
    for block_rows, chunk, part_tiles in (
        (144, 256, 32),
        (72, 256, 32),
        (288, 256, 16),
        (48, 256, 64),
        (96, 384, 32),
    ):
        yield candidate(
            algorithm, direct, reads_halves=True, block_rows=block_rows, chunk=chunk, part_tiles=part_tiles
        )


def depthwise(problem: Problem, device: Device, *, pixels: int) -> Plan:
    geometry, spec = problem.geometry, problem.resource.spec
    workers = worker_count(device, 2 * product_cycles(problem, device))
    lines = 1 if geometry.is_plain_product else geometry.batch * geometry.output[0]
    shares = min(lines, 4 * workers)
    line_parts = ceil_div(workers, shares)
    header, weights, defines = weight_access(problem)
    defines |= {"PIXELS": pixels, "MULTIPLIED": int(spec.group_outputs > 1)}
    if geometry.kernel[1] in (3, 5) and geometry.stride[1] <= 2 and geometry.dilation[1] == 1:
        defines |= {"KERNEL_W": geometry.kernel[1], "STRIDE_W": geometry.stride[1]}
    return task_plan(
        problem,
        [header, "depthwise.cl"],
        [leaf(problem, "bias"), *weights],
        defines=defines,
        sizes={"line_parts": line_parts},
        tasks=shares * line_parts,
        workers=workers,
        worker_floats=round_up(spec.out_channels, TILE) * spec.depth,
    )


def depthwise_candidates(algorithm: str) -> list[Candidate]:
    return [candidate(algorithm, depthwise, reads_halves=True, pixels=pixels) for pixels in (6, 4)]


def suits_depthwise(problem: Problem) -> bool:
    """With many outputs for each input channel, the direct kernel fills its tiles and is faster."""
    return problem.resource.spec.is_depthwise and problem.resource.spec.group_outputs < 8


def _patch_grid(problem: Problem) -> tuple[int, int]:
    height, width = problem.geometry.output
    return ceil_div(height, 4), ceil_div(width, 4)


def winograd(problem: Problem, device: Device, *, block_rows: int, chunk: int) -> Plan:
    spec, (rows, tiles) = problem.resource.spec, register_tile(device)
    patches_h, patches_w = _patch_grid(problem)
    chunks = ceil_div(spec.in_channels, chunk)
    workers = worker_count(device, product_cycles(problem, device) / 3)
    split = split_work(
        problem.geometry.batch * patches_h * patches_w,
        ceil_div(spec.out_channels, TILE),
        workers,
        unit=(2, tiles),
        largest=(min(block_rows, _WINOGRAD_INPUT_BYTES // (36 * 4 * chunks * chunk)), spec.out_channels),
        row_cost=0.6,
        tile_cost=3.5,
        keeps_rows=True,
    )
    zeros = round_up(max(spec.in_channels, tiles * TILE), TILE)
    planes = [
        (6, tiles * chunk * TILE),
        (36, split.block_rows * tiles * TILE),
        (36 * chunks, split.block_rows * chunk),
    ]
    return task_plan(
        problem,
        ["multiply.h", "winograd.cl"],
        [leaf(problem, "bias"), leaf(problem, "weight")],
        defines={"ROWS": rows, "TILES": tiles, "PITCH": chunk, "TRANSFORMED": 1},
        sizes=split.sizes() | {"patches_h": patches_h, "patches_w": patches_w, "zero_floats": zeros},
        tasks=split.tasks,
        workers=workers,
        worker_floats=zeros + sum(count * (floats + TILE) for count, floats in planes),
    )


def _winograd_pays(problem: Problem) -> bool:
    """Compares cycles: 36 products a patch and the three transforms, against 9 products a pixel."""
    spec, (patches_h, patches_w) = problem.resource.spec, _patch_grid(problem)
    patches, tiles = problem.geometry.batch * patches_h * patches_w, ceil_div(spec.out_channels, TILE)
    pairs = spec.in_channels * tiles
    cycles = (40 * patches + 130) * pairs + patches * (24 * round_up(spec.in_channels, 8) + 900 * tiles)
    return cycles < 9 * problem.geometry.rows * pairs


def candidates(problem: Problem, device: Device) -> Iterator[Candidate]:
    winograds = [
        candidate("winograd", winograd, block_rows=block_rows, chunk=chunk)
        for block_rows, chunk in ((60, 64), (36, 64), (24, 64), (60, 128))
    ]
    depthwises = depthwise_candidates("depthwise")
    directs = list(direct_candidates("direct"))
    if "winograd" in applicable(problem) and _winograd_pays(problem):
        return iter(winograds + directs + depthwises)
    if suits_depthwise(problem):
        return iter(depthwises + directs)
    return iter(directs + winograds + depthwises)

"""GPU plans for quantized weights: few rows, many rows, k x k convolution and gather."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from mnnjax._ops.gpu import arguments, product
from mnnjax._ops.launching import INPUT, Candidate, candidate, plan_of
from mnnjax._ops.problem import Problem
from mnnjax._ops.quant import gpu_tensor
from mnnjax._ops.resource import TILE, ceil_div, round_up
from opencl_ffi import Device, Launch, Plan, Result, Scratch

_MOST_GEMV_ROWS = 16  # from here on, a tiled product is the better guess
_FEWEST_DEQUANTIZING_ROWS = 512


class Slicing(NamedTuple):
    """The defines of gemv.cl. `run` and `spread` shrink to fit a weight's blocks."""

    tiles: int
    slices: int
    run: int
    spread: int

    def __repr__(self) -> str:
        return "x".join(map(str, self))


_DESKTOP_SLICINGS = (Slicing(1, 64, 8, 2), Slicing(1, 32, 4, 4))
_MODEST_SLICINGS = (Slicing(1, 16, 4, 2), Slicing(1, 32, 2, 4), Slicing(1, 4, 4, 1))


def _plain_rows(problem: Problem, device: Device) -> tuple[Any, list[Launch]]:
    """The input with a row for each output pixel, and the launch that picks them if there is stride or padding."""
    geometry, inputs = problem.geometry, problem.resource.spec.in_channels
    if geometry.is_plain_product:
        return INPUT, []
    picked = Scratch(geometry.rows * inputs * jnp.dtype(problem.dtype).itemsize)
    args = (*arguments.input_args(geometry, inputs), picked, geometry.rows)
    built = arguments.build("pick_pixels.cl", problem.dtype)
    return picked, [arguments.elementwise(built, "pick_pixels", geometry.rows * inputs, device, *args)]


def gemv(
    problem: Problem,
    device: Device,
    rows: int,
    slicing: Slicing,
    slabs: int,
    image: bool,
    stage: int = 0,
    early: int = 0,
) -> Plan:
    resource, spec = problem.resource, problem.resource.spec
    weight, words = arguments.resource_weight(problem, image), resource.codes.shape[1]
    even_words, spare = divmod(math.gcd(resource.block_size, spec.depth), 32 // weight.bits)
    run = 1 if spare else math.gcd(slicing.run, even_words)
    spread = 1 if spare else math.gcd(slicing.spread, even_words // run)
    defines: dict[str, Any] = {
        "ROWS": rows,
        "TILES": slicing.tiles,
        "SLICES": slicing.slices,
        "RUN": run,
        "SPREAD": spread,
    }
    defines |= arguments.scale_defines(resource)
    built = arguments.build(
        "gemv.cl", problem.dtype, weight, WHOLE_WORDS=not spare, STAGE=stage, EARLY_BIAS=early, **defines
    )
    slab_words = round_up(ceil_div(words, slabs), run * spread)
    slabs, items = ceil_div(words, slab_words), slicing.tiles * TILE // 4 * slicing.slices
    groups = ceil_div(problem.geometry.rows, rows) * ceil_div(spec.out_channels, slicing.tiles * TILE) * slabs
    x, gathering = _plain_rows(problem, device)
    launches = arguments.reduced(
        problem,
        device,
        slabs,
        lambda output: arguments.launch(built, "gemv", groups, items, x, *weight.args, *output, slab_words),
    )
    return plan_of(problem, *gathering, *launches)


def dequant_gemm(problem: Problem, device: Device, tile: product.Tile, slabs: int, image: bool) -> Plan:
    """The float weight is scratch, so it costs the memory of one layer and not of all."""
    spec, weight = problem.resource.spec, arguments.resource_weight(problem, image)
    quads = ceil_div(spec.out_channels, 4)
    matrix, built = Scratch(16 * spec.depth * quads), arguments.build("dequantize.cl", problem.dtype, weight)
    return plan_of(
        problem,
        arguments.elementwise(built, "dequantize", spec.depth * quads, device, *weight.args, matrix, quads),
        *product.convolution(problem, device, arguments.matrix_weight(matrix, 4 * quads), tile, slabs),
    )


def gather(problem: Problem, device: Device, image: bool) -> Plan:
    weight, (rows, features) = arguments.resource_weight(problem, image), problem.result_shape
    built = arguments.build("dequantize.cl", problem.dtype, weight)
    args = (INPUT, *weight.args, Result(), rows, problem.resource.spec.out_channels)
    return plan_of(problem, arguments.elementwise(built, "gather", rows * features, device, *args))


def _gemv_candidates(problem: Problem, device: Device) -> list[Candidate]:
    spec, rows = problem.resource.spec, problem.geometry.rows
    row_blocks = [1] if rows == 1 else [2] if rows == 2 else [4] if rows <= 4 else [4, 8]
    listed = (_DESKTOP_SLICINGS if arguments.is_desktop(device) else ()) + _MODEST_SLICINGS
    slicings = [
        each
        for each in listed
        if arguments.fits(device, 4 * each.tiles * each.slices, 64 * each.tiles * each.slices)
    ]
    # A weight with few channels and many inputs leaves compute units idle, unless groups share a sum.
    wanted = 2 * device.compute_units // (ceil_div(spec.out_channels, TILE) * ceil_div(rows, row_blocks[0]))
    slabs = max(1, min(wanted, arguments.most_slabs(problem, device) // 32))
    return [
        candidate(algorithm, gemv, reads_halves=True, rows=block, slicing=slicing, slabs=split, image=image)
        for algorithm in (["gemv", "batched_gemv"] if rows == 1 else ["batched_gemv"])
        for image in arguments.storages(problem, device)
        for block in row_blocks
        for slicing in slicings
        for split in dict.fromkeys([slabs, 1])
    ]


def candidates(problem: Problem, device: Device) -> Iterator[Candidate]:
    if len(problem.resources) > 1:
        return
    spec, rows, storages = problem.resource.spec, problem.geometry.rows, arguments.storages(problem, device)
    if problem.is_gather:
        yield from (candidate("gather", gather, reads_halves=True, image=image) for image in storages)
        return

    def tiled(algorithm: str, planner: Any, most: int | None = None) -> list[Candidate]:
        return [
            candidate(algorithm, planner, reads_halves=True, tile=tile, slabs=slabs, image=image)
            for image in storages
            for tile, slabs in product.tiles_for(problem, device)[:most]
        ]

    if not spec.is_pointwise:
        yield from tiled("direct", product.tiled)
        return
    yield from gpu_tensor.candidates(problem, device)
    few, fused, dequantizing = (
        _gemv_candidates(problem, device),
        tiled("gemm", product.tiled),
        tiled("dequant_gemm", dequant_gemm),
    )
    has_room = 4 * spec.depth * round_up(spec.out_channels, 4) <= min(
        device.max_allocation, device.memory // 8
    )
    if rows <= _MOST_GEMV_ROWS:
        yield from few + fused + dequantizing[:1]
    elif rows >= _FEWEST_DEQUANTIZING_ROWS and has_room:
        yield from dequantizing + fused + few[:1]
    else:
        yield from fused + dequantizing + few[:1]
    yield from tiled("direct", product.tiled, 1)

"""GPU plans for a quantized matrix and few rows."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from mnnjax._ops.gpu import arguments
from mnnjax._ops.launching import INPUT, Candidate, candidate, plan_of
from mnnjax._ops.problem import Problem
from mnnjax._ops.resource import TILE, ceil_div, round_up
from opencl_ffi import Device, Launch, Plan, Scratch


class Slicing(NamedTuple):
    """The defines of gemv.cl. `run`, `bite` and `spread` shrink to fit a weight's blocks."""

    tiles: int
    slices: int
    run: int
    bite: int
    spread: int
    staged: int  # inputs in local memory, of all rows together

    @property
    def items(self) -> int:
        return self.tiles * TILE // 4 * self.slices

    def __repr__(self) -> str:
        return "x".join(map(str, self))


_FEW_CHANNELS, _SHORT_SUM = Slicing(1, 64, 8, 2, 2, 4096), Slicing(1, 32, 2, 2, 4, 2048)
_MANY_CHANNELS, _HUGE_WEIGHT = Slicing(2, 16, 8, 4, 2, 4096), Slicing(2, 16, 16, 8, 1, 4096)
_MANY_ROWS = Slicing(4, 16, 4, 4, 1, 4096)
_DESKTOP_SLICINGS = (
    *(_FEW_CHANNELS, _SHORT_SUM, _MANY_CHANNELS, _HUGE_WEIGHT, _MANY_ROWS),
    *(Slicing(1, 64, 8, 4, 2, 4096), Slicing(2, 64, 4, 2, 4, 4096)),
    *(Slicing(2, 32, 8, 4, 2, 4096), Slicing(1, 32, 8, 8, 2, 4096)),
)
_MODEST_SLICINGS = (
    Slicing(1, 16, 4, 4, 2, 1024),
    Slicing(2, 16, 2, 2, 2, 1024),
    Slicing(1, 4, 1, 1, 1, 32),
)


def _defines(problem: Problem, rows: int, slicing: Slicing) -> dict[str, Any]:
    resource = problem.resource
    per_word = 32 // resource._storage_bits
    even_words, spare = divmod(math.gcd(resource.block_size, resource.spec.depth), per_word)
    spread = 1 if spare else math.gcd(slicing.spread, even_words)
    run = 1 if spare else math.gcd(slicing.run, even_words // spread)
    return arguments.scale_defines(resource) | {
        "ROWS": rows,
        "TILES": slicing.tiles,
        "SLICES": slicing.slices,
        "RUN": run,
        "BITE": math.gcd(slicing.bite, run),
        "SPREAD": spread,
        "PASSES": max(1, slicing.staged // (rows * per_word * slicing.slices * run)),
        "WHOLE_WORDS": not spare,
        # Common block sizes are constants, which spares a division. The others share one build.
        "BLOCK_WORDS": resource.block_size // per_word if resource.block_size in (32, 64, 128) else 0,
    }


def _fits(problem: Problem, device: Device, rows: int, slicing: Slicing, denormals: bool) -> bool:
    defines = _defines(problem, rows, slicing)
    if denormals and (slicing.slices < 8 or not defines["WHOLE_WORDS"]):
        return False
    padded_words = defines["PASSES"] * slicing.slices * (defines["RUN"] + 1)
    staged = padded_words * rows * 32 // problem.resource._storage_bits
    floats = staged + (1 + denormals) * (padded_words + 4 * slicing.items) + 16
    return arguments.fits(device, slicing.items, 4 * floats)


def _plain_rows(problem: Problem, device: Device) -> tuple[Any, list[Launch]]:
    """The input with a row for each output pixel, and the launch that applies any stride or padding."""
    geometry, inputs = problem.geometry, problem.resource.spec.in_channels
    if geometry.is_plain_product:
        return INPUT, []
    picked = Scratch(geometry.rows * inputs * jnp.dtype(problem.dtype).itemsize)
    args = (*arguments.input_args(geometry, inputs), picked, geometry.rows)
    built = arguments.build("pick_pixels.cl", problem.dtype)
    return picked, [arguments.elementwise(built, "pick_pixels", geometry.rows * inputs, device, *args)]


def gemv(
    problem: Problem, device: Device, rows: int, slicing: Slicing, slabs: int, image: bool, denormals: bool
) -> Plan:
    weight, words = arguments.resource_weight(problem, image), problem.resource.codes.shape[1]
    defines = _defines(problem, rows, slicing)
    slab_words = round_up(ceil_div(words, slabs), defines["RUN"] * defines["SPREAD"])
    slabs = ceil_div(words, slab_words)
    defines["ONE_STAGE"] = slab_words <= defines["PASSES"] * slicing.slices * defines["RUN"]
    built = arguments.build(
        "gemv.cl", problem.dtype, weight, "denormal_codes.h", SPLIT=slabs > 1, DENORMALS=denormals, **defines
    )
    channel_blocks = ceil_div(problem.resource.spec.out_channels, slicing.tiles * TILE)
    groups = ceil_div(problem.geometry.rows, rows) * channel_blocks * slabs
    x, picking = _plain_rows(problem, device)

    def summing(output: tuple[Any, ...]) -> Launch:
        return arguments.launch(built, "gemv", groups, slicing.items, x, *weight.args, *output, slab_words)

    return plan_of(problem, *picking, *arguments.reduced(problem, device, slabs, summing))


def _slicings(problem: Problem, device: Device) -> list[Slicing]:
    if not arguments.is_desktop(device):
        return list(_MODEST_SLICINGS)
    tiles, words, _ = problem.resource.codes.shape
    rows = problem.geometry.rows
    if tiles <= 3 * device.compute_units:
        guess = _SHORT_SUM if rows > 1 or words < 4 * _FEW_CHANNELS.slices else _FEW_CHANNELS
    elif rows > 2:
        guess = _MANY_ROWS
    else:
        guess = _HUGE_WEIGHT if tiles * words > 2**14 * device.compute_units else _MANY_CHANNELS
    return list(dict.fromkeys([guess, *_DESKTOP_SLICINGS, *_MODEST_SLICINGS]))


def _may_use_denormals(problem: Problem, device: Device) -> bool:
    """They are known to be fast only on NVIDIA's devices. Codes that do not fill their field, such as those
    of 2 bits, would mostly fail the kernel's test of accuracy."""
    fills_fields = problem.resource.bits == problem.resource._storage_bits
    return "NVIDIA" in device.platform and problem.geometry.rows == 1 and fills_fields


def candidates(problem: Problem, device: Device, algorithm: str) -> list[Candidate]:
    rows, tiles = problem.geometry.rows, problem.resource.codes.shape[0]
    row_block = rows if rows <= 2 else 4
    # A weight with few channels and many inputs leaves compute units idle, unless groups share a sum.
    wanted = 2 * device.compute_units // (tiles * ceil_div(rows, row_block))
    slabs = max(1, min(wanted, arguments.most_slabs(problem, device) // 32))
    return [
        candidate(
            algorithm,
            gemv,
            reads_halves=True,
            rows=row_block,
            slicing=slicing,
            slabs=split,
            image=image,
            denormals=denormals,
        )
        for image in arguments.storages(problem, device)
        for denormals in ([True, False] if _may_use_denormals(problem, device) else [False])
        for slicing in _slicings(problem, device)
        if _fits(problem, device, row_block, slicing, denormals)
        for split in dict.fromkeys([slabs, 1])
    ]

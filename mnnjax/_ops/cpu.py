"""What the CPU plans of all variants share: register tiles, the split of work, and the launch itself."""

import dataclasses
import math
import platform
from collections.abc import Sequence
from typing import Any

import numpy as np

from mnnjax._ops.launching import INPUT, clamp_bounds, dtype_code, leaf, plan_of, program
from mnnjax._ops.problem import Problem
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import TILE, ceil_div, round_up
from opencl_ffi import Constant, Device, Launch, Plan, Result, Scratch, native

# The cycles of work that make one more worker worth starting: with the compiled handler's team of
# waiting threads, and with the driver's sleeping ones.
_CYCLES_A_WORKER = {True: 12_000, False: 200_000}
SCRATCH_BYTES = 24 << 20  # of all workers together, for quantized and sparse weights


def worker_count(device: Device, cycles: float) -> int:
    """How many cores to use for work that would take one core about `cycles`."""
    has_team = device.shares_memory and device.inline_handle is not None and native.is_available()
    return max(1, min(device.compute_units, int(cycles / _CYCLES_A_WORKER[has_team])))


def register_tile(device: Device) -> tuple[int, int]:
    """The rows and channel tiles of float32 sums that the device's registers hold."""
    if device.vector_width >= 16:
        return 12, 2
    has_32_registers = platform.machine() in ("aarch64", "arm64")  # NEON has twice the registers of SSE
    return (6, 1) if device.vector_width >= 8 or has_32_registers else (2, 1)


@dataclasses.dataclass(frozen=True)
class Split:
    """Tasks of `block_rows` rows by `part_tiles` tiles."""

    block_rows: int
    part_tiles: int
    row_blocks: int
    tile_parts: int

    @property
    def tasks(self) -> int:
        return self.row_blocks * self.tile_parts

    def sizes(self) -> dict[str, int]:
        return {"block_rows": self.block_rows, "part_tiles": self.part_tiles, "tile_parts": self.tile_parts}


def split_work(
    rows: int,
    tiles: int,
    workers: int,
    *,
    unit: tuple[int, int],
    largest: tuple[int, int],
    row_cost: float,
    tile_cost: float,
    keeps_rows: bool = False,
) -> Split:
    """Cuts rows x tiles into the tasks that `workers` should finish soonest.

    Args:
        unit: Tasks are multiples of these rows and tiles.
        largest: The most rows and tiles of a task.
        row_cost: Preparing one row, in units of multiplying one row by one tile.
        tile_cost: Preparing one tile, likewise.
        keeps_rows: Whether a worker prepares rows only once for consecutive tasks on them.
    """

    def sizes(count: int, step: int, most: int) -> set[int]:
        fewest = ceil_div(count, max(most // step, 1) * step)
        parts = [*range(fewest, fewest + 2 * workers), *(workers << shift for shift in range(1, 5))]
        return {min(count, round_up(ceil_div(count, each), step)) for each in parts if each >= fewest}

    def time(split: Split) -> float:
        product = (split.block_rows + tile_cost) * split.part_tiles + 2
        turns = ceil_div(split.tasks, workers)
        preparations = min(turns, split.row_blocks) if keeps_rows else turns
        straggler = 0.3 * product if workers > 1 else 0  # cores rarely keep the same pace
        return turns * product + preparations * split.block_rows * row_cost + straggler

    splits = [
        Split(height, width, ceil_div(rows, height), ceil_div(tiles, width))
        for height in sorted(sizes(rows, unit[0], largest[0]))
        for width in sorted(sizes(tiles, unit[1], largest[1]))
    ]
    return min(splits, key=time)


def layer_sizes(problem: Problem) -> dict[str, Any]:
    """The fields that every kernel's `Sizes` starts with."""
    geometry, resource = problem.geometry, problem.resource
    if geometry.is_plain_product:  # one long row of pixels is the quickest to walk
        geometry = dataclasses.replace(geometry, batch=1, image=(1, geometry.rows))
    pairs = {
        "in": geometry.image,
        "out": geometry.output,
        "kernel": geometry.kernel,
        "stride": geometry.stride,
        "dilation": geometry.dilation,
    }
    spec, (low, high) = resource.spec, clamp_bounds(problem)
    sizes: dict[str, Any] = {
        f"{name}_{axis}": pair[i] for name, pair in pairs.items() for i, axis in enumerate("hw")
    }
    sizes |= {"pad_top": geometry.padding[0][0], "pad_left": geometry.padding[1][0], "low": low, "high": high}
    sizes |= {"batch": geometry.batch, "rows": geometry.rows}
    sizes |= {
        name: getattr(spec, name)
        for name in ("depth", "groups", "in_channels", "group_inputs", "group_outputs")
    }
    sizes["out_channels"] = sum(each.spec.out_channels for each in problem.resources)
    if isinstance(resource, QuantResource):
        sizes |= {"words": resource.codes.shape[1], "blocks": resource.scale.shape[1]}
        sizes |= {"block_size": resource.block_size, "symmetric": int(resource.symmetric)}
    return sizes


def weight_access(problem: Problem, index: int = 0) -> tuple[str, list[Any], dict[str, int]]:
    """The header that reads a dense or quantized weight, with its kernel arguments and defines."""
    resource = problem.resources[index]
    if not isinstance(resource, QuantResource):
        return "dense_weights.h", [leaf(problem, "weight", index)], {}
    arguments = [leaf(problem, name, index) for name in ("codes", "scale", "offset", "coefficient")]
    defines = {"BITS": resource._storage_bits, "HALF_SCALES": int(resource.scale.dtype == np.float16)}
    return "quant_weights.h", arguments, defines


def task_plan(
    problem: Problem,
    files: Sequence[str],
    arguments: Sequence[Any],
    *,
    defines: dict[str, int],
    sizes: dict[str, int],
    tasks: int,
    workers: int,
    worker_floats: int = 0,
    kernel: str | None = None,
) -> Plan:
    """The plan of one launch whose workers share `tasks`.

    The kernel, by default named after the last of `files`, takes its sizes, the task queue, scratch, the
    input and the result, and then `arguments`.
    """
    workers = min(workers, tasks)
    # Whole pages, so that one core's prefetcher does not pull in lines that another is writing.
    worker_floats = round_up(worker_floats + TILE, 1024)
    fields = (
        layer_sizes(problem) | sizes | {"tasks": tasks, "workers": workers, "worker_floats": worker_floats}
    )
    types = {name: "float" if isinstance(value, np.floating) else "int" for name, value in fields.items()}
    declaration = (
        f"typedef struct {{ {' '.join(f'{kind} {name};' for name, kind in types.items())} }} Sizes;\n"
    )
    values = b"".join(np.array(value, f"{types[name]}32").tobytes() for name, value in fields.items())
    paths = [f"cpu/{name}" for name in ("common.h", *files)]
    built = program(
        *paths, preamble=declaration, options=("-w",), IO_TYPE=dtype_code(problem.dtype), **defines
    )
    shared = (Constant(values), Constant(bytes(8)), Scratch(4 * worker_floats * workers), INPUT, Result())
    kernel = kernel or files[-1].removesuffix(".cl")
    return plan_of(problem, Launch(built, kernel, (workers,), (1,), (*shared, *arguments), anonymous=True))


def product_cycles(problem: Problem, device: Device) -> float:
    """About how long one core takes for the dense product."""
    outputs = sum(round_up(each.spec.out_channels, TILE) for each in problem.resources)
    return math.prod((problem.geometry.rows + 2, problem.resource.spec.depth, outputs)) / (
        2 * device.vector_width
    )

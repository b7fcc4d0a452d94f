"""How a CPU kernel's work is cut up: its workers, register tiles and tasks."""

import dataclasses
import math
from typing import Any

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.resource import TILE, ceil_div, round_up
from opencl_ffi import Device, has_team

# So many cycles of work make one more worker worth starting. The key is whether the compiled handler keeps a
# team of threads waiting, since the driver's own threads must first be woken.
_CYCLES_PER_WORKER = {True: 12_000, False: 200_000}
SCRATCH_BYTES = 24 << 20  # With a quantized or sparse weight, all workers together get this much scratch.


def worker_count(device: Device, cycles: float) -> int:
    """How many cores to use for work that would take one core about `cycles`."""
    return max(1, min(device.compute_units, int(cycles / _CYCLES_PER_WORKER[has_team(device)])))


def register_tile(device: Device) -> tuple[int, int]:
    """The rows and channel tiles of float32 sums that the device's registers hold."""
    if device.vector_width >= 16:
        return 12, 2
    has_32_registers = "arm" in device.features  # NEON has twice the registers of SSE
    return (6, 1) if device.vector_width >= 8 or has_32_registers else (2, 1)


def group_tiles(op: Convolution[Any]) -> int:
    """Counts the channel tiles of one group. One that starts inside a tile can reach into one tile more."""
    spec = op.resource.spec
    tiles = sum(ceil_div(resource.spec.group_outputs, TILE) for resource in op.resources)
    return tiles + 1 if spec.groups > 1 and spec.group_outputs % TILE else tiles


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
        row_cost: The time to prepare one row, in units of the time to multiply one row by one tile.
        tile_cost: The time to prepare one tile, in the same units.
        keeps_rows: Whether a worker prepares rows only once for consecutive tasks on them.
    """

    def sizes(count: int, step: int, most: int) -> set[int]:
        fewest = ceil_div(count, max(most // step, 1) * step)
        parts = [*range(fewest, fewest + 2 * workers), *(workers << shift for shift in range(1, 5))]
        parts = [part_count for part_count in parts if part_count >= fewest]
        return {min(count, round_up(ceil_div(count, part_count), step)) for part_count in parts}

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


def product_cycles(op: Convolution[Any], device: Device) -> float:
    """About how long one core takes for the dense product."""
    outputs = sum(round_up(resource.spec.out_channels, TILE) for resource in op.resources)
    return math.prod((op.geometry.rows + 2, op.resource.spec.depth, outputs)) / (2 * device.vector_width)

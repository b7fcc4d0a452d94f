"""Plans for product.cl, the tiled product behind direct, gemm, Winograd and Strassen."""

import dataclasses
import math
from typing import Any, NamedTuple

from mnnjax._ops.convolution.geometry import Geometry
from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.gpu import launch
from mnnjax._ops.gpu.merged import later_starts, later_weights
from mnnjax._ops.kernel_source import Config, Group
from mnnjax._ops.long_sums import long_sum_defines
from mnnjax._ops.op import Buffers
from mnnjax._ops.resource import ceil_div, round_up
from opencl_ffi import Device, Launch, Scratch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tile(Config):
    """The defines of product.cl."""

    rows: int
    columns: int
    item_rows: int
    item_columns: int
    step: int

    @property
    def items(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns)

    @property
    def local_bytes(self) -> int:
        return 8 * self.step * (self.rows + 4 + self.columns)


class _Cost(NamedTuple):
    speed: float  # on a full device, relative to the first tile's
    extra_steps: int  # of the sum, that take as long as a work-group's start and its stores
    # The work-groups that a compute unit holds, if they are so few that each later wave takes as long as a
    # full one. The next ones go to the units that end first, and so leave the others idle.
    wave: int = 1


# These were fitted on an H200, to convolutions of other sizes than the benchmarks'.
_DESKTOP_TILES = {
    Tile(rows=128, columns=64, item_rows=8, item_columns=8, step=16): _Cost(1.0, 40),
    Tile(rows=64, columns=128, item_rows=8, item_columns=8, step=16): _Cost(0.99, 44),
    Tile(rows=128, columns=128, item_rows=16, item_columns=8, step=8): _Cost(1.07, 36, wave=2),
    Tile(rows=64, columns=64, item_rows=8, item_columns=8, step=8): _Cost(0.81, 25),
    Tile(rows=64, columns=64, item_rows=8, item_columns=4, step=16): _Cost(0.83, 0),
    Tile(rows=32, columns=64, item_rows=4, item_columns=4, step=16): _Cost(0.66, 0),
    Tile(rows=64, columns=32, item_rows=4, item_columns=4, step=16): _Cost(0.65, 0),
}
_MODEST_TILES = {
    Tile(rows=64, columns=64, item_rows=8, item_columns=4, step=8): _Cost(1.0, 24),
    Tile(rows=32, columns=32, item_rows=4, item_columns=4, step=8): _Cost(0.6, 24),
}
_LAST_RESORTS = (
    Tile(rows=16, columns=16, item_rows=4, item_columns=4, step=4),
    Tile(rows=4, columns=4, item_rows=4, item_columns=4, step=1),
)
_ITEMS_TO_FILL_A_UNIT = 150


def _tiles(device: Device) -> dict[Tile, _Cost]:
    listed = _DESKTOP_TILES if launch.is_desktop(device) else _MODEST_TILES
    for choice in (listed, _MODEST_TILES, *({tile: _Cost(1.0, 0)} for tile in _LAST_RESORTS)):
        if fitting := {
            tile: choice[tile] for tile in choice if launch.fits(device, tile.items, tile.local_bytes)
        }:
            return fitting
    return {}


def ranked_tiles(
    device: Device, rows: int, depth: int, columns: int, products: int, most_splits: int = 1
) -> list[tuple[Tile, int]]:
    """Tiles and numbers of splits for `products` products of one shape, by their estimated time."""

    def cost(tile: Tile, own: _Cost, splits: int) -> float:
        groups = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) * products * splits
        turns = ceil_div(groups, device.compute_units)
        turns = round_up(turns, own.wave) if turns > own.wave else turns
        groups_per_unit = max(turns, _ITEMS_TO_FILL_A_UNIT / tile.items)
        multiplying = (
            groups_per_unit * tile.rows * tile.columns * (depth / splits + own.extra_steps) / own.speed
        )
        # In the same measure, the multiply-adds of one compute unit: a launch, and a pass over the splits.
        adding = 780_000 + 3.5 * rows * columns * products * splits / device.compute_units
        return multiplying + (adding if splits > 1 else 0)

    costs = {
        (tile, splits): cost(tile, own, splits)
        for tile, own in _tiles(device).items()
        for splits in (1, 2, 3, 4, 5, 6, 8, 12, 16)
        if splits <= most_splits
    }
    best, ranked = min(costs.values(), default=0), sorted(costs, key=costs.__getitem__)
    return [(tile, splits) for tile, splits in ranked if splits == 1 or costs[tile, splits] < 1.3 * best]


def tiles_for(op: Convolution[Any], device: Device) -> list[tuple[Tile, int]]:
    spec = op.resource.spec
    sizes = (op.geometry.rows, spec.depth, op.out_channels // spec.groups, spec.groups)
    ranked = ranked_tiles(device, *sizes, launch.most_splits(op, device))
    starts = later_starts(op)
    return [(tile, splits) for tile, splits in ranked if all(start % tile.columns == 0 for start in starts)]


def _product(
    tile: Tile, dtype: str, arguments: dict[str, Any], groups: int, part_inputs: int, **defines: Any
) -> Launch:
    defines |= tile.defines() | {"VECTOR": 4 if part_inputs % 4 == tile.step % 4 == 0 else 1}
    defines |= long_sum_defines(arguments["split_depth"])
    return launch.kernel(["product.cl"], arguments, dtype=dtype, defines=defines).launch(groups, tile.items)


def convolution(
    op: Convolution[Any], device: Device, buffers: Buffers, weight: Group, tile: Tile, splits: int
) -> list[Launch]:
    geometry, spec = op.geometry, op.resource.spec
    split_depth = round_up(ceil_div(spec.depth, splits), tile.step)
    splits = ceil_div(spec.depth, split_depth)
    # A channel group's columns start at the multiple of 4 below its first channel.
    lead = 0 if spec.groups == 1 else 4 - math.gcd(spec.group_outputs, 4)
    column_blocks = ceil_div(lead + op.out_channels // spec.groups, tile.columns)
    groups = column_blocks * ceil_div(geometry.rows, tile.rows) * spec.groups * splits
    sizes = {
        "parts": spec.groups,
        "column_blocks": column_blocks,
        "depth": spec.depth,
        "split_depth": split_depth,
    }

    def summing(output: Group) -> Launch:
        arguments = {"input": launch.layer_input(op, buffers), "weight": weight, "output": output, **sizes}
        arguments["later"] = later_weights(op, device, buffers)
        unfolds = not geometry.is_plain_product
        return _product(tile, op.dtype, arguments, groups, spec.group_inputs, UNFOLD=unfolds, BATCHED=False)

    return launch.reduced(op, device, buffers, splits, summing)


def tiled(
    op: Convolution[Any], device: Device, buffers: Buffers, tile: Tile, splits: int, image: bool = False
) -> list[Launch]:
    """Any convolution, straight from the leaves of a format that has a reader."""
    return convolution(op, device, buffers, op.weight_group(device, buffers, image=image), tile, splits)


def batched(tile: Tile, left: Scratch, right: Any, sums: Scratch, shape: tuple[int, int, int, int]) -> Launch:
    """`sums = left @ right` for (products, rows, depth, columns). Rows of `right` are padded to 4."""
    products, rows, depth, columns = shape
    column_blocks = ceil_div(columns, tile.columns)
    arguments = {
        "input": launch.input_group(left, Geometry(rows), depth),
        "weight": launch.matrix_weight(right, round_up(columns, 4)),
        "output": launch.partial_output(sums, rows, columns),
        **{"parts": 1, "column_blocks": column_blocks, "depth": depth, "split_depth": depth},
    }
    groups = column_blocks * ceil_div(rows, tile.rows) * products
    return _product(tile, "float32", arguments, groups, depth, UNFOLD=False, BATCHED=True)

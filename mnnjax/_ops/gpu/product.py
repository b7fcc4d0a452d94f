"""Plans for product.cl, the tiled product behind direct, gemm, Winograd and Strassen."""

import math
from typing import Any, NamedTuple

from mnnjax._ops.geometry import Geometry
from mnnjax._ops.gpu import arguments
from mnnjax._ops.gpu.arguments import Weight
from mnnjax._ops.launching import plan_of
from mnnjax._ops.problem import Problem
from mnnjax._ops.resource import ceil_div, round_up
from opencl_ffi import Device, Launch, Plan, Scratch


class Tile(NamedTuple):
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

    def __repr__(self) -> str:
        return "x".join(map(str, self))


# Each tile with its speed on a full device, relative to the best.
_DESKTOP_TILES = {
    Tile(128, 64, 8, 8, 16): 1.0,
    Tile(64, 128, 8, 8, 16): 0.99,
    Tile(128, 128, 16, 8, 8): 0.98,
    Tile(64, 64, 8, 8, 8): 0.9,
    Tile(64, 64, 8, 4, 16): 0.92,
    Tile(32, 64, 4, 4, 16): 0.6,
    Tile(64, 32, 4, 4, 16): 0.6,
}
_MODEST_TILES = {Tile(64, 64, 8, 4, 8): 1.0, Tile(32, 32, 4, 4, 8): 0.6}
_LAST_RESORTS = (Tile(16, 16, 4, 4, 4), Tile(4, 4, 4, 4, 1))
_ITEMS_TO_FILL_A_UNIT = 256


def _tiles(device: Device) -> dict[Tile, float]:
    listed = _DESKTOP_TILES if arguments.is_desktop(device) else _MODEST_TILES
    for choice in (listed, _MODEST_TILES, *({tile: 1.0} for tile in _LAST_RESORTS)):
        if fitting := {
            tile: choice[tile] for tile in choice if arguments.fits(device, tile.items, tile.local_bytes)
        }:
            return fitting
    return {}


def ranked_tiles(
    device: Device, rows: int, depth: int, columns: int, products: int, most_slabs: int = 1
) -> list[tuple[Tile, int]]:
    """Tiles and numbers of slabs for `products` products of one shape, by their estimated time."""

    def cost(tile: Tile, speed: float, slabs: int) -> float:
        groups = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) * products * slabs
        groups_a_unit = max(ceil_div(groups, device.compute_units), _ITEMS_TO_FILL_A_UNIT / tile.items)
        multiplying = groups_a_unit * tile.rows * tile.columns * (depth / slabs + 3 * tile.step) / speed
        # In the same measure, the multiply-adds of one compute unit: a launch, and a pass over the slabs.
        adding = 500_000 + 30 * rows * columns * products * slabs / device.compute_units
        return multiplying + (adding if slabs > 1 else 0)

    costs = {
        (tile, slabs): cost(tile, speed, slabs)
        for tile, speed in _tiles(device).items()
        for slabs in (1, 2, 3, 5, 8, 16)
        if slabs <= most_slabs
    }
    best = min(costs.values(), default=0)
    return [each for each in sorted(costs, key=costs.__getitem__) if each[1] == 1 or costs[each] < 1.3 * best]


def tiles_for(problem: Problem, device: Device) -> list[tuple[Tile, int]]:
    spec = problem.resource.spec
    sizes = (problem.geometry.rows, spec.depth, spec.group_outputs, spec.groups)
    return ranked_tiles(device, *sizes, arguments.most_slabs(problem, device))


def _program(tile: Tile, dtype: str, weight: Weight, inputs: int, **defines: Any) -> Any:
    sizes = {name.upper(): value for name, value in tile._asdict().items()}
    vector = 4 if inputs % 4 == tile.step % 4 == 0 else 1
    return arguments.build("product.cl", dtype, weight, VECTOR=vector, **sizes, **defines)


def convolution(problem: Problem, device: Device, weight: Weight, tile: Tile, slabs: int) -> list[Launch]:
    geometry, spec = problem.geometry, problem.resource.spec
    slab_depth = round_up(ceil_div(spec.depth, slabs), tile.step)
    slabs = ceil_div(spec.depth, slab_depth)
    unfolds = not geometry.is_plain_product
    built = _program(tile, problem.dtype, weight, spec.group_inputs, UNFOLD=unfolds, BATCHED=False)
    # A channel group's columns start at the multiple of 4 below its first channel.
    lead = 0 if spec.groups == 1 else 4 - math.gcd(spec.group_outputs, 4)
    column_blocks = ceil_div(lead + spec.group_outputs, tile.columns)
    groups = column_blocks * ceil_div(geometry.rows, tile.rows) * spec.groups * slabs
    operands = (*arguments.input_args(geometry, spec.in_channels), *weight.args)
    sizes = (spec.groups, column_blocks, spec.depth, slab_depth)
    return arguments.reduced(
        problem,
        device,
        slabs,
        lambda output: arguments.launch(built, "product", groups, tile.items, *operands, *output, *sizes),
    )


def tiled(problem: Problem, device: Device, tile: Tile, slabs: int, image: bool = False) -> Plan:
    """Any convolution of a dense or quantized resource, straight from its leaves."""
    return plan_of(
        problem, *convolution(problem, device, arguments.resource_weight(problem, image), tile, slabs)
    )


def batched(tile: Tile, left: Scratch, right: Any, sums: Scratch, shape: tuple[int, int, int, int]) -> Launch:
    """`sums = left @ right` for (products, rows, depth, columns). Rows of `right` are padded to 4."""
    products, rows, depth, columns = shape
    weight = arguments.matrix_weight(right, round_up(columns, 4))
    built = _program(tile, "float32", weight, depth, UNFOLD=False, BATCHED=True)
    column_blocks = ceil_div(columns, tile.columns)
    groups = column_blocks * ceil_div(rows, tile.rows) * products
    operands = (*arguments.input_args(Geometry(rows), depth, left), *weight.args)
    output = arguments.bare_output_args(sums, rows, columns)
    return arguments.launch(
        built, "product", groups, tile.items, *operands, *output, 1, column_blocks, depth, depth
    )

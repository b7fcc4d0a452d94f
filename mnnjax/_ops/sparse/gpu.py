"""GPU plans for block-sparse weights."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.gpu import launch
from mnnjax._ops.kernel_source import Buffer, Config, Group, table
from mnnjax._ops.long_sums import LONGEST_PLAIN_SUM, long_sum_defines
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.resource import ceil_div, round_up
from mnnjax._ops.sparse import gpu_bands
from mnnjax._ops.sparse.leaves import values_group
from mnnjax._ops.sparse.resource import SparseResource
from mnnjax._ops.sparse.taps import tap_layout
from opencl_ffi import Derived, Device, Launch, Result

_MOST_CANDIDATES = 24
_MOST_FETCHED = 40  # floats of input that an item holds in registers between two chunks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape(Config):
    """The defines of sparse.cl. A group takes `lanes * pixels` positions by `teams * channels` channels."""

    lanes: int = 32
    pixels: int
    teams: int
    channels: int
    chunk: int
    paired: bool = False


class _Tiling:
    """Every size that follows from an op and a shape. Taps share phases along the last `shared_axes` axes."""

    def __init__(self, op: Convolution[SparseResource], shared_axes: int, shape: Shape) -> None:
        resource, spec = op.resource, op.resource.spec
        self.layout = layout = tap_layout(op.geometry, (shared_axes == 2, shared_axes >= 1))
        self.largest_shift = max(layout.largest_shifts)
        self.items, self.bands = shape.lanes * shape.teams, shape.channels // resource.block_oc
        self.column_bands = shape.teams * self.bands
        self.column_blocks = ceil_div(resource._group_bands, max(1, self.column_bands))
        self.stretches = ceil_div(layout.positions, shape.lanes * shape.pixels)
        self.groups = self.column_blocks * self.stretches * spec.groups
        self.chunks = len(layout.origins) * ceil_div(spec.group_inputs, shape.chunk)
        taps_per_phase = collections.Counter(phase for phase, _ in layout.taps)
        self.chunk_steps = max(taps_per_phase.values()) * min(shape.chunk, spec.group_inputs)
        self.vector = 4 if spec.group_inputs % 4 == shape.chunk % 4 == 0 else 1
        positions_per_load = self.items * self.vector // shape.chunk
        self.loads = ceil_div(shape.lanes * shape.pixels + self.largest_shift, positions_per_load)
        bands = min(self.column_bands, resource._group_bands)
        self.blocks_per_chunk = resource._density * bands * spec.depth / self.chunks
        self.held = min(round_up(int(self.blocks_per_chunk * 1.25) + 16, 64), 2 * self.items)
        x_floats = self.loads * positions_per_load * (shape.chunk + 1)
        out_floats = shape.lanes * (shape.teams * shape.channels + 4)
        held_floats = self.held * (resource.block_oc + 1)
        self.local_bytes = 4 * (max(x_floats, out_floats) + held_floats + shape.lanes * shape.pixels) + 64


def _ordered_blocks(
    op: Convolution[SparseResource], device: Device, leaves: Any, tiling: _Tiling, chunk: int
) -> Derived:
    resource, spec = op.resource, op.resource.spec
    blocks, height = resource.values.shape
    items, bands = (
        min(512 if "NVIDIA" in device.platform else 64, device.max_group_size),
        tiling.column_blocks * spec.groups * tiling.column_bands,
    )
    steps = {
        "data_offset_map": Buffer("int", leaves.data_offset_map),
        "taps": table(tiling.layout.taps, "int2"),
        **{"depth": spec.depth, "inputs": spec.group_inputs, "chunk_size": chunk},
    }
    arguments = {
        "kept_values": values_group(resource, leaves),
        "nnz_map": Buffer("int", leaves.nnz_map),
        "steps": Group(steps),
        "ordered": Buffer("float", Result(), is_written=True),
        **{"block_count": blocks, "height": height, "chunks": tiling.chunks},
        **{"part_bands": resource._group_bands, "column_bands": tiling.column_bands},
        "part_channels": spec.group_outputs,
    }
    ordering = launch.kernel(["sparse_order.cl"], arguments, defines={"ITEMS": items})
    words = round_up(blocks * (height + 1) + 1 + bands * tiling.chunks, height)  # It is read as whole blocks.
    return Derived((ordering.launch(bands, items),), 4 * words)


def sparse(
    op: Convolution[SparseResource],
    device: Device,
    buffers: Buffers,
    shared_axes: int,
    shape: Shape,
    splits: int,
) -> list[Launch]:
    geometry, resource, spec = op.geometry, op.resource, op.resource.spec
    tiling = _Tiling(op, shared_axes, shape)
    defines = shape.defines() | {"BLOCK": resource.block_oc, "BANDS": tiling.bands, "VECTOR": tiling.vector}
    defines |= {"LOADS": tiling.loads, "HELD": tiling.held, "UNFOLD": not geometry.is_plain_product}
    defines["WHOLE_QUADS"] = spec.group_outputs % 4 == 0
    split_chunks = ceil_div(tiling.chunks, splits)
    splits, (grid_height, grid_width) = ceil_div(tiling.chunks, split_chunks), tiling.layout.grid
    # The maps are not known here, so a band may be full. Few are, so chains are as long as the bound allows.
    defines |= long_sum_defines(split_chunks * tiling.chunk_steps, tiling.chunk_steps, LONGEST_PLAIN_SUM)
    values = _ordered_blocks(op, device, buffers["weights"][0], tiling, shape.chunk)

    def summing(output: Group) -> Launch:
        # NVIDIA's compiler is sensitive to this order: another cost some layers a tenth.
        arguments = {
            "input": launch.layer_input(op, buffers),
            **{"values": Buffer("Block", values), "block_count": resource.values.shape[0]},
            "origins": table(tiling.layout.origins, "int2"),
            **{"grid_height": grid_height, "grid_width": grid_width, "images": geometry.batch},
            "largest_shift": tiling.largest_shift,
            "output": output,
            **{"parts": spec.groups, "part_inputs": spec.group_inputs, "part_channels": spec.group_outputs},
            **{"column_blocks": tiling.column_blocks, "stretches": tiling.stretches},
            **{"chunks": tiling.chunks, "split_chunks": split_chunks},
        }
        kernel = launch.kernel(["sparse.cl"], arguments, dtype=op.dtype, defines=defines)
        return kernel.launch(tiling.groups * splits, tiling.items)

    return launch.reduced(op, device, buffers, splits, summing)


_DESKTOP_SHAPES = [
    Shape(pixels=4, teams=8, channels=8, chunk=32, paired=True),
    Shape(pixels=4, teams=8, channels=8, chunk=16, paired=True),
    Shape(pixels=3, teams=8, channels=16, chunk=32),
    Shape(pixels=4, teams=8, channels=16, chunk=32),
    Shape(pixels=4, teams=16, channels=8, chunk=32, paired=True),
    Shape(pixels=4, teams=16, channels=8, chunk=64, paired=True),
    Shape(pixels=6, teams=16, channels=8, chunk=32, paired=True),
    Shape(pixels=4, teams=16, channels=16, chunk=32, paired=True),
    Shape(pixels=4, teams=16, channels=16, chunk=64, paired=True),
    Shape(pixels=4, teams=16, channels=4, chunk=32, paired=True),
    Shape(pixels=8, teams=16, channels=4, chunk=32, paired=True),
    Shape(pixels=8, teams=8, channels=8, chunk=4),
]
_MODEST_SHAPES = [Shape(pixels=2, teams=4, channels=8, chunk=16)]
_LAST_RESORTS = [
    Shape(lanes=8, pixels=2, teams=2, channels=8, chunk=4),
    Shape(lanes=1, pixels=2, teams=1, channels=8, chunk=1),
]


def _fits(tiling: _Tiling, device: Device) -> bool:
    is_countable = tiling.layout.positions + tiling.largest_shift < 2**31
    return (
        is_countable
        and tiling.chunk_steps <= LONGEST_PLAIN_SUM
        and tiling.loads * tiling.vector <= _MOST_FETCHED
        and launch.fits(device, tiling.items, tiling.local_bytes)
    )


def _cost(
    op: Convolution[SparseResource], device: Device, tiling: _Tiling, shape: Shape, splits: int
) -> float:
    """An estimate of the cycles of one compute unit, with weights fitted to ResNet-50's layers on an H100."""
    spills = tiling.blocks_per_chunk > tiling.held
    walking = tiling.blocks_per_chunk * (2 * shape.pixels + 3) * (2 if spills else 1)
    staging = tiling.items * (0.07 * tiling.loads * tiling.vector + 0.6)
    writing = shape.pixels * shape.channels * tiling.items / 3
    groups_per_unit = max(ceil_div(tiling.groups * splits, device.compute_units), 512 / tiling.items)
    outputs = op.geometry.rows * op.resource.spec.out_channels
    adding = 7600 + 0.36 * outputs * splits / device.compute_units if splits > 1 else 0
    return groups_per_unit * (tiling.chunks / splits * (walking + staging) + writing) + adding


def candidates(op: Convolution[SparseResource], device: Device) -> Iterator[Candidate]:
    yield from gpu_bands.few_rows_candidates(op, device)
    geometry = op.geometry
    layouts = [0, *([1] if geometry.kernel[1] > 1 else []), *([2] if geometry.kernel[0] > 1 else [])]
    preferred = _DESKTOP_SHAPES if launch.is_desktop(device) else _MODEST_SHAPES
    costs: dict[tuple[int, Shape, int], float] = {}
    for shapes in (preferred, _MODEST_SHAPES, _LAST_RESORTS):
        for shared_axes, shape in itertools.product(layouts, shapes):
            tiling = _Tiling(op, shared_axes, shape)
            for splits in (1, 2, 3, 4, 6, 8) if tiling.bands and _fits(tiling, device) else ():
                if splits <= min(tiling.chunks, launch.most_splits(op, device)):
                    costs[shared_axes, shape, splits] = _cost(op, device, tiling, shape, splits)
        if costs:
            break
    for shared_axes, shape, splits in sorted(costs, key=costs.__getitem__)[:_MOST_CANDIDATES]:
        yield candidate("direct", sparse, shared_axes=shared_axes, shape=shape, splits=splits)

"""The CPU plan for block-sparse weights. taps.py explains positions and phases, and sparse.cl slots."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.cpu.launch import layer_arguments, task_launch, walked_geometry
from mnnjax._ops.cpu.work import SCRATCH_BYTES, worker_count
from mnnjax._ops.kernel_source import Buffer, table
from mnnjax._ops.long_sums import long_sum_defines
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.resource import TILE, ceil_div, round_up
from mnnjax._ops.sparse.leaves import values_group
from mnnjax._ops.sparse.resource import SparseResource
from mnnjax._ops.sparse.taps import TapLayout, tap_layout
from opencl_ffi import Device, Launch

_PACK_CYCLES = 0.4  # to transpose one value, in or out
_CACHED_BYTES = 256 << 10  # a packed input larger than this falls out of L2
_HELD_BYTES = 64 << 10


@dataclasses.dataclass(frozen=True)
class _Packing:
    """One layout of the packed input, with its split into tasks."""

    layout: TapLayout
    lanes: int
    vectors: int  # of positions, in the whole batch
    position_blocks: int
    block_slots: int
    tile_parts: int

    def extra_slots(self) -> list[int]:
        """The slots that each phase has beyond the block's own."""
        return [round_up(shift, self.lanes) for shift in self.layout.largest_shifts]

    def slots(self) -> int:
        return sum(self.block_slots + extra for extra in self.extra_slots())

    def pitch(self) -> int:
        """Whole vectors, so that loads are aligned, but such that rows fall in different cache sets."""
        return self.slots() + (self.lanes if self.slots() % 64 == 0 else 0)

    def row_offsets(self, inputs: int) -> np.ndarray:
        firsts = np.cumsum([0, *(self.block_slots + extra for extra in self.extra_slots())])
        taps = np.array([firsts[phase] + shift for phase, shift in self.layout.taps])
        return taps[:, None] + np.arange(inputs) * self.pitch()


def _best_packing(
    op: Convolution[SparseResource], lanes: int, width: int, workers: int, passes: int | None
) -> _Packing:
    geometry, spec = walked_geometry(op), op.resource.spec
    tiles, (out_height, out_width) = ceil_div(spec.group_outputs, TILE), geometry.output
    vector_cycles = op.resource.values.size / spec.groups / 2 + lanes * spec.group_outputs * _PACK_CYCLES

    def packings() -> Iterator[_Packing]:
        for shared in itertools.product(*([False, True][:taps] for taps in geometry.kernel)):
            layout = tap_layout(geometry, shared)
            last_line = (geometry.batch - 1) * layout.grid[0] + out_height - 1
            vectors = ceil_div(last_line * layout.grid[1] + out_width, lanes)
            for count in (1, 2, 3, 4, 6, 8, 12, 16) if passes is None else (passes,):
                blocks = ceil_div(vectors, count * width)
                for parts in {min(tiles, count) for count in (1, 2, 4, workers, 2 * workers, 4 * workers)}:
                    slots = ceil_div(vectors, blocks) * lanes
                    yield _Packing(layout, lanes, vectors, blocks, slots, parts)

    def time(packing: _Packing) -> float:
        packed_bytes = 4 * packing.slots() * spec.group_inputs
        inputs = packing.position_blocks * spec.groups
        turns = ceil_div(inputs * packing.tile_parts, workers)
        product = packing.vectors / packing.position_blocks * vector_cycles / packing.tile_parts + 200
        # Rows of a wider pitch, or more of them, make poorer use of the caches.
        product *= 1 + 0.15 * packed_bytes / _CACHED_BYTES
        total = (turns + 0.3 * (workers > 1)) * product + min(turns, inputs) * packed_bytes / 4 * _PACK_CYCLES
        return total * (100 if packed_bytes * workers > SCRATCH_BYTES else 1)

    return min(packings(), key=time)


def sparse(
    op: Convolution[SparseResource],
    device: Device,
    buffers: Buffers,
    *,
    width: int,
    passes: int | None,
    fetch_from: int,
) -> list[Launch]:
    """`width` vectors of pixels are summed at once, and a task has `passes` of those, or what is best."""
    resource, spec = op.resource, op.resource.spec
    lanes = 16 if device.vector_width >= 16 else 8
    moved = (spec.in_channels + spec.out_channels) * _PACK_CYCLES
    workers = worker_count(device, (op.geometry.rows + lanes) * (resource.values.size / lanes / 2 + moved))
    packing = _best_packing(op, lanes, width, workers, passes)
    layout, zeros = packing.layout, round_up(spec.group_inputs, TILE)
    sizes = {
        name: getattr(packing, name) for name in ("vectors", "position_blocks", "block_slots", "tile_parts")
    }
    sizes |= {"grid_h": layout.grid[0], "grid_w": layout.grid[1], "pitch": packing.pitch()}
    sizes |= {"phase_count": len(layout.origins), "zero_floats": zeros}
    sizes |= {"group_bands": resource._group_bands, "kept": resource.values.shape[0]}
    sizes["step_mask"] = (1 << (spec.depth - 1).bit_length()) - 1
    runs = min(packing.position_blocks, 8 * workers)
    # Each step of the walk fetches its share of the next block's pixels, a cache line at most.
    steps = resource.values.size / min(resource.block_oc, 4) / packing.tile_parts
    pixel_share = width * lanes * op.result.dtype.itemsize / steps if spec.groups == 1 else 0
    sizes["input_step"] = min(64, math.ceil(pixel_share * spec.in_channels * op.geometry.stride[1]))
    sizes["output_step"] = min(64, math.ceil(pixel_share * spec.out_channels)) * (packing.tile_parts == 1)
    fetches = runs < packing.position_blocks and sizes["input_step"] + sizes["output_step"] >= fetch_from
    # Codes become floats once for all passes if those stay in the cache, and otherwise a band at a time.
    sizes["holds_weight"] = 4 * resource.values.size <= _HELD_BYTES
    widened = resource.values.size if sizes["holds_weight"] else spec.depth * resource.block_oc
    leaves = buffers["weights"][0]
    own = {
        "kept_values": values_group(resource, leaves),
        "nnz_map": Buffer("uint", leaves.nnz_map),
        "data_offset_map": Buffer("uint", leaves.data_offset_map),
        "phases": table(np.column_stack([layout.origins, packing.extra_slots()])),
        "row_offsets": table(np.resize(packing.row_offsets(spec.group_inputs), sizes["step_mask"] + 1)),
        "runs": runs,
    }
    defines = {"BLOCK_OC": resource.block_oc, "LANES": lanes, "VECTORS": width, "FETCH_AHEAD": fetches}
    return [
        task_launch(
            ["sparse.cl"],
            layer_arguments(op, device, buffers) | sizes | own,
            dtype=op.dtype,
            defines=defines | long_sum_defines(spec.depth),
            tasks=runs * spec.groups * packing.tile_parts,
            workers=workers,
            scratch={
                "zeros": zeros,
                "starts": round_up(resource.nnz_map.size + 1, TILE),
                "sums": TILE * width * lanes,
                "widened": round_up(widened, TILE) + TILE if resource.bits else 0,
                "packed": spec.group_inputs * packing.pitch(),
            },
        )
    ]


def candidates(op: Convolution[SparseResource], device: Device) -> Iterator[Candidate]:
    height = min(op.resource.block_oc, 4)
    widths = {1: (8, 4, 6), 2: (4, 6), 4: (4, 3, 2) if device.vector_width >= 16 else (3, 2)}[height]
    if height == 1 and op.resource.spec.is_pointwise and op.resource.spec.depth >= 256:
        widths = (4, 6, 8)  # single weights are bound by loads, so the packed input should stay near L1
    # A 1x1 layer shares no input between positions, so the shortest block, which stays in L1, costs nothing.
    pass_counts = (1, None) if op.resource.spec.is_pointwise else (None, 1)
    for passes, width, fetch_from in itertools.product(pass_counts, widths, (32, 1, 200)):
        yield candidate("direct", sparse, width=width, passes=passes, fetch_from=fetch_from)

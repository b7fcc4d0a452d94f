"""How a CPU kernel for sparse weights packs its input, and cuts its work into tasks.

taps.py explains positions and phases, and kernels/cpu/sparse.cl explains slots.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.cpu.launch import walked_geometry
from mnnjax._ops.kernel_source import Buffer, table
from mnnjax._ops.resource import ceil_div, round_up
from mnnjax._ops.sparse.leaves import values_group
from mnnjax._ops.sparse.resource import SparseResource
from mnnjax._ops.sparse.taps import TapLayout, tap_layout


@dataclasses.dataclass(frozen=True)
class Packing:
    """One layout of the packed input, with its split into tasks."""

    layout: TapLayout
    lanes: int
    vectors: int  # of positions, in the whole batch
    position_blocks: int
    block_slots: int
    tile_parts: int

    def extra_slots(self) -> list[int]:
        """Counts each phase's slots beyond the block's own, rounded up to those packed at a time."""
        return [round_up(shift, min(self.lanes, 16)) for shift in self.layout.largest_shifts]

    def slots(self) -> int:
        return sum(self.block_slots + extra for extra in self.extra_slots())

    def pitch(self) -> int:
        """Gives a row's length. It is whole vectors, for aligned loads, but spreads rows over cache sets."""
        whole = round_up(self.slots(), self.lanes)
        return whole + (self.lanes if whole % max(64, 2 * self.lanes) == 0 else 0)

    def row_offsets(self, inputs: int) -> np.ndarray:
        firsts = np.cumsum([0, *(self.block_slots + extra for extra in self.extra_slots())])
        taps = np.array([firsts[phase] + shift for phase, shift in self.layout.taps])
        return taps[:, None] + np.arange(inputs) * self.pitch()

    def arguments(self, resource: SparseResource, leaves: Any) -> dict[str, Any]:
        """Gives the weight and the layout, as both kernels take them."""
        spec, layout = resource.spec, self.layout
        step_mask = (1 << (spec.depth - 1).bit_length()) - 1
        names = ("vectors", "position_blocks", "block_slots", "tile_parts")
        return {
            **{name: getattr(self, name) for name in names},
            **{"grid_h": layout.grid[0], "grid_w": layout.grid[1], "pitch": self.pitch()},
            **{"group_bands": resource._group_bands, "kept": resource.values.shape[0]},
            **{"phase_count": len(layout.origins), "step_mask": step_mask},
            "kept_values": values_group(resource, leaves),
            "nnz_map": Buffer("uint", leaves.nnz_map),
            "data_offset_map": Buffer("uint", leaves.data_offset_map),
            "phases": table(np.column_stack([layout.origins, self.extra_slots()])),
            "row_offsets": table(np.resize(self.row_offsets(spec.group_inputs), step_mask + 1), "uint"),
        }


def packings(
    op: Convolution[SparseResource], lanes: int, block_vectors: Collection[int], parts: Collection[int]
) -> Iterator[Packing]:
    """Gives every layout, for each limit on a block's vectors and each count of parts of the channels."""
    geometry = walked_geometry(op)
    out_height, out_width = geometry.output
    for shared in itertools.product(*([False, True] if taps > 1 else [False] for taps in geometry.kernel)):
        layout = tap_layout(geometry, shared)
        last_line = (geometry.batch - 1) * layout.grid[0] + out_height - 1
        vectors = ceil_div(last_line * layout.grid[1] + out_width, lanes)
        for most, tile_parts in itertools.product(block_vectors, parts):
            blocks = ceil_div(vectors, most)
            yield Packing(layout, lanes, vectors, blocks, ceil_div(vectors, blocks) * lanes, tile_parts)

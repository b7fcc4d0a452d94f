"""The CPU plan for block-sparse weights. kernels/cpu/sparse.cl explains positions, slots and strips."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from mnnjax._ops.cpu import SCRATCH_BYTES, layer_sizes, task_plan, worker_count
from mnnjax._ops.launching import Candidate, candidate, leaf, table
from mnnjax._ops.problem import Problem
from mnnjax._ops.resource import TILE, ceil_div, round_up
from opencl_ffi import Device, Plan

_PACK_CYCLES = 0.4  # to transpose one value, in or out
_CACHED_BYTES = 256 << 10  # a packed input larger than this falls out of L2


@dataclasses.dataclass(frozen=True)
class _Axis:
    """How the taps along one axis find their input: tap t is `shifts[t]` positions into the strip that
    starts at `starts[t]`. The grid has `extent` positions."""

    starts: tuple[int, ...]
    shifts: tuple[int, ...]
    extent: int


def _axis_layouts(
    padding: int, size: int, outputs: int, taps: int, stride: int, dilation: int
) -> list[_Axis]:
    """A strip for each tap, and the alternative in which taps a whole stride apart share one."""
    reaches = [tap * dilation for tap in range(taps)]
    separate = _Axis(tuple(reaches), (0,) * taps, outputs)
    starts, shifts = tuple(reach % stride for reach in reaches), tuple(reach // stride for reach in reaches)
    extent = outputs + max(shifts)
    # Where a line ends in padding and the next begins with it, the same zeros can serve both.
    for overlap in range(max(shifts), 0, -1):
        if (extent - overlap) * stride - padding >= size and (overlap - 1) * stride + max(starts) < padding:
            extent -= overlap
            break
    return [separate, _Axis(starts, shifts, extent)] if max(shifts) else [separate]


@dataclasses.dataclass(frozen=True)
class _Packing:
    """One layout of the packed input, with its split into tasks."""

    down: _Axis
    across: _Axis
    lanes: int
    vectors: int  # of positions, in the whole batch
    position_blocks: int
    block_slots: int
    tile_parts: int

    def _taps(self) -> list[tuple[tuple[int, int], int]]:
        """The strip and the shift of each tap."""
        rows = zip(self.down.starts, self.down.shifts, strict=True)
        columns = list(zip(self.across.starts, self.across.shifts, strict=True))
        return [((dy, dx), down * self.across.extent + across) for dy, down in rows for dx, across in columns]

    def strips(self) -> dict[tuple[int, int], int]:
        """The slots that each strip has beyond the block's own."""
        extra: dict[tuple[int, int], int] = {}
        for strip, shift in self._taps():
            extra[strip] = max(extra.get(strip, 0), round_up(shift, self.lanes))
        return extra

    def slots(self) -> int:
        return sum(self.block_slots + extra for extra in self.strips().values())

    def pitch(self) -> int:
        """Whole vectors, so that loads are aligned, but such that rows fall in different cache sets."""
        return self.slots() + (self.lanes if self.slots() % 64 == 0 else 0)

    def row_offsets(self, inputs: int) -> np.ndarray:
        strips = self.strips()
        firsts = dict(
            zip(
                strips, np.cumsum([0, *(self.block_slots + extra for extra in strips.values())]), strict=False
            )
        )
        return (
            np.array([firsts[strip] + shift for strip, shift in self._taps()])[:, None]
            + np.arange(inputs) * self.pitch()
        )


def _best_packing(problem: Problem, lanes: int, width: int, workers: int, passes: int | None) -> _Packing:
    s, resource = layer_sizes(problem), problem.resource
    downs, acrosses = (
        _axis_layouts(
            s[padding], *(s[f"{name}_{axis}"] for name in ("in", "out", "kernel", "stride", "dilation"))
        )
        for axis, padding in (("h", "pad_top"), ("w", "pad_left"))
    )
    tiles = ceil_div(s["group_outputs"], TILE)
    vector_cycles = resource.values.size / s["groups"] / 2 + lanes * s["group_outputs"] * _PACK_CYCLES

    def packings() -> Iterator[_Packing]:
        for down, across in itertools.product(downs, acrosses):
            last_line = (s["batch"] - 1) * down.extent + s["out_h"] - 1
            vectors = ceil_div(last_line * across.extent + s["out_w"], lanes)
            for count in (1, 2, 3, 4, 6, 8, 12, 16) if passes is None else (passes,):
                blocks = ceil_div(vectors, count * width)
                for parts in {min(tiles, each) for each in (1, 2, 4, workers, 2 * workers, 4 * workers)}:
                    slots = ceil_div(vectors, blocks) * lanes
                    yield _Packing(down, across, lanes, vectors, blocks, slots, parts)

    def time(packing: _Packing) -> float:
        packed_bytes = 4 * packing.slots() * s["group_inputs"]
        inputs = packing.position_blocks * s["groups"]
        turns = ceil_div(inputs * packing.tile_parts, workers)
        product = packing.vectors / packing.position_blocks * vector_cycles / packing.tile_parts + 200
        # Rows of a wider pitch, or more of them, make poorer use of the caches.
        product *= 1 + 0.15 * packed_bytes / _CACHED_BYTES
        total = (turns + 0.3 * (workers > 1)) * product + min(turns, inputs) * packed_bytes / 4 * _PACK_CYCLES
        return total * (100 if packed_bytes * workers > SCRATCH_BYTES else 1)

    return min(packings(), key=time)


def sparse(problem: Problem, device: Device, *, width: int, passes: int | None, fetch_from: int) -> Plan:
    """`width` vectors of pixels are summed at once, and a task has `passes` of those, or what is best."""
    resource, spec = problem.resource, problem.resource.spec
    lanes = 16 if device.vector_width >= 16 else 8
    moved = (spec.in_channels + spec.out_channels) * _PACK_CYCLES
    workers = worker_count(
        device, (problem.geometry.rows + lanes) * (resource.values.size / lanes / 2 + moved)
    )
    packing = _best_packing(problem, lanes, width, workers, passes)
    strips, zeros = packing.strips(), round_up(spec.group_inputs, TILE)
    sizes = {
        name: getattr(packing, name) for name in ("vectors", "position_blocks", "block_slots", "tile_parts")
    }
    sizes |= {"grid_h": packing.down.extent, "grid_w": packing.across.extent, "pitch": packing.pitch()}
    sizes |= {"strip_count": len(strips), "zero_floats": zeros}
    sizes |= {"group_bands": resource._group_bands, "kept": resource.values.shape[0]}
    sizes["step_mask"] = (1 << (spec.depth - 1).bit_length()) - 1
    runs = min(packing.position_blocks, 8 * workers)
    # Each step of the walk fetches its share of the next block's pixels, a cache line at most.
    steps = resource.values.size / min(resource.block_oc, 4) / packing.tile_parts
    pixel_share = width * lanes * jnp.dtype(problem.dtype).itemsize / steps if spec.groups == 1 else 0
    sizes["input_step"] = min(64, math.ceil(pixel_share * spec.in_channels * problem.geometry.stride[1]))
    sizes["output_step"] = min(64, math.ceil(pixel_share * spec.out_channels)) * (packing.tile_parts == 1)
    fetches = runs < packing.position_blocks and sizes["input_step"] + sizes["output_step"] >= fetch_from
    leaves = [leaf(problem, name) for name in ("bias", "values", "nnz_map", "data_offset_map")]
    tables = [
        table([(*strip, extra) for strip, extra in strips.items()]),
        table(np.resize(packing.row_offsets(spec.group_inputs), sizes["step_mask"] + 1)),
    ]
    return task_plan(
        problem,
        ["sparse.cl"],
        [*leaves, *tables],
        defines={
            "BLOCK_OC": resource.block_oc,
            "LANES": lanes,
            "VECTORS": width,
            "FETCH_AHEAD": int(fetches),
        },
        sizes=sizes | {"runs": runs},
        tasks=runs * spec.groups * packing.tile_parts,
        workers=workers,
        worker_floats=zeros
        + resource.nnz_map.size
        + TILE * (1 + width * lanes)
        + spec.group_inputs * packing.pitch(),
    )


def candidates(problem: Problem, device: Device) -> Iterator[Candidate]:
    height = min(problem.resource.block_oc, 4)
    widths = {1: (8, 4, 6), 2: (4, 6), 4: (4, 3, 2) if device.vector_width >= 16 else (3, 2)}[height]
    if height == 1 and problem.resource.spec.is_pointwise and problem.resource.spec.depth >= 256:
        widths = (4, 6, 8)  # single weights are bound by loads, so the packed input should stay near L1
    # A 1x1 layer shares no input between positions, so the shortest block, which stays in L1, costs nothing.
    pass_counts = (1, None) if problem.resource.spec.is_pointwise else (None, 1)
    for passes, width, fetch_from in itertools.product(pass_counts, widths, (32, 1, 200)):
        yield candidate(
            "direct", sparse, reads_halves=True, width=width, passes=passes, fetch_from=fetch_from
        )

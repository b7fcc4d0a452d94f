"""The CPU plan for block-sparse weights and an input of floats."""

import itertools
import math
from collections.abc import Iterator

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.cpu.launch import layer_arguments, task_launch
from mnnjax._ops.cpu.work import SCRATCH_BYTES, worker_count
from mnnjax._ops.long_sums import long_sum_defines
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.resource import TILE, ceil_div, round_up
from mnnjax._ops.sparse.packing import Packing, packings
from mnnjax._ops.sparse.resource import SparseResource
from opencl_ffi import Device, Launch

_PACK_CYCLES = 0.4  # to transpose one value, in or out
_CACHED_BYTES = 256 << 10  # a packed input larger than this falls out of L2
_HELD_BYTES = 64 << 10


def _best_packing(
    op: Convolution[SparseResource], lanes: int, width: int, workers: int, passes: int | None
) -> Packing:
    spec = op.resource.spec
    vector_cycles = op.resource.values.size / spec.groups / 2 + lanes * spec.group_outputs * _PACK_CYCLES

    def time(packing: Packing) -> float:
        packed_bytes = 4 * packing.slots() * spec.group_inputs
        inputs = packing.position_blocks * spec.groups
        turns = ceil_div(inputs * packing.tile_parts, workers)
        product = packing.vectors / packing.position_blocks * vector_cycles / packing.tile_parts + 200
        # Rows of a wider pitch, or more of them, make poorer use of the caches.
        product *= 1 + 0.15 * packed_bytes / _CACHED_BYTES
        total = (turns + 0.3 * (workers > 1)) * product + min(turns, inputs) * packed_bytes / 4 * _PACK_CYCLES
        return total * (100 if packed_bytes * workers > SCRATCH_BYTES else 1)

    tiles = ceil_div(spec.group_outputs, TILE)
    parts = {min(tiles, count) for count in (1, 2, 4, workers, 2 * workers, 4 * workers)}
    counts = (1, 2, 3, 4, 6, 8, 12, 16) if passes is None else (passes,)
    return min(packings(op, lanes, [count * width for count in counts], parts), key=time)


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
    zeros = round_up(spec.group_inputs, TILE)
    runs = min(packing.position_blocks, 8 * workers)
    sizes = {"zero_floats": zeros, "runs": runs}
    # Each step of the walk fetches its share of the next block's pixels, a cache line at most.
    steps = resource.values.size / min(resource.block_oc, 4) / packing.tile_parts
    pixel_share = width * lanes * op.result.dtype.itemsize / steps if spec.groups == 1 else 0
    sizes["input_step"] = min(64, math.ceil(pixel_share * spec.in_channels * op.geometry.stride[1]))
    output_step = min(64, math.ceil(pixel_share * spec.out_channels))
    sizes["output_step"] = output_step if packing.tile_parts == 1 else 0
    fetches = runs < packing.position_blocks and sizes["input_step"] + sizes["output_step"] >= fetch_from
    # Codes become floats once for all passes if those stay in the cache, and otherwise a band at a time.
    sizes["holds_weight"] = 4 * resource.values.size <= _HELD_BYTES
    widened = resource.values.size if sizes["holds_weight"] else spec.depth * resource.block_oc
    defines = {"BLOCK_OC": resource.block_oc, "LANES": lanes, "VECTORS": width, "FETCH_AHEAD": fetches}
    return [
        task_launch(
            ["sparse_positions.h", "sparse.cl"],
            layer_arguments(op, device, buffers) | packing.arguments(resource, buffers["weights"][0]) | sizes,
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

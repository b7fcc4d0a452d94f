"""The CPU plan for quantized weights and many rows of int8 inputs, with any kernel size."""

import math
import platform

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.cpu.launch import layer_arguments, task_launch
from mnnjax._ops.cpu.work import SCRATCH_BYTES, product_cycles, split_work, worker_count
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.quant.cpu_segments import SEGMENT, segmented_weights, segments_of
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import TILE, ceil_div, round_up
from opencl_ffi import Device, Launch

_ROUNDED_FLOATS = SEGMENT // 2 + 4  # of one segment of one pixel; the kernel checks it
_PANEL_BYTES = 18 << 10  # of the unpacked codes that stay in L1
_SHORTEST_BLOCK = 8  # with fewer inputs to a sum, scaling it costs more than integers save


def _row_floats(op: Convolution[QuantResource]) -> int:
    """The rounded inputs of one output pixel, if it shared none with its neighbours."""
    return op.resource.spec.taps * len(segments_of(op.resource)) * _ROUNDED_FLOATS


def integer(
    op: Convolution[QuantResource],
    device: Device,
    buffers: Buffers,
    *,
    block_rows: int,
    cached_bytes: int,
    portable: bool = False,
) -> list[Launch]:
    """A task has at most `block_rows` rows, whose rounded inputs take about `cached_bytes` at most."""
    spec, is_wide = op.resource.spec, op.resource._storage_bits == 8
    tiles = 2 if device.vector_width >= 16 else 1
    workers = worker_count(device, product_cycles(op, device) / 2)
    row_floats, own_share = _row_floats(op), min(1, math.prod(op.stride) / spec.taps)
    cached_rows = int(cached_bytes / (row_floats * own_share * (4 if is_wide else 2.2)))
    # A group that does not start on a tile's edge can reach into one tile more.
    straddles = spec.groups > 1 and spec.group_outputs % TILE != 0
    all_tiles = sum(ceil_div(each.spec.group_outputs, TILE) for each in op.resources) + straddles
    split = split_work(
        op.geometry.rows,
        all_tiles,
        ceil_div(workers, spec.groups),
        unit=(4 if is_wide else 6, tiles),
        largest=(min(block_rows, cached_rows, SCRATCH_BYTES // (4 * row_floats * workers)), all_tiles),
        row_cost=(1.2 if is_wide else 2) * own_share,
        tile_cost=4,
        keeps_rows=True,
    )
    rows = round_up(split.block_rows, 2)
    # Padding takes a slot, and pixels are rounded in eights. An odd count spreads over the cache's sets.
    slots = (rows * spec.taps + 8) | 1
    seen = 1 if spec.taps == 1 else 1 << (2 * slots).bit_length()
    panel_floats = ((SEGMENT // 2 + 3) * tiles + 1) * TILE
    panels = _PANEL_BYTES // (4 * panel_floats)
    scratch = {
        "panels": panels * panel_floats,
        "totals": rows * tiles * TILE,
        "rounded": slots * row_floats // spec.taps,
        **{"seen": 2 * seen, "table": spec.taps * rows, "pixels": slots},
    }
    sizes = split.sizes() | {"block_rows": rows, "slots": slots, "seen_mask": seen - 1}
    defines = {"TILES": tiles, "PANELS": panels, "PORTABLE": portable}
    return [
        task_launch(
            ["integer_sums.h", "integer_inputs.h", "integer.cl"],
            layer_arguments(op, device, buffers) | sizes | segmented_weights(op, device, buffers),
            dtype=op.dtype,
            defines=defines | {"PANEL_FLOATS": panel_floats, "ROUNDED_FLOATS": _ROUNDED_FLOATS},
            tasks=split.tasks * spec.groups,
            workers=workers,
            scratch=scratch,
        )
    ]


def _pays(op: Convolution[QuantResource], device: Device) -> bool:
    resource, spec = op.resource, op.resource.spec
    has_instructions = platform.machine() in ("x86_64", "AMD64") and device.vector_width >= 8
    taps_start_at_words = spec.taps == 1 or spec.group_inputs * resource._storage_bits % 32 == 0
    fits = 4 * _row_floats(op) * 16 * device.compute_units <= SCRATCH_BYTES
    return has_instructions and taps_start_at_words and fits and resource.block_size >= _SHORTEST_BLOCK


def candidates(op: Convolution[QuantResource], device: Device, algorithm: str) -> list[Candidate]:
    """None where the float kernels are better, for which XLA rounds the input."""
    if op.compute_dtype != "int8" or not _pays(op, device):
        return []
    return [
        candidate(algorithm, integer, rounds_input=True, block_rows=block_rows, cached_bytes=kilobytes << 10)
        for block_rows, kilobytes in ((256, 400), (128, 200), (512, 1000), (48, 100))
    ]

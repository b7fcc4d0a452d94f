"""The CPU plans for quantized weights and many rows of int8 inputs, with any kernel size."""

import dataclasses
import math

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.cpu.launch import layer_arguments, task_launch
from mnnjax._ops.cpu.work import SCRATCH_BYTES, group_tiles, product_cycles, split_work, worker_count
from mnnjax._ops.kernel_source import Buffer
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.quant.cpu_segments import SEGMENT, segmented_weights, segments_of
from mnnjax._ops.quant.levels import are_integers
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import TILE, ceil_div, round_up
from opencl_ffi import Device, Launch, Scratch

_ROUNDED_FLOATS = SEGMENT * 9 // 16 + 4  # of one segment of one pixel; the kernel checks it
_PANEL_BYTES = 9 << 10  # of the unpacked codes that stay in L1
_ROUNDED_SLOT = 1


def multiplies_integers(op: Convolution[QuantResource]) -> bool:
    return op.compute_dtype == "int8" and are_integers(op.resource.levels)


def _has_wide_values(resource: QuantResource) -> bool:
    """Whether the numbers that the codes stand for need more than 4 bits."""
    return resource.storage_bits > 4 or resource.levels is not None


def _row_floats(op: Convolution[QuantResource]) -> int:
    """Gives the room for one output pixel's rounded inputs, if it shared none with its neighbours."""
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
    spec, is_wide = op.resource.spec, _has_wide_values(op.resource)
    # On Arm, six rows of one tile fill the registers.
    tiles = 2 if (is_wide and "arm" not in device.features) or device.vector_width >= 16 else 1
    workers = worker_count(device, product_cycles(op, device) / 2)
    row_floats, own_share = _row_floats(op), min(1, math.prod(op.stride) / spec.taps)
    cached_rows = int(cached_bytes / (row_floats * own_share * (4 if is_wide else 2)))
    all_tiles = group_tiles(op)
    split = split_work(
        op.geometry.rows,
        all_tiles,
        ceil_div(workers, spec.groups),
        unit=(6, tiles),
        largest=(min(block_rows, cached_rows, SCRATCH_BYTES // (4 * row_floats * workers)), all_tiles),
        row_cost=(1.2 if is_wide else 2) * own_share,
        tile_cost=4,
        keeps_rows=True,
    )
    rows = round_up(split.block_rows, 2)  # A block is odd only if it is the only one.
    # Padding takes a slot, and pixels are rounded in eights. An odd count spreads over the cache's sets.
    slots = (rows * spec.taps + 8) | 1
    seen = 1 if spec.taps == 1 else 1 << (2 * slots).bit_length()
    scratch = {
        "panels": _PANEL_BYTES // 4,
        "totals": rows * tiles * TILE,
        "rounded": slots * row_floats // spec.taps,
        **{"seen": 2 * seen, "table": spec.taps * rows, "pixels": slots},
    }
    sizes = split.sizes() | {"block_rows": rows, "slots": slots, "seen_mask": seen - 1}
    defines = {"TILES": tiles, "PANEL_BYTES": _PANEL_BYTES, "PORTABLE": portable}
    return [
        task_launch(
            ["integer_sums.h", "block_steps.h", "integer_inputs.h", "integer.cl"],
            layer_arguments(op, device, buffers) | sizes | segmented_weights(op, device, buffers),
            dtype=op.dtype,
            defines=defines | {"ROUNDED_FLOATS": _ROUNDED_FLOATS},
            tasks=split.tasks * spec.groups,
            workers=workers,
            scratch=scratch,
        )
    ]


def after_rounding(
    op: Convolution[QuantResource], device: Device, buffers: Buffers, *, product: Candidate
) -> list[Launch]:
    """Rounds float32 inputs into scratch, for a float `product` to multiply."""
    spec, values = op.resource.spec, op.operands["x"].size
    rounded, workers = Scratch(4 * values, _ROUNDED_SLOT), worker_count(device, values)
    arguments = {
        "x": Buffer("float", buffers["x"]),
        "y": Buffer("float", rounded, is_written=True),
        **{"rows": values // spec.group_inputs, "inputs": spec.group_inputs},
        "block_size": op.resource.block_size,
    }
    files = ["block_steps.h", "round_inputs.cl"]
    on_rounded = Buffers({**buffers.operands, "x": rounded}, buffers.result)
    return [
        task_launch(files, arguments, dtype="float32", tasks=4 * workers, workers=workers),
        *product.planner(op, device, on_rounded, **dict(product.settings)),
    ]


def with_rounding(op: Convolution[QuantResource], product: Candidate) -> Candidate:
    """Spares a float kernel XLA's slow rounding to int8, where it can."""
    if op.compute_dtype != "int8":
        return product
    if op.resource.block_size == 1:  # an input that is alone in its block rounds to itself
        return dataclasses.replace(product, rounds_input=True)
    if op.dtype != "float32" or op.operands["x"].size >= 2**31:
        return product
    return candidate(product.algorithm, after_rounding, rounds_input=True, product=product)


def pays(op: Convolution[QuantResource], device: Device) -> bool:
    """Whether integers beat floats. A sum must be long enough to make up for the cost of scaling it."""
    is_slow = _has_wide_values(op.resource) and device.vector_width < 16 and "dotprod" not in device.features
    return op.resource.block_size >= 8 and op.resource.spec.depth > (24 if is_slow else 8)


def _applies(op: Convolution[QuantResource], device: Device) -> bool:
    spec = op.resource.spec
    has_instructions = "dotprod" in device.features or ("x86" in device.features and device.vector_width >= 8)
    taps_start_at_words = spec.taps == 1 or spec.group_inputs % op.resource._planes.per_word == 0
    fits = 4 * _row_floats(op) * 16 * device.compute_units <= SCRATCH_BYTES
    return multiplies_integers(op) and has_instructions and taps_start_at_words and fits


def candidates(op: Convolution[QuantResource], device: Device, algorithm: str) -> list[Candidate]:
    return [
        candidate(algorithm, integer, rounds_input=True, block_rows=block_rows, cached_bytes=kilobytes << 10)
        for block_rows, kilobytes in ((256, 400), (128, 200), (512, 1000), (48, 100))
        if _applies(op, device)
    ]

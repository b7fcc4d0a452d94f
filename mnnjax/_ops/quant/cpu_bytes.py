"""The CPU plans for 8-bit codes with one scale per channel, whose sums stay integers through a layer."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mnnjax._ops.convolution.byte_op import DEEPEST_SUM, ByteConvolution
from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.cpu.launch import byte_arguments, byte_output, layer_sizes, task_launch
from mnnjax._ops.cpu.work import product_cycles, split_work, worker_count
from mnnjax._ops.kernel_source import Buffer
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import TILE, ceil_div, round_up
from opencl_ffi import Constant, Device, Launch, Scratch

_RUN = 16  # the bytes of input that kernels/cpu/byte_panels.h multiplies at a time
_CACHED_RUN_BYTES = 12 << 10  # of the codes of the panels that stay in L1 together
_MOST_TAPS, _WIDEST_DEPTHWISE = 512, 32  # So many products fit in a float's 24 bits, and a line is unrolled.
_LARGEST_IMAGE = 1 << 31  # in bytes, since the runs' offsets are ints
_BYTES_SLOT, _STEPS_SLOT = 1, 2
_CACHED_KILOBYTES = (192, 96, 768)  # The tuner tries these sizes for a block's inputs.


def multiplies_bytes(resource: QuantResource) -> bool:
    """Integer sums can run through a whole layer only if a channel has one scale."""
    spec = resource.spec
    return (
        resource.storage_bits == 8 and resource.block_size == spec.group_inputs and spec.depth <= DEEPEST_SUM
    )


def _has_dot_product(device: Device) -> bool:
    return bool({"vnni", "avxvnni", "dotprod"} & device.features)


def _register_tile(resource: QuantResource, device: Device) -> tuple[int, int]:
    """The rows and channel tiles of int32 sums that the registers hold."""
    if device.vector_width < 16:
        return 6 if _has_dot_product(device) else 4, 1
    tiles = ceil_div(resource.spec.group_outputs, TILE)
    is_wide = _has_dot_product(device) and (tiles % 4 == 0 or tiles > 8)
    return 6, 4 if is_wide else min(tiles, 2)


def _product(
    op: Convolution[QuantResource],
    device: Device,
    buffers: Buffers,
    arguments: dict[str, Any],
    *,
    index: int,
    cached_bytes: int,
    has_row_steps: bool,
) -> Launch:
    """Multiplies by one of the op's weights. A block's inputs take about `cached_bytes` at most."""
    resource, geometry = op.resources[index], op.geometry
    spec, (rows, tiles) = resource.spec, _register_tile(resource, device)
    workers = worker_count(device, product_cycles(op, device) / 2 / len(op.resources))
    all_tiles = ceil_div(spec.out_channels, TILE)
    row_bytes = spec.in_channels * min(spec.taps, math.prod(op.stride))
    split = split_work(
        geometry.rows,
        all_tiles,
        workers,
        unit=(rows, tiles),
        largest=(min(1024, cached_bytes // row_bytes), all_tiles),
        row_cost=0.2 if resource.symmetric else 1,
        tile_cost=4,
        keeps_rows=True,
    )
    segment_taps = geometry.kernel[1] if spec.groups == op.dilation[1] == 1 else 1
    panel_groups = min(spec.groups, ceil_div(tiles * TILE, spec.group_outputs) + 1)
    runs = spec.taps // segment_taps * ceil_div(panel_groups * spec.group_inputs * segment_taps, _RUN)
    run_floats, panel_floats = 5 * tiles * TILE, (4 * tiles + 1) * TILE
    # The panels before the last fit in L1, and a run may be listed as four spans.
    cached_runs = _CACHED_RUN_BYTES // (_RUN * tiles * TILE)
    most_runs = cached_runs + 4 * runs
    scratch = {
        "runs": 2 * most_runs * run_floats,
        "panels": (cached_runs + 1) * panel_floats,
        "firsts": round_up(2 * split.block_rows + 2, TILE),
        **{"row_sums": split.block_rows, "offsets": 2 * most_runs},
    }
    own = {
        "weight": op.weight_group(device, buffers, index),
        "bias": op.bias_buffer(buffers, index),
        **{"out_channels": spec.out_channels, "group_outputs": spec.group_outputs},
        **{"segment_taps": segment_taps, "pitch": op.out_channels, "most_runs": most_runs},
        "column": sum(earlier.spec.out_channels for earlier in op.resources[:index]),
    }
    defines = {"ROWS": rows, "TILES": tiles, "RUN_FLOATS": run_floats, "PANEL_FLOATS": panel_floats}
    defines |= {"SYMMETRIC": resource.symmetric, "ROW_STEPS": has_row_steps}
    return task_launch(
        ["integer_sums.h", "byte_panels.h", "byte_product.cl"],
        arguments | own | split.sizes(),
        dtype=op.dtype,
        defines=defines | {"CACHED_RUNS": cached_runs},
        tasks=split.tasks,
        workers=workers,
        scratch=scratch,
    )


def _padded_image(op: Convolution[QuantResource]) -> tuple[int, int]:
    height, width = (size + sum(sides) for size, sides in zip(op.geometry.image, op.padding, strict=True))
    return height, width


def on_grid(
    op: ByteConvolution[QuantResource], device: Device, buffers: Buffers, *, cached_bytes: int
) -> list[Launch]:
    """Multiplies bytes on a fixed grid. They are copied first if they need padding, or room to overrun."""
    arguments, launches = byte_arguments(op, buffers), []
    arguments["steps"] = Buffer("float", Constant(bytes(4)))
    channels, (height, width) = op.resource.spec.in_channels, _padded_image(op)
    if op.padding != ((0, 0), (0, 0)) or channels < _RUN:
        size = op.geometry.batch * height * width * channels
        padded, workers = Scratch(size + _RUN, _BYTES_SLOT), worker_count(device, size / 4)
        image = {"batch": op.geometry.batch, "in_h": op.geometry.image[0], "in_w": op.geometry.image[1]}
        if op.geometry.is_plain_product:
            image, height, width = {}, 1, op.geometry.rows
        names = ("x", "x_grid", "x_grid_index", "batch", "in_h", "in_w", "in_channels", "pad_top", "pad_left")
        own = {name: arguments[name] for name in names} | image | {"out_h": height, "out_w": width}
        own["y"] = Buffer("uchar", padded, is_written=True)
        tasks = min(workers, own["batch"] * height)
        defines = {"ROW_STEPS": False}
        launches.append(
            task_launch(
                ["byte_inputs.cl"], own, dtype="float32", defines=defines, tasks=tasks, workers=workers
            )
        )
        arguments |= {"x": Buffer("uchar", padded), "in_h": height, "in_w": width}
    product = _product(
        op, device, buffers, arguments, index=0, cached_bytes=cached_bytes, has_row_steps=False
    )
    return [*launches, product]


def by_rows(
    op: Convolution[QuantResource], device: Device, buffers: Buffers, *, cached_bytes: int
) -> list[Launch]:
    """Rounds each row of a plain product to a step of its own, once for all of the op's weights."""
    rows, channels = op.geometry.rows, op.resource.spec.in_channels
    codes, steps = Scratch(rows * channels + _RUN, _BYTES_SLOT), Scratch(4 * rows, _STEPS_SLOT)
    workers = worker_count(device, rows * channels)
    own = {
        "x": Buffer("io", buffers["x"]),
        "y": Buffer("uchar", codes, is_written=True),
        "steps": Buffer("float", steps, is_written=True),
        **{"rows": rows, "in_channels": channels},
    }
    files, tasks = ["block_steps.h", "byte_inputs.cl"], min(2 * workers, ceil_div(rows, 8))
    rounding = task_launch(
        files, own, dtype=op.dtype, defines={"ROW_STEPS": True}, tasks=tasks, workers=workers
    )
    inputs = {
        "x": Buffer("uchar", codes),
        "x_grid": Buffer("float", Constant(np.array([1, 128], np.float32).tobytes())),
        "x_grid_index": 0,
        "steps": Buffer("float", steps),
    }
    arguments = layer_sizes(op) | byte_output(op, buffers) | inputs
    options: dict[str, Any] = {"cached_bytes": cached_bytes, "has_row_steps": True}
    products = (
        _product(op, device, buffers, arguments, index=index, **options) for index in range(len(op.resources))
    )
    return [rounding, *products]


def depthwise(
    op: ByteConvolution[QuantResource], device: Device, buffers: Buffers, *, pixels: int
) -> list[Launch]:
    geometry, channels = op.geometry, round_up(op.out_channels, TILE)
    (kernel_h, kernel_w), strips = geometry.kernel, ceil_div(geometry.output[1], pixels)
    shares_inputs = op.dilation[1] == 1 and op.stride[1] <= kernel_w
    workers = worker_count(device, geometry.rows * channels * (kernel_h * kernel_w + 8) / device.vector_width)
    defines = {"PIXELS": pixels, "LANES": max(8, device.vector_width), "KERNEL_W": kernel_w}
    defines["STRIDE_W"] = op.stride[1] if shares_inputs else 0
    scratch = {
        **{"taps": channels * kernel_h * kernel_w, "tiles": 3 * channels},
        **{"pixels": 2 * kernel_h * kernel_w * pixels, "padding": channels // 4},
    }
    arguments = byte_arguments(op, buffers) | {"weight": op.weight_group(device, buffers)}
    tasks = min(4 * workers, geometry.batch * geometry.output[0] * strips)
    return [
        task_launch(
            ["byte_depthwise.cl"],
            arguments,
            dtype=op.dtype,
            defines=defines,
            tasks=tasks,
            workers=workers,
            scratch=scratch,
        )
    ]


def candidates(op: ByteConvolution[QuantResource], device: Device) -> Iterator[Candidate]:
    resource, geometry = op.resource, op.geometry
    spec = resource.spec
    if not multiplies_bytes(resource):
        return
    is_depthwise = spec.groups == spec.in_channels == spec.out_channels > 1
    if is_depthwise and spec.taps <= _MOST_TAPS and geometry.kernel[1] <= _WIDEST_DEPTHWISE:
        widths = sorted((7, 8, 4), key=lambda pixels: ceil_div(geometry.output[1], pixels) * (pixels + 2))
        yield from (candidate("direct", depthwise, pixels=pixels) for pixels in widths)
    is_small = math.prod(_padded_image(op)) * spec.in_channels < _LARGEST_IMAGE
    if is_small and (resource.symmetric or spec.groups == 1):
        for kilobytes in _CACHED_KILOBYTES:
            yield candidate("direct", on_grid, cached_bytes=kilobytes << 10)


def row_candidates(op: Convolution[QuantResource], device: Device) -> list[Candidate]:
    """The plans for a plain product whose rows are rounded to int8."""
    is_plain = op.compute_dtype == "int8" and op.geometry.is_plain_product and op.resource.groups == 1
    if not (is_plain and all(map(multiplies_bytes, op.resources))):
        return []
    return [
        candidate("gemm", by_rows, rounds_input=True, cached_bytes=kilobytes << 10)
        for kilobytes in _CACHED_KILOBYTES
    ]


def prefers_rows(op: Convolution[QuantResource], device: Device) -> bool:
    """Without a dot product of bytes, codes of all 8 bits are listed in halves, which integer.cl avoids."""
    return _has_dot_product(device) or op.resource.bits < 8

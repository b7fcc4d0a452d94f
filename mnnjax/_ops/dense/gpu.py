"""GPU plans for float weights: direct, depthwise and Winograd."""

from collections.abc import Iterator
from typing import Any

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.gpu import launch, product
from mnnjax._ops.gpu.merged import can_merge, later_weights
from mnnjax._ops.kernel_source import Buffer
from mnnjax._ops.long_sums import long_sum_defines
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.resource import TILE, ceil_div, round_up
from opencl_ffi import Derived, Device, Launch, Result, Scratch

_FEW_ROWS = 8
_POINTS = 36  # of F(4x4, 3x3)


def depthwise(op: Convolution[Any], device: Device, buffers: Buffers, pixels: int) -> list[Launch]:
    geometry = op.geometry
    arguments = {
        "input": launch.layer_input(op, buffers),
        "weight": op.weight_group(device, buffers),
        "output": launch.layer_output(op, device, buffers),
    }
    items = (
        geometry.batch
        * geometry.output[0]
        * ceil_div(geometry.output[1], pixels)
        * ceil_div(op.out_channels, 4)
    )
    defines = {"PIXELS": pixels, **long_sum_defines(op.resource.spec.depth)}
    kernel = launch.kernel(["depthwise.cl"], arguments, dtype=op.dtype, defines=defines)
    return [kernel.elementwise(items, device)]


def _patches(op: Convolution[Any]) -> int:
    height, width = op.geometry.output
    return op.geometry.batch * ceil_div(height, 4) * ceil_div(width, 4)


def winograd(op: Convolution[Any], device: Device, buffers: Buffers, tile: product.Tile) -> list[Launch]:
    patches, inputs, outputs = _patches(op), op.resource.spec.in_channels, op.out_channels
    quads, (out_height, out_width) = ceil_div(outputs, 4), op.geometry.output

    def transform(name: str, items: int, dtype: str, **arguments: Any) -> Launch:
        return launch.kernel(["winograd.cl"], arguments, name=name, dtype=dtype).elementwise(items, device)

    of_weight = transform(
        "winograd_weight",
        inputs * quads,
        "float32",
        weight=op.weight_group(device, buffers),
        matrices=Buffer("float4", Result(), is_written=True),
        inputs=inputs,
        quads=quads,
    )
    weights = Derived((of_weight,), 16 * _POINTS * inputs * quads)
    left, sums = Scratch(4 * _POINTS * patches * inputs, 0), Scratch(4 * _POINTS * patches * outputs, 1)
    of_input = transform(
        "winograd_input",
        patches * inputs,
        op.dtype,
        input=launch.layer_input(op, buffers),
        matrices=Buffer("float", left, is_written=True),
        patches=patches,
    )
    of_output = transform(
        "winograd_output",
        patches * outputs,
        op.dtype,
        matrices=Buffer("float", sums),
        patches=patches,
        out_height=out_height,
        out_width=out_width,
        output=launch.layer_output(op, device, buffers),
    )
    return [
        of_input,
        product.batched(tile, left, weights, sums, (_POINTS, patches, inputs, outputs)),
        of_output,
    ]


def _winograd_pays(op: Convolution[Any], device: Device) -> bool:
    """Whether there are enough channels and patches to pay for the transforms, and room for them."""
    spec, patches = op.resource.spec, _patches(op)
    narrow, wide = sorted((spec.in_channels, round_up(spec.out_channels, 4)))
    largest = 4 * _POINTS * wide * max(patches, narrow)
    return narrow >= 32 and patches >= 16 and largest <= min(device.max_allocation, device.memory // 8)


def few_rows(op: Convolution[Any], device: Device, buffers: Buffers, slices: int) -> list[Launch]:
    rows = min(op.geometry.rows, 4)
    arguments = {
        "x": Buffer("io", buffers["x"]),
        "weight": op.weight_group(device, buffers),
        "output": launch.layer_output(op, device, buffers),
        "depth": op.resource.spec.depth,
        "later": later_weights(op, device, buffers),
    }
    kernel = launch.kernel(
        ["dense_rows.cl"], arguments, dtype=op.dtype, defines={"ROWS": rows, "SLICES": slices}
    )
    return [kernel.launch(ceil_div(op.geometry.rows, rows) * ceil_div(op.out_channels, TILE), 4 * slices)]


def streaming_candidates(device: Device) -> list[Candidate]:
    fitting = [slices for slices in (64, 128, 16, 1) if launch.fits(device, 4 * slices, 64 * slices)]
    return [
        candidate(name, few_rows, slices=slices)
        for name in ("gemv", "batched_gemv")
        for slices in fitting[:2]
    ]


def merged_candidates(op: Convolution[Any], device: Device) -> Iterator[Candidate]:
    if can_merge(op, lambda one: one.storage_dtype) and not op.strassen_depth(device):
        yield from (found for found in candidates(op, device) if found.algorithm != "depthwise")


def candidates(op: Convolution[Any], device: Device) -> Iterator[Candidate]:
    spec, allowed = op.resource.spec, op.algorithms()
    if "depthwise" in allowed:
        yield from (candidate("depthwise", depthwise, pixels=pixels) for pixels in (2, 1, 4))
    direct = [
        candidate("direct", product.tiled, tile=tile, splits=splits)
        for tile, splits in product.tiles_for(op, device)
    ]
    if "winograd" not in allowed:
        yield from (
            streaming_candidates(device) + direct
            if op.geometry.rows <= _FEW_ROWS
            else direct + streaming_candidates(device)
        )
        return
    tiles = product.ranked_tiles(device, _patches(op), spec.in_channels, spec.out_channels, _POINTS)
    transformed = [candidate("winograd", winograd, tile=tile) for tile, _ in tiles]
    yield from transformed + direct if _winograd_pays(op, device) else direct + transformed

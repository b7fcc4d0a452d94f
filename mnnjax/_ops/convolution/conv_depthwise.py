"""A convolution and the depthwise one after it as one op, as in MobileNet's and EfficientNet's blocks.

The image between the two is the largest in such a network, and moving it costs more than computing it.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mnnjax._ops import epilogue, primitive
from mnnjax._ops.convolution.call import RunOptions, Window, check_compute_dtype, input_rounding
from mnnjax._ops.convolution.geometry import Geometry, Pair, make_geometry
from mnnjax._ops.convolution.op import Convolution, convolution_operands
from mnnjax._ops.cpu.launch import layer_arguments, task_launch
from mnnjax._ops.cpu.work import product_cycles, register_tile, worker_count
from mnnjax._ops.op import Buffers, Candidate, Operands, Run, candidate
from mnnjax._ops.resource import TILE, Resource, ceil_div, round_up
from mnnjax._ops.sharding import keeping_row_sharding
from mnnjax._ops.weight_format import format_of
from opencl_ffi import Device, Launch

_PIXELS = 7  # So many pixels fill AVX2's registers, and divide the usual widths.
# These limit the first layer's depth. Its weights must stay in L1 beside the ring, and with int8 inputs, a
# deeper layer gains more from the integer kernel.
_DEEPEST, _DEEPEST_IN_INT8 = 256, 28
_WIDEST = 1024  # of the image between the layers
_NARROW = 20  # A line of fewer pixels would leave much of a register tile unused.


class JoinedLayer(NamedTuple):
    """One of the two layers. Its steps have only operands per channel."""

    resource: Resource
    steps: Sequence[epilogue.Step]
    window: Window


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvDepthwise(Convolution[Any]):
    """A float32 `Convolution` and then a depthwise one, whose weights and epilogue are the operand `last`."""

    last_stride: Pair
    last_padding: tuple[Pair, Pair]

    @functools.cached_property
    def first(self) -> Convolution[Any]:
        fields = ("stride", "dilation", "padding", "compute_dtype")
        return Convolution.of(_first(self.operands), **{name: getattr(self, name) for name in fields})

    @functools.cached_property
    def last(self) -> Convolution[Any]:
        operands = _last(self.operands, self.first.result)
        return Convolution.of(operands, stride=self.last_stride, padding=self.last_padding)

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return self.last.result

    def in_parts(self, run: Run, operands: Operands) -> jax.Array:
        return run(self.last, _last(operands, run(self.first, _first(operands))))

    unfused = in_parts
    is_fused = True

    def reference(self, operands: Operands) -> jax.Array:
        return self.in_parts(lambda op, operands: op.reference(operands), operands)

    def largest_terms(self, operands: Operands) -> jax.Array:
        return self.last.largest_terms(_last(operands, self.first.reference(_first(operands))))

    def candidates(self, device: Device) -> Iterator[Candidate]:
        if device.is_gpu:
            return
        for kilobytes in (512, 256, 1024):
            product = candidate("direct", by_line_blocks, block_bytes=kilobytes << 10)
            yield self.format.in_floats(self, product)

    @property
    def tuning_key(self) -> str:
        return f"{self.first.tuning_key} then {self.last.tuning_key}"


def _first(operands: Operands) -> Operands:
    return convolution_operands(operands["x"], operands["weights"], operands["epilogue"])


def _last(operands: Operands, x: Any) -> Operands:
    return convolution_operands(x, *operands["last"])


def by_line_blocks(op: ConvDepthwise, device: Device, buffers: Buffers, *, block_bytes: int) -> list[Launch]:
    """The input and result of a block of lines, which every tile passes over, take about `block_bytes`."""
    geometry, depth, (rows, tiles) = op.last.geometry, op.resource.spec.depth, register_tile(device)
    (inner_h, inner_w), (last_h, last_w), (step_h, step_w) = geometry.image, geometry.output, geometry.stride
    workers, all_tiles = worker_count(device, product_cycles(op, device)), op.out_channels // TILE
    unfolds = not op.geometry.is_plain_product
    pitch = round_up(depth, 8) if unfolds else depth
    # Neighbouring blocks both compute the lines that they share, so a block is at least six times as high.
    most_blocks = max(1, inner_h // max(1, 6 * (geometry.kernel[0] - step_h)))
    line_blocks = ceil_div(4 * (inner_h * inner_w * pitch + last_h * last_w * op.out_channels), block_bytes)
    line_blocks = min(round_up(line_blocks, ceil_div(workers, geometry.batch)), most_blocks, last_h)
    # Each part of the channels would unfold the input again, so such a layer gets few parts.
    parts = ceil_div(workers * (1 if unfolds else 8), geometry.batch * line_blocks)
    part_tiles = round_up(ceil_div(all_tiles, parts), tiles)
    sizes = {"part_tiles": part_tiles, "tile_parts": ceil_div(all_tiles, part_tiles)}
    sizes |= {"line_blocks": line_blocks}
    sizes |= {"inner_h": inner_h, "inner_w": inner_w, "last_h": last_h, "last_w": last_w, "pitch": pitch}
    sizes |= {"taps_h": geometry.kernel[0], "taps_w": geometry.kernel[1], "step_h": step_h}
    sizes |= {"margin_top": geometry.padding[0][0], "margin_left": geometry.padding[1][0]}
    sizes |= {"ring_pixels": inner_w + sum(geometry.padding[1]), "is_narrow": inner_w < _NARROW}
    last = Buffers(_last(buffers.operands, None), buffers.result)
    own = {
        "weight": op.weight_group(device, buffers),
        "taps": op.last.weight_group(device, last).arguments["weight"],
        "last_bias": op.last.bias_buffer(last),
        "epilogue": epilogue.joined_group(
            (op.epilogue, buffers["epilogue"]), (op.last.epilogue, last["epilogue"])
        ),
    }
    block_pixels = ((ceil_div(last_h, line_blocks) - 1) * step_h + geometry.kernel[0]) * inner_w
    defines = {"ROWS": min(rows, 6), "TILES": tiles, "PITCH": 0, "IN_PLACE": True, "ONE_CHUNK": True}
    return [
        task_launch(
            ["multiply.h", "unfold.h", "conv_depthwise.cl"],
            layer_arguments(op, device, buffers) | sizes | own,
            dtype=op.dtype,
            defines=defines | {"UNFOLDS": unfolds, "PIXELS": _PIXELS, "STEP_W": step_w},
            tasks=geometry.batch * line_blocks * sizes["tile_parts"],
            workers=workers,
            scratch={
                "panels": tiles * (depth + 2) * TILE,
                "starts": tiles * TILE,
                "filters": tiles * (1 + geometry.kernel[0] * geometry.kernel[1]) * TILE,
                "plane": block_pixels * tiles * TILE if sizes["is_narrow"] else 0,
                "ring": geometry.kernel[0] * sizes["ring_pixels"] * tiles * TILE,
                "inputs": block_pixels * pitch + TILE if unfolds else 0,
            },
        )
    ]


def _geometries(shape: Sequence[int], first: JoinedLayer, last: JoinedLayer) -> tuple[Geometry, Geometry]:
    batch, *image, _ = shape
    inner = make_geometry("conv", batch, image, first.resource.spec.kernel or (1, 1), *first.window)
    return inner, make_geometry(
        "conv", batch, inner.output, last.resource.spec.kernel or (1, 1), *last.window
    )


def can_join(shape: Sequence[int], first: JoinedLayer, last: JoinedLayer, options: RunOptions) -> bool:
    """Whether the kernel takes these layers on NHWC images of `shape`, and is faster than two."""
    spec, (_, geometry) = first.resource.spec, _geometries(shape, first, last)
    compute_dtype = check_compute_dtype("conv", options.compute_dtype)
    rounds = compute_dtype == "int8" or first.resource.input_rounding == "rows"
    is_integer = rounds and format_of(first.resource).int8_block_size(first.resource) is not None
    margins = zip(geometry.padding, geometry.kernel, strict=True)
    return (
        format_of(first.resource).has_reader
        and format_of(first.resource).strassen_depths(first.resource)[0] == 0
        and spec.groups == 1
        and spec.depth <= min(_DEEPEST_IN_INT8 if is_integer else _DEEPEST, spec.out_channels)
        and spec.out_channels % TILE == 0
        and last.resource.spec.out_channels == last.resource.groups
        and not format_of(last.resource).unpacks
        and all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(last.resource))
        and geometry.dilation == (1, 1)
        and max(*geometry.kernel, *geometry.stride) <= 7
        and all(0 <= side < taps for sides, taps in margins for side in sides)
        and geometry.image[1] <= _WIDEST
        and geometry.output[1] >= _PIXELS
    )


def joined_conv(x: jax.Array, first: JoinedLayer, last: JoinedLayer, options: RunOptions) -> jax.Array:
    """`compute_dtype` applies to the first layer."""
    inner, geometry = _geometries(x.shape, first, last)

    def run(x: jax.Array, resources: Sequence[Resource], steps: Sequence[epilogue.Epilogue]) -> jax.Array:
        steps = epilogue.map_operands(lambda vector: vector.astype(jnp.float32).reshape(-1), steps)
        operands = {**convolution_operands(x, resources[:1], steps[0]), "last": (resources[1:], steps[1])}
        op = ConvDepthwise.of(
            operands,
            **{name: getattr(inner, name) for name in Window._fields},
            compute_dtype=input_rounding("conv", first.resource, options.compute_dtype),
            last_stride=geometry.stride,
            last_padding=geometry.padding,
        )
        return primitive.run("conv", op, operands, options.backend)

    shape = (geometry.batch, *geometry.output, last.resource.spec.out_channels)
    resources, steps = (first.resource, last.resource), (tuple(first.steps), tuple(last.steps))
    return keeping_row_sharding(run, shape, x, resources, steps)

"""Runs a convolution or a linear layer, with the checks that all callers share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mnnjax._jaxpr.evaluation import call_with_derivative_of
from mnnjax._ops import primitive
from mnnjax._ops.byte_grid import ByteGrid
from mnnjax._ops.convolution.geometry import Geometry, make_geometry
from mnnjax._ops.convolution.in_bytes import Bytes, byte_product
from mnnjax._ops.convolution.op import Convolution, convolution_operands
from mnnjax._ops.epilogue import Epilogue, Step, map_operands
from mnnjax._ops.op import dtype_name, picked_layer
from mnnjax._ops.policy import takes_bytes
from mnnjax._ops.rearrange import check_layer
from mnnjax._ops.resource import Resource
from mnnjax._ops.sharding import keeping_row_sharding
from mnnjax._ops.target import current_target
from mnnjax._ops.weight_format import format_of

_FORMATS = {2: ("NHWC", "NCHW"), 1: ("NWC", "NCW")}  # channels last, then first, by spatial rank


class Window(NamedTuple):
    """The options that place a kernel on an image, as the caller gave them."""

    stride: Any = 1
    padding: Any = "SAME"
    dilation: Any = 1


class RunOptions(NamedTuple):
    """The options that say how a product runs, as the caller gave them."""

    backend: str = "auto"
    algorithm: str = "auto"
    compute_dtype: Any = None
    layer: Any = None
    may_round: bool = False  # as `Convolution` has it


def check_compute_dtype(op: str, compute_dtype: Any) -> str | None:
    compute = None if compute_dtype is None else dtype_name(compute_dtype)
    if compute not in (None, "float32", "float16", "int8"):
        raise ValueError(f"{op}: compute_dtype={compute} must be None, jnp.float16 or jnp.int8.")
    return compute


def input_rounding(op: str, resource: Resource, compute_dtype: Any) -> str | None:
    """Checks `compute_dtype`, and returns the type that the input's rows are rounded to, if any.

    A resource that asks for a rounding of its own gets just that.
    """
    compute = check_compute_dtype(op, compute_dtype)
    if resource.input_rounding:
        return None if resource._has_grid else "int8"
    if compute == "int8" and format_of(resource).int8_block_size(resource) is None:
        raise ValueError(
            f"{op}: compute_dtype=int8 needs a QuantResource, but got {resource}. Use pack_quant, or "
            "leave compute_dtype out."
        )
    return None if compute == "float32" else compute


def input_grid(resource: Resource, layer: Any) -> ByteGrid:
    return ByteGrid(picked_layer(jnp.asarray(resource.byte_grids), layer))


def channel_axis(op: str, x: jax.Array, resource: Resource, data_format: str | None) -> int:
    """Checks the rank and the channels of an image against the resource."""
    rank = len(resource.spec.kernel) or x.ndim - 2
    if rank not in _FORMATS or x.ndim != rank + 2:
        ranks = [rank] if rank in _FORMATS else list(_FORMATS)
        wanted = " or ".join(f'"{_FORMATS[known][0]}"' for known in ranks)
        raise ValueError(
            f"{op}: x has shape {x.shape}, but {resource} takes an input laid out as {wanted}. Add a "
            "missing batch axis with x[None], or use linear for a matrix."
        )
    last, first = _FORMATS[rank]
    if data_format not in (None, last, first):
        raise ValueError(
            f'{op}: data_format={data_format!r} must be "{last}" or "{first}" for x of shape {x.shape}.'
        )
    is_first, wanted_channels = data_format == first, resource.spec.in_channels
    channels, other = (x.shape[1], x.shape[-1]) if is_first else (x.shape[-1], x.shape[1])
    if channels != wanted_channels:
        way_out = "Check the layout and groups that the weight was packed with."
        if other == wanted_channels:
            position, other_format = ("last", last) if is_first else ("first", first)
            way_out = f'For channels-{position} input, pass data_format="{other_format}".'
        raise ValueError(
            f'{op}: x of shape {x.shape} has {channels} channels as "{data_format or last}", but the '
            f"resource takes {wanted_channels}. {way_out}"
        )
    return 1 if is_first else -1


def shaped_steps(steps: Sequence[Step], geometry: Geometry, shape: tuple[int, ...], dtype: Any) -> Epilogue:
    """Shapes each operand for the op. It is like the result, of `shape`, or else has a value per channel."""

    def shaped(array: jax.Array) -> jax.Array:
        if array.shape == shape and array.dtype in (dtype, jnp.uint8):
            return array.reshape(geometry.batch, *geometry.output, shape[-1])
        return array.astype(jnp.float32).reshape(shape[-1])

    return map_operands(shaped, tuple(steps))


def _run(
    caller: str,
    geometry: Geometry,
    x: jax.Array,
    resources: Sequence[Resource],
    steps: Sequence[Step],
    shape: tuple[int, ...],
    options: RunOptions,
) -> jax.Array:
    for resource in resources:
        layer = check_layer(caller, resource, options.layer)
    rounding = input_rounding(caller, resources[0], options.compute_dtype)

    def in_floats(images: jax.Array, resources: Sequence[Resource], steps: Epilogue, layer: Any) -> jax.Array:
        if resources[0]._has_grid:
            images = input_grid(resources[0], layer).round(images.astype(jnp.float32))
            steps = map_operands(lambda operand: operand.astype(jnp.float32), steps)
        operands = convolution_operands(images, [one._with_rounding(None) for one in resources], steps, layer)
        op: Convolution[Resource] = Convolution.of(
            operands,
            stride=geometry.stride,
            dilation=geometry.dilation,
            padding=geometry.padding,
            algorithm=options.algorithm,
            may_round=options.may_round and rounding is None,
            compute_dtype=None if rounding == x.dtype.name else rounding,
        )
        op.check_algorithm(caller)
        return primitive.run(caller, op, operands, options.backend).astype(x.dtype)

    def in_bytes(images: jax.Array, resources: Sequence[Resource], steps: Epilogue, layer: Any) -> jax.Array:
        held = Bytes.of(images, input_grid(resources[0], layer), options.backend)
        return byte_product(geometry, held, resources[0], steps, (), x.dtype, False, options.backend, layer)

    def run(x: jax.Array, resources: Sequence[Resource], steps: Epilogue, layer: Any) -> jax.Array:
        images = x.reshape(geometry.batch, *geometry.image, x.shape[-1])
        arguments = (images, resources, shaped_steps(steps, geometry, shape, x.dtype), layer)
        has_bytes = resources[0]._has_grid and options.algorithm == "auto"
        if has_bytes and takes_bytes(current_target(options.backend), resources[0], (*images.shape, *shape)):
            return call_with_derivative_of(in_floats, in_bytes, *arguments).reshape(shape)
        return in_floats(*arguments).reshape(shape)

    return keeping_row_sharding(run, shape, x, resources, tuple(steps), layer)


def convolution_sizes(
    x_shape: Sequence[int], resource: Resource, window: Window
) -> tuple[Geometry, tuple[int, ...]]:
    """Gives the geometry for channels-last images, and the result's shape."""
    batch, *image, _ = x_shape
    geometry = make_geometry("conv", batch, image, resource.spec.kernel or (1,) * len(image), *window)
    return geometry, (batch, *geometry.output[-len(image) :], resource.spec.out_channels)


def fused_conv(
    x: jax.Array, resource: Resource, steps: Sequence[Step], window: Window, options: RunOptions
) -> jax.Array:
    """A convolution of channels-last images with any epilogue."""
    geometry, shape = convolution_sizes(x.shape, resource, window)
    return _run("conv", geometry, x, [resource], steps, shape, options)


def fused_linear(
    x: jax.Array, resources: Sequence[Resource], steps: Sequence[Step], options: RunOptions
) -> jax.Array:
    """The products with each resource side by side, then any epilogue: in one launch where a kernel can."""
    shape = (*x.shape[:-1], sum(resource.spec.out_channels for resource in resources))
    return _run("linear", Geometry(math.prod(x.shape[:-1])), x, resources, steps, shape, options)

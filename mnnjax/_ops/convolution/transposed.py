"""Transposed convolution."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mnnjax._ops import epilogue, primitive
from mnnjax._ops.backend import Backend, check_backend
from mnnjax._ops.convolution.api import DataFormat, Padding, PerAxis
from mnnjax._ops.convolution.call import Window, channel_axis, input_grid, input_rounding
from mnnjax._ops.convolution.geometry import Geometry, make_geometry
from mnnjax._ops.convolution.rounding import rounded
from mnnjax._ops.convolution.views import Spreading, spread_product
from mnnjax._ops.epilogue import ActivationOption
from mnnjax._ops.op import Op, Operands, float_array
from mnnjax._ops.rearrange import check_layer
from mnnjax._ops.resource import Resource, ceil_div
from mnnjax._ops.sharding import keeping_row_sharding
from mnnjax._ops.weight_format import format_of

_NAME = "conv_transpose"


def _named_padding(padding: str, span: int, stride: int) -> tuple[int, int]:
    """As in `jax.lax.conv_transpose`."""
    if padding == "VALID":
        return span - 1, max(span, stride) - 1
    total = span + stride - 2
    low = span - 1 if stride >= span else ceil_div(total, 2)
    return low, total - low


def _spread_geometry(x: jax.Array, resource: Resource, window: Window) -> tuple[Geometry, tuple[int, int]]:
    """The stride 1 convolution of the input with zeros between its pixels, and how far apart those lie."""
    batch, *image, _ = x.shape
    kernel, rank = resource.spec.kernel or (1,) * len(image), len(image)
    steps = make_geometry(_NAME, batch, image, kernel, window.stride, "VALID", window.dilation)
    strides, padding = steps.stride[-rank:], window.padding
    if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
        sizes = zip(kernel, steps.dilation[-rank:], strides, strict=True)
        padding = [_named_padding(padding.upper(), (taps - 1) * gap + 1, step) for taps, gap, step in sizes]
    spread = [max(0, (size - 1) * step + 1) for size, step in zip(image, strides, strict=True)]
    return make_geometry(_NAME, batch, spread, kernel, 1, padding, window.dilation), steps.stride


def conv_transpose(
    x: Any,
    resource: Resource,
    *,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    flip_kernel: bool = False,
    activation: ActivationOption = None,
    residual: Any = None,
    data_format: DataFormat | None = None,
    backend: Backend = "auto",
    compute_dtype: DTypeLike | None = None,
    layer: Any = None,
) -> jax.Array:
    """Computes `activation(jax.lax.conv_transpose(x, unpack(resource), ...) + bias + residual)`.

    The weight's I axis is the channels of `x`. Options that are not listed here are those of `conv`.

    Args:
        stride: How far apart the input's pixels land in the result.
        padding: "SAME" multiplies the size by the stride, and "VALID" crops nothing. Numbers pad the input
            once it is spread out, so PyTorch's `padding=p` is `dilation * (kernel - 1) - p`.
        flip_kernel: Reverses the kernel's spatial axes, as PyTorch and Keras do.

    Example:
        >>> from mnnjax import pack_quant
        >>> conv_transpose(jnp.ones((1, 5, 5, 8)), pack_quant(jnp.ones((3, 3, 8, 4))), stride=2).shape
        (1, 10, 10, 4)
    """
    check_backend(_NAME, backend)
    layer, x = check_layer(_NAME, resource, layer), float_array(_NAME, "x", x)
    axis = channel_axis(_NAME, x, resource, data_format)
    rounding = input_rounding(_NAME, resource, compute_dtype)
    x = jnp.moveaxis(x, axis, -1)
    geometry, strides = _spread_geometry(x, resource, Window(stride, padding, dilation))
    batch, pixels, channels = x.shape[0], geometry.output[2 - x.ndim :], resource.spec.out_channels
    shape = (batch, *pixels, channels)
    result = jax.ShapeDtypeStruct(shape if axis == -1 else (batch, channels, *pixels), x.dtype)
    steps = epilogue.public_steps(_NAME, residual, activation, result)

    def run(op: Op, operands: Operands) -> jax.Array:
        return primitive.run(_NAME, op, operands, backend)

    def product(x: jax.Array, resource: Resource, layer: Any) -> jax.Array:
        x, kind = jnp.expand_dims(x.astype(jnp.float32), range(1, 5 - x.ndim)), format_of(resource)
        if resource._has_grid:
            x = input_grid(resource, layer).round(x)
        elif rounding:
            x = rounded(x, rounding, resource.groups, kind.int8_block_size(resource))
        sizes = zip(strides, geometry.dilation, geometry.padding, geometry.output, strict=True)
        down, across = (Spreading(step, gap, low, outputs) for step, gap, (low, _), outputs in sizes)
        y = spread_product(
            run, x, resource._with_rounding(None), layer, (down, across), is_flipped=flip_kernel
        )
        if resource.bias is not None:
            y += jnp.asarray(resource.bias)[... if layer is None else layer][:channels].astype(jnp.float32)
        return y.reshape(shape)

    # XLA interleaves the phases, and runs the epilogue in the same pass.
    y = jnp.moveaxis(keeping_row_sharding(product, shape, x, resource, layer), -1, axis)
    return epilogue.apply(steps, y).astype(x.dtype)

"""The public convolutions and `linear`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mnnjax._ops.backend import Backend
from mnnjax._ops.convolution import call
from mnnjax._ops.convolution.call import RunOptions, Window
from mnnjax._ops.dense.resource import DenseResource
from mnnjax._ops.epilogue import ActivationOption, public_steps
from mnnjax._ops.op import float_array
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.rearrange import check_layer
from mnnjax._ops.resource import Resource, check_resource
from mnnjax._ops.sparse.resource import SparseResource
from mnnjax._ops.strassen.resource import StrassenResource

PerAxis = int | Sequence[int]
Padding = Literal["SAME", "VALID"] | int | Sequence[int | tuple[int, int]]
DataFormat = Literal["NHWC", "NCHW", "NWC", "NCW"]
Algorithm = Literal[
    "auto", "direct", "depthwise", "winograd", "strassen", "gemv", "batched_gemv", "gemm", "dequant_gemm"
]


def conv(
    x: Any,
    resource: Resource,
    *,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    activation: ActivationOption = None,
    residual: Any = None,
    data_format: DataFormat | None = None,
    backend: Backend = "auto",
    algorithm: Algorithm = "auto",
    compute_dtype: DTypeLike | None = None,
    layer: Any = None,
) -> jax.Array:
    """Computes `activation(convolution(x, unpack(resource)) + bias + residual)`, summing in float32.

    Args:
        x: Images in float32, float16 or bfloat16, with one or two spatial axes.
        resource: Any resource; its type picks the variant.
        stride: An int, or one for each spatial axis.
        padding: "SAME", "VALID", an int, or one entry per spatial axis, each an int or `(low, high)`.
        dilation: The kernel's dilation: an int, or one for each spatial axis.
        activation: None, "relu", "relu6", "gelu" (by erf), "gelu_tanh", "silu", "hard_swish", "sigmoid",
            "tanh", or `(low, high)` to clamp.
        residual: An array of the result's shape and dtype, added before the activation.
        data_format: "NHWC" (the default) or "NCHW"; in 1-D, "NWC" or "NCW".
        backend: "reference", "opencl", or "auto" to choose between them.
        algorithm: "auto", or the kernel family to force. One that does not apply raises.
        compute_dtype: `jnp.float16` or `jnp.int8` rounds `x` to that type first.
        layer: For a stack, the index of the resource to use. It may be traced, and copies no weight.

    Returns:
        Images in the format and dtype of `x`.
    """
    check_layer("conv", resource, layer)
    x, window = float_array("conv", "x", x), Window(stride, padding, dilation)
    axis = call.channel_axis("conv", x, resource, data_format)
    x = jnp.moveaxis(x, axis, -1)
    _, shape = call.convolution_sizes(x.shape, resource, window)
    callers_shape = shape if axis == -1 else (shape[0], shape[-1], *shape[1:-1])
    steps = public_steps("conv", residual, activation, jax.ShapeDtypeStruct(callers_shape, x.dtype))
    steps = jax.tree.map(lambda operand: jnp.moveaxis(operand, axis, -1), steps)
    y = call.fused_conv(x, resource, steps, window, RunOptions(backend, algorithm, compute_dtype, layer))
    return jnp.moveaxis(y, -1, axis)


def _conv_of(variant: str, kind: type[Resource]) -> Callable[..., jax.Array]:
    """Makes the `conv` that takes only one kind of resource."""

    @functools.wraps(conv)
    def checked(x: Any, resource: Resource, **options: Any) -> jax.Array:
        check_resource(checked.__name__, resource, kind)
        return conv(x, resource, **options)

    checked.__name__ = checked.__qualname__ = f"{variant}_conv"
    checked.__doc__ = f"`conv`, for a weight from `pack_{variant}` and no other."
    return checked


dense_conv = _conv_of("dense", DenseResource)
strassen_conv = _conv_of("strassen", StrassenResource)
sparse_conv = _conv_of("sparse", SparseResource)
quant_conv = _conv_of("quant", QuantResource)


def linear(
    x: Any,
    resource: Resource,
    *,
    activation: ActivationOption = None,
    residual: Any = None,
    backend: Backend = "auto",
    algorithm: Algorithm = "auto",
    compute_dtype: DTypeLike | None = None,
    layer: Any = None,
) -> jax.Array:
    """Computes `activation(x @ unpack(resource, layout="IO") + bias + residual)`, summing in float32.

    Args:
        x: Activations `[..., I]` in float32, float16 or bfloat16.
        resource: A matrix or a 1x1 kernel, from any packer.
        activation: None, "relu", "relu6", "gelu" (by erf), "gelu_tanh", "silu", "hard_swish", "sigmoid",
            "tanh", or `(low, high)` to clamp.
        residual: An array of the result's shape and dtype, added before the activation.
        backend: "reference", "opencl", or "auto" to choose between them.
        algorithm: "auto", or the kernel family to force. One that does not apply raises.
        compute_dtype: `jnp.float16` or `jnp.int8` rounds `x` to that type first.
        layer: For a stack, the index of the resource to use. It may be traced, and copies no weight.

    Returns:
        `[..., O]`, in the dtype of `x`.

    Example:
        >>> import jax.numpy as jnp
        >>> from mnnjax import pack_quant
        >>> linear(jnp.ones((2, 64)), pack_quant(jnp.ones((64, 8)), block_size=32)).shape
        (2, 8)
    """
    check_layer("linear", resource, layer)
    x, spec = float_array("linear", "x", x), resource.spec
    if spec.taps != 1:
        raise ValueError(f"linear: {resource} has a kernel of {spec.kernel}, not a matrix. Use conv.")
    if x.shape[-1:] != (spec.in_channels,):
        raise ValueError(
            f"linear: x has shape {x.shape}, but {resource} takes {spec.in_channels} features in the "
            'last axis. A weight of shape [outputs, inputs] is packed with layout="OI".'
        )
    result = jax.ShapeDtypeStruct((*x.shape[:-1], spec.out_channels), x.dtype)
    options = RunOptions(backend, algorithm, compute_dtype, layer)
    return call.fused_linear(x, [resource], public_steps("linear", residual, activation, result), options)

"""The public convolutions and `linear`."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
from jax.typing import DTypeLike

from mnnjax._ops.backend import Backend
from mnnjax._ops.convolution.call import RunOptions, Window, checked_conv, checked_linear
from mnnjax._ops.dense.resource import DenseResource
from mnnjax._ops.epilogue import ActivationOption
from mnnjax._ops.quant.resource import QuantResource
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
        padding: "SAME", "VALID", an int, or one entry a spatial axis, each an int or `(low, high)`.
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
    window, options = Window(stride, padding, dilation), RunOptions(backend, algorithm, compute_dtype, layer)
    return checked_conv("conv", x, resource, window, activation, residual, data_format, options)


def dense_conv(
    x: Any,
    resource: DenseResource,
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
    """`conv`, for a weight from `pack_dense` and no other."""
    check_resource("dense_conv", resource, DenseResource)
    window, options = Window(stride, padding, dilation), RunOptions(backend, algorithm, compute_dtype, layer)
    return checked_conv("dense_conv", x, resource, window, activation, residual, data_format, options)


def strassen_conv(
    x: Any,
    resource: StrassenResource,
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
    """`conv`, for a weight from `pack_strassen` and no other."""
    check_resource("strassen_conv", resource, StrassenResource)
    window, options = Window(stride, padding, dilation), RunOptions(backend, algorithm, compute_dtype, layer)
    return checked_conv("strassen_conv", x, resource, window, activation, residual, data_format, options)


def sparse_conv(
    x: Any,
    resource: SparseResource,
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
    """`conv`, for a weight from `pack_sparse` and no other."""
    check_resource("sparse_conv", resource, SparseResource)
    window, options = Window(stride, padding, dilation), RunOptions(backend, algorithm, compute_dtype, layer)
    return checked_conv("sparse_conv", x, resource, window, activation, residual, data_format, options)


def quant_conv(
    x: Any,
    resource: QuantResource,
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
    """`conv`, for a weight from `pack_quant` and no other."""
    check_resource("quant_conv", resource, QuantResource)
    window, options = Window(stride, padding, dilation), RunOptions(backend, algorithm, compute_dtype, layer)
    return checked_conv("quant_conv", x, resource, window, activation, residual, data_format, options)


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
    return checked_linear(
        x, resource, activation, residual, RunOptions(backend, algorithm, compute_dtype, layer)
    )

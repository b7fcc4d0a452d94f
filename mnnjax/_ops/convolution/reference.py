"""The specification of a convolution's product, in plain JAX: unpack the weight and convolve."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from mnnjax._ops.convolution.geometry import Geometry
from mnnjax._ops.resource import Resource
from mnnjax._ops.strassen.reference import strassen_product

_FLOAT32 = jax.lax.Precision.HIGHEST  # NVIDIA GPUs would otherwise round the operands to TF32


def _product(rows: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.matmul(rows, weight, precision=_FLOAT32)


def _pointwise(
    x: jax.Array, weight: jax.Array, geometry: Geometry, product: Callable[[jax.Array, jax.Array], jax.Array]
) -> jax.Array:
    """A 1x1 convolution: pad and subsample the image, then multiply its pixels by `[I, O]`."""
    if not geometry.is_plain_product:
        padding = [(0, 0, 0), *((low, high, 0) for low, high in geometry.padding), (0, 0, 0)]
        x = jax.lax.pad(x, jnp.float32(0), padding)[:, :: geometry.stride[0], :: geometry.stride[1]]
    return product(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], weight.shape[1])


def convolve(
    x: jax.Array, matrix: jax.Array, groups: int, geometry: Geometry, strassen_depth: int = 0
) -> jax.Array:
    """NHWC by `[O, taps, I]`, in float32."""
    outputs, taps, inputs = matrix.shape
    if taps == groups == 1:
        return _pointwise(
            x, matrix[:, 0].T, geometry, lambda a, b: strassen_product(a, b, strassen_depth, _product)
        )
    return jax.lax.conv_general_dilated(
        x,
        matrix.transpose(1, 2, 0).reshape(*geometry.kernel, inputs, outputs),
        geometry.stride,
        geometry.padding,
        rhs_dilation=geometry.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
        precision=_FLOAT32,
    )


# A gradient unpacks the weight again, rather than keeping every layer's as float32.
@functools.partial(jax.checkpoint, static_argnums=(2, 3))
def biased_product(x: jax.Array, resource: Resource, geometry: Geometry, strassen_depth: int) -> jax.Array:
    y = convolve(x, resource._matrix(), resource.groups, geometry, strassen_depth)
    return y if resource.bias is None else y + resource.bias[: resource.spec.out_channels].astype(jnp.float32)

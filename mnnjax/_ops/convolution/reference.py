"""The specification of a convolution's product, in plain JAX: unpack the weight and convolve."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from mnnjax._ops.convolution.geometry import Geometry
from mnnjax._ops.long_sums import CHAIN, LONGEST_PLAIN_SUM
from mnnjax._ops.resource import Resource, ceil_div
from mnnjax._ops.strassen.reference import strassen_product


def convolve(
    x: jax.Array, matrix: jax.Array, groups: int, geometry: Geometry, strassen_depth: int = 0
) -> jax.Array:
    """NHWC by `[O, taps, I]`, in float32."""
    outputs, taps, inputs = matrix.shape
    if taps == groups == 1:
        if not geometry.is_plain_product:
            padding = [(0, 0, 0), *((low, high, 0) for low, high in geometry.padding), (0, 0, 0)]
            x = jax.lax.pad(x, jnp.float32(0), padding)[:, :: geometry.stride[0], :: geometry.stride[1]]
        y = strassen_product(x.reshape(-1, inputs), matrix[:, 0].T, strassen_depth)
        return y.reshape(*x.shape[:-1], outputs)
    return jax.lax.conv_general_dilated(
        x,
        matrix.transpose(1, 2, 0).reshape(*geometry.kernel, inputs, outputs),
        geometry.stride,
        geometry.padding,
        rhs_dilation=geometry.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
        precision="highest",  # NVIDIA's GPUs would otherwise round the operands to TF32.
    )


def _halves_of_kernel(matrix: jax.Array, geometry: Geometry) -> Iterator[tuple[jax.Array, Geometry]]:
    """Two convolutions whose sum is the given one."""
    axis = int(geometry.kernel[1] > geometry.kernel[0])
    size, (low, high), step = geometry.kernel[axis], geometry.padding[axis], geometry.dilation[axis]
    outputs, _, inputs = matrix.shape
    for start, stop in ((0, size // 2), (size // 2, size)):
        part = jax.lax.slice_in_dim(
            matrix.reshape(outputs, *geometry.kernel, inputs), start, stop, axis=1 + axis
        )
        sides = (low - start * step, high - (size - stop) * step)
        padding = (geometry.padding[0], sides) if axis else (sides, geometry.padding[1])
        kernel = (part.shape[1], part.shape[2])
        yield part.reshape(outputs, -1, inputs), dataclasses.replace(geometry, kernel=kernel, padding=padding)


def _in_chains(x: jax.Array, matrix: jax.Array, groups: int, geometry: Geometry) -> jax.Array:
    """`convolve`, on a few input channels at a time."""
    _, taps, inputs = matrix.shape
    if taps > LONGEST_PLAIN_SUM:
        return jnp.add(
            *(_in_chains(x, part, groups, own) for part, own in _halves_of_kernel(matrix, geometry))
        )
    chains = ceil_div(inputs, max(1, CHAIN // taps))
    width = ceil_div(inputs, chains)

    def stacked(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, chains * width - inputs)])
        return jnp.moveaxis(padded.reshape(*array.shape[:-1], chains, width), -2, 0)

    def add_chain(y: jax.Array, operands: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return y + convolve(*operands, groups, geometry), None

    xs = stacked(x.reshape(*x.shape[:-1], groups, inputs)).reshape(chains, *x.shape[:-1], groups * width)
    matrices = stacked(matrix)
    return jax.lax.scan(add_chain, convolve(xs[0], matrices[0], groups, geometry), (xs[1:], matrices[1:]))[0]


# A gradient unpacks the weight again, rather than keeping every layer's as float32.
@functools.partial(jax.checkpoint, static_argnums=(2, 3))
def biased_product(x: jax.Array, resource: Resource, geometry: Geometry, strassen_depth: int) -> jax.Array:
    options: dict[str, Any] = {"groups": resource.groups, "geometry": geometry}
    if strassen_depth or resource.spec.depth <= LONGEST_PLAIN_SUM:
        y = convolve(x, resource._matrix(), **options, strassen_depth=strassen_depth)
    else:  # XLA's CPU adds thousands of products in a row. On an accelerator, a loop would cost too much.
        in_chains, at_once = (functools.partial(function, **options) for function in (_in_chains, convolve))
        y = jax.lax.platform_dependent(x, resource._matrix(), cpu=in_chains, default=at_once)
    return y if resource.bias is None else y + resource.bias[: resource.spec.out_channels].astype(jnp.float32)

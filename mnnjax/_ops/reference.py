"""The specification of the ops, in plain JAX: unpack the weight, convolve, add the bias, clamp."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mnnjax._ops.geometry import Clamp, Geometry
from mnnjax._ops.problem import Problem
from mnnjax._ops.quant.reference import gather_rows, round_input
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


def _convolve(x: jax.Array, resource: Resource, geometry: Geometry, strassen_depth: int) -> jax.Array:
    spec, matrix = resource.spec, resource._matrix()
    if spec.is_pointwise:
        y = _pointwise(
            x, matrix[:, 0].T, geometry, lambda a, b: strassen_product(a, b, strassen_depth, _product)
        )
    else:
        y = jax.lax.conv_general_dilated(
            x,
            matrix.transpose(1, 2, 0).reshape(*geometry.kernel, spec.group_inputs, spec.out_channels),
            geometry.stride,
            geometry.padding,
            rhs_dilation=geometry.dilation,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=spec.groups,
            precision=_FLOAT32,
        )
    return y if resource.bias is None else y + resource.bias[: spec.out_channels].astype(jnp.float32)


def clamp(y: jax.Array, bounds: Clamp | None) -> jax.Array:
    """Keeps NaN, and has slope 0 at the bounds, as `jax.nn.relu` does."""
    if bounds is None:
        return y
    return jnp.where(y <= bounds[0], bounds[0], jnp.where(y >= bounds[1], bounds[1], y))


@jax.jit(static_argnames=("problem", "strassen_depth"))
def evaluate(
    x: jax.Array, resources: Sequence[Any], layer: jax.Array | None, problem: Problem, strassen_depth: int = 0
) -> jax.Array:
    """Computes `problem` with float32 sums, on one `layer` of stacked resources if that is given."""
    if layer is not None:
        resources = jax.tree.map(lambda leaf: leaf[layer], resources)
    if problem.is_gather:
        return gather_rows(x[:, 0], resources[0]).astype(problem.dtype)
    x = round_input(x, problem)
    y = jnp.concatenate([_convolve(x, one, problem.geometry, strassen_depth) for one in resources], axis=-1)
    return clamp(y, problem.clamp).astype(problem.dtype)

"""The reference for gathering rows, and for the rounding that `compute_dtype` allows."""

import functools

import jax
import jax.numpy as jnp

from mnnjax._ops.problem import Problem
from mnnjax._ops.quant.resource import QuantResource


def gather_rows(ids: jax.Array, resource: QuantResource) -> jax.Array:
    """Rows of the table, as `jnp.take` gives them: negative ids wrap once, and the rest are NaN."""
    count = resource.spec.out_channels
    rows = resource._dequantize(jnp.clip(jnp.where(ids < 0, ids + count, ids), 0, count - 1))[:, 0]
    return jnp.where(((ids >= -count) & (ids < count))[:, None], rows, jnp.nan)


def _round_to_int8(x: jax.Array, groups: int, block_size: int) -> jax.Array:
    inputs = x.shape[-1] // groups
    rows = jnp.pad(x.reshape(-1, inputs), ((0, 0), (0, -inputs % block_size)))
    blocks = rows.reshape(-1, block_size)
    # XLA would turn these divisions into products with a reciprocal, which round differently.
    step = jnp.abs(blocks).max(axis=1, keepdims=True)
    step = step / jax.lax.optimization_barrier(jnp.full_like(step, 127))
    divisor = jax.lax.optimization_barrier(jnp.broadcast_to(jnp.where(step > 0, step, 1), blocks.shape))
    return (jnp.round(blocks / divisor) * step).reshape(rows.shape)[:, :inputs].reshape(x.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(x: jax.Array, problem: Problem) -> jax.Array:
    if problem.compute_dtype == "int8":
        return _round_to_int8(x, problem.resource.groups, problem.resource.block_size)
    return jax.lax.optimization_barrier(x.astype(jnp.float16)).astype(jnp.float32)


_rounded.defjvp(lambda problem, primals, tangents: (_rounded(primals[0], problem), tangents[0]))


def round_input(x: jax.Array, problem: Problem) -> jax.Array:
    """Returns `x` as float32, rounded as `compute_dtype` says. Derivatives pass straight through.

    int8 is symmetric, with one step for each pixel and block of the weight's input channels, and
    ties go to even. Weights are never rounded: kernels multiply by exact codes and scale the sums.
    """
    x = x.astype(jnp.float32)
    return x if problem.compute_dtype is None else _rounded(x, problem)

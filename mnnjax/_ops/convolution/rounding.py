"""The rounding of inputs that `compute_dtype` allows."""

import functools

import jax
import jax.numpy as jnp


def _round_to_int8(x: jax.Array, groups: int, block_size: int) -> jax.Array:
    inputs = x.shape[-1] // groups
    rows = jnp.pad(x.reshape(-1, inputs), ((0, 0), (0, -inputs % block_size)))
    blocks = rows.reshape(-1, block_size)
    # XLA would turn these divisions into products with a reciprocal, which round differently.
    step = jnp.abs(blocks).max(axis=1, keepdims=True)
    step = step / jax.lax.optimization_barrier(jnp.full_like(step, 127))
    divisor = jax.lax.optimization_barrier(jnp.broadcast_to(jnp.where(step > 0, step, 1), blocks.shape))
    return (jnp.round(blocks / divisor) * step).reshape(rows.shape)[:, :inputs].reshape(x.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def rounded(x: jax.Array, compute_dtype: str, groups: int, block_size: int) -> jax.Array:
    """The float32 `x`, rounded. Derivatives pass straight through.

    int8 is symmetric, with one step for each pixel and block of the weight's input channels, and
    ties go to even. Weights are never rounded: kernels multiply by exact codes and scale the sums.
    """
    if compute_dtype == "int8":
        return _round_to_int8(x, groups, block_size)
    return jax.lax.optimization_barrier(x.astype(jnp.float16)).astype(jnp.float32)


@rounded.defjvp
def _straight_through(
    compute_dtype: str, groups: int, block_size: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return rounded(primals[0], compute_dtype, groups, block_size), tangents[0]

"""Measures how far a model's outputs are from those expected. Unlike `explore`, it needs no extra."""

import math

import jax
import jax.numpy as jnp
import numpy as np


def decibels(signal: float, noise: float) -> float:
    """Returns the ratio of two sums of squares in decibels, which is infinite if there is no noise."""
    with np.errstate(divide="ignore"):
        return math.inf if noise == 0 else float(10 * np.log10(np.float64(signal) / noise))


def without_masked(output: jax.Array) -> jax.Array:
    """Zeroes the logits that rule a class out, by -inf or by a type's least value."""
    return jnp.where(output <= jnp.finfo(output.dtype).min / 2, 0, output).astype(jnp.float32)


@jax.jit(static_argnums=2)
def row_sums(expected: jax.Array, actual: jax.Array, logits: bool) -> jax.Array:
    """Compares two outputs row by row, where a row runs along the last axis.

    Returns:
        `[4, rows]`: the KL divergence of `actual` from `expected`, 1 where their likeliest classes agree, the
        sum of squares of `expected`, and that of the error. The first two are NaN unless `logits` is true.
    """
    expected, actual = jnp.atleast_1d(expected, actual)
    signal = jnp.square(without_masked(expected)).sum(axis=-1)
    noise = jnp.square(without_masked(actual) - without_masked(expected)).sum(axis=-1)
    kl = same = jnp.full_like(signal, jnp.nan)
    if logits:
        log_p = jax.nn.log_softmax(expected.astype(jnp.float32))
        log_q = jax.nn.log_softmax(actual.astype(jnp.float32))
        p, ratio = jnp.exp(log_p), log_q - log_p
        # Adding q - p, which sums to 0, makes every term positive, so a small divergence keeps its digits.
        terms = jnp.where(ratio < 1, p * (jnp.expm1(ratio) - ratio), jnp.exp(log_q) - p - p * ratio)
        kl = jnp.where(p == 0, jnp.exp(log_q), terms).sum(axis=-1)
        same = (expected.argmax(axis=-1) == actual.argmax(axis=-1)) & ~jnp.isnan(kl)
    return jnp.stack([kl, same.astype(jnp.float32), signal, noise]).reshape(4, -1)

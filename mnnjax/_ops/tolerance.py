"""The accuracy that every back end promises."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def largest_finite(values: Any) -> float:
    values = np.asarray(values, np.float64)
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def error_bound(
    expected: Any, algorithm: str, before_activation: Any = None, largest_terms: float = 0
) -> np.ndarray:
    """Gives the error that is allowed at each output. Integers must be equal.

    It has three terms: a share of the largest output, a smaller share of the largest sum of |x| |w|, which
    covers what cancels, and one unit in the last place of the output's type.
    """
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return np.zeros(expected.shape)
    precision = jnp.finfo(expected.dtype)
    # The algorithm "rounded" rounds its operands to the result's own type, or to TF32.
    shares = {"strassen": 1e-4, "winograd": 1e-4, "rounded": max(float(precision.eps), 2**-9)}
    share = shares.get(algorithm, 2e-5)
    magnitude = np.abs(np.nan_to_num(np.asarray(expected, np.float64), posinf=0, neginf=0))
    last_place = float(precision.eps) * np.exp2(
        np.floor(np.log2(np.maximum(magnitude, float(precision.tiny))))
    )
    largest = max(
        largest_finite(expected), largest_finite(() if before_activation is None else before_activation)
    )
    return share * largest + 1e-7 * largest_terms + last_place


def mismatches(got: Any, expected: Any, bound: np.ndarray) -> np.ndarray:
    """Where `got` is out of bounds. NaN and infinity count alike: the order of a sum decides between them."""
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(expected), ~(np.abs(got - expected) <= bound), np.isfinite(got))


def agrees(got: Any, expected: Any, algorithm: str, largest_terms: float = 0) -> bool:
    return not mismatches(got, expected, error_bound(expected, algorithm, None, largest_terms)).any()

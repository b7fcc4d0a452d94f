"""The accuracy that every back end promises."""

import jax.numpy as jnp
import numpy as np


def error_bound(algorithm: str, largest: float, expected: np.ndarray, dtype: jnp.dtype) -> np.ndarray:
    """The error allowed at each output: a share of the `largest` output before the activation, plus
    one unit in the last place of the output's type."""
    share = 1e-4 if algorithm in ("strassen", "winograd") else 2e-5
    precision = jnp.finfo(dtype)
    magnitude = np.maximum(np.abs(np.nan_to_num(expected, posinf=0, neginf=0)), float(precision.tiny))
    return share * largest + float(precision.eps) * np.exp2(np.floor(np.log2(magnitude)))


def largest_finite(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def mismatches(got: np.ndarray, expected: np.ndarray, bound: np.ndarray) -> np.ndarray:
    """Where `got` is out of bounds. NaN and infinity count alike: the order of a sum decides between them."""
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(expected), ~(np.abs(got - expected) <= bound), np.isfinite(got))

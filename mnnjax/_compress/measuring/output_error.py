"""Measures how far the results of any function are from those expected, whatever they mean."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._divergence import row_sums, without_masked
from mnnjax._params.skeleton import is_array

SHORTEST_ROW = 8  # In a shorter row, the mean is too much of what the row says.
_TIE = 1.15


@jax.jit
def _sums(expected: jax.Array, actual: jax.Array) -> jax.Array:
    """Returns the size of an output and of its error: as squares, and then as KL divergences.

    Integers count as right or wrong.
    """
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return jnp.array([expected.size, (expected != actual).sum()] * 2, jnp.float32)
    is_finite = jnp.isfinite(expected)
    expected, actual = (jnp.where(is_finite, without_masked(array), 0) for array in (expected, actual))
    both = jnp.stack([expected, actual - expected]) / jnp.maximum(jnp.abs(expected).max(), 1e-30)
    if expected.ndim == 0 or expected.shape[-1] < SHORTEST_ROW:
        return jnp.tile(jnp.square(both).reshape(2, -1).sum(axis=1), 2)
    # Logits often share an offset, which would hide any error, so rows are centred.
    divergences = [row_sums(expected, other, True)[0].sum() for other in (0 * expected, actual)]
    return jnp.append(both.var(axis=-1).reshape(2, -1).sum(axis=1), jnp.array(divergences))


@dataclasses.dataclass(frozen=True)
class OutputError:
    """The error of a function's worst output.

    Attributes:
        name: The output's path in the result, which is empty if it is the whole result.
        ratio: Its squared error over its squared size, or for integers the share that differs.
        ratio_as_logits: The same for rows read as logits: the KL divergence over that of equal logits. For
            small values the two agree, but this one forgives errors in unlikely classes.
        count: How many values that was measured on.
    """

    name: str = ""
    ratio: float = 0.0
    ratio_as_logits: float = 0.0
    count: int = 1

    @classmethod
    def of(cls, results: Iterable[tuple[Any, Any]]) -> "OutputError":
        """Measures pairs of an expected result and an actual one."""
        totals: dict[str, np.ndarray] = {}
        for expected, actual in results:
            pairs = zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(actual), strict=True)
            for (path, want), got in pairs:
                if (
                    is_array(want)
                    and want.size
                    and not jax.dtypes.issubdtype(want.dtype, jax.dtypes.extended)
                ):
                    name = jax.tree_util.keystr(path)
                    totals[name] = totals.get(name, 0) + np.array([*_sums(want, got).tolist(), want.size])
        errors = [
            cls(
                name,
                math.inf if math.isnan(noise) else noise / signal,
                kl / (flat_kl or math.nan),
                int(count),
            )
            for name, (signal, noise, flat_kl, kl, count) in totals.items()
            if signal > 0
        ]
        return max(errors, key=lambda error: error.ratio, default=cls())

    def is_clearly_worse(self, other: "OutputError") -> bool:
        """Whether it is worse by more than chance: the log of the two's ratio varies by about 2 / √count."""
        return self.ratio > other.ratio * _TIE * math.exp(6 / math.sqrt(min(self.count, other.count)))

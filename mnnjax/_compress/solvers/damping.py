"""Raises a moment's diagonal as far as inputs that it was not measured on call for.

Narrow data overstates correlations, and misses inputs that other data excites. A method that trusts such a
moment moves its error into just those directions. The errors that it leaves have a covariance like H⁻¹ at
a fixed volume, so on inputs with the moment V they cost tr(H⁻¹ V) det(H)^(1/K).
"""

import dataclasses
import functools
from collections.abc import Iterable

import jax
import numpy as np

from mnnjax._compress.solvers.device import exact_jit
from mnnjax._compress.solvers.moment import Moment, cholesky, importance, input_sizes

_BUILT_IN = 0.05  # the methods add at least this much
_EXTRA = (0.0, 0.15, 0.5, 1.5, 4.0)
_TIE = 1.03  # the most damping within this of the least cost wins: pruning suffers more from too little
_PROBES = 64  # that estimate the trace


@exact_jit
def _trace(lower: jax.Array, gains: jax.Array, probes: jax.Array, held_back: jax.Array) -> jax.Array:
    errors = jax.scipy.linalg.solve_triangular(lower, probes, trans="T", lower=True) * gains[:, None]
    return (held_back / held_back.max() @ errors * errors).sum()


def _cost(op: str, moment: np.ndarray, held_back: np.ndarray, damping: float) -> float:
    sizes = input_sizes(moment, damping)
    lower, pivots = cholesky(op, moment, sizes, damping)
    sizes = np.maximum(sizes / sizes.max(), np.float32(1e-6))
    probes = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (len(moment), _PROBES))
    return float(_trace(lower, np.exp(np.log(pivots * sizes).mean()) / sizes, probes, held_back))


def _extra_damping(op: str, moment: np.ndarray, held_back: np.ndarray) -> float:
    chosen, least = 0.0, np.inf
    for extra in _EXTRA if moment.any() and held_back.any() else ():
        cost = _cost(op, moment, held_back, _BUILT_IN + extra)
        if cost > _TIE * least:
            break
        chosen, least = extra, min(cost, least)
    return chosen


def damp(op: str, moment: np.ndarray, fitted: np.ndarray, held_back: np.ndarray) -> None:
    """Damps each `[K, K]` of `moment` in place, by what makes that of `fitted` best on `held_back`."""
    for index in np.ndindex(moment.shape[:-2]):
        if extra := _extra_damping(op, fitted[index], held_back[index]):
            np.fill_diagonal(moment[index], (1 + extra) * importance(moment[index], extra))


@dataclasses.dataclass(eq=False)
class SplitMoment:
    """The moment of all batches, and its sums over the earlier batches and over those held back."""

    whole: jax.Array
    fitted: jax.Array
    held_back: jax.Array

    def by_group(self) -> Iterable[Moment]:
        """Returns each `[K, K]` of the whole moment. Those of a grouped layer are small, and many."""
        return [self.whole[0]] if len(self.whole) == 1 else np.asarray(self.whole)

    @functools.cached_property
    def damped(self) -> np.ndarray:
        damp("compress", moment := np.array(self.whole), np.asarray(self.fitted), np.asarray(self.held_back))
        return moment

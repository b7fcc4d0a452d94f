"""Raises a moment's diagonal as far as inputs that it was not measured on call for.

Narrow data overstates correlations, and misses inputs that other data excites. A method that trusts such a
moment moves its error into just those directions. The errors that it leaves have a covariance like H⁻¹ at
a fixed volume, so on inputs with the moment V they cost tr(H⁻¹ V) det(H)^(1/K).
"""

import dataclasses
import functools

import numpy as np

from mnnjax._compress.solvers.moment import cholesky, correlation, importance

_BUILT_IN = 0.05  # the methods add at least this much
_EXTRA = (0.0, 0.15, 0.5, 1.5, 4.0)
_TIE = 1.03  # the most damping within this of the least cost wins: pruning suffers more from too little
_PROBES = 64  # that estimate the trace


def _cost(op: str, moment: np.ndarray, held_back: np.ndarray, damping: float) -> float:
    import scipy.linalg

    size, unit = correlation(moment, damping)
    lower, size = cholesky(op, unit), np.maximum(size, np.float32(1e-6))
    probes = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (len(moment), _PROBES))
    errors = scipy.linalg.solve_triangular(lower, probes, trans="T", lower=True, check_finite=False)
    errors *= (np.exp(np.log(np.diagonal(lower) * size).mean()) / size)[:, None]
    return float(np.einsum("kp,kp->", held_back / held_back.max() @ errors, errors, dtype=np.float64))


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

    whole: np.ndarray
    fitted: np.ndarray
    held_back: np.ndarray

    @functools.cached_property
    def damped(self) -> np.ndarray:
        damp("compress", moment := self.whole.copy(), self.fitted, self.held_back)
        return moment

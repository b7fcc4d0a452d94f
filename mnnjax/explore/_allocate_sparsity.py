"""Chooses the sparsity of each layer that loses the least, for a given share of all weights."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mnnjax._compress.batches import total_nbytes
from mnnjax._compress.compress import check_moments
from mnnjax._compress.measuring.agreement import Original
from mnnjax._compress.measuring.sensitivity import check_sensitivity, measure_sensitivity
from mnnjax._compress.schemes import Dense, Layer, Scheme, Sparse
from mnnjax._compress.solvers.knapsack import least_cost
from mnnjax._compress.solvers.prune import check_sparsity, sorted_saliency
from mnnjax._ops.resource import Resource, format_bytes

_LEVELS = tuple(step / 20 for step in range(5, 19))  # less would gain nothing over a dense layer
_REVISIONS = 2


def _at_level(scheme: Sparse, sparsity: float) -> Scheme:
    return dataclasses.replace(scheme, sparsity=sparsity, scope="layer") if sparsity else Dense()


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SparsityAllocation:
    """The result of `allocate_sparsity`. It is also a scheme function, for `compress` and `sweep`.

    Attributes:
        small: The compressed parameters, ready for `accelerate`. A layer without sparsity is `Dense()`.
        nbytes: Their size, with all that stayed an array.
        layers: The `sparsity`, number of `weights`, `bytes` and `sensitivity` of each weight, by path.
        scheme: The scheme whose sparsity was varied.
    """

    small: Any
    nbytes: int
    layers: pd.DataFrame
    scheme: Sparse

    @property
    def sparsity(self) -> float:
        """The share of all these layers' weights that is removed."""
        return float(np.average(self.layers.sparsity, weights=self.layers.weights))

    def __call__(self, layer: Layer) -> Scheme | None:
        if layer.path not in self.layers.index:
            return None
        return _at_level(self.scheme, float(self.layers.sparsity[layer.path]))

    def __repr__(self) -> str:
        dense = f"{(self.layers.sparsity == 0).sum()} of {len(self.layers)} layers dense"
        return f"SparsityAllocation({format_bytes(self.nbytes)}, {self.sparsity:.1%} removed, {dense})"


class _Curve:
    """A weight's cost at each level. Between measurements, it follows the saliency of the removed blocks."""

    def __init__(self, layer: Layer, weight: Any, moment: Any, block_oc: int, levels: np.ndarray) -> None:
        self.levels, self.lost = levels, np.zeros(len(levels))
        self.measured: dict[int, tuple[Resource, float]] = {}  # by position among the levels
        for index in np.ndindex(layer.shape[: -len(layer.layout)]):
            own = None if moment is None else np.asarray(moment)[index]
            saliency = sorted_saliency(np.asarray(weight)[index], layer.layout, layer.groups, block_oc, own)
            removed = np.round(levels * len(saliency)).astype(int)
            self.lost += np.append(0, np.cumsum(saliency))[removed] / (saliency.sum() or 1)
        self.size = math.prod(layer.shape)
        self.kept = self.size - removed * self.size // len(saliency)

    def costs(self) -> np.ndarray:
        """Interpolates the cost per unit of lost saliency, geometrically, between the measured levels."""
        lossy = sorted(at for at in self.measured if self.lost[at] > 0)
        if not lossy:  # Only zeros were removed so far, so nothing says what more would cost.
            return np.where(self.lost > 0, 1 + self.lost, 0)
        rates = np.nan_to_num([self.measured[at][1] / self.lost[at] for at in lossy], nan=np.inf)
        log_rates = np.interp(self.levels, self.levels[lossy], np.log(rates.clip(1e-30, 1e30)))
        return self.lost * np.exp(log_rates)


def _check_levels(op: str, levels: Any, sparsity: float) -> np.ndarray:
    if levels is None:
        return np.unique([0, *_LEVELS, sparsity])
    checked = (
        [check_sparsity(f"{op}: in levels", each) for each in levels] if isinstance(levels, Iterable) else []
    )
    if max(checked, default=-1) < sparsity:
        raise ValueError(
            f"{op}: levels={levels!r} must list the sparsities to choose from, such as (0, 0.5, 0.75), and "
            f"reach sparsity={sparsity}."
        )
    return np.unique(checked)


def allocate_sparsity(
    apply: Callable[..., Any],
    params: Any,
    batches: Iterable[Any],
    sparsity: float,
    *,
    levels: Iterable[float] | None = None,
    scheme: Sparse = Sparse(0),  # noqa: B008
    moments: Mapping[str, Any] | None = None,
    logits: bool = True,
    sensitivity: str = "swap",
    kwargs: Mapping[str, Any] | None = None,
) -> SparsityAllocation:
    """Removes a share of a model's weights: more from the layers that can spare them, and from some none.

    It prunes every weight alike, measures the sensitivity of each as `compare` does, and estimates it at
    the other levels. Then it picks the levels with the least sum, measures those, and picks once more.
    As under `Sparse`, tiny and depthwise layers and tables stay arrays. Stacked layers share one level.

    Args:
        sparsity: The least share to remove, of the weights that `Sparse` would prune.
        levels: The sparsities to choose from. None is 0, 0.25 to 0.9 in steps of 0.05, and `sparsity`.
        scheme: The other options of the pruner.
        moments: From `calibrate`, for `compress`. Sensitivity is truest on other batches than theirs.
        sensitivity: "swap" runs the batches up to three times for each layer. "gradient" is faster, and
            rough for pruned layers.
        apply, params, batches, logits, kwargs: As for `compare`.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> params = {name: rng.standard_normal((64, 32), "f") for name in ("major", "minor")}
        >>> def apply(params, x):
        ...     return x @ params["major"] / 10 + x @ params["minor"] / 1000
        >>> chosen = allocate_sparsity(apply, params, [rng.standard_normal((50, 64), "f")], 0.375)
        >>> chosen.layers.sparsity.to_dict()
        {'major': 0.0, 'minor': 0.75}
    """
    op = "allocate_sparsity"
    check_sensitivity(op, sensitivity, ("gradient", "swap"))
    check_moments(op, moments)
    if not isinstance(scheme, Sparse):
        raise TypeError(f"{op}: scheme={scheme!r} must be a Sparse, such as Sparse(0, block_oc=8).")
    sparsity = check_sparsity(op, sparsity)
    choices = _check_levels(op, levels, sparsity)
    original = Original(op, apply, params, batches, kwargs, logits)
    layers: dict[str, Layer] = {}

    def pack(picks: Mapping[str, int], default: int | None = None) -> dict[str, Resource]:
        def choose(layer: Layer) -> Scheme | None:
            if scheme.for_layer(layer) is None or (pick := picks.get(layer.path, default)) is None:
                return None
            layers[layer.path] = layer
            return _at_level(scheme, float(choices[pick]))

        return original.pack(choose, moments)

    def measure(picks: Mapping[str, int], resources: Mapping[str, Resource]) -> None:
        pruned = [path for path, pick in picks.items() if choices[pick]]
        found = measure_sensitivity(
            original, [(original.places[path], resources[path]) for path in pruned], sensitivity
        )
        costs = dict(zip(pruned, found.tolist(), strict=True))
        for path, pick in picks.items():
            curves[path].measured[pick] = resources[path], costs.get(path, 0.0)

    uniform = int(np.searchsorted(choices, sparsity))
    resources = pack({}, uniform)
    if not layers:
        raise ValueError(f"{op}: the function has no layer that Sparse would prune. mnnjax.summary says why.")
    used_moments = moments if moments and scheme._takes_moments else {}
    curves = {
        path: _Curve(
            layer,
            original.weights.values[original.places[path]],
            used_moments.get(path),
            scheme.block_oc or 4,
            choices,
        )
        for path, layer in layers.items()
    }
    picks = dict.fromkeys(curves, uniform)
    measure(picks, resources)
    kept = [curve.kept for curve in curves.values()]
    budget = max((1 - sparsity) * sum(curve.size for curve in curves.values()), sum(map(min, kept)))
    for _ in range(_REVISIONS):
        costs = [curve.costs() for curve in curves.values()]
        picks = dict(zip(curves, least_cost(kept, costs, budget), strict=True))
        if new := {path: pick for path, pick in picks.items() if pick not in curves[path].measured}:
            measure(new, pack(new))

    rows = {}
    for path, pick in picks.items():
        resources[path], cost = curves[path].measured[pick]
        rows[path] = choices[pick], curves[path].size, resources[path].nbytes, cost
    table = pd.DataFrame(
        list(rows.values()),
        pd.Index(list(rows), name="path"),
        ["sparsity", "weights", "bytes", "sensitivity"],
    )
    small = original.weights.replace({path: resources[path] for path in picks})
    return SparsityAllocation(small, total_nbytes(op, small), table, scheme)

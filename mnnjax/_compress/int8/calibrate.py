"""Calibrates the layers that round their inputs: their grids, their weights' bits, and which get a grid.

1. A pass through the model finds each tensor's range and each channel's mean. The weights are rounded so
   that they shift no channel's mean.
2. A pass with gradients prices several grids for each tensor, rounding by rows, and 7-bit weights.
3. Each tensor takes its cheapest grid. The dearest grids and 7-bit layers are given up, until the rest
   fit a budget.
4. The rounded model runs on the last quarter of the batches, which no range or mean came from. If it is
   clearly worse than it would be with rows and 8 bits, step 3 is repeated with a smaller budget.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from mnnjax._accelerate.accelerate import accelerate
from mnnjax._compress.batches import Batch, StaticJit
from mnnjax._compress.calibration.calibrate import not_finite
from mnnjax._compress.calibration.segments import LayerKey, find_eligibility
from mnnjax._compress.calibration.sequence import check_weights, first_held_back, pack_in_sequence
from mnnjax._compress.calibration.streams import trace_batches
from mnnjax._compress.int8.balance import InputMeans
from mnnjax._compress.int8.probing import Costs, Extent, Prober, Trial
from mnnjax._compress.int8.scheme import Int8, pack_balanced
from mnnjax._compress.int8.sites import connected, readers_of_one_tensor, with_neighbours
from mnnjax._compress.measuring.output_error import OutputError
from mnnjax._compress.packer import Packer
from mnnjax._ops.byte_grid import grid_pair
from mnnjax._ops.rearrange import unpack
from mnnjax._ops.resource import Resource
from mnnjax._params.weights import Weights, restore
from mnnjax._progress import track

_CLIPS = (1, 0.8, 0.62, 0.46, 0.32, 0.2)  # of a tensor's largest magnitude, where a grid may end
# What the grids may add to rows' error, and 7-bit weights to that of 8, as shares of the output's power.
_GRID_BUDGET, _WEIGHT_BUDGET = 2e-3, 1e-3
_ACCEPTED = 1e-2  # An error below this share needs no comparison with the safest choice.
_BUDGET_SHARES = (1, 0.2)

_restore = jax.jit(restore)


class Choice(NamedTuple):
    """The paths of the layers that get a grid, and of those that get the fewer of their two widths."""

    on_grid: frozenset[str]
    narrow: frozenset[str]


@jax.jit
def _rounding_error(resource: Resource, weight: Any) -> jax.Array:
    return (unpack(resource) - weight).astype(weight.dtype)


def _span(ranges: Iterable[np.ndarray]) -> tuple[float, float]:
    ends = np.array(list(ranges))
    return float(ends.min()), float(ends.max())


def _clipped_grids(low: float, high: float) -> np.ndarray:
    """Returns the grids to try. Only the long tail is cut, so that a swish keeps its small negative part."""
    limits = [clip * max(-low, high) for clip in _CLIPS]
    return np.array([grid_pair(max(low, -limit), min(high, limit)) for limit in limits])


def _within(budget: float, costs: Mapping[Any, float], order: Callable[[Any], float]) -> list[Any]:
    """Takes items in this order, each if its cost still fits the budget."""
    taken = []
    for item in sorted(costs, key=order):
        if costs[item] <= budget:
            taken.append(item)
            budget -= max(costs[item], 0)
    return taken


class _Calibration:
    """What the batches say about some layers. Those of other schemes than `Int8` come packed."""

    def __init__(
        self,
        apply: Callable[..., Any],
        weights: Weights,
        packers: list[Packer],
        batches: list[Batch],
        progress: bool,
    ) -> None:
        self._weights, self._batches, self._progress = weights, batches, progress
        self._packers, self.held_back = (
            {packer.path: packer for packer in packers},
            first_held_back(len(batches)),
        )
        programs = trace_batches(apply, weights, batches)
        once = find_eligibility((program.graph for program in set(programs)), self._packers).sequenced
        measured = {path: self._packers[path] for path in once}
        probers = {program: Prober(program, measured) for program in dict.fromkeys(programs)}
        self._probers = [probers[program] for program in programs]
        self._sites = [site for prober in probers.values() for site in prober.sites]
        self._values = jax.device_put(weights.values)
        self.expected: list[Any] = []  # the model's results on the batches held back
        self._fitted, self._seen = self._measure_extents()
        self._packed: dict[tuple[LayerKey, int], Resource] = {}
        self._trials = self._plan_trials()
        self._costs = self._measure_costs()

    def _each_batch(self, description: str) -> Iterable[tuple[int, tuple[Batch, Prober]]]:
        items = list(enumerate(zip(self._batches, self._probers, strict=True)))
        return track(items, description) if self._progress else items

    def _measure_extents(self) -> tuple[dict[LayerKey, list[Extent]], dict[LayerKey, list[Extent]]]:
        """Returns each layer's extents in the batches that are fitted to, and in all."""
        fitted, seen = collections.defaultdict(list), collections.defaultdict(list)
        for number, (batch, prober) in self._each_batch("Measuring ranges"):
            extents, outputs = prober.extents(self._values + batch.exact)
            for site in prober.sites:
                extent = jax.device_get(extents[site.key])
                if not np.isfinite(extent.variance).all():
                    raise not_finite(batch.name, site.path)
                seen[site.key].append(extent)
                if number < self.held_back:
                    fitted[site.key].append(extent)
            if number >= self.held_back:
                self.expected.append(prober.result(outputs))
        return dict(fitted), dict(seen)

    def _keys(self, path: str) -> list[LayerKey]:
        return [(path, index) for index in np.ndindex(self._packers[path].stack_shape)]

    def _widths(self, path: str) -> tuple[int, ...]:
        packer = self._packers[path]
        return packer.scheme._widths(packer.spec) if isinstance(packer.scheme, Int8) else ()

    def _resource(self, key: LayerKey, is_narrow: bool) -> Resource:
        """Returns one packed layer, with no grid."""
        (path, index), packer = key, self._packers[key[0]]
        if not (widths := self._widths(path)):
            return packer.packed[index]
        bits = widths[0] if is_narrow else widths[-1]
        if (key, bits) not in self._packed:
            means = InputMeans.typical(packer.spec.in_channels)
            if extents := self._fitted.get(key):
                mean, variance = np.array([(extent.mean, extent.variance) for extent in extents]).swapaxes(
                    0, 1
                )
                means = InputMeans(mean.mean(axis=0), variance.mean(axis=0) + mean.var(axis=0))
            self._packed[key, bits] = pack_balanced(packer.layer(index), bits, means)
        return self._packed[key, bits]

    def _may_have_grid(self, path: str) -> bool:
        """Whether the batches reach all layers of the weight, and show a range at both ends of each."""
        extents = [self._fitted.get(key, []) for key in self._keys(path)]
        has_inputs = all(any(extent.input_range.any() for extent in own) for own in extents)
        results = [extent.result_range for key in self._keys(path) for extent in self._seen.get(key, [])]
        return self._packers[path].scheme._takes_grid and has_inputs and bool(np.isfinite(results).all())

    def _plan_trials(self) -> dict[LayerKey, Trial]:
        usable = {path for path in self._packers if self._may_have_grid(path)}
        sites = [site for site in self._sites if site.path in usable]
        self._readers = readers_of_one_tensor(sites)
        # A stack has one kind of rounding for all its layers, and so have the readers of a tensor.
        self._units = connected([path for path, _ in keys] for keys in self._readers)
        self._insisting = {path for path in usable if self._packers[path].scheme._insists_on_grid}
        ends = {site.path for site in sites if site.is_last and self._packers[site.path].scheme._needs_grid}
        self._candidates = self._linked(usable - ends)
        input_grids = {}
        for keys in self._readers:
            span = _span(extent.input_range for key in keys for extent in self._fitted[key])
            input_grids |= {key: _clipped_grids(*span) for key in keys if key[0] in self._candidates}
        trials = {}
        for site in self._sites:
            key, result_grids, error = site.key, None, None
            if site.is_shortcut and key in input_grids:
                result_grids = _clipped_grids(*_span(extent.result_range for extent in self._fitted[key]))
            if len(self._widths(site.path)) > 1:
                weight = self._packers[site.path].layer(key[1]).weight
                error = _rounding_error(self._resource(key, is_narrow=True), weight)
            trials[key] = Trial(input_grids.get(key), result_grids, error)
        return trials

    def _linked(self, paths: set[str]) -> frozenset[str]:
        """Returns those of these weights that gain from a grid, with all that must decide as they do."""
        kept = with_neighbours(self._sites, paths) | self._insisting
        return frozenset(path for unit in self._units if unit & kept for path in unit)

    def _measure_costs(self) -> dict[LayerKey, Costs]:
        """Prices the trials. Without a gradient all are free, and only the last check judges them."""
        found: dict[LayerKey, list[Costs]] = collections.defaultdict(list)
        if jax.tree.leaves(self._trials):
            with contextlib.suppress(
                ValueError, NotImplementedError
            ):  # JAX has no gradient for the function.
                for number, (batch, prober) in self._each_batch("Measuring sensitivity"):
                    costs = prober.costs(self._values + batch.exact, self._trials, jax.random.key(number))
                    for key, own in jax.device_get(costs).items():
                        found[key].append(own)

        def mean(*costs: np.ndarray) -> np.ndarray:
            return np.nan_to_num(costs, posinf=0).mean(axis=0)

        return {key: jax.tree.map(mean, *found[key] or [Costs()]) for key in self._trials}

    def _grid_cost(self, unit: frozenset[str]) -> float:
        """Returns how much more the best grids of these weights cost than their other rounding does."""
        total = 0.0
        for keys in (keys for keys in self._readers if min(keys)[0] in unit):
            total += np.min(self._costs[min(keys)].input_grids)
            for key in keys:
                total += np.min(self._costs[key].result_grids)
                scheme = self._packers[key[0]].scheme
                if isinstance(scheme, Int8) and not scheme._needs_grid:
                    total -= self._costs[key].rows
        return total

    def choose(self, share: float) -> Choice:
        """Gives grids and 7 bits to as many layers as this share of the budgets allows."""
        grid_costs = {unit: self._grid_cost(unit) for unit in self._units if unit <= self._candidates}
        units = _within(share * _GRID_BUDGET, grid_costs, grid_costs.__getitem__)
        weight_costs: dict[str, float] = collections.defaultdict(float)
        work: dict[str, int] = collections.defaultdict(int)
        for site in {site.key: site for site in self._sites}.values():
            if len(self._widths(site.path)) > 1:  # One more bit would leave a quarter of the squared error.
                weight_costs[site.path] += 0.75 * self._costs[site.key].weights
                work[site.path] += math.prod(site.use.y_shape) * site.use.spec.depth
        narrow = _within(share * _WEIGHT_BUDGET, weight_costs, lambda path: weight_costs[path] / work[path])
        return Choice(self._linked({path for unit in units for path in unit}), frozenset(narrow))

    @property
    def safest(self) -> Choice:
        return Choice(self._linked(set()), frozenset())

    def _grids(self, choice: Choice) -> dict[LayerKey, np.ndarray]:
        """Returns the input grid and the result grid of each layer that has them."""
        inputs = {}
        for keys in self._readers:
            if (first := min(keys))[0] in choice.on_grid:
                best = self._trials[first].input_grids[np.argmin(self._costs[first].input_grids)]
                inputs |= dict.fromkeys(keys, best)
        sites = [site for site in self._sites if site.key in inputs]
        by_tensor = {site.use.x: inputs[site.key] for site in sites}
        grids = {}
        for site in sites:
            key, tried = site.key, self._trials[site.key].result_grids
            if site.call.output in by_tensor:
                result = by_tensor[site.call.output]
            elif tried is not None:
                result = tried[np.argmin(self._costs[key].result_grids)]
            else:
                result = grid_pair(*_span(extent.result_range for extent in self._seen[key]))
            grids[key] = np.concatenate([inputs[key], result])
        return grids

    def packers(self, choice: Choice) -> list[Packer]:
        """Returns filled packers, without those that were only taken for a grid and have none."""
        grids, filled = self._grids(choice), []
        for path, packer in self._packers.items():
            if path in choice.on_grid or not packer.scheme._needs_grid:
                filled.append(packer.emptied(packer.scheme))
                for key in self._keys(path):
                    resource = self._resource(key, path in choice.narrow)
                    if key in grids:
                        resource = resource._with_rounding("shared grid", grids[key])
                    filled[-1].packed[key[1]] = resource
        return filled


def rounded_results(
    apply: Callable[..., Any], weights: Weights, packers: Iterable[Packer], batches: Iterable[Batch]
) -> list[Any]:
    """Runs the packed model with its rounding of inputs. The reference does that and builds no kernels."""
    small = weights.replace({packer.path: packer.resource() for packer in packers})
    model = accelerate(apply, backend="reference")
    run = StaticJit(lambda small, args, kwargs: [model(small, *args, **kwargs)])
    return [run(small, batch.args, batch.kwargs)[0] for batch in batches]


def pack_with_grids(
    apply: Callable[..., Any], weights: Weights, packers: list[Packer], batches: list[Batch], progress: bool
) -> tuple[list[Packer], OutputError]:
    """Returns filled packers, and their error on the batches held back, as `pack_in_sequence` does.

    The layers of other schemes are packed first, so that the grids span what those give.
    """
    check_weights(packers)
    own = [packer for packer in packers if isinstance(packer.scheme, Int8)]
    others, their_error = [packer for packer in packers if packer not in own], OutputError()
    if others:
        others, their_error = pack_in_sequence(apply, weights, others, batches, progress)
    restored = {packer.path: _restore(packer.resource()) for packer in others}
    values = [restored.get(path, value) for path, value in zip(weights.paths, weights.values, strict=True)]
    weights = dataclasses.replace(weights, values=values)
    rounding = own + [packer for packer in others if packer.scheme._takes_grid]
    calibration = _Calibration(apply, weights, rounding, batches, progress)

    @functools.cache
    def error_of(choice: Choice) -> OutputError:
        results = rounded_results(
            apply, weights, calibration.packers(choice), batches[calibration.held_back :]
        )
        return OutputError.of(zip(calibration.expected, results, strict=True))

    def is_good(choice: Choice) -> bool:
        error = error_of(choice)
        return error.ratio <= _ACCEPTED or not error.is_clearly_worse(error_of(calibration.safest))

    choice = next(filter(is_good, map(calibration.choose, _BUDGET_SHARES)), calibration.safest)
    filled = calibration.packers(choice) + [packer for packer in others if packer not in rounding]
    return filled, max(their_error, error_of(choice), key=lambda error: error.ratio)

"""Gathers what the calibration says about each layer: its ranges, and what each rounding would cost."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from mnnjax._compress.batches import Batch
from mnnjax._compress.calibration.calibrate import not_finite
from mnnjax._compress.calibration.segments import LayerKey, find_eligibility
from mnnjax._compress.calibration.sequence import first_held_back
from mnnjax._compress.calibration.streams import trace_batches
from mnnjax._compress.int8.balance import InputMeans
from mnnjax._compress.int8.probing import Costs, Extent, Prober, Trial
from mnnjax._compress.int8.scheme import Int8, pack_balanced
from mnnjax._compress.int8.sites import connected, readers_of_one_tensor, with_neighbours
from mnnjax._compress.packer import Packer
from mnnjax._ops.byte_grid import grid_pair
from mnnjax._ops.rearrange import unpack
from mnnjax._ops.resource import Resource
from mnnjax._params.weights import Weights
from mnnjax._progress import track

_CLIPS = (1, 0.8, 0.62, 0.46, 0.32, 0.2)  # A grid may end at these shares of a tensor's largest magnitude.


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


def _mean_cost(*costs: np.ndarray) -> np.ndarray:
    """A gradient that is not finite says nothing, as a missing one does."""
    return np.nan_to_num(np.array(costs), posinf=0).mean(axis=0)


class Survey:
    """Two passes through the batches. The layers of other schemes than `Int8` come packed.

    Attributes:
        sites: One for each layer that the function applies once, in each distinct trace.
        tensors: The layers that read each tensor.
        units: The weights that must round their inputs alike: a tensor's readers, with their whole stacks.
        candidates: The weights that would be faster with a grid, or insist on one.
        costs: Each layer's costs, averaged over the batches.
        held_back: The batches that no input's range and no mean came from. The costs do include them, so
            that a grid pays for what it clips of new data.
        expected: The model's results on those.
    """

    def __init__(
        self,
        apply: Callable[..., Any],
        weights: Weights,
        packers: list[Packer],
        batches: list[Batch],
        progress: bool,
    ) -> None:
        self.packers, self._progress = {packer.path: packer for packer in packers}, progress
        programs = trace_batches(apply, weights, batches)
        once = find_eligibility((program.graph for program in set(programs)), self.packers).sequenced
        measured = {path: self.packers[path] for path in once}
        probers = {program: Prober(program, measured) for program in dict.fromkeys(programs)}
        self._runs = [(batch, probers[program]) for batch, program in zip(batches, programs, strict=True)]
        self._values = jax.device_put(weights.values)
        self._packed: dict[tuple[LayerKey, int], Resource] = {}
        self.sites = [site for prober in probers.values() for site in prober.sites]
        self.tensors = readers_of_one_tensor(self.sites)
        self.units = connected([path for path, _ in keys] for keys in self.tensors)
        self.held_back = batches[first_held_back(len(batches)) :]
        self._fitted, self._seen, self.expected = self._measure_extents()
        self._usable = set(filter(self._may_have_grid, once))
        ends = {
            site.path for site in self.sites if site.is_last and self.packers[site.path].scheme._needs_grid
        }
        whole = {path for unit in self.units if unit <= self._usable for path in unit}
        self.candidates = self.linked(whole - ends)
        self._trials = self._plan_trials()
        self.costs = self._measure_costs()

    def _tracked_runs(self, description: str) -> Iterable[tuple[Batch, Prober]]:
        return track(self._runs, description) if self._progress else self._runs

    def keys(self, path: str) -> list[LayerKey]:
        return [(path, index) for index in np.ndindex(self.packers[path].stack_shape)]

    def widths(self, path: str) -> tuple[int, ...]:
        """Returns the bits that a weight may get, the fewest first, or none if it is packed already."""
        packer = self.packers[path]
        return packer.scheme._widths(packer.spec) if isinstance(packer.scheme, Int8) else ()

    def linked(self, paths: set[str]) -> frozenset[str]:
        """Returns those of these weights that a grid would speed up, with all that insist on one."""
        insisting = {path for path in self._usable if self.packers[path].scheme._insists_on_grid}
        kept = with_neighbours(self.sites, paths) | insisting
        return frozenset(path for unit in self.units if unit & kept for path in unit & self._usable)

    def resource(self, key: LayerKey, is_narrow: bool) -> Resource:
        """Returns one packed layer, with no grid."""
        (path, index), packer = key, self.packers[key[0]]
        if not (widths := self.widths(path)):
            return packer.packed[index]
        bits = widths[0] if is_narrow else widths[-1]
        if (key, bits) not in self._packed:
            means = InputMeans.typical(packer.spec.in_channels)
            if extents := self._fitted.get(key):
                mean, variance = np.array([extent.means for extent in extents]).swapaxes(0, 1)
                means = InputMeans(mean.mean(axis=0), variance.mean(axis=0) + mean.var(axis=0))
            self._packed[key, bits] = pack_balanced(packer.layer(index), bits, means)
        return self._packed[key, bits]

    def grids(self, paths: frozenset[str]) -> dict[LayerKey, np.ndarray]:
        """Returns `byte_grids` for each layer of these weights, which are whole units of the candidates."""
        inputs: dict[LayerKey, np.ndarray] = {}
        for keys in self.tensors:
            if own := sorted(key for key in keys if key[0] in paths):
                best = self._trials[own[0]].input_grids[np.argmin(self.costs[own[0]].input_grids)]
                inputs |= dict.fromkeys(own, best)
        sites = [site for site in self.sites if site.key in inputs]
        by_tensor, grids = {site.tensor: inputs[site.key] for site in sites}, {}
        for site in sites:
            key, tried = site.key, self._trials[site.key].result_grids
            if site.result in by_tensor:
                result = by_tensor[site.result]
            elif tried is not None:
                result = tried[np.argmin(self.costs[key].result_grids)]
            else:
                result = grid_pair(*_span(extent.result_range for extent in self._seen[key]))
            grids[key] = np.concatenate([inputs[key], result])
        return grids

    def _measure_extents(
        self,
    ) -> tuple[dict[LayerKey, list[Extent]], dict[LayerKey, list[Extent]], list[Any]]:
        """Returns each layer's extents in the fitted batches and in all, and the results of the others."""
        fitted, seen, results = collections.defaultdict(list), collections.defaultdict(list), []
        for batch, prober in self._tracked_runs("Measuring ranges"):
            extents, outputs = prober.extents(self._values + batch.exact)
            for site in prober.sites:
                extent = jax.device_get(extents[site.key])
                if not np.isfinite(extent.means).all():
                    raise not_finite(batch.name, site.path)
                seen[site.key].append(extent)
                if batch not in self.held_back:
                    fitted[site.key].append(extent)
            if batch in self.held_back:
                results.append(prober.result(outputs))
        return dict(fitted), dict(seen), results

    def _may_have_grid(self, path: str) -> bool:
        """Whether the batches reach all layers of the weight, and show a range at both ends of each."""
        extents = [self._fitted.get(key, []) for key in self.keys(path)]
        has_inputs = all(any(extent.input_range.any() for extent in own) for own in extents)
        results = [extent.result_range for key in self.keys(path) for extent in self._seen.get(key, [])]
        return self.packers[path].scheme._takes_grid and has_inputs and bool(np.isfinite(results).all())

    def _plan_trials(self) -> dict[LayerKey, Trial]:
        input_grids, trials = dict[LayerKey, np.ndarray](), {}
        for keys in self.tensors:
            if own := [key for key in keys if key[0] in self.candidates]:
                span = _span(extent.input_range for key in own for extent in self._fitted[key])
                input_grids |= dict.fromkeys(own, _clipped_grids(*span))
        for site in self.sites:
            key, result_grids, error = site.key, None, None
            if site.is_shortcut and key in input_grids:
                result_grids = _clipped_grids(*_span(extent.result_range for extent in self._fitted[key]))
            if len(self.widths(site.path)) > 1:
                weight = self.packers[site.path].layer(key[1]).weight
                error = _rounding_error(self.resource(key, is_narrow=True), weight)
            trials[key] = Trial(input_grids.get(key), result_grids, error)
        return trials

    def _measure_costs(self) -> dict[LayerKey, Costs]:
        found: dict[LayerKey, list[Costs]] = collections.defaultdict(list)
        for seed, (batch, prober) in enumerate(self._tracked_runs("Measuring sensitivity")):
            costs = prober.costs(self._values + batch.exact, self._trials, jax.random.key(seed))
            for key, own in jax.device_get(costs).items():
                found[key].append(own)
        return {key: jax.tree.map(_mean_cost, *own) for key, own in found.items()}

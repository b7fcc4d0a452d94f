"""Decides how each layer rounds its inputs, and how many bits its weights get.

1. A pass through the model finds each tensor's range and each channel's mean, by which balance.py rounds.
2. A pass with gradients prices several grids for each tensor, rounding by rows, and 7-bit weights.
3. Each tensor takes its cheapest grid. The dearest grids and 7-bit layers are given up until the rest fit a
   budget. A tensor that no rounding suits stays in floats.
4. The rounded model runs on the last quarter of the batches, which no input's range came from. If it is
   clearly worse than with no grid and 8 bits, step 3 is repeated with less budget, and at last with none.

Take three tensors whose best grids cost 0.001, 0.004 and 0.03 of the output's power, and whose rounding by
rows costs 0.0002, 0.0001 and 0.02. The third is over the limit of 0.005 either way, and stays in floats. The
other two grids cost 0.0008 and 0.0039 more than rows, so the budget of 0.004 buys only the first.

survey.py does the first two steps, with sites.py for the graph and probing.py for one batch.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from mnnjax._compress.batches import Batch
from mnnjax._compress.calibration.sequence import check_weights, pack_in_sequence
from mnnjax._compress.int8.scheme import Int8
from mnnjax._compress.int8.survey import Survey
from mnnjax._compress.measuring.output_error import OutputError
from mnnjax._compress.measuring.warning import rounded_results
from mnnjax._compress.packer import Packer
from mnnjax._params.weights import Weights, restore

# These are all squared errors of the output, over its squared size.
_MOST_FOR_A_TENSOR = 5e-3
_GRID_BUDGET = 4e-3  # All grids together may cost this much more than rounding by rows.
_WEIGHT_BUDGET = 1.5e-3  # All 7-bit weights together may cost this much more than 8 bits.
_SLACK = 1e-2  # The measured error may exceed that of the safest choice by this much.

_BUDGET_SHARES = (1, 0.2)  # These shares of the budgets are tried in turn.

_restore = jax.jit(restore)

Unit = frozenset[str]  # These are the paths of weights that must round their inputs alike.


class Choice(NamedTuple):
    """The paths of the weights that get a grid, and of those that get the fewer of their two widths."""

    on_grid: frozenset[str]
    narrow: frozenset[str]


def _within(budget: float, costs: Mapping[Unit, float], order: Callable[[Unit], float]) -> set[str]:
    """Takes units in this order, each if its cost still fits the budget, and returns their paths."""
    taken: set[str] = set()
    for unit in sorted(costs, key=order):
        if costs[unit] <= budget:
            taken |= unit
            budget -= max(costs[unit], 0)
    return taken


class _Chooser:
    """Turns a survey's costs into a `Choice`, and a choice into resources."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._in_floats = survey, set[str]()
        self._grid_costs: dict[Unit, float] = {}
        for unit in survey.units:
            on_grid, by_rows = self._tensor_costs(unit)
            if by_rows.max() > _MOST_FOR_A_TENSOR:
                self._in_floats |= {path for path in unit if self._is_free(path)}
            if unit <= survey.candidates and on_grid.max() <= _MOST_FOR_A_TENSOR:
                self._grid_costs[unit] = on_grid.sum() - (0 if unit & self._in_floats else by_rows.sum())

    def _is_free(self, path: str) -> bool:
        """Whether the user left it open how the layer rounds its inputs."""
        scheme = self._survey.packers[path].scheme
        return isinstance(scheme, Int8) and scheme.inputs == "auto"

    def _tensor_costs(self, unit: Unit) -> np.ndarray:
        """Returns what each of the unit's input tensors costs on its best grid, and without a grid."""
        costs, packers, found = self._survey.costs, self._survey.packers, []
        for keys in (keys for keys in self._survey.tensors if min(keys)[0] in unit):
            shortcuts = sum(np.min(costs[key].result_grids) for key in keys)
            schemes = {key: packers[key[0]].scheme for key in keys}
            by_rows = [key for key in keys if isinstance(schemes[key], Int8) and not schemes[key]._needs_grid]
            on_grid = np.min(costs[min(keys)].input_grids) + shortcuts
            found.append((on_grid, sum(costs[key].rows for key in by_rows)))
        return np.array(found).T

    def _narrow(self, budget: float, on_grid: frozenset[str]) -> frozenset[str]:
        """Gives 7 bits to the units with the most work for their cost. Each unit may run as one op."""
        survey, costs, work = self._survey, {}, {}
        sites = {site.key: site for site in survey.sites if len(survey.widths(site.path)) > 1}.values()
        for unit in survey.units:
            own = [site for site in sites if site.path in unit - (self._in_floats - on_grid)]
            if own:  # The eighth bit would still leave a quarter of the squared error.
                costs[unit] = 0.75 * sum(survey.costs[site.key].weights for site in own)
                work[unit] = sum(math.prod(site.use.y_shape) * site.use.spec.depth for site in own)
        return frozenset(_within(budget, costs, lambda unit: costs[unit] / max(work[unit], 1)))

    def choose(self, share: float) -> Choice:
        """Spends this share of the budgets."""
        affordable = _within(share * _GRID_BUDGET, self._grid_costs, self._grid_costs.__getitem__)
        on_grid = self._survey.linked(affordable)
        return Choice(on_grid, self._narrow(share * _WEIGHT_BUDGET, on_grid))

    @property
    def safest(self) -> Choice:
        return Choice(self._survey.linked(set()), frozenset())

    def filled(self, choice: Choice) -> list[Packer]:
        """Returns filled packers, without those that were only taken for a grid and have none."""
        grids, filled = self._survey.grids(choice.on_grid), []
        for path, packer in self._survey.packers.items():
            if packer.scheme._needs_grid and path not in choice.on_grid:
                continue
            filled.append(packer.emptied(packer.scheme))
            is_shortcut = all(site.is_shortcut for site in self._survey.sites if site.path == path)
            for key in self._survey.keys(path):
                resource = self._survey.resource(key, path in choice.narrow)
                if key in grids:
                    rounding = "shortcut" if is_shortcut else "shared grid"
                    resource = resource._with_rounding(rounding, grids[key])
                elif path in self._in_floats:
                    resource = resource._with_rounding(None)
                filled[-1].packed[key[1]] = resource
        return filled


def pack_with_grids(
    apply: Callable[..., Any], weights: Weights, packers: list[Packer], batches: list[Batch], progress: bool
) -> tuple[list[Packer], OutputError]:
    """Returns filled packers, and their error on the batches held back, as `pack_in_sequence` does.

    The layers of other schemes than `Int8` are packed first, so that the grids span what those give.
    """
    own = [packer for packer in packers if isinstance(packer.scheme, Int8)]
    others, their_error = [packer for packer in packers if packer not in own], OutputError()
    check_weights(own)
    if others:
        others, their_error = pack_in_sequence(apply, weights, others, batches, progress)
    restored = {packer.path: _restore(packer.resource()) for packer in others}
    values = [restored.get(path, value) for path, value in zip(weights.paths, weights.values, strict=True)]
    weights = dataclasses.replace(weights, values=values)
    rounding = own + [packer for packer in others if packer.scheme._takes_grid]
    survey = Survey(apply, weights, rounding, batches, progress)
    chooser = _Chooser(survey)

    @functools.cache
    def error_of(choice: Choice) -> OutputError:
        results = rounded_results(apply, weights, chooser.filled(choice), survey.held_back)
        return OutputError.of(zip(survey.expected, results, strict=True))

    def is_good(choice: Choice) -> bool:
        excess = dataclasses.replace(error_of(choice), ratio=error_of(choice).ratio - _SLACK)
        return excess.ratio <= 0 or not excess.is_clearly_worse(error_of(chooser.safest))

    choice = next(filter(is_good, map(chooser.choose, _BUDGET_SHARES)), chooser.safest)
    filled = chooser.filled(choice) + [packer for packer in others if packer not in rounding]
    return filled, max(their_error, error_of(choice), key=lambda error: error.ratio)

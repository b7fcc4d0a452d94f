"""Searches for the cheapest forms of a model's layers that keep it within a bound.

Each layer is packed once, at 4 bits, and its sensitivity is measured: the loss that it would cause alone.
That loss goes with the square of the grid's step, which gives it at the other widths, and the layers' losses
add up. So for any allowance of loss, a knapsack picks the cheapest forms. The sum is only an estimate, so
the model is then packed and measured, and the allowance is moved until the bound is just met.

For time, each form of each layer is timed alone. That says little of a layer on a grid, which is fast only
if its neighbours hand it bytes and take bytes from it. So the search runs twice: without `Int8`, and with it,
on the assumption that every grid pays. The two results then race as whole models.
"""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from mnnjax._compress.auto.allowance import Choices, cheapest_within, squared_step
from mnnjax._compress.auto.bound import Bound
from mnnjax._compress.auto.scheme import Auto
from mnnjax._compress.auto.timing import LayerTimer, model_seconds
from mnnjax._compress.batches import Arguments, Batch
from mnnjax._compress.calibration.calibrate import sum_moments
from mnnjax._compress.calibration.sequence import check_weights, first_held_back
from mnnjax._compress.int8.calibrate import pack_with_grids
from mnnjax._compress.int8.scheme import Int8
from mnnjax._compress.measuring.agreement import Original
from mnnjax._compress.measuring.sensitivity import measure_sensitivity
from mnnjax._compress.packer import Packer, make_packers, pack_all
from mnnjax._compress.schemes import Adapted, Dense, Quant
from mnnjax._graph.usage import Usage
from mnnjax._params.weights import Weights, restore
from mnnjax._progress import track

_PROBE_BITS = 4
_BACKWARD_PASSES = 2  # A bit is worth a factor of 4 in loss, so rough sensitivities serve.
_TIME_IN_BYTES = 0.5  # What a layer on a grid is assumed to take, of the time of its fastest other form.
_SECONDS_PER_BYTE = 1e-13  # This only breaks ties in time.
_NOTABLE_FLOATS = 0.1  # of the weights

_restore = jax.jit(restore)


def _squared_step(packer: Packer) -> float:
    return squared_step(packer.scheme._code_bits)


class AutoSearch:
    """A model with its calibration, and every form that its layers could take."""

    def __init__(
        self,
        apply: Callable[..., Any],
        weights: Weights,
        usages: Mapping[str, Usage],
        scheme: Adapted,
        batches: list[Batch],
        example: Arguments,
        progress: bool,
    ) -> None:
        assert isinstance(scheme.scheme, Auto)
        self._apply, self._weights, self._usages, self._progress = apply, weights, usages, progress
        self._is_timed, self._kwargs = scheme.scheme.minimize == "time", batches[0].kwargs
        self._scheme, self._batches, self._timer = scheme, batches, LayerTimer()
        self._example = example or batches[0].args
        self._forms: dict[str, dict[int, Packer]] = {}  # by path, and by bits
        for bits in scheme.widths:
            for packer in make_packers(weights, usages, dataclasses.replace(scheme, scheme=Quant(bits))):
                self._forms.setdefault(packer.path, {}).setdefault(packer.scheme._code_bits, packer)
        self._probes = [
            min(forms.values(), key=lambda form: abs(form.scheme._code_bits - _PROBE_BITS))
            for forms in self._forms.values()
        ]
        check_weights(self._probes)
        arguments, held_back = [batch.args for batch in batches], first_held_back(len(batches))
        self._fitted, self._params = arguments[:held_back], weights.fill(weights.values)
        self._bound = Bound(scheme.scheme, apply, self._params, arguments[held_back:], self._kwargs)

    def _moments(self, batches: list[Any]) -> dict[str, np.ndarray]:
        shown = track(batches, "Measuring moments") if self._progress else batches
        return sum_moments("compress", self._apply, self._weights, shown, self._kwargs, self._forms).means()

    def _packed(self, packers: list[Packer]) -> Any:
        return self._weights.replace({packer.path: packer.resource() for packer in packers})

    def _used(self, packers: list[Packer]) -> float:
        """Packs these, and returns the share of the bound that the model then uses."""
        resources = {packer.path: packer.resource() for packer in pack_all(packers, self._progress)}
        if any(packer.scheme._rounds_inputs for packer in packers):
            return self._bound.used(self._weights.replace(resources), is_packed=True)
        # As floats, every try runs the function that is compiled already.
        pairs = zip(self._weights.paths, self._weights.values, strict=True)
        values = [_restore(resources[path]) if path in resources else value for path, value in pairs]
        return self._bound.used(self._weights.fill(values))

    def _sensitivities(self, packers: list[Packer], batches: list[Any]) -> dict[Packer, float]:
        is_logits = self._bound.classes is not None
        original = Original("compress", self._bound.watched, self._params, batches, self._kwargs, is_logits)
        candidates = [(original.places[packer.path], packer.resource()) for packer in packers]
        try:
            found = measure_sensitivity(original, candidates, "gradient", self._progress, _BACKWARD_PASSES)
        except ValueError:  # The function has no finite gradient.
            found = measure_sensitivity(original, candidates, "swap", self._progress)
        return dict(zip(packers, np.maximum(found, 1e-9 * found.max() + 1e-30), strict=True))

    def _choices(self, probe: Packer, sensitivity: float) -> Choices[Packer]:
        forms = list(self._forms[probe.path].values())
        losses = np.array([*map(_squared_step, forms), 0]) * sensitivity / _squared_step(probe)
        widths = np.array([form.scheme._code_bits for form in (probe, *forms)])
        sizes = probe.resource().nbytes + (widths[1:] - widths[0]) * probe.weight.size / 8
        sizes = np.append(sizes, probe.weight.nbytes)
        if not self._is_timed:
            return Choices([*forms, None], losses, sizes)
        dense, uses = probe.emptied(Dense()), self._usages[probe.path].uses
        seconds = self._timer.seconds(uses, [*forms, dense])
        is_looked_up = any(use.kind == "lookup" for use in uses)
        return Choices([*forms, None if is_looked_up else dense], losses, seconds + _SECONDS_PER_BYTE * sizes)

    def _integer_forms(self, batches: list[Batch]) -> list[Packer]:
        """Calibrates the model as `Int8` does, and returns the layers that then multiply in integers."""
        scheme = dataclasses.replace(self._scheme, scheme=Int8())
        packers = make_packers(self._weights, self._usages, scheme, has_grids=True)
        if not any(packer.scheme._rounds_inputs for packer in packers):
            return []  # The model's file format has no such layers.
        packers, _ = pack_with_grids(self._apply, self._weights, packers, batches, self._progress)
        return [packer for packer in packers if packer.scheme._rounds_inputs]

    def _with_integers(self, others: Choices[Packer] | None, form: Packer, loss: float) -> Choices[Packer]:
        """Adds an integer form to a layer's choices. A depthwise or tiny layer has no others yet."""
        uses, dense = self._usages[form.path].uses, form.emptied(Dense())
        others = others or Choices([None], np.zeros(1), self._timer.seconds(uses, [dense]))
        if form.resource()._has_grid:
            return others.with_form(form, loss, _TIME_IN_BYTES * others.prices.min())
        own, dense_seconds = self._timer.seconds(uses, [form, dense])
        return others.with_form(form, loss, others.prices[-1] * own / dense_seconds)

    def _share_moments(self, moments: dict[str, np.ndarray], later: list[Any]) -> None:
        """Adds the later batches to the moments of the first, and gives every form its own."""
        if later:
            others = self._moments(later)
            # Weights that read the same input share one array, which must be updated only once.
            for path in {id(moments[path]): path for path in others if path in moments}.values():
                moments[path] += (others[path] - moments[path]) * np.float32(len(later) / len(self._fitted))
            moments = others | moments
        for path, forms in self._forms.items():
            for form in forms.values():
                form.moment = moments.get(path)

    def run(self) -> list[Packer]:
        """Returns the filled packers of the layers that are not left as arrays."""
        if not self._probes:
            return []
        # On the batches that it was fitted to, a wide layer would seem to lose less than it does.
        count = max(1, 2 * len(self._fitted) // 3)
        integers = self._integer_forms(self._batches[:count]) if self._is_timed else []
        moments, probes = self._moments(self._fitted[:count]), [p.emptied(p.scheme) for p in self._probes]
        for probe in probes:
            probe.moment = moments.get(probe.path)
        used = self._used(probes)
        losses = self._sensitivities(probes + integers, self._fitted[count:] or self._fitted)
        self._share_moments(moments, self._fitted[count:])
        shown = track(probes, "Timing") if self._progress and self._is_timed else probes
        choices = {probe.path: self._choices(probe, losses[probe]) for probe in shown}
        allowance = sum(losses[probe] for probe in probes) / np.clip(used, 1e-3, 1e6)
        chosen = pack_all(cheapest_within(self._used, list(choices.values()), allowance))
        if not self._is_timed:  # For time, floats may just be the fastest.
            self._report_floats(chosen)
        if not integers:
            return chosen
        for form in integers:
            choices[form.path] = self._with_integers(choices.get(form.path), form, losses[form])
        finalists = chosen, pack_all(cheapest_within(self._used, list(choices.values()), allowance))
        seconds = model_seconds(self._apply, list(map(self._packed, finalists)), self._example, self._kwargs)
        return finalists[np.argmin(seconds)]

    def _report_floats(self, chosen: list[Packer]) -> None:
        """Warns if much is left float for the bound's sake."""
        paths = {packer.path for packer in chosen}
        left = [probe for probe in self._probes if probe.path not in paths]
        share = sum(probe.weight.size for probe in left) / sum(probe.weight.size for probe in self._probes)
        if share >= _NOTABLE_FLOATS:
            warnings.warn(
                f"compress: Auto meets its bound only by leaving {share:.0%} of the weights as floats, such "
                f"as {left[0].path!r}. Loosen the bound for a smaller model.",
                stacklevel=4,
            )

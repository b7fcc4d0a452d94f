"""Searches for the cheapest forms of a model's layers that keep it within a bound.

Each layer is packed once, at 4 bits, and its sensitivity is measured: the loss that it would cause alone.
That loss goes with the square of the grid's step, which gives it at the other widths, and the layers' losses
add up. So for any allowance of loss, a knapsack picks the cheapest forms. The sum is only an estimate, so
the model is then packed and measured, and the allowance is moved until the bound is just met.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from mnnjax._compress.auto.bound import Bound
from mnnjax._compress.auto.scheme import Auto
from mnnjax._compress.auto.timing import LayerTimer
from mnnjax._compress.batches import Batch
from mnnjax._compress.calibration.calibrate import sum_moments
from mnnjax._compress.calibration.sequence import check_weights, first_held_back
from mnnjax._compress.measuring.agreement import Original
from mnnjax._compress.measuring.sensitivity import measure_sensitivity
from mnnjax._compress.packer import Packer, make_packers, pack_all
from mnnjax._compress.schemes import Adapted, Dense, Quant
from mnnjax._compress.solvers.knapsack import least_cost
from mnnjax._graph.usage import Usage
from mnnjax._params.weights import Weights, restore
from mnnjax._progress import track

_PROBE_BITS = 4
_TRIES = 6  # After this many, the first model within the bound ends the search.
_CLOSE_ENOUGH = 0.85  # of the bound
_MOST_CHANGE = 8  # of the allowance, from one try to the next
_SECONDS_PER_BYTE = 1e-13  # This only breaks ties in time.
_NOTABLE_FLOATS = 0.1  # of the weights

_restore = jax.jit(restore)


@dataclasses.dataclass
class _Choices:
    """The forms of one weight, from the narrowest up. The last is float, and None stands for an array."""

    forms: list[Packer | None]
    losses: np.ndarray
    prices: np.ndarray  # in bytes or in seconds


def _squared_step(packer: Packer) -> float:
    return 1 / (2**packer.scheme._code_bits - 1) ** 2


def _just_within(
    measure: Callable[[list[int]], float], weights: list[_Choices], allowance: float
) -> list[int]:
    """Returns the cheapest picks found within the bound, of which `measure` gives the share used."""
    losses, prices = [weight.losses for weight in weights], [weight.prices for weight in weights]
    floats = [len(loss) - 1 for loss in losses]
    tried: dict[tuple[int, ...], float] = {tuple(floats): 0.0}
    passed, failed = 0.0, math.inf  # the allowances that are known to be small enough, and too large
    for number in range(4 * _TRIES):
        picks = least_cost(losses, prices, allowance)
        if tuple(picks) not in tried:
            tried[tuple(picks)] = measure(picks)
        used = tried[tuple(picks)]
        if used <= 1:
            passed = allowance
        else:
            failed = allowance
        if _CLOSE_ENOUGH <= used <= 1 or (passed and (len(tried) > _TRIES or failed < 1.1 * passed)):
            break
        aim = (1 + _CLOSE_ENOUGH) / 2 if number < _TRIES else _CLOSE_ENOUGH / 2
        allowance *= np.clip(aim / max(used, 1e-9), 1 / _MOST_CHANGE, _MOST_CHANGE)
        if not passed < allowance < failed:
            allowance = math.sqrt(passed * failed)
    within = (picks for picks, used in tried.items() if used <= 1)
    return list(
        min(within, key=lambda picks: sum(price[at] for price, at in zip(prices, picks, strict=True)))
    )


class AutoSearch:
    """A model with its calibration, and every form that its layers could take."""

    def __init__(
        self,
        apply: Callable[..., Any],
        weights: Weights,
        usages: Mapping[str, Usage],
        scheme: Adapted,
        batches: list[Batch],
        progress: bool,
    ) -> None:
        assert isinstance(scheme.scheme, Auto)
        self._apply, self._weights, self._usages, self._progress = apply, weights, usages, progress
        self._is_timed, self._kwargs = scheme.scheme.minimize == "time", batches[0].kwargs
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

    def _used(self, packers: list[Packer]) -> float:
        """Packs these, and returns the share of the bound that the model then uses."""
        resources = {packer.path: packer.resource() for packer in pack_all(packers, self._progress)}
        pairs = zip(self._weights.paths, self._weights.values, strict=True)
        values = [_restore(resources[path]) if path in resources else value for path, value in pairs]
        return self._bound.used(self._weights.fill(values))

    def _sensitivities(self, probes: list[Packer], batches: list[Any]) -> np.ndarray:
        is_logits = self._bound.classes is not None
        original = Original("compress", self._bound.watched, self._params, batches, self._kwargs, is_logits)
        candidates = [(original.places[probe.path], probe.resource()) for probe in probes]
        try:
            return measure_sensitivity(original, candidates, "gradient", self._progress)
        except ValueError:  # The function has no finite gradient.
            return measure_sensitivity(original, candidates, "swap", self._progress)

    def _choices(self, probe: Packer, sensitivity: float, timer: LayerTimer) -> _Choices:
        forms = list(self._forms[probe.path].values())
        losses = np.array([*map(_squared_step, forms), 0]) * sensitivity / _squared_step(probe)
        widths = np.array([form.scheme._code_bits for form in (probe, *forms)])
        sizes = probe.resource().nbytes + (widths[1:] - widths[0]) * probe.weight.size / 8
        sizes = np.append(sizes, probe.weight.nbytes)
        if not self._is_timed:
            return _Choices([*forms, None], losses, sizes)
        dense, uses = probe.emptied(Dense()), self._usages[probe.path].uses
        seconds = timer.seconds(uses, [*forms, dense])
        is_looked_up = any(use.kind == "lookup" for use in uses)
        return _Choices(
            [*forms, None if is_looked_up else dense], losses, seconds + _SECONDS_PER_BYTE * sizes
        )

    def run(self) -> list[Packer]:
        """Returns the filled packers of the layers that are not left as arrays."""
        if not self._probes:
            return []
        # On the batches that it was fitted to, a wide layer would seem to lose less than it does.
        count = max(1, 2 * len(self._fitted) // 3)
        moments, probes = self._moments(self._fitted[:count]), [p.emptied(p.scheme) for p in self._probes]
        for probe in probes:
            probe.moment = moments.get(probe.path)
        used = self._used(probes)
        sensitivities = self._sensitivities(probes, self._fitted[count:] or self._fitted)
        sensitivities = np.maximum(sensitivities, 1e-9 * sensitivities.max() + 1e-30)
        if later := self._fitted[count:]:
            others = self._moments(later)
            # Weights that read the same input share one array, which must be updated only once.
            for path in {id(moments[path]): path for path in others if path in moments}.values():
                moments[path] += (others[path] - moments[path]) * np.float32(len(later) / len(self._fitted))
            moments = others | moments
        for path, forms in self._forms.items():
            for form in forms.values():
                form.moment = moments.get(path)
        timer, pairs = LayerTimer(), list(zip(probes, sensitivities, strict=True))
        shown = track(pairs, "Timing") if self._progress and self._is_timed else pairs
        choices = [self._choices(probe, sensitivity, timer) for probe, sensitivity in shown]

        def packers(picks: list[int]) -> list[Packer]:
            return [form for own, at in zip(choices, picks, strict=True) if (form := own.forms[at])]

        allowance = sensitivities.sum() / np.clip(used, 1e-3, 1e6)
        picks = _just_within(lambda picks: self._used(packers(picks)), choices, allowance)
        self._report_floats(choices, picks)
        return pack_all(packers(picks))

    def _report_floats(self, choices: list[_Choices], picks: list[int]) -> None:
        """Warns if much is left float for the bound's sake. For time, floats may just be the fastest."""
        left = [
            probe for probe, own, at in zip(self._probes, choices, picks, strict=True) if not own.forms[at]
        ]
        share = sum(probe.weight.size for probe in left) / sum(probe.weight.size for probe in self._probes)
        if share >= _NOTABLE_FLOATS and not self._is_timed:
            warnings.warn(
                f"compress: Auto meets its bound only by leaving {share:.0%} of the weights as floats, such "
                f"as {left[0].path!r}. Loosen the bound for a smaller model.",
                stacklevel=4,
            )

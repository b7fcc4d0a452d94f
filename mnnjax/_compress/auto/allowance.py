"""Finds the largest allowance of estimated loss whose cheapest forms keep a model within its bound.

Suppose that an allowance of 0.04 buys forms that use 0.5 of the bound when measured. The loss that is
measured goes with the estimate, so the next allowance is 0.04 * 0.925 / 0.5 = 0.074, which aims at the middle
of what is close enough. If that breaks the bound, the later ones stay between the two.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from mnnjax._compress.solvers.knapsack import least_cost

FormT = TypeVar("FormT")

_TRIES = 6  # After this many, the first model within the bound ends the search.
_CLOSE_ENOUGH = 0.85  # of the bound
_MOST_CHANGE = 8  # of the allowance, from one try to the next
_LEAST_GAIN = 0.01  # of the price. Less is not worth packing and running a model for.


def squared_step(bits: Any) -> Any:
    """Returns what a weight's loss goes with, at one width or at each of an array."""
    return 1 / (2.0**bits - 1) ** 2


@dataclasses.dataclass
class Choices(Generic[FormT]):
    """The forms of one weight. The last is float, and None stands for an array."""

    forms: list[FormT | None]
    losses: np.ndarray
    prices: np.ndarray  # in bytes or in seconds

    def with_form(self, form: FormT, loss: float, price: float) -> "Choices[FormT]":
        return Choices([form, *self.forms], np.append(loss, self.losses), np.append(price, self.prices))


def cheapest_within(
    measure: Callable[[list[FormT]], float], weights: list[Choices[FormT]], allowance: float
) -> list[FormT]:
    """Returns the cheapest forms found within the bound, of which `measure` gives the share used."""
    losses, prices = [weight.losses for weight in weights], [weight.prices for weight in weights]

    def forms(picks: tuple[int, ...]) -> list[FormT]:
        return [form for weight, at in zip(weights, picks, strict=True) if (form := weight.forms[at])]

    def price(picks: tuple[int, ...]) -> float:
        return sum(own[at] for own, at in zip(prices, picks, strict=True))

    best = tuple(len(loss) - 1 for loss in losses)
    tried = {best: 0.0}
    passed, failed = 0.0, math.inf  # the allowances that are known to be small enough, and too large
    for number in range(4 * _TRIES):
        picks = tuple(least_cost(losses, prices, allowance))
        if price(picks) > (1 - _LEAST_GAIN) * price(best):
            picks = best
        if picks not in tried:
            tried[picks] = measure(forms(picks))
        if (used := tried[picks]) <= 1:
            passed, best = allowance, picks
        else:
            failed = allowance
        if _CLOSE_ENOUGH <= used <= 1 or (passed and (len(tried) > _TRIES or failed < 1.1 * passed)):
            break
        aim = (1 + _CLOSE_ENOUGH) / 2 if number < _TRIES else _CLOSE_ENOUGH / 2
        allowance *= np.clip(aim / max(used, 1e-9), 1 / _MOST_CHANGE, _MOST_CHANGE)
        if not passed < allowance < failed:
            allowance = math.sqrt(passed * failed)
    return forms(best)

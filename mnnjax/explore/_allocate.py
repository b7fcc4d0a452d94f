"""Mixed precision: chooses the bits of each layer that lose the least within a size."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mnnjax._compress.batches import total_nbytes
from mnnjax._compress.compress import check_moments
from mnnjax._compress.measuring.agreement import Original
from mnnjax._compress.measuring.sensitivity import check_sensitivity, measure_sensitivity
from mnnjax._compress.schemes import Layer, Quant, Scheme
from mnnjax._compress.solvers.knapsack import least_cost
from mnnjax._ops.resource import format_bytes


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class BitAllocation:
    """The result of `allocate_bits`. It is also a scheme function, for `compress` and `sweep`.

    Attributes:
        small: The compressed parameters, ready for `accelerate`.
        nbytes: Their size, with all that stayed an array.
        layers: The `bits`, `bytes` and `sensitivity` of each quantized weight, by path.
        scheme: The scheme whose bits were varied.
    """

    small: Any
    nbytes: int
    layers: pd.DataFrame
    scheme: Quant

    def __call__(self, layer: Layer) -> Scheme | None:
        if layer.path not in self.layers.index:
            return None
        return self.scheme._with_bits(int(self.layers.bits[layer.path])).for_layer(layer)

    def __repr__(self) -> str:
        counts = self.layers.bits.value_counts().sort_index()
        parts = [format_bytes(self.nbytes), *(f"{count} at {bits} bits" for bits, count in counts.items())]
        return f"BitAllocation({', '.join(parts)})"


def _pack_options(
    original: Original, schemes: list[Quant], moments: Mapping[str, Any] | None, budget: float
) -> dict[str, list[Any]]:
    """Packs each weight at each of its widths, after checking that the narrowest fit the budget."""
    options: dict[str, list[Any]] = {}

    def choose(scheme: Quant, layer: Layer) -> Scheme | None:
        chosen = scheme.for_layer(layer)
        known = [resource.bits for resource in options.get(layer.path, [])]
        return chosen if chosen and chosen.bits not in known else None

    # Sizes do not depend on the method, and this one takes no time.
    narrowest = original.pack(schemes[0]._without_data(), None)
    least = total_nbytes(original.op, original.weights.replace(narrowest))
    if budget < least:
        raise ValueError(
            f"allocate_bits: budget={budget!r} is under the {least} bytes that the model takes at "
            f"{schemes[0].bits} bits. Raise it, or pass a scheme with a larger block_size."
        )
    for scheme in schemes:
        for path, resource in original.pack(functools.partial(choose, scheme), moments).items():
            options.setdefault(path, []).append(resource)
    return options


def allocate_bits(
    apply: Callable[..., Any],
    params: Any,
    batches: Iterable[Any],
    budget: float,
    *,
    bits: Iterable[int] = (4, 8),
    scheme: Quant = Quant(),  # noqa: B008
    moments: Mapping[str, Any] | None = None,
    logits: bool = True,
    sensitivity: str = "gradient",
    kwargs: Mapping[str, Any] | None = None,
) -> BitAllocation:
    """Quantizes a model to at most `budget` bytes, with more bits where they help most.

    It packs every weight at each width, measures the sensitivity of each as `compare` does, and picks
    the widths with the least sum. As under `Quant`, a tied table has 8 bits, and tiny and depthwise
    layers stay arrays. Stacked layers share one width.

    Args:
        budget: The most bytes for all parameters, as `Report.nbytes` counts them.
        bits: The widths to choose from.
        scheme: The other options of the quantizer.
        moments: From `calibrate`, for `compress`. Sensitivity is truest on other batches than theirs.
        sensitivity: "gradient" or "swap".
        apply, params, batches, logits, kwargs: As for `compare`.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> params = {name: rng.standard_normal((64, 32), "f") for name in ("major", "minor")}
        >>> def apply(params, x):
        ...     return x @ params["major"] / 10 + x @ params["minor"] / 100
        >>> allocate_bits(apply, params, [rng.standard_normal((50, 64), "f")], 4000).layers.bits.to_dict()
        {'major': 8, 'minor': 4}
    """
    op = "allocate_bits"
    check_sensitivity(op, sensitivity, ("gradient", "swap"))
    check_moments(op, moments)
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or math.isnan(budget):
        raise ValueError(f"{op}: budget={budget!r} must be a number of bytes, such as 100e6.")
    if not isinstance(scheme, Quant):
        raise TypeError(f"{op}: scheme={scheme!r} must be a Quant, such as Quant(block_size=32).")
    widths = sorted(set(bits)) if isinstance(bits, Iterable) else []
    if not widths:
        raise ValueError(f"{op}: bits={bits!r} must list the widths to choose from, such as (4, 8).")
    schemes = [scheme._with_bits(width) for width in widths]
    original = Original(op, apply, params, batches, kwargs, logits)
    options = _pack_options(original, schemes, moments, budget)

    candidates = [(original.places[path], resource) for path, own in options.items() for resource in own]
    measured = iter(measure_sensitivity(original, candidates, sensitivity))
    costs = [np.array([next(measured) for _ in own]) for own in options.values()]
    sizes = [np.array([resource.nbytes for resource in own]) for own in options.values()]
    fixed = total_nbytes(op, params) - sum(
        original.weights.values[original.places[path]].nbytes for path in options
    )
    picks = least_cost(sizes, costs, budget - fixed)

    chosen = {path: own[pick] for (path, own), pick in zip(options.items(), picks, strict=True)}
    layers = pd.DataFrame(
        {
            "bits": [resource.bits for resource in chosen.values()],
            "bytes": [resource.nbytes for resource in chosen.values()],
            "sensitivity": [cost[pick] for cost, pick in zip(costs, picks, strict=True)],
        },
        pd.Index(list(chosen), name="path"),
    )
    small = original.weights.replace(chosen)
    return BitAllocation(small, total_nbytes(op, small), layers, scheme)

"""Tells the user when a scheme has wrecked the model's outputs on the inputs at hand."""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from mnnjax._accelerate.accelerate import accelerate
from mnnjax._compress.batches import Batch, StaticJit, has_data
from mnnjax._compress.calibration.streams import SegmentedModel
from mnnjax._compress.measuring.output_error import OutputError
from mnnjax._compress.packer import Packer
from mnnjax._params.skeleton import Skeleton
from mnnjax._params.weights import Weights

_WRECKED = 0.4  # of the output's size. For an ImageNet classifier, that is a KL divergence near 0.9.
_MOST_ITEMS = 8


def rounded_results(
    apply: Callable[..., Any], weights: Weights, packers: list[Packer], batches: list[Batch]
) -> list[Any]:
    """Runs the packed model with its rounding of inputs. The reference does that, and builds no kernels."""
    small = weights.replace({packer.path: packer.resource() for packer in packers})
    model = accelerate(apply, backend="reference")
    run = StaticJit(lambda small, args, kwargs: [model(small, *args, **kwargs)])
    return [run(small, batch.args, batch.kwargs)[0] for batch in batches]


def example_error(
    apply: Callable[..., Any],
    weights: Weights,
    packers: list[Packer],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
) -> OutputError:
    """Measures the packed weights on the example arguments, if they are real and a scheme loses much.

    Only the first few items of a batch are run, and the weights are unpacked one layer at a time.
    """
    skeleton, arrays = Skeleton.split((args, dict(kwargs or {})))
    if all(packer.scheme._loses_little for packer in packers) or not has_data(arrays):
        return OutputError()
    items = max(arrays, key=lambda array: array.size).shape[:1]
    first_items = [
        array[:_MOST_ITEMS] if array.ndim > 1 and array.shape[:1] == items else array for array in arrays
    ]
    for inputs in (first_items, arrays):
        # The leading axis may be no batch, and a function that traces need not run here.
        with contextlib.suppress(Exception):
            batch = Batch("compress: the example", skeleton, inputs, inputs)
            model = SegmentedModel(apply, weights, packers, [batch], {})
            if model.fits_in_memory and any(packer.scheme._rounds_rows for packer in packers):
                exact, lossy = (rounded_results(apply, weights, some, [batch]) for some in ([], packers))
                return OutputError.of(zip(exact, lossy, strict=True))
            if model.fits_in_memory:
                return OutputError.of(model.results(packers))
    return OutputError()


def warn_if_wrecked(error: OutputError, inputs: str, is_calibrated: bool) -> None:
    if (share := math.sqrt(error.ratio)) <= _WRECKED or error.ratio_as_logits <= _WRECKED**2:
        return
    amount = f"is off by {share:.0%} of its size" if math.isfinite(share) else "is no longer finite"
    way_out = "Use" if is_calibrated else "Pass typical inputs as calibration, which loses far less, or use"
    warnings.warn(
        f"compress: this scheme wrecks the model: on {inputs}, its output{error.name} {amount}. {way_out} "
        "more bits or less sparsity. The default of 8 bits loses little.",
        stacklevel=3,
    )

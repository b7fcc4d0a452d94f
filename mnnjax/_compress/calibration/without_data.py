"""Packs layers as well as can be done without calibration data."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mnnjax._compress.calibration.made_up_inputs import made_up_batches
from mnnjax._compress.calibration.segments import JitCache
from mnnjax._compress.calibration.sequence import SequentialPass, check_weights
from mnnjax._compress.calibration.streams import SegmentedModel
from mnnjax._compress.packer import Packer
from mnnjax._compress.solvers.moment import typical_moment
from mnnjax._graph.program import Program
from mnnjax._params.skeleton import Skeleton
from mnnjax._params.weights import Weights
from mnnjax._weight_spec import WeightSpec

_GROWTH = 0.095  # of the bits of all codes, which wider layers may add
_SMALL = 1 / 256  # of a model's weights


def is_small(spec: WeightSpec, weights: Weights) -> bool:
    """Whether a layer is so small a part of the model that fitting it takes little time."""
    return math.prod(spec.shape) < _SMALL * sum(value.size for value in weights.values)


def _fit_small_layers(packers: list[Packer], weights: Weights) -> None:
    """Gives a typical moment to the small layers that would otherwise be rounded by min/max.

    Many of a small convolution's weights may be nearly zero. Min/max gives all of those in a block the same
    error, and on inputs with a common mean these errors add up, so that even 8 bits can change the answer.
    """
    for packer in packers:
        lacks_moment = packer.takes_moment and packer.moment is None
        if lacks_moment and packer.scheme._fits_if_small(packer.spec) and is_small(packer.spec, weights):
            moment = typical_moment(packer.spec)
            packer.moment = np.broadcast_to(moment, (*packer.stack_shape, *moment.shape))


def widen_small_layers(packers: list[Packer]) -> None:
    """Gives 8 bits to layers that are smaller than the average, the smallest first, while the bytes last.

    A layer's relative error does not depend on its size, and reaches the output whether the layer is small
    or large. So a small layer's is the cheapest to remove.
    """
    sizes = {packer: math.prod(packer.spec.shape) for packer in packers if packer.wants_data}
    spare = _GROWTH * sum(packer.scheme._code_bits * packer.weight.size for packer in packers)
    for packer in sorted(sizes, key=sizes.__getitem__):
        added = (8 - packer.scheme._code_bits) * packer.weight.size
        if added <= spare and sizes[packer] * len(sizes) < sum(sizes.values()):
            packer.scheme, spare = packer.scheme._with_bits(8), spare - added


def fit_to_made_up_inputs(
    apply: Callable[..., Any],
    program: Program,
    packers: list[Packer],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    progress: bool,
    cache: JitCache | None = None,
) -> None:
    """Packs the layers whose scheme wants data. If the function does not run, it leaves them unpacked."""
    _fit_small_layers(packers, program.trace.weights)
    if not (wanting := [packer for packer in packers if packer.wants_data]):
        return
    check_weights(wanting)
    skeleton, _ = Skeleton.split((args, dict(kwargs or {})))
    for batches in made_up_batches(program, skeleton):
        # Any function may refuse another shape, give NaN on noise, or trace and yet not run here.
        with contextlib.suppress(Exception):
            model = SegmentedModel(
                apply, program.trace.weights, wanting, batches, {} if cache is None else cache
            )
            if model.fits_in_memory:
                rows = model.rows()
                fitted = [
                    p.emptied(p.scheme._for_made_up_inputs(p.spec, rows.get(p.path, 0))) for p in wanting
                ]
                SequentialPass(model, fitted, corrects=False, progress=progress, is_lossy=False).run()
                for packer, done in zip(wanting, fitted, strict=True):
                    packer.packed = done.packed
                return

"""Packs layers as well as can be done without calibration data."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

from mnnjax._compress.calibration.made_up_inputs import made_up_batches
from mnnjax._compress.calibration.segments import JitCache
from mnnjax._compress.calibration.sequence import SequentialPass, check_weights
from mnnjax._compress.calibration.streams import SegmentedModel
from mnnjax._compress.packer import Packer
from mnnjax._compress.schemes import Scheme
from mnnjax._graph.program import Program
from mnnjax._params.skeleton import Skeleton
from mnnjax._params.weights import Weights
from mnnjax._weight_spec import WeightSpec

_GROWTH = 0.095  # of the bits of all codes, which wider layers may add
_SMALL = 1 / 256  # of a model's weights


def scheme_without_data(scheme: Scheme, spec: WeightSpec, weights: Weights) -> Scheme:
    """Returns what a scheme becomes for one layer of this model, both in packing and in training."""
    is_small = math.prod(spec.shape) < _SMALL * sum(value.size for value in weights.values)
    return scheme._for_small_layer(spec) if is_small else scheme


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
    for packer in packers:
        if packer.moment is None:
            packer.scheme = scheme_without_data(packer.scheme, packer.spec, program.trace.weights)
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

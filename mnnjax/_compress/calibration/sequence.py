"""Calibration in sequence: each layer is fitted to the inputs that the compressed layers before it give.

Every batch goes through the model in two streams: the exact one, with the float weights, and the lossy one,
with the weights that are packed so far. Both stop before each layer, which is then corrected and packed.

Take `y = b * (a * u)` with a = 1.25 and b = 4, and suppose that a is rounded to 1.

1. The streams stop before a. Both hold u, so there is nothing to correct, and a is packed as 1.
2. They run on, and stop before b. The exact stream holds x = 1.25 u, and the lossy one z = u.
3. With z for x, the output lacks m = b (x - z) = u. Least squares finds the change of b that best supplies
   it: mean(m z) / mean(z z) = 1. The last quarter of the batches, left out at first, confirms that it helps.
4. So b + 1 = 5 is packed, against the moment of z. The model gives 5 * (1 * u), as the float one does.

segments.py finds the stops, streams.py carries the batches, accumulator.py takes the means, and
solvers/drift.py finds the change.
"""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from mnnjax._compress.batches import Batch
from mnnjax._compress.calibration.accumulator import MomentAccumulator
from mnnjax._compress.calibration.calibrate import sum_moments
from mnnjax._compress.calibration.segments import LayerKey
from mnnjax._compress.calibration.streams import BatchRun, SegmentedModel
from mnnjax._compress.measuring.output_error import OutputError
from mnnjax._compress.packer import Packer, pack_all, share_pools
from mnnjax._compress.solvers.damping import SplitMoment
from mnnjax._compress.solvers.drift import corrected, from_rows, to_rows
from mnnjax._params.weights import Weights
from mnnjax._progress import track
from mnnjax._weight_spec import check_finite

_HELD_BACK = 4  # One batch in this many is held back.
_JUDGED_BATCHES, _JUDGED_VALUES = 4, 1 << 20  # So many suffice to tell whether outputs are clearly worse.


@jax.jit
def _mean(first: jax.Array, second: jax.Array, rows: jax.Array) -> jax.Array:
    return (first + second) / rows


def _next_runs(runs: list[BatchRun], packers: Mapping[str, Packer]) -> list[BatchRun]:
    """Returns the runs that are bound for the next layers to fit.

    Batches of different shapes may meet the layers in different orders. The next layers are then those that
    the fewest runs will only reach later.
    """
    by_layers = collections.defaultdict(list)
    for run in runs:
        while run.segment.uses and all(at in packers[path].packed for path, at in run.segment.layer_keys):
            run.position += 1
        if run.segment.uses:
            by_layers[run.segment.layer_keys].append(run)

    def latecomers(keys: tuple[LayerKey, ...]) -> int:
        return sum(run.schedule.positions.get(keys, -1) > run.position for run in runs)

    return by_layers[min(by_layers, key=latecomers)] if by_layers else []


def _zero_moment(packer: Packer) -> np.ndarray | None:
    """Returns the moment of a layer that no batch reaches."""
    shape = (*packer.stack_shape, packer.spec.groups, packer.spec.depth, packer.spec.depth)
    return np.broadcast_to(np.float32(0), shape) if packer.takes_moment else None


def check_weights(packers: list[Packer]) -> None:
    """Refuses a NaN now, since later it would be blamed on a batch."""
    for packer in packers:
        check_finite("compress", repr(packer.path), np.asarray(packer.weight))


def first_held_back(batches: int) -> int:
    return batches - max(1, batches // _HELD_BACK)


class SequentialPass:
    """Fills some packers in one pass through a model.

    `corrects` lets a layer make up for those before it. Without `is_lossy`, only the exact stream is run.
    """

    def __init__(
        self,
        model: SegmentedModel,
        packers: list[Packer],
        *,
        corrects: bool,
        progress: bool,
        is_lossy: bool = True,
    ) -> None:
        self._model, self._corrects, self._progress, self._is_lossy = model, corrects, progress, is_lossy
        self._packers = {packer.path: packer for packer in packers}

    def _shown(self, items: Iterable[Any], description: str) -> Iterable[Any]:
        return track(items, description) if self._progress else items

    def _pack_first(self) -> None:
        """Packs the weights that cannot wait for their turn, and shares out the pooled schemes.

        The inputs of a weight that is applied again depend on the weight itself, and a global sparsity is
        shared out before any layer is pruned. Both make do with the float model's moments.
        """
        packers, sequenced = self._packers.values(), self._model.eligible.sequenced
        paths = {
            packer.path
            for packer in packers
            if packer.takes_moment and (packer.path not in sequenced or packer.scheme._is_pooled)
        }
        moments = {}
        if paths:
            model, kwargs = self._model, self._model.batches[0].kwargs
            arguments = self._shown([batch.args for batch in model.batches], "Measuring moments")
            moments = sum_moments("compress", model.apply, model.weights, arguments, kwargs, paths).means()
        for packer in packers:
            packer.moment = moments.pop(packer.path, _zero_moment(packer))
        share_pools(packers)
        for packer in self._shown(packers, "Packing"):
            if packer.path not in sequenced:
                packer.pack_rest()
            packer.moment = _zero_moment(packer)

    def _fit(self, runs: list[BatchRun]) -> None:
        """Packs the layers that these runs are bound for. A weight with other uses too is not corrected."""
        segment, packers = runs[0].segment, self._packers
        keys = [(path, index) for path, index in segment.layer_keys if index not in packers[path].packed]
        matrices = {
            (path, index): jax.device_put(to_rows(packers[path].spec, packers[path].layer(index).weight))
            for path, index in keys
            if self._corrects and path not in self._model.eligible.shared
        }
        # A narrow layer's output error is cheaper to sum than its input's, and only it takes a residual.
        matrix = next(iter(matrices.values())) if len(segment.layer_keys) == len(matrices) == 1 else None
        if matrix is not None and not segment.residual and 2 * matrix.shape[1] > matrix.shape[2]:
            matrix = None
        held_back = first_held_back(len(runs))
        parts, rows, has_drift = [], 0, False
        for some in (runs[:held_back], runs[held_back:]):
            accumulator = MomentAccumulator(segment.uses[0], matrix, bool(matrices), self._model.cache)
            for run in some:
                run.advance()
                accumulator.add(run)
            parts.append(accumulator.finish())
            rows, has_drift = rows + accumulator.rows, has_drift or accumulator.has_drift
        moment = _mean(parts[0].moment, parts[1].moment, np.float32(max(rows, 1)))
        split = SplitMoment(moment, parts[0].moment, parts[1].moment)
        for path, index in keys:
            weight = packers[path].layer(index).weight
            if has_drift and (own := matrices.pop((path, index), None)) is not None:
                moved = corrected(own, *parts, of_inputs=matrix is None)
                weight = from_rows(packers[path].spec, np.asarray(moved), weight.dtype)
            packers[path].pack_layer(index, weight, moment, split)

    def run(self) -> list[BatchRun]:
        """Packs the layers in the order of their use, and returns each batch's run, stopped at the last."""
        self._pack_first()
        runs, on_device = self._model.start(self._packers.values() if self._is_lossy else [])
        stops = {keys for schedule in self._model.schedules for keys in schedule.positions if keys}
        for _ in self._shown(range(len(stops)), "Calibrating"):
            if waiting := _next_runs(runs, self._packers):
                self._fit(waiting)
                on_device.forget()
        for packer in self._packers.values():
            packer.pack_rest()  # No batch has reached these layers.
        return runs


def _judged_batches(model: SegmentedModel) -> slice:
    """Returns the batches held back, or an even spread of them if their outputs are plentiful.

    Running and comparing all of a language model's logits would take a quarter of the calibration's time.
    """
    held_back = slice(first_held_back(len(model.batches)), None)
    count, values = len(model.batches[held_back]), model.output_size(held_back)
    return slice(held_back.start, None, max(1, min(count // _JUDGED_BATCHES, values // _JUDGED_VALUES)))


def pack_in_sequence(
    apply: Callable[..., Any], weights: Weights, packers: list[Packer], batches: list[Batch], progress: bool
) -> tuple[list[Packer], OutputError]:
    """Returns filled packers, and their error on the batches held back.

    A correction is chosen by the error at its own layer, but the rest of the model may read something else:
    it may subtract the residual again, whose error the layer made up for. So the model's outputs have the
    last word. If they are clearly worse than without data, the layers are fitted again without corrections,
    and if that is no cure, they are packed without data.
    """
    check_weights(packers)
    model = SegmentedModel(apply, weights, [packer for packer in packers if packer.takes_moment], batches, {})
    judged = _judged_batches(model)
    plain = pack_all([packer.emptied(packer.scheme._without_data()) for packer in packers])
    plain_error = OutputError.of(model.results(plain, judged))
    for corrects in (True, False):
        fitted = [packer.emptied(packer.scheme) for packer in packers]
        runs = SequentialPass(model, fitted, corrects=corrects, progress=progress).run()[judged]
        error = OutputError.of(run.results() for run in runs)
        if not error.is_clearly_worse(plain_error):
            return fitted, error
    return plain, plain_error

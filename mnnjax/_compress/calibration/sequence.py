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

import jax.numpy as jnp
import numpy as np

from mnnjax._compress.batches import Batch, fitting
from mnnjax._compress.calibration.accumulator import MomentAccumulator
from mnnjax._compress.calibration.calibrate import sum_moments
from mnnjax._compress.calibration.segments import JitCache, LayerKey, find_eligibility
from mnnjax._compress.calibration.streams import BatchRun, DeviceWeights, Schedule
from mnnjax._compress.packer import Packer, share_pools
from mnnjax._compress.solvers.damping import SplitMoment
from mnnjax._compress.solvers.drift import InputSums, corrected, from_rows, to_rows
from mnnjax._graph.program import Program
from mnnjax._graph.unrolling import unrolled
from mnnjax._params.weights import Weights
from mnnjax._progress import track
from mnnjax._weight_spec import check_finite

_HELD_BACK = 4  # One batch in this many is held back.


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


def _trace(apply: Callable[..., Any], weights: Weights, batches: list[Batch]) -> list[Program]:
    """Returns a program for each batch. Batches of one shape share theirs."""
    distinct: dict[Batch, Program] = {}
    programs = []
    for batch in batches:
        like = next((other for other in distinct if batch.is_like(other)), batch)
        if like is batch:
            with fitting(batch.name):
                distinct[batch] = unrolled(apply, weights, batch.args, batch.kwargs)
        programs.append(distinct[like])
    return programs


def _zero_moment(packer: Packer) -> np.ndarray | None:
    """Returns the moment of a layer that no batch reaches."""
    shape = (*packer.stack_shape, packer.spec.groups, packer.spec.depth, packer.spec.depth)
    return np.broadcast_to(np.float32(0), shape) if packer.takes_moment else None


class SequentialCalibration:
    """A function, cut into segments before the layers of some packers, and the batches to fit them to."""

    def __init__(
        self,
        apply: Callable[..., Any],
        weights: Weights,
        packers: list[Packer],
        batches: list[Batch],
        cache: JitCache,
        progress: bool,
    ) -> None:
        for packer in packers:  # Later on, a NaN would be blamed on a batch.
            check_finite("compress", repr(packer.path), np.asarray(packer.weight))
        self._apply, self._weights, self._batches = apply, weights, batches
        self._cache, self._progress = cache, progress
        self._packers = {packer.path: packer for packer in packers}
        programs = _trace(apply, weights, batches)
        fitted = {packer.path: packer for packer in packers if packer.takes_moment}
        self._eligible = find_eligibility((program.graph for program in set(programs)), fitted)
        sequenced = {path: fitted[path] for path in self._eligible.sequenced}
        schedules = {program: Schedule(program, weights, sequenced, cache) for program in set(programs)}
        self._schedules = [schedules[program] for program in programs]

    def _shown(self, items: Iterable[Any], description: str) -> Iterable[Any]:
        return track(items, description) if self._progress else items

    def _pack_first(self) -> None:
        """Packs the weights that cannot wait for their turn, and shares out the pooled schemes.

        The inputs of a weight that is applied again depend on the weight itself, and a global sparsity is
        shared out before any layer is pruned. Both make do with the float model's moments.
        """
        packers, sequenced = self._packers.values(), self._eligible.sequenced
        paths = {
            packer.path
            for packer in packers
            if packer.takes_moment and (packer.path not in sequenced or packer.scheme._is_pooled)
        }
        moments = {}
        if paths:
            arguments = self._shown([batch.args for batch in self._batches], "Measuring moments")
            kwargs = self._batches[0].kwargs
            moments = sum_moments("compress", self._apply, self._weights, arguments, kwargs, paths).means()
        for packer in packers:
            packer.moment = moments.pop(packer.path, _zero_moment(packer))
        share_pools(packers)
        for packer in self._shown(packers, "Packing"):
            if packer.path not in sequenced:
                packer.pack()
            packer.moment = _zero_moment(packer)

    def _fit(self, runs: list[BatchRun]) -> None:
        """Packs the layers that these runs are bound for. A weight with other uses too is not corrected."""
        segment, packers = runs[0].segment, self._packers
        keys = [(path, index) for path, index in segment.layer_keys if index not in packers[path].packed]
        matrices = {
            (path, index): to_rows(packers[path].spec, packers[path].layer(index).weight)
            for path, index in keys
            if path not in self._eligible.shared
        }
        # A narrow layer's output error is cheaper to sum than its input's, and only it takes a residual.
        matrix = next(iter(matrices.values())) if len(segment.layer_keys) == len(matrices) == 1 else None
        if matrix is not None and not segment.residual and 2 * matrix.shape[1] > matrix.shape[2]:
            matrix = None
        on_device = None if matrix is None else jnp.asarray(matrix)
        first_held_back = len(runs) - max(1, len(runs) // _HELD_BACK)
        parts, rows = [], 0
        for some in (runs[:first_held_back], runs[first_held_back:]):
            accumulator = MomentAccumulator(segment.uses[0], on_device, bool(matrices), self._cache)
            for run in some:
                run.advance()
                accumulator.add(run)
            parts.append(accumulator.finish())
            rows += accumulator.rows
        moment = (parts[0].moment + parts[1].moment) / np.float32(max(rows, 1))
        split = SplitMoment(moment, parts[0].moment, parts[1].moment)
        for path, index in keys:
            weight = packers[path].layer(index).weight
            if (own := matrices.get((path, index))) is not None:
                sums = [InputSums(p.moment, own @ p.cross) for p in parts] if matrix is None else parts
                weight = from_rows(packers[path].spec, corrected(own, *sums), weight.dtype)
            packers[path].pack_layer(index, weight, moment, split)

    def run(self) -> list[BatchRun]:
        """Packs the layers in the order of their use, and returns each batch's run, stopped at the last."""
        self._pack_first()
        on_device = DeviceWeights(self._weights, self._packers)
        runs = [BatchRun(*pair, on_device) for pair in zip(self._batches, self._schedules, strict=True)]
        stops = {keys for schedule in self._schedules for keys in schedule.positions if keys}
        for _ in self._shown(range(len(stops)), "Calibrating"):
            if waiting := _next_runs(runs, self._packers):
                self._fit(waiting)
                on_device.forget()
        return runs

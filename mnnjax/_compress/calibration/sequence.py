"""Calibration in sequence: each layer is fitted to the inputs that the compressed layers before it give."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from mnnjax._compress.calibration.calibrate import fitting, sum_moments
from mnnjax._compress.calibration.meter import Meter
from mnnjax._compress.calibration.stages import Compiled, Place, Stage, find_roles
from mnnjax._compress.calibration.streams import Batch, Layers, Route, Streams, Traveller
from mnnjax._compress.jobs import Job, share_sparsity
from mnnjax._compress.schemes import Sparse
from mnnjax._compress.solvers.damping import damp
from mnnjax._compress.solvers.drift import Sums, as_loud_as, corrected
from mnnjax._graph.program import Program
from mnnjax._graph.unroll import unrolled
from mnnjax._params.weights import Weights
from mnnjax._progress import track
from mnnjax._weight_spec import check_finite

_HELD_BACK = 4  # one batch in this many


def _matrix(job: Job, weight: Any) -> np.ndarray:
    """Float32 `[groups, O / groups, K]`."""
    matrix = job.spec.to_matrix(np.asarray(weight)).astype(np.float32, copy=False)
    return matrix.reshape(job.spec.groups, -1, job.spec.depth)


def _weight(job: Job, matrix: np.ndarray) -> np.ndarray:
    """The inverse of `_matrix`."""
    limit = np.float32(min(float(jnp.finfo(job.weight.dtype).max), float(np.finfo(np.float32).max)))
    return job.spec.from_matrix(matrix.clip(-limit, limit).astype(job.weight.dtype))


def _restored(job: Job, weight: np.ndarray, moment: np.ndarray, pruned: Any) -> np.ndarray:
    return _weight(job, as_loud_as(_matrix(job, weight), _matrix(job, pruned), moment))


def _fit(
    stage: Stage, waiting: list[Traveller], jobs: Mapping[str, Job], shared: set[str], compiled: Compiled
) -> None:
    """Packs the layers at the end of a stage. A `shared` weight has other uses, so it is not corrected."""
    places = [place for place in stage.places if place[1] not in jobs[place[0]].packed]
    matrices = {
        (path, index): _matrix(jobs[path], jobs[path].layer(index))
        for path, index in places
        if path not in shared
    }
    # A narrow layer's miss is cheaper to sum than the drift of its input, and only a miss takes a residual.
    matrix = next(iter(matrices.values())) if len(stage.places) == len(matrices) == 1 else None
    if matrix is not None and not stage.residual and 2 * matrix.shape[1] > matrix.shape[2]:
        matrix = None
    on_device = None if matrix is None else jnp.asarray(matrix)
    first_held_back = len(waiting) - max(1, len(waiting) // _HELD_BACK)
    parts, rows = [], 0
    for travellers in (waiting[:first_held_back], waiting[first_held_back:]):
        meter = Meter(stage.uses[0], on_device, bool(matrices), compiled)
        for traveller in travellers:
            traveller.arrive()
            meter.add(traveller)
        parts.append(meter.finish())
        rows += meter.rows
    moment = (parts[0].moment + parts[1].moment) / np.float32(max(rows, 1))
    if any(isinstance(jobs[path].scheme, Sparse) for path, _ in places):
        damp("compress", damped := moment.copy(), parts[0].moment, parts[1].moment)
    for place in places:
        job = jobs[place[0]]
        weight = job.layer(place[1])
        if (own := matrices.get(place)) is not None:
            sums = parts if matrix is not None else [Sums(part.moment, own @ part.miss) for part in parts]
            weight = _weight(job, corrected(own, *sums))
        if isinstance(job.scheme, Sparse):
            job.pack_layer(place[1], weight, damped, adjust=functools.partial(_restored, job, weight, damped))
        else:
            job.pack_layer(place[1], weight, moment)


def _next_stage(travellers: list[Traveller], jobs: Mapping[str, Job]) -> list[Traveller]:
    """Those bound for the layers that come next. If routes differ, all are waited for that can be."""
    by_places = collections.defaultdict(list)
    for each in travellers:
        while each.stage.uses and all(index in jobs[path].packed for path, index in each.stage.places):
            each.position += 1
        if each.stage.uses:
            by_places[each.stage.places].append(each)

    def latecomers(places: tuple[Place, ...]) -> int:
        return sum(each.route.positions.get(places, -1) > each.position for each in travellers)

    return by_places[min(by_places, key=latecomers)] if by_places else []


def _trace(apply: Callable[..., Any], weights: Weights, batches: list[Batch]) -> list[Program]:
    """A program for each batch. Those of one shape share theirs."""
    distinct: dict[Batch, Program] = {}
    programs = []
    for batch in batches:
        like = next((other for other in distinct if batch.is_like(other)), batch)
        if like is batch:
            with fitting(batch.name):
                distinct[batch] = unrolled(apply, weights, batch.args, batch.kwargs)
        programs.append(distinct[like])
    return programs


def _check_weights(jobs: list[Job]) -> None:
    """Before the long work, in which a NaN would be blamed on a batch."""
    for job in jobs:
        check_finite("compress", repr(job.path), np.asarray(job.weight))


def _no_inputs(job: Job) -> np.ndarray | None:
    """The moment of a layer that no batch reaches."""
    shape = (*job.stack_shape, job.spec.groups, job.spec.depth, job.spec.depth)
    return np.broadcast_to(np.float32(0), shape) if job.takes_moment else None


def _pack_first(
    apply: Callable[..., Any],
    weights: Weights,
    jobs: list[Job],
    sequenced: set[str],
    batches: list[Batch],
    shown: Callable[..., Any],
) -> None:
    """Packs the weights that cannot wait for their turn, and shares out any global sparsity.

    The inputs of a weight that is applied again depend on the weight itself, and a global sparsity is shared
    out before any layer is pruned. Both make do with the float model's moments.
    """
    paths = {job.path for job in jobs if job.takes_moment and (job.path not in sequenced or job.is_global)}
    moments = {}
    if paths:
        arguments = shown([batch.args for batch in batches], "Measuring moments")
        moments = sum_moments("compress", apply, weights, arguments, batches[0].kwargs, paths).means()
    for job in jobs:
        job.moment = moments.pop(job.path, _no_inputs(job))
    share_sparsity(jobs)
    for job in shown(jobs, "Packing"):
        if job.path not in sequenced:
            job.pack()
        job.moment = _no_inputs(job)


def pack_in_sequence(
    apply: Callable[..., Any],
    weights: Weights,
    all_jobs: list[Job],
    batches: list[Batch],
    streams: Streams | None,
    progress: bool,
) -> None:
    """Packs the jobs' layers in the order of their use, and empties `batches`."""
    shown: Callable[..., Any] = track if progress else lambda items, description: items
    _check_weights(all_jobs)
    programs = _trace(apply, weights, batches)
    jobs = {job.path: job for job in all_jobs if job.takes_moment}
    roles = find_roles((program.body for program in set(programs)), jobs)
    sequenced = {path: job for path, job in jobs.items() if path in roles.sequenced}
    _pack_first(apply, weights, all_jobs, roles.sequenced, batches, shown)

    compiled = streams.compiled if streams else {}
    layers = Layers(weights, {job.path: job for job in all_jobs})
    routes = {each: Route(each, weights, sequenced, bool(streams), compiled) for each in set(programs)}
    travellers = [Traveller(batches.pop(0), routes[program], layers) for program in programs]
    stops = {places for route in routes.values() for places in route.positions if places}
    for _ in shown(range(len(stops)), "Calibrating"):
        if waiting := _next_stage(travellers, sequenced):
            _fit(waiting[0].stage, waiting, sequenced, roles.shared, compiled)
            layers.forget()
    if streams:
        streams.outputs = [traveller.results() for traveller in travellers]

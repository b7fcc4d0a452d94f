"""Calibration in sequence: each layer is fitted to the inputs that the compressed layers before it give."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.drift import Sums, corrected
from mnnjax._progress import track
from mnnjax._transform.calibrate import fitting, not_finite, sum_moments, unfold
from mnnjax._transform.chains import Arithmetic
from mnnjax._transform.jobs import Job, share_sparsity
from mnnjax._transform.program import Program
from mnnjax._transform.stages import Compiled, Place, Stage, input_form, sort_weights
from mnnjax._transform.streams import Batch, Layers, Route, Streams, Traveller
from mnnjax._transform.unroll import unrolled
from mnnjax._transform.uses import Use
from mnnjax._transform.weights import Weights
from mnnjax._weight_spec import check_finite

_HELD_BACK = 4  # one batch in this many
_BAND = 192  # rows of z zᵀ that are computed together, as far as the diagonal
_MOST_BANDS = 8

_einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def _bands(depth: int) -> list[tuple[int, int]]:
    height = _BAND * -(-depth // (_BAND * _MOST_BANDS))
    return [(start, min(start + height, depth)) for start in range(0, depth, height)]


def _add(
    use: Use, residual: Arithmetic | None, sums: Any, exact: Any, lossy: list[Any], matrix: Any
) -> tuple[Any, jax.Array, int]:
    """Adds a batch to the bands of z zᵀ, and to (x - z) zᵀ or, given the matrix, to the miss times zᵀ."""
    z = unfold(use, lossy[0])
    terms = [_einsum("ngi,ngj->gij", z[..., start:end], z[..., :end]) for start, end in _bands(z.shape[2])]
    energy: Any = sum(jnp.trace(term, term.shape[2] - term.shape[1], 1, 2).sum() for term in terms)
    if exact is not None:
        drift = [a.astype(jnp.float32) - b.astype(jnp.float32) for a, b in zip(exact, lossy, strict=True)]
        miss = unfold(use, drift[0])
        if matrix is not None:
            miss = _einsum("ngk,gok->ngo", miss, matrix)
        if residual:
            miss += residual.array(drift[1], use.y_shape).reshape(miss.shape)
        terms.append(_einsum("ngo,ngk->gok", miss, z))
        energy += sum(jnp.square(each).sum() for each in drift)
    return [a + b for a, b in zip(sums, terms, strict=False)] + sums[len(terms) :], energy, len(z)


class _Meter:
    """Sums what the layers of one stage need, over some batches."""

    def __init__(self, use: Use, matrix: jax.Array | None, is_correcting: bool, compiled: Compiled) -> None:
        self._matrix, self._is_correcting, self._compiled = matrix, is_correcting, compiled
        groups, self._depth = use.spec.groups, use.spec.depth
        shapes: list[tuple[int, ...]] = [(end - start, end) for start, end in _bands(self._depth)]
        shapes += [(self._depth, self._depth) if matrix is None else matrix.shape[1:]] * is_correcting
        self._sums, self.rows = [jnp.zeros((groups, *shape), jnp.float32) for shape in shapes], 0

    def add(self, traveller: Traveller) -> None:
        stage = traveller.stage
        use, residual = stage.uses[0], None if self._matrix is None else stage.residual
        operands = stage.measured[: 1 + bool(residual)]
        exact, lossy = ([traveller.read(each, stream) for each in operands] for stream in (False, True))
        has_drift = self._is_correcting and any(a is not b for a, b in zip(exact, lossy, strict=True))
        add = self._compiled.setdefault(
            (input_form(use), residual and (residual.axes, use.y_shape)),
            jax.jit(functools.partial(_add, use, residual), donate_argnums=0),
        )
        self._sums, energy, rows = add(self._sums, exact if has_drift else None, lossy, self._matrix)
        if not np.isfinite(energy):
            raise not_finite(traveller.name, use.view.path)
        self.rows += int(rows)

    def finish(self) -> Sums:
        """Its `miss` is that of a weight of the identity if there is no matrix."""
        parts, self._sums = [np.asarray(each) for each in self._sums], []
        moment = np.empty((len(parts[0]), self._depth, self._depth), np.float32)
        for (start, end), band in zip(_bands(self._depth), parts, strict=False):
            moment[:, start:end, :end], moment[:, :start, start:end] = band, band[..., :start].swapaxes(1, 2)
        return Sums(moment, parts[-1])


def _matrix(job: Job, place: Place) -> np.ndarray:
    """Float32 `[groups, O / groups, K]`."""
    matrix = job.spec.to_matrix(job.layer(place[1])).astype(np.float32, copy=False)
    return matrix.reshape(job.spec.groups, -1, job.spec.depth)


def _weight(job: Job, matrix: np.ndarray) -> np.ndarray:
    """The inverse of `_matrix`."""
    limit = np.float32(min(float(jnp.finfo(job.weight.dtype).max), float(np.finfo(np.float32).max)))
    return job.spec.from_matrix(matrix.clip(-limit, limit).astype(job.weight.dtype))


def _fit(
    stage: Stage, waiting: list[Traveller], jobs: Mapping[str, Job], shared: set[str], compiled: Compiled
) -> None:
    """Packs the layers at the end of a stage. A `shared` weight has other uses, so it is not corrected."""
    places = [place for place in stage.places if place[1] not in jobs[place[0]].packed]
    matrices = {place: _matrix(jobs[place[0]], place) for place in places if place[0] not in shared}
    # A narrow layer's miss is cheaper to sum than the drift of its input, and only a miss takes a residual.
    matrix = next(iter(matrices.values())) if len(stage.places) == len(matrices) == 1 else None
    if matrix is not None and not stage.residual and 2 * matrix.shape[1] > matrix.shape[2]:
        matrix = None
    on_device = None if matrix is None else jnp.asarray(matrix)
    first_held_back = len(waiting) - max(1, len(waiting) // _HELD_BACK)
    parts, rows = [], 0
    for travellers in (waiting[:first_held_back], waiting[first_held_back:]):
        meter = _Meter(stage.uses[0], on_device, bool(matrices), compiled)
        for traveller in travellers:
            traveller.arrive()
            meter.add(traveller)
        parts.append(meter.finish())
        rows += meter.rows
    moment = (parts[0].moment + parts[1].moment) / np.float32(max(rows, 1))
    for place in places:
        job = jobs[place[0]]
        weight = job.layer(place[1])
        if (own := matrices.get(place)) is not None:
            sums = parts if matrix is not None else [Sums(part.moment, own @ part.miss) for part in parts]
            weight = _weight(job, corrected(own, *sums))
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
    multiplied, scattered, shared = set[str](), set[str](), set[str]()
    for program in set(programs):
        for paths, more in zip(
            (multiplied, scattered, shared), sort_weights(program.body, jobs), strict=True
        ):
            paths |= more
    sequenced = {path: job for path, job in jobs.items() if path in multiplied - scattered}

    # The inputs of a weight that is applied again depend on the weight itself, and a global sparsity is
    # shared out before any layer is pruned. Both make do with the float model's moments.
    early = {path for path, job in jobs.items() if path not in sequenced or job.is_global}
    moments = {}
    if early:
        arguments = shown([batch.args for batch in batches], "Measuring moments")
        moments = sum_moments("compress", apply, weights, arguments, batches[0].kwargs, early).means()
    for path, job in jobs.items():
        unseen = (*job.stack_shape, job.spec.groups, job.spec.depth, job.spec.depth)
        job.moment = moments.pop(path, np.broadcast_to(np.float32(0), unseen))
    share_sparsity(all_jobs)
    for job in shown([job for job in all_jobs if job.path not in sequenced], "Packing"):
        job.pack()
        job.moment = None

    compiled = streams.compiled if streams else {}
    layers = Layers(weights, {job.path: job for job in all_jobs})
    routes = {each: Route(each, weights, sequenced, bool(streams), compiled) for each in set(programs)}
    travellers = [Traveller(batches.pop(0), routes[program], layers) for program in programs]
    stops = {places for route in routes.values() for places in route.positions if places}
    for _ in shown(range(len(stops)), "Calibrating"):
        if waiting := _next_stage(travellers, sequenced):
            _fit(waiting[0].stage, waiting, sequenced, shared, compiled)
            layers.forget()
    if streams:
        streams.outputs = [traveller.results() for traveller in travellers]

"""Carries each calibration batch through a model twice: with the float weights, and with the packed ones."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from mnnjax._compress.batches import Batch, fitting
from mnnjax._compress.calibration.segments import (
    CompiledSegment,
    JitCache,
    LayerKey,
    Segment,
    find_eligibility,
    plan_segments,
)
from mnnjax._compress.packer import Packer
from mnnjax._graph.program import Program
from mnnjax._graph.unrolling import unrolled
from mnnjax._graph.views import View
from mnnjax._jaxpr.function import Env, Operand, Value, reads
from mnnjax._params.weights import Weights, restore

_MOST_VALUES = 1 << 27  # in one array, for runs that the user did not ask for
_ALL = slice(None)

_restore = jax.jit(restore)


@dataclasses.dataclass(eq=False)
class Streams:
    """The batches that `compress_part` carries from one part of a model to the next.

    Attributes:
        exact: The batches that the float model would give it.
        lossy: The same batches, from the compressed model.
        outputs: Set by `compress_part`: for each batch, the function's exact and lossy results.
        compiled: What the next part can use again, if it has the same equations.
    """

    exact: list[Any]
    lossy: list[Any]
    outputs: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    compiled: JitCache = dataclasses.field(default_factory=dict)


class DeviceWeights:
    """The weights that the streams read, on the device only from their first use until `forget`."""

    def __init__(self, weights: Weights, packers: Mapping[str, Packer]) -> None:
        self._arrays, self._jobs = dict(zip(weights.paths, weights.values, strict=True)), packers
        self._kept: dict[Any, Any] = {}

    def forget(self) -> None:
        self._kept.clear()

    def get(self, source: Value | LayerKey, is_lossy: bool) -> Any:
        """Returns a constant or a layer. One that is not packed yet is the same object for both streams."""
        packer = None if isinstance(source, Value) else self._jobs.get(source[0])
        key = source, is_lossy and packer is not None and (packer.is_packed or source[1] in packer.packed)  # type: ignore[index]
        if key not in self._kept:
            self._kept[key] = self._load(*key)
        return self._kept[key]

    def _load(self, source: Value | LayerKey, is_packed: bool) -> Any:
        if isinstance(source, Value):
            return jnp.asarray(source.constant, source.aval.dtype)
        path, index = source
        array = self._arrays[path]
        if not is_packed:
            return jnp.asarray(array[index] if index else array)
        packer = self._jobs[path]
        if index in packer.packed:
            return _restore(packer.packed[index])
        return _restore(packer.resource())[index] if index else packer.resource()


class Schedule:
    """The segments of one trace, in the order in which they run."""

    def __init__(
        self, program: Program, weights: Weights, packers: Mapping[str, Packer], cache: JitCache
    ) -> None:
        body, count = program.graph, len(weights.values)
        self.program, self.arguments = program, [value for value in body.inputs[count:] if value]
        self.parameters = {
            value: (path, ()) for value, path in zip(body.inputs, weights.paths, strict=False) if value
        }
        self.segments = plan_segments(body, packers, self.arguments)
        self.functions = [CompiledSegment(segment, cache) for segment in self.segments]
        self.positions = {segment.layer_keys: position for position, segment in enumerate(self.segments)}


class BatchRun:
    """One batch on its way through a schedule. It holds only the values that are still to be read."""

    def __init__(self, batch: Batch, schedule: Schedule, layers: DeviceWeights) -> None:
        self.name, self.schedule, self._layers = batch.name, schedule, layers
        self._exact, self._lossy = [
            dict(zip(schedule.arguments, arrays, strict=True)) for arrays in (batch.exact, batch.lossy)
        ]
        self.position, self._done = 0, 0  # the segment that it is bound for, and how many it has run

    @property
    def segment(self) -> Segment:
        return self.schedule.segments[self.position]

    def _get(self, source: Any, is_lossy: bool) -> Any:
        env = self._lossy if is_lossy else self._exact
        if source in env:
            return env[source]
        return self._layers.get(self.schedule.parameters.get(source, source), is_lossy)

    def advance(self) -> None:
        """Runs both streams to the end of the segment that the batch is bound for."""
        for at in range(self._done, self.position + 1):
            compiled, live = self.schedule.functions[at], self.schedule.segments[at].live
            exact, lossy = (
                [self._get(source, side) for source in compiled.sources] for side in (False, True)
            )
            first = compiled.function(exact) if compiled.results else []
            is_same = all(a is b for a, b in zip(exact, lossy, strict=True)) or not first
            second = first if is_same else compiled.function(lossy)
            for env, results in ((self._exact, first), (self._lossy, second)):
                env.update(zip(compiled.results, results, strict=True))
                for value in env.keys() - live:
                    del env[value]
        self._done = self.position + 1

    def read(self, operand: Operand, is_lossy: bool) -> Any:
        if not isinstance(operand, View):
            return self._get(operand, is_lossy)
        env: Env = {value: self._get(value, is_lossy) for value in operand.computed_indices}
        return operand.read(env | {operand.weight: self._get((operand.path, ()), is_lossy)})

    def results(self) -> tuple[Any, Any]:
        """Runs to the end, and returns the function's result in the exact stream and in the lossy one."""
        self.position = len(self.schedule.segments) - 1
        self.advance()
        program = self.schedule.program
        exact, lossy = (
            [self.read(output, side) for output in program.graph.outputs] for side in (False, True)
        )
        self._exact, self._lossy = {}, {}
        return program.trace.result.fill(exact), program.trace.result.fill(lossy)


def trace_batches(apply: Callable[..., Any], weights: Weights, batches: list[Batch]) -> list[Program]:
    """Returns a program for each batch. Batches of one shape share theirs."""
    distinct: dict[Batch, Program] = {}
    programs = []
    for batch in batches:
        like = next((other for other in distinct if batch.is_like(other)), batch)
        if like is batch:
            # A GPU's usual products would differ by as much as the two streams do at 8 bits.
            with fitting(batch.name), jax.default_matmul_precision("highest"):
                distinct[batch] = unrolled(apply, weights, batch.args, batch.kwargs)
        programs.append(distinct[like])
    return programs


class SegmentedModel:
    """A function on some batches, cut before the layers of the packers in `stops`, where it can be."""

    def __init__(
        self,
        apply: Callable[..., Any],
        weights: Weights,
        stops: Iterable[Packer],
        batches: list[Batch],
        cache: JitCache,
    ) -> None:
        self.apply, self.weights, self.batches, self.cache = apply, weights, batches, cache
        programs, by_path = trace_batches(apply, weights, batches), {packer.path: packer for packer in stops}
        self.eligible = find_eligibility((program.graph for program in set(programs)), by_path)
        sequenced = {path: by_path[path] for path in self.eligible.sequenced}
        schedules = {program: Schedule(program, weights, sequenced, cache) for program in set(programs)}
        self.schedules = [schedules[program] for program in programs]

    @property
    def fits_in_memory(self) -> bool:
        """Whether no array that the function computes is huge."""
        bodies = [body for schedule in set(self.schedules) for body in schedule.program.graph.walk()]
        values = (value for body in bodies for node in body.nodes for value in node.outputs)
        return all(getattr(value.aval, "size", 0) <= _MOST_VALUES for value in values)

    def rows(self) -> dict[str, int]:
        """Returns, by path, how many rows of inputs a layer gets from all batches."""
        counts: collections.Counter[LayerKey] = collections.Counter()
        for segment in (segment for schedule in self.schedules for segment in schedule.segments):
            for key, use in zip(segment.layer_keys, segment.uses, strict=True):
                counts[key] += math.prod(use.y_shape) // use.spec.out_channels
        return {path: count for (path, _), count in counts.items()}

    def output_size(self, batches: slice) -> int:
        """Returns how many values the function gives for these batches together."""
        outputs = (reads(schedule.program.graph.outputs) for schedule in self.schedules[batches])
        return sum(getattr(value.aval, "size", 0) for values in outputs for value in values)

    def start(self, packers: Iterable[Packer], batches: slice = _ALL) -> tuple[list[BatchRun], DeviceWeights]:
        """Returns a run for each of these batches, whose lossy stream reads what the packers have packed."""
        on_device = DeviceWeights(self.weights, {packer.path: packer for packer in packers})
        pairs = zip(self.batches[batches], self.schedules[batches], strict=True)
        return [BatchRun(batch, schedule, on_device) for batch, schedule in pairs], on_device

    def results(self, packers: Iterable[Packer], batches: slice = _ALL) -> Iterator[tuple[Any, Any]]:
        """Returns the exact and the lossy result of each batch, with one segment's weights in memory."""
        runs, on_device = self.start(packers, batches)
        for position in range(max(len(run.schedule.segments) for run in runs) - 1):
            for run in runs:
                run.position = min(position, len(run.schedule.segments) - 1)
                run.advance()
            on_device.forget()
        return (run.results() for run in runs)

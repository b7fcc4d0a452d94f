"""Carries each calibration batch through a model twice: with the float weights, and with the packed ones."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.calibration.calibrate import batch_name
from mnnjax._compress.calibration.stages import Compiled, Piece, Place, Stage, plan_stages
from mnnjax._compress.jobs import Job
from mnnjax._graph.graph import Operand, Value
from mnnjax._graph.interpreter import Env, read
from mnnjax._graph.program import Program
from mnnjax._jaxpr.jaxprs import Skeleton, is_array
from mnnjax._params.weights import Weights, restore


@dataclasses.dataclass(eq=False)
class Streams:
    """A `calibration` for one part of a model, whose earlier parts have been compressed already.

    Attributes:
        exact: The batches that the float model would give it.
        lossy: The same batches, from the compressed model.
        outputs: Set by `compress`: for each batch, the function's exact and lossy results.
        compiled: What the next part can use again, if it has the same equations.
    """

    exact: list[Any]
    lossy: list[Any]
    outputs: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    compiled: Compiled = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class Batch:
    """A function's arguments and keywords, with the arrays of the exact and of the lossy stream."""

    name: str
    skeleton: Skeleton
    exact: list[Any]
    lossy: list[Any]

    @property
    def args(self) -> tuple[Any, ...]:
        return self.skeleton.fill(self.lossy)[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return self.skeleton.fill(self.lossy)[1]

    def is_like(self, other: "Batch") -> bool:
        """Whether one trace serves both."""
        types = (list(map(jax.typeof, each.lossy)) for each in (self, other))
        return self.skeleton.matches(other.skeleton) and next(types) == next(types)


def read_calibration(calibration: Any, kwargs: Mapping[str, Any] | None) -> list[Batch]:
    """Reads the batches once, and leaves out those of empty arrays."""
    if isinstance(calibration, Streams):
        pairs: Iterable[tuple[Any, Any]] = zip(calibration.exact, calibration.lossy, strict=True)
    elif not isinstance(calibration, Iterable) or is_array(calibration):
        raise TypeError(
            f"compress: calibration is {'an array' if is_array(calibration) else repr(calibration)}, but "
            "must be a list of batches. Split an array with np.array_split(array, 8)."
        )
    elif isinstance(calibration, Mapping | str | bytes):
        raise TypeError(
            f"compress: calibration is a {type(calibration).__name__}, but must be a list of batches, each "
            "a tuple of the function's arguments. The result of calibrate goes in moments=."
        )
    else:
        pairs = ((batch, batch) for batch in calibration)
    keywords, shared = Skeleton.split(dict(kwargs or {}))
    kwargs = keywords.fill(jax.device_put(shared))

    def split(batch: Any) -> tuple[Skeleton, list[Any]]:
        skeleton, arrays = Skeleton.split((batch if isinstance(batch, tuple) else (batch,), kwargs))
        # A loader may fill the same NumPy array again.
        return skeleton, [jnp.array(each) if isinstance(each, np.ndarray) else each for each in arrays]

    batches = []
    for number, (exact, lossy) in enumerate(pairs):
        skeleton, arrays = split(exact)
        own = arrays[: len(arrays) - len(shared)]
        name = batch_name("compress", number, own)
        if any(isinstance(each, jax.ShapeDtypeStruct | jax.core.Tracer) for each in arrays):
            raise ValueError(f"{name} has no values. Pass real inputs, outside jit.")
        sizes = [each.size for each in own if each.ndim]
        if any(sizes) or not sizes:
            batches.append(Batch(name, skeleton, arrays, arrays if lossy is exact else split(lossy)[1]))
    if not batches:
        raise ValueError(
            "compress: calibration is empty, or holds only empty arrays. Pass at least 2 batches of typical "
            "inputs; a generator can be read only once."
        )
    if len(batches) == 1:
        raise ValueError(
            "compress: calibration has 1 batch, but needs at least 2, since some are held back to check the "
            "fit. Split it, as with np.array_split(array, 8), or pass moments=calibrate(...) instead."
        )
    return batches


class Layers:
    """The weights that the streams read, on the device only from their first use until `forget`."""

    def __init__(self, weights: Weights, jobs: Mapping[str, Job]) -> None:
        self._arrays, self._jobs = dict(zip(weights.paths, weights.values, strict=True)), jobs
        self._kept: dict[Any, Any] = {}

    def forget(self) -> None:
        self._kept.clear()

    def get(self, source: Value | Place, is_lossy: bool) -> Any:
        """A constant, or a layer. One that is not packed yet is the same object for both streams."""
        job = None if isinstance(source, Value) else self._jobs.get(source[0])
        key = source, is_lossy and job is not None and (job.is_packed or source[1] in job.packed)  # type: ignore[index]
        if key not in self._kept:
            self._kept[key] = self._load(*key)
        return self._kept[key]

    def _load(self, source: Value | Place, is_packed: bool) -> Any:
        if isinstance(source, Value):
            return jnp.asarray(source.constant, source.aval.dtype)
        path, index = source
        array = self._arrays[path]
        if not is_packed:
            return jnp.asarray(array[index] if index else array)
        job = self._jobs[path]
        if index in job.packed:
            return restore(job.packed[index])
        return restore(job.pack())[index] if index else job.pack()


class Route:
    """The stages of one trace."""

    def __init__(
        self,
        program: Program,
        weights: Weights,
        jobs: Mapping[str, Job],
        has_result: bool,
        compiled: Compiled,
    ) -> None:
        body, count = program.body, len(weights.values)
        self.program, self.arguments = program, [value for value in body.inputs[count:] if value]
        self.parameters = {
            value: (path, ()) for value, path in zip(body.inputs, weights.paths, strict=False) if value
        }
        self.stages = plan_stages(body, jobs, self.arguments, body.outputs if has_result else [])
        self.pieces = [Piece(stage, compiled) for stage in self.stages]
        self.positions = {stage.places: position for position, stage in enumerate(self.stages)}


class Traveller:
    """A batch on its route. It holds only the values that are still to be read."""

    def __init__(self, batch: Batch, route: Route, layers: Layers) -> None:
        self.name, self.route, self._layers = batch.name, route, layers
        self._envs = [dict(zip(route.arguments, each, strict=True)) for each in (batch.exact, batch.lossy)]
        self.position, self._arrived = 0, 0  # the stage that it is bound for, and how many it has run

    @property
    def stage(self) -> Stage:
        return self.route.stages[self.position]

    def _get(self, source: Any, is_lossy: bool) -> Any:
        env = self._envs[is_lossy]
        if source in env:
            return env[source]
        return self._layers.get(self.route.parameters.get(source, source), is_lossy)

    def arrive(self) -> None:
        """Runs all up to the end of its stage."""
        for at in range(self._arrived, self.position + 1):
            piece, live = self.route.pieces[at], self.route.stages[at].live
            exact, lossy = ([self._get(each, stream) for each in piece.sources] for stream in (False, True))
            first = piece.function(exact) if piece.results else []
            is_same = all(a is b for a, b in zip(exact, lossy, strict=True)) or not first
            second = first if is_same else piece.function(lossy)
            for env, results in zip(self._envs, (first, second), strict=True):
                env.update(zip(piece.results, results, strict=True))
                for value in env.keys() - live:
                    del env[value]
        self._arrived = self.position + 1

    def read(self, operand: Operand, is_lossy: bool) -> Any:
        if isinstance(operand, Value):
            return self._get(operand, is_lossy)
        env: Env = {value: self._get(value, is_lossy) for value in operand.computed_indices}
        return read(operand, env | {operand.weight: self._get((operand.path, ()), is_lossy)})

    def results(self) -> tuple[Any, Any]:
        """What the function returns in the exact stream, and in the lossy one."""
        self.position = len(self.route.stages) - 1
        self.arrive()
        program = self.route.program
        exact, lossy = (
            [self.read(each, stream) for each in program.body.outputs] for stream in (False, True)
        )
        self._envs = []
        return program.result.fill(exact), program.result.fill(lossy)

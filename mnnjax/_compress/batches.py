"""Reads and checks the batches that a user passes, and runs a function on them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._ops.resource import is_resource
from mnnjax._params.skeleton import Skeleton, is_array
from mnnjax._params.weights import Weights

Arguments = tuple[Any, ...]
Metric = Callable[[Callable[..., Any], Any], Any]


def check_batches(op: str, batches: Iterable[Any]) -> list[Arguments]:
    """Reads the batches once, as `calibrate` does: what is not a tuple is the only argument."""
    if is_array(batches):
        raise TypeError(f"{op}: batches is an array, but must be a list of batches. Pass [array] for one.")
    checked = [as_arguments(batch) for batch in batches]
    if not checked:
        raise ValueError(f"{op}: batches is empty. Pass at least one; a generator can be read only once.")
    return checked


def total_nbytes(op: str, params: Any) -> int:
    """Returns the size of every array and resource, a tied one counted once."""
    values = Weights.of(op, params).values
    return sum(value.nbytes if is_resource(value) else value.size * value.dtype.itemsize for value in values)


def only_output(result: Any) -> Any:
    """An imported model gives its outputs by name, even if it has just one."""
    return next(iter(result.values())) if isinstance(result, dict) and len(result) == 1 else result


class StaticJit:
    """A jitted function for which, as in `compress`, all that is not an array is static."""

    def __init__(self, function: Callable[..., Any], kwargs: Mapping[str, Any] | None = None) -> None:
        self._function, self._kwargs = function, dict(kwargs or {})
        self._jitted: list[tuple[Skeleton, Any]] = []  # static values need not be hashable

    def _call(self, skeleton: Skeleton, arrays: list[Any]) -> Any:
        args, kwargs = skeleton.fill(arrays)
        return only_output(self._function(*args, **kwargs))

    def bind(self, *args: Any) -> Callable[[], Any]:
        """Returns the call with its arguments on the device already, for timing."""
        skeleton, arrays = Skeleton.split((args, self._kwargs))
        jitted = next((jitted for known, jitted in self._jitted if known.matches(skeleton)), None)
        if jitted is None:
            jitted = jax.jit(functools.partial(self._call, skeleton))
            self._jitted.append((skeleton, jitted))
        return functools.partial(
            jitted, [jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in arrays]
        )

    def __call__(self, *args: Any) -> Any:
        return self.bind(*args)()


def as_arguments(batch: Any) -> Arguments:
    return batch if isinstance(batch, tuple) else (batch,)


def batch_name(op: str, number: int, batch: Any) -> str:
    shapes = [f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(batch) if is_array(leaf)]
    return f"{op}: batch {number} ({', '.join(shapes) or 'no array'})"


@contextlib.contextmanager
def fitting(name: str) -> Iterator[None]:
    """Blames the named batch for what tracing the function raises."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"{name} does not fit the function. A batch is a tuple of the arguments after the parameters, "
            f"with NumPy or JAX arrays. {type(error).__name__}: {error}"
        ) from error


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
        own_types, other_types = (list(map(jax.typeof, batch.lossy)) for batch in (self, other))
        return self.skeleton.matches(other.skeleton) and own_types == other_types


def read_calibration(calibration: Any, kwargs: Mapping[str, Any] | None) -> list[Batch]:
    """Reads the batches once, and leaves out those of empty arrays."""
    if not isinstance(calibration, Iterable) or is_array(calibration):
        raise TypeError(
            f"compress: calibration is {'an array' if is_array(calibration) else repr(calibration)}, but "
            "must be a list of batches. Split an array with np.array_split(array, 8)."
        )
    if isinstance(calibration, Mapping | str | bytes):
        raise TypeError(
            f"compress: calibration is a {type(calibration).__name__}, but must be a list of batches, each "
            "a tuple of the function's arguments. The result of calibrate goes in moments=."
        )
    keywords, shared = Skeleton.split(dict(kwargs or {}))
    kwargs = keywords.fill(jax.device_put(shared))
    batches = []
    for number, batch in enumerate(calibration):
        name = batch_name("compress", number, batch)
        skeleton, arrays = Skeleton.split((as_arguments(batch), kwargs))
        if any(isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer) for array in arrays):
            raise ValueError(f"{name} has no values. Pass real inputs, outside jit.")
        sizes = [array.size for array in arrays[: len(arrays) - len(shared)] if array.ndim]
        if any(sizes) or not sizes:
            # They are copied, since a loader may fill the same NumPy array again.
            arrays = [jnp.array(array) if isinstance(array, np.ndarray) else array for array in arrays]
            batches.append(Batch(name, skeleton, arrays, arrays))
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


def has_data(arrays: Sequence[Any]) -> bool:
    """Whether arguments hold data. Zeros, ones and shapes only say how the function is called."""
    if any(isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer) for array in arrays):
        return False
    largest = max(arrays, key=lambda array: array.size, default=None)
    return any(
        array.size > 1 and bool((array != array.ravel()[0]).any())
        for array in arrays
        if array is largest
        or jnp.issubdtype(array.dtype, np.integer)  # Tokens may come with a large, empty cache.
    )

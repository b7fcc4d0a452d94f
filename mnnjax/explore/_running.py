"""Runs a user's function over batches, compiled and checked."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from mnnjax._jaxpr.jaxprs import Skeleton, is_array
from mnnjax._ops.resource import is_resource
from mnnjax._params.weights import Weights

Batch = tuple[Any, ...]
Metric = Callable[[Callable[..., Any], Any], Any]


def check_batches(op: str, batches: Iterable[Any]) -> list[Batch]:
    """Reads the batches once, as `calibrate` does: what is not a tuple is the only argument."""
    if is_array(batches):
        raise TypeError(f"{op}: batches is an array, but must be a list of batches. Pass [array] for one.")
    checked = [batch if isinstance(batch, tuple) else (batch,) for batch in batches]
    if not checked:
        raise ValueError(f"{op}: batches is empty. Pass at least one; a generator can be read only once.")
    return checked


def total_nbytes(op: str, params: Any) -> int:
    """The size of every array and resource, a tied one counted once."""
    values = Weights.of(op, params).values
    return sum(value.nbytes if is_resource(value) else value.size * value.dtype.itemsize for value in values)


def only_output(result: Any) -> Any:
    """An imported model gives its outputs by name, even if it has just one."""
    return next(iter(result.values())) if isinstance(result, dict) and len(result) == 1 else result


class Compiled:
    """`jax.jit(function)` for which, as in `compress`, all that is not an array is static."""

    def __init__(self, function: Callable[..., Any], kwargs: Mapping[str, Any] | None = None) -> None:
        self._function, self._kwargs = function, dict(kwargs or {})
        self._jitted: list[tuple[Skeleton, Any]] = []  # static values need not be hashable

    def _call(self, skeleton: Skeleton, arrays: list[Any]) -> Any:
        args, kwargs = skeleton.fill(arrays)
        return only_output(self._function(*args, **kwargs))

    def bind(self, *args: Any) -> Callable[[], Any]:
        """The call with its arguments on the device already, for timing."""
        skeleton, arrays = Skeleton.split((args, self._kwargs))
        jitted = next((jitted for known, jitted in self._jitted if known.matches(skeleton)), None)
        if jitted is None:
            jitted = jax.jit(functools.partial(self._call, skeleton))
            self._jitted.append((skeleton, jitted))
        return functools.partial(
            jitted, [jax.device_put(each) if isinstance(each, np.ndarray) else each for each in arrays]
        )

    def __call__(self, *args: Any) -> Any:
        return self.bind(*args)()

"""What a format's reader finds in a graph: its inputs, its instructions, and the tensors that it stores."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mnnjax._formats.checked_file import CHUNK, Source, Tensor
from mnnjax._formats.contents import is_float
from mnnjax._formats.graph.instructions import Instruction
from opencl_ffi import pinned


class Stored(NamedTuple):
    """A constant of the file. A weight is read as a JAX array or a resource, and any other by NumPy."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Any] | None = None  # None if it cannot be a constant
    read_weight: Callable[[], Any] | None = None  # None if it cannot be a weight
    dtype: np.dtype = np.dtype("f4")  # The graph sees a weight as this type.

    @classmethod
    def of(cls, name: str, tensor: Tensor, float_type: Any = None) -> "Stored":
        """Single numbers stay constants, since `accelerate` recognises activations by them."""
        if not is_float(tensor.dtype):
            return cls(name, tensor.shape, tensor.read)
        dtype = np.dtype(float_type or tensor.dtype)
        read_weight = functools.partial(_array, tensor, dtype) if tensor.size > 1 else None
        return cls(name, tensor.shape, lambda: tensor.read().astype(dtype, copy=False), read_weight, dtype)


def _array(tensor: Tensor, dtype: Any) -> jax.Array:
    """Reads into the memory that JAX then uses, so that no weight is held twice."""
    array = pinned.allocate(tensor.shape, jax.dtypes.canonicalize_dtype(dtype))
    with np.errstate(all="ignore"):
        for index, chunk in enumerate(tensor.chunks()):
            array.reshape(-1)[index * CHUNK :][: chunk.size] = chunk
    return pinned.freeze(array)


class UniqueNames(collections.Counter[str]):
    """Counts how often each name is taken."""

    def fresh(self, name: str) -> str:
        """Takes the name or, if it is taken, one with a number behind it."""
        self[name] += 1
        while self[name] > 1:
            self[name := f"{name}#{self[name]}"] += 1
        return name


class OpenInput(NamedTuple):
    """An input's shape and type. An open size is None, and an open rank is `(...,)`."""

    shape: tuple[Any, ...]
    dtype: np.dtype


def declared_input(sizes: Sequence[int] | None, dtype: Any) -> OpenInput:
    """Both formats write an open size as a number below 1."""
    shape = (...,) if sizes is None else tuple(size if size > 0 else None for size in sizes)
    return OpenInput(shape, np.dtype(dtype))


class ImportedGraph(NamedTuple):
    """What a format's reader finds. Instructions are in order, and values are known by any hashable key."""

    inputs: dict[str, tuple[Hashable, OpenInput]]
    outputs: dict[str, Hashable]
    instructions: list[Instruction]
    stored: dict[Hashable, Stored]


def refuse_operators(source: Source, reasons: Iterable[str]) -> None:
    """Names all that keeps a file from running, each once."""
    if counts := collections.Counter(reasons):
        lines = [
            f"\n  {text} ({count} times)" if count > 1 else f"\n  {text}" for text, count in counts.items()
        ]
        raise source.error(
            "it has operators that import_model does not run. import_weights still reads its layers."
            + "".join(sorted(lines)[:200])
        )

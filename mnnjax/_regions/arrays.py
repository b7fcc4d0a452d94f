"""The values of a region while it is planned: formulas for an element, which may just read memory."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mnnjax._regions.code import Code, number
from opencl_ffi import Constant

Shape = tuple[int, ...]
Element = Callable[[Code, str], str]  # the variable that holds the element at a position


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    """Device memory that has no slot yet."""

    nbytes: int


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    shape: Shape
    dtype: str
    element: Element
    reads: frozenset[Any] = frozenset()  # the places that the formula loads from
    cost: int = 1  # its steps
    place: Any = None  # where it lies whole and in order, if it does: `Memory`, or an argument of a launch

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    def at(self, code: Code, coordinates: Sequence[str]) -> str:
        return self.element(code, code.position(coordinates, self.shape))

    def reshape(self, shape: Sequence[int]) -> "Array":
        return dataclasses.replace(self, shape=tuple(shape))


@dataclasses.dataclass(frozen=True)
class Reduction:
    """Each element combines `count` terms. `term` takes the element's position and the term's."""

    shape: Shape
    dtype: str
    count: int
    term: Callable[[Code, str, str], str]
    combine: Callable[[str, str], str]
    start: str
    is_contiguous: bool  # whether neighbouring terms lie side by side, rather than neighbouring elements


@dataclasses.dataclass(frozen=True)
class Update:
    """`target`, with `values` written into it. `where` gives a value's position, and whether it has one."""

    target: Array
    values: Array
    indices: Sequence[Array]  # which `where` reads
    where: Callable[[Code, str], tuple[str, str]]


def formula(shape: Sequence[int], dtype: Any, element: Element, *operands: Array) -> Array:
    reads = frozenset().union(*(each.reads for each in operands))
    return Array(tuple(shape), np.dtype(dtype).name, element, reads, 1 + sum(each.cost for each in operands))


def stored(shape: Sequence[int], dtype: Any, place: Any) -> Array:
    name = np.dtype(dtype).name
    return Array(
        tuple(shape), name, lambda code, at: code.load(place, name, at), frozenset([place]), 1, place
    )


def allocated(shape: Sequence[int], dtype: Any) -> Array:
    return stored(shape, dtype, Memory(math.prod(shape) * np.dtype(dtype).itemsize))


def constant(value: Any, dtype: Any) -> Array:
    """An int32 number is an argument, so that the layers of a stack share their builds."""
    array = np.asarray(value, dtype)
    whole = stored(array.shape, dtype, Constant(array.tobytes()))
    if array.size > 1:
        return whole

    def element(code: Code, at: str) -> str:
        if whole.dtype == "int32":
            return code.argument(whole, np.int32(array.item()))
        return number(array.item(), whole.dtype)

    return dataclasses.replace(whole, element=element, reads=frozenset())

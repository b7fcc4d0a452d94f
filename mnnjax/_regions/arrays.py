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
    """A formula may use the totals of reductions that are `pending`, which its kernel then computes first.
    They all have one total for each of its *rows*, stretches of equal length, and a row uses only its own.
    """

    shape: Shape
    dtype: str
    element: Element
    reads: frozenset[Any] = frozenset()  # the places that the formula loads from
    cost: int = 1  # its steps
    place: Any = None  # where it lies whole and in order, if it does: `Memory`, or an argument of a launch
    reductions: tuple["Reduction", ...] = ()  # each after those that it uses

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def pending(self) -> tuple["Reduction", ...]:
        return tuple(job for job in self.reductions if not job.has_run)

    @property
    def whole_cost(self) -> int:
        return self.cost + sum(x.cost for job in self.pending for x in job.operands)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    def at(self, code: Code, coordinates: Sequence[str]) -> str:
        return self.element(code, code.position(coordinates, self.shape))

    def reshape(self, shape: Sequence[int]) -> "Array":
        return dataclasses.replace(self, shape=tuple(shape))


@dataclasses.dataclass(eq=False)
class Reduction:
    """Each element, a *total*, combines `count` terms. `term` takes the element's position and the term's.

    It runs in the first kernel that needs it. Later ones read its totals from `kept`, so all see the same.
    """

    shape: Shape
    dtype: str
    count: int
    term: Callable[[Code, str, str], str]
    operands: Sequence[Array]  # which `term` reads
    combine: Callable[[str, str], str]
    start: str
    is_contiguous: bool  # whether neighbouring terms lie side by side, rather than neighbouring elements

    def __post_init__(self) -> None:
        self.has_run, self.kept = False, allocated(self.shape, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def as_array(self) -> Array:
        def element(code: Code, at: str) -> str:
            return code.totals.get(self) or self.kept.element(code, at)

        own = formula(self.shape, self.dtype, element, self.kept, *self.operands)
        return dataclasses.replace(own, cost=1, reductions=(*own.reductions, self))


@dataclasses.dataclass(frozen=True)
class Update:
    """`target`, with `values` written into it. `where` gives a value's position, and whether it has one."""

    target: Array
    values: Array
    indices: Sequence[Array] = ()  # which `where` reads
    where: Callable[[Code, str], tuple[str, str]] = lambda code, at: (at, "1")
    reductions: tuple[Reduction, ...] = ()  # that run first, in the same kernel

    @property
    def reads(self) -> frozenset[Any]:
        return self.values.reads.union(*(each.reads for each in self.indices))


def pending_in(arrays: Sequence[Array]) -> tuple[Reduction, ...]:
    return tuple(dict.fromkeys(job for each in arrays for job in each.pending))


def formula(shape: Sequence[int], dtype: Any, element: Element, *operands: Array) -> Array:
    reads = frozenset().union(*(each.reads for each in operands))
    cost, jobs = 1 + sum(each.cost for each in operands), pending_in(operands)
    return Array(tuple(shape), np.dtype(dtype).name, element, reads, cost, reductions=jobs)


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

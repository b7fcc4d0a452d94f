"""The values of a region while it is planned: formulas for an element, which may just read memory."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mnnjax._regions.codegen.code import Code, number
from opencl_ffi import Constant

Shape = tuple[int, ...]
Element = Callable[[Code, str], str]  # the variable that holds the element at a position


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    """This is device memory that has no slot yet."""

    nbytes: int


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """An array is a formula for one element. That of an array in memory just loads it.

    A formula may use the totals of reductions that are `pending`, which its kernel then computes first.
    They all have one total for each of its *rows*, stretches of equal length, and a row uses only its own.

    Attributes:
        reads: The places that the formula loads from.
        cost: The number of its steps.
        place: Where the array lies whole and in order, if it does: `Memory`, or an argument of a launch.
        reductions: Those whose totals it uses, each after the ones that it uses itself.
    """

    shape: Shape
    dtype: str
    element: Element
    reads: frozenset[Any] = frozenset()
    cost: int = 1
    place: Any = None
    reductions: tuple["Reduction", ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def pending(self) -> tuple["Reduction", ...]:
        return tuple(reduction for reduction in self.reductions if not reduction.has_run)

    @property
    def whole_cost(self) -> int:
        return self.cost + sum(x.cost for reduction in self.pending for x in reduction.operands)

    def at(self, code: Code, coordinates: Sequence[str]) -> str:
        return self.element(code, code.position(coordinates, self.shape))

    def reshape(self, shape: Sequence[int]) -> "Array":
        return dataclasses.replace(self, shape=tuple(shape))


@dataclasses.dataclass(eq=False)
class Reduction:
    """Each element, a *total*, combines `count` terms. `term` takes the element's position and the term's.

    It runs in the first kernel that needs it. Later ones read its totals from `kept`, so all see the same.
    """

    name: str  # This element-wise primitive combines two terms.
    shape: Shape
    dtype: str
    count: int
    term: Callable[[Code, str, str], str]
    operands: Sequence[Array]  # which `term` reads
    is_contiguous: bool = False  # whether neighbouring terms lie side by side, not neighbouring totals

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
    """This writes `values` into `target`. `where` gives a value's position, and whether it has one."""

    target: Array
    values: Array
    indices: Sequence[Array] = ()  # which `where` reads
    where: Callable[[Code, str], tuple[str, str]] = lambda code, at: (at, "1")
    reductions: tuple[Reduction, ...] = ()  # that run first, in the same kernel

    @property
    def reads(self) -> frozenset[Any]:
        return self.values.reads.union(*(index.reads for index in self.indices))


def pending_in(arrays: Sequence[Array]) -> tuple[Reduction, ...]:
    return tuple(dict.fromkeys(reduction for array in arrays for reduction in array.pending))


def formula(shape: Sequence[int], dtype: Any, element: Element, *operands: Array) -> Array:
    """Makes an array whose `element` takes one step beyond those of its operands."""
    reads, cost = frozenset().union(*(x.reads for x in operands)), 1 + sum(x.cost for x in operands)
    return Array(tuple(shape), np.dtype(dtype).name, element, reads, cost, reductions=pending_in(operands))


def stored(shape: Sequence[int], dtype: Any, place: Any) -> Array:
    name, reads = np.dtype(dtype).name, frozenset([place])
    return Array(tuple(shape), name, lambda code, at: code.load(place, name, at), reads, place=place)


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

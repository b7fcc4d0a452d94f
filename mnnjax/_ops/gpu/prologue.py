"""Operands that a kernel computes for itself, which spares the launch that would have written them.

A candidate names such operands in `computes`. Its planner may then find one of these classes among its
buffers, in place of memory. Each gives a group of arguments, with macros whose statements call the kernel's
own `KEEP(at, value)` for the element at a position in row-major order.
"""

import abc
import dataclasses
from typing import Any

from mnnjax._ops.kernel_source import Group

GATE = "gate"


class Formula(abc.ABC):
    """An array that lies in no memory. For the operand `x`, the macros have these names."""

    @abc.abstractmethod
    def whole(self, name: str, items: int, room: int) -> Group:
        """COMPUTE_X has all `items` of a work-group compute the whole array together.

        It reads its small sources from local memory, up to `room` bytes of them, in X_SOURCE_UNITS units of
        16 bytes. FOR_EACH_SOURCE_OF_X(f) calls f(type, name, first unit, units) for each, which must declare
        the pointer `name`, and copy there from the argument `name_global`.
        """

    @abc.abstractmethod
    def element(self, name: str) -> Group:
        """X_ELEMENT has one item compute the element at the position in the variable `at`."""


@dataclasses.dataclass(frozen=True)
class UpdatedCache:
    """A cache whose entry for one key has yet to be written, by the kernel that then reads it.

    Attributes:
        place: Where the kernel reads the cache.
        update: For the operand `key`, it has the macro UPDATE_KEY. That writes the element `at` of the entry,
            if the kernel's `IS_OWN(position)` holds for its position in the cache.
    """

    place: Any
    update: Group


@dataclasses.dataclass(frozen=True)
class GatedResult:
    """The result of two merged products, of which only an element-wise combination is written.

    A candidate that can do this has `GATE` among its `computes`.

    Attributes:
        place: Where that goes. It has half the result's channels.
        gate: Its macro COMPUTE_GATE declares the float `gate`, from `first_half` and `second_half`.
    """

    place: Any
    gate: Group

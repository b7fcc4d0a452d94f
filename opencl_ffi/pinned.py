"""Host memory whose contents cannot change, so that a device may keep a copy of it.

A pinned array is a `jax.Array` over memory that this module allocated and that nobody else can
write. XLA does not own that memory, so donating the array copies it rather than overwriting it.
The address range therefore names the same bytes until the memory is freed, and its record goes
just before that.
"""

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

__all__ = ["allocate", "allocation_at", "freeze", "pinned_copy"]

_ALIGNMENT = 128  # XLA adopts memory without a copy from 64 up; OpenCL prefers 128
_PAGE = 4096  # for large arrays, which an integrated GPU can then read where they lie


@dataclasses.dataclass(eq=False)
class Allocation:
    """The record of one pinned array. It lives exactly as long as the memory does."""

    nbytes: int


_allocations: dict[int, Allocation] = {}


def allocate(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Returns aligned zeros, to be filled and then handed to `freeze`."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    alignment = _PAGE if nbytes >= 16 * _PAGE else _ALIGNMENT
    memory = np.zeros(nbytes + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + nbytes].view(dtype).reshape(shape)


def freeze(array: np.ndarray) -> jax.Array:
    """Pins an array from `allocate` without copying it. The caller must not write to it again."""
    array.flags.writeable = False
    address = array.ctypes.data
    _allocations[address] = Allocation(array.nbytes)
    weakref.finalize(array.base, _allocations.pop, address, None)
    with jax.ensure_compile_time_eval():
        return jax.device_put(array, may_alias=True)


def pinned_copy(array: Any) -> jax.Array:
    """Returns a pinned array with the contents of `array`."""
    source = np.asarray(array)
    copy = allocate(source.shape, source.dtype)
    copy[...] = source
    return freeze(copy)


def allocation_at(address: int) -> Allocation | None:
    """Returns the record of the pinned array that starts at `address`, if there is one."""
    return _allocations.get(address)

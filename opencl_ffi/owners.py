"""Which operands a device may keep from call to call.

An operand stays on the device only if it has an *owner*: an object that exists just as long as the
operand's bytes are certain to be the same. That is the record of a pinned array, or the `Contents` of a
constant of the calling executable or of a compared operand. Everything else is uploaded on each call.
"""

import hashlib
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from opencl_ffi.pinned import allocation_at


class Contents:
    """Stands for the bytes of a constant, as an `Allocation` stands for those of a pinned array."""

    copy: bytearray | None = None  # for an operand that is compared on each call


_contents: weakref.WeakValueDictionary[bytes, Contents] = weakref.WeakValueDictionary()


def _contents_of(array: np.ndarray) -> Contents:
    """One object for all constants with these bytes, so that executables share their device copy."""
    return _contents.setdefault(hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest(), Contents())


def _compared_contents(array: np.ndarray, earlier: Contents | None) -> Contents:
    """Reuses `earlier` if it stands for the same bytes. Comparing them is much quicker than hashing them."""
    data = array.reshape(-1).view(np.uint8).data
    if earlier is not None and earlier.copy == data:
        return earlier
    contents = _contents_of(array)
    contents.copy = contents.copy or bytearray(data)
    return contents


class Owners:
    """Finds the owners of one plan's operands. `constant` and `compared` are those of `opencl_ffi.call`."""

    def __init__(self, constant: Mapping[int, Callable[[], bool]], compared: Collection[int]) -> None:
        self.unasked = dict(constant)
        self._constants: dict[int, Contents] = {}
        self._compared: dict[int, Contents | None] = dict.fromkeys(compared)

    def ask(self, operands: Sequence[np.ndarray]) -> None:
        """Learns which operands are constants, which is known only once the executable runs."""
        while self.unasked:
            index, is_constant = self.unasked.popitem()
            if is_constant():
                self._constants[index] = _contents_of(operands[index])

    def owner(self, index: int, array: np.ndarray) -> Any:
        """Returns the operand's owner, or None if it has none."""
        allocation = allocation_at(array.ctypes.data)
        if allocation is not None and allocation.nbytes == array.nbytes:
            return allocation
        if index in self._compared and index not in self._constants:
            self._compared[index] = _compared_contents(array, self._compared[index])
            return self._compared[index]
        return self._constants.get(index)

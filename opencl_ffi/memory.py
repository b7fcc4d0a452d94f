"""What is kept in the memory of a device: weights while their owners live, and buffers for reuse."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from opencl_ffi.device import Device

_USABLE_SHARE = 0.9  # the driver, and perhaps a display, need the rest


class FullError(Exception):
    """The running call needs more than the device has."""


@dataclasses.dataclass(eq=False)
class KeptBuffer:
    value: Any  # a pyopencl buffer or image, which the driver frees when this is dropped
    nbytes: int
    last_call: int
    watchers: list[weakref.ref[Any]]  # They refer to the owners. A working buffer has none.


class DeviceMemory:
    """Buffers by key. When the device is full, those that were used longest ago go first.

    Callers hold the lock of the device's queue. An owner may die in any thread at any moment, so its
    entries are removed without a lock, and entries are only ever walked as a snapshot.
    """

    def __init__(self, device: Device) -> None:
        self.capacity = int(device.memory * _USABLE_SHARE)
        self._entries: dict[Hashable, KeptBuffer] = {}
        self._call = 0
        self.in_use: list[weakref.ref[KeptBuffer]] = []  # These are the latest call's buffers.

    def begin_call(self, reused: Sequence[KeptBuffer] = ()) -> None:
        """Lets the buffers of earlier calls be evicted, except those that this one has `reused`."""
        self._call += 1
        self.in_use = []
        for entry in reused:
            entry.last_call = self._call

    def find(self, key: Hashable, nbytes: int) -> Any:
        """The buffer under `key` if it holds at least `nbytes`, or None."""
        entry = self._entries.get(key)
        if entry is None or entry.nbytes < nbytes:
            return None
        entry.last_call = self._call
        self.in_use.append(weakref.ref(entry))
        return entry.value

    def add(self, key: Hashable, nbytes: int, create: Callable[[], Any], owners: Sequence[Any] = ()) -> Any:
        """Makes room for a buffer, creates it, and keeps it until it is evicted or an owner dies."""
        self._entries.pop(key, None)
        entries = self._entries.copy()
        excess = sum(entry.nbytes for entry in entries.values()) + nbytes - self.capacity
        for old_key in sorted(entries, key=lambda each: entries[each].last_call) if excess > 0 else ():
            if excess > 0 and entries[old_key].last_call < self._call:
                excess -= entries.pop(old_key).nbytes
                self._entries.pop(old_key, None)
        if excess > 0:
            raise FullError(f"{excess:,} bytes too few")
        watchers = [weakref.ref(owner, lambda _: self._entries.pop(key, None)) for owner in owners]
        self._entries[key] = entry = KeptBuffer(create(), nbytes, self._call, watchers)
        self.in_use.append(weakref.ref(entry))
        return entry.value

    def part(self, key: Hashable, offset: int, nbytes: int, user: object) -> Any:
        """Some bytes of the buffer under `key`, for as long as that is kept and `user` lives."""
        whole = self._entries[key]
        buffer, own_key = whole.value, (id(whole), id(user), offset, nbytes)
        found = self.find(own_key, 0)
        return found or self.add(own_key, 0, lambda: buffer.get_sub_region(offset, nbytes), [whole, user])

    def clear(self) -> None:
        self._entries.clear()

    def resident_bytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries.copy().values() if entry.watchers)


_memories: dict[Device, DeviceMemory] = {}


def memory_of(device: Device) -> DeviceMemory:
    return _memories.setdefault(device, DeviceMemory(device))

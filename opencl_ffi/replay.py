"""Repeats a call whose kernels still have their arguments.

Looking up weights takes as long as a small kernel. So once two calls in a row have had the same ones,
the next launches at once, checks while the device works, and drops its result if they have changed.
That saves more than a tenth of a one-row call.
"""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from opencl_ffi import driver, stopwatch
from opencl_ffi.counters import count
from opencl_ffi.memory import DeviceMemory, KeptBuffer
from opencl_ffi.owners import Owners
from opencl_ffi.queue import Queue
from opencl_ffi.sequence import Download, ReadySequence, as_bytes


@dataclasses.dataclass
class Replay:
    """What is needed to repeat a call. It keeps no buffer and no owner alive."""

    queue: Queue
    sequence: ReadySequence
    memory: DeviceMemory
    owners: Owners
    entries: list[weakref.ref[KeptBuffer]]
    outputs: list[int]  # positions in `entries`
    uploads: list[tuple[int, slice, int]]  # an operand, its bytes, and the position of their buffer
    earlier_owners: list[weakref.ref[Any] | None]

    def _has_same_owners(self, operands: Sequence[np.ndarray]) -> bool:
        owners = [self.owners.owner(index, array) for index, array in enumerate(operands)]
        pairs = zip(owners, self.earlier_owners, strict=True)
        return all((owner and weakref.ref(owner)) is ref for owner, ref in pairs)

    def run(self, results: Sequence[np.ndarray], operands: Sequence[np.ndarray]) -> bool:
        """Repeats the call, and says whether `results` are valid. If not, an ordinary call must follow."""
        entries: list[Any] = [ref() for ref in self.entries]
        checks_first = self.sequence.has_loop  # On the wrong weights, a loop might never end.
        if None in entries or stopwatch.running or (checks_first and not self._has_same_owners(operands)):
            return False
        write, queue = driver.pyopencl()._cl._enqueue_write_buffer, self.queue
        events = [
            write(queue.commands, entries[at].value, as_bytes(operands[index])[span], is_blocking=False)
            for index, span, at in self.uploads
        ]
        events += self.sequence.enqueue(queue.commands)
        download = Download(queue, [entries[at].value for at in self.outputs], results)
        self.memory.begin_call(entries)
        is_same = checks_first or self._has_same_owners(operands)
        if is_same:  # otherwise the ordinary call that follows counts this work
            count("launches", self.sequence.launch_count)
            count("uploaded_bytes", sum(span.stop - span.start for _, span, _ in self.uploads))
        download.finish()
        return is_same

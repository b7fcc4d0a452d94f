"""A plan's launches and loops, ready to be enqueued on a device that has its own memory."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opencl_ffi import driver
from opencl_ffi.counters import count
from opencl_ffi.plan import Launch, Loop
from opencl_ffi.queue import Queue, ReadyLaunch

_LANDING_BYTES = 1 << 20


class ReadySequence:
    """Kernels keep their arguments, so each launch has a kernel of its own, and a loop sets none again."""

    def __init__(self, queue: Queue, launches: Sequence[Launch | Loop]) -> None:
        self._items = [
            ReadyLoop(queue, item) if isinstance(item, Loop) else ReadyLaunch(queue, item, {})
            for item in launches
        ]
        self.launch_count = sum(isinstance(item, Launch) for item in launches)  # a loop counts its own
        self.has_loop = self.launch_count < len(launches)

    def walk(self) -> Iterator["ReadyLaunch | ReadyLoop"]:
        for item in self._items:
            yield item
            if isinstance(item, ReadyLoop):
                yield from item.body.walk()

    def enqueue(self, commands: Any) -> list[Any]:
        """Enqueues everything, and returns the events of the first and the last launch outside loops."""
        events, done = [], 0
        for item in self._items:
            if isinstance(item, ReadyLoop):
                item.enqueue(commands)
            elif (done := done + 1) in (1, self.launch_count):
                events.append(item.enqueue(commands))
            else:
                item.enqueue_without_event(commands)
        return events


class ReadyLoop:
    """A loop with the methods of a `ReadyLaunch`. Its only argument is the condition."""

    def __init__(self, queue: Queue, loop: Loop) -> None:
        self.body, self._count = ReadySequence(queue, loop.launches), loop.count
        self.per_call: list[tuple[int, Any]] = [(0, loop.condition)] if loop.condition else []
        self._condition: Any = None

    def set_arg(self, position: int, buffer: Any) -> None:
        self._condition = buffer

    def _goes_on(self, commands: Any, done: int) -> bool:
        if not self.per_call:
            return done < self._count
        flag = np.empty(1, np.uint8)
        driver.pyopencl().enqueue_copy(commands, flag, self._condition)
        return bool(flag[0])

    def enqueue(self, commands: Any) -> None:
        done, earlier = 0, None
        while self._goes_on(commands, done):
            events = self.body.enqueue(commands)
            count("launches", self.body.launch_count)
            commands.flush()
            if earlier is not None:  # the host stays a step ahead, so the queue does not grow with the count
                earlier.wait()
            done, earlier = done + 1, events[-1] if events else None


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


@functools.cache
def _landing(queue: Queue) -> np.ndarray:
    """Host memory that the device writes directly. A small result is back sooner through this."""
    cl = driver.pyopencl()
    buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, _LANDING_BYTES)
    access = cl.map_flags.READ | cl.map_flags.WRITE
    return cl.enqueue_map_buffer(queue.commands, buffer, access, 0, (_LANDING_BYTES,), np.uint8)[0]


class Download:
    """Starts to read results back, once what is enqueued has run."""

    def __init__(self, queue: Queue, buffers: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        read, used = driver.pyopencl()._cl._enqueue_read_buffer, 0
        self._events, self._landed = [], []
        for buffer, result in zip(buffers, results, strict=True):
            target = as_bytes(result)
            # A driver copies nothing when a buffer is read into the very memory that it wraps.
            if buffer.hostbuf is None and used + result.nbytes <= _LANDING_BYTES:
                self._landed.append((target, _landing(queue)[used : used + result.nbytes]))
                target, used = self._landed[-1][1], used + result.nbytes
            self._events.append(read(queue.commands, buffer, target, is_blocking=False))
        queue.commands.flush()

    def finish(self) -> None:
        for event in self._events:
            event.wait()
        for result, landed in self._landed:
            result[:] = landed

"""Times kernels by the device's own clock, without the transfers and the host around them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opencl_ffi import driver
from opencl_ffi.plan import Program
from opencl_ffi.queue import Queue

_SWEEP = Program("""
kernel void sweep(global uint4* data, uint count) {
  uint4 seen = 0;
  for (size_t i = get_global_id(0); i < count; i += get_global_size(0)) seen |= data[i];
  if (seen.x | seen.y | seen.z | seen.w) data[0] = seen;  // never, but the compiler cannot know
}
""")


def sweeper(queue: Queue, nbytes: int) -> Callable[[Any], Any]:
    """A function that enqueues a read of `nbytes` on a command queue, which empties smaller caches."""
    cl = driver.pyopencl()
    kernel = cl.Kernel(queue.build(_SWEEP), "sweep")
    zeros = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, nbytes)
    cl.enqueue_fill_buffer(queue.commands, zeros, np.uint32(0), 0, nbytes).wait()
    group = min(256, queue.handle.max_work_group_size)
    groups = queue.handle.max_compute_units * 64

    def sweep(commands: Any) -> Any:
        kernel.set_args(zeros, np.uint32(nbytes // 16))
        return cl.enqueue_nd_range_kernel(commands, kernel, (groups * group,), (group,))

    return sweep


@functools.cache
def timed_commands(queue: Queue) -> Any:
    cl = driver.pyopencl()
    return cl.CommandQueue(queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)


# While this is set, the uploading runner calls it after a run, with its queue and its launches.
running: Callable[[Queue, Callable[[Any], list[Any]]], None] | None = None


@contextlib.contextmanager
def device_times(repeats: int, before_each: Callable[[Any], Any]) -> Iterator[list[float]]:
    """Collects the times of the uploading calls that end within the block, in whichever thread.

    A time runs from the start of a call's first launch to the end of its last.

    Args:
        repeats: How often each call's launches are timed.
        before_each: Enqueues untimed work before each repeat, as the result of `sweeper` does.
    """
    global running
    seconds: list[float] = []

    def time(queue: Queue, enqueue: Callable[[Any], list[Any]]) -> None:
        commands, runs = timed_commands(queue), []
        for _ in range(repeats):
            before_each(commands)
            runs.append(enqueue(commands))
        commands.finish()
        seconds.extend((events[-1].profile.end - events[0].profile.start) * 1e-9 for events in runs)

    earlier, running = running, time
    try:
        yield seconds
    finally:
        running = earlier

"""What the machine is, and how fast it reads memory."""

import platform

import jax
import numpy as np

import opencl_ffi
from benchmarks.turns import warm_seconds
from opencl_ffi import Constant, Launch, Operand, Plan, Program, Result, pinned

_SOURCE = """
// Left to itself, LLVM would use half of each AVX-512 register.
#define FULL_WIDTH static __attribute__((noinline, min_vector_width(512)))

FULL_WIDTH void read_streams(global const uint16* x, global uint16* y, int count) {
  uint16 sum = 0;
  for (int i = 0; i < count; i++)
    for (int stream = 0; stream < STREAMS; stream++) {
      __builtin_prefetch((const void*)(size_t)(x + stream * count + i + AHEAD));
      sum += x[stream * count + i];
    }
  *y = sum;
}

// Each worker reads its share of x, as STREAMS runs side by side.
kernel void read(global const uint16* x, global uint16* y, global int* joined, int workers, int count) {
  const int worker = atomic_inc(joined) % workers;
  read_streams(x + (size_t)worker * count * STREAMS, y + worker, count);
}
"""


def _runner(x, count, streams, ahead):
    workers = opencl_ffi.current_device().compute_units
    program = Program(_SOURCE, ("-w", f"-DSTREAMS={streams}", f"-DAHEAD={ahead}"))
    arguments = (Operand(0), Result(), Constant(bytes(4)), np.int32(workers), np.int32(count))
    launch = Launch(program, "read", (workers,), (1,), arguments, anonymous=True)
    plan = Plan((launch,), jax.ShapeDtypeStruct((workers, 16), x.dtype))
    compiled = jax.jit(lambda x: opencl_ffi.call(plan, x))
    return lambda: compiled(x).block_until_ready()


def reader(nbytes):
    """The fastest of several ways to read `nbytes` with every core."""
    workers = opencl_ffi.current_device().compute_units
    memory = pinned.allocate((nbytes // 4,), np.uint32)
    memory[:] = 1
    x = pinned.freeze(memory)
    ways = [(streams, ahead) for streams in (1, 4) for ahead in (0, 32)]
    runs = [_runner(x, nbytes // (64 * workers * streams), streams, ahead) for streams, ahead in ways]
    return min(runs, key=warm_seconds)


def describe():
    device = opencl_ffi.current_device()
    nbytes = 512 << 20
    return {
        "device": str(device),
        "cores": device.compute_units,
        "vector_width": device.vector_width,
        "python": platform.python_version(),
        "read_gb_per_s": nbytes / warm_seconds(reader(nbytes), 1) / 1e9,
    }

"""The machine's ceilings: how fast it reads memory, and how fast it multiplies and adds."""

import platform

import jax
import numpy as np

import opencl_ffi
from opencl_ffi import Constant, Launch, Operand, Plan, Program, Result, pinned
from opencl_ffi.tuning import median_seconds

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

FULL_WIDTH void run_chains(global const float16* x, global float16* y, int count) {
  const float factor = x[0].s0, term = x[0].s1;
  float16 sum[CHAINS];
  _Pragma("unroll") for (int c = 0; c < CHAINS; c++) sum[c] = x[c];
  for (int i = 0; i < count; i++)
    _Pragma("unroll") for (int c = 0; c < CHAINS; c++) sum[c] = sum[c] * factor + term;
  _Pragma("unroll") for (int c = 1; c < CHAINS; c++) sum[0] += sum[c];
  *y = sum[0];
}

kernel void multiply_add(global const float16* x, global float16* y, global int* joined,
                         int workers, int count) {
  run_chains(x, y + atomic_inc(joined) % workers, count);
}
"""


def seconds_a_call(run, duration=0.2):
    """The median over `duration` seconds, after a call to warm up."""
    run()
    return median_seconds(run, duration)


def _runner(kernel, x, count, streams=1, ahead=0, chains=1):
    workers = opencl_ffi.current_device().compute_units
    program = Program(_SOURCE, ("-w", f"-DSTREAMS={streams}", f"-DAHEAD={ahead}", f"-DCHAINS={chains}"))
    arguments = (Operand(0), Result(), Constant(bytes(4)), np.int32(workers), np.int32(count))
    launch = Launch(program, kernel, (workers,), (1,), arguments, anonymous=True)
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
    runs = [_runner("read", x, nbytes // (64 * workers * streams), streams, ahead) for streams, ahead in ways]
    return min(runs, key=seconds_a_call)


def describe():
    device = opencl_ffi.current_device()
    chains, steps, nbytes = 12 if device.vector_width >= 16 else 6, 1_000_000, 512 << 20
    peak = _runner(
        "multiply_add", pinned.pinned_copy(np.full((chains, 16), 0.5, np.float32)), steps, chains=chains
    )
    return {
        "device": str(device),
        "cores": device.compute_units,
        "vector_width": device.vector_width,
        "python": platform.python_version(),
        "read_gb_per_s": nbytes / seconds_a_call(reader(nbytes), 1) / 1e9,
        "peak_gflop_per_s": 32 * chains * steps * device.compute_units / seconds_a_call(peak, 1) / 1e9,
    }

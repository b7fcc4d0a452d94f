"""Device time with a cold cache, by one method for OpenCL and for CUDA, and time from host to host."""

import functools
import statistics

import jax
import numpy as np
import torch

import opencl_ffi
from benchmarks.turns import warm_seconds
from opencl_ffi import Launch, Plan, Program, Result, stopwatch
from opencl_ffi.queue import queue_for

# Read before every repeat. It is many times any GPU's cache, and takes long enough that the timed launches
# are all queued before it ends. Writing it instead would leave dirty lines for the timed kernel to flush.
SWEEP_BYTES = 1 << 30


@functools.cache
def opencl_sweep():
    return stopwatch.sweeper(queue_for(opencl_ffi.current_device().handle), SWEEP_BYTES)


@functools.cache
def _cuda_zeros():
    return torch.zeros(SWEEP_BYTES // 4, device="cuda")


def opencl_seconds(run, repeats=15):
    """From the start of the first kernel of `run`'s op to the end of its last, by OpenCL's events."""
    with stopwatch.device_times(repeats, opencl_sweep()) as seconds:
        jax.block_until_ready(run())
    assert len(seconds) == repeats, "exactly one op must run on the device"
    return statistics.median(seconds)


def cuda_seconds(run, repeats=15):
    """Between CUDA events around `run`."""
    run()
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in pairs:
        _cuda_zeros().sum()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3


def host_seconds(run, duration=0.1):
    return warm_seconds(lambda: jax.block_until_ready(run()), duration, calls=3)


def read_bandwidth():
    """Bytes a second: the faster of an OpenCL kernel and PyTorch's sum, over the sweep's buffer."""
    commands = stopwatch.timed_commands(queue_for(opencl_ffi.current_device().handle))
    events = [opencl_sweep()(commands) for _ in range(15)]
    commands.finish()
    ours = statistics.median(event.profile.end - event.profile.start for event in events) / 1e9
    return SWEEP_BYTES / min(ours, cuda_seconds(_cuda_zeros().sum))


def floors():
    """What each clock shows for a kernel that writes one number."""
    program = Program("kernel void one(global float* y) { *y = 1; }")
    plan = Plan((Launch(program, "one", (1,), (1,), (Result(),)),), jax.ShapeDtypeStruct((1,), np.float32))
    compiled, x = jax.jit(lambda x: opencl_ffi.call(plan, x)), jax.numpy.ones(1)
    number = torch.zeros(1, device="cuda")
    return {
        "opencl": opencl_seconds(lambda: compiled(x)),
        "cuda": cuda_seconds(lambda: number.fill_(1)),
        "host": host_seconds(lambda: compiled(x)),
    }

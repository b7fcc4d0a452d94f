"""Times what JAX runs on a CUDA device, through JAX's profiler. The host's clock would show only dispatch."""

import itertools
import pathlib
import statistics
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opencl_ffi.bridge import call
from opencl_ffi.device import Device
from opencl_ffi.errors import DeviceError
from opencl_ffi.plan import Launch, Operand, Plan, Program, Result

_GAP_SECONDS = 1e-6  # between two kernels of a command buffer
_GROUP = 256
_SWEEP = Program("""
kernel void opencl_ffi_sweep(global const uint4* zeros, global uint* never) {
  const uint4 seen = zeros[get_global_id(0)];
  if (seen.x | seen.y | seen.z | seen.w) *never = 1;
}""")


def kernel_times(run: Callable[[], Any]) -> list[tuple[str, float]]:
    """The name and the seconds of each kernel that `run` starts, in order."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(run())
        profile = jax.profiler.ProfileData.from_file(str(next(pathlib.Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes if plane.name.startswith("/device:GPU") for line in plane.lines]
    events = [event for line in lines if line.name.startswith("Stream") for event in line.events]
    return [(event.name, event.duration_ns * 1e-9) for event in sorted(events, key=lambda e: e.start_ns)]


def _between_sweeps(kernels: Iterable[tuple[str, float]]) -> list[float]:
    stretches = itertools.groupby(kernels, lambda kernel: "opencl_ffi_sweep" in kernel[0])
    return [sum(seconds + _GAP_SECONDS for _, seconds in own) for is_sweep, own in stretches if not is_sweep]


def cold_clock(device: Device, sweep_bytes: int, repeats: int) -> Callable[[Callable[[], Any]], float]:
    """A function that gives a run's median time on the device, after a read of `sweep_bytes` each time."""
    items = sweep_bytes // (16 * _GROUP) * _GROUP
    launch = Launch(_SWEEP, "opencl_ffi_sweep", (items,), (_GROUP,), (Operand(0), Result()))
    plan, zeros = Plan((launch,), jax.ShapeDtypeStruct((1,), np.uint32)), jnp.zeros(4 * items, np.uint32)
    sweep = jax.jit(lambda zeros: call(plan, zeros, device=device))
    sweep(zeros).block_until_ready()

    def seconds(run: Callable[[], Any]) -> float:
        times = _between_sweeps(kernel_times(lambda: [(sweep(zeros), run()) for _ in range(repeats)]))
        if not times:
            raise DeviceError(f"JAX's profiler sees no kernels on {device}. Stop any other profiler.")
        return statistics.median(times)

    return seconds

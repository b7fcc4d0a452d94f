"""Times rival ways to compute one result, and remembers the winner in the user's cache folder."""

import hashlib
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from opencl_ffi import cache, cuda_clock, stopwatch
from opencl_ffi.device import Device
from opencl_ffi.errors import DeviceError
from opencl_ffi.queue import queue_for

# A machine's speed drifts within tens of milliseconds, so turns are short and many.
_SECONDS_A_TURN = 0.002
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 50
_SECONDS_A_RIVAL = 0.15  # after which no round beyond the fewest starts
_DEVICE_REPEATS = 3
_PROFILED_REPEATS = 15  # starting JAX's profiler is slow, so it times each rival in a single turn
_SWEEP_BYTES_A_UNIT = 2 << 20  # several times a compute unit's share of any cache
_NOISE = 0.03  # a rival must beat the first candidate by this much


def _file_name(device: Device, source: str, problem: str) -> str:
    identity = (device.name, device.driver, device.is_gpu, device.compute_units, source, problem)
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def recall(device: Device, source: str, problem: str) -> bytes | None:
    """The remembered winner's name, for this device, driver, kernel source and problem.

    The file may be damaged, so it counts only if it equals the name of a candidate.
    """
    try:
        return (cache.folder("tuned") / _file_name(device, source, problem)).read_bytes()
    except OSError:
        return None


def remember(device: Device, source: str, problem: str, winner: str) -> None:
    """One file a problem, replaced whole, so that processes that tune at once lose nothing."""
    folder = cache.folder("tuned")
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        file.write(winner.encode())
    os.replace(file.name, folder / _file_name(device, source, problem))


def median_seconds(run: Callable[[], Any], duration: float) -> float:
    """Repeats `run` for `duration` seconds, and at least once. It must wait for its own result."""
    times: list[float] = []
    deadline = time.perf_counter() + duration
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _seconds_a_call(run: Callable[[], Any]) -> float:
    jax.block_until_ready(run())  # the caches hold the last rival's data
    return median_seconds(lambda: jax.block_until_ready(run()), _SECONDS_A_TURN)


def _device_clock(device: Device) -> Callable[[Callable[[], Any]], float]:
    """Times the kernels alone, with a cold cache. Transfers would drown the differences."""
    nbytes = min(device.compute_units * _SWEEP_BYTES_A_UNIT, device.max_allocation, device.memory // 8)
    if device.runs_in_xla:
        return cuda_clock.cold_clock(device, nbytes, _PROFILED_REPEATS)
    sweep = stopwatch.sweeper(queue_for(device.handle), nbytes // 16 * 16)

    def seconds(run: Callable[[], Any]) -> float:
        with stopwatch.device_times(_DEVICE_REPEATS, sweep) as times:
            jax.block_until_ready(run())
        return statistics.median(times)

    return seconds


def race(
    runs: Mapping[str, Callable[[], Any]], is_correct: Callable[[Any], bool], device: Device | None = None
) -> dict[str, float]:
    """Seconds a call for each run, taking turns. One that fails or is wrong gets infinity, untimed.

    On a `device` with its own memory, these are the seconds that its kernels take.
    """
    clock = _seconds_a_call if device is None or device.shares_memory else _device_clock(device)
    times: dict[str, list[float]] = {}
    for name, run in runs.items():
        try:
            if is_correct(run()):
                times[name] = []
        except (DeviceError, jax.errors.JaxRuntimeError):
            continue
    racing, order = list(times), random.Random(0)
    deadline = time.perf_counter() + _SECONDS_A_RIVAL * len(racing)
    for finished in range(1 if device is not None and device.runs_in_xla else _MOST_ROUNDS):
        if finished >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        order.shuffle(racing)  # whichever follows a slow rival is slowed too
        for name in racing:
            times[name].append(clock(runs[name]))
        best = min((min(times[name]) for name in racing), default=0)
        racing = [name for name in racing if len(times[name]) < 3 or min(times[name]) < 2 * best]
    return {name: statistics.median(times[name]) if name in times else math.inf for name in runs}


def winner_of(times: Mapping[str, float]) -> str:
    """The fastest name, or the first where it is as fast within noise."""
    first, fastest = next(iter(times)), min(times, key=times.__getitem__)
    return fastest if times[fastest] < times[first] * (1 - _NOISE) else first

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

__all__ = ["best_times", "median_seconds", "race", "recall", "remember", "winner_of"]

# A machine's speed drifts within tens of milliseconds, so turns are short and many.
_SECONDS_PER_TURN = 0.002
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 50
_SECONDS_PER_RIVAL = 0.15  # Once this is spent, a race ends as soon as it has had the fewest rounds.
_DEVICE_REPEATS = 3
_PROFILED_REPEATS = 15  # starting JAX's profiler is slow, so it times each rival in a single turn
_SWEEP_BYTES_PER_UNIT = 2 << 20  # several times a compute unit's share of any cache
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
    """Gives each problem a file and replaces it whole, so that processes that tune at once lose nothing."""
    folder = cache.folder("tuned")
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        file.write(winner.encode())
    os.replace(file.name, folder / _file_name(device, source, problem))


def _call_times(run: Callable[[], Any], duration: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + duration
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def median_seconds(run: Callable[[], Any], duration: float) -> float:
    """Repeats `run` for `duration` seconds, and at least once. It must wait for its own result."""
    return statistics.median(_call_times(run, duration))


def _turn(run: Callable[[], Any]) -> list[float]:
    jax.block_until_ready(run())  # The caches hold the last rival's data.
    return _call_times(lambda: jax.block_until_ready(run()), _SECONDS_PER_TURN)


def _host_clock(run: Callable[[], Any]) -> float:
    return statistics.median(_turn(run))


def best_times(runs: Mapping[str, Callable[[], Any]], seconds_per_run: float = 0.4) -> dict[str, float]:
    """The seconds of each run's fastest call, from the host's side, after all have taken many turns.

    Other processes and the placing of threads can triple a call's time, but nothing shortens it. So the
    fastest of many calls repeats from one measurement to the next, where a median does not.
    """
    best, names, order = dict.fromkeys(runs, math.inf), list(runs), random.Random(0)
    deadline, rounds = time.perf_counter() + seconds_per_run * len(runs), 0
    while rounds < _FEWEST_ROUNDS or (rounds < _MOST_ROUNDS and time.perf_counter() < deadline):
        order.shuffle(names)
        for name in names:
            best[name] = min(best[name], *_turn(runs[name]))
        rounds += 1
    return best


def _device_clock(device: Device) -> Callable[[Callable[[], Any]], float]:
    """Times the kernels alone, with a cold cache. Transfers would drown the differences."""
    nbytes = min(device.compute_units * _SWEEP_BYTES_PER_UNIT, device.max_allocation, device.memory // 8)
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
    """Times the runs in turns, and returns the seconds per call. One that fails or is wrong gets infinity.

    On a `device` with its own memory, these are the seconds that its kernels take.
    """
    clock = _host_clock if device is None or device.shares_memory else _device_clock(device)
    times: dict[str, list[float]] = {}
    for name, run in runs.items():
        try:
            if is_correct(run()):
                times[name] = []
        except (DeviceError, jax.errors.JaxRuntimeError):
            continue
    racing, order = list(times), random.Random(0)
    deadline = time.perf_counter() + _SECONDS_PER_RIVAL * len(racing)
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
    """Names the fastest run, unless it beats the first by no more than noise."""
    first, fastest = next(iter(times)), min(times, key=times.__getitem__)
    return fastest if times[fastest] < times[first] * (1 - _NOISE) else first

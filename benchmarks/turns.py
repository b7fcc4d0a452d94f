"""How every benchmark lets rivals take turns. It imports no JAX, since the peers' processes must not.

A machine's speed drifts, so rivals are timed in short turns, in a new order each round. Those with a pool
of threads run in a `Worker`, which is stopped between its turns, since idle pools spin.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import multiprocessing
import os
import random
import signal
import statistics
import time
from collections.abc import Callable

import numpy as np

CORES = len(os.sched_getaffinity(0))
_TURN_SECONDS = 0.1
_FEWEST_ROUNDS = 3


def median_seconds(run, duration=0, calls=1):
    """Times `run`, which waits for its own result, for `duration` seconds and at least `calls` times."""
    times, deadline = [], time.perf_counter() + duration
    while (start := time.perf_counter()) < deadline or len(times) < calls:
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def warm_seconds(run, duration=0.2, calls=1):
    """Like `median_seconds`, after a call that fills the caches."""
    run()
    return median_seconds(run, duration, calls)


def take_turns(clocks, rounds, seconds=0):
    """Reads each named clock once a round, for `seconds` and at least `rounds`. Gives all the readings."""
    readings, order, deadline = {name: [] for name in clocks}, random.Random(0), time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < deadline:
        for name in order.sample(list(clocks), len(clocks)):  # No rival always follows a slow one.
            readings[name].append(clocks[name]())
        rounds -= 1
    return readings


def medians(readings):
    return {name: statistics.median(values) for name, values in readings.items()}


def _set_environment(environment):
    os.environ.update(environment)


def in_new_process(function, *arguments, **environment):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_set_environment, environment).result()
        return pool.submit(function, *arguments).result()


def _serve(connection):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # MNN reports on every model that it loads.
    runs = {}
    while True:
        function, arguments = connection.recv()
        connection.send(function(runs, *arguments))


class Worker:
    """A process that holds a dict of things to time. `cleanup`, an `ExitStack`, ends it."""

    def __init__(self, name, cleanup):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), name=name)
        self._process.start()
        cleanup.callback(self._process.kill)
        theirs.close()

    def ask(self, function, *arguments):
        """Gives `function(runs, *arguments)`, where `runs` is the process's dict."""
        os.kill(self._process.pid, signal.SIGCONT)
        self._connection.send((function, arguments))
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"{self._process.name} stopped. Its error is above.") from None
        os.kill(self._process.pid, signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)  # A thread that is unmapping an array finishes first.
        return answer

    def clock(self, key, timer=median_seconds, duration=_TURN_SECONDS):
        """A function that gives the process a turn, and returns the seconds per call of `runs[key]`."""
        return functools.partial(self.ask, _time, key, timer, duration)


def _time(runs, key, timer, duration):
    return timer(runs[key], duration)


@dataclasses.dataclass
class Ready:
    """An engine that has run once. Each phase does its work and waits for the result."""

    phases: dict[str, Callable[[], object]]
    result: np.ndarray
    facts: dict = dataclasses.field(default_factory=dict)  # for the results file


@dataclasses.dataclass
class Engine:
    prepare: Callable[[], Ready]  # runs in the engine's process
    expected: np.ndarray
    bound: float  # on the root mean square of the error, relative to that of the expected result


def _prepare(runs, prepare):
    ready = prepare()
    runs.update(ready.phases)
    return list(ready.phases), ready.result, ready.facts


def race(engines: dict[str, Engine], seconds: float):
    """Each engine's facts, its error, and by phase its median ms. A phase's turns last about `seconds`.

    With no seconds, the engines are only prepared and checked.
    """
    rows, clocks = {}, {}
    with contextlib.ExitStack() as cleanup:
        workers = {name: Worker(name, cleanup) for name in engines}
        with concurrent.futures.ThreadPoolExecutor(min(CORES, 4)) as pool:
            answers = list(pool.map(lambda name: workers[name].ask(_prepare, engines[name].prepare), engines))
        for (name, engine), (phases, result, facts) in zip(engines.items(), answers, strict=True):
            difference = result.ravel() - engine.expected.ravel()
            error = float(np.linalg.norm(difference) / np.linalg.norm(engine.expected))
            if not error <= engine.bound:
                raise RuntimeError(f"{name}: the result is off by {error:.2g}, more than {engine.bound}.")
            rows[name] = facts | {"error": error, "ms": {}, "turns": {}}
            for phase in phases if seconds else ():
                clocks.setdefault(phase, {})[name] = workers[name].clock(phase)
        for phase, rivals in clocks.items():
            for name, times in take_turns(rivals, _FEWEST_ROUNDS, seconds).items():
                rows[name]["ms"][phase] = round(1e3 * statistics.median(times), 3)
                rows[name]["turns"][phase] = len(times)
    return rows

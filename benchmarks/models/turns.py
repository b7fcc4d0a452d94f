"""Gives each engine a process of its own, checks its result, and lets the engines take turns on the cores."""

import concurrent.futures
import contextlib
import dataclasses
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


def _median_seconds(run):
    times, deadline = [], time.perf_counter() + _TURN_SECONDS
    while (start := time.perf_counter()) < deadline:
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _serve(prepare, connection):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # MNN reports on every model that it loads
    ready = prepare()
    connection.send((list(ready.phases), ready.result, ready.facts))
    while True:
        connection.send(_median_seconds(ready.phases[connection.recv()]))


class _Process:
    """It is stopped between its turns, since idle thread pools spin."""

    def __init__(self, name, engine, cleanup):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(engine.prepare, theirs), name=name)
        self._process.start()
        cleanup.callback(self._process.kill)
        theirs.close()
        self.phases, result, facts = self._answer()
        error = float(
            np.linalg.norm(result.ravel() - engine.expected.ravel()) / np.linalg.norm(engine.expected)
        )
        if not error <= engine.bound:
            raise RuntimeError(f"{name}: the result is off by {error:.2g}, more than {engine.bound}.")
        self.facts = facts | {"error": error}

    def _answer(self):
        try:
            answer = self._connection.recv()
        except EOFError:
            raise RuntimeError(f"{self._process.name} stopped. Its error is above.") from None
        os.kill(self._process.pid, signal.SIGSTOP)
        return answer

    def turn(self, phase):
        os.kill(self._process.pid, signal.SIGCONT)
        self._connection.send(phase)
        return self._answer()


def _take_turns(processes, phase, seconds):
    times = {name: [] for name, process in processes.items() if phase in process.phases}
    order, rounds, deadline = random.Random(0), 0, time.perf_counter() + seconds
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        for name in order.sample(list(times), len(times)):  # so that none always follows a slow one
            times[name].append(processes[name].turn(phase))
        rounds += 1
    return times


def race(engines: dict[str, Engine], seconds: float):
    """Each engine's facts, its error, and by phase its median ms. A phase's turns last about `seconds`.

    With no seconds, the engines are only prepared and checked.
    """
    with contextlib.ExitStack() as cleanup:
        with concurrent.futures.ThreadPoolExecutor(min(CORES, 4)) as pool:
            started = pool.map(lambda name: _Process(name, engines[name], cleanup), engines)
            processes = dict(zip(engines, started, strict=True))
        rows = {name: process.facts | {"ms": {}, "turns": {}} for name, process in processes.items()}
        phases = dict.fromkeys(phase for process in processes.values() for phase in process.phases)
        for phase in phases if seconds else ():
            for name, times in _take_turns(processes, phase, seconds).items():
                rows[name]["ms"][phase] = round(1e3 * statistics.median(times), 3)
                rows[name]["turns"][phase] = len(times)
    return rows

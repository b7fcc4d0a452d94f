"""Runs each library in a process of its own, and lets them take turns on the cores."""

import multiprocessing
import os
import random
import signal
import statistics

import numpy as np

from benchmarks.layers.work import Work

_TURN_SECONDS = 0.04


def _serve(library, connection):
    from benchmarks.layers.engines import LIBRARIES
    from benchmarks.layers.machine import seconds_a_call

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # MNN reports on every model that it loads
    runs = {}
    while True:
        command, mode, work = connection.recv()
        if command == "prepare":
            runs[mode], result = LIBRARIES[library](work, mode)
            connection.send(result)
        elif command == "time":
            connection.send(seconds_a_call(runs[mode], _TURN_SECONDS))
        else:
            runs.clear()
            connection.send(None)


class Engines:
    """The processes. One that is not taking its turn is stopped, since idle thread pools spin."""

    def __init__(self):
        self._workers = {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process, _ in self._workers.values():
            process.kill()

    def _ask(self, engine, command, work=None):
        library, _, mode = engine.partition(":")
        if library not in self._workers:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(library, theirs))
            process.start()
            theirs.close()
            self._workers[library] = process, ours
        process, connection = self._workers[library]
        os.kill(process.pid, signal.SIGCONT)
        connection.send((command, mode, work))
        answer = connection.recv()
        os.kill(process.pid, signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)  # a thread that is unmapping a large array finishes first
        return answer

    def race(self, work: Work, engines, turns):
        """The seconds of each turn of each engine, and each one's error against the first float peer."""
        engines = (*engines, "xla:eigen") if "xla" in engines else engines
        results = {engine: self._ask(engine, "prepare", work) for engine in engines}
        expected = results[next(engine for engine in engines if engine in ("xla", "ort", "mnnjax:reference"))]
        errors = {}
        for engine, result in results.items():
            if result is not None:
                errors[engine] = float(
                    np.abs(result.reshape(expected.shape) - expected).max() / np.abs(expected).max()
                )
                # Rounded activations and MNN's Winograd are less exact by design.
                allowed = 3e-2 if engine.endswith("int8") else 3e-3 if engine == "mnn" else 1e-4
                if not errors[engine] < allowed:
                    raise AssertionError(f"{engine} is wrong on {work}: error {errors[engine]:.2g}")
        times = {engine: [] for engine in engines}
        order = random.Random(0)
        for _ in range(turns):
            for engine in order.sample(engines, len(engines)):  # so that none always follows a slow one
                times[engine].append(self._ask(engine, "time"))
        for engine in engines:
            self._ask(engine, "release")
        seconds = {engine: statistics.median(each) for engine, each in times.items()}
        if "xla" in seconds:  # it counts with the faster of its two settings
            seconds["xla:default"] = seconds["xla"]
            seconds["xla"] = min(seconds["xla"], seconds["xla:eigen"])
        return {
            "group": work.group,
            "layer": work.name,
            "variant": work.variant,
            "seconds": seconds,
            "error": errors,
        }

"""Races the libraries on one layer after another. Each library keeps its process for all of them."""

import contextlib

import numpy as np

from benchmarks.layers.engines import LIBRARIES
from benchmarks.layers.work import Work
from benchmarks.turns import Worker, medians, take_turns, warm_seconds

_TURN_SECONDS = 0.04


def _prepare(runs, engine, work):
    library, _, mode = engine.partition(":")
    runs[engine], result = LIBRARIES[library](work, mode)
    return result


class Engines(contextlib.ExitStack):
    """An engine is the name of a library, perhaps with a colon and one of its modes."""

    def __init__(self):
        super().__init__()
        self._workers = {}

    def _worker(self, engine):
        library = engine.partition(":")[0]
        if library not in self._workers:
            self._workers[library] = Worker(library, self)
        return self._workers[library]

    def race(self, work: Work, engines, turns):
        """The seconds of each turn of each engine, and each one's error against the first float peer."""
        engines = (*engines, "xla:eigen") if "xla" in engines else engines
        results = {engine: self._worker(engine).ask(_prepare, engine, work) for engine in engines}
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
        clocks = {
            engine: self._worker(engine).clock(engine, warm_seconds, _TURN_SECONDS) for engine in engines
        }
        seconds = medians(take_turns(clocks, turns))
        for engine in engines:
            self._worker(engine).ask(dict.clear)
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

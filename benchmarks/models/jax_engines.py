"""What the JAX engines share: XLA's settings, the bounds on results, and a profile by operation."""

import collections
import pathlib
import re
import tempfile

import jax

# Bounds on the error. Rounding to int8 costs a few percent; a wrong weight or position costs far more.
EXACT, ROUNDED = 1e-4, 0.03

# XLA's convolutions and large products can be faster without YNNPACK, so as a peer it runs both ways.
NO_YNNPACK = {"xla_cpu_experimental_ynn_fusion_type": ""}

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = \(?(\w+\[[\d,]*\]).*? ([a-z-]+)\(", re.MULTILINE)
_CONTAINERS = ("while", "call", "conditional")  # their time is that of the instructions within


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def profile(compiled, run, repeats=3):
    """Groups instructions by name and result shape. Each row has their ms per `run`, count and label."""
    labels = {
        name: f"{re.sub(r'[.][0-9]+', '', name)} {shape}"
        for name, shape, opcode in _INSTRUCTION.findall(compiled.as_text())
        if opcode not in _CONTAINERS
    }
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(repeats):
                run()
        trace = jax.profiler.ProfileData.from_file(str(next(pathlib.Path(folder).rglob("*.xplane.pb"))))
    durations = collections.defaultdict(list)
    for event in (event for plane in trace.planes for line in plane.lines for event in line.events):
        if event.name in labels:
            durations[labels[event.name]].append(event.duration_ns / 1e6)
    rows = [(sum(each) / repeats, len(each) // repeats, label) for label, each in durations.items()]
    return sorted(rows, reverse=True)

"""Times single layers beside XLA, ONNX Runtime and MNN, and rewrites the figures in docs/figures.md."""

import argparse
import importlib.metadata
import json
import re
import tempfile

from rich.progress import track

from benchmarks import figures
from benchmarks.layers import costs, machine, report
from benchmarks.layers.racing import Engines
from benchmarks.layers.work import WORK
from benchmarks.turns import in_new_process

_TINY_TURNS = 8  # Tiny layers get this many times the turns, since dispatch varies by half between turns.


def _layers(pattern, turns):
    rows = []
    with Engines() as engines:
        for work in track(
            [work for work in WORK if re.fullmatch(pattern, work.group)], "Timing", auto_refresh=False
        ):
            # "auto" takes the kernels for every layer that is not tiny.
            back_ends = (
                ("mnnjax:reference", "mnnjax:opencl") if work.group == "tiny" else ("mnnjax:reference",)
            )
            own_turns = turns * _TINY_TURNS if work.group == "tiny" else turns
            rows.append(engines.race(work, ("mnnjax", *work.engines, *back_ends), own_turns))
    return rows


def _start_up():
    with tempfile.TemporaryDirectory() as cache:
        return {state: in_new_process(costs.start_up, OPENCL_FFI_CACHE=cache) for state in ("empty", "warm")}


def _memory():
    def warm_run(work):
        if work in costs.MEMORY_WORK[::2]:  # A layer's first size compiles it, and that memory is LLVM's.
            in_new_process(costs.call_memory, work)
        return in_new_process(costs.call_memory, work)

    return {f"{work.variant} {work.name}": warm_run(work) for work in costs.MEMORY_WORK}


def _tuning():
    with tempfile.TemporaryDirectory() as cache:
        return in_new_process(costs.untuned_over_tuned, OPENCL_FFI_CACHE=cache)


PARTS = {
    "overhead": lambda: {
        "handler": in_new_process(costs.overhead),
        "callback": in_new_process(costs.overhead, OPENCL_FFI_NATIVE="0"),
    },
    "memory": _memory,
    "packing": lambda: in_new_process(costs.packing),
    "start-up": _start_up,
    "tuning": _tuning,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default=".*", help=f"a regular expression for groups of layers and for {', '.join(PARTS)}"
    )
    parser.add_argument("--turns", type=int, default=9)
    args = parser.parse_args()
    described = in_new_process(machine.describe)
    path = report.results_path(described["vector_width"])
    results = json.loads(path.read_text()) if path.exists() else {}
    results["machine"] = described
    results["versions"] = {name: importlib.metadata.version(name) for name in ("jax", "onnxruntime", "MNN")}
    results |= {name: measure() for name, measure in PARTS.items() if re.fullmatch(args.only, name)}
    rows = [row for row in results.get("layers", []) if not re.fullmatch(args.only, row["group"])]
    order = [work.group for work in WORK]
    results["layers"] = sorted(
        rows + _layers(args.only, args.turns), key=lambda row: order.index(row["group"])
    )
    results["targets"] = report.targets(results)
    path.write_text(json.dumps(results, indent=1) + "\n")
    figures.write()
    print(*report.tables().values(), sep="\n\n")


if __name__ == "__main__":
    main()

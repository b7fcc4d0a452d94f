"""Times whole models on the CPU, beside XLA, ONNX Runtime, OpenVINO, MNN and llama.cpp.

    python -m benchmarks.models                                        # everything
    python -m benchmarks.models networks                               # all but the language model
    python -m benchmarks.models resnet50 --engines int8 ort-int8 --batch 1
    python -m benchmarks.models networks --avx2                        # on a CPU with wider vectors
    python -m benchmarks.models mobilenet_v2 --engines dense ort --profile

Install the `bench` extra, OpenVINO without its telemetry, and llama.cpp built for this CPU:

    pip install --no-deps openvino
    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python

A run with all engines replaces its parts' entries in benchmarks/results/models.json, and the tables of
docs/figures.md follow. With --engines, --batch, --profile or --avx2, it only prints. The peers' files,
several GB, are kept in the user's cache folder, under mnnjax-benchmarks.
"""

import argparse
import functools
import json
import os
import time

import opencl_ffi
from benchmarks import figures, turns
from benchmarks.models import flax_models, generation, lora, networks, report

_PROMPTS = {"smollm2": generation.SHORT, "smollm2_long": generation.LONG}
_PARTS = (*flax_models.NETWORKS, *_PROMPTS, "lora")


def _races(parts, batches, avx2):
    """Each race's part, its engines' names, and the function that makes the chosen ones."""
    for part in parts:
        if part == "lora":
            yield part, lora.NAMES, lora.engines
        elif part in _PROMPTS:
            yield (
                part,
                generation.names(_PROMPTS[part]),
                functools.partial(generation.engines, _PROMPTS[part]),
            )
        else:
            names = networks.names(part)
            if avx2:
                names = [name for name in names if networks.library(name) not in networks.ALWAYS_WIDEST]
            yield part, names, functools.partial(networks.engines, part, batches=batches, avx2=avx2)


def _entries(part, rows):
    """The race's entries in the results. A network has one for each batch size."""
    if part not in flax_models.NETWORKS:
        return {part: rows}
    entries = {}
    for name, row in rows.items():
        for phase, ms in row["ms"].items():
            one_phase = row | {"ms": {"call": ms}, "turns": {"call": row["turns"][phase]}}
            entries.setdefault(f"{part}, {phase}", {})[name] = one_phase
    return entries


def _print_race(key, rows, seconds):
    print(f"\n{key}, in {seconds:.0f} s")
    for name, row in rows.items():
        times = "".join(f"{phase} {ms:9.2f} ms  " for phase, ms in row["ms"].items())
        peak = f"  peak {row['peak_bytes'] / 1e6:.0f} MB" if "peak_bytes" in row else ""
        print(f"  {name:30}{times}error {row['error']:.0e}{peak}")
        for phase, lines in row.get("profile", {}).items():
            print(f"    {phase}: {sum(ms for ms, _, _ in lines):.2f} ms in instructions, which may overlap")
            for ms, count, label in lines[:30]:
                print(f"    {ms:9.2f} ms {count:5} x {label}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(_PARTS)}, or networks for the first five"
    )
    parser.add_argument("--engines", nargs="+", metavar="NAME", help="only these, such as dense int8 xla ort")
    parser.add_argument("--batch", nargs="+", type=int, help="for the networks; 1 and 4 by default")
    parser.add_argument("--avx2", action="store_true", help="hold the networks' engines to AVX2")
    parser.add_argument("--seconds", type=float, default=6, help="of turns in a race; 0 only checks results")
    parser.add_argument("--profile", action="store_true", help="print the JAX engines' time by instruction")
    options = parser.parse_args()
    groups = {"networks": flax_models.NETWORKS}
    parts = [part for name in options.parts or _PARTS for part in groups.get(name, [name])]
    if unknown := set(parts) - set(_PARTS):
        parser.error(f"no part is called {unknown.pop()!r}. Choose from {', '.join(_PARTS)}.")
    if options.avx2:
        if not set(parts) <= set(flax_models.NETWORKS):
            parser.error("--avx2 applies only to the networks. Name some, or all as `networks`.")
        os.environ.update(networks.AVX2_ENVIRONMENT)
    races = list(_races(parts, options.batch, options.avx2))
    known = dict.fromkeys(name for _, names, _ in races for name in names)
    if unknown := set(options.engines or ()) - set(known):
        parser.error(f"these parts have no engine {unknown.pop()!r}. Choose from {', '.join(known)}.")
    is_record = options.seconds and not (options.engines or options.batch or options.profile or options.avx2)
    results = json.loads(report.RESULTS.read_text()) if report.RESULTS.exists() else {"races": {}}
    for part, names, make in races:
        start, chosen = time.perf_counter(), [name for name in names if name in (options.engines or names)]
        rows = turns.race(make(chosen, options.profile), options.seconds)
        _print_race(part, rows, time.perf_counter() - start)
        for title, measured, least in report.network_targets(_entries(part, rows)):
            print(f"  {title}: {measured:.2f}, for a target of {least}")
        if is_record:
            machine = {"device": str(opencl_ffi.current_device()), "cores": turns.CORES}
            results = report.save(machine, results["races"] | _entries(part, rows))
            figures.write()  # now, so that an interrupted run loses only one race
    if is_record:
        print(f"\n{report.tables(results)}\n\n{report.targets_table(results)}")


if __name__ == "__main__":
    main()

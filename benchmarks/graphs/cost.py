"""The memory and the CPU time of importing and exporting, each in a fresh process."""

import gc
import tempfile
import time
from pathlib import Path

import numpy as np

import mnnjax as mj
from benchmarks import resident
from benchmarks.accuracy import target
from benchmarks.runtimes import convert
from benchmarks.turns import in_new_process
from benchmarks.writers import Builder

LARGE = (4, 4096)  # layers and their width: few and large, so that a second copy of one would show
USUAL_NODES = 1000  # MiniLM has 780


def _write(path, layers, width):
    """Writes a chain of layers, each of which is two nodes."""
    weight, bias = np.random.default_rng(0).standard_normal((width, width, 1, 1), "f"), np.zeros(width, "f")
    g = Builder()
    x = g.input("x", np.zeros((1, width, 1, 1), "f"))
    for _ in range(layers):
        x = g.Tanh(g.Conv(x, weight, bias))  # MNN's converter would fold a ReLU into the convolution.
    onnx_file = g.save(path.with_suffix(".onnx"), {"y": x})
    return onnx_file if path.suffix == ".onnx" else convert(onnx_file)


def _measured(work):
    """The result, the CPU time, and the growth of the resident memory to its peak."""
    gc.collect()
    resident.reset_peak()
    before, start = resident.now(), time.process_time()
    result = work()
    return result, time.process_time() - start, resident.peak() - before


def _in_and_out(path, quantize):
    mj.pack_dense(np.ones((1, 1), np.float32))  # starts JAX, which any use of the model needs anyway
    (model, params), seconds, peak = _measured(lambda: mj.import_model(path))
    rows = {"import": {"seconds": seconds, "peak_over_file": peak / path.stat().st_size}}
    trees = {"export": params}
    if quantize:
        trees["export, 4 bits"] = mj.compress(
            model.apply, params, *model.inputs.values(), scheme=mj.Quant(4, method="minmax")
        )
    for name, tree in trees.items():
        output = path.with_stem("small" if "4" in name else "again")
        _, seconds, peak = _measured(lambda: mj.export_model(output, model, tree))  # noqa: B023
        rows[name] = {"seconds": seconds, "peak_over_file": peak / output.stat().st_size}
    return rows


def measure(options):
    result, targets = {}, []
    for suffix in (".onnx", ".mnn"):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"model{suffix}")
            large = in_new_process(_in_and_out, _write(path, *LARGE), True)
            large["import, 4 bits"] = in_new_process(_in_and_out, path.with_stem("small"), False)["import"]
            usual, tenfold = (
                in_new_process(_in_and_out, _write(path, USUAL_NODES * times // 2, 16), False)
                for times in (1, 10)
            )
        result[suffix] = {
            "peak_over_file": {name: round(row["peak_over_file"], 2) for name, row in large.items()},
            "seconds": {
                name: [round(each[name]["seconds"], 3) for each in (usual, tenfold)] for name in usual
            },
        }
        targets.append(target(f"{suffix}: peak over file", max(result[suffix]["peak_over_file"].values()), 2))
    return result | {"nodes": [USUAL_NODES, 10 * USUAL_NODES], "targets": targets}

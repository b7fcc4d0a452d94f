"""Real float files at batch 1, imported and accelerated, in turns with their own runtime."""

import functools
import importlib.metadata
from pathlib import Path

import numpy as np

from benchmarks.models import cache
from benchmarks.runtimes import mnn_runner, ort_runner
from benchmarks.turns import CORES, Engine, Ready, race

TOKENS = 128
FACE_FILES = ("models/onnx/version-RFB-320.onnx", "MNN/model/version-RFB/RFB-320.mnn")


def _ready(run, facts):
    """`run` takes and gives NumPy arrays."""
    return Ready({"call": run}, np.concatenate([each.ravel() for _, each in sorted(run().items())]), facts)


def _runtime(path, inputs):
    if path.suffix == ".mnn":
        run, package = mnn_runner(path, ["input"], ["boxes", "scores"], threads=CORES, winograd=True), "MNN"
    else:
        run, package = ort_runner(path, threads=CORES), "onnxruntime"
    return _ready(lambda: run(*inputs), {"version": importlib.metadata.version(package)})


def _ours(path, inputs):
    import jax

    import mnnjax as mj

    model, params = mj.import_model(path)
    params = mj.compress(model.apply, params, *inputs, scheme=mj.Dense())
    run = jax.jit(mj.accelerate(model.apply))
    return _ready(lambda: {name: np.asarray(y) for name, y in run(params, *inputs).items()}, {})


def _write_back(source, path):
    import mnnjax as mj

    mj.export_model(path, *mj.import_model(source))


def measure(options):
    from huggingface_hub import hf_hub_download

    rng, rows = np.random.default_rng(0), {}
    ids = rng.integers(1000, 20000, (1, TOKENS))
    minilm = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    cases = {"MiniLM, model.onnx": (minilm, (ids, np.ones_like(ids), np.zeros_like(ids)))}
    for name in FACE_FILES if options.face else ():
        cases[Path(name).name] = options.face / name, (rng.uniform(-1, 1, (1, 3, 240, 320)).astype("f"),)
    for name, (path, inputs) in cases.items():
        # An old file lists its weights as inputs, which keeps ONNX Runtime from folding them. Ours does not.
        copy = cache.file(
            f"{cache.digest(path.read_bytes())}{path.suffix}", functools.partial(_write_back, path)
        )
        expected = _runtime(path, inputs).result
        engines = {
            "ours": functools.partial(_ours, path, inputs),
            "runtime": functools.partial(_runtime, path, inputs),
            "runtime, on the file written back": functools.partial(_runtime, copy, inputs),
        }
        row = race(
            {key: Engine(prepare, expected, 1e-4) for key, prepare in engines.items()}, options.seconds
        )
        ms = {key: each["ms"]["call"] for key, each in row.items()}
        best = min(each for key, each in ms.items() if key.startswith("runtime"))
        rows[name] = row | {"times_its_speed": {key: round(best / ms[key], 2) for key in ms if "ours" in key}}
    return {"cores": CORES, "rows": rows}

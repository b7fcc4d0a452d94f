"""Files of 8-bit layers, in turns with ONNX Runtime: its quantizers' files on our kernels, and ours on its.

Each row is raced at batch 1 and 4, and its results are checked against those of the float model.
"""

import functools
import importlib.metadata
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.runtimes import ort_runner
from benchmarks.turns import CORES, Engine, Ready, race

BATCHES = (1, 4)
TOKENS = 128
_MOST_EXTRA_ERROR = 1.5  # times that of ONNX Runtime's own quantized file


def _ready(runs, facts):
    """`runs` has a function for each batch, which gives one NumPy array."""
    result = np.concatenate([run().ravel() for run in runs.values()])
    return Ready({f"batch {batch}": run for batch, run in runs.items()}, result, facts)


def _runtime(cases):
    """`cases` has a path and the inputs for each batch."""

    def runner(path, inputs):
        run = ort_runner(path, threads=CORES)
        return lambda: next(iter(run(*inputs).values()))

    runs = {batch: runner(*case) for batch, case in cases.items()}
    return _ready(runs, {"version": importlib.metadata.version("onnxruntime")})


def _imported(cases):
    import jax

    import mnnjax as mj

    def runner(path, inputs):
        model, params = mj.import_model(path)
        run = jax.jit(mj.accelerate(model.apply))
        return lambda: np.asarray(run(params, *inputs)[model.outputs[0]])

    return _ready({batch: runner(*case) for batch, case in cases.items()}, {})


def _race(ours, quantized, floats, seconds):
    expected = _runtime(floats).result
    bound = (
        _MOST_EXTRA_ERROR * np.linalg.norm(_runtime(quantized).result - expected) / np.linalg.norm(expected)
    )
    engines = {"ours": ours, "runtime": functools.partial(_runtime, quantized)}
    row = race({name: Engine(prepare, expected, bound) for name, prepare in engines.items()}, seconds)
    ratios = {phase: round(ms / row["ours"]["ms"][phase], 2) for phase, ms in row["runtime"]["ms"].items()}
    return row | {"times_its_speed": ratios}


def _imported_minilm(seconds):
    from huggingface_hub import hf_hub_download

    ids = np.random.default_rng(0).integers(1000, 20000, (max(BATCHES), TOKENS))
    inputs = np.stack([ids, np.ones_like(ids), np.zeros_like(ids)])
    paths = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
        for name in ("model_quantized", "model")
    )
    quantized, floats = ({batch: (path, tuple(inputs[:, :batch])) for batch in BATCHES} for path in paths)
    return _race(functools.partial(_imported, quantized), quantized, floats, seconds)


def _network_cases(network):
    """Gives the cases of ONNX Runtime's quantized files, and those of the float ones."""
    from benchmarks.models.networks import Files

    files = Files(network)
    return (
        {batch: (path(batch), (files.x(batch),)) for batch in BATCHES}
        for path in (files.quantized_by_ort, files.onnx)
    )


def _imported_network(network, seconds):
    quantized, floats = _network_cases(network)
    return _race(functools.partial(_imported, quantized), quantized, floats, seconds)


def _exported_network(network, seconds):
    """The files of the batches differ only in their input's shape, so one compressed tree serves all."""
    import mnnjax as mj
    from benchmarks.models.networks import calibration_batches
    from benchmarks.models.onnx_models import channels_first

    quantized, floats = _network_cases(network)
    model, params = mj.import_model(floats[1][0])
    images = channels_first(np.concatenate(calibration_batches(network)))
    small = mj.compress(
        model.apply, params, calibration=list(images[:, None]), scheme=model.exportable(mj.Int8())
    )
    with tempfile.TemporaryDirectory() as folder:
        cases = {batch: (Path(folder, f"{batch}.onnx"), inputs) for batch, (_, inputs) in floats.items()}
        for batch, (path, _) in cases.items():
            mj.export_model(path, mj.import_model(floats[batch][0])[0], small)
        return _race(functools.partial(_runtime, cases), quantized, floats, seconds)


ROWS = {
    "MiniLM, dynamic, imported": _imported_minilm,
    "ResNet-50, QDQ, imported": functools.partial(_imported_network, "resnet50"),
    "MobileNetV2, QDQ, imported": functools.partial(_imported_network, "mobilenet_v2"),
    "ResNet-50, exported": functools.partial(_exported_network, "resnet50"),
}


def measure(options):
    return {"cores": CORES, "rows": {name: row(options.seconds) for name, row in ROWS.items()}}

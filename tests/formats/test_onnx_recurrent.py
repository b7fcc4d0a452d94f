"""`compress` packs the weights of recurrent layers, which then run on the ops and in ONNX Runtime."""

import jax
import numpy as np
import pytest

import mnnjax as mj
from support.file_checks import assert_close
from support.graphs import Builder
from support.runtimes import run_ort

slow = pytest.mark.slow
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def assert_packs(source, inputs, scheme, **options):
    model, params = mj.import_model(source)
    assert_close(jax.jit(model.apply)(params, **inputs)["y"], run_ort(source, inputs)["y"])
    small = mj.compress(model.apply, params, *inputs.values(), scheme=model.exportable(scheme), **options)
    assert sum(isinstance(value, mj.QuantResource) for value in small.values()) == 2
    mj.export_model(path := source.with_name("small.onnx"), model, small)
    assert path.stat().st_size < source.stat().st_size / 2
    want = run_ort(path, inputs)["y"]
    assert_close(jax.jit(mj.accelerate(model.apply))(small, **inputs)["y"], want, 1e-4)
    assert_close(jax.jit(model.apply)(small, **inputs)["y"], want, 1e-4)
    model, again = mj.import_model(path)
    assert_close(jax.jit(mj.accelerate(model.apply))(again, **inputs)["y"], want, 1e-4)
    assert {name: type(value) for name, value in again.items()} == {
        name: type(value) for name, value in small.items()
    }
    mj.export_model(path, model, again)
    np.testing.assert_array_equal(run_ort(path, inputs)["y"], want)


def layer(path, kind, directions, steps):
    g = Builder()
    x, rows = g.input("x", g.normal(steps, 2, 64, scale=1)), GATES[kind] * 32
    weights = [g.normal(directions, rows, size, scale=0.1) for size in (64, 32)]
    options = {"direction": "bidirectional" if directions == 2 else "forward", "hidden_size": 32}
    return g.save(
        path, {"y": getattr(g, kind)(x, *weights, g.normal(directions, 2 * rows), **options)}
    ), g.inputs


@pytest.mark.parametrize(
    ("kind", "directions", "steps", "bits"),
    [
        ("LSTM", 2, 3, 8),
        *(
            pytest.param(*case, marks=slow)
            for case in [("LSTM", 1, 1, 4), ("GRU", 2, 1, 4), ("GRU", 1, 3, 8), ("RNN", 2, 3, 8)]
        ),
    ],
)
def test_weights_are_packed(tmp_path, kind, directions, steps, bits, kernels_ran):
    assert_packs(*layer(tmp_path / "a.onnx", kind, directions, steps), mj.Quant(bits, method="minmax"))


@slow
def test_weights_are_fitted_to_data(tmp_path, kernels_ran):
    source, inputs = layer(tmp_path / "a.onnx", "LSTM", 2, 5)
    batches = [(np.random.default_rng(seed).standard_normal((5, 2, 64), "f"),) for seed in range(8)]
    assert_packs(source, inputs, mj.Quant(4), calibration=batches)


@slow
def test_gates_that_the_graph_reorders_are_packed(tmp_path, kernels_ran):
    """PyTorch exports a layer so when it does not fold constants."""
    g = Builder()

    def reordered(weight):
        parts = [g.Slice(weight, [32 * start], [32 * stop], [0]) for start, stop in ((0, 1), (3, 4), (1, 3))]
        return g.Unsqueeze(g.Concat(*parts, axis=0), [0])

    weights = [reordered(g.constant(g.normal(128, size))) for size in (64, 32)]
    y = g.LSTM(g.input("x", g.normal(3, 2, 64, scale=1)), *weights, hidden_size=32)
    assert_packs(g.save(tmp_path / "a.onnx", {"y": y}), g.inputs, mj.Quant(8))

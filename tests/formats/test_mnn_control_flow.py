"""Recurrent layers, branches and loops, as MNN's converter writes them, against MNN."""

import jax
import numpy as np
import onnx
import pytest

import mnnjax as mj
from support.file_checks import assert_close, normal
from support.graphs import Builder, convert
from support.runtimes import run_mnn, run_ort
from support.writers import MnnGraph, mutations

slow = pytest.mark.slow


def recurrent_model(path, kind, *, steps=7, batch=2, directions=1, has_state=True):
    g, sums = Builder(), {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * 32
    x = g.input("x", g.normal(steps, batch, 48, scale=1))
    weights = [g.normal(directions, sums, size, scale=0.2) for size in (48, 32)]
    names = ["h", "c"] if kind == "LSTM" else ["h"]
    states = [g.input(name, g.normal(directions, batch, 32, scale=1)) for name in names if has_state]
    options = {"direction": "bidirectional" if directions == 2 else "forward", "hidden_size": 32}
    options |= {"linear_before_reset": 1} if kind == "GRU" else {}
    operands = [x, *weights, g.normal(directions, 2 * sums, scale=0.2), *(["", *states] if states else [])]
    results = getattr(g, kind)(*operands, outputs=1 + len(names), **options)
    return convert(g.save(path, dict(zip(["y", "last_h", "last_c"], results, strict=False)))), g.inputs


def assert_agrees(path, model, params, inputs, bound=1e-5):
    got = jax.jit(model.apply)(params, **inputs)
    for name, want in run_mnn(path, inputs, model.outputs).items():
        assert_close(got[name], want, bound)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {}),
        pytest.param("LSTM", {"directions": 2}, marks=slow),
        pytest.param("LSTM", {"has_state": False}, marks=slow),
        pytest.param("GRU", {"directions": 2}, marks=slow),
        pytest.param("GRU", {"has_state": False, "batch": 1}, marks=slow),
        pytest.param("RNN", {"directions": 2}, marks=slow),
    ],
    ids=str,
)
def test_recurrent_layers(tmp_path, kind, options):
    path, inputs = recurrent_model(tmp_path / "a.onnx", kind, **options)
    assert_agrees(path, *mj.import_model(path), inputs)


@slow
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_a_stream_of_steps_does_not_drift(tmp_path, kind):
    """Each runtime carries its own state from call to call."""
    path, inputs = recurrent_model(tmp_path / "a.onnx", kind, steps=1, batch=1)
    model, params = mj.import_model(path)
    apply = jax.jit(model.apply)
    runtimes = [
        lambda inputs: apply(params, **inputs),
        lambda inputs: run_mnn(path, inputs, model.outputs),
        lambda inputs: run_ort(path.with_suffix(".onnx"), inputs),
    ]
    states = [{name: inputs[name] for name in inputs if name != "x"}] * len(runtimes)
    for x in normal(30, 1, 1, 48):
        results = [run({"x": x} | state) for run, state in zip(runtimes, states, strict=True)]
        states = [{name: np.asarray(result[f"last_{name}"]) for name in states[0]} for result in results]
        for theirs in results[1:]:
            assert_close(results[0]["y"], theirs["y"], 1e-5)


@slow
@pytest.mark.parametrize(("kind", "directions"), [("LSTM", 1), ("GRU", 1), ("LSTM", 2)])
def test_a_recurrent_layer_is_one_scan_and_comes_back_smaller(tmp_path, kind, directions):
    path, inputs = recurrent_model(tmp_path / "a.onnx", kind, steps=300, directions=directions)
    model, params = mj.import_model(path)
    assert len(jax.make_jaxpr(model.apply)(params, **inputs).eqns) < 100 * directions
    small = mj.compress(
        model.apply, params, *map(inputs.get, model.inputs), scheme=model.exportable(mj.Quant(8))
    )
    assert sum(isinstance(value, mj.QuantResource) for value in small.values()) == 2 * directions
    mj.export_model(output := tmp_path / "small.mnn", model, small)
    spared = sum(params[name].nbytes - small[name].nbytes for name in params)
    assert path.stat().st_size - output.stat().st_size > 0.9 * spared > 15_000
    assert_agrees(output, model, small, inputs)
    again, imported = mj.import_model(output)
    assert_agrees(output, again, imported, inputs)
    assert list(map(type, imported.values())) == [type(small[name]) for name in imported]
    got = jax.jit(mj.accelerate(model.apply))(small, **inputs)["y"]
    assert_close(got, jax.jit(model.apply)(small, **inputs)["y"], 1e-4)


def converted_text(folder, text):
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 16]> net {text}'), folder / "a.onnx"
    )
    return convert(folder / "a.onnx")


BRANCH = """(float[2, 3] x) => (float[2, 3] y) <float zero = {0}> {
  total = ReduceSum<keepdims = 0>(x)  is_positive = Greater(total, zero)
  y = If(is_positive) <then_branch = a() => (float[2, 3] u) { u = Mul(x, total) },
                       else_branch = b() => (float[2, 3] v) { v = Abs(x) }> }"""
LOOP = """(float[3] x) => (float[3] y%s) <int64 most = {6}, bool yes = {1}, float bar = {40}> {
  y%s = Loop(most, yes, x) <body = a(int64 turn, bool on, float[3] old) => (bool next, float[3] new%s) {
    step = Cast<to = 1>(turn)  grown = Add(old, x)  new = Add(grown, step)  %s }> }"""
ENDS_EARLY = LOOP % ("", "", "", "total = ReduceSum<keepdims = 0>(new)  next = Less(total, bar)")
STACKS = LOOP % (", float[6, 3] rows", ", rows", ", float[3] row", "next = Identity(on)  row = Neg(new)")


@slow
@pytest.mark.parametrize(
    ("text", "shape"), [(BRANCH, (2, 3)), (ENDS_EARLY, (3,)), (STACKS, (3,))], ids=["if", "while", "for"]
)
def test_branches_and_loops(tmp_path, text, shape):
    model, params = mj.import_model(path := converted_text(tmp_path, text))
    mj.export_model(again := tmp_path / "again.mnn", model, params)
    for file, factor in ((path, 5), (again, -0.1)):
        assert_agrees(file, model, params, {"x": factor * abs(normal(*shape))}, 1e-6)


def test_a_subgraph_that_is_missing_is_named(tmp_path):
    g = MnnGraph()
    x = g.input("x", (1,))
    g.op("While", [x, x], 85, {1: "body"})
    g.op("While", [x, x], 85, {0: "condition", 1: "body"})
    with pytest.raises(ValueError, match=r"TensorFlow's form.*\n.*subgraph is missing"):
        mj.import_model(g.save(tmp_path / "a.mnn"))


@slow
@pytest.mark.parametrize(("text", "shape"), [(BRANCH, (2, 3)), (STACKS, (3,))], ids=["if", "for"])
def test_damage_gives_a_value_error_or_a_result(tmp_path, text, shape):
    path, refused = converted_text(tmp_path, text), 0
    for mutant in mutations(path.read_bytes(), 300):
        path.write_bytes(mutant)
        try:
            model, params = mj.import_model(path)
            if len(model.inputs) == 1:
                jax.eval_shape(model.apply, params, normal(*shape))
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
    assert 0 < refused < 300


@slow
def test_grids_go_out_inside_a_loop(tmp_path):
    path, inputs = recurrent_model(tmp_path / "a.onnx", "LSTM")
    model, params = mj.import_model(path)
    small = {
        name: mj.pack_quant(value, layout="OIHW", bits=8, input_range=(-1, 1)) if value.ndim == 4 else value
        for name, value in params.items()
    }
    mj.export_model(output := tmp_path / "small.mnn", model, small)
    want = jax.jit(mj.accelerate(model.apply, backend="reference"))(small, **inputs)["y"]
    assert_close(run_mnn(output, inputs, ["y"])["y"], want, 1e-5)
    assert_agrees(output, *mj.import_model(output), inputs)

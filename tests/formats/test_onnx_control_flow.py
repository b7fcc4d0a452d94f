"""Branches, loops and functions against ONNX Runtime, with their weights, refusals and limits."""

import jax
import numpy as np
import onnx
import pytest

import mnnjax as mj
from support.file_checks import assert_close, normal
from support.runtimes import run_ort
from support.writers import mutations

slow = pytest.mark.slow
HEADER = '<ir_version: 10, opset_import: ["" : 18, "own" : 1]>'
FUNCTION = '<domain: "own", opset_import: ["" : 18, "own" : 1]>'
X = normal(3, 32)


def write(folder, text, **constants):
    proto = onnx.parser.parse_model(HEADER + text)
    for name, value in constants.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(proto, path := folder / "a.onnx")
    return path


def weight(seed):
    return np.random.default_rng(seed).standard_normal((32, 32), "f") / 6


BRANCH = """net (float[3, 32] x, bool flag) => (y, n) {
  y, n = If(flag) <
    then_branch = a () => (p, k) { p = MatMul(x, w)  k = Constant<value_int = 1099511627776>() },
    else_branch = b () => (p, k) { q = MatMul(x, v)  p = Relu(q)  k = Size(x) }> }"""
COUNTED = """net (float[3, 32] x) => (y, rows, total) {
  y, total, rows = Loop(three, , x, zero)
  <body = b (int64 i, bool c, float[3, 32] h, int64 t) => (d, g, u, row) {
    d = Identity(c)
    s = MatMul(h, w)  g = Tanh(s)  row = Gather(g, i)  e = Mul(i, large)  u = Add(t, e) }> }"""
GROWING = """net (float[3, 32] x) => (y, rows) {
  y, rows = Loop(three, , x) <body = b (int64 i, bool c, float[n, 32] h) => (d, g, row) {
    d = Identity(c)  a = Unsqueeze(i, first)  e = Add(a, one)  row = Slice(x, a, e)  s = MatMul(row, w)
    g = Concat<axis = 0>(h, s) }> }"""
OPEN = """net (float[3, 32] x, int64 most) => (y) {
  yes = Constant<value = bool {1}>()
  y = Loop(most, yes, x) <body = b (int64 i, bool c, float[3, 32] h) => (d, g) {
    s = MatMul(h, w)  g = Add(s, h)  m = ReduceMax<keepdims = 0>(g)  d = Less(m, ten) }> }"""
SCAN = """net (float[3, 32] x) => (y, rows) {
  h = Gather(x, zero)  t = Transpose(x)
  y, rows = Scan(h, x, t) <num_scan_inputs = 2, scan_input_axes = [0, 1], scan_input_directions = [0, 1],
    scan_output_axes = [-1], scan_output_directions = [1],
    body = b (float[32] s, float[32] p, float[32] q) => (g, row) {
      m = MatMul(s, w)  g = Add(m, p)  row = Mul(g, q) }> }"""
CALLS = f"""net (float[3, 32] x) => (y) {{ h = own.Block<slope = 0.5>(x, w)  y = own.Block(h, v) }}
  {FUNCTION} Block <absent, slope: float = 0.25> (x, w) => (y) {{
    s = own.Dense(x, w)  t = LeakyRelu<alpha: float = @slope>(s)  y = own.Leak<k: float = @absent>(t) }}
  {FUNCTION} Leak <k: float = 0.75> (x) => (y) {{ y = LeakyRelu<alpha: float = @k>(x) }}
  {FUNCTION} Dense (x, w) => (y) {{ y = MatMul(x, w) }}"""
CONSTANTS = {"w": weight(0), "v": weight(1), "ten": np.float32(10), "large": 2**40}
CONSTANTS |= {"zero": 0, "three": 3, "first": [0], "one": [1]}
CASES = {
    "if true": (BRANCH, {"flag": np.array(True)}),
    "if false": (BRANCH, {"flag": np.array(False)}),
    "counted loop": (COUNTED, {}),
    "growing loop": (GROWING, {}),
    "loop that ends early": (OPEN, {"most": np.array(50)}),
    "loop that runs out": (OPEN, {"most": np.array(2)}),
    "loop of no turns": (OPEN, {"most": np.array(0)}),
    "scan": (SCAN, {}),
    "functions": (CALLS, {}),
}


def assert_agree(got, wanted):
    for name, want in wanted.items():
        if want.dtype.kind == "f":
            assert_close(got[name], want, 1e-4)
        else:
            np.testing.assert_array_equal(np.asarray(got[name]), want)


@pytest.mark.parametrize("case", CASES)
def test_results_under_jit(tmp_path, case):
    text, inputs = CASES[case]
    model, params = mj.import_model(path := write(tmp_path, text, **CONSTANTS))
    assert_agree(jax.jit(model.apply)(params, x=X, **inputs), run_ort(path, {"x": X, **inputs}))


@slow
@pytest.mark.parametrize("case", CASES)
def test_weights_in_bodies_are_compressed_run_and_exported(tmp_path, case, kernels_ran):
    text, inputs = CASES[case][0], {"x": X, **CASES[case][1]}
    model, params = mj.import_model(path := write(tmp_path, text, **CONSTANTS))
    assert_agree(model.apply(params, **inputs), run_ort(path, inputs))
    small = mj.compress(model.apply, params, *inputs.values(), scheme=model.exportable(mj.Quant(8)))
    assert all(isinstance(value, mj.QuantResource) for value in small.values())
    mj.export_model(path, model, small)
    assert_agree(jax.jit(mj.accelerate(model.apply))(small, **inputs), run_ort(path, inputs))
    model, again = mj.import_model(path)
    assert all(isinstance(again[name], mj.QuantResource) for name in small)
    inputs |= {"most": np.array(1)} if "most" in inputs else {}  # so that a kernel runs in every case
    assert_agree(jax.jit(mj.accelerate(model.apply))(again, **inputs), run_ort(path, inputs))


@slow
def test_a_counted_loop_has_a_gradient(tmp_path):
    model, params = mj.import_model(write(tmp_path, COUNTED, **CONSTANTS))
    got = jax.grad(lambda params: model.apply(params, X)["y"].sum())(params)["w"]
    tanh = jax.numpy.tanh
    assert_close(got, jax.grad(lambda w: tanh(tanh(tanh(X @ w) @ w) @ w).sum())(params["w"]))


def test_constants_of_bodies_may_share_a_name_and_decide_a_shape(tmp_path):
    body = "{{ w = Constant<value = float[2] {{{}}}>()  s = Constant<value = float[1] {{2}}>()  {} }}"
    first = body.format("3, 4", "m = Mul(x, w)  p = Resize(m, , s)")
    second = body.format(
        "5, 6", "m = Add(x, w)  r = Reshape(m, row)  z = Resize(r, , scales)  p = Reshape(z, flat)"
    )
    text = f"""net (float[2] x, bool flag) => (y) {{ y = If(flag) <
      then_branch = a () => (p) {first},
      else_branch = b () => (p) {second}> }}"""
    model, params = mj.import_model(
        path := write(tmp_path, text, scales=np.float32([2, 1]), row=[1, 2], flat=[4])
    )
    assert len(params) == 2
    mj.export_model(again := tmp_path / "b.onnx", model, params)
    for flag in (True, False):
        inputs = {"x": np.float32([1, 2]), "flag": np.array(flag)}
        assert_agree(jax.jit(model.apply)(params, **inputs), run_ort(path, inputs))
        assert_agree(run_ort(again, inputs), run_ort(path, inputs))


def test_a_branch_that_cannot_run_matters_only_if_it_is_taken(tmp_path):
    model, params = mj.import_model(write(tmp_path, BRANCH, w=weight(0), v=normal(5, 5)))
    run = jax.jit(model.apply)
    assert_close(run(params, X, True)["y"], X @ weight(0))
    with pytest.raises(Exception, match=r"chose a branch whose node 'q' \(MatMul\) cannot run"):
        np.asarray(run(params, X, False)["y"])


@pytest.mark.parametrize(
    ("text", "inputs", "words"),
    [
        (
            BRANCH.replace("p = Relu(q)", "p = Transpose(q)"),
            [True],
            r"\(If\).* choose between results of the shapes",
        ),
        (
            OPEN.replace("(y)", "(y, all)")
            .replace("y = Loop", "y, all = Loop")
            .replace("(d, g)", "(d, g, m)"),
            [5],
            r"\(Loop\).* size of its stacked results depends on an input's values",
        ),
    ],
)
def test_a_size_that_depends_on_values_is_refused_by_name(tmp_path, text, inputs, words):
    model, params = mj.import_model(write(tmp_path, text, **CONSTANTS))
    with pytest.raises(ValueError, match=words):
        jax.eval_shape(model.apply, params, X, *inputs)


def test_an_endless_loop_is_refused(tmp_path):
    text = """net (float[1] x) => (y) {
      y = Loop("", "", x) <body = b (int64 i, bool c, float[1] h) => (d, g) {
        d = Identity(c)  g = Identity(h) }> }"""
    model, params = mj.import_model(write(tmp_path, text))
    with pytest.raises(ValueError, match="over 10000 turns one by one, the limit"):
        model.apply(params, np.float32([1]))


def nested_branches(depth):
    inner = "y = Identity(x)"
    for _ in range(depth):
        inner = (
            f"y = If(x) <then_branch = a () => (y) {{ {inner} }}, else_branch = b () => (y) {{ y = Not(x) }}>"
        )
    return f"net (bool x) => (y) {{ {inner} }}"


def doubling_functions(depth, last="Neg"):
    callees = [*(f"own.F{level + 1}" for level in range(depth - 1)), last]
    functions = [
        f"{FUNCTION} F{level} (x) => (y) {{ h = {callee}(x)  y = {callee}(h) }}"
        for level, callee in enumerate(callees)
    ]
    return "net (float[1] x) => (y) { y = own.F0(x) }" + "\n".join(functions)


@pytest.mark.parametrize("read", [mj.import_model, mj.import_weights])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (nested_branches(13), "nest more than 12 deep, the limit"),
        (doubling_functions(40), "more than 100000 nodes or 1 GB, the limit"),
        (doubling_functions(2, "own.F0"), "call themselves"),
    ],
    ids=["nested", "doubling", "recursive"],
)
def test_limits(tmp_path, read, text, words):
    with pytest.raises(ValueError, match=f"a.onnx: .*{words}"):
        read(write(tmp_path, text))


SIGNALS = """net (float[3, 32] x) => (y, z) {
  s = Reshape(x, steps)  o, y = LSTM<hidden_size = 1, direction = "reverse">(s, gates, back)
  image = Reshape(x, plane)  z = GridSample<mode = "nearest">(image, grid)  f = STFT(s, three, , three) }"""


@pytest.mark.parametrize("count", [15, pytest.param(400, marks=slow)])
@pytest.mark.parametrize(
    "case", ["if true", "counted loop", "loop that ends early", "scan", "functions", "signals"]
)
def test_mutated_files(tmp_path, case, count):
    text, inputs = CASES.get(case, (SIGNALS.replace("(y, z)", "(y, z, f)"), {}))
    constants = CONSTANTS | {"w": normal(2, 2), "v": normal(2, 2), "steps": [1, 6, 1], "plane": [1, 1, 3, 2]}
    constants |= {"gates": normal(1, 4, 1), "back": normal(1, 4, 1), "grid": normal(1, 1, 1, 2)}
    path = write(
        tmp_path, text.replace("32", "2"), **{name: constants[name] for name in constants if name in text}
    )
    original, refused = path.read_bytes(), []
    for mutant in (original, *mutations(original, count)):
        path.write_bytes(mutant)
        try:
            model, params = mj.import_model(path)
            mj.export_model(tmp_path / "again.onnx", model, params)
            jax.eval_shape(model.apply, params, *[X[:, :2], *inputs.values(), *[X] * 9][: len(model.inputs)])
        except ValueError as error:
            assert str(path) in str(error)
            refused.append(mutant)
    assert refused and original not in refused

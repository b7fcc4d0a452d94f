"""`compress(calibration=)` against the formula, and across the ways of writing one model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mnnjax as mj
from mnnjax._compress import compress as compressing
from mnnjax._compress.calibration import panels, segments, sequence
from mnnjax._compress.calibration.streams import BatchRun, Streams
from mnnjax._compress.compress import compress_part
from mnnjax._compress.solvers import drift
from support.layers import LAYERS
from support.model_checks import normal

WIDTH = 32
COARSE = mj.Quant(2)
STACKS = {"up": normal(3, WIDTH, WIDTH, seed=1), "down": normal(3, WIDTH, WIDTH, seed=2)}
STACKS = {name: np.asarray(stack / stack.std() / WIDTH**0.5) for name, stack in STACKS.items()}


def inputs(count, rows=64, seed=10):
    return [np.random.default_rng(seed + n).standard_normal((rows, WIDTH), "f") for n in range(count)]


def block(x, layer):
    return x + jnp.tanh(x @ layer["up"]) @ layer["down"]


def pick(params, index):
    return {name: stack[index] for name, stack in params.items()}


def looped(params, x):
    for index in range(len(params["up"])):
        x = block(x, pick(params, index))
    return x


def scanned(params, x):
    return lax.scan(lambda x, layer: (block(x, layer), None), x, params)[0]


def error(apply, params, small, x):
    return np.square(jax.jit(apply)(mj.decompress(small), x) - jax.jit(apply)(params, x)).mean()


def assert_close(got, want):
    np.testing.assert_allclose(np.squeeze(got), np.squeeze(want), rtol=0, atol=2e-4 * np.abs(want).max())


def moment(z):
    z = np.asarray(z, np.float64)
    return z.T @ z / len(z)


def fitted(weight, z, miss, held_back):
    """The weight that the formula gives, in float64. The rows from `held_back` on choose alpha."""
    z, miss = np.asarray(z, np.float64), np.asarray(miss, np.float64)

    def change(z, miss, damping):
        squares = np.square(z).sum(axis=0)
        ridge = damping * (squares + (1 + damping) * np.median(squares))
        return np.linalg.solve(z.T @ z + np.diag(ridge), z.T @ miss)

    def trials():
        for damping in drift._DAMPINGS:
            gain = z[held_back:] @ change(z[:held_back], miss[:held_back], damping)
            share = np.clip((gain * miss[held_back:]).sum() / np.square(gain).sum(), 0, 1)
            yield np.square(miss[held_back:] - share * gain).sum(), share, damping

    _, share, damping = min(trials())
    assert share > 0.1
    return weight + share * change(z, miss, damping)


def test_each_layer_follows_the_formula(fits):
    batches = inputs(4)
    small = mj.decompress(mj.compress(looped, STACKS, batches[0], scheme=COARSE, calibration=batches))
    x = z = np.concatenate(batches)
    for index in range(3):
        exact, lossy = pick(STACKS, index), pick(jax.device_get(small), index)
        assert_close(fits["up", index][1], moment(z))
        want = fitted(exact["up"], z, (x - z) @ exact["up"], 192) if index else exact["up"]
        assert_close(fits["up", index][0], want)
        inner_x, inner_z = np.tanh(x @ exact["up"]), np.tanh(z @ lossy["up"])
        miss = (inner_x - inner_z) @ exact["down"] + x - z
        assert_close(fits["down", index][0], fitted(exact["down"], inner_z, miss, 192))
        assert_close(fits["down", index][1], moment(inner_z))
        x, z = x + inner_x @ exact["down"], z + inner_z @ lossy["down"]


def backwards(params, x):
    step = jax.checkpoint(lambda x, index: (block(x, pick(params, 2 - index)), x))
    return lax.scan(step, x, jnp.arange(3), reverse=True)[0]


def counted(params, x):
    return lax.fori_loop(0, 3, lambda index, x: block(x, pick(params, index)), x)


@pytest.mark.parametrize(
    "apply", [scanned, *(pytest.param(each, marks=pytest.mark.slow) for each in (backwards, counted))]
)
def test_loops_give_what_unrolled_layers_do(apply):
    got, want = (mj.compress(each, STACKS, scheme=COARSE, calibration=inputs(4)) for each in (apply, looped))
    jax.tree.map(np.testing.assert_array_equal, got, want)


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme", [COARSE, mj.Sparse(0.5), mj.Sparse(0.5, scope="global"), mj.Sparse(0.5, block_oc=None)]
)
def test_it_beats_moments_on_unseen_inputs(scheme):
    batches, (unseen,) = inputs(16), inputs(1, 512, seed=99)
    plain = mj.compress(
        scanned, STACKS, unseen, scheme=scheme, moments=mj.calibrate(scanned, STACKS, batches)
    )
    small = mj.compress(scanned, STACKS, unseen, scheme=scheme, calibration=iter(batches))
    assert error(scanned, STACKS, small, unseen) < 0.9 * error(scanned, STACKS, plain, unseen)
    assert_close(jax.jit(mj.accelerate(scanned))(small, unseen), scanned(mj.decompress(small), unseen))


def added(params, x):
    start = x @ params["up"][0]
    return start + jax.nn.relu(start @ params["up"][1]) @ params["down"][0] - start


def features(params, x):
    start = x @ params["up"][0]
    end = block(block(start, pick(params, 1)), pick(params, 2))
    return {"stream": end, "added": end - start}


@pytest.mark.parametrize("apply", [added, pytest.param(features, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scheme", [mj.Quant(4), pytest.param(mj.Sparse(0.3), marks=pytest.mark.slow)])
def test_a_residual_that_the_model_takes_away_again_is_not_made_up_for(apply, scheme):
    params, (*batches, unseen) = STACKS | {"down": STACKS["down"] / 10}, inputs(9)

    def errors(**options):
        small = mj.decompress(mj.compress(apply, params, unseen, scheme=scheme, **options))
        pairs = zip(*(jax.tree.leaves(apply(tree, unseen)) for tree in (small, params)), strict=True)
        return np.array([np.linalg.norm(got - want) for got, want in pairs])

    assert (errors(calibration=batches) < 1.15 * errors()).all()


@pytest.mark.parametrize(("enough", "judged"), [(1 << 20, range(24, 32)), (1, range(24, 32, 2))])
def test_plentiful_outputs_are_judged_on_a_spread_of_the_last_batches(enough, judged, monkeypatch):
    monkeypatch.setattr(sequence, "_JUDGED_VALUES", enough)
    errors, batches, weight = [], inputs(32), STACKS["up"][0]
    monkeypatch.setattr(compressing, "warn_if_wrecked", lambda error, *_, **__: errors.append(error))
    small = mj.decompress(mj.compress(lambda w, x: x @ w, weight, scheme=mj.Quant(4), calibration=batches))
    x = np.concatenate([batches[index] for index in judged])
    want = (x @ (small - weight)).var(axis=1).sum() / (x @ weight).var(axis=1).sum()
    assert errors[0].count == x.size and errors[0].ratio == pytest.approx(float(want), rel=0.02)


@pytest.mark.parametrize("size", [1.0, 1e-25, 1e25])
def test_a_pruned_layer_keeps_its_output_power(size):
    weight, batches = STACKS["up"][0] * np.float32(size), inputs(4, rows=1024)

    def power(**data):
        small = mj.compress(lambda weight, x: x @ weight, weight, batches[0], scheme=mj.Sparse(0.6), **data)
        pruned, x = np.asarray(mj.decompress(small), np.float64), np.concatenate(batches, dtype=np.float64)
        assert np.mean(pruned == 0) == pytest.approx(0.6, abs=0.01)
        return np.square(x @ pruned).mean(axis=0) / np.square(x @ weight).mean(axis=0)

    assert power(moments=mj.calibrate(lambda weight, x: x @ weight, weight, batches)).mean() < 0.8
    np.testing.assert_allclose(np.median(power(calibration=batches)), 1, atol=0.01)


def test_a_channel_that_lost_nearly_all_is_not_blown_up():
    pruned = np.array([[[0, 0.01], [0, 0]]], np.float32)
    restored = drift.match_output_power(np.ones_like(pruned), pruned, np.eye(2, dtype="f")[None])
    np.testing.assert_allclose(restored, pruned * drift._MOST_GAIN)


def test_a_change_that_fails_on_held_back_inputs_is_not_taken():
    rng = np.random.default_rng(0)
    matrix, z = rng.standard_normal((1, 4, 8), "f"), rng.standard_normal((64, 8), "f")
    matrix[0, :, 3] = 0
    sums = drift.InputSums((z.T @ z)[None], rng.standard_normal((1, 4, 8), "f"))
    assert drift.corrected(matrix, sums, drift.InputSums(sums.moment, -sums.cross)) is matrix
    moved = drift.corrected(matrix, sums, sums)
    np.testing.assert_array_equal(moved != matrix, matrix != 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(LAYERS) - {"no rows"}))
def test_every_kind_of_layer_undoes_a_gain_before_it(name, fits):
    """Its inputs shrink, and so does what is added to it, which only a larger weight makes up for."""
    layer, weight_shape, x_shape, _ = LAYERS[name]
    w, xs = normal(*weight_shape), [normal(*x_shape, seed=seed) for seed in (1, 2)] * 2
    has_residual = name not in ("upsampling", "vector")  # one has no epilogue, and the other's is a bias
    exact = [(x, has_residual * layer(w, x)) for x in xs]
    streams = Streams(exact, jax.tree.map(lambda each: 0.9 * each, exact))
    compress_part(lambda w, x, skip: layer(w, x) + skip, w, streams, lambda layer: mj.Quant(8))
    assert_close(fits["",][1], mj.calibrate(layer, w, [0.9 * x for x in xs])[""])
    for want, got in streams.outputs:
        assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


def test_a_wide_input_is_summed_in_panels(fits):
    batches = [normal(4, 2 * panels._HEIGHT + 8, seed=seed) for seed in range(2)]
    scheme = mj.Quant(method="search")
    mj.compress(lambda w, x: x @ w, normal(batches[0].shape[1], 4), scheme=scheme, calibration=batches)
    assert_close(fits["",][1], moment(np.concatenate(batches)))


@pytest.mark.slow
def test_long_attention_runs_on_the_kernels_and_gives_the_same_moment(fits, monkeypatch, kernels_ran):
    def attended(x):
        scores = jnp.where(jnp.tri(len(x), dtype=bool), x @ x.T / WIDTH, -jnp.inf)
        return jax.nn.softmax(scores) @ x

    monkeypatch.setattr(segments, "_MANY_SCORES", 1)
    batches = inputs(2)
    mj.compress(lambda w, x: attended(x) @ w, STACKS["up"][0], scheme=COARSE, calibration=batches)
    assert_close(fits["",][1], moment(np.concatenate([attended(x) for x in batches])))


def test_tables_and_shared_inputs(fits):
    def apply(params, ids):
        x = params["tied"][ids] + params["table"][ids]
        return ((x @ params["q"]) * (x @ params["k"])) @ params["tied"].T

    params = {name: normal(WIDTH, WIDTH, seed=n) for n, name in enumerate(("tied", "table", "q", "k"))}
    batches = [np.arange(WIDTH)] * 2
    small = jax.device_get(mj.decompress(mj.compress(apply, params, scheme=COARSE, calibration=batches)))
    z = params["tied"] + small["table"]
    assert fits["q",][1] is fits["k",][1]
    assert_close(fits["q",][1], moment(z))
    assert not np.array_equal(fits["q",][0], params["q"])
    np.testing.assert_array_equal(fits["tied",][0], params["tied"])  # a correction would spoil the lookups
    assert_close(fits["tied",][1], moment((z @ small["q"]) * (z @ small["k"])))


REUSES = {
    "twice": lambda w, x: jnp.tanh(x @ w[0]) @ w[0],
    "recurrence": lambda w, x: lax.scan(lambda x, _: (jnp.tanh(x @ w[1]), None), x, length=50)[0] + x,
    "while": lambda w, x: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] @ w[s[0]]), (0, x))[1],
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w[0], lambda: x @ w[1]),
    "routed": lambda w, x: jnp.einsum("ni,nio->no", x, w[x[:, :3].argmax(axis=1)]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "twice")) for name in REUSES]
)
def test_reused_weights_get_float_moments_and_later_layers_their_errors(name, fits):
    def apply(params, x):
        return REUSES[name](params["w"], x) @ params["head"]

    params, batches = {"w": STACKS["up"] / 2, "head": STACKS["down"][0]}, inputs(2)
    small = mj.decompress(mj.compress(apply, params, scheme=COARSE, calibration=batches))
    assert_close([fits["w", index][1] for index in range(3)], mj.calibrate(apply, params, batches)["w"])
    z = np.concatenate([jax.jit(REUSES[name])(small["w"], x) for x in batches])
    assert_close(fits["head",][1], moment(z))


@pytest.mark.slow
def test_batches_that_differ_in_shape_and_route(fits):
    def apply(params, x, is_long, *, gain):
        return gain * (x @ params["first"] if is_long else x) @ params["last"]

    def batches():
        buffer = np.empty((8, WIDTH), np.float32)
        for x, is_long in zip(xs, (False, True, False, False), strict=True):
            buffer[: len(x)] = x
            yield buffer[: len(x)], is_long

    params = {"first": STACKS["up"][0], "last": STACKS["up"][1]}
    xs = [*inputs(2, 8), *inputs(1, 0), *inputs(1, 5, seed=3)]
    options = {"scheme": COARSE, "calibration": batches(), "kwargs": {"gain": np.float32(2)}}
    small = mj.decompress(mj.compress(apply, params, xs[0], True, **options))
    assert_close(fits["first",][1], moment(xs[1]))
    assert_close(fits["last",][1], moment(2 * np.concatenate([xs[0], xs[1] @ small["first"], xs[3]])))


def test_blocks_in_turn_give_what_the_whole_model_does():
    streams, want = (
        Streams(inputs(4), inputs(4)),
        mj.compress(looped, STACKS, scheme=COARSE, calibration=inputs(4)),
    )
    for index in range(3):
        small = compress_part(lambda layer, x: block(x, layer), pick(STACKS, index), streams, COARSE)
        streams.exact, streams.lossy = map(list, zip(*streams.outputs, strict=True))
        assert_close(mj.unpack(small["down"]), mj.unpack(want["down"])[index])
    assert_close(streams.exact[0], looped(STACKS, inputs(1)[0]))


@pytest.mark.slow
def test_only_the_work_grows_with_depth(monkeypatch):
    def measure(depth):
        streams, held, advance = Streams(inputs(2), inputs(2)), [], BatchRun.advance
        params = {name: np.resize(stack, (depth, WIDTH, WIDTH)) for name, stack in STACKS.items()}
        with monkeypatch.context() as patch:
            patch.setattr(BatchRun, "advance", lambda self: (advance(self), held.append(len(self._lossy))))
            compress_part(scanned, params, streams, COARSE)
        return len(held), max(held), len(streams.compiled)

    (shallow_work, *shallow), (deep_work, *deep) = measure(3), measure(12)
    assert deep == shallow and deep_work <= 4 * shallow_work


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_types_are_kept(dtype):
    params, batches = jax.tree.map(lambda each: each.astype(dtype), (STACKS, inputs(8)))
    small = mj.compress(scanned, params, scheme=COARSE, calibration=batches)
    assert mj.decompress(small)["up"].dtype == dtype
    plain = mj.compress(scanned, params, batches[0], scheme=COARSE)
    assert error(scanned, params, small, batches[0]) < 0.7 * error(scanned, params, plain, batches[0])


@pytest.mark.parametrize(
    "scheme", [mj.Dense(), mj.Quant(method="minmax"), mj.Sparse(0.5, method="magnitude")]
)
def test_methods_without_data_ignore_it(scheme):
    got = mj.compress(looped, STACKS, scheme=scheme, calibration=inputs(2))
    jax.tree.map(np.testing.assert_array_equal, got, mj.compress(looped, STACKS, *inputs(1), scheme=scheme))


def test_progress_bar_shows_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    for progress in (True, False):
        mj.compress(lambda w, x: x @ w, STACKS["up"][0], calibration=inputs(2), progress=progress)
        assert ("Calibrating" in capsys.readouterr().err) == progress


X, W = inputs(1, 4)[0], STACKS["up"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": [X[:0], X[:0]]}, "only empty arrays"),
        ({"calibration": [X, X[:0]]}, "has 1 batch, but needs at least 2"),
        ({"calibration": [X, X], "moments": {}}, "both moments= and calibration="),
        ({"calibration": X}, "calibration is an array"),
        ({"calibration": {"w": W}}, "goes in moments="),
        ({"calibration": [X, jax.ShapeDtypeStruct(X.shape, X.dtype)]}, "batch 1 .* has no values"),
        ({"calibration": [X, X, X * np.nan]}, "batch 2 .* gives 'w' an input that is not finite"),
        ({"calibration": [X * np.nan, X * np.nan, X, X]}, "batch 0 .* is not finite"),
        ({"calibration": [X, X * 1e30]}, "batch 1 .* or whose square is not"),
        ({"calibration": [X, X[:, :7]]}, r"batch 1 \(float32\[4, 7\]\) does not fit"),
        ({"calibration": [(X, X), X]}, "batch 0 .* does not fit"),
        ({"calibration": [X, X], "params": {"w": W * np.inf}}, r"'w'\[0, 0\] is -?inf"),
    ],
)
def test_bad_input_is_refused_by_name(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mj.compress(lambda params, x: x @ params["w"], **{"params": {"w": W}} | options)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1024, 4608])
def test_the_panels_of_a_deep_convolution_make_its_whole_moment(depth):
    x = np.arange(depth, dtype=np.float32)
    whole = np.outer(x, x)[None]
    parts = [jnp.asarray(whole[:, start:end, :end]) for start, end in panels.panel_rows(depth)]
    assert (np.asarray(panels.mirrored(parts)) == whole).all()

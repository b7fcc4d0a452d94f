import functools
import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import mnnjax as mj
from mnnjax import explore
from mnnjax._compress.solvers.knapsack import least_cost


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def apply(params, x, temperature=1.0):
    """Three branches of very unequal weight in the result, and a head."""
    branches = zip(params["branches"], (0.1, 1, 0.01), strict=True)
    hidden = sum(share * jnp.tanh(x @ weight) for weight, share in branches)
    return (hidden @ params["head"] + params["bias"]) / temperature


PARAMS = {
    "branches": [normal(64, 64, seed=seed) / 8 for seed in range(3)],
    "head": normal(64, 32, seed=3) / 4,
    "bias": normal(32),
}
BATCHES = [normal(200, 64, seed=4), normal(56, 64, seed=5)]
X = np.concatenate(BATCHES)


@pytest.fixture(scope="module")
def small():
    return mj.compress(apply, PARAMS, X, scheme=mj.Quant(4))


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def kl_divergence(expected, actual):
    p, q = (scipy.special.softmax(np.asarray(each, np.float64), axis=-1) for each in (expected, actual))
    return scipy.special.rel_entr(p, q).sum(axis=-1).mean()


def decibels(signal, noisy):
    return 20 * np.log10(np.linalg.norm(signal) / np.linalg.norm(noisy - signal))


def test_report_matches_its_definitions(small):
    moments = mj.calibrate(apply, PARAMS, BATCHES)
    report = explore.compare(
        apply, PARAMS, small, iter(BATCHES), sensitivity="swap", moments=moments, kwargs={"temperature": 2.0}
    )

    dense = mj.decompress(small)
    expected, actual = apply(PARAMS, X, 2), apply(dense, X, 2)
    assert (report.nbytes, report.dense_nbytes) == (nbytes(small), nbytes(PARAMS))
    assert report.kl == pytest.approx(kl_divergence(expected, actual), rel=1e-3)
    assert report.top1 == np.mean(expected.argmax(-1) == actual.argmax(-1)) < 1
    assert report.snr_db == pytest.approx(decibels(expected, actual), abs=0.01)
    head, branch = report.layers.loc["head"], report.layers.loc["branches/1"]
    assert (head.bytes, head.dense_bytes) == (small["head"].nbytes, PARAMS["head"].nbytes)
    assert head.snr_db == pytest.approx(decibels(PARAMS["head"], dense["head"]), abs=0.01)
    alone = apply(PARAMS | {"head": dense["head"]}, X, 2)
    assert head.sensitivity == pytest.approx(kl_divergence(expected, alone), rel=1e-3)
    outputs = (X @ tree["branches"][1] for tree in (PARAMS, dense))
    assert branch.output_snr_db == pytest.approx(decibels(*outputs), abs=0.01)
    assert "top-1 agreement" in repr(report) and "branches/1" in repr(report)


@pytest.mark.parametrize("logits", [True, False])
def test_gradient_estimate_agrees_with_swapping(small, logits):
    estimated, swapped = (
        explore.compare(apply, PARAMS, small, BATCHES, sensitivity=method, logits=logits)
        for method in ("gradient", "swap")
    )
    # An estimate from four random probes, of values that span four decades.
    np.testing.assert_allclose(estimated.layers.sensitivity, swapped.layers.sensitivity, rtol=0.3)
    assert math.isnan(estimated.kl) == math.isnan(estimated.top1) == (not logits)


def test_small_divergence_keeps_its_digits():
    wide = mj.compress(
        apply, PARAMS, X, scheme=lambda layer: mj.Quant(8) if layer.path == "branches/2" else None
    )
    report = explore.compare(apply, PARAMS, wide, [X], sensitivity=None)
    expected = kl_divergence(apply(PARAMS, X), apply(mj.decompress(wide), X))
    assert expected < 1e-8 and report.kl == pytest.approx(expected, rel=0.05)


def test_own_metric_sees_both_models(small):
    labels = apply(PARAMS, X).argmax(-1)

    def accuracy(apply, params):
        return float(np.mean(apply(params, X).argmax(-1) == labels))

    report = explore.compare(apply, PARAMS, small, [X], metric=accuracy, sensitivity=None)
    assert (report.dense_metric, report.metric) == (1, report.top1)


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min])
def test_masked_logits(small, mask):
    def masked(params, x):
        return jnp.where(np.arange(32) < 20, apply(params, x), mask)

    report, plain = (
        explore.compare(function, PARAMS, small, [X])
        for function in (masked, lambda p, x: apply(p, x)[:, :20])
    )
    assert (report.kl, report.top1, report.snr_db) == pytest.approx(
        (plain.kl, plain.top1, plain.snr_db), 1e-3
    )
    assert (report.layers.sensitivity > 0).all()


def test_nothing_packed_is_a_perfect_match():
    report = explore.compare(apply, PARAMS, PARAMS, [X])
    assert (report.kl, report.top1, report.snr_db, len(report.layers)) == (0, 1, math.inf, 0)
    assert "100.0%" in repr(report)


def test_model_with_static_leaves():
    model = eqx.nn.MLP(64, 32, 64, 1, key=jax.random.key(0))

    def run(model, x):
        return jax.vmap(model)(x)

    report = explore.compare(run, model, mj.compress(run, model, X, scheme=mj.Quant(4, method="minmax")), [X])
    assert list(report.layers.index) == ["layers/0/weight", "layers/1/weight"]
    assert 0.5 < report.layers.sensitivity.sum() / report.kl < 2


def test_tied_table_and_scanned_layers():
    table = jnp.asarray(normal(50, 64) / 4)
    params = {"embed": table, "head": table, "layers": normal(3, 64, 64, seed=1) / 8}

    def run(params, ids):
        x = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), params["embed"][ids], params["layers"])[0]
        return x @ params["head"].T / 4

    ids = np.arange(50)
    small, moments = (
        mj.compress(run, params, ids, scheme=mj.Quant(4, method="minmax")),
        mj.calibrate(run, params, [ids]),
    )
    report = explore.compare(run, params, small, [ids], moments=moments)

    assert list(report.layers.index) == ["embed", "layers"]
    assert report.dense_nbytes == table.nbytes + params["layers"].nbytes
    assert report.layers.output_snr_db["embed"] > report.layers.output_snr_db["layers"] + 15
    assert 0.5 < report.layers.sensitivity.sum() / report.kl < 2


def test_function_without_a_gradient_is_pointed_to_swapping():
    def run(params, x):
        return jax.lax.while_loop(lambda x: jnp.abs(x).max() > 2, lambda x: jnp.tanh(x @ params["w"]), x)

    params = {"w": normal(64, 64) / 8}
    small = mj.compress(run, params, X, scheme=mj.Quant(4, method="minmax"))
    with pytest.raises(ValueError, match='sensitivity="swap"'):
        explore.compare(run, params, small, [X])
    report = explore.compare(run, params, small, [X], sensitivity="swap")
    assert report.layers.sensitivity["w"] == pytest.approx(report.kl, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batches": []}, "batches is empty"),
        ({"batches": X}, "batches is an array"),
        ({"batches": [X[:0]]}, r"batch 0 \(float32\[0, 64\]\) gives an empty output"),
        ({"batches": [X, X[:, :60]]}, r"batch 1 \(float32\[256, 60\]\) does not fit"),
        ({"batches": [X, X * np.nan]}, "batch 1 .* not finite"),
        ({"apply": lambda p, x: (apply(p, x), x)}, "gives tuple"),
        ({"apply": lambda p, x: apply(p, x)[:, :1]}, "logits=False"),
        ({"params": PARAMS | {"head": normal(64, 64), "bias": normal(64)}}, "at 'head'"),
        ({"sensitivity": True}, "sensitivity=True"),
    ],
)
def test_compare_refuses_bad_input(small, changes, message):
    with pytest.raises((TypeError, ValueError), match=f"compare: .*{message}"):
        explore.compare(**{"apply": apply, "params": PARAMS, "small": small, "batches": [X]} | changes)


@pytest.mark.slow
def test_sweep_has_a_row_for_each_scheme(small):
    def head_only(layer):
        return mj.Quant(8) if layer.path == "head" else None

    schemes = [mj.Quant(), mj.Sparse(0.5, block_oc=8), head_only]
    table = explore.sweep(apply, PARAMS, schemes, [X], metric=lambda f, p: f(p, X).max(), timed_batch=X[:1])

    assert list(table.index) == ["original", "Quant(bits=4)", "Sparse(sparsity=0.5, block_oc=8)", "head_only"]
    assert list(table) == ["bytes", "kl", "top1", "snr_db", "metric", "seconds", "speedup"]
    assert table.loc["original", ["bytes", "kl", "top1", "speedup"]].tolist() == [nbytes(PARAMS), 0, 1, 1]
    row, output = table.loc["Quant(bits=4)"], apply(mj.decompress(small), X)
    assert row.bytes == nbytes(small) and row.metric == pytest.approx(float(output.max()), rel=1e-4)
    assert row.kl == pytest.approx(kl_divergence(apply(PARAMS, X), output), rel=1e-3)
    assert table.kl.argsort().tolist() == [0, 3, 1, 2] and (table.seconds > 0).all()


def test_sweep_uses_moments_and_keeps_names_as_text(calibration, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    x = calibration(64)[1][:512] / 4
    schemes = {"[/bold]": mj.Quant(method="minmax"), "calibrated": mj.Quant()}
    table = explore.sweep(apply, PARAMS, schemes, [x], moments=mj.calibrate(apply, PARAMS, [x]))
    assert table.kl["calibrated"] < 0.7 * table.kl["[/bold]"]
    assert "1 of 2: [/bold]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("schemes", "message"),
    [
        (mj.Quant(), "must be a list"),
        ([mj.Quant], "must be a scheme"),
        ([mj.Quant(), mj.Quant(4)], "2 rows would be named"),
        ({"original": mj.Quant()}, "2 rows would be named 'original'"),
    ],
)
def test_sweep_refuses_bad_schemes(schemes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        explore.sweep(apply, PARAMS, schemes, [X])


@pytest.mark.parametrize("seed", range(10))
def test_least_cost_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    sizes = [rng.integers(1, 30, rng.integers(1, 4)) for _ in range(7)]
    harms = [rng.random(len(size)) for size in sizes]
    budget = sum(size.min() for size in sizes) + 4 * seed

    def total(values, picks):
        return sum(own[pick] for own, pick in zip(values, picks, strict=True))

    fitting = (p for p in itertools.product(*map(range, map(len, sizes))) if total(sizes, p) <= budget)
    assert tuple(least_cost(sizes, harms, budget)) == min(fitting, key=functools.partial(total, harms))


@pytest.mark.parametrize(
    ("spare", "widened"),
    [(0, []), (2047, ["head"]), (3072, ["branches/1", "head"]), (5120, ["branches/0", "branches/1", "head"])],
)
def test_bits_go_where_they_help_most(small, spare, widened):
    chosen = explore.allocate_bits(apply, PARAMS, [X], nbytes(small) + spare)

    assert list(chosen.layers.index[chosen.layers.bits == 8]) == widened
    assert chosen.nbytes == nbytes(chosen.small) <= nbytes(small) + spare
    again = mj.compress(apply, PARAMS, X, scheme=chosen)
    assert jax.tree.all(jax.tree.map(np.array_equal, again, chosen.small))


def test_allocation_keeps_a_tied_table_wide_and_uses_the_scheme():
    params = {"table": jnp.asarray(normal(50, 64) / 4), "w": normal(64, 64, seed=1) / 8}

    def run(params, ids):
        return params["table"][ids] @ params["w"] @ params["table"].T

    ids, scheme = np.arange(50), mj.Quant(block_size=16, symmetric=True)
    moments = mj.calibrate(run, params, [ids])
    expected = mj.compress(run, params, ids, scheme=scheme, moments=moments)
    chosen = explore.allocate_bits(
        run, params, [ids], nbytes(expected), scheme=scheme, moments=moments, sensitivity="swap"
    )
    assert chosen.layers.bits.to_dict() == {"table": 8, "w": 4}
    assert jax.tree.all(jax.tree.map(np.array_equal, expected, chosen.small))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"budget": 100}, r"budget=100 is under the \d+ bytes"),
        ({"budget": "1 MB"}, "budget='1 MB'"),
        ({"budget": math.nan}, "budget=nan"),
        ({"bits": 4}, "bits=4 must list"),
        ({"bits": (4, 16)}, "bits=16"),
        ({"scheme": mj.Sparse(0.5)}, "must be a Quant"),
        ({"sensitivity": None}, "sensitivity=None"),
        ({"batches": []}, "batches is empty"),
    ],
)
def test_allocate_bits_refuses_bad_input(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        explore.allocate_bits(apply, PARAMS, **{"batches": [X], "budget": 1e6} | changes)


def bigram(table, ids):
    return table[ids]


def test_perplexity_and_its_standard_error():
    table, tokens = normal(20, 20), np.random.default_rng(0).integers(0, 20, (3, 40))
    loss = -scipy.special.log_softmax(table, axis=1)[tokens[:, :-1], tokens[:, 1:]].ravel()

    result = explore.perplexity(bigram, table, tokens)

    assert float(result) == pytest.approx(np.exp(loss.mean()), rel=1e-5)
    assert result.standard_error == pytest.approx(result.value * loss.std(ddof=1) / np.sqrt(117), rel=1e-4)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([], "must be integers"),
        ("some text", "must be integers"),
        ([[1]], "at least 2"),
        ([[1.0, 2.0]], "float64"),
        ([[1, 20]], "vocabulary has 20"),
        ([[1, -100]], "from -100"),
    ],
)
def test_perplexity_refuses_bad_tokens(tokens, message):
    with pytest.raises(ValueError, match=message):
        explore.perplexity(bigram, normal(20, 20), tokens)


def test_perplexity_refuses_what_is_not_logits():
    with pytest.raises(ValueError, match=r"gave \(1, 20\)"):
        explore.perplexity(lambda table, ids: table[ids[:, -1]], normal(20, 20), [1, 2, 3])


def test_keyword_arguments_may_have_any_name():
    def keyed(params, x, *, key, values):
        return x @ params["head"] * key * values

    params = {"head": PARAMS["head"]}
    small = mj.compress(lambda params, x: x @ params["head"], params, X, scheme=mj.Quant(4, method="minmax"))
    report = explore.compare(keyed, params, small, [X], kwargs={"key": 0.5, "values": 2})
    assert report.layers.sensitivity["head"] == pytest.approx(report.kl, rel=0.3)


def test_pruned_layers_get_their_true_sensitivity_by_default():
    small = mj.compress(apply, PARAMS, 0 * X, scheme=mj.Sparse(0.5))
    default, swapped = (
        explore.compare(apply, PARAMS, small, [X], backend="reference", **options).layers.sensitivity
        for options in ({}, {"sensitivity": "swap"})
    )
    np.testing.assert_array_equal(default, swapped)

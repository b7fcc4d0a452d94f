"""Moments equal those of the inputs that each layer saw."""

import collections
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mnnjax as mj
from support.layers import LAYERS
from support.model_checks import normal


def moment(*batches):
    rows = np.concatenate(batches).astype(np.float64)
    return rows.T @ rows / len(rows)


def assert_moment(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize("name", sorted(set(LAYERS) - {"no rows"}))
def test_moment_predicts_the_energy_of_the_output(name):
    """The mean of y² is wᵀ M w only if M is in the order that the packers expect."""
    apply, weight_shape, x_shape, _ = LAYERS[name]
    w, x = normal(*weight_shape), normal(*x_shape, seed=1) + 0.2
    packed = mj.compress(apply, w, x, scheme=lambda layer: mj.Dense())
    rows = mj.canonical(packed)["weight"].reshape(packed.groups, packed.spec.group_outputs, -1)
    moments = mj.calibrate(apply, w, [(x,)])[""].reshape(packed.groups, *rows.shape[-1:] * 2)
    predicted = np.einsum("goi,gij,goj->go", rows, moments, rows).mean()
    assert predicted == pytest.approx(np.square(np.asarray(jax.jit(apply)(w, x))).mean(), rel=1e-4)


def test_batches_of_any_size_and_shared_inputs():
    def apply(params, x, *, twice):
        return (
            x @ params["q"],
            params["k"] @ x[0],
            x @ params["v"],
            x @ params["u"],
            (twice * x) @ params["u"],
        )

    params = {name: normal(6, 6, seed=n) for n, name in enumerate("qkvu")}
    batches = [normal(3, 6), normal(5, 6), normal(1, 6)]
    moments = mj.calibrate(apply, params, iter(batches), kwargs={"twice": 2})
    assert moments["q"] is moments["v"]
    assert_moment(moments["q"], moment(*batches))
    assert_moment(moments["k"], moment(*(x[:1] for x in batches)))
    assert_moment(moments["u"], moment(*batches, *(2 * x for x in batches)))


def test_each_layer_of_a_scan_and_only_branches_that_ran():
    def apply(params, x):
        x = lax.scan(jax.checkpoint(lambda x, w: (x @ w, None)), x, params["stack"], reverse=True)[0]
        return lax.cond(jnp.isnan(x).any(), lambda: x @ params["never"], lambda: x @ params["always"])

    params, x = (
        {"stack": normal(2, 32, 32), "never": normal(32, 32), "always": normal(32, 32, seed=1)},
        normal(5, 32),
    )
    moments = mj.calibrate(apply, params, [(x,)])
    first, second = params["stack"][::-1]
    assert_moment(moments["stack"], np.stack([moment(x @ first), moment(x)]))
    assert_moment(moments["always"], moment(x @ first @ second))
    assert not moments["never"].any()
    small = mj.compress(apply, params, x, moments=moments, scheme=mj.Quant(4))
    want = mj.pack_quant(first, method="gptq", input_moment=moments["stack"][1])
    np.testing.assert_array_equal(mj.unpack(small["stack"])[1], mj.unpack(want))
    assert np.isfinite(mj.unpack(small["never"])).all()


@pytest.mark.parametrize("scheme", [mj.Quant(bits=3), mj.Sparse(0.5)])
def test_moments_lower_the_error(scheme):
    def apply(params, ids):
        return (params["table"][ids] @ normal(16, 64)) @ params["w"]

    params, ids = {"table": normal(100, 16), "w": normal(64, 32)}, np.arange(100)

    def error(scheme, moments=None):
        w = mj.decompress(mj.compress(apply, params, ids, scheme=scheme, moments=moments))["w"]
        return jnp.square(apply(params | {"w": w}, ids) - apply(params, ids)).mean()

    # Left to itself, Quant would make up ids, which here are as good as the real ones.
    assert error(scheme, mj.calibrate(apply, params, [(ids,)])) < error(scheme._without_data()) / 2


@pytest.mark.parametrize("scheme", [mj.Quant(method="gptq"), mj.Sparse(0.5, method="weighted")])
def test_a_method_without_data_names_the_keywords_of_compress(scheme):
    with pytest.raises(ValueError, match="pass calibration= or moments="):
        mj.compress(lambda w, x: x @ w, normal(64, 32), normal(2, 64), scheme=scheme)


def test_batches_are_streamed_and_traced_once():
    alive, traces = [], []

    def batches():
        for seed in range(8):
            assert sum(reference() is not None for reference in alive) <= 2
            x = normal(4, 6, seed=seed)
            alive.append(weakref.ref(x))
            yield (x,)

    mj.calibrate(lambda w, x: traces.append(1) or x @ w, normal(6, 6), batches())
    assert (len(alive), len(traces)) == (8, 1)


def test_progress_bar_shows_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    for progress in (True, False):
        mj.calibrate(jnp.dot, normal(6, 6), [normal(6)], progress=progress)
        assert ("Calibrating" in capsys.readouterr().err) == progress


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "batches is empty"),
        ([normal(0, 6)], "only empty arrays"),
        ([normal(2, 6), normal(2, 6) * np.nan], "batch 1 .* gives 'w' an input that is not finite"),
        ([normal(2, 6), normal(2, 7)], r"batch 1 \(float32\[2, 7\]\) does not fit"),
        ([(normal(2, 6), normal(2))], "batch 0 .* does not fit"),
    ],
)
def test_bad_data_is_refused_by_name(batches, message):
    with pytest.raises(ValueError, match=message):
        mj.calibrate(lambda params, x: x @ params["w"], {"w": normal(6, 6)}, batches)


def test_static_batches_that_hold_arrays():
    batches = [collections.UserDict(x=normal(3, 4, seed=seed)) for seed in range(2)]
    moments = mj.calibrate(lambda params, batch: batch["x"] @ params["w"], {"w": normal(4, 4)}, batches)
    np.testing.assert_allclose(moments["w"], moment(*(batch["x"] for batch in batches)), atol=1e-6)

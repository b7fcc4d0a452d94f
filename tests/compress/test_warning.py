"""`compress` follows a named scheme, and says so if that wrecks the outputs on the inputs at hand."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._compress.calibration import streams
from mnnjax._compress.calibration.streams import BatchRun

pytestmark = pytest.mark.filterwarnings("error:compress. this scheme wrecks")

RNG = np.random.default_rng(0)
PARAMS = {name: RNG.standard_normal((64, 64), "f") / 8 for name in ("up", "down")}
X = RNG.standard_normal((8, 64), "f")


def apply(params, x):
    return {"logits": jnp.tanh(x @ params["up"]) @ params["down"] - 50, "input": x}


def test_the_warning_has_the_output_the_figure_and_the_way_out():
    with pytest.warns(UserWarning, match=r"example arguments.*\['logits'\].*as calibration") as caught:
        small = mj.compress(apply, PARAMS, X, scheme=mj.Sparse(0.5))
    assert caught[0].filename == __file__
    assert np.mean(mj.decompress(small)["up"] == 0) == 0.5
    want, got = (apply(tree, X)["logits"] for tree in (PARAMS, mj.decompress(small)))
    expected = 100 * np.sqrt((got - want).var(axis=1).sum() / want.var(axis=1).sum())
    assert int(re.search(r"(\d+)%", str(caught[0].message))[1]) == pytest.approx(expected, abs=1)


def test_a_calibrated_model_is_tried_on_the_batches_held_back():
    with pytest.warns(UserWarning, match="last quarter of the calibration.*Use more bits"):
        mj.compress(apply, PARAMS, scheme=mj.Sparse(0.95), calibration=list(RNG.normal(size=(2, 256, 64))))


def test_a_scheme_that_keeps_the_outputs_is_silent():
    assert mj.compress(apply, PARAMS, X, scheme=mj.Quant(4))["up"].bits == 4


@pytest.fixture
def runs(monkeypatch):
    found, results = [], BatchRun.results
    monkeypatch.setattr(BatchRun, "results", lambda run: found.append(results(run)) or found[-1])
    return found


@pytest.mark.parametrize("example", [0 * X, 0 * X + 1, jax.ShapeDtypeStruct(X.shape, X.dtype)])
def test_an_example_without_data_is_not_run(example, runs):
    mj.compress(apply, PARAMS, example, scheme=mj.Sparse(0.9))
    assert not runs


def test_the_default_scheme_and_huge_activations_are_not_run(runs, monkeypatch):
    mj.compress(apply, PARAMS, X)
    monkeypatch.setattr(streams, "_MOST_VALUES", X.size - 1)
    mj.compress(apply, PARAMS, X, scheme=mj.Sparse(0.9))
    assert not runs


def test_only_the_first_items_are_run_if_the_function_takes_them(runs):
    many = np.tile(X, (4, 1))
    for function in (apply, lambda params, x: apply(params, x + many)):
        with pytest.warns(UserWarning, match="wrecks"):
            mj.compress(function, PARAMS, many, scheme=mj.Sparse(0.9))
    assert [len(exact["logits"]) for exact, _ in runs] == [8, 32]

"""Races every row of MNN's table against MNN's own runtime, on random operands and attributes."""

import jax
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._formats.mnn.table import ROWS
from support.mnn_draws import DRAWS, Draw
from support.runtimes import run_mnn

VARIETY = {"BinaryOp": 5, "UnaryOp": 5, "Interp": 2, "Pooling": 2, "Reduction": 2}  # rows of many operators


def race(folder, kind, seeds):
    """Compiles all draws as one program, which is what takes the time."""
    draws, wanted, runs = [Draw(kind, seed) for seed in seeds], [], []
    for seed, draw in zip(seeds, draws, strict=True):
        theirs = Draw(kind, seed, is_for_mnn=True)
        wanted.append(run_mnn(theirs.save(folder / f"{seed}-mnn.mnn"), theirs.inputs, theirs.outputs))
        runs.append(mj.import_model(draw.save(folder / f"{seed}.mnn")))

    def apply(inputs):
        results = [model.apply(params, **named) for (model, params), named in zip(runs, inputs, strict=True)]
        return [list(result.values()) for result in results]

    results = (apply if kind == "Range" else jax.jit(apply))([draw.inputs for draw in draws])
    for seed, draw, ours, theirs in zip(seeds, draws, results, wanted, strict=True):
        for got, want in zip(ours, theirs.values(), strict=True):
            bound = (
                draw.bound * np.abs(want[np.isfinite(want)]).max(initial=0) if want.dtype.kind == "f" else 0
            )
            np.testing.assert_allclose(got, want, rtol=0, atol=bound, strict=True, err_msg=f"seed {seed}")


def test_every_row_has_draws():
    assert DRAWS.keys() == ROWS.keys()


@pytest.mark.parametrize("kind", ROWS)
def test_a_few_draws(tmp_path, kind):
    race(tmp_path, kind, range(VARIETY.get(kind, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ROWS)
def test_many_draws(tmp_path, kind):
    race(tmp_path, kind, range(5, 5 + 24 * VARIETY.get(kind, 1)))

"""`allocate_sparsity` removes what it is asked to, where that does the least harm."""

import itertools

import jax
import numpy as np
import pytest

import mnnjax as mj
from mnnjax import explore

RNG = np.random.default_rng(0)
GAINS = {"loud": 0.1, "middle": 0.03, "quiet": 0.003}
PARAMS = {name: RNG.standard_normal((64, 32), "f") for name in GAINS}
X = RNG.standard_normal((200, 64), "f")


def apply(params, x):
    return sum(x @ params[name] * gain for name, gain in GAINS.items())


def zeros(small):
    return np.mean([np.asarray(weight) == 0 for weight in jax.tree.leaves(mj.decompress(small))])


def test_it_finds_the_best_of_all_choices():
    levels = (0, 0.25, 0.5, 0.75)
    chosen = explore.allocate_sparsity(apply, PARAMS, [X], 0.4, levels=levels)

    def error(choice):
        pruned = {name: mj.prune(PARAMS[name], level) for name, level in zip(GAINS, choice, strict=True)}
        return np.square(apply(jax.device_get(pruned), X) - apply(PARAMS, X)).sum()

    best = min((each for each in itertools.product(levels, repeat=3) if np.mean(each) >= 0.4), key=error)
    assert tuple(chosen.layers.sparsity) == best == (0, 0.5, 0.75)
    assert zeros(chosen.small) == pytest.approx(chosen.sparsity)
    assert isinstance(chosen.small["loud"], mj.DenseResource)
    assert "41.7% removed, 1 of 3 layers dense" in repr(chosen)
    jax.tree.map(np.testing.assert_array_equal, mj.compress(apply, PARAMS, X, scheme=chosen), chosen.small)


@pytest.mark.slow
@pytest.mark.parametrize("sparsity", [0, 0.1, 0.33, 0.95, 1])
def test_any_share_is_reached(sparsity):
    chosen = explore.allocate_sparsity(apply, PARAMS, [X], sparsity, sensitivity="gradient")
    assert sparsity - 1e-3 <= zeros(chosen.small) <= sparsity + 0.02


@pytest.mark.slow
def test_stacks_moments_and_weights_that_are_sparse_already():
    def model(params, x):
        x = jax.lax.scan(lambda x, w: (x + jax.nn.relu(x @ w) / 100, None), x, params["stack"])[0]
        return x @ params["head"] / 8 + x @ params["hollow"]

    stack, hollow = RNG.standard_normal((2, 64, 64), "f"), mj.prune(PARAMS["quiet"], 0.75) / 8
    params = {"stack": stack, "head": PARAMS["loud"], "hollow": hollow, "unused": PARAMS["middle"]}
    moments = mj.calibrate(model, params, [X])
    chosen = explore.allocate_sparsity(model, params, [X], 0.5, moments=moments)
    assert (chosen.layers.sparsity["head"], chosen.layers.sparsity["hollow"]) == (0, 0.75)
    report = explore.compare(model, params, chosen.small, [X], sensitivity="swap")
    np.testing.assert_allclose(
        chosen.layers.sensitivity, report.layers.sensitivity[chosen.layers.index], atol=1e-7
    )
    uniform = mj.compress(model, params, X, scheme=mj.Sparse(0.5), moments=moments)
    assert report.kl < explore.compare(model, params, uniform, [X], sensitivity=None).kl / 2
    in_sequence = mj.compress(model, params, scheme=chosen, calibration=np.split(X, 4))
    assert explore.compare(model, params, in_sequence, [X], sensitivity=None).kl < 1.1 * report.kl


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 50}, "sparsity=50 must be a number from 0 to 1"),
        ({"levels": (0, 0.25)}, "and reach sparsity=0.5"),
        ({"levels": 0.5}, "must list the sparsities"),
        ({"levels": (0, 75)}, "in levels: sparsity=75"),
        ({"scheme": mj.Quant()}, "must be a Sparse"),
        ({"sensitivity": None}, "sensitivity=None"),
        ({"batches": []}, "batches is empty"),
        ({"apply": lambda params, x: x}, "no layer that Sparse would prune"),
    ],
)
def test_bad_input_is_refused_by_name(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        explore.allocate_sparsity(
            **{"apply": apply, "params": PARAMS, "batches": [X], "sparsity": 0.5} | options
        )

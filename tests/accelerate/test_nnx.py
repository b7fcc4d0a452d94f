"""Stock modules of Flax NNX: transformed, saved and loaded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from support.file_checks import assert_same
from support.model_checks import assert_close, check, normal, reasons
from support.nnx_model import Nnx, nnx

IDS = np.arange(12, dtype=np.int32).reshape(2, 6)


def test_nnx_as_state_and_as_module():
    model = Nnx(nnx.Rngs(0))
    model.conv.bias[...] = normal(16)
    graph, state = nnx.split(model)
    for apply, params in ((lambda state, ids: nnx.merge(graph, state)(ids), state), (Nnx.__call__, model)):
        found = reasons(check(apply, params, IDS))
        del found["blocks/bias"]
        assert found == {
            "blocks/kernel": "linear + bias",
            "conv/kernel": "conv + bias + relu + scale + bias",
            "embed/embedding": "lookup; linear",
        }
    assert isinstance(model.conv.kernel[...], jax.Array)


class Accumulator(nnx.Module):
    def __init__(self):
        self.weight, self.total = nnx.Param(jnp.asarray(normal(32, 32))), nnx.Cache(jnp.zeros(32))

    def __call__(self, x):
        self.total[...] += x @ self.weight[...]
        return 2 * self.total[...]


@pytest.mark.parametrize("inner", [lambda f: f, nnx.jit], ids=["plain", "lifted"])
@pytest.mark.parametrize("outer", [lambda f: f, nnx.jit], ids=["eager", "nnx.jit"])
def test_nnx_state_changes_in_place(inner, outer):
    x = normal(32)
    small = mj.compress(Accumulator.__call__, Accumulator(), x)
    fast, once = outer(mj.accelerate(inner(Accumulator.__call__))), x @ mj.decompress(small).weight[...]
    assert_close([fast(small, x), fast(small, x), small.total[...]], [2 * once, 4 * once, 2 * once])
    assert isinstance(small.weight.get_value(), mj.QuantResource)


def test_nnx_dropout_draws_the_masks_that_it_would():
    def make():
        return nnx.Sequential(nnx.Linear(64, 64, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))

    x, plain = normal(2, 64), make()
    small = mj.compress(nnx.Sequential.__call__, make(), x, scheme=mj.Dense())
    fast = nnx.jit(mj.accelerate(nnx.Sequential.__call__))
    assert_close([fast(small, x) for _ in range(3)], [plain(x) for _ in range(3)])


def test_a_module_without_accelerate_says_the_way_out():
    small = mj.compress(Accumulator.__call__, Accumulator(), normal(32))
    with pytest.raises(TypeError, match=r"is not an array.*accelerate"):
        small(normal(32))


def test_nnx_state_can_be_returned():
    x = normal(32)
    small = mj.compress(Accumulator.__call__, Accumulator(), x)
    graph, weights, state = nnx.split(small, nnx.Param, ...)

    def step(weights, state, x):
        model = nnx.merge(graph, weights, state)
        return model(x), nnx.state(model, nnx.Not(nnx.Param))

    fast = jax.jit(mj.accelerate(step, backend="reference"))
    y, _ = fast(weights, fast(weights, state, x)[1], x)
    assert_close(y, 4 * x @ mj.decompress(small).weight[...])


def test_nnx_state_is_saved(tmp_path):
    def make(seed):
        return nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed)))

    path, x = tmp_path / "state.safetensors", normal(9, 4)
    graph, state = nnx.split(make(0))
    mj.save(path, state)
    np.testing.assert_array_equal(nnx.merge(graph, mj.load(path, like=nnx.state(make(1))))(x), make(0)(x))

    small = jax.tree.map(
        lambda leaf: mj.pack_dense(leaf) if leaf.ndim == 2 else leaf, nnx.state(make(0), nnx.Param)
    )
    mj.save(path, small)
    assert_same(mj.load(path, like=nnx.state(make(1), nnx.Param)), small)
    assert isinstance(mj.load(path)["layers"][0]["kernel"], mj.DenseResource)

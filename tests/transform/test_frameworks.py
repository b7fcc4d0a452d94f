"""Stock modules of Flax linen, Flax NNX and Equinox, unchanged."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from transform.checks import assert_close, check, everything, normal, reasons

import mnnjax as mj

IDS = np.arange(12, dtype=np.int32).reshape(2, 6)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(16)(nn.gelu(nn.Dense(16)(x))), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(20, 16)
        x = nn.relu(nn.Conv(16, (3,))(embed(ids)))
        x = nn.MultiHeadDotProductAttention(2, name="attention")(nn.LayerNorm()(x))
        blocks = nn.scan(
            nn.remat(LinenBlock), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return embed.attend(blocks(name="blocks")(x, None)[0])


def test_linen(kernels_ran):
    params = jax.tree.map(
        lambda leaf: normal(*leaf.shape), jax.eval_shape(Linen().init, jax.random.key(0), IDS)
    )
    summary = check(Linen().apply, params, IDS, backend="opencl")
    found = {row.path.removeprefix("params/"): row.reason for row in summary if row.form != "array"}
    assert found.pop("attention/query/kernel").startswith("linear + bias, merged with")
    assert {path: reason.split(",")[0] for path, reason in found.items()} == {
        "Conv_0/kernel": "conv + bias + relu",
        "Embed_0/embedding": "lookup; linear",
        "attention/key/kernel": "linear + bias",
        "attention/value/kernel": "linear + bias",
        "attention/out/kernel": "linear + bias",
        "blocks/Dense_0/kernel": "linear",
        "blocks/Dense_1/kernel": "linear",
    }


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(20, 16, rngs=rngs)
        self.conv = nnx.Conv(16, 16, (3,), rngs=rngs)
        self.norm = nnx.BatchNorm(16, use_running_average=True, rngs=rngs)
        self.blocks = nnx.vmap(lambda seed: nnx.Linear(16, 16, rngs=nnx.Rngs(jax.random.key(seed))))(
            jnp.arange(2)
        )

    def __call__(self, ids):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def step(x, block):
            return jnp.tanh(nnx.remat(lambda block, x: block(x))(block, x))

        x = nnx.relu(nnx.jit(lambda conv, x: conv(x))(self.conv, self.embed(ids)))
        return self.embed.attend(step(self.norm(x), self.blocks))


@pytest.mark.filterwarnings("error:accelerate")  # its lifted calls hand back every variable, unchanged
def test_nnx_as_state_and_as_module():
    model = Nnx(nnx.Rngs(0))
    model.conv.bias[...] = normal(16)
    graph, state = nnx.split(model)
    for apply, params in ((lambda state, ids: nnx.merge(graph, state)(ids), state), (Nnx.__call__, model)):
        found = reasons(check(apply, params, IDS))
        del found["blocks/bias"]
        assert found == {
            "blocks/kernel": "linear",
            "conv/kernel": "conv + bias + relu",
            "embed/embedding": "lookup; linear",
        }
    assert isinstance(model.conv.kernel[...], jax.Array)


class Accumulator(nnx.Module):
    def __init__(self):
        self.weight, self.total = nnx.Param(jnp.asarray(normal(32, 32))), nnx.Cache(jnp.zeros(32))

    def __call__(self, x):
        self.total[...] += x @ self.weight[...]
        return 2 * self.total[...]


@pytest.mark.filterwarnings("error:accelerate")
def test_nnx_state_that_changes_is_returned_or_warned_of():
    model, x = Accumulator(), normal(32)
    small = mj.compress(Accumulator.__call__, model, x)
    for call in (Accumulator.__call__, nnx.jit(Accumulator.__call__)):
        with pytest.warns(UserWarning, match="changes 'total' in place"):
            jax.eval_shape(mj.accelerate(call), small, x)

    graph, weights, state = nnx.split(small, nnx.Param, ...)

    def step(weights, state, x):
        model = nnx.merge(graph, weights, state)
        return model(x), nnx.state(model, nnx.Not(nnx.Param))

    fast = jax.jit(mj.accelerate(step, backend="reference"))
    y, _ = fast(weights, fast(weights, state, x)[1], x)
    assert_close(y, 4 * x @ mj.decompress(small).weight[...])


class Equinox(eqx.Module):
    embed: eqx.nn.Embedding
    conv: eqx.nn.Conv1d
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __call__(self, ids):
        x = jax.nn.relu(self.conv(jax.vmap(self.embed)(ids).T)).T
        return jax.vmap(self.mlp)(self.attention(x, x, x))


def test_equinox():
    key = jax.random.key(0)
    model = Equinox(
        eqx.nn.Embedding(20, 16, key=key),
        eqx.nn.Conv1d(16, 16, 3, padding=1, key=key),
        eqx.nn.MultiheadAttention(2, 16, key=key),
        eqx.nn.MLP(16, 4, 16, 1, key=key),
    )

    def apply(model, ids):
        return jax.vmap(model)(ids)

    small = mj.compress(apply, model, IDS, scheme=everything)
    assert_close(
        eqx.filter_jit(mj.accelerate(apply))(small, IDS), eqx.filter_jit(apply)(mj.decompress(small), IDS)
    )
    found = reasons(mj.summary(apply, small, IDS))
    assert found["embed/weight"] == "lookup"
    assert found["conv/weight"] == "conv + bias + relu"
    assert found["attention/key_proj/weight"].startswith("linear, merged with")
    assert found["mlp/layers/0/weight"] == "linear + bias + relu"

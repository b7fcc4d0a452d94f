"""Stock modules of Flax linen and Equinox, unchanged."""

import equinox as eqx
import jax
import numpy as np

import mnnjax as mj
from support.linen_model import Linen
from support.model_checks import assert_close, check, everything, normal, reasons

IDS = np.arange(12, dtype=np.int32).reshape(2, 6)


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
        "blocks/Dense_0/kernel": "linear + bias + residual",
        "blocks/Dense_1/kernel": "linear + bias + gelu_tanh",
    }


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

"""In any model, each layer is fitted to the inputs that it has in the finished, compressed one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._compress.calibration.streams import Streams
from mnnjax._compress.compress import compress_part
from mnnjax.models import Llama
from support.model_checks import assert_close, normal
from support.random_programs import SHAPE, random_program

pytestmark = pytest.mark.slow

IDS = list(np.random.default_rng(0).integers(0, 20, (2, 2, 6), np.int32))


def untied(layer):
    return None if {"lookup", "linear"} <= set(layer.uses) else mj.Quant(3, block_size=8)


def check(fits, apply, params, batches):
    streams = Streams(batches, batches)
    lossy = mj.decompress(compress_part(apply, params, streams, untied))
    moments = mj.calibrate(apply, lossy, batches)
    fitted = {place: moment for place, (_, moment) in fits.items() if moment is not None}
    assert fitted
    for (path, *index), moment in fitted.items():
        assert_close(np.squeeze(moment), np.squeeze(moments[path][tuple(index)]), 1e-4)
    assert_close(streams.outputs[0], (apply(params, batches[0]), apply(lossy, batches[0])), 1e-4)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 6])
def test_random_programs(seed, fits):
    check(fits, *random_program(seed), [normal(*SHAPE, seed=n) * 4 for n in range(2)])


def test_linen(fits):
    from support.linen_model import Linen

    shapes = jax.eval_shape(Linen().init, jax.random.key(0), IDS[0])
    check(fits, jax.jit(Linen().apply), jax.tree.map(lambda leaf: normal(*leaf.shape), shapes), IDS)


def test_nnx(fits):
    from support.nnx_model import Nnx, nnx

    check(fits, Nnx.__call__, Nnx(nnx.Rngs(0)), IDS)


def test_scanned_llama_on_texts_of_different_lengths(fits):
    model = Llama(layers=2, heads=2, kv_heads=1, head_size=8, vocabulary=20, context=8, scan=True)
    outputs = dict.fromkeys(("q", "o", "gate", "up", "down"), 16) | {"k": 8, "v": 8}
    layers = {f"{name}_proj": normal(2, 16, size, seed=n) for n, (name, size) in enumerate(outputs.items())}
    layers |= {name: 1 + normal(2, 16) for name in ("input_layernorm", "post_attention_layernorm")}
    params = {"embed_tokens": normal(20, 16), "lm_head": normal(20, 16, seed=1), "norm": normal(16)}
    check(fits, jax.jit(model.apply), params | {"layers": layers}, [IDS[0], IDS[1][:1, :5]])


def test_nested_scans_experts_and_random_keys(fits):
    key = jax.random.key(0)

    def apply(params, x):
        def group(x, stack):
            return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), x), x, stack)

        x, states = jax.lax.scan(group, x * jax.random.bernoulli(key, 0.9, x.shape), params["stack"])
        return jnp.einsum("eni,eio->eno", states[:, 1] + x, params["experts"])

    params = {"stack": normal(2, 2, 8, 8), "experts": normal(2, 8, 8)}
    check(fits, jax.jit(apply), params, [normal(16, 8, seed=n) for n in range(2)])


def test_a_function_with_mutable_state_gets_float_moments(fits):
    def apply(params, x):
        state = jax.new_ref(x)
        state[...] += x @ params["first"]
        return state[...] @ params["last"]

    params, batches = {"first": normal(8, 8), "last": normal(8, 8, seed=1)}, [normal(16, 8)] * 2
    mj.compress(apply, params, scheme=untied, calibration=batches)
    assert_close(fits["last",][1], mj.calibrate(apply, params, batches)["last"])


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_batches_and_weights(kind):
    def apply(params, x):
        return jax.nn.relu(x @ params["first"]) + x @ params["last"] + (2 * x) @ params["more"]

    params = {name: normal(8, 8, seed=n) for n, name in enumerate(("first", "last", "more"))}
    batches = [normal(4, 3, 8, seed=n) for n in range(2)]
    want = mj.compress(apply, params, scheme=untied, calibration=batches)
    mesh = jax.make_mesh((2, 1), ("batch", "model"), (kind, kind))
    with jax.set_mesh(mesh):
        params, batches = (
            jax.device_put(params, jax.P(None, "model")),
            jax.device_put(batches, jax.P("batch")),
        )
        got = mj.compress(apply, params, scheme=untied, calibration=batches)
    assert_close(mj.decompress(got), mj.decompress(want), 1e-3)

"""`accelerate` runs each spelling of attention on the kernels, and gives what JAX gives."""

import math

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax.models import Llama
from support.attention_cases import assert_close

RNG = np.random.default_rng(0)
Q, K, V = (RNG.standard_normal((2, length, 4, 16), np.float32) for length in (18, 24, 24))
BIAS = RNG.standard_normal((4, 18, 24), np.float32)
MASK = RNG.random((2, 1, 18, 24)) < 0.7
MASK[0, 0, 3] = MASK[..., 20:] = False  # a row that sees nothing, and keys that no row sees
SMALLEST = np.finfo(np.float32).min


def accelerated(function, *arrays):
    """The result, which must be JAX's, and the number of launches."""
    want, before = jax.jit(function)(*arrays), opencl_ffi.stats().launches
    got = jax.jit(mj.accelerate(lambda _, *arrays: function(*arrays), backend="opencl"))({}, *arrays)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    jax.tree.map(assert_close, got, want)
    return opencl_ffi.stats().launches - before


def around(steps, softmax=jax.nn.softmax):
    """Attention with `steps(scores, mask, bias)` before the softmax."""

    def function(q, k, v, mask, bias):
        weights = softmax(steps(jnp.einsum("bqhd,bkhd->bhqk", q, k), mask, bias))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    return function


def by_matmul(q, k, v, mask, bias):
    q, k, v = (each.transpose(0, 2, 1, 3) for each in (q, k, v))
    scores = (q * 0.5) @ (k / 2).swapaxes(-1, -2)
    return (jax.nn.softmax(jnp.where(mask, scores, -1e9)) @ v).transpose(0, 2, 1, 3).reshape(2, 18, 64)


def repeated_heads(q, k, v, mask, bias):
    k, v = (jnp.repeat(each[:, :, :2], 2, axis=2) for each in (k, v))
    return around(lambda s, m, b: s / 4 + b)(q, k, v, mask, bias)


def tiled_heads(q, k, v, mask, bias):
    k, v = (jnp.tile(each[:, :, :2], (1, 1, 2, 1)) for each in (k, v))
    return around(lambda s, m, b: s / 4 + b)(q, k, v, mask, bias)


def merged_heads(q, k, v, mask, bias):
    q, k, v = (each.swapaxes(1, 2).reshape(8, -1, 16) for each in (q, k, v))
    scores = jnp.where(mask, (q @ k.mT).reshape(2, 4, 18, 24) / 4, SMALLEST).reshape(8, 18, 24)
    return jax.nn.softmax(scores) @ v


def keys_first(q, k, v, mask, bias):
    weights = jax.nn.softmax(jnp.einsum("bkhd,bqhd->kbqh", k, q) / 4, axis=0)
    return jnp.einsum("bkhd,kbqh->dbhq", v[..., :5], weights)


def crossing_reshapes(q, k, v, mask, bias):
    q, k, v = (each[0, :, :1].swapaxes(0, 1)[0] for each in (q, k, v))
    scores = q.reshape(2, 9, 16).swapaxes(0, 1).reshape(18, 16) @ k.T
    weights = jax.nn.softmax(scores.reshape(6, 3, 24) / 4 + bias[0, :3]).reshape(18, 24)
    return (weights @ v).reshape(2, 9, 4, 4).transpose(3, 1, 0, 2)


def written_softmax(x):
    weights = jnp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def nnx_attention(*args, **kwargs):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # see test_nnx.py
    return nnx.dot_product_attention(*args, **kwargs)


def nnx_with_groups(q, k, v, mask, bias):
    return nnx_attention(
        q, k[:, :, :2], v[:, :, :2], bias, mask, dropout_rate=0.1, deterministic=True, is_causal=True
    )


FOUND = {
    "jax": lambda q, k, v, mask, bias: jax.nn.dot_product_attention(
        q, k[:, :, :2], v[:, :, :2], bias, mask, is_causal=True, key_value_seq_lengths=jnp.array([24, 9])
    ),
    "linen": lambda q, k, v, mask, bias: nn.dot_product_attention(q, k, v, bias, mask.astype(float)),
    "matmul": by_matmul,
    "repeated heads": repeated_heads,
    "a row of -inf is NaN": around(lambda s, m, b: jnp.where(m, s / 4, -jnp.inf)),
    "a mild fill counts": around(lambda s, m, b: jnp.where(~m, -3.0, s / 4)),
    "a bias after a finite fill": around(lambda s, m, b: jnp.where(m, s / 4, -3.0) + b),
    "additive -inf": around(lambda s, m, b: s / 4 + jnp.where(m, 0, -jnp.inf)),
}
FOUND_TOO = {
    "nnx with groups": nnx_with_groups,
    "jax with a window": lambda q, k, v, *_: jax.nn.dot_product_attention(q, k, v, local_window_size=(3, 2)),
    "nnx": lambda q, k, v, mask, bias: nnx_attention(q, k, v, bias, mask),
    "tiled heads": tiled_heads,
    "merged heads": merged_heads,
    "keys first": keys_first,
    "crossing reshapes": crossing_reshapes,
    "one key head": lambda q, k, v, *_: jax.nn.softmax(q @ k[0, :, 0].T / 4) @ v[0, :, 0],
    "additive smallest": around(lambda s, m, b: jnp.where(m, 0, SMALLEST) + s / 4),
    "additive -1e9": around(lambda s, m, b: s / 4 + (1 - m) * -1e9),
    "subtracted": around(lambda s, m, b: s / 4 - b),
    "two biases": around(lambda s, m, b: s / 4 + b + b[0]),
    "a scale by head": around(lambda s, m, b: jnp.tanh(b[:, :1, :1]) * s / math.sqrt(16)),
    "a scale after the mask": around(lambda s, m, b: jnp.where(m, s, -8.0) / 4),
    "a negative scale after the mask": around(lambda s, m, b: jnp.where(m, s, 9.0) * -0.25),
    "a bias after -inf": around(lambda s, m, b: jnp.where(m, s / 4, -jnp.inf) + b),
    "two masks": around(lambda s, m, b: jnp.where(b < 1, jnp.where(m, s / 4, -1e9), -1e9)),
    "a mask by row": around(lambda s, m, b: jnp.where(m[..., :1], s / 4, -1e9)),
    "written softmax": around(lambda s, m, b: s / 4, written_softmax),
    "rematerialized": jax.checkpoint(by_matmul),
}


def with_weights(q, k, v, mask, bias):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights


def across_queries(x):
    return jax.nn.softmax(x, axis=-2)


def transposed_sum(q, k, v, mask, bias):
    scores = q[0, :, 0] @ k[0, :18, 0].T / 4
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(0)[:, None]) @ v[0, :18, 0]


LEFT_ALONE = {
    "returned weights": with_weights,
    "softmax across queries": around(lambda s, m, b: s / 4, across_queries),
    "a transposed sum": transposed_sum,
}
LEFT_ALONE_TOO = {
    "capped scores": around(lambda s, m, b: jnp.tanh(s / 4)),
    "a scale by key": around(lambda s, m, b: s * b),
    "a scale after a bias": around(lambda s, m, b: (s + b) / 4),
    "three biases": around(lambda s, m, b: s / 4 + b + b[0] + b[1]),
    "two fills": around(lambda s, m, b: jnp.where(b < 1, jnp.where(m, s / 4, -1e9), -1e4)),
    "dropout": around(lambda s, m, b: s / 4, lambda x: jax.nn.softmax(x) * MASK),
    "softmax with where": around(lambda s, m, b: s / 4, lambda x: jax.nn.softmax(x, where=MASK)),
    "rounded weights": around(
        lambda s, m, b: s, lambda x: jax.nn.softmax(x).astype("float16").astype("float32")
    ),
    "scores in bfloat16": lambda q, k, v, *_: nn.dot_product_attention(q, k, v, dtype=jnp.bfloat16),
}


def table(quick, slow):
    return [
        *(pytest.param(function, id=name) for name, function in quick.items()),
        *(pytest.param(function, id=name, marks=pytest.mark.slow) for name, function in slow.items()),
    ]


@pytest.mark.parametrize("function", table(FOUND, FOUND_TOO))
def test_found(function):
    assert accelerated(function, Q, K, V, MASK, BIAS) == 1


@pytest.mark.parametrize("function", table(LEFT_ALONE, LEFT_ALONE_TOO))
def test_left_to_xla(function):
    assert accelerated(function, Q, K, V, MASK, BIAS) == 0


@pytest.mark.parametrize("every_backend", ["opencl", "gpu"], indirect=True)
def test_a_cache_with_its_keys_last(every_backend):
    def function(q, k, v):
        return jnp.einsum("bhqk,bhdk->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bhdk->bhqk", q, k) / 4), v)

    assert accelerated(function, Q[:, :1], K.transpose(0, 2, 3, 1), V.transpose(0, 2, 3, 1)) == 1


@pytest.mark.slow
def test_softmax_with_its_own_derivative():
    with jax.softmax_custom_jvp(True):  # the default of newer releases
        assert accelerated(by_matmul, Q, K, V, MASK, BIAS) == 1
        for function in (LEFT_ALONE["softmax across queries"], LEFT_ALONE_TOO["softmax with where"]):
            assert accelerated(function, Q, K, V, MASK, BIAS) == 0


def through_flax(x, mask):
    return nn.dot_product_attention(x, x, x, mask=mask)


def written_out(steps):
    return lambda x, pads: around(lambda s, m, b: steps(s, s.shape[-1], pads))(x, x, x, None, None)


def padded(length, pads):
    return jnp.arange(length) >= pads[:, None]


def distances(length):
    return jnp.arange(length)[:, None] - jnp.arange(length)


CAUSAL = {
    "is_causal": lambda x, pads: jax.nn.dot_product_attention(x, x, x, is_causal=True),
    "make_causal_mask": lambda x, pads: through_flax(x, nn.make_causal_mask(x[..., 0, 0])),
}
CAUSAL_TOO = {
    "a window and lengths": lambda x, pads: jax.nn.dot_product_attention(
        x, x, x, is_causal=True, local_window_size=9, query_seq_lengths=pads, key_value_seq_lengths=pads
    ),
    "combine_masks": lambda x, pads: through_flax(
        x,
        nn.combine_masks(
            nn.make_causal_mask(x[..., 0, 0]), nn.make_attention_mask(*[padded(x.shape[1], pads)] * 2)
        ),
    ),
    "tri": written_out(lambda s, n, pads: jnp.where(jnp.tri(n, k=2, dtype=bool), s, -1e9)),
    "tril == 0": written_out(lambda s, n, pads: jnp.where(jnp.tril(jnp.ones((1, 1, n, n))) == 0, -1e9, s)),
    "added triu": written_out(lambda s, n, pads: s + jnp.triu(jnp.full((n, n), -jnp.inf), 1)),
    "1 - tril": written_out(lambda s, n, pads: s - 1e4 * (1 - jnp.tril(jnp.ones((n, n), jnp.int32)))),
    "a traced offset": written_out(lambda s, n, pads: jnp.where(distances(n) + pads[0] >= 0, s, -jnp.inf)),
    "abs": written_out(lambda s, n, pads: jnp.where(jnp.abs(distances(n)) > 9, -jnp.inf, s)),
    "two added masks": written_out(
        lambda s, n, pads: (
            s + jnp.where(padded(n, pads)[:, None, None], 0, SMALLEST) + jnp.where(jnp.tri(n), 0, SMALLEST)
        )
    ),
}


@pytest.mark.parametrize("function", table(CAUSAL, CAUSAL_TOO))
def test_a_causal_mask_is_never_stored(function):
    pads, long = np.int32([7, 20]), jax.ShapeDtypeStruct((2, 48_000, 4, 16), np.float32)
    assert accelerated(function, K, pads) == 1
    compiled = jax.jit(mj.accelerate(lambda _, *arrays: function(*arrays))).lower({}, long, pads).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 4 * long.size


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int8"])
def test_a_narrowing_cast_is_not_looked_through(dtype):
    def function(q, k, v):
        scores = jnp.einsum("th,sh", q.astype(dtype), k.astype(dtype), preferred_element_type="float32")
        return jax.nn.softmax(scores.T / 4) @ v

    assert accelerated(function, *(each[0, :, 0] for each in (Q, K, V))) == 0


def test_nor_is_an_algorithm_that_narrows():
    def function(q, k, v):
        return jax.nn.softmax(jnp.dot(q, k.T, precision=jax.lax.DotAlgorithmPreset.BF16_BF16_F32) / 4) @ v

    assert accelerated(function, *(each[0, :, 0] for each in (Q, K, V))) == 0


def test_equinox():
    layer = eqx.nn.MultiheadAttention(4, 64, key=jax.random.key(0))
    arrays = (each.reshape(2, -1, 64) for each in (Q, K, V))
    assert accelerated(jax.vmap(layer), *arrays, MASK[:, 0]) == 1


@pytest.mark.slow
def test_bfloat16_is_no_further_from_float32_than_jax(kernels_ran):
    arrays = [each.astype(jnp.bfloat16) for each in (Q, K, V)]
    got = mj.accelerate(lambda _, *arrays: jax.nn.dot_product_attention(*arrays))({}, *arrays)
    assert got.dtype == jnp.bfloat16
    assert_close(got, jax.nn.dot_product_attention(*(each.astype(np.float32) for each in arrays)))


def test_a_softmax_call_whose_axes_vmap_has_moved():
    def function(q, k, v):  # every axis but the features' has one size, so a mix-up would fit
        weights = jax.vmap(jax.nn.softmax, 1)(jnp.einsum("btd,bsd->bts", q, k))
        return jnp.einsum("tbs,bsd->btd", weights, v)

    with jax.softmax_custom_jvp(True):
        assert accelerated(function, *(each[0, :4] for each in (Q, K, V))) == 1


@pytest.mark.parametrize("index", [1, -1, 7])
def test_a_layer_of_a_stack_is_read_in_place(index):
    def function(q, keys, values, layer):
        return jax.nn.dot_product_attention(q, keys[layer], values[layer])

    arrays = (Q, np.stack([K, V, -K]), np.stack([V, K, 2 * V]), index)
    assert accelerated(function, *arrays) == 1
    compiled = jax.jit(mj.accelerate(lambda _, *each: function(*each))).lower({}, *arrays).compile()
    assert "dynamic-slice" not in compiled.as_text()


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(0, None, None, None), (0, 0, 0, None), (None, None, None, 0)], ids=str)
def test_vmap_and_grad_of_a_match_on_a_stack(axes, kernels_ran):
    def loss(_, q, keys, values, layer):
        return jnp.sin(jax.nn.dot_product_attention(q, keys[layer], values[layer])).sum()

    arrays = (Q, np.stack([K, V]), np.stack([V, K]), np.int32(1))
    arrays = [
        each if axis is None else np.stack([each, each * 0]) for each, axis in zip(arrays, axes, strict=True)
    ]
    got, want = (
        jax.jit(jax.vmap(jax.grad(each, (1, 2, 3)), (None, *axes)))({}, *arrays)
        for each in (mj.accelerate(loss), loss)
    )
    jax.tree.map(assert_close, got, want)


def tiny_llama(scan, **settings):
    model = Llama(layers=2, heads=3, kv_heads=1, head_size=16, vocabulary=8, scan=scan, **settings)
    shapes = dict.fromkeys(("q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"), (48, 48))
    shapes |= {
        "k_proj": (48, 16),
        "v_proj": (48, 16),
        "input_layernorm": (48,),
        "post_attention_layernorm": (48,),
    }
    layers = {name: RNG.standard_normal((2, *shape), np.float32) / 4 for name, shape in shapes.items()}
    layers = layers if scan else [{name: each[at] for name, each in layers.items()} for at in range(2)]
    return model, {
        "embed_tokens": Q[0, :8, :3].reshape(8, 48),
        "norm": np.ones(48, np.float32),
        "layers": layers,
    }


@pytest.mark.parametrize("scan", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_llama_reads_only_the_filled_part_of_its_cache(scan):
    model, params = tiny_llama(scan, context=512)
    tokens, decode = RNG.integers(0, 8, (2, 8)), jax.jit(mj.accelerate(model.decode, backend="opencl"))
    cache = jax.tree.map(lambda each: each * np.nan, model.new_cache(2, 512))
    _, cache = decode(params, tokens[:, :7], cache, 0)
    assert_close(decode(params, tokens[:, 7:], cache, 7)[0], jax.jit(model.apply)(params, tokens)[:, -1])


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_the_llama_stores_no_mask(scan):
    model, params = tiny_llama(scan, context=48_000, windows=(48_000, 4_096))
    compiled = jax.jit(mj.accelerate(model.apply)).lower(params, np.zeros((1, 48_000), np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 48_000**2 / 10

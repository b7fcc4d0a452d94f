import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mnnjax as mj


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("scale_dtype", [jnp.float16, jnp.float32])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((576, 300), {"block_size": 128}),
        ((200, 576), {"layout": "OI", "bits": 8}),
        ((3, 3, 20, 12), {"groups": 2, "bits": 3, "block_size": 8, "symmetric": True}),
        ((33, 70), {"bits": 2, "block_size": None}),
        ((3, 3, 20, 12), {"bits": 8, "block_size": 8, "method": "squant"}),
        pytest.param((1, 1, 600, 300), {"symmetric": True, "method": "squant"}, marks=pytest.mark.slow),
    ],
)
def test_fake_quant_matches_pack_quant(shape, options, scale_dtype):
    weight = normal(*shape) * 10 ** normal(shape[-1], seed=1)
    weight[..., 0], weight[..., 1] = 0, 3
    weight[..., 2] = np.round(weight[..., 2] / abs(weight[..., 2]).max() * 15) / 2  # ties
    options = options | {"scale_dtype": scale_dtype}

    faked = jax.jit(functools.partial(mj.fake_quant, **options))(weight)

    # XLA may fuse `code * scale + offset` or not, which moves a float32 product by one rounding.
    packed = mj.unpack(mj.pack_quant(weight, **options))
    channel = np.abs(weight).max(axis=1, keepdims=True) if "layout" in options else np.abs(weight).max(axis=0)
    bound = 0 if scale_dtype == jnp.float16 or "symmetric" in options else np.spacing(channel)
    assert (np.abs(faked - packed) <= bound).all()


def test_fake_quant_passes_gradients_straight_through():
    weights, x = normal(2, 64, 5).astype(jnp.bfloat16), normal(2, 64, 5, seed=1).astype(jnp.bfloat16)
    gradient = jax.grad(lambda w: (jax.vmap(mj.fake_quant)(w) * x).sum())(weights)
    assert gradient.dtype == jnp.bfloat16 and (gradient == x).all()


@pytest.mark.parametrize("method", ["minmax", "squant"])
def test_fake_quant_does_not_hide_a_nan(method):
    weight = normal(64, 2)
    weight[3, 1] = np.nan
    assert np.isnan(mj.fake_quant(weight, method=method)[3]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 9}, "bits=9"),
        ({"method": "gptq"}, "a training step cannot repeat method='gptq'"),
        ({"method": "squant", "levels": "nf4"}, 'method="squant" needs evenly spaced codes'),
    ],
)
def test_fake_quant_checks_its_options(options, message):
    with pytest.raises(ValueError, match=f"fake_quant: {message}"):
        mj.fake_quant(normal(4, 4), **options)


def train(loss, weight, steps):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, steps))

    def step(state, index):
        weight, optimizer_state = state
        updates, optimizer_state = optimizer.update(jax.grad(loss)(weight, index), optimizer_state)
        return (optax.apply_updates(weight, updates), optimizer_state), None

    return jax.lax.scan(step, (weight, optimizer.init(weight)), jnp.arange(steps))[0][0]


@pytest.fixture
def classifier(calibration):
    """A weight that labels its inputs perfectly, and the loss of any other weight."""
    weight, x = normal(32, 16), calibration(32)[1][:512]
    x = x / x.std(axis=0)
    labels = (x @ weight).argmax(axis=1)
    return weight, lambda other: optax.softmax_cross_entropy_with_integer_labels(x @ other, labels).mean()


def test_training_through_fake_quant_beats_quantizing_afterwards(classifier):
    weight, loss = classifier
    aware = train(lambda w, _: loss(mj.fake_quant(w, bits=2)), weight, 300)
    unaware = train(lambda w, _: loss(w), weight, 300)
    assert loss(mj.unpack(mj.pack_quant(aware, bits=2))) < 0.5 * loss(
        mj.unpack(mj.pack_quant(unaware, bits=2))
    )


def test_gradual_pruning_beats_pruning_afterwards(classifier):
    weight, loss = classifier
    schedule = optax.polynomial_schedule(0.0, 0.5, power=3, transition_steps=100)
    aware = train(lambda w, step: loss(w * mj.prune_mask(w, schedule(step))), weight, 300)
    unaware = train(lambda w, _: loss(w), weight, 300)
    assert loss(mj.prune(aware, 0.5)) < 0.5 * loss(mj.prune(unaware, 0.5))


@pytest.mark.parametrize("method", ["magnitude", "weighted"])
def test_prune_mask_is_what_prune_keeps(calibration, method):
    weight = normal(14, 5, 3, 2)
    moments = np.stack([calibration(30, seed=seed)[0] for seed in range(2)])
    options = {"layout": "OIHW", "groups": 2, "method": method, "input_moment": moments}
    mask = functools.partial(mj.prune_mask, **options)
    jitted = jax.jit(mask)
    for sparsity in (0.0, 0.37, 1.0):
        kept = mj.prune(weight, sparsity, **options) != 0
        np.testing.assert_array_equal(mask(weight, sparsity), kept, strict=True)
        np.testing.assert_array_equal(jitted(weight, sparsity), kept, strict=True)
    assert jitted(weight, -1.0).all() and not jitted(weight, 2.0).any()


def test_prune_mask_refuses_reconstruction():
    with pytest.raises(ValueError, match="also changes the kept weights"):
        mj.prune_mask(normal(4, 4), 0.5, method="reconstruct", input_moment=np.eye(4))

"""Batch norms and plain weights are prepared together, and leave XLA nothing else between the ops."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import mnnjax as mj
from support.model_checks import assert_close, normal


def network(layers, x):
    for w, (mean, variance, gain) in layers:
        numbers = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers, feature_group_count=32)
        x = jax.nn.relu6((y - mean) * (lax.rsqrt(variance * variance + 0.1) * gain))
    return x


LAYERS = [(normal(3, 3, 1, 32, seed=n), tuple(normal(3, 32, seed=n))) for n in range(3)]
X = normal(1, 8, 8, 32)


def test_one_kernel_prepares_every_layer(kernels_ran):
    compiled = jax.jit(mj.accelerate(network)).lower(LAYERS, X).compile()
    assert_close(compiled(LAYERS, X), jax.jit(network)(LAYERS, X))
    main = compiled.as_text().split("ENTRY")[1]
    assert (main.count(" call("), main.count(" fusion(")) == (1, 0)


@pytest.mark.slow
def test_prepared_operands_can_be_mapped_and_trained():
    def results(run, layers):
        pair = jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf]), layers)
        return jax.vmap(run, (0, None))(pair, X), jax.grad(lambda layers: jnp.sin(run(layers, X)).sum())(
            layers
        )

    run = jax.jit(results, static_argnums=0)
    assert_close(run(mj.accelerate(network), LAYERS), run(network, LAYERS))


@pytest.mark.parametrize("how", ["jit", "shard_map"])
@pytest.mark.slow
def test_sharded_batch(how):
    mesh, x = jax.sharding.Mesh(jax.devices()[:2], ("batch",)), normal(2, 8, 8, 32)
    fast = mj.accelerate(network)
    if how == "shard_map":
        fast = jax.shard_map(fast, mesh=mesh, in_specs=(jax.P(), jax.P("batch")), out_specs=jax.P("batch"))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch")))
    assert_close(jax.jit(fast)(LAYERS, sharded), jax.jit(network)(LAYERS, x))


def test_reference_exports_with_any_batch_size():
    def apply(layers, x):
        return lax.reduce_window(
            x + network(layers, x), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"
        )

    small, x = mj.compress(apply, LAYERS, X, scheme=lambda layer: mj.Dense()), normal(3, 8, 8, 32)
    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8, 8, 32"), x.dtype)
    exported = jax.export.export(jax.jit(mj.accelerate(apply, backend="reference")))(small, images)
    assert_close(jax.export.deserialize(exported.serialize()).call(small, x), jax.jit(apply)(LAYERS, x))

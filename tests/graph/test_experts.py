"""A stack of experts runs on the ops, however the tokens are sent to it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mnnjax as mj
from support.model_checks import assert_close, check, everything, normal

IDS = np.int32([[0, 2], [2, 2], [2, -1], [7, 2], [2, 0], [2, 2]])  # expert 1 gets nothing, and 7 is outside

# Functions of a stack [3, 8, 8] and tokens [6, 8].
MIXTURES = {
    "ragged_dot": lambda w, x: lax.ragged_dot(x, w, jnp.int32([4, 0, 1])),
    "ragged_dot, few rows": lambda w, x: lax.ragged_dot(x[:2], w.swapaxes(1, 2), jnp.int32([0, 1, 1])),
    "einsum": lambda w, x: jnp.einsum("cei,eoi->eco", x.reshape(2, 3, 8), w),
    "vmap over experts": lambda w, x: jax.vmap(jnp.dot)(w, x[:3]),
    "vmap over tokens": lambda w, x: jax.vmap(lambda x, e: x @ w[e])(x, IDS[:, 0]),
    "weight on the left": lambda w, x: jax.vmap(lambda x, e: w[e].T @ x)(x.reshape(3, 8, 2), IDS[:3, 0]),
    "top 2": lambda w, x: jnp.einsum("ti,tkio->tko", x, w[IDS]),
    "top 2 of one token": lambda w, x: jnp.einsum("ti,tkio->tko", x[:1], w[IDS[:1]]),
    "top 2, summed": lambda w, x: jnp.einsum("tki,tkoi->to", jnp.stack([x, x * x], 1), w[IDS]),
    "take": lambda w, x: jnp.einsum("ti,tio->to", x, jnp.take(w, IDS[:, 0], axis=0)),
}
QUICK = ("ragged_dot", "einsum", "top 2")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in MIXTURES]
)
def test_experts_are_a_stack(name):
    apply, w, x = MIXTURES[name], normal(3, 8, 8), normal(6, 8)
    assert check(apply, w, x)[""].reason == "linear"
    assert mj.compress(apply, w, x, scheme=everything).stack_shape == (3,)


@pytest.mark.slow
def test_on_kernels_with_a_gradient(kernels_ran):
    apply, w, x = MIXTURES["top 2"], normal(3, 8, 8), normal(6, 8)
    small = mj.compress(apply, w, x, scheme=everything)

    def gradient(run, w):
        return jax.jit(jax.grad(lambda x: jnp.sin(run(w, x)).sum()))(x)

    assert_close(
        gradient(mj.accelerate(apply, backend="opencl"), small), gradient(apply, mj.decompress(small))
    )


def test_each_expert_is_calibrated_on_its_own_tokens():
    x = normal(6, 8)
    moments = mj.calibrate(MIXTURES["ragged_dot"], normal(3, 8, 8), [x])[""]
    assert not moments[1].any()
    for moment, own in ((moments[0], x[:4]), (moments[2], x[4:5])):  # padding changes only the scale
        np.testing.assert_allclose(moment / np.trace(moment), own.T @ own / np.square(own).sum(), atol=1e-6)


@pytest.mark.parametrize("name", ["ragged_dot", "top 2"])
@pytest.mark.slow
def test_each_shard_of_a_batch_finds_the_stack(name):
    apply, x, mesh = MIXTURES[name], normal(12, 8), jax.sharding.Mesh(jax.devices()[:2], ("rows",))
    small = mj.compress(apply, normal(3, 8, 8), x[:6], scheme=everything)
    fast = mj.accelerate(apply, backend="opencl")
    sharded = jax.jit(
        jax.shard_map(fast, mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows"))
    )
    assert "mnnjax" in str(jax.make_jaxpr(sharded)(small, x))
    assert_close(
        sharded(small, x), jnp.concatenate([apply(mj.decompress(small), x[n : n + 6]) for n in (0, 6)])
    )

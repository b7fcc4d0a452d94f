"""Biases and clamps join the op exactly when that leaves the answer as it is."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from transform.checks import assert_close, check, everything, normal, reasons

import mnnjax as mj


@jax.custom_jvp
def relu(x):
    """A namesake of JAX's, whose gradient passes straight through."""
    return jnp.maximum(x, 0)


relu.defjvp(lambda primals, tangents: (relu(*primals), *tangents))

# What follows y = x @ w, where y is square so that a wrong axis would go unnoticed by shapes.
TAILS = [
    (lambda y, b: jax.nn.relu(y + b), "linear + bias + relu"),
    (lambda y, b: jnp.maximum(0, b + y), "linear + bias + relu"),
    (lambda y, b: jax.nn.relu6(y * 1), "linear"),
    (lambda y, b: jax.nn.relu6(y), "linear + relu6"),
    (lambda y, b: jnp.clip(y + b, -0.1, 0.2), "linear + bias + clamp"),
    (lambda y, b: jax.nn.relu(y.T + b[:, None]), "linear + bias + relu"),
    (lambda y, b: y.reshape(6, 2, 3) + b.reshape(2, 3), "linear + bias"),
    (lambda y, b: y + jnp.broadcast_to(b.astype(jnp.bfloat16).astype(y.dtype), y.shape), "linear"),
    (lambda y, b: y.reshape(6, 2, 3).swapaxes(1, 2) + b.reshape(3, 2), "linear"),
    (lambda y, b: y.reshape(6, 2, 3) + lax.broadcast_in_dim(b.reshape(3, 2), (1, 2, 3), (2, 1)), "linear"),
    (lambda y, b: y + b[:, None], "linear"),
    (lambda y, b: y.T + b, "linear"),
    (lambda y, b: jax.nn.relu(y) + b, "linear + relu"),
    (lambda y, b: (jax.nn.relu(z := y + b), z), "linear + bias"),
    (lambda y, b: y + y.mean(0), "linear"),
    (lambda y, b: y + y, "linear"),
    (lambda y, b: jnp.minimum(jnp.maximum(y, 0.2), 0.1), "linear + clamp"),
    (lambda y, b: jnp.maximum(y, b[0]), "linear"),
    (lambda y, b: relu(y), "linear"),
]


@pytest.mark.parametrize(("tail", "reason"), TAILS)
def test_tail(tail, reason):
    def apply(params, x):
        return tail(x @ params["w"], params["b"])

    params, x = {"w": normal(8, 6), "b": normal(6)}, normal(6, 8, seed=1)
    assert reasons(check(apply, params, x)) == {"w": reason}


def test_gradient_reaches_a_fused_bias():
    def loss(bias, w, x, run):
        def apply(params, x):
            y = lax.conv(x, params["w"], (1, 1), "SAME")
            return jax.nn.relu(y + params["b"])

        return jnp.square(run(apply)({"w": w, "b": bias}, x)).sum()

    bias, w, x = normal(1, 5, 1, 1), mj.pack_quant(normal(5, 4, 3, 3), layout="OIHW"), normal(2, 4, 5, 5)
    gradient = jax.jit(jax.grad(loss), static_argnums=3)
    assert_close(gradient(bias, w, x, mj.accelerate), gradient(bias, mj.unpack(w), x, lambda apply: apply))


def test_projections_of_one_input_merge():
    def apply(params, x):
        q = x.astype(jnp.float32) @ params["q"] + params["q_bias"]
        k = jnp.einsum("hdf,bf->bdh", params["k"], x.astype(jnp.float32)) + params["k_bias"].T
        v = params["v"] @ x.astype(jnp.float32).T
        gate = jax.nn.relu(x.astype(jnp.float32) @ params["gate"])
        late = x.astype(jnp.float32) @ params["late"] + params["q_bias"]
        return q, k, v, gate, late, q @ params["other"]

    shapes = {"q": (8, 8), "k": (2, 3, 8), "v": (5, 8), "gate": (8, 4), "late": (8, 8), "other": (8, 8)}
    params = {name: normal(*shape, seed=len(name)) for name, shape in shapes.items()}
    params |= {"q_bias": normal(8), "k_bias": normal(2, 3)}
    found = reasons(check(apply, params, normal(3, 8).astype(jnp.bfloat16)))
    assert found["q"] == "linear + bias, merged with late"
    assert (found["gate"], found["other"]) == ("linear + relu", "linear")


def test_merged_projections_keep_their_own_rounding():
    def apply(params, x):
        return x @ params["a"], x @ params["b"], x @ params["c"]

    a, b, c, x = normal(32, 4), normal(32, 5), normal(32, 6), normal(2, 32)
    small = {"a": mj.pack_quant(a, block_size=8), "b": mj.pack_quant(b, block_size=32), "c": mj.pack_dense(c)}
    got = mj.accelerate(apply, backend="reference", compute_dtype=jnp.int8)(small, x)
    want = [mj.linear(x, small[name], backend="reference", compute_dtype=jnp.int8) for name in "ab"]
    assert_close(got, (*want, jnp.asarray(x @ c)))


def test_clamp_keeps_nan():
    def apply(w, x):
        return jax.nn.relu(x @ w)

    w, x = normal(8, 6), jnp.asarray(normal(2, 8)).at[0, 0].set(jnp.nan)
    y = mj.accelerate(apply)(mj.compress(apply, w, x, scheme=everything), x)
    assert jnp.isnan(y[0]).all() and jnp.isfinite(y[1]).all()

"""Element-wise steps join the op exactly when that leaves the answer as it is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mnnjax as mj
import opencl_ffi
from support.model_checks import assert_close, check, everything, normal, reasons


@jax.custom_jvp
def relu(x):
    """A namesake of JAX's, whose gradient passes straight through."""
    return jnp.maximum(x, 0)


relu.defjvp(lambda primals, tangents: (relu(*primals), *tangents))


def pytorch_gelu(y):
    return 0.5 * y * (1.0 + jnp.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * jnp.pow(y, 3.0))))


def batch_norm(y, b):
    return (y - b) / jnp.sqrt(b * b + 1e-3) * b + b


# What follows y = x @ w, where y is square so that a wrong axis would go unnoticed by shapes.
TAILS = [
    (lambda y, b: jax.nn.relu(y + b), "bias + relu"),
    (lambda y, b: jnp.maximum(0, b + y), "bias + relu"),
    (lambda y, b: jax.nn.relu6(y * 9), "scale + relu6"),
    (lambda y, b: jnp.clip(y + b, -0.1, 0.2), "bias + clamp"),
    (lambda y, b: jax.nn.relu(y.T + b[:, None]), "bias + relu"),
    (lambda y, b: y.reshape(6, 2, 3) + b.reshape(2, 3), "bias"),
    (lambda y, b: y + jnp.broadcast_to(b.astype(jnp.bfloat16).astype(y.dtype), y.shape), "bias"),
    (lambda y, b: y.reshape(6, 2, 3).swapaxes(1, 2) + b.reshape(3, 2), "bias"),
    (lambda y, b: y.reshape(6, 2, 3) + lax.broadcast_in_dim(normal(3, 2), (1, 2, 3), (2, 1)), "bias"),
    (lambda y, b: y.reshape(-1) * b[0], "scale"),
    (lambda y, b: y + b[:, None], ""),
    (lambda y, b: y.T + b, ""),
    (lambda y, b: b - y, ""),
    (lambda y, b: jax.nn.relu(y) + b, "relu + bias"),
    (lambda y, b: (jax.nn.relu(z := y + b), z), "bias"),
    (lambda y, b: y + y.mean(0), ""),
    (lambda y, b: y + y, ""),
    (lambda y, b: y.astype(jnp.bfloat16).astype(y.dtype) + b, ""),
    (lambda y, b: jax.nn.relu6(batch_norm(y, b)), "scale + bias + relu6"),
    (lambda y, b: jax.nn.relu(y.T + jnp.outer(b, b + 1)), "residual + relu"),
    (lambda y, b: jax.nn.silu(y) * jnp.outer(b, b + 1), "silu + gate"),
    (lambda y, b: jnp.minimum(jnp.maximum(y, 0.2), 0.1), "clamp + clamp"),
    (lambda y, b: jnp.maximum(y, b[0]), ""),
    (lambda y, b: relu(y), "relu"),
    (lambda y, b: jax.nn.hard_tanh(y * 9), "scale + clamp"),
    (lambda y, b: lax.clamp(0.0, y, 6.0), "relu6"),
    (lambda y, b: jnp.where(y <= 0, 0, y), "relu"),
    (lambda y, b: jnp.where(y > 0, y, 0), ""),  # which turns NaN into 0
    (lambda y, b: jax.nn.gelu(y + b), "bias + gelu_tanh"),
    (lambda y, b: pytorch_gelu(y), "gelu_tanh"),
    (lambda y, b: y * jax.nn.sigmoid(1.5957691 * y * (1 + 0.044715 * y * y)), "gelu_tanh"),
    (lambda y, b: jax.nn.gelu(y, approximate=False), "gelu"),
    (lambda y, b: y * (lax.erf(y / jnp.sqrt(2)) + 1) / 2, "gelu"),
    (lambda y, b: y * (lax.erf(y / 1.414) + 1) / 2, ""),
    (lambda y, b: jax.nn.hard_swish(y * 9), "scale + hard_swish"),
    (lambda y, b: y * jnp.clip(y / 6 + 0.5, 0, 1), "hard_swish"),
    (lambda y, b: y * jnp.clip(y / 6 + 0.5, 0, 2), ""),
    (lambda y, b: y * lax.stop_gradient(jax.nn.sigmoid(y)), "silu"),
    (lambda y, b: (y * (gate := jax.nn.sigmoid(y)), gate), ""),
    (lambda y, b: jax.nn.sigmoid(jnp.tanh(y)), "tanh + sigmoid"),
    (lambda y, b: jnp.tanh(y) + (y - y), ""),  # which is NaN at infinity
]


@pytest.mark.parametrize(("tail", "steps"), TAILS)
@pytest.mark.parametrize("differentiates", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tail(tail, steps, differentiates):
    def apply(params, x):
        return tail(x @ params["w"], params["b"])

    params = {"w": mj.pack_dense(normal(8, 6)), "b": normal(6)}
    x = normal(6, 8, seed=1)
    x[0] = 0  # where the clamps have their kinks

    @jax.jit
    def both(params, x):
        def results(run):
            if not differentiates:
                return run(params, x.at[1, 0].set(jnp.nan))
            y, pull_back = jax.vjp(lambda b, x: run(params | {"b": b}, x), params["b"], x)
            return y, pull_back(jax.tree.map(jnp.cos, y))

        original = results(lambda params, x: apply(mj.decompress(params), x))
        return results(mj.accelerate(apply, backend="reference")), original

    assert_close(*both(params, x))
    assert mj.summary(apply, params, x)["w"].reason == (f"linear + {steps}" if steps else "linear")


@pytest.mark.parametrize(
    "backend", ["reference", pytest.param("opencl", marks=pytest.mark.slow)], indirect=True
)
def test_gated_pair_and_residual_leave_nothing_between_the_ops(backend):
    def apply(params, x):
        return x + (jax.nn.silu(x @ params["gate"]) * (x @ params["up"])) @ params["down"]

    params = {"gate": normal(16, 32), "up": normal(16, 32, seed=1), "down": normal(32, 16)}
    assert reasons(check(apply, params, normal(2, 16), backend=backend)) == {
        "gate": "linear + silu",
        "up": "linear + gate",
        "down": "linear + residual",
    }
    assert reasons(check(apply, params, normal(1, 16))) == {
        "gate": "linear, merged with up",
        "up": "linear, merged with gate",
        "down": "linear + residual",
    }


@pytest.mark.parametrize("step", [jnp.add, jnp.multiply])
def test_mapped_operand_costs_no_more_launches(step):
    def apply(w, x, other):
        return step(x @ w, other)

    w, xs, others = normal(16, 16), normal(5, 16), normal(5, 16, seed=1)
    fast = jax.jit(jax.vmap(mj.accelerate(apply, backend="opencl"), (None, 0, 0)))
    before = opencl_ffi.stats().launches
    assert_close(fast(mj.pack_dense(w), xs, others), step(xs @ w, others))
    assert opencl_ffi.stats().launches == before + 1


def test_gradient_reaches_an_operand_that_the_function_closes_over():
    w, x = normal(8, 6), normal(3, 8)

    def loss(scale, run, w):
        return run(lambda w, x: jax.nn.gelu(x @ w * scale))(w, x).sum()

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    scale = normal(3, 6)
    assert_close(gradient(scale, mj.accelerate, mj.pack_dense(w)), gradient(scale, lambda apply: apply, w))


def test_fused_residual_can_be_transposed():
    w, x = normal(8, 8), normal(3, 8)
    fast = mj.accelerate(lambda w, x: x + x @ w, backend="reference")
    (got,) = jax.linear_transpose(lambda x: fast(mj.pack_dense(w), x), x)(x)
    assert_close(got, jnp.asarray(x + x @ w.T))


def test_merged_products_wait_for_operands_that_come_later():
    def apply(params, x):
        a = x @ params["a"] + params["bias"]
        b = x @ params["b"] + jnp.cos(params["bias"])
        return a, b, x @ params["c"] + a.sum(0)

    params = {name: normal(8, 6, seed=ord(name)) for name in "abc"} | {"bias": normal(6)}
    found = reasons(check(apply, params, normal(3, 8)))
    assert (found["a"], found["c"]) == ("linear + bias, merged with b", "linear + bias")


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
    assert found["q"] == "linear + bias, merged with k and late"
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


def test_bfloat16_layer_with_a_float32_batch_norm():
    def apply(params, x):
        y = batch_norm((x @ params["w"]).astype(jnp.float32), params["b"]).astype(x.dtype)
        return jax.nn.gelu(y) + x

    w, b, x = jnp.bfloat16(normal(8, 8)), normal(8), jnp.bfloat16(normal(5, 8))
    small = {"w": mj.pack_dense(w), "b": b}
    assert mj.summary(apply, small, x)["w"].reason == "linear + scale + bias + gelu_tanh + residual"
    got = jax.jit(mj.accelerate(apply, backend="reference"))(small, x)
    want = jax.jit(apply)({"w": jnp.float32(w), "b": b}, jnp.float32(x))
    assert_close(got, want.astype(x.dtype), 2**-7)  # rounded once


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gelu", "silu", "hard_swish", "sigmoid", "tanh", "relu6"])
def test_activation_on_the_kernels_keeps_nan_and_infinity(name, kernels_ran):
    def apply(params, x):
        return getattr(jax.nn, name)(x @ params["w"] + params["b"])

    b = np.float32([np.inf, -np.inf, np.nan, 1e20, -1e20, 90, -90, 0])
    w, x = normal(8, 8), normal(3, 8)
    got = jax.jit(mj.accelerate(apply, backend="opencl"))({"w": mj.pack_dense(w), "b": b}, x)
    np.testing.assert_allclose(got, jax.jit(apply)({"w": w, "b": b}, x), rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize(("rows", "is_merged"), [(64, True), (65, False)])
def test_integer_products_of_many_rows_stay_apart(rows, is_merged):
    def apply(params, x):
        return x @ params["a"], x @ params["b"]

    params, x = {"a": normal(64, 32), "b": normal(64, 32, seed=1)}, normal(rows, 64)
    small = mj.compress(apply, params, x, scheme=mj.Int8())
    assert ("merged with b" in mj.summary(apply, small, x)["a"].reason) == is_merged

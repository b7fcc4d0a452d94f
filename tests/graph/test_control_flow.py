"""Weights are followed into inner functions, and the result composes with JAX's transformations."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mnnjax as mj
import opencl_ffi
from support.model_checks import assert_all_on_ops, assert_close, check, everything, normal, reasons


def layer(w, x):
    return jnp.tanh(x @ w)


@jax.custom_vjp
def reversed_gradient(w, x):
    return x @ w


reversed_gradient.defvjp(
    lambda w, x: (x @ w, (w, x)), lambda saved, cotangent: (-saved[1].T @ cotangent, -cotangent @ saved[0].T)
)


@jax.custom_jvp
def doubled_tangent(w, x):
    return x @ w


doubled_tangent.defjvp(lambda primals, tangents: (doubled_tangent(*primals), 2 * tangents[1] @ primals[0]))


def scanned(stack, x, **options):
    return lax.scan(lambda x, w: (layer(w, x), x.sum()), x, stack, **options)


def until_small(w, x):
    return lax.while_loop(lambda x: jnp.abs(x @ w).max() > 0.1, lambda x: layer(w, x) / 2, x)


def rematted_with_state(w, x):
    w, x = jax.checkpoint(lambda w, x: (w, layer(w, x)))(w, x)
    return layer(w, x)


def sharded_inside(w, x):
    mesh, rows = jax.sharding.Mesh(jax.devices()[:1], ("rows",)), jax.P("rows")
    return jax.shard_map(layer, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)(w, x)


# The function, and the stack axes of its weight.
FUNCTIONS = {
    "scan": (scanned, (3,)),
    "reverse scan": (functools.partial(scanned, reverse=True, unroll=2), (3,)),
    "scan after a transpose": (lambda stack, x: scanned(stack.swapaxes(1, 2), x), (3,)),
    "scan of one": (scanned, (1,)),
    "nested scans": (lambda stacks, x: lax.scan(lambda x, stack: scanned(stack, x), x, stacks), (2, 3)),
    "recurrence": (lambda w, x: lax.scan(lambda h, row: (layer(w, h + row),) * 2, x[0], x), ()),
    "carried": (lambda w, x: lax.fori_loop(0, 2, lambda _, wx: (wx[0], layer(*wx)), (w, x))[1], ()),
    "indexed": (lambda stack, x: layer(stack[-1], layer(stack[0], x)), (3,)),
    "iterated": (lambda stack, x: functools.reduce(lambda x, w: layer(w, x), stack, x), (3,)),
    "unstacked": (lambda stack, x: [layer(w, x) for w in jnp.unstack(stack)], (3,)),
    "indexed past the end": (lambda stack, x: lax.fori_loop(-1, 4, lambda i, x: layer(stack[i], x), x), (3,)),
    "cond": (lambda w, x: lax.cond(x.sum() > 0, layer, lambda w, x: -x @ w, w, x), ()),
    "remat": (rematted_with_state, ()),
    "remat in scan": (lambda ws, x: lax.scan(jax.checkpoint(lambda x, w: (layer(w, x), None)), x, ws), (3,)),
    "custom_vjp": (reversed_gradient, ()),
    "custom_jvp": (doubled_tangent, ()),
    "custom_vjp in scan": (lambda ws, x: lax.scan(lambda x, w: (reversed_gradient(w, x), None), x, ws), (2,)),
    "shard_map": (sharded_inside, ()),
    "while": (until_small, ()),
    "mapped while": (jax.vmap(until_small, (None, 0)), ()),
}


def total(function):
    return lambda *args: sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(function(*args)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_weight_is_followed_and_derivatives_agree(name):
    apply, stack_shape = FUNCTIONS[name]
    w, x = normal(*stack_shape, 16, 16), normal(4, 16) * np.float32([[0.01], [1], [3], [9]])
    assert_all_on_ops(check(apply, w, x))
    small = mj.compress(apply, w, x, scheme=everything)
    assert small.stack_shape == stack_shape
    if "while" not in name:  # JAX has no reverse mode for it
        got = jax.jit(jax.grad(total(mj.accelerate(apply, backend="reference")), 1))(small, x)
        assert_close(got, jax.jit(jax.grad(total(lambda w, x: apply(mj.decompress(w), x)), 1))(small, x))


@pytest.mark.parametrize("name", ["scan", "nested scans", "while", "cond", "custom_vjp", "shard_map"])
def test_on_kernels(name, kernels_ran):
    apply, stack_shape = FUNCTIONS[name]
    check(apply, normal(*stack_shape, 16, 16), normal(4, 16), backend="opencl")


def test_scan_step_reads_the_whole_stack_in_place():
    def apply(params, x):
        return lax.scan(
            lambda x, step: (jnp.maximum(x @ step["a"], x @ step["b"]) + step["bias"], None), x, params
        )[0]

    params, x = {"a": normal(3, 16, 16), "b": normal(3, 16, 16, seed=1), "bias": normal(3, 16)}, normal(4, 16)
    assert reasons(check(apply, params, x))["a"] == "linear, merged with b"
    small = mj.compress(apply, params, x, scheme=everything)
    text = jax.jit(mj.accelerate(apply, backend="opencl")).lower(small, x).compile().as_text()
    stack_shape = ",".join(map(str, small["a"].codes.shape))
    codes = [line for line in text.splitlines() if " = u8[" in line]
    assert codes and all(f"u8[{stack_shape}]" in line and " copy(" not in line for line in codes)


@pytest.mark.gpu_cases
@pytest.mark.parametrize("stack_shape", [(), (3,)])
def test_a_device_with_its_own_memory_gets_the_weights_once(stack_shape):
    def apply(w, x):
        return scanned(w, x)[0] if stack_shape else lax.fori_loop(0, 3, lambda _, x: layer(w, x), x)

    x = normal(1, 256)
    small = mj.compress(apply, normal(*stack_shape, 256, 256), x, scheme=mj.Quant(4, method="minmax"))
    device = dataclasses.replace(opencl_ffi.current_device(), is_gpu=True, shares_memory=False)
    with opencl_ffi.use_device(device):
        fast = jax.jit(mj.accelerate(apply, backend="opencl"))
        assert_close(fast(small, x), apply(mj.decompress(small), x))
        before = opencl_ffi.stats().uploaded_bytes
        fast(small, x).block_until_ready()
    assert opencl_ffi.stats().uploaded_bytes - before == x.nbytes


def test_stack_on_an_inner_axis_stays_an_array():
    (row,) = check(lambda stack, x: scanned(stack.swapaxes(0, 1), x), normal(16, 3, 16), normal(4, 16))
    assert row.form == "array" and "scan" in row.reason


def test_loop_carries_keep_narrow_and_weak_types():
    def apply(w, x):
        def step(carry, row):
            return (carry[0] + (row @ w).astype(jnp.bfloat16).max(), carry[1] + 1.0, carry[2] + 1), None

        return lax.scan(step, (jnp.bfloat16(0), 0.0, 0), x)[0]

    check(apply, normal(16, 16), normal(4, 16), bound=2**-7)


def test_vmap_over_inputs_and_over_models(backend):
    xs, models = (
        normal(3, 4, 16),
        [mj.compress(layer, normal(16, 16, seed=n), normal(4, 16), scheme=everything) for n in range(3)],
    )
    fast, stacked = mj.accelerate(layer, backend=backend), mj.stack(models)
    want = jax.vmap(layer, (None, 0))(mj.decompress(models[0]), xs)
    assert_close(jax.jit(jax.vmap(fast, (None, 0)))(models[0], xs), want)
    assert_close(jax.jit(jax.vmap(fast))(stacked, xs), jax.vmap(layer)(mj.decompress(stacked), xs))


@pytest.mark.parametrize("apply", [layer, reversed_gradient, lambda w, x: layer(lax.stop_gradient(w), x)])
def test_gradient_reaches_scales_as_it_does_through_decompress(apply):
    x = normal(4, 16)
    small = mj.compress(apply, normal(16, 16), x, scheme=everything)

    def gradient(function):
        return jax.jit(jax.grad(lambda scale: total(function)(dataclasses.replace(small, scale=scale), x)))(
            small.scale
        )

    assert_close(gradient(mj.accelerate(apply)), gradient(lambda small, x: apply(mj.decompress(small), x)))


def test_effects_and_random_keys_pass_through():
    seen = []

    def apply(w, x, key):
        jax.debug.callback(seen.append, (x @ w).sum())
        return jax.random.bernoulli(key, 0.5, (4, 16)) * (x @ w)

    check(apply, normal(16, 16), normal(4, 16), jax.random.key(0))
    jax.effects_barrier()
    np.testing.assert_allclose(seen[0], seen[1], atol=1e-5)

"""Programs that a region could get wrong, or fail on, where XLA does not."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mnnjax as mj
import opencl_ffi
from support.model_checks import normal
from support.region_checks import SMALL, assert_equal_or_close, check, check_on_device, measured

pytestmark = pytest.mark.slow

X = normal(4, 8)
STACK = mj.stack([mj.pack_dense(normal(32, 32, seed=seed)) for seed in range(4)])


def layer(params, x):
    return jnp.sin(x @ params["w"]) + 1


def over_layers(stack, x):
    def step(_, x):
        return lax.scan(lambda x, weight: (x @ weight, None), x, stack)[0]

    return lax.fori_loop(0, 2, step, x)


def test_a_scatter_that_applies_a_function_is_left_to_xla():
    (line,), _ = check(lambda params, x: layer(params, x).at[1].apply(jnp.cos), SMALL, X)
    assert line.endswith("ended by scatter")


def test_a_fill_value_is_rounded_to_its_type():
    def function(x, ids):
        return x.at[ids].get(mode="fill", fill_value=0.1).astype(jnp.float32)

    check_on_device(function, X.astype(jnp.bfloat16), np.int32([9, 1]))


def test_a_gradient_inside_the_function_stays_in_the_region():
    check_on_device(jax.grad(lambda x: (jnp.sin(x) * x).sum()), X)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_mesh_inside_the_function(devices, kernels_ran):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "rows")
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows"))

    def apply(params, x):
        return lax.fori_loop(0, 2, lambda _, x: mapped(params, x), x)

    got = jax.jit(mj.accelerate(apply, backend="opencl"))(SMALL, X)
    assert_equal_or_close(got, jax.jit(apply)(mj.decompress(SMALL), X))
    assert not mj.summary(apply, SMALL, X).regions


def test_a_python_number_as_a_tangent():
    def moved(backend, x):
        run = mj.accelerate(lambda params, x, gain: layer(params, x) * gain, backend=backend)
        return jax.jvp(functools.partial(run, SMALL, x), (2.0,), (1.0,))

    assert_equal_or_close(moved("auto", X), moved("reference", X))


def test_no_tracer_leaks():
    with jax.checking_leaks():
        check(lambda params, x: lax.fori_loop(0, 2, lambda _, x: 2 * layer(params, x), 2 * x), SMALL, X)


def test_a_stack_may_be_larger_than_a_kernel_can_index():
    size = 1 << 14
    weight = jax.eval_shape(mj.pack_dense, jax.ShapeDtypeStruct((size, size), jnp.float32))
    stack = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((5, *leaf.shape), leaf.dtype), weight)
    (line,) = mj.summary(over_layers, stack, normal(1, size)).regions
    assert line.startswith("region 1: 5 ops")


def test_a_stack_may_be_larger_than_a_buffer_but_a_layer_may_not(gpu):
    x, nbytes = normal(1, 32), STACK.nbytes // 4
    with opencl_ffi.use_device(dataclasses.replace(gpu, max_allocation=nbytes)):
        assert check(over_layers, STACK, x)[1] == x.nbytes
    small = dataclasses.replace(gpu, max_allocation=nbytes - 1)
    with opencl_ffi.use_device(small), pytest.raises(RuntimeWarning, match=f"A buffer of {nbytes:,} bytes"):
        measured(jax.jit(mj.accelerate(over_layers)), STACK, x)


def test_a_residual_stream_between_regions_crosses_once_for_each():
    def apply(params, x):
        for _ in range(6):
            x = x + jnp.sort(x @ params["w"])
        return x

    assert check(apply, SMALL, X, regions=6)[1] <= 6 * 2 * X.nbytes

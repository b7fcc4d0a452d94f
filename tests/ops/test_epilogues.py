"""Residuals and activations, in every kernel that writes a result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import mnnjax as mj
import opencl_ffi
from mnnjax._ops import epilogue
from mnnjax._ops.convolution.call import RunOptions, Window, fused_conv, fused_linear
from mnnjax._ops.weight_format import FORMATS, format_of
from support.cases import PACKERS, Case, assert_within_bound, oracle

EXACT = {
    "gelu": lambda y: y * scipy.special.ndtr(y),
    "gelu_tanh": lambda y: y * scipy.special.expit(2 * np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)),
    "silu": lambda y: y * scipy.special.expit(y),
    "hard_swish": lambda y: y * np.clip(y + 3, 0, 6) / 6,
    "sigmoid": scipy.special.expit,
    "tanh": np.tanh,
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def random(*shape, seed=0, dtype="float32"):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def test_the_tables_here_are_complete():
    assert EXACT.keys() == epilogue.FUNCTIONS.keys()
    assert {format_of(pack(np.ones((4, 4), np.float32))).name for pack in PACKERS.values()} == FORMATS.keys()


@pytest.mark.parametrize("name", EXACT)
def test_an_activation_is_accurate_at_every_magnitude(every_backend, name):
    identity = mj.pack_dense(np.ones((1, 1), np.float32))
    run = jax.jit(functools.partial(mj.linear, activation=name, backend=every_backend))
    for size in (1e-20, 1e-4, 0.3, 1, 4, 10, 100, 1e4, 1e30):
        x = np.float32(np.linspace(-size, size, 2001)[:, None])
        expected = EXACT[name](np.float64(x))
        np.testing.assert_allclose(run(x, identity), expected, rtol=0, atol=2e-6 * np.abs(expected).max())
    x[:3, 0] = np.nan, np.inf, -np.inf
    np.testing.assert_array_equal(run(x, identity)[:3], epilogue.FUNCTIONS[name](x[:3]))


@pytest.mark.parametrize(
    "case",
    [
        Case("dense", (2, 7, 6, 30), (3, 3, 30, 37), {}, {"stride": 2}),
        Case("int4", (3, 147), (147, 70)),
        Case("sparse", (1, 6, 7, 12), (3, 3, 4, 57), {"groups": 3}),
        slow(Case("dense", (1, 6, 7, 12), (3, 3, 4, 57), {"groups": 3})),
        slow(Case("dense", (2, 4, 15, 37), (3, 3, 1, 37), {"groups": 37})),
        slow(Case("dense", (5, 2100), (2100, 20), dtype="bfloat16")),
        slow(Case("dense", (5, 130), (130, 37), {"storage_dtype": jnp.bfloat16})),
        slow(Case("winograd", (2, 9, 10, 19), (3, 3, 19, 21), {}, {"algorithm": "winograd"}, "float16")),
        slow(Case("strassen", (37, 75), (75, 83))),
        slow(Case("sparse", (9, 40), (40, 32), dtype="float16")),
        slow(Case("int8", (1, 256), (256, 36))),
        slow(Case("int8", (40, 128), (128, 36), {}, {"compute_dtype": jnp.int8})),
        slow(Case("int4", (1, 5, 5, 40), (3, 3, 40, 20), {}, {"compute_dtype": jnp.int8}, "bfloat16")),
        slow(Case("int4", (40, 256), (256, 70), dtype="float16")),
    ],
    ids=str,
)
def test_each_kind_of_step_in_each_kernel(every_backend, case):
    x, resource, bias = case.make()
    product, largest = oracle(x, resource, bias, **case.call)
    scale, residual = random(product.shape[-1], seed=1).clip(-1, 1), random(*product.shape, dtype=case.dtype)
    steps = (epilogue.Multiply(scale), epilogue.Add(residual), epilogue.Activation("silu"))
    kernels = RunOptions(every_backend, case.call.get("algorithm", "auto"), case.call.get("compute_dtype"))

    if x.ndim == 2:
        got = fused_linear(x, [resource], steps, kernels)
    else:
        got = fused_conv(x, resource, steps, Window(case.call.get("stride", 1)), kernels)

    expected = EXACT["silu"](product * np.float64(scale) + np.asarray(residual, np.float64))
    assert_within_bound(got, expected, largest, case.variant)


def test_the_maximum_of_both_zeros_is_positive(every_backend):
    def apply(weight, x):
        return 1 / jax.nn.relu(x @ weight * np.full(8, -2, np.float32))

    arguments = mj.pack_dense(np.eye(8, dtype=np.float32)), np.zeros((2, 8), np.float32)
    assert (jax.jit(mj.accelerate(apply, backend=every_backend))(*arguments) == np.inf).all()


def test_merged_products_share_one_epilogue(backend):
    x, parts = random(2, 64), [mj.pack_quant(random(64, n, seed=n)) for n in (21, 40)]
    scale, residual = random(61), random(2, 61)
    steps = (epilogue.Multiply(scale), epilogue.Add(residual), epilogue.Activation("silu"))
    product = np.concatenate([np.float64(x) @ np.float64(mj.unpack(part)) for part in parts], axis=1)
    expected = EXACT["silu"](product * np.float64(scale) + np.float64(residual))
    for resources in (parts, [mj.pack_dense(mj.unpack(part)) for part in parts]):
        assert_within_bound(
            fused_linear(x, resources, steps, RunOptions(backend)), expected, np.abs(product).max()
        )


def test_a_residual_is_laid_out_as_the_result(backend):
    x, weight, residual = random(2, 5, 6, 7), random(3, 3, 5, 4), random(2, 4, 3, 4, seed=1)
    options = {"stride": 2, "data_format": "NCHW", "backend": backend}
    got = mj.dense_conv(x, mj.pack_dense(weight), residual=residual, activation="relu", **options)
    expected = jax.nn.relu(
        jax.lax.conv(x, weight.transpose(3, 2, 0, 1), (2, 2), "SAME", precision="highest") + residual
    )
    np.testing.assert_allclose(got, expected, atol=2e-5 * expected.max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "name"),
    list(zip(("dense", "strassen", "sparse", "int4", "int8", "dense"), EXACT, strict=True)),
)
def test_derivatives_follow_the_steps(backend, variant, name):
    x, residual, resource = (
        random(5, 24),
        random(5, 20, seed=1),
        PACKERS[variant](random(24, 20) / 5, random(20)),
    )

    def ours(x, residual, resource):
        return mj.linear(x, resource, residual=residual, activation=name, backend=backend)

    def plain(x, residual, resource):
        y = jnp.matmul(x, mj.unpack(resource), precision="highest") + resource.bias[:20]
        return epilogue.FUNCTIONS[name](y + residual)

    def derivatives(layer):
        gradient = jax.value_and_grad(lambda *a: jnp.sin(layer(*a)).sum(), (0, 1, 2), allow_int=True)
        value, (of_x, of_residual, of_resource) = jax.jit(gradient)(x, residual, resource)
        return value, of_x, of_residual, of_resource.bias

    for got, expected in zip(derivatives(ours), derivatives(plain), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_a_mapped_residual_is_one_launch(axes, kernels_ran):
    weight = random(24, 24)
    x, residual = (random(*[5] * (axis == 0), 24, seed=seed) for seed, axis in enumerate(axes))
    layer = functools.partial(mj.linear, resource=mj.pack_dense(weight), activation="relu", backend="opencl")
    before = opencl_ffi.stats().launches
    got = jax.vmap(lambda x, residual: layer(x, residual=residual), axes)(x, residual).block_until_ready()
    assert opencl_ffi.stats().launches == before + 1
    np.testing.assert_allclose(got, jax.nn.relu(np.float64(x) @ np.float64(weight) + residual), atol=1e-4)


@pytest.mark.parametrize(
    ("residual", "error", "message"),
    [
        (np.ones(8, np.float32), ValueError, r"linear: residual has shape \(8,\).*\(2, 8\)"),
        (np.ones((8, 2), np.float32), ValueError, r"residual has shape \(8, 2\)"),
        (np.ones((2, 8), np.float16), ValueError, "residual is float16, but must be float32"),
        (np.ones((2, 8), np.int32), ValueError, "residual is int32"),
        (1.0, TypeError, "residual is a float"),
    ],
)
def test_a_wrong_residual_is_refused_by_name(residual, error, message):
    with pytest.raises(error, match=message):
        mj.linear(np.ones((2, 4), np.float32), mj.pack_dense(np.ones((4, 8), np.float32)), residual=residual)

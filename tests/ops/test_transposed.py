"""Transposed convolutions, and the input's gradient, which runs on the same kernels."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._ops import primitive
from mnnjax._ops.convolution.views import Spreading, _phases
from support.cases import Case, assert_within_bound, convolve64, round_like

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def transposed64(x, resource, *, stride=1, padding="SAME", dilation=1, flip_kernel=False, compute_dtype=None):
    """In float64, with the padding that lax works out."""
    weight, rank = np.float64(mj.unpack(resource)), x.ndim - 2
    x = np.float64(round_like(x, compute_dtype, getattr(resource, "block_size", None), resource.groups))
    stride, dilation = (np.broadcast_to(each, rank).tolist() for each in (stride, dilation))
    shapes = [jax.ShapeDtypeStruct(shape, "f") for shape in ((*x.shape[:-1], 1), (*weight.shape[:-2], 1, 1))]
    traced = jax.make_jaxpr(lambda *a: jax.lax.conv_transpose(*a, stride, padding, dilation))(*shapes)
    spread = np.zeros((len(x), *((np.array(x.shape[1:-1]) - 1) * stride + 1), x.shape[-1]))
    spread[(slice(None), *(slice(None, None, step) for step in stride))] = x
    weight = np.flip(weight, range(rank)) if flip_kernel else weight
    return convolve64(
        spread, weight, groups=resource.groups, padding=traced.eqns[-1].params["padding"], dilation=dilation
    )


@pytest.mark.parametrize(
    "case",
    [
        Case("dense", (2, 5, 6, 19), (3, 4, 19, 21), {}, {"stride": 2}),
        Case("int4", (2, 9, 40), (5, 40, 7), {}, {"stride": 3, "padding": "VALID", "flip_kernel": True}),
        Case("sparse", (1, 4, 5, 19), (3, 2, 19, 21), {}, {"stride": 2, "flip_kernel": True}),
        slow(
            Case("dense", (1, 4, 3, 6), (2, 2, 3, 10), {"groups": 2}, {"stride": (3, 1), "dilation": (1, 2)})
        ),
        slow(Case("dense", (1, 4, 5, 8), (3, 3, 8, 5), {}, {"stride": 2, "dilation": 2, "padding": "VALID"})),
        slow(Case("dense", (1, 4, 5, 8), (3, 3, 8, 5), {}, {"stride": 2, "padding": ((-1, 4), (5, -2))})),
        slow(Case("dense", (1, 3, 3, 300), (1, 1, 300, 5), {"storage_dtype": jnp.bfloat16}, {"stride": 2})),
        slow(Case("sparse", (1, 4, 3, 6), (4, 3, 3, 10), {"groups": 2}, {"stride": 2, "dilation": (1, 2)})),
        slow(Case("sparse int8", (1, 4, 3, 6), (4, 3, 3, 10), {"groups": 2}, {"stride": 2})),
        slow(Case("strassen", (1, 3, 3, 30), (1, 1, 30, 5), {}, {"stride": 2}, "bfloat16")),
        slow(Case("int8", (1, 3, 4, 70), (4, 4, 70, 33), {}, {"stride": 2, "compute_dtype": jnp.int8})),
        slow(
            Case(
                "sparse", (1, 7, 8), (4, 8, 12), {}, {"stride": 3, "padding": ((0, 5),), "flip_kernel": True}
            )
        ),
    ],
    ids=str,
)
def test_matches_float64(every_backend, case):
    x, resource, bias = case.make()
    got = jax.jit(functools.partial(mj.conv_transpose, backend=every_backend, **case.call))(x, resource)
    expected = transposed64(x, resource, **case.call) + bias
    assert got.dtype == x.dtype
    assert_within_bound(got, expected, np.abs(expected).max())


def test_the_phases_pair_each_output_with_its_real_pixels_and_no_zero():
    for size, taps, stride, dilation, low in itertools.product(
        (1, 4), (1, 2, 5), (1, 2, 3, 4), (1, 2, 3), (-1, 0, 3)
    ):
        axis, found = Spreading(stride, dilation, low, 12), set()
        for index, phase in enumerate(_phases(axis, size, taps, False)):
            for output, (at, tap) in itertools.product(range(index, 12, stride), enumerate(phase.taps)):
                found.add((output, tap, (output // stride + at * phase.dilation - phase.padding[0]) * stride))
        reads = {(output, tap, output + tap * dilation - low) for output in range(12) for tap in range(taps)}
        assert found == {read for read in reads if read[2] % stride == 0}


@pytest.mark.parametrize("variant", ["dense", slow("sparse")])
def test_options_and_transformations_agree_with_lax(backend, variant):
    x, resource, _ = Case(variant, (2, 5, 4, 3), (3, 3, 5, 6)).make()
    residual, stack = jnp.linspace(-3, 3, 2 * 6 * 8 * 6).reshape(2, 6, 8, 6), mj.stack([resource] * 2)

    def ours(x, stack):
        options = {"data_format": "NCHW", "activation": "silu", "residual": residual, "layer": 1}
        return mj.conv_transpose(x, stack, stride=2, backend=backend, **options)

    def theirs(x, stack):
        y = jax.lax.conv_transpose(
            jnp.moveaxis(x, 1, -1), mj.unpack(stack)[1], (2, 2), "SAME", precision="highest"
        )
        return jax.nn.silu(jnp.moveaxis(y + stack.bias[1, :6], -1, 1) + residual)

    def derivatives(layer):
        gradient = jax.value_and_grad(lambda *a: jnp.square(layer(*a)).sum(), (0, 1), allow_int=True)
        leaves = jax.tree.leaves(jax.jit(jax.vmap(gradient, (0, None)))(jnp.stack([x, -x]), stack))
        return [leaf for leaf in leaves if leaf.dtype != jax.float0]

    for got, expected in zip(derivatives(ours), derivatives(theirs), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 0}, "conv_transpose: stride=0"),
        ({"padding": "FULL"}, "conv_transpose: padding='FULL'"),
        ({"residual": np.ones((1, 4, 4, 2), "f"), "stride": 2}, r"residual has shape \(1, 4, 4, 2\)"),
        ({"data_format": "NCHW"}, "has 4 channels"),
    ],
)
def test_bad_input_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        mj.conv_transpose(np.ones((1, 4, 4, 3), "f"), mj.pack_dense(np.ones((3, 3, 3, 2), "f")), **options)


@pytest.mark.parametrize(
    "case",
    [
        Case("int4", (21, 147), (147, 300)),
        Case("sparse", (21, 47), (47, 1100)),
        slow(Case("planes", (2, 7, 6, 19), (3, 3, 19, 37), {}, {"stride": 2})),
        slow(Case("sparse int8", (21, 47), (47, 43))),
        slow(Case("sparse int8", (2, 7, 6, 19), (3, 2, 19, 37), {}, {"stride": 2})),
        slow(Case("sparse", (3, 47), (47, 43), {"block_oc": 8}, dtype="bfloat16")),
        slow(Case("sparse", (2, 7, 6, 19), (3, 2, 19, 37), {}, {"stride": 2, "dilation": (1, 3)})),
        slow(Case("int8", (2, 7, 6, 19), (3, 3, 19, 37), {}, {"stride": 2, "dilation": (1, 3)})),
        slow(
            Case("int4", (1, 8, 8, 6), (3, 2, 6, 16), {}, {"padding": ((-1, 2), (1, -2)), "stride": (3, 1)})
        ),
        slow(
            Case("dense", (2, 31, 10), (5, 10, 17), {"storage_dtype": jnp.float16}, {"stride": 3}, "float16")
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("every_backend", ["opencl", "gpu"], indirect=True)
def test_the_gradient_of_the_input_runs_on_a_kernel(every_backend, case):
    x, resource, _ = case.make()
    y, pull_back = jax.vjp(lambda x: case.op(x, resource, backend=every_backend, **case.call), x)
    cotangent, ran = jnp.asarray(np.random.default_rng(0).standard_normal(y.shape), y.dtype), []

    with primitive.observe(lambda op, *_: ran.append(op)):
        (got,) = pull_back(cotangent)

    plain = functools.partial(case.op, resource=resource, backend="reference", **case.call)
    expected = np.float64(jax.vjp(plain, x.astype("f"))[1](cotangent.astype("f"))[0])
    assert_within_bound(got, expected, np.abs(expected).max())
    assert ran

"""Products with a stack of experts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from support.cases import PACKERS, assert_within_bound, oracle

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def make(variant, rows, experts):
    rng = np.random.default_rng(0)
    weights, biases = (rng.standard_normal(shape, np.float32) for shape in ((experts, 70, 21), (experts, 21)))
    resources = [PACKERS[variant](weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return rng.standard_normal((rows, 70), np.float32), resources, biases


@pytest.mark.parametrize(
    ("variant", "rows"),
    [
        ("int4", 3),
        ("int4", 37),
        slow("dense", 900),
        slow("sparse", 37),
        slow("sparse int8", 37),
        slow("strassen", 5),
        slow("int8", 4),
        slow("planes", 37),
    ],
)
def test_each_row_meets_its_expert(every_backend, variant, rows):
    x, resources, biases = make(variant, rows, 4)
    x[0, 0] = np.nan if variant != "strassen" else 0
    run, rng = jax.jit(functools.partial(mj.ragged_linear, backend=every_backend)), np.random.default_rng(1)
    drawn = [rng.multinomial(rows - spare, rng.dirichlet([0.5] * 4)) for spare in (0, 0, 0, 1, 2)]
    for sizes in np.array([[rows, 0, 0, 0], [0, 0, 0, rows], [0, 0, 0, 0], [1, 1, 1, rows - 3], *drawn]):
        expected = np.zeros((rows, 21))
        for resource, bias, stop, size in zip(resources, biases, sizes.cumsum(), sizes, strict=True):
            expected[stop - size : stop] = oracle(x, resource, bias)[0][stop - size : stop]
        got = run(x, mj.stack(resources), sizes)
        assert_within_bound(got[1:], expected[1:], np.abs(expected[1:]).max(), variant)
        assert np.isnan(got[0]).any() == np.isnan(expected[0]).any()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_the_rows_may_outnumber_what_the_sizes_type_holds(dtype):
    x, resources, _ = make("dense", 300, 3)
    run = jax.jit(functools.partial(mj.ragged_linear, x, mj.stack(resources), backend="reference"))
    np.testing.assert_array_equal(run(dtype([100, 90, 110])), run(np.int32([100, 90, 110])))


def test_it_exports_for_any_number_of_rows():
    x, resources, _ = make("dense", 11, 3)
    run = jax.jit(lambda x: mj.ragged_linear(x, mj.stack(resources), [2, 0, 8], backend="reference"))
    exported = jax.export.export(run)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 70"), x.dtype))
    np.testing.assert_allclose(exported.call(x), run(x), rtol=0, atol=2e-5 * np.abs(run(x)).max())


def test_transformations_agree_with_ragged_dot(backend):
    x, resources, _ = make("dense", 11, 3)
    stack, sizes = (
        mj.stack([mj.pack_dense(mj.unpack(each)) for each in resources]),
        jnp.array([[2, 0, 8], [5, 5, 1]]),
    )
    residual = jnp.linspace(-1, 1, 11 * 21).reshape(11, 21)

    def ours(x, stack, sizes):
        return mj.ragged_linear(x, stack, sizes, activation="relu", residual=residual, backend=backend)

    def theirs(x, stack, sizes):
        return jax.nn.relu(jax.lax.ragged_dot(x, mj.unpack(stack), sizes, precision="highest") + residual)

    def gradient(layer):
        return jax.value_and_grad(lambda *a: jnp.square(layer(*a)).sum(), (0, 1))

    got = jax.jit(jax.vmap(gradient(ours), (None, None, 0)))(x, stack, sizes)
    expected = jax.jit(lambda: jax.lax.map(lambda each: gradient(theirs)(x, stack, each), sizes))()
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=2e-5 * np.abs(other).max())


@pytest.mark.parametrize(
    ("shape", "sizes", "message"),
    [
        ((2, 3, 70), [1, 1], r"x has shape \(2, 3, 70\)"),
        ((3, 70), [1, 1, 1], "each of the 2 experts"),
        ((3, 70), [1.0, 2.0], "group_sizes is float64"),
        ((3, 70), [2, 2], r"group_sizes=\[2, 2\].*3 rows"),
        ((3, 70), [-1, 2], "must not be negative"),
    ],
)
def test_bad_input_is_refused_by_name(shape, sizes, message):
    _, resources, _ = make("dense", 3, 2)
    with pytest.raises(ValueError, match=message):
        mj.ragged_linear(np.ones(shape, "f"), mj.stack(resources), sizes)
    with pytest.raises(ValueError, match="Join the experts with stack"):
        mj.ragged_linear(np.ones(shape, "f"), resources[0], sizes)

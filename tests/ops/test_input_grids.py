"""`input_range`: an op rounds its input to that grid, on every back end and under every transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj

rng = np.random.default_rng(0)
PER_CHANNEL = {"bits": 8, "block_size": None}
RANGE = (-1.0, 2.984375)  # Its step is 1/64, and its zero point 64.


def rounded(x):
    return np.float32(np.clip(np.round(np.float64(x) * 64), -64, 191) / 64)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def pair(weight, **options):
    """The same weight with the grid and without."""
    bias = normal(weight.shape[-1])
    return mj.pack_quant(weight, bias, input_range=RANGE, **options), mj.pack_quant(weight, bias, **options)


def assert_close(got, want, tolerance=2e-5):
    np.testing.assert_allclose(np.float32(got), want, atol=tolerance * np.abs(want).max())


@pytest.mark.parametrize("options", [PER_CHANNEL, {"bits": 4}], ids=["in bytes", "in floats"])
def test_ties_go_to_even_and_the_rest_saturates(every_backend, options):
    (on_grid, plain), x, residual = pair(normal(70, 21), **options), 2 * normal(19, 70), normal(19, 21)
    x[0], x[1, :3] = np.arange(-35, 35) / 128, (np.inf, -np.inf, 1e30)
    got = mj.linear(x, on_grid, activation="gelu", residual=residual, backend=every_backend)
    assert_close(got, mj.linear(rounded(x), plain, activation="gelu", residual=residual, backend="reference"))


def test_a_nan_shows_in_its_own_image(backend):
    (on_grid, plain), x = pair(normal(3, 3, 5, 16), **PER_CHANNEL), normal(3, 6, 7, 5)
    x[1, 2, 6, 4] = np.nan
    got = np.asarray(mj.conv(x, on_grid, activation="relu", backend=backend))
    assert np.isnan(got[1, 2, 6]).all()
    assert_close(got[::2], mj.conv(rounded(x[::2]), plain, activation="relu", backend="reference"))


@pytest.mark.slow
def test_other_ops_types_and_options_round_alike(backend):
    (on_grid, plain), x = pair(normal(3, 3, 16, 16), **PER_CHANNEL), normal(2, 6, 7, 16)
    want = mj.conv(rounded(x), plain, backend="reference")
    for options in ({"algorithm": "direct"}, {"compute_dtype": jnp.int8}, {"compute_dtype": jnp.float16}):
        assert_close(mj.conv(x, on_grid, backend=backend, **options), want)
    assert_close(mj.conv(jnp.bfloat16(rounded(x)), on_grid, backend=backend), want, 2**-8)
    assert_close(
        mj.conv(
            x,
            mj.stack(
                [mj.pack_quant(normal(3, 3, 16, 16), normal(16), input_range=(0, 1), **PER_CHANNEL), on_grid]
            ),
            layer=1,
            backend=backend,
        ),
        want,
    )
    shards = mj.unstack(mj.split(on_grid, 2))
    assert_close(jnp.concatenate([mj.conv(x, shard, backend=backend) for shard in shards], axis=-1), want)
    spread = mj.conv_transpose(rounded(x), plain, stride=2, backend="reference")
    assert_close(mj.conv_transpose(x, on_grid, stride=2, backend=backend), spread)
    assert mj.conv(x[:0], on_grid, backend=backend).shape == (0, 6, 7, 16)


def test_gradients_pass_straight_through_inside_the_range(backend):
    (on_grid, plain), x = pair(normal(70, 21), **PER_CHANNEL), 2 * normal(19, 70)
    got = jax.jit(jax.grad(lambda x: mj.linear(x, on_grid, backend=backend).sum()))(x)
    assert_close(got, np.where(np.abs(x - rounded(x)) <= 1 / 128, np.sum(mj.unpack(plain), axis=1), 0))


@pytest.mark.slow
def test_it_can_be_explained_and_tuned(kernels_ran, tuned_folder):
    (on_grid, plain), x = pair(normal(3, 3, 16, 16), **PER_CHANNEL), normal(2, 6, 7, 16)
    mj.tune(mj.conv, x, on_grid, backend="opencl")
    assert "tuned" in mj.explain(mj.conv, x, on_grid, backend="opencl").reason
    assert_close(mj.conv(x, on_grid, backend="opencl"), mj.conv(rounded(x), plain, backend="reference"))


@pytest.mark.parametrize(
    "bounds", [(1, 1), (2, 1), (0, np.inf), (np.nan, 1), 3, (0, 1, 2), "01", (None, 1), (0, 1e39)]
)
def test_a_wrong_range_is_named(bounds):
    with pytest.raises(ValueError, match=r"pack_quant: input_range=.* low < high"):
        mj.pack_quant(np.ones((4, 4)), input_range=bounds)


def test_a_range_is_widened_to_hold_zero():
    resource = mj.pack_quant(np.ones((4, 4)), input_range=(100, 255))
    assert mj.canonical(resource)["byte_grids"][:2].tolist() == [1, 0]

"""Seeded property tests of geometry, and of packing and unpacking."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import mnnjax as mj
import opencl_ffi
from support.cases import PACKERS, assert_within_bound, oracle

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def pair(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.slow
@settings(seeded, max_examples=150)
@given(
    variant=st.sampled_from(["sparse", "dense", "int4", "winograd"]),
    batch=st.integers(1, 3),
    image=pair(1, 13),
    kernel=pair(1, 4),
    channels=pair(1, 19),
    groups=st.sampled_from([1, 1, 2, 5]),
    stride=pair(1, 3),
    dilation=pair(1, 3),
    padding=st.sampled_from(["SAME", "VALID"]) | st.tuples(pair(-1, 4), pair(-1, 4)),
    channels_first=st.booleans(),
)
def test_any_geometry_matches_float64(
    variant, batch, image, kernel, channels, groups, stride, dilation, padding, channels_first
):
    assume(
        isinstance(padding, str)
        or all(
            size + min(low, 0) + min(high, 0) > 0 for size, (low, high) in zip(image, padding, strict=True)
        )
    )
    algorithm = "winograd" if variant == "winograd" else "auto"
    if variant == "winograd":
        kernel, stride, dilation, groups = (3, 3), 1, 1, 1
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batch, *image, channels[0] * groups), np.float32)
    weight = rng.standard_normal((*kernel, channels[0], channels[1] * groups), np.float32)
    bias = rng.standard_normal(weight.shape[-1], np.float32)
    resource = PACKERS[variant](weight, bias, groups=groups)
    geometry = {"stride": stride, "dilation": dilation, "padding": padding}
    launches = opencl_ffi.stats().launches

    @jax.jit
    def convolve(x, resource):
        options = {"backend": "opencl", "algorithm": algorithm, **geometry}
        if channels_first:
            return jnp.moveaxis(
                mj.conv(jnp.moveaxis(x, -1, 1), resource, data_format="NCHW", **options), 1, -1
            )
        return mj.conv(x, resource, **options)

    got = convolve(x, resource)

    assert_within_bound(got, *oracle(x, resource, bias, **geometry), algorithm)
    assert got.size == 0 or opencl_ffi.stats().launches > launches


@st.composite
def weights(draw):
    layout = "".join(draw(st.permutations(draw(st.sampled_from(["IO", "WIO", "HWIO", "IIO", "IOO"])))))
    shape = [draw(st.integers(1, 3 if axis in "HW" else 21)) for axis in layout]
    return np.random.default_rng(draw(st.integers(0, 9))).standard_normal(shape, np.float32), layout


@pytest.mark.slow
@seeded
@given(weights(), st.sampled_from([1, 2, 4, 8]), st.floats(0, 1))
def test_float_packers_lose_nothing(weight_and_layout, block_oc, sparsity):
    weight, layout = weight_and_layout
    pruned = mj.prune(weight, sparsity, layout=layout, block_oc=block_oc)
    np.testing.assert_array_equal(mj.unpack(mj.pack_sparse(pruned, layout=layout, block_oc=block_oc)), pruned)
    dense = mj.pack_dense(weight, layout=layout)
    np.testing.assert_array_equal(mj.unpack(dense), weight)
    if len(set(layout)) == len(layout):
        np.testing.assert_array_equal(mj.unpack(dense, layout=layout[::-1]), weight.T)


@seeded
@given(
    weights(),
    st.integers(2, 8),
    st.none() | st.integers(1, 24),
    st.booleans(),
    st.sampled_from(["float16", "float32"]),
)
def test_quantized_weights_are_within_half_per_step(
    weight_and_layout, bits, block_size, symmetric, scale_dtype
):
    weight, layout = weight_and_layout
    options = {"bits": bits, "block_size": block_size, "symmetric": symmetric, "scale_dtype": scale_dtype}
    resource = mj.pack_quant(weight, layout=layout, **options)
    arrays, matrix = mj.canonical(resource), resource.spec.to_matrix(weight)
    block = np.arange(matrix.shape[2]) // resource.block_size
    scale, offset = (
        (arrays[name] * arrays["coefficient"][:, None])[:, None, block] for name in ("scale", "offset")
    )
    by_formula, rounding = arrays["codes"] * scale.astype(float) + offset, 1e-6 * np.abs(weight).max()
    np.testing.assert_allclose(
        resource.spec.to_matrix(np.asarray(mj.unpack(resource))), by_formula, rtol=0, atol=rounding
    )
    np.testing.assert_array_less(
        np.abs(by_formula - matrix), np.broadcast_to(scale / 2 + rounding, matrix.shape)
    )

"""The CPU's kernels that read bytes: exact sums for any shape and codes, also on instructions it lacks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._ops import kernel_source
from mnnjax._ops.convolution.call import RunOptions, fused_linear
from mnnjax._ops.quant import cpu_bytes
from support.byte_layers import WholeLayer, whole_resource
from support.cases import assert_within_bound, oracle
from support.emulated_vnni import EMULATED_VNNI
from support.guard_pages import guard_pages

pytestmark = pytest.mark.usefixtures("kernels")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
PORTABLE = "#undef PORTABLE\n#define PORTABLE 1\n"
# What is added to the source, and the register tile, which the last two take from AVX-512.
MACHINES = {
    "own": ("", None),
    "portable": (PORTABLE, None),
    "vnni": (EMULATED_VNNI, (6, 1)),
    "wide vnni": (EMULATED_VNNI, (6, 4)),
    "wide": ("", (6, 2)),
}


@pytest.fixture(params=["own", *map(slow, list(MACHINES)[1:])])
def machine(request, monkeypatch):
    source, (addition, tile) = kernel_source._source, MACHINES[request.param]
    monkeypatch.setattr(
        kernel_source, "_source", lambda name: source(name) + (addition if "common" in name else "")
    )
    if tile:
        monkeypatch.setattr(cpu_bytes, "_register_tile", lambda *args: tile)


PRODUCTS = {
    "1x1": WholeLayer((2, 5, 7, 64), (1, 1, 64, 96), spread=25),
    "a last run that steps back": WholeLayer((1, 3, 7, 24), (1, 1, 24, 19), zero=131),
    "odd channels": WholeLayer((1, 1, 3, 37), (1, 1, 37, 70), zero=255, spread=40),
    "fewer channels than a run": WholeLayer((3, 2, 3, 5), (1, 1, 5, 8), zero=7),
    "3x3": WholeLayer((2, 9, 10, 32), (3, 3, 32, 40), zero=100, spread=30),
    "RGB": WholeLayer((1, 21, 18, 3), (7, 7, 3, 32), {"stride": 2}, zero=114),
    "cropped and dilated": WholeLayer(
        (1, 12, 9, 20), (2, 3, 20, 17), {"padding": (-1, (3, 0)), "dilation": 2}, 9
    ),
    "narrow groups": WholeLayer((1, 6, 5, 40), (3, 3, 4, 50), {"stride": (1, 2)}, zero=77),
    "wide groups": WholeLayer((1, 4, 5, 96), (1, 2, 32, 192), zero=3),
    "a depth multiplier": WholeLayer((1, 6, 5, 7), (3, 3, 1, 21), zero=50),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_exact(machine, kernels, name):
    with guard_pages():
        PRODUCTS[name].check()
    assert "byte_product" in kernels


def test_offsets_are_exact(machine, kernels):
    with guard_pages():
        WholeLayer((2, 5, 6, 19), (3, 2, 19, 33), zero=40, offset=-17).check()
    assert "byte_product" in kernels


@pytest.mark.parametrize(
    "layer",
    [
        WholeLayer((2, 9, 14, 40), (3, 3, 1, 40), zero=0),
        slow(WholeLayer((1, 11, 19, 19), (3, 3, 1, 19), {"stride": 2}, zero=128, offset=5)),
        slow(WholeLayer((1, 8, 9, 3), (5, 2, 1, 3), {"dilation": (1, 3), "padding": (-1, 4)}, zero=255)),
    ],
)
@pytest.mark.parametrize("lanes", [None, slow(16)], ids=["own", "wide"])
def test_depthwise_layers_are_exact(kernels, monkeypatch, lanes, layer):
    if lanes:
        source, wide = kernel_source._source, f"{PORTABLE}#undef LANES\n#define LANES {lanes}\n"
        monkeypatch.setattr(
            kernel_source, "_source", lambda name: source(name) + (wide if "common" in name else "")
        )
    with guard_pages():
        layer.check()
    assert kernels - {"encode"} == {"byte_depthwise"}


@pytest.mark.parametrize("zero", [0, 255])
def test_the_largest_sums_are_exact(machine, zero):
    """These saturate pmaddubsw, and would overflow a short after one pair."""
    codes = np.resize([-128, 127, 64, -64, 32, 33, -33, 65], (1, 1, 1, 24)).repeat(4096, axis=2)
    x = np.full((1, 1, 5, 4096), 255 - 2 * zero, np.float32)
    got = mj.conv(x, whole_resource(codes, zero=zero), backend="opencl")
    np.testing.assert_array_equal(got, x @ np.float64(codes[0, 0]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_random_layers_are_exact(seed):
    rng = np.random.default_rng(seed)
    groups = rng.choice([1, 1, 1, 2, 5, 24])
    inputs, outputs = (1, 1) if groups == 24 else rng.integers(1, 300 // groups, 2)
    kernel, image = rng.integers(1, 4, 2), rng.integers(7, 30, 2)
    window = {"stride": rng.integers(1, 4, 2), "dilation": rng.integers(1, 3, 2)}
    window["padding"] = [tuple(sides) for sides in rng.integers(-1, 3, (2, 2))]
    shapes = (rng.integers(1, 4), *image, groups * inputs), (*kernel, inputs, groups * outputs)
    with guard_pages():
        WholeLayer(*shapes, window, zero=rng.integers(256), spread=rng.choice([20, 63, 127])).check(seed)


@pytest.mark.parametrize("dtype", [jnp.float32, slow(jnp.bfloat16)])
@pytest.mark.parametrize("symmetric", [True, slow(False)])
def test_rows_are_rounded_once_for_several_weights(machine, kernels, symmetric, dtype):
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((23, 75)) * rng.lognormal(0, 3, (23, 1)), dtype).at[3].set(0)
    options = {"bits": 7, "storage_bits": 8, "block_size": None, "symmetric": symmetric}
    biases = [rng.standard_normal(count, np.float32) for count in (37, 16)]
    resources = [mj.pack_quant(rng.standard_normal((75, len(bias))), bias, **options) for bias in biases]
    with guard_pages():
        got = jax.jit(lambda *args: fused_linear(*args, (), RunOptions("opencl", compute_dtype=jnp.int8)))(
            x, resources
        )
    for part, resource, bias in zip(jnp.split(got, [37], axis=1), resources, biases, strict=True):
        assert_within_bound(part, *oracle(x, resource, bias, compute_dtype=jnp.int8))
    assert kernels == {"byte_inputs", "byte_product"}

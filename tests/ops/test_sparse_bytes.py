"""The CPU's kernel for sparse codes and inputs in bytes: exact sums, also on instructions that it lacks."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax._ops import epilogue, kernel_source, primitive
from mnnjax._ops.byte_grid import ByteGrid
from mnnjax._ops.convolution.byte_op import ByteConvolution
from mnnjax._ops.convolution.op import convolution_operands
from mnnjax._ops.sparse import cpu_bytes
from mnnjax._ops.sparse.cpu_bytes import Registers
from support.byte_layers import SparseLayer, whole_convolution
from support.devices import cpu_device
from support.emulated_vnni import EMULATED_VNNI
from support.guard_pages import guard_pages

pytestmark = pytest.mark.usefixtures("kernels")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
PORTABLE = "#undef PORTABLE\n#define PORTABLE 1\n"
MACHINES = {
    "own": ("", None),
    "AVX2": ("", Registers(2, 16)),
    "AVX-512": ("", Registers(2, 32)),
    "AVX-VNNI": (EMULATED_VNNI, Registers(4, 32, height=2)),
    "AVX-512 VNNI": (EMULATED_VNNI, Registers(4, 64)),
    "a compiler without the dot product": (PORTABLE, Registers(4, 16)),
    "portable": (PORTABLE, Registers(1, 16)),
}


@pytest.fixture(params=["own", *map(slow, list(MACHINES)[1:])])
def machine(request, monkeypatch):
    source, (prefix, registers) = kernel_source._source, MACHINES[request.param]
    monkeypatch.setattr(
        kernel_source, "_source", lambda name: prefix * ("integer_sums" in name) + source(name)
    )
    if registers:
        monkeypatch.setattr(cpu_bytes, "registers_of", lambda device: registers)


LAYERS = {
    "1x1": SparseLayer((2, 5, 7, 64), (1, 1, 64, 150), zero=131),
    "RGB": SparseLayer((1, 21, 70, 3), (7, 7, 3, 32), {"stride": 2}, zero=114),
    "3x3": slow(SparseLayer((2, 9, 20, 35), (3, 3, 35, 83), zero=255)),
    "an input under 16 bytes": slow(SparseLayer((1, 1, 2, 5), (1, 1, 5, 7), zero=7, sparsity=0.4)),
    "empty bands": slow(SparseLayer((1, 4, 5, 24), (1, 1, 24, 90), zero=9, sparsity=0.98)),
    "no blocks": slow(SparseLayer((1, 4, 5, 24), (1, 1, 24, 9), zero=9, sparsity=1)),
    "groups": slow(SparseLayer((1, 6, 5, 40), (2, 3, 20, 134), {"padding": (-1, (3, 0)), "dilation": 2}, 9)),
    "blocks of 1": slow(SparseLayer((1, 6, 5, 19), (3, 3, 19, 70), zero=50, block_oc=1)),
    "blocks of 8": slow(SparseLayer((1, 6, 5, 19), (3, 3, 19, 75), zero=50, block_oc=8)),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_sums_are_exact(machine, kernels, layer):
    with guard_pages():
        layer.check()
    assert "sparse_bytes" in kernels


@pytest.mark.slow
@pytest.mark.parametrize("zero", [0, 255])
@pytest.mark.parametrize(("depth", "kernel"), [(2**16, "sparse_bytes"), (2**17, "sparse")])
def test_the_largest_sums_neither_saturate_nor_overflow(kernels, zero, depth, kernel):
    codes = np.float32([127, -127, 127, -127]) * np.ones((depth, 1), np.float32)
    resource = mj.pack_sparse(codes, block_oc=4, bits=8, input_range=(-zero, 255 - zero))
    x = np.full((3, depth), 255 - 2 * zero, np.float32)
    got = jax.jit(lambda *args: mj.linear(*args, backend="opencl"))(x, resource)
    np.testing.assert_allclose(got, np.tile(codes[0] * depth * (255 - 2 * zero), (3, 1)), rtol=2e-5)
    assert kernel in kernels


@pytest.mark.slow
@pytest.mark.parametrize("has_residual", [False, True])
def test_results_in_bytes_are_the_nearest_codes(machine, kernels, has_residual):
    """All steps are powers of two, so nothing but the last step rounds, and ties occur."""
    x, codes, resource = SparseLayer((2, 7, 9, 21), (3, 3, 21, 85), zero=100).make()
    rng = np.random.default_rng(1)
    gain, shift = np.float32(2.0 ** rng.integers(-1, 2, 85)), np.float32(rng.integers(-999, 999, 85))
    residual = rng.integers(0, 256, (2, 7, 9, 85), np.uint8)
    added = [epilogue.AddBytes(residual, ByteGrid(np.float32([128, 30])))] if has_residual else []
    steps = [epilogue.Multiply(gain), epilogue.Add(shift), *added, epilogue.Clamp(-20 * 512.0, np.inf)]
    operands = {**convolution_operands(np.uint8(x + 100), [resource._with_rounding(None)], steps)}
    operands |= {"x_grid": ByteGrid(np.float32([1, 100])), "y_grid": ByteGrid(np.float32([512, 60]))}
    op = ByteConvolution.of(operands, padding=((1, 1), (1, 1)), float_dtype="float32")
    with guard_pages():
        got = np.asarray(jax.jit(lambda operands: primitive.run("conv", op, operands, "opencl"))(operands))
    y = whole_convolution(x, codes) * np.float64(gain) + shift + has_residual * (residual - 30.0) * 128
    np.testing.assert_array_equal(got, np.clip(np.rint(y / 512) + 60, 40, 255))
    assert "sparse_bytes" in kernels


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_random_layers_are_exact(seed):
    rng = np.random.default_rng(seed)
    groups = rng.choice([1, 1, 1, 2, 5])
    inputs, outputs = rng.integers(1, 300 // groups, 2)
    kernel, image = rng.integers(1, 4, 2), rng.integers(7, 25, 2)
    window = {"stride": rng.integers(1, 4, 2), "dilation": rng.integers(1, 3, 2)}
    window["padding"] = [tuple(sides) for sides in rng.integers(-1, 3, (2, 2))]
    shapes = (rng.integers(1, 4), *image, groups * inputs), (*kernel, inputs, groups * outputs)
    layer = SparseLayer(*shapes, window, rng.integers(256), 2 ** rng.integers(4), rng.choice([0, 0.7, 0.95]))
    device = dataclasses.replace(cpu_device(), compute_units=int(rng.choice([1, 2, 3, 7])))
    with opencl_ffi.use_device(device), guard_pages():
        layer.check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("has_grid", [False, True])
@pytest.mark.parametrize("size", [60, 2**31])
def test_mangled_maps_read_nothing_outside_their_buffers(has_grid, size):
    x, _, resource = SparseLayer((1, 5, 6, 70), (3, 3, 70, 150)).make()
    rng, resource = np.random.default_rng(0), resource if has_grid else resource._with_rounding(None)
    mangled = jax.tree.map(
        lambda leaf: rng.integers(-size, size, leaf.shape, np.int32) if leaf.dtype == jnp.int32 else leaf,
        resource,
    )
    with guard_pages():
        assert np.isfinite(jax.jit(functools.partial(mj.conv, backend="opencl"))(x, mangled)).all()

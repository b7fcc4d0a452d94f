"""Layers of whole numbers, on which the kernels that read bytes must be exact."""

import dataclasses

import jax
import numpy as np

import mnnjax as mj
from mnnjax._ops.quant.grid import Grid, QuantRows
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._weight_spec import WeightSpec
from support.cases import convolve64


def whole_resource(codes, groups=1, zero=0, offset=0, bits=8):
    """Packs HWIO codes with scales of 1, for inputs on the grid from `-zero` to `255 - zero`."""
    spec, ones = WeightSpec(codes.shape, "HWIO", "float32", groups), np.ones((codes.shape[-1], 1), "f")
    matrix = np.int8(codes).reshape(spec.taps, -1, spec.out_channels).transpose(2, 0, 1)
    grid = Grid(bits, spec.group_inputs, not offset, np.dtype("f4"))
    resource = QuantResource._from_rows(spec, grid, [QuantRows(matrix, ones, offset * ones, ones[:, 0])])
    return resource._with_rounding("grid", np.float32([1, zero, 1, zero]))


def whole_convolution(x, weight, groups=1, stride=1, padding="SAME", dilation=1):
    """In 32-bit integers."""
    padding = (
        padding
        if isinstance(padding, str)
        else [(side, side) if np.ndim(side) == 0 else side for side in padding]
    )
    return np.asarray(
        jax.lax.conv_general_dilated(
            np.int32(x),
            np.int32(weight),
            np.broadcast_to(stride, 2),
            padding,
            rhs_dilation=np.broadcast_to(dilation, 2),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )
    )


@dataclasses.dataclass(frozen=True)
class WholeLayer:
    x: tuple[int, ...]
    weight: tuple[int, ...]
    window: dict = dataclasses.field(default_factory=dict)
    zero: int = 0
    offset: int = 0
    spread: int = 127  # of the codes, of which a few are extreme all the same

    def check(self, seed=0):
        rng, groups = np.random.default_rng(seed), self.x[-1] // self.weight[-2]
        codes = rng.integers(-self.spread, self.spread + 1, self.weight)
        codes = np.where(rng.random(self.weight) < 0.002, rng.choice([-128, 127], self.weight), codes)
        x = np.where(rng.random(self.x) < 0.3, 255, rng.integers(0, 256, self.x)) - self.zero
        resource = whole_resource(codes, groups, self.zero, self.offset)
        got = jax.jit(lambda *args: mj.conv(*args, backend="opencl", **self.window))(np.float32(x), resource)
        want = whole_convolution(x, codes + self.offset, groups, **self.window)
        np.testing.assert_array_equal(got, np.float32(want))


@dataclasses.dataclass(frozen=True)
class SparseLayer:
    x: tuple[int, ...]
    weight: tuple[int, ...]
    window: dict = dataclasses.field(default_factory=dict)
    zero: int = 0
    block_oc: int = 4
    sparsity: float = 0.8

    def make(self, seed=0):
        """Gives an input on the grid, the codes, and a resource that holds them with scales of 1."""
        rng, groups = np.random.default_rng(seed), self.x[-1] // self.weight[-2]
        packing = {"groups": groups, "block_oc": self.block_oc}
        codes = np.array(mj.prune(np.float32(rng.integers(-127, 128, self.weight)), self.sparsity, **packing))
        codes = np.where(np.abs(codes) == np.abs(codes).max(axis=(0, 1, 2)), 127 * np.sign(codes), codes)
        x = np.where(rng.random(self.x) < 0.3, 255, rng.integers(0, 256, self.x)) - self.zero
        resource = mj.pack_sparse(codes, **packing, bits=8, input_range=(-self.zero, 255 - self.zero))
        return np.float32(x), codes, resource

    def check(self, seed=0):
        x, codes, resource = self.make(seed)
        got = jax.jit(lambda *args: mj.conv(*args, backend="opencl", **self.window))(x, resource)
        want = convolve64(x, codes, groups=resource.groups, **self.window)
        np.testing.assert_array_equal(got, np.float32(want))

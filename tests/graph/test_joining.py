"""A convolution and the depthwise one after it run as one op."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mnnjax as mj
import opencl_ffi
from support.guard_pages import guard_pages
from support.model_checks import assert_close, normal

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@dataclasses.dataclass
class Block:
    image: tuple = (1, 17, 15, 8)
    channels: int = 48
    first: tuple = (1, 1)  # the kernel's size, and the stride
    taps: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: Any = "SAME"
    layout: str = "NHWC"
    activation: Any = jax.nn.relu6
    scheme: Any = dataclasses.field(default_factory=mj.Dense)
    compute_dtype: Any = None

    def apply(self, params, x):
        conv = functools.partial(
            lax.conv_general_dilated, dimension_numbers=(self.layout, "HWIO", self.layout)
        )
        shape = (-1, 1, 1) if self.layout == "NCHW" else (-1,)
        scale, shift = (params[name].reshape(shape) for name in ("scale", "shift"))
        x = self.activation(conv(x, params["first"], self.first[1:] * 2, "SAME") * scale + shift)
        x = conv(x, params["last"], self.stride, self.padding, feature_group_count=self.channels)
        return self.activation(x * shift - scale)

    def make(self):
        size, channels = self.first[0], self.channels
        params = {
            "first": normal(size, size, self.image[-1], channels),
            "last": normal(*self.taps, 1, channels),
        }
        params |= {"scale": normal(channels) + 1, "shift": normal(channels, seed=1) + 1}
        x = 5 * normal(*self.image).transpose(["NHWC".index(axis) for axis in self.layout])
        small = mj.compress(
            self.apply, params, x, scheme=lambda layer: self.scheme if layer.groups == 1 else None
        )
        return small, x

    def run(self, backend="opencl"):
        return jax.jit(mj.accelerate(self.apply, backend=backend, compute_dtype=self.compute_dtype))

    def is_joined(self, *arguments):
        return "joined with last" in mj.summary(self.apply, *arguments)["first"].reason


@pytest.mark.parametrize(
    "block",
    [
        Block((2, 29, 15, 8)),
        slow(Block((1, 57, 31, 3), 32, first=(3, 2), layout="NCHW")),
        slow(Block((3, 30, 29, 13), stride=(2, 2), activation=jax.nn.silu)),
        slow(Block((1, 40, 16, 8), taps=(5, 4), stride=(3, 1), padding=((4, 1), (0, 3)))),
        slow(Block((1, 9, 20, 8), taps=(1, 7), stride=(2, 1), padding="VALID")),
        slow(Block((1, 1, 14, 8))),
        slow(Block((2, 7, 7, 40))),
        slow(Block((1, 11, 23, 8))),
        slow(Block((1, 120, 130, 16), 96)),
        slow(Block((1, 14, 14, 70), 80, scheme=mj.Quant(4, block_size=32, method="minmax"))),
        slow(Block(scheme=mj.Quant(8), compute_dtype=jnp.int8)),
        slow(Block(scheme=mj.Dense(storage_dtype=jnp.bfloat16))),
    ],
)
@pytest.mark.parametrize("vector_width", [8, slow(16)])
def test_equals_the_reference_between_guard_pages(block, vector_width, kernels_ran):
    small, x = block.make()
    assert block.is_joined(small, x)
    device = dataclasses.replace(opencl_ffi.current_device(), vector_width=vector_width)
    with opencl_ffi.use_device(device), guard_pages():
        got = block.run()(small, x).block_until_ready()
    assert_close(got, block.run("reference")(small, x))


@pytest.mark.slow
def test_a_mapped_batch_is_one_launch_and_keeps_a_nan_to_itself():
    block = Block()
    small, x = block.make()
    xs = np.stack([x, x])
    xs[0, 0, 5, 5, 0] = np.nan
    before = opencl_ffi.stats().launches
    got = jax.vmap(block.run(), (None, 0))(small, xs).block_until_ready()
    assert opencl_ffi.stats().launches == before + 1
    assert_close(got, jax.vmap(block.apply, (None, 0))(mj.decompress(small), xs))


@pytest.mark.slow
def test_derivatives_and_mapped_weights(kernels_ran):
    block = Block(activation=jax.nn.silu)
    small, x = block.make()

    def transformed(run, params):
        def loss(last, x):
            return jnp.sin(run(params | {"last": last}, x)).sum()

        mapped = jax.vmap(loss, (0, None))(jnp.stack([params["last"], -params["last"]]), x)
        return mapped, jax.grad(loss, (0, 1))(params["last"], x)

    assert_close(transformed(block.run(), small), transformed(block.apply, mj.decompress(small)))


@pytest.mark.slow
def test_a_gpu_that_shares_memory_runs_the_two_layers(kernels_ran):
    block = Block()
    small, x = block.make()
    with opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), is_gpu=True)):
        assert_close(block.run()(small, x), block.apply(mj.decompress(small), x))


@pytest.mark.parametrize(
    "block",
    [Block(channels=40), Block((1, 9, 6, 8)), Block(padding=((3, 0), (1, -1))), Block(scheme=mj.Sparse(0.5))],
)
def test_layers_that_the_kernel_does_not_take_stay_apart(block):
    assert not block.is_joined(*block.make())


@pytest.mark.parametrize("between", [lambda y: (y, y), lambda y: (y.swapaxes(1, 2), 0)])
def test_a_result_that_is_read_twice_or_moved_stays_apart(between):
    def apply(params, x):
        conv = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))
        y, kept = between(conv(x, params["first"], (1, 1), "SAME") + params["shift"])
        return conv(y, params["last"], (1, 1), "SAME", feature_group_count=48), kept

    assert "joined" not in repr(mj.summary(apply, *Block((1, 15, 15, 8)).make()))

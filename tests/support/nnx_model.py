"""A small model of stock Flax NNX modules."""

import jax
import jax.numpy as jnp
import pytest

# NNX imports private parts of jax, so a new jax can break it until Flax's next release.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(20, 16, rngs=rngs)
        self.conv = nnx.Conv(16, 16, (3,), rngs=rngs)
        self.norm = nnx.BatchNorm(16, use_running_average=True, rngs=rngs)
        self.blocks = nnx.vmap(lambda seed: nnx.Linear(16, 16, rngs=nnx.Rngs(jax.random.key(seed))))(
            jnp.arange(2)
        )

    def __call__(self, ids):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def step(x, block):
            return jnp.tanh(nnx.remat(lambda block, x: block(x))(block, x))

        x = nnx.relu(nnx.jit(lambda conv, x: conv(x))(self.conv, self.embed(ids)))
        return self.embed.attend(step(self.norm(x), self.blocks))

"""A decoder of Llama-3-8B's shape in ordinary JAX, with every product in bfloat16, and random weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from mnnjax._ops.quant.levels import LEVELS

HEAD = 128
HALF = jnp.bfloat16


@dataclasses.dataclass(frozen=True)
class Decoder:
    layers: int = 32
    width: int = 4096
    kv_width: int = 1024
    hidden: int = 14336
    vocabulary: int = 128256

    def quantized(self):
        """Weights of 4 bits, drawn on the device. Those of the layers are stacked."""
        width, kv_width, hidden = self.width, self.kv_width, self.hidden
        shapes = {"q": (width, width), "k": (width, kv_width), "v": (width, kv_width), "o": (width, width)}
        shapes |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        layers = {
            name: random_resource(seed, shape, "IO", (self.layers,))
            for seed, (name, shape) in enumerate(shapes.items())
        }
        gains = jnp.ones((self.layers, width), HALF)
        return {
            "layers": layers | {"first_gain": gains, "second_gain": gains + 0},
            "table": random_resource(8, (self.vocabulary, width), "OI"),
            "head": random_resource(9, (width, self.vocabulary), "IO"),
        }

    def new_cache(self, batch, length, scan):
        shape = (batch, length, self.kv_width // HEAD, HEAD)
        if scan:
            return [jnp.zeros((self.layers, *shape), HALF) for _ in "kv"]
        return [[jnp.zeros(shape, HALF) for _ in range(self.layers)] for _ in "kv"]

    def step(self, params, tokens, cache, position):
        """The logits after `tokens[batch, length]`, and the new cache. Several tokens must be the first."""
        angles = (position + jnp.arange(tokens.shape[1]))[:, None, None] * 5e5 ** -(np.arange(64) / 64)
        block = functools.partial(_block, position, jnp.cos(angles), jnp.sin(angles))
        state = (params["table"][tokens], cache)
        if isinstance(params["layers"], list):
            for index, layer in enumerate(params["layers"]):
                state = block(*state, layer, index)
        else:
            steps = (params["layers"], jnp.arange(self.layers))
            state, _ = jax.lax.scan(lambda state, step: (block(*state, *step), None), state, steps)
        return _norm(state[0][:, -1], 1) @ params["head"], state[1]

    def generate(self, params, tokens, cache, position, count=32):
        def one(index, state):
            logits, cache = self.step(params, state[0], state[1], position + index)
            return logits.argmax(-1)[:, None].astype(tokens.dtype), cache

        return jax.lax.fori_loop(0, count, one, (tokens, cache))


@functools.cache
def _one_tile(inputs, **options):
    return mj.pack_quant(np.ones((inputs, 16), np.float32), method="minmax", **options)


def random_resource(seed, shape, layout, stack=(), dtype="bfloat16", **options):
    """A weight as `pack_quant` makes it with these options, whose products keep their input's size."""
    inputs = shape[layout.index("I")]
    small = _one_tile(inputs, **options)
    tiles, keys = shape[layout.index("O")] // 16, jax.random.split(jax.random.key(seed, impl="rbg"), 3)
    blocks, span = (*stack, tiles, *small.scale.shape[1:]), 2**small.bits
    step = 3.2 / (np.ptp(LEVELS[small.levels]).item() if small.levels else span) / inputs**0.5
    scale = jax.random.uniform(keys[1], blocks, jnp.float16, 0.8, 1.2)
    # The weights need a mean of zero, or a deep model overflows. An offset or a random sign gives them one.
    if small.symmetric:
        scale *= jax.random.rademacher(keys[2], blocks, jnp.float16)
        offset = jnp.zeros((*stack, *small.offset.shape), small.offset.dtype)
    else:
        offset = jax.random.uniform(keys[2], blocks, jnp.float16, 0, 1)
    return dataclasses.replace(
        small,
        spec=dataclasses.replace(small.spec, shape=shape, layout=layout, dtype=dtype),
        codes=jax.random.bits(keys[0], (*stack, tiles, *small.codes.shape[1:]), jnp.uint8),
        scale=scale,
        offset=offset,
        coefficient=jnp.full((*stack, tiles * 16), step, jnp.float32),
    )


def _is_resource(node):
    return isinstance(node, mj.QuantResource)


def in_bfloat16(params):
    """The same weights for the peer."""

    def unpack(resource):
        return mj.unpack(resource).astype(HALF)

    one, stack = jax.jit(unpack), jax.jit(functools.partial(jax.lax.map, unpack))
    return jax.tree.map(
        lambda node: (stack if node.codes.ndim > 3 else one)(node) if _is_resource(node) else node,
        params,
        is_leaf=_is_resource,
    )


def unrolled(params):
    count = len(params["layers"]["first_gain"])
    pick = jax.jit(lambda layers, index: jax.tree.map(lambda leaf: leaf[index], layers))
    return params | {"layers": [pick(params["layers"], index) for index in range(count)]}


def _norm(x, gain):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)).astype(HALF) * gain


def _remember(memory, index, new, position):
    """One layer's keys or values with `new` written in, and those of all layers."""
    if isinstance(memory, list):
        own = jax.lax.dynamic_update_slice(memory[index], new, (0, position, 0, 0))
        return own, [*memory[:index], own, *memory[index + 1 :]]
    memory = jax.lax.dynamic_update_slice(memory, new[None], (index, 0, position, 0, 0))
    return memory[index], memory


def _block(position, cos, sin, x, cache, layer, index):
    def rotate(x):
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(HALF)

    normed = _norm(x, layer["first_gain"])
    q, k, v = ((normed @ layer[name]).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
    q, k = rotate(q), rotate(k)
    (keys, all_keys), (values, all_values) = (
        _remember(memory, index, new, position) for memory, new in zip(cache, (k, v), strict=True)
    )
    if x.shape[1] > 1:
        fastest = "cudnn" if jax.default_backend() == "gpu" else None
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=fastest)
    else:
        mixed = jax.nn.dot_product_attention(
            q, keys, values, mask=jnp.arange(keys.shape[1])[None] <= position
        )
    x = x + mixed.reshape(x.shape) @ layer["o"]
    normed = _norm(x, layer["second_gain"])
    gated = jax.nn.silu(normed @ layer["gate"]) * (normed @ layer["up"])
    return x + gated @ layer["down"], [all_keys, all_values]

"""Steps of decoding, written in several ways, whose norms, rotations and updates become prologues."""

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj

HEADS, HEAD, WIDTH, HIDDEN = 4, 16, 64, 128
LAST_PLACES = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 2**-12}


def rms_norm(x, gain):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)).astype(x.dtype) * gain


def layer_norm(x, gain):
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype) * gain + 0.25


def _angles(position):
    angles = position * 100.0 ** -(np.arange(HEAD // 2) / (HEAD // 2))
    return jnp.cos(angles), jnp.sin(angles)


def rotate_halves(x, position):
    (first, second), (cos, sin) = jnp.split(x, 2, axis=-1), _angles(position)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def rotate_neighbours(x, position):
    (first, second), (cos, sin) = (x[..., ::2], x[..., 1::2]), _angles(position)
    pairs = jnp.stack([first * cos - second * sin, second * cos + first * sin], -1)
    return pairs.reshape(x.shape).astype(x.dtype)


def normed_and_rotated(x, position):
    return rotate_halves(rms_norm(x, 1), position)


def by_slice(cache, new, layer, position):
    starts = (0, position, 0, 0)
    if layer is None:
        return jax.lax.dynamic_update_slice(cache, new, starts)
    return jax.lax.dynamic_update_slice(cache, new[None], (layer, *starts))


def by_index(cache, new, layer, position):
    return (
        cache.at[:, position].set(new[:, 0]) if layer is None else cache.at[layer, :, position].set(new[:, 0])
    )


def by_sequence(cache, new, layer, position):
    """Each sequence has a place of its own, which XLA is left to write."""
    return cache.at[jnp.arange(len(new)), position - jnp.arange(len(new))].set(new[:, 0], unique_indices=True)


def decoder(norm, rotate, remember, scan):
    """Gives `step(params, x, (keys, values), position)`, which returns the new x and caches."""

    def block(x, caches, weights, layer, position):
        normed = norm(x, weights["first_gain"])
        q, k, v = ((normed @ weights[name]).reshape(len(x), 1, -1, HEAD) for name in "qkv")
        q, k = rotate(q, position), rotate(k, position)
        caches = [remember(cache, new, layer, position) for cache, new in zip(caches, (k, v), strict=True)]
        keys, values = caches if layer is None else (cache[layer] for cache in caches)
        mixed = jax.nn.dot_product_attention(
            q, keys, values, mask=jnp.arange(keys.shape[1])[None] <= position
        )
        x = x + mixed.reshape(x.shape) @ weights["o"]
        normed = norm(x, weights["second_gain"])
        return x + (jax.nn.silu(normed @ weights["gate"]) * (normed @ weights["up"])) @ weights[
            "down"
        ], caches

    def step(params, x, caches, position):
        if not scan:
            return block(x, caches, params, None, position)
        return jax.lax.scan(
            lambda state, own: (block(*state, *own, position), None), (x, caches), (params, jnp.arange(2))
        )[0]

    return step


def arguments(scan, dtype, batch, keys, position):
    rng, stack = np.random.default_rng(0), (2,) if scan else ()

    def normal(*shape):
        return jnp.asarray(rng.standard_normal(shape), dtype)

    def packed(inputs, outputs):
        layers = [
            mj.pack_quant(normal(inputs, outputs) / inputs**0.5, method="minmax") for _ in range(1 + scan)
        ]
        return mj.stack(layers) if scan else layers[0]

    sizes = {"q": WIDTH, "k": WIDTH, "v": WIDTH, "o": WIDTH, "gate": HIDDEN, "up": HIDDEN}
    params = {name: packed(WIDTH, outputs) for name, outputs in sizes.items()} | {
        "down": packed(HIDDEN, WIDTH)
    }
    params |= {name: 1 + normal(*stack, WIDTH) / 4 for name in ("first_gain", "second_gain")}
    caches = [normal(*stack, batch, keys, HEADS, HEAD) for _ in "kv"]
    return params, normal(batch, 1, WIDTH), caches, jnp.int32(position)


# name: the norm, rotation, update and whether layers are scanned; then the type, batch, keys and position
STEPS = {
    "llama": ((rms_norm, rotate_halves, by_slice, False), ("bfloat16", 1, 40, 21)),
    "scanned": ((rms_norm, rotate_halves, by_slice, True), ("float32", 2, 24, 5)),
    "gpt-j": ((layer_norm, rotate_neighbours, by_index, False), ("float16", 3, 20, 19)),
    "normed heads": ((rms_norm, normed_and_rotated, by_index, True), ("bfloat16", 2, 16, 0)),
    "own places": ((rms_norm, rotate_halves, by_sequence, False), ("float32", 2, 12, 7)),
    "past the end": ((rms_norm, rotate_halves, by_slice, False), ("float32", 1, 12, 99)),
    "dropped": ((rms_norm, rotate_halves, by_index, False), ("float32", 1, 12, 99)),
}


def check(name, **sizes):
    """Compares with the plain step in float32, relative to the size of what that changes."""
    ways, defaults = STEPS[name]
    sizes = dict(zip(("dtype", "batch", "keys", "position"), defaults, strict=True)) | sizes
    step, (small, *data) = decoder(*ways), arguments(ways[-1], **sizes)
    got = jax.jit(mj.accelerate(step))(small, *data)
    in_float32 = jax.tree.map(lambda x: x.astype("f") if x.ndim else x, (mj.decompress(small), *data))
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(step)(*in_float32)
    befores = [0, *data[1]]
    for ours, exact, before in zip(*map(jax.tree.leaves, (got, expected)), befores, strict=True):
        ours, exact, is_new = np.float64(ours), np.float64(exact), np.float64(exact) != np.float64(before)
        assert np.linalg.norm(ours - exact) <= LAST_PLACES[sizes["dtype"]] * np.linalg.norm(exact[is_new])


def check_gate(rows, dtype, hidden):
    """The halves have biases, and the gate tells one from the other."""
    rng = np.random.default_rng(0)

    def apply(params, x):
        first, second = (x @ weight + bias for weight, bias in params)
        return jax.nn.gelu(first) * second

    def normal(*shape):
        return jnp.asarray(rng.standard_normal(shape), dtype)

    small, x = (
        [(mj.pack_quant(normal(128, hidden) / 11), normal(hidden)) for _ in range(2)],
        normal(rows, 128),
    )
    got = np.float64(jax.jit(mj.accelerate(apply))(small, x))
    with jax.default_matmul_precision("highest"):
        exact = np.float64(jax.jit(apply)(*jax.tree.map(lambda x: x.astype("f"), (mj.decompress(small), x))))
    assert np.abs(got - exact).max() <= LAST_PLACES[dtype] * np.abs(exact).max()

"""Programs that use each move, reduction and loop that a region takes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support.model_checks import normal

X, IDS = 5 * normal(3, 4, 5), np.int32([[2, -1, 7], [0, -9, 1]])


def flat(*arrays):
    return jnp.concatenate([each.ravel() for each in arrays])


MOVES = {
    "static": lambda x, ids: flat(
        x.transpose(2, 0, 1).reshape(10, 6)[1:9:3, ::-1],
        lax.pad(x, x[0, 0, 0], [(1, -1, 0), (-1, 2, 2), (0, 1, 1)]),
        jnp.broadcast_to(x[:, None, :1], (3, 2, 4, 5)) + lax.broadcasted_iota("float32", (3, 2, 4, 5), 2),
        jnp.tile(x[0], (2, 3)),
        *jnp.split(x, [1], axis=1)[::-1],
        *jnp.unstack(x, axis=2)[:2],
        jnp.roll(x, 2, 1),
    ),
    "lookups": lambda x, ids: flat(
        x[ids],
        jnp.take(x, ids, axis=2),
        x[ids, :, ids],
        jnp.take_along_axis(x[:2, :3], ids[..., None], axis=2, mode="clip"),
        lax.dynamic_slice(x, ids[0], (2, 2, 2)),
        jax.vmap(lambda row, at: lax.dynamic_slice_in_dim(row, at, 2))(x, ids[1]),
    ),
    "updates": lambda x, ids: flat(
        lax.dynamic_update_slice(x, x[1:, :2, 2:], ids[0]),
        x.at[ids[0, 0], 1:3].set(7.0),
        x.at[ids[0, 2]].set(7.0),
        x.at[:, :, ids[0]].set(x[:, :, :3] * 2, unique_indices=True),
        jax.vmap(lambda row, at: lax.dynamic_update_slice_in_dim(row, -row[:2], at, 0))(x, ids[0]),
        x,
    ),
    "reductions": lambda x, ids: (
        flat(
            x.sum((0, 2)), x.max(1), x.min(), x[0].prod(0), jnp.cumsum(x, 1), lax.cumsum(x, 2, reverse=True)
        ),
        flat(jnp.floor(x).argmax(1), jnp.log(x).argmin(2), ids.sum(0), ids.max(1)),
        flat((x > 2).any(0), (x > -2).all(2)),
    ),
    "totals of the same row": lambda x, ids: (
        jax.nn.log_softmax(jax.nn.standardize(x, (1, 2)).reshape(3, 20)),
        x / x.sum() - x.max(),
        jnp.tanh(x.sum(0)) * x[0],
    ),
    "totals of other rows": lambda x, ids: flat(
        x - x.mean(1, keepdims=True),
        x[0, :, :4] - x[0].sum(1),
        x[0, :, :4].sum(0)[:, None] * x[0, :, :4].max(1),
        x - x.sum(2, keepdims=True) * x.max((1, 2), keepdims=True),
        (x - x.max(2, keepdims=True)).sum(1),
        (x - x.max(2, keepdims=True)).sum((1, 2)),
        lax.reshape(x.sum(2), (12,), (1, 0)) + x.min(2).ravel(),
        functools.reduce(lambda y, _: jax.nn.softmax(y), range(4), x),
    ),
    "windows": lambda x, ids: flat(
        lax.reduce_window(x, 0.0, lax.add, (1, 3, 2), (1, 2, 1), "SAME"),
        lax.reduce_window(
            x, np.inf, lax.min, (2, 2, 2), (1, 1, 2), [(0, 1), (1, 0), (2, 2)], (1, 2, 1), (1, 1, 2)
        ),
        lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2), (1, 2, 2), "VALID"),
    ),
    "products": lambda x, ids: (
        flat(jnp.einsum("abc,abd->dac", x, x), jnp.einsum("abc,dbc", x, x)),
        ids @ ids.T,
    ),
}


def swapping(carry, row):
    first, second = carry
    return (second, first.T + row), first.sum(0)


LOOPS = {
    "scan": lambda x: lax.scan(swapping, (x[0, :, :4], x[1, :, :4]), x[:, 0, :4], reverse=True),
    "nested": lambda x: lax.fori_loop(
        0, 3, lambda i, y: lax.fori_loop(0, i, lambda j, z: z.at[i, j].set(z[j, i] + x[j, j]), y), x
    ),
    "totals of the carry": lambda x: lax.scan(lambda y, _: (y / y.sum(), y.max(2)), x * x, length=3),
    "totals from outside": lambda x: (lambda top: (x - top, lax.fori_loop(0, 2, lambda _, y: y * top, x)))(
        x.max(2, keepdims=True)
    ),
    "no step": lambda x: lax.while_loop(lambda y: y.sum() > 1e9, lambda y: y / 2, x),
    "old value read later": lambda x: lax.fori_loop(0, 3, lambda i, y: y.at[i].set(1.0) + y[::-1], x),
    "invariant updated": lambda x: lax.map(lambda i: (2 * x).at[i].set(0.0).sum(0), jnp.arange(3)),
}

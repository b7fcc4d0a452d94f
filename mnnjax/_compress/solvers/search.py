"""Searches each block's scale and offset for the least squared error, weighted by its inputs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.solvers.device import Rounding, exact_jit, inverse, padded, tile_rows
from mnnjax._ops.quant.grid import Grid, QuantRows, reciprocal
from mnnjax._ops.quant.levels import LEVELS
from mnnjax._ops.resource import ceil_div

_CUTS = (0.0, 0.35, 0.8, 1.4)  # how far inside its extreme weight an end of a grid starts, in steps
_SHARES_OF_TABLE = np.geomspace(2 / 3, 1.2, 8)
_POLISHING_ROUNDS = 2  # from the best start
_LEAST_SHARE = 1e-4  # of a block's greatest importance: a smaller one would drown in float32 sums
_LENGTHS = 32  # Blocks are padded to a multiple of this.
_CLEAR_GAIN = 0.999  # of min/max's error, which rounding in those sums cannot feign


def _starts(grid: Grid) -> np.ndarray:
    """Returns pairs of a scale and an offset to start from, for a block that runs from -1 to 1."""
    half = grid.highest + 1
    if not grid.symmetric:
        cuts = [(2 / (2 * half - 1 + low + high), low) for low, high in itertools.product(_CUTS, repeat=2)]
        return np.array([(step, step * (half + low) - 1) for step, low in cuts], np.float32)
    if grid.levels:  # The extreme weight starts near either end of the table.
        reaches = np.outer(-LEVELS[grid.levels][[0, -1]], _SHARES_OF_TABLE).ravel()
    else:
        reaches = half + np.linspace(-1, _CUTS[-1], len(_CUTS) ** 2)
    return np.stack([1 / reaches, 0 * reaches], axis=1).astype(np.float32)


@exact_jit
def _search_block(
    rows: jax.Array, share: jax.Array, plain: jax.Array, starts: jax.Array, rounding: Rounding
) -> jax.Array:
    """Returns the best scale and offset `[2, rows]` for one block `[rows, B]`, or else those in `plain`.

    Each start is rounded to, and then replaced by the least-squares fit to the codes that it gave.
    """
    block = rows.T
    low, high = block.min(axis=0), block.max(axis=0)
    # A symmetric block is turned so that its extreme weight is negative, the side that has a code more.
    size = jnp.where(rounding.is_symmetric, jnp.where(high > -low, -high, -low), (high - low) / 2)
    centre = jnp.where(rounding.is_symmetric, 0, (high + low) / 2)

    def codes_and_misses(scale: jax.Array, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        steps = (block - offset) * inverse(scale)
        codes = rounding.nearest(steps)
        return codes, steps - codes

    def error(scale: jax.Array, offset: jax.Array) -> jax.Array:
        """It is relative to the block's size, so that no square overflows."""
        return share @ jnp.square(codes_and_misses(scale, offset)[1]) * jnp.square(scale * inverse(size))

    def refitted(scale: jax.Array, offset: jax.Array) -> jax.Array:
        codes, misses = codes_and_misses(scale, offset)
        mean_code, mean_miss = (jnp.where(rounding.is_symmetric, 0, share @ x) for x in (codes, misses))
        variance = jnp.maximum(share @ jnp.square(codes) - jnp.square(mean_code), 1e-6)
        slope = ((share @ (codes * misses) - mean_code * mean_miss) / variance).clip(-0.5, 0.5)
        fit = jnp.stack([scale * (1 + slope), offset + scale * (mean_miss - slope * mean_code)])
        return rounding.stored(fit)

    def try_next(number: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        grids, least = best
        scale, offset = starts[jnp.minimum(number, len(starts) - 1)]
        start = jnp.where(number < len(starts), jnp.stack([scale * size, offset * size + centre]), grids)
        tried = refitted(*start)
        found = jnp.where(inverse(tried[0]) == 0, jnp.inf, error(*tried))
        return jnp.where(found < least, tried, grids), jnp.where(found < least, found, least)

    first = plain, _CLEAR_GAIN * error(*plain)
    return jax.lax.fori_loop(0, len(starts) + _POLISHING_ROUNDS, try_next, first)[0]


def best_grids(rows: np.ndarray, plain: QuantRows, grid: Grid, importance: np.ndarray) -> np.ndarray:
    """Returns the scales and offsets as float32 `[2, rows, blocks]`. The arguments are those of `search`."""
    height, length = tile_rows(), _LENGTHS * ceil_div(rows.shape[1] * grid.block_size, _LENGTHS)
    starts, rounding, found = _starts(grid), Rounding.of(grid), []
    grids = np.stack([plain.scale, plain.offset], dtype=np.float32)
    grids = padded(grids, 2, height, grids.shape[2])
    for number, first in enumerate(range(0, rows.shape[2], grid.block_size)):
        inputs = slice(first, first + grid.block_size)
        block = (rows[..., inputs] / plain.coefficient[:, None, None]).reshape(len(rows), -1)
        share = np.maximum(importance[:, inputs].ravel() / importance[:, inputs].max(), _LEAST_SHARE)
        share = padded((share / share.sum()).astype(np.float32), length)
        block = padded(block, height, length, mode="edge")
        found.append(_search_block(block, share, grids[..., number], starts, rounding))
    return np.stack(jax.device_get(found), axis=2)[:, : len(rows)]


def search(rows: np.ndarray, plain: QuantRows, grid: Grid, importance: np.ndarray) -> QuantRows:
    """Quantizes a tile of float32 `[rows, taps, I]`, where an error counts by `importance[taps, I]`.

    No block is worse than in `plain`, which has the same rows by min/max.
    """
    (scale, offset), inputs = best_grids(rows, plain, grid, importance), rows.shape[2]
    steps = rows / plain.coefficient[:, None, None] - grid.spread(offset, inputs)
    steps *= grid.spread(reciprocal(scale), inputs)
    is_better = (scale != plain.scale) | (offset != plain.offset)
    codes = np.where(grid.spread(is_better, inputs), grid.nearest_codes(steps), plain.codes)
    return QuantRows(codes, grid.stored(scale), grid.stored(offset), plain.coefficient)

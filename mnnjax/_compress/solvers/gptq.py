"""Quantization with error feedback (GPTQ, Frantar et al. 2023), on grids from the weighted search.

Inputs that are correlated can stand in for each other, so the rounding error of one weight is handed
to those not yet rounded. Then grids and codes take turns at lowering the output error e H eᵀ.

Take the weights (0.4, 0.4), a grid of whole numbers, and two inputs that are nearly always equal:
H = [[1, 0.9], [0.9, 1]]. Rounding each weight alone gives (0, 0), so e = (0.4, 0.4) and e H eᵀ = 0.61.
With feedback, the first weight still becomes 0. The second input predicts the first with a slope of
H[0, 1] / H[1, 1] = 0.9, so the second weight aims at 0.4 + 0.9 * 0.4 = 0.76, and becomes 1. Now
e = (0.4, -0.6), and e H eᵀ = 0.09: the weights are further off, and the output is much closer.
With more inputs, the slopes are the rows of a triangular factor of H.

Inside, arrays are `[K, rows]`, since each step works on one input of all rows. There, codes are held as
the floats that they stand for, so a table of levels changes only the rounding.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.solvers.device import Rounding, exact_jit, inverse, padded, tile_rows
from mnnjax._compress.solvers.moment import Moment, check_pivots, correlation, input_sizes, mean_squares
from mnnjax._compress.solvers.search import best_grids
from mnnjax._ops.quant.grid import Grid, QuantRows
from mnnjax._ops.resource import ceil_div

_DAMPING = 0.15  # far above GPTQ's 0.01, which fits the calibration data better and other data worse
_LEAST_SIZE = 1e-3  # of an input, beside the largest: lest one giant be served at any cost to the rest
_SWEEPS = 2
_PANEL = 64  # inputs that get the pull of all others in one matrix product
_LEAST_DEPTH, _LEAST_BLOCKS = 256, 16  # Smaller layers are padded, so that they share a compilation.


class _Tile(NamedTuple):
    """Output channels on their way to being quantized, each scaled by a power of two to a size near 1."""

    weight: jax.Array  # [K, rows], with the inputs in the order of rounding
    codes: jax.Array
    error: jax.Array
    grids: jax.Array  # the scales and offsets, [blocks, 2, rows]


class _Blocks(NamedTuple):
    """The inputs that share each grid. Both axes are padded, with inputs past the last, whose square is 0."""

    number: int
    inputs: jax.Array  # [blocks, B], as places in the order of rounding
    squares: jax.Array  # [blocks, B], the diagonal of the moment

    @classmethod
    def of(cls, block_of: np.ndarray, sizes: np.ndarray) -> "_Blocks":
        counts = np.bincount(block_of)
        filler = len(sizes) + np.arange(_PANEL * ceil_div(counts[0], _PANEL), dtype=np.int32)
        inputs = np.tile(filler, (max(len(counts), _LEAST_BLOCKS), 1))
        for block, count in enumerate(counts):
            inputs[block, :count] = np.flatnonzero(block_of == block)
        squares = np.append(np.square(sizes), np.float32(0)).take(inputs, mode="clip")
        return cls(len(counts), *jax.device_put((inputs, squares)))


@exact_jit
def _factor(moment: jax.Array, order: jax.Array, roots: jax.Array, size: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the slopes on earlier inputs, the slopes on all other inputs, and the factor's diagonal.

    With H = Lᵀ L, the output error is the sum over k of (L[k, :k + 1] @ e[:k + 1])².
    """
    unit = correlation(moment[order[:, None], order], roots, _DAMPING)
    lower = jax.lax.linalg.cholesky(unit[::-1, ::-1], symmetrize_input=False)[::-1, ::-1].T * size
    pivots, is_own = jnp.diagonal(lower), jnp.eye(len(order), dtype=bool)
    feedback, coupling = lower / pivots[:, None], unit * size / size[:, None]
    return jnp.where(is_own, 0, feedback), jnp.where(is_own, 0, coupling), pivots


@exact_jit
def _start(rows: jax.Array, order: jax.Array, grids: jax.Array) -> _Tile:
    weight = rows.T[order]
    return _Tile(weight, jnp.zeros_like(weight), jnp.zeros_like(weight), grids)


@exact_jit
def _round(tile: _Tile, slopes: jax.Array, block_of: jax.Array, panels: int, rounding: Rounding) -> _Tile:
    """Rounds the inputs in turn, each to its weight plus its `slopes` times the others' errors.

    The last panel may overlap the one before it, since rounding an input again does no harm.
    """

    def round_panel(number: jax.Array, tile: _Tile) -> _Tile:
        first = jnp.minimum(number * _PANEL, len(slopes) - _PANEL)
        panel = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=_PANEL)
        weight, before, across = panel(tile.weight), panel(tile.error), panel(slopes)
        scale, offset = tile.grids[panel(block_of)].swapaxes(0, 1)
        per_step = jnp.where(rounding.is_symmetric & (weight == 0), 0, inverse(scale))  # Pruned weights stay.
        centred, within = weight - offset, panel(across, axis=1)
        aim = centred + across @ tile.error - within @ before

        def round_input(k: jax.Array, error: jax.Array) -> jax.Array:
            code = rounding.nearest((aim[k] + within[k] @ error) * per_step[k])
            return jax.lax.dynamic_update_index_in_dim(error, centred[k] - code * scale[k], k, 0)

        error = jax.lax.fori_loop(0, _PANEL, round_input, before)
        codes = rounding.nearest((centred - error) * per_step)
        return tile._replace(
            codes=jax.lax.dynamic_update_slice_in_dim(tile.codes, codes, first, 0),
            error=jax.lax.dynamic_update_slice_in_dim(tile.error, error, first, 0),
        )

    return jax.lax.fori_loop(0, panels, round_panel, tile)


@exact_jit
def _refit(
    tile: _Tile, coupling: jax.Array, blocks: _Blocks, to_stored: jax.Array, rounding: Rounding
) -> _Tile:
    """Moves each block's scale and offset to where they are best, given everything else."""

    def storable(parameter: jax.Array) -> jax.Array:
        return rounding.stored(parameter * to_stored) / to_stored

    def refit_block(block: jax.Array, tile: _Tile) -> _Tile:
        inputs, squares, (scale, offset) = blocks.inputs[block], blocks.squares[block], tile.grids[block]
        own = functools.partial(jnp.take, indices=inputs, axis=0, mode="clip")
        across, codes, is_real = own(coupling), own(tile.codes), inputs < len(coupling)
        moment = squares[:, None] * is_real * (own(across, axis=1) + jnp.eye(len(inputs), dtype=np.float32))
        pull, shared = across @ tile.error + own(tile.error), moment.sum(axis=0)
        mean_code, mean_pull = (
            jnp.where(rounding.is_symmetric, 0, total / shared.sum())
            for total in (shared @ codes, squares @ pull)
        )
        centred = codes - mean_code
        curvature = (centred * (moment @ centred)).sum(axis=0) + 1e-4 * squares.sum()
        new_scale = storable(scale + squares @ (centred * pull) / curvature)
        new_offset = storable(offset + mean_pull - (new_scale - scale) * mean_code)
        error = own(tile.weight) - new_offset - codes * new_scale
        return tile._replace(
            error=tile.error.at[inputs].set(error, mode="drop", unique_indices=True),
            grids=tile.grids.at[block].set(jnp.stack([new_scale, new_offset])),
        )

    return jax.lax.fori_loop(0, blocks.number, refit_block, tile)


@exact_jit
def _errors(
    tile: _Tile, order: jax.Array, steps: jax.Array, grids: jax.Array, block_of: jax.Array
) -> jax.Array:
    """Returns the errors of other `steps[rows, K]` on other grids, laid out as the tile's own are."""
    scale, offset = grids[block_of].swapaxes(0, 1)
    return tile.weight - (steps.T[order] * scale + offset)


@exact_jit
def _finish(
    tile: _Tile,
    places: jax.Array,
    plain_error: jax.Array,
    moment: jax.Array,
    largest_input: float,
    rounding: Rounding,
) -> tuple[jax.Array, jax.Array]:
    """Returns the codes as `[rows, K]`, and whether each row's output error is less than `plain_error`'s."""
    errors = jnp.stack([tile.error, plain_error])[:, places].swapaxes(1, 2) / largest_input
    fitted, plain = (errors @ moment * errors).sum(axis=2)
    return rounding.codes(tile.codes)[places].T, fitted < plain


class ErrorFeedback:
    """Quantizes any number of output channels that share one `[K, K]` moment."""

    def __init__(self, op: str, moment: Moment, grid: Grid, taps: int) -> None:
        self._grid, self._depth = grid, (depth := len(moment))
        if depth < _LEAST_DEPTH:
            moment = padded(np.asarray(moment), _LEAST_DEPTH, _LEAST_DEPTH)
        # Large inputs go first, while many others are left to make up for them.
        self._order = order = np.argsort(-mean_squares(moment), kind="stable").astype(np.int32)
        self._places, roots = np.argsort(order).astype(np.int32), input_sizes(moment, _DAMPING)[order]
        self._moment, self._largest_input = jax.device_put(moment), roots.max()
        sizes = np.maximum(roots / roots.max(), np.float32(_LEAST_SIZE))
        self._feedback, self._coupling, pivots = _factor(self._moment, order, roots, sizes)
        check_pivots(op, pivots)
        # An input's importance is that of the error which no later input can make up for.
        self._importance = np.square(np.asarray(pivots))[self._places[:depth]]

        self._block_of = order % (depth // taps) // grid.block_size
        self._blocks = _Blocks.of(self._block_of[:depth], sizes)

    def _fit(self, tile: _Tile, to_stored: np.ndarray) -> _Tile:
        rounding, panels = Rounding.of(self._grid), ceil_div(self._depth, _PANEL)
        tile = _round(tile, self._feedback, self._block_of, panels, rounding)
        for _ in range(_SWEEPS):
            tile = _refit(tile, self._coupling, self._blocks, to_stored, rounding)
            tile = _round(tile, self._coupling, self._block_of, panels, rounding)
        return tile

    def quantize(self, rows: np.ndarray, plain: QuantRows) -> QuantRows:
        """Quantizes a tile of float32 `[rows, taps, I]`. No row is worse than in `plain`, from min/max."""
        grid, (count, blocks), height = self._grid, plain.scale.shape, tile_rows()
        largest = np.maximum(rows.max(axis=(1, 2)), -rows.min(axis=(1, 2)))
        unit = np.ldexp(np.float32(1), np.maximum(np.frexp(largest)[1], -100))[:, None]
        to_stored = unit / plain.coefficient[:, None]

        def tile_grids(stored: np.ndarray) -> np.ndarray:
            return padded((stored / to_stored).transpose(2, 0, 1), len(self._blocks.inputs), 2, height)

        grids = best_grids(rows, plain, grid, self._importance.reshape(rows.shape[1:]))
        shape = height, len(self._order)
        tile = _start(padded(rows.reshape(count, -1) / unit, *shape), self._order, tile_grids(grids))
        tile = self._fit(tile, padded(to_stored[:, 0], height, mode="edge"))

        plain_steps = padded(grid.steps(plain.codes).reshape(count, -1), *shape)
        plain_grids = tile_grids(np.stack([plain.scale, plain.offset], dtype=np.float32))
        plain_error = _errors(tile, self._order, plain_steps, plain_grids, self._block_of)
        codes, is_better = jax.device_get(
            _finish(tile, self._places, plain_error, self._moment, self._largest_input, Rounding.of(grid))
        )
        codes = codes[:count, : self._depth].reshape(rows.shape)
        scale, offset = grid.stored(np.asarray(tile.grids)[:blocks, :, :count].transpose(1, 2, 0) * to_stored)
        is_better = is_better[:count] & (largest >= np.finfo(np.float32).tiny)  # XLA reads less as zero.
        return QuantRows(codes, scale, offset, plain.coefficient).where(is_better, plain)

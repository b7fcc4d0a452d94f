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

from collections.abc import Iterator

import numpy as np

from mnnjax._compress.solvers.minmax import minmax
from mnnjax._compress.solvers.moment import cholesky, correlation
from mnnjax._compress.solvers.search import search
from mnnjax._ops.quant.grid import Grid, QuantRows, reciprocal

_DAMPING = 0.15  # far above GPTQ's 0.01, which fits the calibration data better and other data worse
_LEAST_SIZE = 1e-3  # of an input, beside the largest: lest one giant be served at any cost to the rest
_SWEEPS = 2
_PANEL = 64  # inputs whose effect on the rest is gathered in one matrix product


def _panels(depth: int) -> Iterator[slice]:
    return (slice(start, min(start + _PANEL, depth)) for start in range(0, depth, _PANEL))


class _Rows:
    """Output channels on their way to being quantized, each scaled by a power of two to a size near 1."""

    def __init__(self, rows: np.ndarray, start: QuantRows, grid: Grid, order: np.ndarray) -> None:
        self.grid = grid
        self.block_of = order % rows.shape[2] // grid.block_size
        unit = np.ldexp(np.float32(1), np.maximum(np.frexp(np.abs(rows).max(axis=(1, 2)))[1], -100))
        self.to_stored = unit / start.coefficient
        self.weight = rows.reshape(len(rows), -1).T[order] / unit
        self.scale = np.ascontiguousarray(start.scale.T / self.to_stored)
        self.offset = np.ascontiguousarray(start.offset.T / self.to_stored)
        self.codes, self.error = np.empty_like(self.weight), np.empty_like(self.weight)

    def snap(self, parameter: np.ndarray) -> np.ndarray:
        """Returns the nearest scale or offset that can be stored."""
        return self.grid.stored(parameter * self.to_stored) / self.to_stored

    def round_panel(self, panel: slice, pull: np.ndarray, coupling: np.ndarray) -> None:
        """Rounds inputs in turn, each to its weight plus `pull` plus `coupling` times the panel's errors."""
        weight, codes, error = self.weight[panel], self.codes[panel], self.error[panel]
        blocks = self.block_of[panel]
        scale, per_step = self.scale[blocks], reciprocal(self.scale)[blocks]
        if self.grid.symmetric:
            per_step[weight == 0] = 0  # pruned weights stay zero
        centred = weight - self.offset[blocks]
        pull += centred
        for k, code in enumerate(codes):
            np.dot(coupling[k], error, out=code)
            code += pull[k]
            code *= per_step[k]
            self.grid.snap(code, out=code)
            np.subtract(centred[k], code * scale[k], out=error[k])


class ErrorFeedback:
    """Quantizes any number of output channels that share one `[K, K]` moment."""

    def __init__(self, op: str, moment: np.ndarray, grid: Grid) -> None:
        self.grid, self.moment = grid, moment
        # Large inputs go first, while many others are left to make up for them.
        self.order = np.argsort(-np.diagonal(moment), kind="stable")
        size, damped = correlation(moment[np.ix_(self.order, self.order)], _DAMPING)
        # With H = Lᵀ L, the output error is the sum over k of (L[k, :k + 1] @ e[:k + 1])².
        lower = np.ascontiguousarray(cholesky(op, damped[::-1, ::-1])[::-1, ::-1].T)
        size = np.maximum(size, np.float32(_LEAST_SIZE))
        lower *= size
        pivots = np.diagonal(lower).copy()
        lower /= pivots[:, None]
        np.fill_diagonal(lower, 0)
        damped *= size
        damped *= size[:, None]
        self.feedback, self.damped = lower, damped
        self.importance = np.empty_like(pivots)  # of the error that no later input can make up for
        self.importance[self.order] = np.square(pivots)

    def _feed_errors_forward(self, state: _Rows) -> None:
        state.error[:] = 0
        for panel in _panels(len(self.order)):
            pull = self.feedback[panel, : panel.start] @ state.error[: panel.start]
            state.round_panel(panel, pull, self.feedback[panel, panel])

    def _revisit_codes(self, state: _Rows) -> None:
        """Moves each code to where it is best, given all the others."""
        for panel in _panels(len(self.order)):
            coupling = self.damped[panel] / np.diagonal(self.damped)[panel, None]
            within = coupling[:, panel].copy()
            np.fill_diagonal(within, 0)
            coupling[:, panel] = 0
            state.round_panel(panel, coupling @ state.error, within)

    def _refit_grids(self, state: _Rows) -> None:
        """Moves each block's scale and offset to where they are best, given everything else."""
        for block, (scale, offset) in enumerate(zip(state.scale, state.offset, strict=True)):
            inputs = np.flatnonzero(state.block_of == block)
            across = self.damped[inputs]
            within, codes, slope = across[:, inputs], state.codes[inputs], across @ state.error
            shared = within.sum(axis=0)
            centred = codes if self.grid.symmetric else codes - shared @ codes / shared.sum()
            curvature = np.einsum("kr,kr->r", centred, within @ centred) + 1e-4 * within.trace()
            stretch = state.snap(scale + np.einsum("kr,kr->r", centred, slope) / curvature) - scale
            shift = np.zeros_like(offset)
            if not self.grid.symmetric:
                shift = state.snap(offset + (slope.sum(axis=0) - stretch * (shared @ codes)) / shared.sum())
                shift -= offset
            scale[:], offset[:] = state.snap(scale + stretch), state.snap(offset + shift)
            state.error[inputs] = state.weight[inputs] - offset - codes * scale

    def _output_error(self, rows: np.ndarray, quantized: QuantRows) -> np.ndarray:
        error = self.grid.values(*quantized[:3]) * quantized.coefficient[:, None, None] - rows
        error = (error * reciprocal(np.abs(rows).max(axis=(1, 2), keepdims=True))).reshape(len(rows), -1)
        return np.einsum("rk,rk->r", error @ self.moment, error, dtype=np.float64)

    def quantize(self, chunks: list[np.ndarray]) -> QuantRows:
        """Quantizes consecutive float32 `[rows, taps, I]` together. No row is worse than with min/max."""
        grid, rows = self.grid, np.concatenate(chunks)
        importance = self.importance.reshape(rows.shape[1:])
        start = _joined([search(chunk, grid, importance) for chunk in chunks])
        state = _Rows(rows, start, grid, self.order)
        self._feed_errors_forward(state)
        for _ in range(_SWEEPS):
            self._refit_grids(state)
            self._revisit_codes(state)
        result = QuantRows(
            grid.nearest_codes(state.codes)[np.argsort(self.order)].T.reshape(rows.shape),
            grid.stored(state.scale * state.to_stored).T,
            grid.stored(state.offset * state.to_stored).T,
            start.coefficient,
        )
        plain = _joined([minmax(chunk, grid) for chunk in chunks])
        return result.where(self._output_error(rows, result) < self._output_error(rows, plain), plain)


def _joined(chunks: list[QuantRows]) -> QuantRows:
    return QuantRows(*map(np.concatenate, zip(*chunks, strict=True)))

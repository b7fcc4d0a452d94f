"""Sums, on the device, the products of a layer's inputs x in the exact stream and z in the lossy one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.calibration.calibrate import not_finite, unfold
from mnnjax._compress.calibration.panels import mirrored, panel_rows, sum_panels
from mnnjax._compress.calibration.segments import JitCache, input_form
from mnnjax._compress.calibration.streams import BatchRun
from mnnjax._compress.solvers.device import exact_jit
from mnnjax._compress.solvers.drift import InputSums
from mnnjax._graph.calls import Arithmetic
from mnnjax._graph.uses import Use
from mnnjax._ops.sharding import on_automatic_axes


def _add_batch(
    use: Use, residual: Arithmetic | None, sums: Any, exact: Any, lossy: list[Any], matrix: Any
) -> tuple[Any, jax.Array, int]:
    """Adds a batch to the panels of z zᵀ and to the cross term.

    It returns the new sums, a number that is finite only if the batch's squares are, and the count of rows.
    """
    z = unfold(use, lossy[0])
    terms = sum_panels(z)
    squares: Any = sum(jnp.trace(term, term.shape[2] - term.shape[1], 1, 2).sum() for term in terms)
    if exact is not None:
        drifts = [a.astype(jnp.float32) - b.astype(jnp.float32) for a, b in zip(exact, lossy, strict=True)]
        error = unfold(use, drifts[0])
        if matrix is not None:
            error = jnp.einsum("ngk,gok->ngo", error, matrix)
        if residual:
            error += residual.array(drifts[1], use.y_shape).reshape(error.shape)
        terms.append(jnp.einsum("ngo,ngk->gok", error, z))
        squares += sum(jnp.square(drift).sum() for drift in drifts)
    return [a + b for a, b in zip(sums, terms, strict=False)] + sums[len(terms) :], squares, len(z)


def _add(use: Use, residual: Arithmetic | None, *operands: Any) -> Any:
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(operands)]
    return on_automatic_axes(functools.partial(_add_batch, use, residual), shardings, jax.P())(*operands)


class MomentAccumulator:
    """Sums z zᵀ at the end of one segment over some batches, and with `has_cross` also the cross term.

    The cross term is (x - z) zᵀ. Given the layer's `matrix` W, it is (W (x - z) + r) zᵀ, where r is the
    error of the segment's residual, if it has one.
    """

    def __init__(self, use: Use, matrix: jax.Array | None, has_cross: bool, cache: JitCache) -> None:
        self._matrix, self._has_cross, self._cache = matrix, has_cross, cache
        groups, self._depth = use.spec.groups, use.spec.depth
        shapes: list[tuple[int, ...]] = [(end - start, end) for start, end in panel_rows(self._depth)]
        if has_cross:
            shapes.append((self._depth, self._depth) if matrix is None else matrix.shape[1:])
        self._sums, self.rows = [jnp.zeros((groups, *shape), jnp.float32) for shape in shapes], 0
        self.has_drift = False  # whether the two streams differed in any batch
        self._path = use.view.path
        self._last: tuple[str, jax.Array, jax.Array] | None = None  # a batch's name, squares and rows

    def add(self, run: BatchRun) -> None:
        use, residual = run.segment.uses[0], None if self._matrix is None else run.segment.residual
        operands = run.segment.measured if residual else [use.x]
        exact, lossy = ([run.read(operand, is_lossy) for operand in operands] for is_lossy in (False, True))
        has_drift = self._has_cross and any(a is not b for a, b in zip(exact, lossy, strict=True))
        add = self._cache.setdefault(
            (input_form(use), residual and (residual.axes, use.y_shape)),
            exact_jit(functools.partial(_add, use, residual), donate_argnums=0),
        )
        self._sums, squares, rows = add(self._sums, exact if has_drift else None, lossy, self._matrix)
        self.has_drift = self.has_drift or has_drift
        # Waiting for the batch before this one keeps the device busy, and only two batches in flight.
        self._count_last()
        self._last = run.name, squares, rows

    def _count_last(self) -> None:
        if self._last is not None:
            (name, squares, rows), self._last = self._last, None
            if not np.isfinite(squares):
                raise not_finite(name, self._path)
            self.rows += int(rows)

    def finish(self) -> InputSums:
        """Returns the sums, which stay on the device."""
        self._count_last()
        sums, self._sums = self._sums, []
        return InputSums(mirrored(sums[: len(panel_rows(self._depth))]), sums[-1])

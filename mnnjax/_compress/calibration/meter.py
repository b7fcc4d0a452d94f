"""Sums the products of a layer's inputs in the two streams, on the device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.calibration.calibrate import not_finite, unfold
from mnnjax._compress.calibration.stages import Compiled, input_form
from mnnjax._compress.calibration.streams import Traveller
from mnnjax._compress.solvers.drift import Sums
from mnnjax._graph.chains import Arithmetic
from mnnjax._graph.uses import Use
from mnnjax._ops.resource import ceil_div
from mnnjax._ops.sharding import on_automatic_axes

_BAND = 192  # rows of z zᵀ that are computed together, as far as the diagonal
_MOST_BANDS = 8

_einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def _bands(depth: int) -> list[tuple[int, int]]:
    height = _BAND * ceil_div(depth, _BAND * _MOST_BANDS)
    return [(start, min(start + height, depth)) for start in range(0, depth, height)]


def _add_batch(
    use: Use, residual: Arithmetic | None, sums: Any, exact: Any, lossy: list[Any], matrix: Any
) -> tuple[Any, jax.Array, int]:
    """Adds a batch to the bands of z zᵀ, and to (x - z) zᵀ or, given the matrix, to the miss times zᵀ."""
    z = unfold(use, lossy[0])
    terms = [_einsum("ngi,ngj->gij", z[..., start:end], z[..., :end]) for start, end in _bands(z.shape[2])]
    energy: Any = sum(jnp.trace(term, term.shape[2] - term.shape[1], 1, 2).sum() for term in terms)
    if exact is not None:
        drift = [a.astype(jnp.float32) - b.astype(jnp.float32) for a, b in zip(exact, lossy, strict=True)]
        miss = unfold(use, drift[0])
        if matrix is not None:
            miss = _einsum("ngk,gok->ngo", miss, matrix)
        if residual:
            miss += residual.array(drift[1], use.y_shape).reshape(miss.shape)
        terms.append(_einsum("ngo,ngk->gok", miss, z))
        energy += sum(jnp.square(each).sum() for each in drift)
    return [a + b for a, b in zip(sums, terms, strict=False)] + sums[len(terms) :], energy, len(z)


def _add(use: Use, residual: Arithmetic | None, *operands: Any) -> Any:
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(operands)]
    return on_automatic_axes(functools.partial(_add_batch, use, residual), shardings, jax.P())(*operands)


class Meter:
    """Sums what the layers of one stage need, over some batches."""

    def __init__(self, use: Use, matrix: jax.Array | None, is_correcting: bool, compiled: Compiled) -> None:
        self._matrix, self._is_correcting, self._compiled = matrix, is_correcting, compiled
        groups, self._depth = use.spec.groups, use.spec.depth
        shapes: list[tuple[int, ...]] = [(end - start, end) for start, end in _bands(self._depth)]
        shapes += [(self._depth, self._depth) if matrix is None else matrix.shape[1:]] * is_correcting
        self._sums, self.rows = [jnp.zeros((groups, *shape), jnp.float32) for shape in shapes], 0

    def add(self, traveller: Traveller) -> None:
        stage = traveller.stage
        use, residual = stage.uses[0], None if self._matrix is None else stage.residual
        operands = stage.measured[: 1 + bool(residual)]
        exact, lossy = ([traveller.read(each, stream) for each in operands] for stream in (False, True))
        has_drift = self._is_correcting and any(a is not b for a, b in zip(exact, lossy, strict=True))
        add = self._compiled.setdefault(
            (input_form(use), residual and (residual.axes, use.y_shape)),
            jax.jit(functools.partial(_add, use, residual), donate_argnums=0),
        )
        self._sums, energy, rows = add(self._sums, exact if has_drift else None, lossy, self._matrix)
        if not np.isfinite(energy):
            raise not_finite(traveller.name, use.view.path)
        self.rows += int(rows)

    def finish(self) -> Sums:
        """Its `miss` is that of a weight of the identity if there is no matrix."""
        parts, self._sums = [np.asarray(each) for each in self._sums], []
        moment = np.empty((len(parts[0]), self._depth, self._depth), np.float32)
        for (start, end), band in zip(_bands(self._depth), parts, strict=False):
            moment[:, start:end, :end], moment[:, :start, start:end] = band, band[..., :start].swapaxes(1, 2)
        return Sums(moment, parts[-1])

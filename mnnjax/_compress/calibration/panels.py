"""Sums x xᵀ in panels of rows that end at the diagonal. It is symmetric, so that is about half the work."""

import jax
import jax.numpy as jnp

from mnnjax._ops.resource import ceil_div

_HEIGHT = 192
_MOST_PANELS = 8


def panel_rows(depth: int) -> list[tuple[int, int]]:
    """Returns the first row of each panel, and the row and column that it ends before."""
    height = _HEIGHT * ceil_div(depth, _HEIGHT * _MOST_PANELS)
    return [(start, min(start + height, depth)) for start in range(0, depth, height)]


def sum_panels(x: jax.Array) -> list[jax.Array]:
    """Returns the panels `[groups, rows, columns]` of the inputs `[samples, groups, K]`."""
    return [
        jnp.einsum("ngi,ngj->gij", x[..., start:end], x[..., :end], precision=jax.lax.Precision.HIGHEST)
        for start, end in panel_rows(x.shape[2])
    ]


@jax.jit
def mirrored(panels: list[jax.Array]) -> jax.Array:
    """Returns the whole `[groups, K, K]`."""
    depth = panels[-1].shape[2]
    lower = jnp.hstack([jnp.pad(panel, ((0, 0), (0, 0), (0, depth - panel.shape[2]))) for panel in panels])
    # On a CPU, XLA takes minutes to compile a choice between a matrix and its transpose at a power of two.
    return jnp.tril(lower) + jnp.tril(lower, -1).swapaxes(1, 2)

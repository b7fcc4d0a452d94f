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


@jax.jit(donate_argnums=0)
def _placed(whole: jax.Array, panel: jax.Array, start: int) -> jax.Array:
    whole = jax.lax.dynamic_update_slice(whole, panel.swapaxes(1, 2), (0, 0, start))
    return jax.lax.dynamic_update_slice(whole, panel, (0, start, 0))


def mirrored(panels: list[jax.Array]) -> jax.Array:
    """Returns the whole `[groups, K, K]`.

    Each panel has a program of its own. XLA would fuse them all into one that takes minutes to compile.
    """
    if len(panels) == 1:
        return panels[0]
    groups, _, depth = panels[-1].shape
    whole = jnp.zeros((groups, depth, depth), panels[0].dtype)
    for (start, _), panel in zip(panel_rows(depth), panels, strict=True):
        whole = _placed(whole, panel, start)
    return whole

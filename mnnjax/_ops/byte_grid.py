"""Fixed grids of 256 values for activations, on which a tensor can be held in bytes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

HIGHEST_CODE = 255


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ByteGrid:
    """The values `(code - zero) * step` for the codes 0 to 255. The zero point is a whole number among them.

    `pairs` may hold several grids, so that a kernel can read a resource's leaf without XLA slicing it.
    `is_measured` says that it came from `round_to_measured_grid`.
    """

    pairs: Any  # float32[2 * n]: a step and a zero point for each grid
    index: int = dataclasses.field(default=0, metadata={"static": True})
    is_measured: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def pair(self) -> jax.Array:
        return jnp.asarray(self.pairs, jnp.float32)[2 * self.index : 2 * self.index + 2]

    def round(self, x: jax.Array) -> jax.Array:
        return round_to_grid(x, self.pair)

    def encode(self, x: jax.Array) -> jax.Array:
        """Gives the nearest codes. That of a NaN means nothing."""
        step, zero = _step_and_zero(self.pair)
        return (_steps(x, step, zero) + zero).astype(jnp.uint8)

    def decode(self, codes: jax.Array) -> jax.Array:
        step, zero = _step_and_zero(self.pair)
        return (codes.astype(jnp.float32) - zero) * step


def _step_and_zero(pair: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An optimizer's weight decay can leave the zero point a little off its whole number."""
    return pair[0], jnp.round(pair[1])


def _steps(x: jax.Array, step: jax.Array, zero: jax.Array) -> jax.Array:
    return jnp.clip(jnp.round(x.astype(jnp.float32) / step), -zero, HIGHEST_CODE - zero)


@jax.custom_jvp
def _nearest(x: jax.Array, pair: jax.Array) -> jax.Array:
    step, zero = _step_and_zero(pair)
    return (_steps(x, step, zero) * step).astype(x.dtype)


@_nearest.defjvp
def _straight_through(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, (step, zero) = primals
    is_inside = jnp.abs(x.astype(jnp.float32) / step + zero - HIGHEST_CODE / 2) <= (HIGHEST_CODE + 1) / 2
    return _nearest(*primals), jnp.where(is_inside, tangents[0], 0)


@jax.jit
def mnnjax_round_to_grid(x: jax.Array, pair: jax.Array) -> jax.Array:
    """Rounds `x` to the grid of the float32 `[step, zero point]`. Ties go to an even count of steps.

    A value outside the grid saturates, and has no gradient. The others' gradients pass straight through, and
    a NaN stays. A model's graph knows this call by its name, and may then hold its result in bytes.
    """
    return _nearest(x, pair)


@jax.jit
def mnnjax_round_to_measured_grid(x: jax.Array, pair: jax.Array) -> jax.Array:
    """Rounds to a grid that was measured on `x` itself, so that its step is NaN if any element is.

    Whatever is computed from the bytes then shows the NaN, and nothing needs to look for one.
    """
    return _nearest(x, pair)


round_to_grid, round_to_measured_grid = mnnjax_round_to_grid, mnnjax_round_to_measured_grid


def grid_pair(low: float, high: float) -> np.ndarray:
    """Gives the step and zero point of the grid that spans a range, widened to hold an exact zero."""
    low, high = min(low, 0.0), max(high, 0.0)
    step = max((high - low) / HIGHEST_CODE, float(np.finfo(np.float32).tiny))
    return np.array([step, round(-low / step)], np.float32)


def check_range(op: str, name: str, bounds: Any) -> np.ndarray:
    """Checks a caller's `(low, high)`, and gives its step and zero point."""
    try:
        low, high = map(float, np.atleast_1d(bounds))
    except (TypeError, ValueError):
        low = high = np.nan
    if not (low < high and max(-low, high) <= float(np.finfo(np.float32).max)):
        raise ValueError(
            f"{op}: {name}={bounds!r} must be two finite numbers (low, high) with low < high, such as the "
            "least and the greatest input that the layer has met."
        )
    return grid_pair(low, high)


def are_grids(pairs: np.ndarray) -> bool:
    """Whether steps and zero points are what kernels trust them to be."""
    steps, zeros = pairs[..., 0::2], pairs[..., 1::2]
    return bool((steps >= np.finfo(np.float32).tiny).all() and np.isin(zeros, range(HIGHEST_CODE + 1)).all())

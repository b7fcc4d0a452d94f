"""Runs the solvers' steps on JAX's device, with few compilations and the same result every time.

Compiling a step takes longer than running it on a small layer. So rows go through in tiles of one height,
small sizes are padded to a common one, and a grid's options are arguments that change no shape.
"""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._ops.quant.grid import Grid
from mnnjax._ops.quant.levels import LEVELS

T = TypeVar("T")

_HALF = np.finfo(np.float16)
_MOST_THREADS = 8  # More would only wait for the interpreter's lock.


def exact_jit(function: Callable[..., T], donate_argnums: int | None = None) -> Callable[..., T]:
    """Jits a function to run at once, even inside a trace, with its products in full float32.

    Left alone, a GPU rounds a product's operands to 10 bits, and picks among algorithms by timing them.
    Without that timing, cuBLAS knows better tiles than XLA's own generator, and needs no compiling.
    """
    options = {"xla_gpu_deterministic_ops": True, "xla_gpu_enable_triton_gemm": False}
    jitted = jax.jit(function, donate_argnums=donate_argnums, compiler_options=options)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> T:
        with jax.core.eval_context(), jax.default_matmul_precision("highest"):
            return jitted(*args, **kwargs)

    return run


def tile_rows() -> int:
    """Returns how many rows go together: few enough for a CPU's cache, or many enough to fill a GPU."""
    return 128 if jax.default_backend() == "cpu" else 4096


def in_threads(function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """Maps a function over items, in order. XLA and NumPy would give each small step only one core."""
    if len(items) == 1:
        yield function(items[0])
        return
    device = jax.config.jax_default_device  # type: ignore[attr-defined]

    def on_callers_device(item: Any) -> T:
        with jax.default_device(device):
            return function(item)

    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        yield from threads.map(on_callers_device, items)


def padded(array: np.ndarray, *shape: int, mode: Any = "constant") -> np.ndarray:
    """Extends each axis at its end to the length in `shape`, with `np.pad`'s `mode`."""
    if array.shape == shape:
        return array
    return np.pad(array, [(0, want - have) for want, have in zip(shape, array.shape, strict=True)], mode)


def inverse(step: jax.Array) -> jax.Array:
    """Returns 1 / step, and 0 for a step too small to have one."""
    return jnp.where(jnp.abs(step) >= np.finfo(np.float32).tiny, 1 / step, 0)


class Rounding(NamedTuple):
    """A `Grid` as the arguments of a step, so that one compilation serves all widths and kinds."""

    highest: np.float32
    is_symmetric: np.bool_
    is_half: np.bool_  # whether scales and offsets are stored in float16
    levels: np.ndarray | None

    @classmethod
    def of(cls, grid: Grid) -> "Rounding":
        flags = np.bool_(grid.symmetric), np.bool_(grid.scale_dtype == np.float16)
        return cls(np.float32(grid.highest), *flags, LEVELS[grid.levels] if grid.levels else None)

    def nearest(self, steps: jax.Array) -> jax.Array:
        """Returns what the nearest codes stand for. Both are in units of the scale."""
        if self.levels is None:
            return jnp.clip(jnp.rint(steps), -self.highest - 1, self.highest)
        level = jnp.full_like(steps, self.levels[0])
        for below, above in zip(self.levels[:-1], self.levels[1:], strict=True):
            level = jnp.where(steps > (below + above) / 2, above, level)
        return level

    def codes(self, steps: jax.Array) -> jax.Array:
        """Returns the int8 codes of steps that `nearest` gave."""
        if self.levels is None:
            return steps.astype(jnp.int8)
        return (steps[..., None] > self.levels).sum(axis=-1, dtype=jnp.int8) - len(self.levels) // 2

    def stored(self, parameter: jax.Array) -> jax.Array:
        """Returns the nearest scale or offset that can be stored. XLA would drop a cast and its undoing."""
        normal = jax.lax.reduce_precision(parameter.clip(_HALF.min, _HALF.max), _HALF.nexp, _HALF.nmant)
        least = float(_HALF.smallest_subnormal)
        half = jnp.where(jnp.abs(parameter) < _HALF.tiny, jnp.rint(parameter / least) * least, normal)
        return jnp.where(self.is_half, half, parameter)

"""Holds a tensor that a file rounds to 8 bits as the floats that its codes stand for.

Quantizing and dequantizing are then one call of `round_to_grid`, from which `accelerate` learns that the
layers around it can pass bytes. The codes themselves are made only for an operator that reads integers.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mnnjax._formats.graph.values import as_held, is_known, library
from mnnjax._ops.byte_grid import HIGHEST_CODE, ByteGrid, are_grids, grid_pair, round_to_grid
from mnnjax._ops.epilogue import FUNCTIONS

_FLOAT = np.dtype("f4")
_LOWEST_SUM = -16.0  # Below it, SiLU, GELU and HardSwish are as good as zero.


def _is_same(first: Any, second: Any) -> bool:
    if is_known(first) and is_known(second):
        return first.dtype == second.dtype and np.array_equal(first.ravel(), second.ravel())
    return first is second


class CodeGrid(NamedTuple):
    """The values `(code - zero) * step`, as a file gives them. The zero point has the type of the codes."""

    step: Any
    zero: Any

    @property
    def suits_bytes(self) -> bool:
        """Whether it is one constant grid of 256 float32 values, as `round_to_grid` takes."""
        if not all(is_known(part) and part.size == 1 for part in self):
            return False
        return self.step.dtype == _FLOAT and self.zero.dtype in (np.int8, np.uint8) and are_grids(self.pair)

    @property
    def pair(self) -> Any:
        """The step and the zero point, for codes that count from 0."""
        zero = self.zero.astype(_FLOAT) - np.float32(np.iinfo(self.zero.dtype).min)
        return library(*self).stack([self.step.reshape(()), zero.reshape(())])

    def is_same(self, other: "CodeGrid") -> bool:
        return all(map(_is_same, self, other))


@dataclasses.dataclass(frozen=True)
class OnGrid:
    """Floats that lie on a grid. By its `dtype`, the file sees either those floats or their codes."""

    floats: Any  # an array or an `Image`
    grid: CodeGrid
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.floats.shape

    @property
    def ndim(self) -> int:
        return self.floats.ndim


def floats_of(value: Any) -> Any:
    return value.floats if isinstance(value, OnGrid) else value


def on_grid(x: Any, grid: CodeGrid, dtype: np.dtype = _FLOAT) -> OnGrid:
    """Rounds floats to a grid, unless they lie on it already."""
    if isinstance(x, OnGrid) and x.grid.is_same(grid):
        return OnGrid(x.floats, grid, dtype)
    array, _, rebuild = as_held(floats_of(x))
    return OnGrid(rebuild(round_to_grid(array, grid.pair)), grid, dtype)


def as_declared(value: Any) -> Any:
    """Gives what the file sees of a value on a grid, and any other value as it is."""
    if not isinstance(value, OnGrid) or value.dtype == _FLOAT:
        return floats_of(value)
    array, _, rebuild = as_held(value.floats)
    step, zero = (part.reshape(()).astype(_FLOAT) for part in value.grid)
    return rebuild((jnp.round(array / step) + zero).astype(value.dtype))


def grid_before(function: str, pair: np.ndarray) -> np.ndarray:
    """Gives the grid of the inputs over which an activation's result changes its code on the grid `pair`."""
    step = float(pair[0])
    inputs = np.linspace(_LOWEST_SUM, HIGHEST_CODE * step - _LOWEST_SUM, 1 << 14, dtype=np.float32)
    codes = np.asarray(ByteGrid(pair).encode(FUNCTIONS[function](jnp.asarray(inputs))))
    (changes,) = np.nonzero(np.diff(codes))
    low, high = (inputs[changes[0]], inputs[changes[-1] + 1]) if changes.size else (0, 0)
    return grid_pair(float(low), float(high) + step)

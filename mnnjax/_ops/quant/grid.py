"""The grid of values that a quantized weight can take, and how its parameters are stored."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mnnjax._ops.quant.levels import LEVELS, check_levels
from mnnjax._weight_spec import whole_number


class QuantRows(NamedTuple):
    """Consecutive output channels of a quantized matrix.

    With b = i // block_size, w[o, t, i] = (codes[o, t, i] * scale[o, b] + offset[o, b]) * coefficient[o].
    On a grid with levels, `Grid.steps(codes)` takes the codes' place.
    """

    codes: np.ndarray  # int8[rows, taps, I], from -2^(bits-1) to 2^(bits-1) - 1
    scale: np.ndarray  # scale_dtype[rows, blocks]
    offset: np.ndarray  # scale_dtype[rows, blocks]; zeros when symmetric
    coefficient: np.ndarray  # float32[rows], powers of two

    def where(self, chosen: np.ndarray, other: "QuantRows") -> "QuantRows":
        """These rows where the boolean `chosen[rows]` says so, and elsewhere those of `other`."""
        pairs = zip(self, other, strict=True)
        return QuantRows(*(np.where(chosen.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs))


@dataclasses.dataclass(frozen=True)
class Grid:
    """The checked options of a quantizer. `block_size` is at most the number of input channels."""

    bits: int
    block_size: int
    symmetric: bool
    scale_dtype: np.dtype
    coefficient: bool = True  # whether a row's may be other than 1
    levels: str | None = None  # the name of the table that the codes index, if they are not evenly spaced

    @property
    def description(self) -> str:
        if self.levels:
            return f"{self.levels}, block {self.block_size}"
        return f"int{self.bits} {'symmetric' if self.symmetric else 'asymmetric'}, block {self.block_size}"

    @property
    def highest(self) -> int:
        return (1 << (self.bits - 1)) - 1

    @property
    def lowest(self) -> int:
        """The least code of min/max. The methods that search use `-highest - 1` when symmetric too."""
        return -self.highest if self.symmetric else -self.highest - 1

    def steps(self, codes: np.ndarray) -> np.ndarray:
        """Returns what codes stand for, in units of the scale."""
        return LEVELS[self.levels].take(codes + 8) if self.levels else codes

    def nearest_codes(self, steps: np.ndarray) -> np.ndarray:
        """Returns the int8 codes that are nearest to values in units of the scale."""
        if not self.levels:
            return np.rint(steps).clip(-self.highest - 1, self.highest).astype(np.int8)
        table = LEVELS[self.levels]
        midpoints = ((table[1:] + table[:-1]) / 2).reshape(-1, *[1] * steps.ndim)
        return (steps > midpoints).sum(axis=0, dtype=np.int8) - np.int8(8)

    def spread(self, per_block: np.ndarray, inputs: int) -> np.ndarray:
        """Repeats `[rows, blocks]` as float32 `[rows, 1, inputs]`."""
        return np.repeat(per_block.astype(np.float32, copy=False), self.block_size, axis=1)[:, None, :inputs]

    def values(self, codes: np.ndarray, scale: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """The float32 `[rows, taps, I]` that codes stand for, before the coefficient."""
        return self.steps(codes) * self.spread(scale, codes.shape[2]) + self.spread(offset, codes.shape[2])

    def stored(self, parameter: np.ndarray) -> np.ndarray:
        """Scales or offsets, rounded to their stored type."""
        limit = np.finfo(self.scale_dtype).max
        return np.clip(parameter, -limit, limit).astype(self.scale_dtype)


def make_grid(
    op: str,
    inputs: int,
    bits: Any,
    block_size: Any,
    symmetric: Any,
    scale_dtype: Any,
    *,
    coefficient: Any = True,
    levels: Any = None,
) -> Grid:
    """Checks a quantizer's options for a weight with `inputs` input channels per group."""
    if scale_dtype not in (jnp.float16, jnp.float32, "float16", "float32"):
        raise ValueError(f"{op}: scale_dtype={scale_dtype!r} must be jnp.float16 or jnp.float32.")
    for name, flag in (("symmetric", symmetric), ("coefficient", coefficient)):
        if not isinstance(flag, bool | np.bool_):
            raise ValueError(f"{op}: {name}={flag!r} must be True or False.")
    block = inputs if block_size is None else min(whole_number(op, "block_size", block_size), inputs)
    bits = whole_number(op, "bits", bits, 2, 8)
    levels = check_levels(op, levels, bits)
    return Grid(bits, block, bool(symmetric or levels), np.dtype(scale_dtype), bool(coefficient), levels)


def round_half_away(values: np.ndarray) -> np.ndarray:
    """Rounds as C's `roundf` and MNN do. Adding a full half would round 0.49999997 up."""
    return np.trunc(values + np.copysign(np.float32(0.49999997), values))


def reciprocal(step: np.ndarray) -> np.ndarray:
    """1 / step in float32, and 0 for a step too small to have one."""
    step = step.astype(np.float32, copy=False)
    return 1 / np.where(np.abs(step) >= np.finfo(np.float32).tiny, step, np.float32(np.inf))

"""Picks a quantizer and runs it over a matrix, a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mnnjax._compress.grid import Grid, QuantRows
from mnnjax._compress.minmax import minmax

_CHUNK = 1 << 17  # weights at a time: temporaries of this size stay in the cache


def quantize(
    op: str, matrix: np.ndarray, groups: int, grid: Grid, method: str, input_moment: Any
) -> Iterator[QuantRows]:
    """Yields the rows of `[O, taps, I]`, quantized, in order and in chunks of any size."""
    if method != "minmax":
        raise ValueError(f'{op}: method={method!r} must be "minmax".')
    step = max(1, _CHUNK // matrix[0].size // 16) * 16
    for start in range(0, len(matrix), step):
        yield minmax(np.ascontiguousarray(matrix[start : start + step], np.float32), grid)

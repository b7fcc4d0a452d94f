"""Picks a quantizer and runs it over a matrix, a few rows at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mnnjax._compress.solvers.gptq import ErrorFeedback
from mnnjax._compress.solvers.grid import Grid, QuantRows
from mnnjax._compress.solvers.hqq import hqq
from mnnjax._compress.solvers.minmax import minmax
from mnnjax._compress.solvers.moment import host_moment, importance, missing_moment
from mnnjax._compress.solvers.search import search

METHODS = ("minmax", "hqq", "search", "gptq")

_CHUNK = 1 << 17  # weights at a time: temporaries of this size stay in the cache
_FEEDBACK_CHUNKS = 32  # that take error feedback together, since its loop over the inputs is in Python


def _chunks(matrix: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, _CHUNK // matrix[0].size // 16) * 16
    for start in range(0, len(matrix), step):
        # Copying in the order of memory first keeps the transposing of an "IO" weight within the cache.
        yield np.ascontiguousarray(matrix[start : start + step].astype(np.float32, order="K"))


def _with_moment(
    op: str, matrix: np.ndarray, grid: Grid, method: str, moment: np.ndarray
) -> Iterator[QuantRows]:
    chunks = _chunks(matrix)
    if method == "search":
        weighting = importance(moment).reshape(matrix.shape[1:])
        yield from (search(rows, grid, weighting) for rows in chunks)
    else:
        feedback = ErrorFeedback(op, moment, grid)
        while batch := list(itertools.islice(chunks, _FEEDBACK_CHUNKS)):
            yield feedback.quantize(batch)


def quantize(
    op: str, matrix: np.ndarray, groups: int, grid: Grid, method: str, input_moment: Any
) -> Iterator[QuantRows]:
    """Yields the rows of `[O, taps, I]`, quantized, in order and in chunks of any size."""
    if method not in METHODS:
        raise ValueError(f'{op}: method={method!r} must be "minmax", "hqq", "search" or "gptq".')
    if method == "hqq" and grid.symmetric:
        raise ValueError(
            f'{op}: method="hqq" moves the offset, which symmetric=True leaves out. Use method="search".'
        )
    if method == "gptq" and input_moment is None:
        raise missing_moment(op, method, "search")
    moment = None if input_moment is None else host_moment(op, input_moment, groups, matrix[0].size)
    if method in ("minmax", "hqq"):
        return ((minmax if method == "minmax" else hqq)(rows, grid) for rows in _chunks(matrix))
    if moment is None:
        return (search(rows, grid, np.ones(matrix.shape[1:])) for rows in _chunks(matrix))
    parts = zip(np.split(matrix, groups), moment, strict=True)
    return (rows for part, own in parts for rows in _with_moment(op, part, grid, method, own))

"""The CPU plan for Strassen's recursion, on a float or a quantized weight."""

import functools
from collections.abc import Iterator

import numpy as np

from mnnjax._ops.cpu import (
    SCRATCH_BYTES,
    product_cycles,
    register_tile,
    split_work,
    task_plan,
    weight_access,
    worker_count,
)
from mnnjax._ops.launching import Candidate, candidate, leaf, table
from mnnjax._ops.problem import Problem
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import TILE, ceil_div
from mnnjax._ops.strassen.reference import INPUT_SIGNS, OUTPUT_SIGNS, WEIGHT_SIGNS
from opencl_ffi import Constant, Device, Plan

_WORKER_BYTES = 16 << 20


def _recurse(signs: np.ndarray, levels: int) -> np.ndarray:
    """`[7^levels, side * side]`: each level takes seven products of the quadrants of the one above."""
    level = signs.astype(np.int8).reshape(7, 2, 2)
    return functools.reduce(np.kron, [level] * levels).reshape(7**levels, -1)


def _lists(signs: np.ndarray) -> Constant:
    """The nonzeros of each row, in the kernel's format."""
    row, column = np.nonzero(signs)
    bounds = len(signs) + 1 + np.searchsorted(row, np.arange(len(signs) + 1))
    return table(np.concatenate([bounds, 2 * column + (signs[row, column] < 0)]))


@functools.cache
def _term_tables(levels: int) -> tuple[Constant, ...]:
    inputs, weights, outputs = (
        _recurse(signs, levels) for signs in (INPUT_SIGNS, WEIGHT_SIGNS, OUTPUT_SIGNS)
    )
    return _lists(inputs), _lists(weights), _lists(outputs.T)


def strassen(
    problem: Problem, device: Device, *, levels: int, block_rows: int, chunk: int, tiles: int
) -> Plan:
    spec, (rows, _) = problem.resource.spec, register_tile(device)
    header, weights, defines = weight_access(problem)
    side, products, pitch = 2**levels, 7**levels, chunk + TILE
    slice_steps = ceil_div(spec.depth, side)
    chunks, leaf_tiles = ceil_div(slice_steps, chunk), ceil_div(spec.out_channels, side * tiles * TILE)
    workers = worker_count(device, product_cycles(problem, device))
    budget = SCRATCH_BYTES // workers if isinstance(problem.resource, QuantResource) else _WORKER_BYTES
    row_floats = products * (chunks * pitch + tiles * TILE)
    most_rows = max(1, min(block_rows, budget // (4 * row_floats)))
    split = split_work(
        ceil_div(problem.geometry.rows, side),
        leaf_tiles,
        workers,
        unit=(min(rows, most_rows), 1),
        largest=(most_rows, leaf_tiles),
        row_cost=0.6,
        tile_cost=6,
        keeps_rows=True,
    )
    fixed_floats = tiles * TILE * (1 + chunk * (1 + side * side)) + products * (chunks + 1) * TILE
    return task_plan(
        problem,
        ["multiply.h", "unfold.h", header, "strassen.cl"],
        [leaf(problem, "bias"), *weights, *_term_tables(levels)],
        defines=defines | {"ROWS": rows, "TILES": tiles, "PITCH": pitch, "UNCLAMPED": 1},
        sizes=split.sizes()
        | {"side": side, "products": products, "slice": slice_steps, "leaf_tiles": leaf_tiles},
        tasks=split.tasks,
        workers=workers,
        worker_floats=fixed_floats + split.block_rows * row_floats,
    )


def candidates(problem: Problem, device: Device, depth: int) -> Iterator[Candidate]:
    tiles = register_tile(device)[1]
    for block_rows, chunk in ((132, 256), (66, 256), (96, 256), (264, 256), (132, 128)):
        settings = {"levels": depth, "block_rows": block_rows, "chunk": chunk, "tiles": tiles}
        yield candidate("strassen", strassen, reads_halves=True, rounds_input=False, **settings)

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
from mnnjax._ops.launching import Candidate, candidate, leaf, plan_of, table
from mnnjax._ops.problem import Problem
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import TILE, ceil_div, round_up
from mnnjax._ops.strassen.reference import INPUT_SIGNS, OUTPUT_SIGNS, WEIGHT_SIGNS
from opencl_ffi import Constant, Device, Launch, Plan, Scratch

_CHUNK = 256
_SLAB_BYTES = 64 << 20  # of summed float weights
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


def strassen(problem: Problem, device: Device, *, levels: int, block_rows: int) -> Plan:
    spec, (rows, tiles) = problem.resource.spec, register_tile(device)
    header, weights, defines = weight_access(problem)
    input_terms, weight_terms, output_terms = _term_tables(levels)
    side, products, pitch = 2**levels, 7**levels, _CHUNK + TILE
    slice_steps = ceil_div(spec.depth, side)
    chunks, all_leaves = ceil_div(slice_steps, _CHUNK), ceil_div(spec.out_channels, side * tiles * TILE)
    chunk = round_up(ceil_div(slice_steps, chunks), TILE)
    workers = worker_count(device, product_cycles(problem, device))
    is_quantized = isinstance(problem.resource, QuantResource)
    slab_bytes = SCRATCH_BYTES // 2 if is_quantized else _SLAB_BYTES
    worker_bytes = SCRATCH_BYTES // 2 // workers if is_quantized else _WORKER_BYTES
    leaf_bytes = 4 * chunks * products * tiles * chunk * TILE
    slab = ceil_div(all_leaves, ceil_div(all_leaves, max(1, slab_bytes // leaf_bytes)))
    summed = Scratch(slab * leaf_bytes, slot=1)
    row_floats = products * (chunks * pitch + tiles * TILE)
    fixed_floats = tiles * TILE + side * side * (chunks * chunk + TILE) + products * (chunks + 1) * TILE
    most_rows = max(1, min(block_rows, worker_bytes // (4 * row_floats)))
    launches: list[Launch] = []
    for first_leaf in range(0, all_leaves, slab):
        leaves = min(slab, all_leaves - first_leaf)
        split = split_work(
            ceil_div(problem.geometry.rows, side),
            leaves,
            workers,
            unit=(min(rows, most_rows), 1),
            largest=(most_rows, leaves),
            row_cost=0.6,
            tile_cost=3,
            keeps_rows=True,
        )
        sizes = {"side": side, "products": products, "slice": slice_steps, "chunk": chunk, "chunks": chunks}
        stage = functools.partial(
            task_plan,
            problem,
            ["multiply.h", "unfold.h", header, "strassen.cl"],
            defines=defines | {"ROWS": rows, "TILES": tiles, "PITCH": pitch, "TRANSFORMED": 1},
            sizes=sizes | split.sizes() | {"first_leaf": first_leaf, "leaves": leaves},
            workers=workers,
        )
        launches += stage(
            [summed, *weights, weight_terms],
            kernel="sum_weights",
            tasks=leaves * chunks,
            worker_floats=side * side * chunk * TILE,
        ).launches
        launches += stage(
            [summed, leaf(problem, "bias"), input_terms, output_terms],
            tasks=split.tasks,
            worker_floats=fixed_floats + split.block_rows * row_floats,
        ).launches
    return plan_of(problem, *launches)


def candidates(problem: Problem, device: Device, depth: int) -> Iterator[Candidate]:
    for block_rows in (48, 36, 72, 120):
        yield candidate("strassen", strassen, reads_halves=True, levels=depth, block_rows=block_rows)

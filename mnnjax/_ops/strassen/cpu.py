"""The CPU plan for Strassen's recursion, on a float or a quantized weight."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.cpu.launch import layer_arguments, layer_sizes, task_launch
from mnnjax._ops.cpu.work import SCRATCH_BYTES, product_cycles, register_tile, split_work, worker_count
from mnnjax._ops.kernel_source import Buffer, table
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.resource import TILE, ceil_div, round_up
from mnnjax._ops.strassen.reference import INPUT_SIGNS, OUTPUT_SIGNS, WEIGHT_SIGNS
from opencl_ffi import Device, Launch, Scratch

_CHUNK = 256
_SUMMED_BYTES = 64 << 20  # of summed float weights
_WORKER_BYTES = 16 << 20


def _recurse(signs: np.ndarray, levels: int) -> np.ndarray:
    """`[7^levels, side * side]`: each level takes seven products of the quadrants of the one above."""
    level = signs.astype(np.int8).reshape(7, 2, 2)
    return functools.reduce(np.kron, [level] * levels).reshape(7**levels, -1)


def _lists(signs: np.ndarray) -> Buffer:
    """The nonzeros of each row, in the kernel's format."""
    row, column = np.nonzero(signs)
    bounds = len(signs) + 1 + np.searchsorted(row, np.arange(len(signs) + 1))
    return table(np.concatenate([bounds, 2 * column + (signs[row, column] < 0)]))


@functools.cache
def _term_tables(levels: int) -> tuple[Buffer, ...]:
    inputs, weights, outputs = (
        _recurse(signs, levels) for signs in (INPUT_SIGNS, WEIGHT_SIGNS, OUTPUT_SIGNS)
    )
    return _lists(inputs), _lists(weights), _lists(outputs.T)


def strassen(
    op: Convolution[Any], device: Device, buffers: Buffers, *, levels: int, block_rows: int
) -> list[Launch]:
    spec, (rows, tiles) = op.resource.spec, register_tile(device)
    input_terms, weight_terms, output_terms = _term_tables(levels)
    side, products, pitch = 2**levels, 7**levels, _CHUNK + TILE
    slice_steps = ceil_div(spec.depth, side)
    chunks, all_leaves = ceil_div(slice_steps, _CHUNK), ceil_div(spec.out_channels, side * tiles * TILE)
    chunk = round_up(ceil_div(slice_steps, chunks), TILE)
    workers = worker_count(device, product_cycles(op, device))
    # A compressed weight is there to save memory, which its summed form must not undo.
    most_bytes = SCRATCH_BYTES // 2 if op.unpacks else _SUMMED_BYTES
    worker_bytes = SCRATCH_BYTES // 2 // workers if op.unpacks else _WORKER_BYTES
    leaf_bytes = 4 * chunks * products * tiles * chunk * TILE
    leaves_at_once = ceil_div(all_leaves, ceil_div(all_leaves, max(1, most_bytes // leaf_bytes)))
    summed = Scratch(leaves_at_once * leaf_bytes, slot=1)
    row_floats = products * (chunks * pitch + tiles * TILE)
    most_rows = max(1, min(block_rows, worker_bytes // (4 * row_floats)))
    launches: list[Launch] = []
    for first_leaf in range(0, all_leaves, leaves_at_once):
        leaves = min(leaves_at_once, all_leaves - first_leaf)
        split = split_work(
            ceil_div(op.geometry.rows, side),
            leaves,
            workers,
            unit=(min(rows, most_rows), 1),
            largest=(most_rows, leaves),
            row_cost=0.6,
            tile_cost=3,
            keeps_rows=True,
        )
        sizes = {"side": side, "products": products, "slice": slice_steps, "chunk": chunk, "chunks": chunks}
        sizes |= {"first_leaf": first_leaf, "leaves": leaves}
        of_weight = (
            layer_sizes(op) | sizes | {"weight": op.weight_group(device, buffers), "terms": weight_terms}
        )
        summing = task_launch(
            ["strassen_terms.h", "strassen_weights.cl"],
            of_weight | {"summed": Buffer("float", summed, is_written=True)},
            dtype="float32",
            defines={"TILES": tiles},
            tasks=leaves * chunks,
            workers=workers,
            scratch={"panels": side * side * chunk * TILE},
        )
        sum_plane, input_plane = split.block_rows * tiles * TILE + TILE, split.block_rows * pitch + TILE
        sizes |= split.sizes() | {"sum_plane": sum_plane, "input_plane": input_plane}
        own = {"summed": Buffer("float", summed), "input_terms": input_terms, "output_terms": output_terms}
        multiplying = task_launch(
            ["multiply.h", "unfold.h", "strassen_terms.h", "strassen.cl"],
            layer_arguments(op, device, buffers) | sizes | own,
            dtype=op.dtype,
            defines={"ROWS": rows, "TILES": tiles, "PITCH": pitch, "TRANSFORMED": 1},
            tasks=split.tasks,
            workers=workers,
            scratch={
                "zeros": tiles * TILE,
                "pixels": side * side * (chunks * chunk + TILE),
                "sums": products * sum_plane,
                "inputs": chunks * products * input_plane,
            },
        )
        launches += [summing, multiplying]
    return launches


def candidates(op: Convolution[Any], device: Device, depth: int) -> Iterator[Candidate]:
    for block_rows in (48, 36, 72, 120):
        yield candidate("strassen", strassen, levels=depth, block_rows=block_rows)

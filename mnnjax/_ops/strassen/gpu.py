"""The GPU plan for Strassen's recursion, breadth first: all sums, one batch of products, all merges."""

from collections.abc import Iterator
from typing import Any

from mnnjax._ops.gpu import arguments, product
from mnnjax._ops.launching import Candidate, candidate, plan_of, table
from mnnjax._ops.problem import Problem
from mnnjax._ops.resource import ceil_div, round_up
from mnnjax._ops.strassen.reference import INPUT_SIGNS, OUTPUT_SIGNS, WEIGHT_SIGNS
from opencl_ffi import Device, Launch, Plan, Scratch


def _leaf_sizes(problem: Problem, depth: int) -> tuple[int, int, int]:
    """The rows, inputs and outputs of the innermost products."""
    spec = problem.resource.spec
    inputs, outputs = (
        round_up(ceil_div(size, 2**depth), 4) for size in (spec.in_channels, spec.out_channels)
    )
    return ceil_div(problem.geometry.rows, 2**depth), inputs, outputs


def strassen(problem: Problem, device: Device, depth: int, tile: product.Tile, image: bool) -> Plan:
    spec, weight = problem.resource.spec, arguments.resource_weight(problem, image)
    built = arguments.build("strassen.cl", problem.dtype, weight)
    rows, inputs, outputs = _leaf_sizes(problem, depth)

    def levels(
        kernels: tuple[str, str], signs: Any, shape: tuple[int, int], slot: int, *outermost_args: Any
    ) -> tuple[list[Launch], Scratch]:
        """A launch for each level from the outside in, and the innermost matrices."""
        launches, args = [], outermost_args
        for level in range(depth):
            height, width = (size << (depth - 1 - level) for size in shape)
            items = 7**level * height * width // 4
            # Levels alternate between the operand's own slot, where the last lands, and a common one.
            sevens = Scratch(7 * 16 * items, slot if (depth - level) % 2 else 3)
            sizes = (sevens, table(signs), 7**level, height, width // 4)
            launches.append(arguments.elementwise(built, kernels[level > 0], items, device, *sizes, *args))
            args = (sevens,)
        return launches, sevens

    x_args = (*arguments.input_args(problem.geometry, spec.in_channels), problem.geometry.rows)
    weight_args = (*weight.args, spec.in_channels, spec.out_channels)
    y_args = arguments.output_args(problem)
    x_splits, left = levels(("split_input", "split"), INPUT_SIGNS, (rows, inputs), 0, *x_args)
    weight_splits, right = levels(("split_weight", "split"), WEIGHT_SIGNS, (inputs, outputs), 1, *weight_args)
    merges, sums = levels(("merge_output", "merge"), OUTPUT_SIGNS, (rows, outputs), 2, *y_args)
    products = product.batched(tile, left, right, sums, (7**depth, rows, inputs, outputs))
    return plan_of(problem, *x_splits, *weight_splits, products, *reversed(merges))


def candidates(problem: Problem, device: Device, depth: int) -> Iterator[Candidate]:
    image = arguments.storages(problem, device)[0]
    for tile, _ in product.ranked_tiles(device, *_leaf_sizes(problem, depth), 7**depth):
        yield candidate("strassen", strassen, reads_halves=True, depth=depth, tile=tile, image=image)

"""The GPU plan for Strassen's recursion, breadth first: all sums, one batch of products, all merges."""

from collections.abc import Iterator
from typing import Any

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.gpu import launch, product
from mnnjax._ops.kernel_source import Buffer, table
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.resource import ceil_div, round_up
from mnnjax._ops.strassen.reference import INPUT_SIGNS, OUTPUT_SIGNS, WEIGHT_SIGNS
from opencl_ffi import Device, Launch, Scratch


def _leaf_sizes(op: Convolution[Any], depth: int) -> tuple[int, int, int]:
    """The rows, inputs and outputs of the innermost products."""
    spec = op.resource.spec
    inputs, outputs = (
        round_up(ceil_div(size, 2**depth), 4) for size in (spec.in_channels, spec.out_channels)
    )
    return ceil_div(op.geometry.rows, 2**depth), inputs, outputs


def strassen(
    op: Convolution[Any], device: Device, buffers: Buffers, depth: int, tile: product.Tile, image: bool
) -> list[Launch]:
    spec, (rows, inputs, outputs) = op.resource.spec, _leaf_sizes(op, depth)

    def levels(
        outermost: str, inner: str, signs: Any, shape: tuple[int, int], slot: int, outside: dict[str, Any]
    ) -> tuple[list[Launch], Scratch]:
        """A launch for each level from the outside in, and the innermost matrices."""
        launches = []
        for level in range(depth):
            height, width = (size << (depth - 1 - level) for size in shape)
            items = 7**level * height * width // 4
            # Levels alternate between the operand's own slot, where the last lands, and a common one.
            sevens = Scratch(7 * 16 * items, slot if (depth - level) % 2 else 3)
            arguments = {
                "sevens": Buffer("float4", sevens, is_written=True),
                "signs": table(signs, space="constant"),
            }
            sizes = {"matrices": 7**level, "quadrant_rows": height, "quads": width // 4}
            name, dtype = (inner, "float32") if level else (outermost, op.dtype)
            kernel = launch.kernel(["strassen.cl"], arguments | sizes | outside, name=name, dtype=dtype)
            launches.append(kernel.elementwise(items, device))
            outside = {"whole": Buffer("float4", sevens, is_written=inner == "merge")}
        return launches, sevens

    x = {"input": launch.layer_input(op, buffers), "rows": op.geometry.rows}
    weight = {
        "weight": op.weight_group(device, buffers, image=image),
        "depth": spec.depth,
        "channels": op.out_channels,
    }
    y = {"output": launch.layer_output(op, device, buffers)}
    x_splits, left = levels("split_input", "split", INPUT_SIGNS, (rows, inputs), 0, x)
    weight_splits, right = levels("split_weight", "split", WEIGHT_SIGNS, (inputs, outputs), 1, weight)
    merges, sums = levels("merge_output", "merge", OUTPUT_SIGNS, (rows, outputs), 2, y)
    products = product.batched(tile, left, right, sums, (7**depth, rows, inputs, outputs))
    return [*x_splits, *weight_splits, products, *reversed(merges)]


def candidates(op: Convolution[Any], device: Device, depth: int) -> Iterator[Candidate]:
    image = launch.storages(op.resource, device)[0]
    for tile, _ in product.ranked_tiles(device, *_leaf_sizes(op, depth), 7**depth):
        yield candidate("strassen", strassen, depth=depth, tile=tile, image=image)

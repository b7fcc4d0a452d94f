"""Plans attention on a GPU."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from mnnjax._ops.attention import gpu_warps
from mnnjax._ops.attention.arguments import attention_group
from mnnjax._ops.gpu.launch import fits, kernel
from mnnjax._ops.kernel_source import Buffer
from mnnjax._ops.long_sums import CHAIN
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.resource import ceil_div
from opencl_ffi import Device, Launch, Scratch

if TYPE_CHECKING:
    from mnnjax._ops.attention.op import Attention

_COLUMNS, _KEY_BLOCK, _CHUNK = 16, 64, 32  # as in attention.cl
_STREAM_FLOATS = 16  # in the local arrays of attention_stream.cl, for each item
_MOST_STREAMED_ROWS, _MOST_STREAMED_FEATURES = 8, 256
_SHARED_KEYS_PER_UNIT = 1024


def _launches(
    op: "Attention", buffers: Buffers, file: str, defines: dict[str, int], groups: int, splits: int
) -> list[Launch]:
    """With several splits of the keys, a second launch merges their states."""
    count = op.count(op.unit_axes + op.row_axes)
    states = Scratch(4 * count * splits * (op.sizes["d"] + 2) if splits > 1 else 4)

    def launch(merges: bool) -> Launch:
        arguments = {
            "attention": attention_group(op, buffers),
            **{"splits": splits, "merges": merges, "states": Buffer("float", states, is_written=True)},
        }
        built = kernel([file], arguments, dtype=op.result.dtype, defines=defines)
        return built.launch(groups * (1 if merges else splits), defines["ITEMS"])

    return [launch(False), launch(True)] if splits > 1 else [launch(False)]


def tiles(op: "Attention", device: Device, buffers: Buffers, items: int, item_rows: int) -> list[Launch]:
    groups = op.count(op.unit_axes) * ceil_div(op.count(op.row_axes), items // _COLUMNS * item_rows)
    splits = max(1, min(2 * device.compute_units // groups, op.sizes["s"] // (2 * _KEY_BLOCK)))
    defines = {"ITEMS": items, "ROWS": item_rows, "CHUNKS": ceil_div(op.sizes["d"], _CHUNK)}
    return _launches(op, buffers, "attention.cl", defines, groups, splits)


def stream(op: "Attention", device: Device, buffers: Buffers, items: int, rows: int) -> list[Launch]:
    groups, blocks = op.count(op.unit_axes + op.row_axes) // rows, ceil_div(op.sizes["s"], items)
    to_fill_device = (
        min(blocks, (4 if rows == 1 else 8) * device.compute_units // groups) if blocks > 2 else 1
    )
    splits = max(to_fill_device, ceil_div(blocks, CHAIN))
    defines = {"ITEMS": items, "ROWS": rows, "QUADS": op.sizes["h"] // 4, "VALUE_QUADS": op.sizes["d"] // 4}
    return _launches(op, buffers, "attention_stream.cl", defines, groups, splits)


def _count(axes: Iterable[str], sizes: Mapping[str, int]) -> int:
    return math.prod(sizes[axis] for axis in axes)


def _rows_that_share_keys(layout: Mapping[str, str], sizes: Mapping[str, int]) -> int:
    return _count(set(layout["result"]) - set(layout["key"] + layout["value"]), sizes)


def _can_stream(layout: Mapping[str, str], sizes: Mapping[str, int]) -> bool:
    """Whether few rows share the keys, which the kernel reads four features at a time."""
    are_quads = all(sizes[axis] % 4 == 0 and sizes[axis] <= _MOST_STREAMED_FEATURES for axis in "hd")
    are_last = layout["key"].endswith("h") and layout["value"].endswith("d")
    return are_last and are_quads and _rows_that_share_keys(layout, sizes) <= _MOST_STREAMED_ROWS


def suits_tensor_cores(layout: Mapping[str, str], sizes: Mapping[str, int], device: Device | None) -> bool:
    """Whether attention_warps.cl takes it. With JAX on CUDA, XLA is faster than the other kernels."""
    has_tensor_cores = device is not None and "tensor_cores" in device.features
    return has_tensor_cores and _can_stream(layout, sizes) and sizes["h"] % 8 == sizes["d"] % 8 == 0


def candidates(op: "Attention", device: Device) -> Iterator[Candidate]:
    units, rows, enough_groups = op.count(op.unit_axes), op.count(op.row_axes), 2 * device.compute_units
    if suits_tensor_cores(op.layout, op.sizes, device):
        yield from gpu_warps.candidates(op, device)
    if _can_stream(op.layout, op.sizes):
        # Rows share a read of the keys where there are enough of those to keep the device busy all the same.
        is_large = units * op.sizes["s"] >= _SHARED_KEYS_PER_UNIT * device.compute_units
        shared = max(count for count in (1, 2, 3, 4) if rows % count == 0) if is_large else 1
        for own_rows in dict.fromkeys([shared, 1]):
            for items in (128 if units * rows >= enough_groups or own_rows > 1 else 256, 64):
                if fits(device, items, 4 * own_rows * (_STREAM_FLOATS * (items + 1) + op.sizes["h"])):
                    yield candidate("streamed", stream, items=items, rows=own_rows)
    for items, item_rows in [(128, 4), (128, 2), (128, 1), (32, 1)]:
        row_block, row_bytes = items // _COLUMNS * item_rows, 4 * (_CHUNK + _KEY_BLOCK + _COLUMNS + 4) + 80
        is_full = rows > row_block // 2 and units * ceil_div(rows, row_block) >= enough_groups
        suits = item_rows == 1 or (is_full and op.sizes["d"] <= 256)
        if suits and fits(device, items, row_block * row_bytes + 4 * _KEY_BLOCK * (_CHUNK + 1) + 12):
            yield candidate("tiled", tiles, items=items, item_rows=item_rows)

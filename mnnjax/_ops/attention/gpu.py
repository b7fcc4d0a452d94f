"""Plans attention on a GPU."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from mnnjax._ops.attention.arguments import attention_group
from mnnjax._ops.gpu.launch import fits, kernel
from mnnjax._ops.kernel_source import Buffer
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.resource import ceil_div
from opencl_ffi import Device, Launch, Scratch

if TYPE_CHECKING:
    from mnnjax._ops.attention.op import Attention

_COLUMNS, _KEY_BLOCK, _CHUNK = 16, 64, 32  # as in attention.cl


def tiles(op: "Attention", device: Device, buffers: Buffers, items: int, item_rows: int) -> list[Launch]:
    units, rows = op.count(op.unit_axes), op.count(op.row_axes)
    groups = units * ceil_div(rows, items // _COLUMNS * item_rows)
    splits = max(1, min(2 * device.compute_units // groups, op.sizes["s"] // (2 * _KEY_BLOCK)))
    states = Scratch(4 * units * rows * splits * (op.sizes["d"] + 2) if splits > 1 else 4)

    def launch(merges: bool) -> Launch:
        arguments = {
            "attention": attention_group(op, buffers),
            **{"splits": splits, "merges": merges, "states": Buffer("float", states, is_written=True)},
        }
        defines = {"ITEMS": items, "ROWS": item_rows, "CHUNKS": ceil_div(op.sizes["d"], _CHUNK)}
        built = kernel(("attention.cl",), arguments, dtype=op.result.dtype, defines=defines)
        return built.launch(groups * (1 if merges else splits), items)

    return [launch(False), launch(True)] if splits > 1 else [launch(False)]


def candidates(op: "Attention", device: Device) -> Iterator[Candidate]:
    is_tall = op.count(op.row_axes) > 16 and op.sizes["d"] <= 256
    for items, item_rows in [*[(128, 4)] * is_tall, (128, 1), (32, 1)]:
        row_bytes = 4 * (_CHUNK + _KEY_BLOCK + _COLUMNS + 3) + 72
        if fits(
            device, items, items // _COLUMNS * item_rows * row_bytes + 4 * _KEY_BLOCK * (_CHUNK + 1) + 12
        ):
            yield candidate("tiled", tiles, items=items, item_rows=item_rows)

"""Plans attention on a CPU: tiles of rows, or for a few rows a stream of keys."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from mnnjax._ops.attention.arguments import attention_group
from mnnjax._ops.cpu.launch import task_launch
from mnnjax._ops.cpu.work import register_tile, worker_count
from mnnjax._ops.kernel_source import Buffer
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.resource import TILE, ceil_div, round_up
from opencl_ffi import Device, Launch, Scratch

if TYPE_CHECKING:
    from mnnjax._ops.attention.op import Attention

_FEW_ROWS = 9
_LONGEST_STREAM = 2048  # keys that are added one block after another, before the sum loses accuracy
_TILE_STATE_FLOATS = 14 * TILE
_ROW_BLOCK_FLOATS = 1 << 16  # of a task's queries and sums, which stay in L2


def tiles(op: "Attention", device: Device, buffers: Buffers, key_block: int) -> list[Launch]:
    units, row_tiles = op.count(op.unit_axes), ceil_div(op.count(op.row_axes), TILE)
    features, value_features = (round_up(op.sizes[axis], 8) for axis in "hd")
    workers = worker_count(device, op.work / device.vector_width)
    tile_floats = _TILE_STATE_FLOATS + (features + value_features) * TILE

    def time(block_tiles: int) -> float:
        """Each task copies all its keys, which takes about as long as a tile. Cores rarely keep one pace."""
        turns = ceil_div(units * ceil_div(row_tiles, block_tiles), workers)
        return (turns + 0.5 * (workers > 1)) * (block_tiles + 1)

    block_tiles = min(range(1, min(row_tiles, max(_ROW_BLOCK_FLOATS // tile_floats, 1)) + 1), key=time)
    key_block = round_up(ceil_div(op.sizes["s"], ceil_div(op.sizes["s"], key_block)), 12)
    pitch = round_up(max(features, value_features), 64)
    launch = task_launch(
        ("attention.h", "attention_tiles.cl"),
        {
            "attention": attention_group(op, buffers),
            **{"key_block": key_block, "row_block": block_tiles * TILE, "tile_floats": tile_floats},
        },
        dtype=op.result.dtype,
        tasks=units * ceil_div(row_tiles, block_tiles),
        workers=workers,
        defines={"ROWS": register_tile(device)[0], "PITCH": pitch, "STATE_FLOATS": _TILE_STATE_FLOATS},
        scratch={
            **dict.fromkeys(("keys", "values"), key_block * pitch),
            "scores": round_up(key_block, 8) * TILE,
            "tiles": block_tiles * tile_floats,
        },
    )
    return [launch]


def stream(op: "Attention", device: Device, buffers: Buffers) -> list[Launch]:
    units, rows, keys = op.count(op.unit_axes), op.count(op.row_axes), op.sizes["s"]
    workers = worker_count(device, op.work / rows * (rows + 4) / device.vector_width)  # memory takes longest
    splits = max(ceil_div(keys, _LONGEST_STREAM), 1 if workers == 1 else ceil_div(3 * workers, units))
    shared_rows = ceil_div(rows, ceil_div(rows, 3))
    state_floats = round_up(rows, shared_rows) * (op.sizes["d"] + TILE)
    states = Scratch(4 * state_floats * (units * splits if splits > 1 else 1), slot=1)
    launch = task_launch(
        ("attention.h", "attention_stream.cl"),
        {
            "attention": attention_group(op, buffers),
            **{"splits": splits, "states": Buffer("float", states, is_written=True)},
        },
        dtype=op.result.dtype,
        tasks=units * splits,
        workers=workers,
        defines={"ROWS": shared_rows, "FEW": _FEW_ROWS},
        scratch={"weights": 2 * TILE, "queries": _FEW_ROWS * op.sizes["h"], "state": state_floats},
    )
    return [launch]


def candidates(op: "Attention", device: Device) -> Iterator[Candidate]:
    is_in_vectors = all(
        op.stride(name, axis) == 1 and op.sizes[axis] % 8 == 0
        for name, axis in (("key", "h"), ("value", "d"))
    )
    if is_in_vectors and op.count(op.row_axes) <= _FEW_ROWS:
        yield candidate("streamed", stream)
    for key_block in (132, 60):
        yield candidate("tiled", tiles, key_block=key_block)

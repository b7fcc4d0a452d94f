"""Plans kernels/gpu/attention_warps.cl: attention for few rows on NVIDIA's tensor cores."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mnnjax._ops.attention.arguments import attention_group, row_place
from mnnjax._ops.gpu import tensor_cores
from mnnjax._ops.gpu.prologue import Formula, UpdatedCache
from mnnjax._ops.kernel_source import Buffer, Group
from mnnjax._ops.long_sums import LONGEST_PLAIN_SUM
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.resource import ceil_div
from opencl_ffi import Constant, Device, Launch, Scratch

if TYPE_CHECKING:
    from mnnjax._ops.attention.op import Attention

_FEWEST_WARPS = 4


def _step_keys(op: "Attention") -> int:
    return 32 // op.result.dtype.itemsize


def _resident_warps(op: "Attention") -> int:
    """The warps that a compute unit has registers for."""
    return 12 if max(op.sizes["h"], op.sizes["d"]) <= 128 else 8


def _state_bytes(op: "Attention") -> int:
    return 4 * op.count(op.row_axes) * (op.sizes["d"] + 4)


def _with_prologues(op: "Attention", buffers: Buffers) -> dict[str, Group]:
    """The kernel's arguments, with a group for each operand that it computes or updates."""
    places, groups = dict(buffers.operands), {}
    if isinstance(query := buffers["query"], Formula):
        places["query"], groups["query_sources"] = Constant(bytes(8)), query.element("query")
    for name in ("key", "value"):
        if isinstance(cache := buffers[name], UpdatedCache):
            places[name], groups[f"{name}_sources"] = cache.place, cache.update
    return {"attention": attention_group(op, Buffers(places, buffers.result)), **groups}


def by_warps(op: "Attention", device: Device, buffers: Buffers, warps: int, splits: int) -> list[Launch]:
    units, arguments = op.count(op.unit_axes), _with_prologues(op, buffers)
    states = Buffer(
        "float4", Scratch(units * splits * _state_bytes(op) if splits > 1 else 16), is_written=True
    )
    defines: dict[str, Any] = {"WARPS": warps, "ROWS": op.count(op.row_axes), "NATIVE_MATH": True}
    defines |= {
        "FEATURES": op.sizes["h"],
        "VALUE_FEATURES": op.sizes["d"],
        "ROW_PLACE(unit, row)": row_place(op),
    }

    def launch(merges: bool) -> Launch:
        kernel = tensor_cores.kernel(
            ["formulas.h", "attention_warps.cl"],
            arguments | {"splits": splits, "merges": merges, "states": states},
            dtype=op.result.dtype,
            operand_type=op.result.dtype.name,
            defines=defines,
            registers=tensor_cores.registers_for(_resident_warps(op)),
            restrict=not any(isinstance(buffers[name], UpdatedCache) for name in ("key", "value")),
        )
        return kernel.launch(units * (1 if merges else splits), 32 * warps)

    return [launch(False), launch(True)] if splits > 1 else [launch(False)]


def _computes(op: "Attention") -> tuple[str, ...]:
    """A work-group updates only a cache that no other unit reads."""
    return ("query", *(name for name in ("key", "value") if set(op.unit_axes) <= set(op.layout[name])))


def candidates(op: "Attention", device: Device) -> Iterator[Candidate]:
    """The warps of a compute unit are shared out among its units. Few units are split, to fill the device."""
    units, steps = op.count(op.unit_axes), ceil_div(op.sizes["s"], _step_keys(op))
    query_bytes = op.count(op.row_axes) * (op.sizes["h"] * op.result.dtype.itemsize + 128)
    share = max(_FEWEST_WARPS, _resident_warps(op) // ceil_div(units, device.compute_units))
    warps = min(share, steps, (device.local_memory - query_bytes - 64) // _state_bytes(op))
    if warps > 0 and 32 * warps <= device.max_group_size:
        turns = ceil_div(steps, warps)
        # A second launch takes as long as two turns.
        to_fill_device = min(device.compute_units // units, turns) if turns > 2 else 1
        splits = max(to_fill_device, ceil_div(turns, LONGEST_PLAIN_SUM))
        yield candidate("streamed", by_warps, computes=_computes(op), warps=warps, splits=splits)

"""The CPU plan for sparse codes and an input in bytes. kernels/cpu/sparse_joins.h explains joins."""

from collections.abc import Iterator
from typing import NamedTuple

from mnnjax._ops.convolution.byte_op import DEEPEST_SUM, ByteConvolution
from mnnjax._ops.cpu.launch import byte_arguments, task_launch
from mnnjax._ops.cpu.work import SCRATCH_BYTES, worker_count
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.resource import TILE, ceil_div, round_up
from mnnjax._ops.sparse.packing import Packing, packings
from mnnjax._ops.sparse.resource import SparseResource
from opencl_ffi import Device, Launch

_PANEL = 64
_LISTED_AT_A_TIME = 32  # codes
_HELD_BYTES = 1 << 20
_L1_BYTES, _L2_BYTES = 24 << 10, 256 << 10  # A packed input larger than these falls out of that cache.
# The cycles to pack one input, to write one output, and to list one block.
_PACK_CYCLES, _WRITE_CYCLES, _LIST_CYCLES = 0.3, 1.0, 3.0


class Registers(NamedTuple):
    """How a device multiplies, as the defines of sparse_joins.h."""

    join: int
    lanes: int
    height: int = 4

    @property
    def input_bytes(self) -> int:
        return 1 if self.join == 4 else 2


def registers_of(device: Device) -> Registers:
    if "vnni" in device.features and device.vector_width >= 16:
        return Registers(4, 64)
    if {"vnni", "avxvnni"} & device.features:
        return Registers(4, 32, height=2)  # There are only 16 registers.
    if "dotprod" in device.features:
        return Registers(4, 16)
    if "avx2" in device.features:
        return Registers(2, 32 if device.vector_width >= 16 else 16)
    return Registers(1, 16)


def multiplies_bytes(resource: SparseResource) -> bool:
    return resource.bits is not None and resource.spec.depth <= DEEPEST_SUM


def _join_bytes(resource: SparseResource, registers: Registers) -> int:
    return 4 * (resource.block_oc + registers.join)


def _all_joins(resource: SparseResource, registers: Registers) -> int:
    """The most joins that the blocks can make, however they fall into bands."""
    return resource.values.shape[0] // registers.join + resource.nnz_map.size


def _holds_weight(resource: SparseResource, registers: Registers, packing: Packing, workers: int) -> bool:
    """Whether a worker keeps the joins that it has listed, for its next block of positions."""
    size = _all_joins(resource, registers) * _join_bytes(resource, registers)
    is_reused = packing.position_blocks > 1
    return is_reused and size <= min(_HELD_BYTES, SCRATCH_BYTES // 2 // workers)


def _vector_cycles(resource: SparseResource, registers: Registers) -> float:
    """Estimates the cycles to multiply and write one vector of positions, for all channels."""
    return resource.values.size + registers.lanes * resource.spec.out_channels * _WRITE_CYCLES


def _best_packing(
    op: ByteConvolution[SparseResource], registers: Registers, workers: int, block_vectors: int | None
) -> Packing:
    resource, spec = op.resource, op.resource.spec
    vector_cycles = _vector_cycles(resource, registers) / spec.groups
    list_cycles = resource.values.shape[0] / spec.groups * _LIST_CYCLES

    def time(packing: Packing) -> float:
        packed = packing.slots() * spec.group_inputs
        packed_bytes, inputs = packed * registers.input_bytes, packing.position_blocks * spec.groups
        turns = ceil_div(inputs * packing.tile_parts, workers)
        product = packing.vectors / packing.position_blocks * vector_cycles / packing.tile_parts + 400
        product *= 1 + 0.08 * min(1, packed_bytes / _L1_BYTES) + 0.15 * packed_bytes / _L2_BYTES
        is_held = _holds_weight(resource, registers, packing, workers)
        listings = min(turns, packing.tile_parts * spec.groups) if is_held else turns
        total = (turns + 0.3 * (workers > 1)) * product + listings * list_cycles / packing.tile_parts
        total += (ceil_div(inputs, workers) + 0.5 * (packing.tile_parts > 1)) * packed * _PACK_CYCLES
        return total * (100 if packed_bytes * workers > SCRATCH_BYTES // 2 else 1)

    panels = ceil_div(spec.group_outputs, _PANEL)
    parts = {min(panels, count) for count in (1, 2, 4, workers, 2 * workers, 4 * workers)}
    counts = (block_vectors,) if block_vectors else (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
    return min(packings(op, registers.lanes, counts, parts), key=time)


def sparse_bytes(
    op: ByteConvolution[SparseResource], device: Device, buffers: Buffers, *, block_vectors: int | None
) -> list[Launch]:
    """A block of positions has at most `block_vectors` vectors, or as many as seems best."""
    resource, spec, registers = op.resource, op.resource.spec, registers_of(device)
    vectors = ceil_div(op.geometry.rows, registers.lanes)
    workers = worker_count(device, vectors * _vector_cycles(resource, registers))
    packing = _best_packing(op, registers, workers, block_vectors)
    # Consecutive tasks share a packed input only if each has a single block.
    runs = packing.position_blocks if packing.tile_parts > 1 else min(packing.position_blocks, 16 * workers)
    holds_weight = _holds_weight(resource, registers, packing, workers)
    joins = _all_joins(resource, registers)
    if not holds_weight:
        joins = min(joins, _PANEL // resource.block_oc * ceil_div(spec.depth, registers.join))
    joins += _LISTED_AT_A_TIME
    panels, bands = spec.groups * ceil_div(spec.group_outputs, _PANEL), resource.nnz_map.size
    floats = {
        **{"padding": ceil_div(spec.group_inputs, 4), "edge": 8, "places": 2 * packing.block_slots},
        **{"starts": bands + 1, "spans": 2 * bands, "first_sums": bands * resource.block_oc},
        **{"listed": panels, "affines": 2 * panels * _PANEL, "sums": _PANEL * registers.lanes},
        "packed": spec.group_inputs * packing.pitch() * registers.input_bytes // 4,
        **{"words": joins * resource.block_oc, "offsets": joins * registers.join},
    }
    arguments = byte_arguments(op, buffers) | packing.arguments(resource, buffers["weights"][0])
    defines = {"BLOCK_OC": resource.block_oc, "JOIN": registers.join, "LANES": registers.lanes}
    defines |= {"HEIGHT": min(registers.height, resource.block_oc), "PANEL": _PANEL}
    return [
        task_launch(
            ["integer_sums.h", "sparse_positions.h", "sparse_joins.h", "sparse_bytes.cl"],
            arguments | {"runs": runs, "holds_weight": holds_weight},
            dtype=op.dtype,
            defines=defines | {"BITS": 8, "HALF_SCALES": False},
            tasks=runs * spec.groups * packing.tile_parts,
            workers=workers,
            scratch={name: round_up(count, TILE) for name, count in floats.items()},
        )
    ]


def candidates(op: ByteConvolution[SparseResource], device: Device) -> Iterator[Candidate]:
    for block_vectors in (None, 1, 2, 4, 8) if multiplies_bytes(op.resource) else ():
        yield candidate("direct", sparse_bytes, block_vectors=block_vectors)

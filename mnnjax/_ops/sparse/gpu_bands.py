"""GPU plans that walk a sparse weight band by band, as it lies: the product of few rows, and unpacking."""

import math
from collections.abc import Iterator
from typing import Any

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.gpu import estimates, launch
from mnnjax._ops.kernel_source import Buffer
from mnnjax._ops.long_sums import LONGEST_PLAIN_SUM
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.resource import ceil_div
from mnnjax._ops.sparse.leaves import values_group
from mnnjax._ops.sparse.resource import SparseResource
from mnnjax._ops.unpacking import Unpacking
from opencl_ffi import Device, Launch

_ITEMS = 256
_MOST_ROWS = 256


def _leaves(resource: SparseResource, buffers: Any) -> dict[str, Any]:
    """The arguments of sparse_bands.h."""
    return {
        "kept_values": values_group(resource, buffers),
        "nnz_map": Buffer("int", buffers.nnz_map),
        "data_offset_map": Buffer("int", buffers.data_offset_map),
        "block_count": resource.values.shape[0],
        "depth": resource.spec.depth,
    }


def few_rows(
    op: Convolution[SparseResource],
    device: Device,
    buffers: Buffers,
    items: int,
    team: int,
    rows: int,
    in_flight: int,
) -> list[Launch]:
    arguments = {
        "x": Buffer("io", buffers["x"]),
        **_leaves(op.resource, buffers["weights"][0]),
        "output": launch.layer_output(op, device, buffers),
    }
    defines = {"ITEMS": items, "TEAM": team, "ROWS": rows, "IN_FLIGHT": in_flight}
    defines["BLOCK"] = op.resource.block_oc
    kernel = launch.kernel(["sparse_bands.h", "sparse_rows.cl"], arguments, dtype=op.dtype, defines=defines)
    groups = ceil_div(op.geometry.rows, rows) * ceil_div(op.resource._group_bands, items // team)
    return [kernel.launch(groups, items)]


def _few_rows_seconds(op: Convolution[SparseResource], device: Device) -> float:
    """Every row costs a scattered load for each block. A band takes as long as 64 blocks at least."""
    resource, rows = op.resource, op.geometry.rows
    if not (resource.spec.is_pointwise and op.geometry.is_plain_product and rows <= _MOST_ROWS):
        return math.inf
    blocks = max(resource.values.shape[0], 64 * resource._group_bands)
    picoseconds = 150 * resource.block_oc + 100 * op.result.dtype.itemsize * rows * (
        0.5 + resource.block_oc / 8
    )
    return estimates.LAUNCH_SECONDS + blocks * picoseconds * 1e-12 / device.compute_units


def _sorting_seconds(op: Convolution[SparseResource], device: Device) -> float:
    """Estimates sparse.cl, whose tiles have 96 rows or more. Inside XLA's program, each call sorts."""
    picoseconds = 26 * op.resource.block_oc * max(op.geometry.rows, 96) + (
        30_000 if device.runs_in_xla else 0
    )
    return (
        2 * estimates.LAUNCH_SECONDS
        + op.resource.values.shape[0] * picoseconds * 1e-12 / device.compute_units
    )


def cuda_seconds(op: Convolution[SparseResource], device: Device) -> float:
    return min(_few_rows_seconds(op, device), _sorting_seconds(op, device))


def few_rows_candidates(op: Convolution[SparseResource], device: Device) -> Iterator[Candidate]:
    """Gives plans where reading the blocks once for every few rows is quicker than sorting them."""
    resource, spec = op.resource, op.resource.spec
    if _few_rows_seconds(op, device) > _sorting_seconds(op, device):
        return
    items, rows = min(_ITEMS, device.max_group_size), min(op.geometry.rows, 16 // max(4, resource.block_oc))
    # A team gives each of its items some eight blocks, and is larger where few bands must fill the device.
    wanted = max(resource._density * spec.depth / 8, 1024 * device.compute_units / resource._group_bands / 2)
    for team in sorted((32, 64, 128, 256), key=lambda team: abs(math.log(team / wanted))):
        is_short = spec.depth <= team * LONGEST_PLAIN_SUM
        if is_short and items % team == 0 and launch.fits(device, items, 8 * items * resource.block_oc):
            yield candidate(
                "direct", few_rows, items=items, team=team, rows=rows, in_flight=4 if rows == 1 else 2
            )


def unpack(
    op: Unpacking[SparseResource],
    device: Device,
    buffers: Buffers,
    items: int,
    floats: int,
) -> list[Launch]:
    """A group puts together `floats` weights at a time."""
    resource, spec, bands = op.resource, op.resource.spec, op.resource.nnz_map.shape[0]
    group_bands = ceil_div(bands, 32 * device.compute_units)
    arguments = _leaves(resource, buffers["weight"]) | {
        "matrix": Buffer("io", buffers.result, is_written=True),
        **{"bands": bands, "group_bands": group_bands},
        **{"part_bands": resource._group_bands, "part_channels": spec.group_outputs},
    }
    defines = {"ITEMS": items, "BLOCK": resource.block_oc, "CHUNK": floats // resource.block_oc}
    defines["VECTOR"] = 4 if spec.depth % 4 == 0 else 1
    kernel = launch.kernel(["sparse_bands.h", "sparse_unpack.cl"], arguments, dtype=op.dtype, defines=defines)
    return [kernel.launch(ceil_div(bands, group_bands), items)]


def unpacking_candidates(op: Unpacking[SparseResource], device: Device) -> Iterator[Candidate]:
    for items, floats in ((128, 4096), (256, 8192), (1, 64)):
        if launch.fits(device, items, 4 * floats + 16):
            yield candidate("direct", unpack, items=items, floats=floats)

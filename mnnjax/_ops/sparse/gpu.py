"""GPU plans for block-sparse weights."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from mnnjax._ops.geometry import Geometry
from mnnjax._ops.gpu import arguments
from mnnjax._ops.launching import Candidate, candidate, leaf, plan_of, table
from mnnjax._ops.problem import Problem
from mnnjax._ops.resource import ceil_div, round_up
from opencl_ffi import Derived, Device, Plan, Result

_MOST_CANDIDATES = 24
_MOST_FETCHED = 40  # floats of input that an item holds in registers between two chunks


class _Axis(NamedTuple):
    """How sparse.cl sees one spatial axis: position u of a plane is pixel `origin + u * stride`."""

    origins: list[int]  # of each plane
    taps: list[tuple[int, int]]  # each tap's plane and shift
    length: int  # the positions of one image


def _axis(geometry: Geometry, axis: int, is_shared: bool) -> _Axis:
    """With `is_shared`, taps that lie whole strides apart share a plane. Otherwise each has its own."""
    stride, outputs = geometry.stride[axis], geometry.output[axis]
    reaches = [tap * geometry.dilation[axis] for tap in range(geometry.kernel[axis])]
    shifts = [reach // stride if is_shared else 0 for reach in reaches]
    starts = [
        reach - shift * stride - geometry.padding[axis][0]
        for reach, shift in zip(reaches, shifts, strict=True)
    ]
    origins = sorted(set(starts))

    def is_padding(origin: int, position: int) -> bool:
        return not 0 <= origin + position * stride < geometry.image[axis]

    # A read past the end of one line lands at the start of the next, which is right if both are padding.
    overlap, length = 0, outputs + max(shifts)
    while overlap < min(length - outputs, outputs) and all(
        is_padding(origin, length - 1 - overlap) and is_padding(origin, overlap) for origin in origins
    ):
        overlap += 1
    planes = {origin: plane for plane, origin in enumerate(origins)}
    taps = [(planes[start], shift) for start, shift in zip(starts, shifts, strict=True)]
    return _Axis(origins, taps, length - overlap)


class _Planes:
    """The layout for `shared_axes` of 0 (a plane for each tap), 1 (taps of a row share) or 2 (all share)."""

    def __init__(self, geometry: Geometry, shared_axes: int) -> None:
        down, across = _axis(geometry, 0, shared_axes == 2), _axis(geometry, 1, shared_axes >= 1)
        self.origins = list(itertools.product(down.origins, across.origins))
        self.taps = [
            (plane_y * len(across.origins) + plane_x, shift_y * across.length + shift_x)
            for (plane_y, shift_y), (plane_x, shift_x) in itertools.product(down.taps, across.taps)
        ]
        self.shape = (down.length, across.length)
        self.positions = geometry.batch * down.length * across.length
        self.largest_shift = max(shift for _, shift in self.taps)


_planes = functools.lru_cache(maxsize=16)(_Planes)


class Shape(NamedTuple):
    """The defines of sparse.cl. A group takes `lanes * pixels` positions by `teams * channels` channels."""

    lanes: int
    pixels: int
    teams: int
    channels: int
    chunk: int
    paired: int = 0

    def __repr__(self) -> str:
        return "x".join(map(str, self))


class _Tiling:
    """Every size that follows from a problem, a layout and a shape."""

    def __init__(self, problem: Problem, shared_axes: int, shape: Shape) -> None:
        resource, spec = problem.resource, problem.resource.spec
        self.planes = planes = _planes(problem.geometry, shared_axes)
        self.items, self.bands = shape.lanes * shape.teams, shape.channels // resource.block_oc
        self.column_bands = shape.teams * self.bands
        self.column_blocks = ceil_div(resource._group_bands, max(1, self.column_bands))
        self.stretches = ceil_div(planes.positions, shape.lanes * shape.pixels)
        self.groups = self.column_blocks * self.stretches * spec.groups
        self.chunks = len(planes.origins) * ceil_div(spec.group_inputs, shape.chunk)
        self.vector = 4 if spec.group_inputs % 4 == shape.chunk % 4 == 0 else 1
        positions_a_load = self.items * self.vector // shape.chunk
        self.loads = ceil_div(shape.lanes * shape.pixels + planes.largest_shift, positions_a_load)
        bands = min(self.column_bands, resource._group_bands)
        self.blocks_a_chunk = resource._density * bands * spec.depth / self.chunks
        self.held = min(round_up(int(self.blocks_a_chunk * 1.25) + 16, 64), 2 * self.items)
        x_floats = self.loads * positions_a_load * (shape.chunk + 1)
        out_floats = shape.lanes * (shape.teams * shape.channels + 4)
        held_floats = self.held * (resource.block_oc + 1)
        self.local_bytes = 4 * (max(x_floats, out_floats) + held_floats + shape.lanes * shape.pixels) + 64


def _ordered_blocks(problem: Problem, device: Device, tiling: _Tiling, chunk: int) -> Derived:
    resource, spec = problem.resource, problem.resource.spec
    blocks, height = resource.values.shape
    items, groups = min(64, device.max_group_size), tiling.column_blocks * spec.groups
    leaves = [leaf(problem, name) for name in ("values", "nnz_map", "data_offset_map")]
    bands = (resource._group_bands, tiling.column_bands)
    sizes = (blocks, height, *bands, spec.depth, spec.group_inputs, chunk, tiling.chunks)
    built = arguments.build("sparse_order.cl", "float32", ITEMS=items)
    ordering = arguments.launch(
        built, "sparse_order", groups, items, *leaves, table(tiling.planes.taps), Result(), *sizes
    )
    return Derived(
        (ordering,), 4 * (blocks * (height + 1) + 1 + groups * tiling.chunks * tiling.column_bands)
    )


def sparse(problem: Problem, device: Device, shared_axes: int, shape: Shape, slabs: int) -> Plan:
    geometry, resource, spec = problem.geometry, problem.resource, problem.resource.spec
    tiling = _Tiling(problem, shared_axes, shape)
    defines: dict[str, Any] = {
        "LANES": shape.lanes,
        "PIXELS": shape.pixels,
        "TEAMS": shape.teams,
        "CHUNK": shape.chunk,
    }
    defines |= {"BANDS": tiling.bands, "VECTOR": tiling.vector, "LOADS": tiling.loads, "HELD": tiling.held}
    defines |= {
        "PAIRED": shape.paired,
        "UNFOLD": not geometry.is_plain_product,
        "WHOLE_QUADS": spec.group_outputs % 4 == 0,
    }
    built = arguments.build("sparse.cl", problem.dtype, BLOCK=resource.block_oc, **defines)
    slab_chunks = ceil_div(tiling.chunks, slabs)
    slabs, planes = ceil_div(tiling.chunks, slab_chunks), tiling.planes
    operands = (
        *arguments.input_args(geometry, spec.in_channels),
        *(_ordered_blocks(problem, device, tiling, shape.chunk), len(resource.values)),
        *(table(planes.origins), *planes.shape, geometry.batch, planes.largest_shift),
    )
    sizes = (
        spec.groups,
        spec.group_inputs,
        spec.group_outputs,
        tiling.column_blocks,
        tiling.stretches,
        tiling.chunks,
        slab_chunks,
    )
    groups = tiling.groups * slabs
    launches = arguments.reduced(
        problem,
        device,
        slabs,
        lambda output: arguments.launch(built, "sparse", groups, tiling.items, *operands, *output, *sizes),
    )
    return plan_of(problem, *launches)


_DESKTOP_SHAPES = [
    Shape(32, 4, 8, 8, 32, 1),
    Shape(32, 4, 8, 8, 16, 1),
    Shape(32, 3, 8, 16, 32),
    Shape(32, 4, 8, 16, 32),
    Shape(32, 4, 16, 8, 32, 1),
    Shape(32, 4, 16, 8, 64, 1),
    Shape(32, 6, 16, 8, 32, 1),
    Shape(32, 4, 16, 16, 32, 1),
    Shape(32, 4, 16, 16, 64, 1),
    Shape(32, 4, 16, 4, 32, 1),
    Shape(32, 8, 16, 4, 32, 1),
    Shape(32, 8, 8, 8, 4),
]
_MODEST_SHAPES = [Shape(32, 2, 4, 8, 16)]
_LAST_RESORTS = [Shape(8, 2, 2, 8, 4), Shape(1, 2, 1, 8, 1)]


def _fits(tiling: _Tiling, device: Device) -> bool:
    is_countable = tiling.planes.positions + tiling.planes.largest_shift < 2**31
    return (
        is_countable
        and tiling.loads * tiling.vector <= _MOST_FETCHED
        and arguments.fits(device, tiling.items, tiling.local_bytes)
    )


def _cost(problem: Problem, device: Device, tiling: _Tiling, shape: Shape, slabs: int) -> float:
    """An estimate of the cycles of one compute unit, with weights fitted to ResNet-50's layers on an H100."""
    spills = tiling.blocks_a_chunk > tiling.held
    walking = tiling.blocks_a_chunk * (2 * shape.pixels + 3) * (2 if spills else 1)
    staging = tiling.items * (0.07 * tiling.loads * tiling.vector + 0.6)
    writing = shape.pixels * shape.channels * tiling.items / 3
    groups_a_unit = max(ceil_div(tiling.groups * slabs, device.compute_units), 512 / tiling.items)
    outputs = problem.geometry.rows * problem.resource.spec.out_channels
    adding = 7600 + 0.36 * outputs * slabs / device.compute_units if slabs > 1 else 0
    return groups_a_unit * (tiling.chunks / slabs * (walking + staging) + writing) + adding


def candidates(problem: Problem, device: Device) -> Iterator[Candidate]:
    geometry = problem.geometry
    layouts = [0, *([1] if geometry.kernel[1] > 1 else []), *([2] if geometry.kernel[0] > 1 else [])]
    preferred = _DESKTOP_SHAPES if arguments.is_desktop(device) else _MODEST_SHAPES
    costs: dict[tuple[int, Shape, int], float] = {}
    for shapes in (preferred, _MODEST_SHAPES, _LAST_RESORTS):
        for shared_axes, shape in itertools.product(layouts, shapes):
            tiling = _Tiling(problem, shared_axes, shape)
            for slabs in (1, 2, 3, 4, 6, 8) if tiling.bands and _fits(tiling, device) else ():
                if slabs <= min(tiling.chunks, arguments.most_slabs(problem, device)):
                    costs[shared_axes, shape, slabs] = _cost(problem, device, tiling, shape, slabs)
        if costs:
            break
    for shared_axes, shape, slabs in sorted(costs, key=costs.__getitem__)[:_MOST_CANDIDATES]:
        yield candidate(
            "direct", sparse, reads_halves=True, shared_axes=shared_axes, shape=shape, slabs=slabs
        )

"""CPU plans for quantized weights."""

from collections.abc import Iterator
from typing import Any

from mnnjax._ops.cpu import SCRATCH_BYTES, product_cycles, split_work, task_plan, weight_access, worker_count
from mnnjax._ops.dense.cpu import depthwise_candidates, direct_candidates, suits_depthwise
from mnnjax._ops.launching import Candidate, candidate, leaf, table
from mnnjax._ops.problem import Problem
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import TILE, ceil_div
from opencl_ffi import Device, Plan

_SEGMENT = 64  # as in kernels/cpu/segments.h
_MOST_MERGED = 3
_CACHED_BYTES = 4 << 20  # a gathered result beyond this would not stay in L2 anyway
_AMD = "AuthenticAMD"  # its CPUs multiply subnormals at full speed; Intel's take a hundred cycles
_FEW_ROWS = 16  # above this, dequantizing a panel once costs less than doing so for every four rows


def _segments(resource: QuantResource) -> list[tuple[int, ...]]:
    """First word, words, block, first channel and stop channel of each segment."""
    per_word, inputs = 32 // resource._storage_bits, resource.spec.group_inputs
    segments: list[tuple[int, ...]] = []
    for block, start in enumerate(range(0, inputs, resource.block_size)):
        end = min(start + resource.block_size, inputs)
        while start < end:
            word = start // per_word
            stop = min(end, word * per_word + _SEGMENT)
            segments.append((word, ceil_div(stop, per_word) - word, block, start, stop))
            start = stop
    return segments


def in_registers(problem: Problem, device: Device, *, block_rows: int, portable: bool = False) -> Plan:
    resources, is_int8 = problem.resources, problem.compute_dtype == "int8"
    segments, rows = _segments(problem.resource), 8 if device.vector_width >= 16 else 4
    row_floats = len(segments) * ((_SEGMENT // 4 if is_int8 else _SEGMENT) + 8)  # the kernel's Prepared
    workers = worker_count(device, product_cycles(problem, device) / 2)
    tiles = sum(ceil_div(each.spec.out_channels, TILE) for each in resources)
    split = split_work(
        problem.geometry.rows,
        tiles,
        workers,
        unit=(rows, 1),
        largest=(min(block_rows, SCRATCH_BYTES // (4 * row_floats * workers)), tiles),
        row_cost=2 if is_int8 else 0.3,
        tile_cost=1,
        keeps_rows=True,
    )
    subnormal = not (is_int8 or portable) and device.handle.vendor == _AMD and device.vector_width >= 8
    arguments: list[Any] = [table(segments)]
    sizes, slots = split.sizes() | {"segments": len(segments)}, 1 if len(resources) == 1 else _MOST_MERGED
    for slot in range(slots):  # a slot without a weight has no channels
        index = min(slot, len(resources) - 1)
        header, weights, defines = weight_access(problem, index)
        arguments += [leaf(problem, "bias", index), *weights]
        sizes[f"channels{slot}"] = resources[index].spec.out_channels if slot == index else 0
    products = "quant_int8.h" if is_int8 else "quant_float.h"
    return task_plan(
        problem,
        [header, "segments.h", products, "quant_check.h", "quant_rows.cl"],
        arguments,
        defines=defines
        | {
            "ROWS": rows,
            "WEIGHTS": slots,
            "CODE_BITS": problem.resource.bits,
            "PORTABLE": int(portable),
            "SUBNORMAL": int(subnormal),
        },
        sizes=sizes,
        tasks=split.tasks,
        workers=workers,
        worker_floats=split.block_rows * row_floats,
    )


def gather(problem: Problem, device: Device, *, tasks_a_worker: int) -> Plan:
    header, weights, defines = weight_access(problem)
    rows = problem.geometry.rows
    workers = worker_count(device, rows * problem.resource.spec.depth)
    resource = problem.resource
    is_aligned = problem.dtype == "float32" and resource.spec.depth % 8 == resource.block_size % 8 == 0
    defines["PAST_CACHE"] = int(is_aligned and 4 * rows * resource.spec.depth > _CACHED_BYTES)
    tasks = min(rows, tasks_a_worker * workers)
    return task_plan(
        problem, [header, "gather.cl"], weights, defines=defines, sizes={}, tasks=tasks, workers=workers
    )


def _can_merge(resources: tuple[Any, ...]) -> bool:
    kinds = {
        isinstance(each, QuantResource)
        and each.spec.is_pointwise
        and (each.bits, each.block_size, each.symmetric, each.scale.dtype)
        for each in resources
    }
    return len(resources) <= _MOST_MERGED and len(kinds) == 1 and all(kinds)


def candidates(problem: Problem, device: Device) -> Iterator[Candidate]:
    if problem.is_gather:
        yield from (
            candidate("gather", gather, reads_halves=True, tasks_a_worker=count) for count in (4, 1, 16)
        )
        return
    rows, is_int8 = problem.geometry.rows, problem.compute_dtype == "int8"

    def family(algorithm: str, *block_rows: int) -> list[Candidate]:
        traits = {"reads_halves": True, "rounds_input": is_int8}
        return [candidate(algorithm, in_registers, **traits, block_rows=each) for each in block_rows]

    few = family("gemv", 1) + family("batched_gemv", _FEW_ROWS)
    many = family("gemm", 64, 32, 128) if is_int8 else family("gemm", 24, 48)
    if len(problem.resources) > 1:
        if _can_merge(problem.resources) and (rows <= _FEW_ROWS or is_int8):
            yield from few + many if rows <= _FEW_ROWS else many + few
        return
    if suits_depthwise(problem):
        yield from depthwise_candidates("direct")
    through_panels = [*direct_candidates("dequant_gemm"), *direct_candidates("direct")]
    if rows <= _FEW_ROWS:
        yield from few + many + through_panels
    else:
        yield from many + through_panels + few if is_int8 else through_panels + many + few

"""CPU plans for quantized weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.cpu.launch import layer_arguments, task_launch
from mnnjax._ops.cpu.work import SCRATCH_BYTES, product_cycles, split_work, worker_count
from mnnjax._ops.dense.cpu import depthwise_candidates, direct_candidates, suits_depthwise
from mnnjax._ops.gather import Gather
from mnnjax._ops.kernel_source import Buffer, table
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.quant.readers import reader
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import TILE, ceil_div
from opencl_ffi import Device, Launch

_SEGMENT = 64  # the most inputs in a segment
_MOST_MERGED = 3
_CACHED_BYTES = 4 << 20  # a gathered result beyond this would not stay in L2 anyway
_AMD = "AuthenticAMD"  # its CPUs multiply subnormals at full speed; Intel's take a hundred cycles
_FEW_ROWS = 16  # above this, dequantizing a panel once costs less than doing so for every four rows


class _Segment(NamedTuple):
    """A run of words that lie in one block."""

    first_word: int
    words: int
    block: int
    first_channel: int
    stop_channel: int


def _segments(resource: QuantResource) -> list[_Segment]:
    per_word, inputs = 32 // resource._storage_bits, resource.spec.group_inputs
    segments: list[_Segment] = []
    for block, start in enumerate(range(0, inputs, resource.block_size)):
        end = min(start + resource.block_size, inputs)
        while start < end:
            word = start // per_word
            stop = min(end, word * per_word + _SEGMENT)
            segments.append(_Segment(word, ceil_div(stop, per_word) - word, block, start, stop))
            start = stop
    return segments


def in_registers(
    op: Convolution[QuantResource],
    device: Device,
    buffers: Buffers,
    *,
    block_rows: int,
    portable: bool = False,
) -> list[Launch]:
    resources, is_int8 = op.resources, op.compute_dtype == "int8"
    segments, rows = _segments(op.resource), 8 if device.vector_width >= 16 else 4
    prepared_floats = (_SEGMENT // 4 if is_int8 else _SEGMENT) + 8  # the kernel checks it
    row_floats = len(segments) * prepared_floats
    workers = worker_count(device, product_cycles(op, device) / 2)
    tiles = sum(ceil_div(each.spec.out_channels, TILE) for each in resources)
    split = split_work(
        op.geometry.rows,
        tiles,
        workers,
        unit=(rows, 1),
        largest=(min(block_rows, SCRATCH_BYTES // (4 * row_floats * workers)), tiles),
        row_cost=2 if is_int8 else 0.3,
        tile_cost=1,
        keeps_rows=True,
    )
    subnormal = not (is_int8 or portable) and device.handle.vendor == _AMD and device.vector_width >= 8
    arguments = layer_arguments(op, device, buffers) | split.sizes()
    arguments |= {"segment_table": table(segments, "Segment"), "segments": len(segments)}
    arguments |= {"weight": op.weight_group(device, buffers), "channels": op.resource.spec.out_channels}
    slots = 1 if len(resources) == 1 else _MOST_MERGED
    for slot in range(1, slots):  # a slot without a weight has no channels
        index = min(slot, len(resources) - 1)
        arguments[f"weight{slot}"] = op.weight_group(device, buffers, index).renamed(str(slot))
        arguments[f"bias{slot}"] = op.bias_buffer(buffers, index)
        arguments[f"channels{slot}"] = resources[index].spec.out_channels if slot == index else 0
    defines = {
        **{"ROWS": rows, "WEIGHTS": slots, "CODE_BITS": op.resource.bits},
        **{"PORTABLE": portable, "SUBNORMAL": subnormal, "PREPARED_FLOATS": prepared_floats},
        **{"SEGMENT": _SEGMENT, "SEGMENT_FIELDS": f"int {', '.join(_Segment._fields)};"},
    }
    return [
        task_launch(
            ["segments.h", "quant_int8.h" if is_int8 else "quant_float.h", "quant_check.h", "quant_rows.cl"],
            arguments,
            dtype=op.dtype,
            defines=defines,
            tasks=split.tasks,
            workers=workers,
            scratch={"prepared": split.block_rows * row_floats},
        )
    ]


def gather(
    op: Gather[QuantResource], device: Device, buffers: Buffers, *, tasks_a_worker: int
) -> list[Launch]:
    (rows, features), resource = op.result.shape, op.resource
    workers = worker_count(device, op.work)
    is_aligned = op.dtype == "float32" and features % 8 == resource.block_size % 8 == 0
    arguments = {
        "ids": Buffer("int", buffers["ids"]),
        "y": Buffer("io", buffers.result, is_written=True),
        "weight": reader(resource, buffers["table"], "cpu"),
        **{
            "rows": rows,
            "depth": features,
            "group_inputs": features,
            "out_channels": resource.spec.out_channels,
        },
    }
    defines = {"PAST_CACHE": is_aligned and 4 * op.work > _CACHED_BYTES}
    tasks = min(rows, tasks_a_worker * workers)
    return [
        task_launch(["gather.cl"], arguments, dtype=op.dtype, defines=defines, tasks=tasks, workers=workers)
    ]


def gather_candidates(op: Gather[QuantResource], device: Device) -> Iterator[Candidate]:
    return (candidate("gather", gather, tasks_a_worker=count) for count in (4, 1, 16))


def _can_merge(resources: tuple[Any, ...]) -> bool:
    kinds = {
        isinstance(each, QuantResource)
        and each.spec.is_pointwise
        and (each.bits, each.block_size, each.symmetric, each.scale.dtype)
        for each in resources
    }
    return len(resources) <= _MOST_MERGED and len(kinds) == 1 and all(kinds)


def candidates(op: Convolution[QuantResource], device: Device) -> Iterator[Candidate]:
    rows, is_int8 = op.geometry.rows, op.compute_dtype == "int8"

    def family(algorithm: str, *block_rows: int) -> list[Candidate]:
        return [
            candidate(algorithm, in_registers, rounds_input=is_int8, block_rows=each) for each in block_rows
        ]

    few = family("gemv", 1) + family("batched_gemv", _FEW_ROWS)
    many = family("gemm", 64, 32, 128) if is_int8 else family("gemm", 24, 48)
    if len(op.resources) > 1:
        if _can_merge(op.resources) and (rows <= _FEW_ROWS or is_int8):
            yield from few + many if rows <= _FEW_ROWS else many + few
        return
    if suits_depthwise(op):
        yield from depthwise_candidates("direct")
    through_panels = [*direct_candidates("dequant_gemm"), *direct_candidates("direct")]
    if rows <= _FEW_ROWS:
        yield from few + many + through_panels
    else:
        yield from many + through_panels + few if is_int8 else through_panels + many + few

"""CPU plans for quantized weights."""

from collections.abc import Iterator

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.cpu.launch import layer_arguments, task_launch
from mnnjax._ops.cpu.work import SCRATCH_BYTES, product_cycles, split_work, worker_count
from mnnjax._ops.dense.cpu import depthwise_candidates, direct_candidates, suits_depthwise
from mnnjax._ops.gather import Gather
from mnnjax._ops.kernel_source import Buffer
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.quant import cpu_bytes, cpu_integer
from mnnjax._ops.quant.cpu_segments import SEGMENT, can_merge, segmented_weights, segments_of
from mnnjax._ops.quant.levels import are_integers
from mnnjax._ops.quant.readers import reader
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import TILE, ceil_div
from opencl_ffi import Device, Launch

_CACHED_BYTES = 4 << 20  # A larger result of a lookup would not stay in L2 anyway.
_FEW_ROWS = 16  # Above this, dequantizing a panel once costs less than doing so for every four rows.


def in_registers(
    op: Convolution[QuantResource],
    device: Device,
    buffers: Buffers,
    *,
    block_rows: int,
    portable: bool = False,
) -> list[Launch]:
    resources, is_int8 = op.resources, cpu_integer.multiplies_integers(op)
    segments, rows = segments_of(op.resource), 8 if device.vector_width >= 16 else 4
    prepared_floats = (SEGMENT // 4 if is_int8 else SEGMENT) + 8  # the kernel checks it
    row_floats = len(segments) * prepared_floats
    workers = worker_count(device, product_cycles(op, device) / 2)
    tiles = sum(ceil_div(resource.spec.out_channels, TILE) for resource in resources)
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
    # AMD's CPUs multiply subnormals at full speed. Intel's take a hundred cycles.
    subnormal = not (is_int8 or portable) and "amd" in device.features and device.vector_width >= 8
    # AVX2 takes two slow shuffles and a blend to look a float up, where AVX-512 takes one shuffle.
    levels, is_avx2 = op.resource.levels, "x86" in device.features and device.vector_width == 8
    levels_as_bytes = are_integers(levels) and is_avx2 and not portable
    subnormal &= levels is None or levels_as_bytes
    arguments = layer_arguments(op, device, buffers) | split.sizes() | segmented_weights(op, device, buffers)
    group = op.resource._planes.group_words
    defines = {"ROWS": rows, "CODE_BITS": op.resource.bits, "PREPARED_FLOATS": prepared_floats}
    defines |= {"PORTABLE": portable, "SUBNORMAL": subnormal}
    if levels:
        defines |= {
            "LEVELS_AS_BYTES": levels_as_bytes,
            "SLOW_PERMUTES": is_avx2 and "amd" in device.features,
        }
    defines["WHOLE_GROUPS"] = all(
        segment.first_word % group == segment.words % group == 0 for segment in segments
    )
    in_floats = ["quant_avx2.h", "level_avx2.h", "quant_float.h"]
    products = ["integer_sums.h", "quant_int8.h"] if is_int8 else in_floats
    return [
        task_launch(
            [*products, "quant_check.h", "quant_rows.cl"],
            arguments,
            dtype=op.dtype,
            defines=defines,
            tasks=split.tasks,
            workers=workers,
            scratch={"prepared": split.block_rows * row_floats},
        )
    ]


def gather(
    op: Gather[QuantResource], device: Device, buffers: Buffers, *, tasks_per_worker: int
) -> list[Launch]:
    (rows, features), resource = op.result.shape, op.resource
    workers = worker_count(device, op.work)
    is_aligned = op.dtype == "float32" and features % 8 == resource.block_size % 8 == 0
    arguments = {
        "ids": Buffer("int", buffers["ids"]),
        "y": Buffer("io", buffers.result, is_written=True),
        "weight": reader(resource, buffers["table"], "cpu"),
        "rows": rows,
        "depth": features,
        "group_inputs": features,
        "out_channels": resource.spec.out_channels,
    }
    defines = {"PAST_CACHE": is_aligned and 4 * op.work > _CACHED_BYTES}
    tasks = min(rows, tasks_per_worker * workers)
    return [
        task_launch(["gather.cl"], arguments, dtype=op.dtype, defines=defines, tasks=tasks, workers=workers)
    ]


def gather_candidates(op: Gather[QuantResource], device: Device) -> Iterator[Candidate]:
    return (candidate("gather", gather, tasks_per_worker=count) for count in (4, 1, 16))


def candidates(op: Convolution[QuantResource], device: Device) -> Iterator[Candidate]:
    rows, is_int8 = op.geometry.rows, cpu_integer.multiplies_integers(op)

    def family(algorithm: str, *block_rows: int) -> list[Candidate]:
        products = [
            candidate(algorithm, in_registers, rounds_input=is_int8, block_rows=rows) for rows in block_rows
        ]
        return products if is_int8 else [cpu_integer.with_rounding(op, product) for product in products]

    few = family("gemv", 1) + family("batched_gemv", _FEW_ROWS)
    many = family("gemm", 64, 32, 128) if is_int8 else family("gemm", 24, 48)
    many = cpu_integer.candidates(op, device, "gemm") + many
    by_rows = cpu_bytes.row_candidates(op, device)
    many = by_rows + many if cpu_bytes.prefers_rows(op, device) else many + by_rows
    if len(op.resources) > 1:
        if can_merge(op.resources) and (rows <= _FEW_ROWS or is_int8):
            yield from few + many if rows <= _FEW_ROWS else many + few
        return
    in_floats = depthwise_candidates("direct") if suits_depthwise(op) else []
    in_floats += [*direct_candidates("dequant_gemm"), *direct_candidates("direct")]
    in_floats = [cpu_integer.with_rounding(op, product) for product in in_floats]
    many += cpu_integer.candidates(op, device, "direct")
    others = many + in_floats if is_int8 and cpu_integer.pays(op, device) else in_floats + many
    yield from few + others if rows <= _FEW_ROWS and not suits_depthwise(op) else others + few

"""GPU plans for quantized weights: products, k x k convolution and gather."""

from collections.abc import Callable, Iterator

from mnnjax._ops.gpu import arguments, product
from mnnjax._ops.launching import INPUT, Candidate, candidate, plan_of
from mnnjax._ops.problem import Problem
from mnnjax._ops.quant import gpu_gemv, gpu_tensor
from mnnjax._ops.resource import ceil_div, round_up
from opencl_ffi import Device, Plan, Result, Scratch

_MOST_GEMV_ROWS = 24  # beyond this, a tiled product is the better guess
_FEWEST_DEQUANTIZING_ROWS = 256


def dequant_gemm(problem: Problem, device: Device, tile: product.Tile, slabs: int, image: bool) -> Plan:
    """The float weight is scratch, so it costs the memory of one layer and not of all."""
    spec, weight = problem.resource.spec, arguments.resource_weight(problem, image)
    quads = ceil_div(spec.out_channels, 4)
    matrix, built = Scratch(16 * spec.depth * quads), arguments.build("dequantize.cl", problem.dtype, weight)
    return plan_of(
        problem,
        arguments.elementwise(built, "dequantize", spec.depth * quads, device, *weight.args, matrix, quads),
        *product.convolution(problem, device, arguments.matrix_weight(matrix, 4 * quads), tile, slabs),
    )


def gather(problem: Problem, device: Device, image: bool) -> Plan:
    weight, (rows, features) = arguments.resource_weight(problem, image), problem.result_shape
    built = arguments.build("dequantize.cl", problem.dtype, weight)
    args = (INPUT, *weight.args, Result(), rows, problem.resource.spec.out_channels)
    return plan_of(problem, arguments.elementwise(built, "gather", rows * features, device, *args))


def _tiled(problem: Problem, device: Device, algorithm: str, planner: Callable[..., Plan]) -> list[Candidate]:
    image = arguments.storages(problem, device)[0]  # these spend little of their time on reading it
    return [
        candidate(algorithm, planner, reads_halves=True, tile=tile, slabs=slabs, image=image)
        for tile, slabs in product.tiles_for(problem, device)
    ]


def _product_candidates(problem: Problem, device: Device) -> Iterator[Candidate]:
    """Families that cannot win at this number of rows come last, with one candidate each."""
    spec, rows = problem.resource.spec, problem.geometry.rows
    yield from gpu_tensor.candidates(problem, device)
    batched = gpu_gemv.candidates(problem, device, "batched_gemv")
    fused = _tiled(problem, device, "gemm", product.tiled)
    dequantizing = _tiled(problem, device, "dequant_gemm", dequant_gemm)
    has_room = 4 * spec.depth * round_up(spec.out_channels, 4) <= min(
        device.max_allocation, device.memory // 8
    )
    if rows == 1:
        yield from gpu_gemv.candidates(problem, device, "gemv") + batched[:1] + fused[:1] + dequantizing[:1]
    elif rows <= _MOST_GEMV_ROWS:
        yield from batched + fused + dequantizing[:1]
    elif rows >= _FEWEST_DEQUANTIZING_ROWS and has_room:
        yield from dequantizing + fused + batched[:1]
    else:
        yield from fused + dequantizing + batched[:1]
    yield from _tiled(problem, device, "direct", product.tiled)[:1]


def candidates(problem: Problem, device: Device) -> Iterator[Candidate]:
    if len(problem.resources) > 1:
        return
    if problem.is_gather:
        for image in arguments.storages(problem, device):
            yield candidate("gather", gather, reads_halves=True, image=image)
    elif problem.resource.spec.is_pointwise:
        yield from _product_candidates(problem, device)
    else:
        yield from _tiled(problem, device, "direct", product.tiled)

"""GPU plans for quantized weights: products, k x k convolution and gather."""

from collections.abc import Callable, Iterator

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.gather import Gather
from mnnjax._ops.gpu import launch, product
from mnnjax._ops.gpu.merged import can_merge
from mnnjax._ops.kernel_source import Buffer
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.quant import gpu_gemv, gpu_tensor
from mnnjax._ops.quant.readers import reader
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import ceil_div, round_up
from opencl_ffi import Device, Launch, Scratch

_MOST_GEMV_ROWS = 24  # beyond this, a tiled product is the better guess
_FEWEST_DEQUANTIZING_ROWS = 256


def dequant_gemm(
    op: Convolution[QuantResource],
    device: Device,
    buffers: Buffers,
    tile: product.Tile,
    splits: int,
    image: bool,
) -> list[Launch]:
    """The float weight is scratch, so it costs the memory of one layer and not of all."""
    depth, quads = op.resource.spec.depth, ceil_div(op.out_channels, 4)
    matrix = Scratch(16 * depth * quads)
    arguments = {
        "weight": op.weight_group(device, buffers, image=image),
        "matrix": Buffer("float4", matrix, is_written=True),
        "quads": quads,
    }
    return [
        launch.kernel(["dequantize.cl"], arguments).elementwise(depth * quads, device),
        *product.convolution(op, device, buffers, launch.matrix_weight(matrix, 4 * quads), tile, splits),
    ]


def gather(op: Gather[QuantResource], device: Device, buffers: Buffers, image: bool) -> list[Launch]:
    arguments = {
        "ids": Buffer("int", buffers["ids"]),
        "weight": reader(op.resource, buffers["table"], "gpu", image),
        "y": Buffer("io", buffers.result, is_written=True),
        "rows": op.result.shape[0],
        "channels": op.resource.spec.out_channels,
    }
    return [launch.kernel(["gather.cl"], arguments, dtype=op.dtype).elementwise(op.result.size, device)]


def gather_candidates(op: Gather[QuantResource], device: Device) -> Iterator[Candidate]:
    return (candidate("gather", gather, image=image) for image in launch.storages(op.resource, device))


def _tiled(
    op: Convolution[QuantResource], device: Device, algorithm: str, planner: Callable[..., list[Launch]]
) -> list[Candidate]:
    # These spend little of their time on reading the weight. Merged ones are no images.
    image = len(op.resources) == 1 and launch.storages(op.resource, device)[0]
    return [
        candidate(algorithm, planner, tile=tile, splits=splits, image=image)
        for tile, splits in product.tiles_for(op, device)
    ]


def _product_candidates(op: Convolution[QuantResource], device: Device) -> Iterator[Candidate]:
    """Families that cannot win at this number of rows come last, with one candidate each."""
    spec, rows = op.resource.spec, op.geometry.rows
    yield from gpu_tensor.candidates(op, device)
    batched = gpu_gemv.candidates(op, device, "batched_gemv")
    fused = _tiled(op, device, "gemm", product.tiled)
    dequantizing = _tiled(op, device, "dequant_gemm", dequant_gemm)
    has_room = 4 * spec.depth * round_up(spec.out_channels, 4) <= min(
        device.max_allocation, device.memory // 8
    )
    if rows == 1:
        yield from gpu_gemv.candidates(op, device, "gemv") + batched[:1] + fused[:1] + dequantizing[:1]
    elif rows <= _MOST_GEMV_ROWS:
        yield from batched + fused + dequantizing[:1]
    elif rows >= _FEWEST_DEQUANTIZING_ROWS and has_room:
        yield from dequantizing + fused + batched[:1]
    else:
        yield from fused + dequantizing + batched[:1]
    yield from _tiled(op, device, "direct", product.tiled)[:1]


def _merged_candidates(op: Convolution[QuantResource], device: Device) -> Iterator[Candidate]:
    if can_merge(op, lambda x: (x.bits, x.storage_bits, x.block_size, x.symmetric, x.scale.dtype)):
        yield from gpu_tensor.candidates(op, device)
        if op.geometry.rows <= _MOST_GEMV_ROWS:
            yield from gpu_gemv.candidates(op, device, "gemv" if op.geometry.rows == 1 else "batched_gemv")
        elif op.geometry.rows < _FEWEST_DEQUANTIZING_ROWS:
            yield from _tiled(op, device, "gemm", product.tiled)


def candidates(op: Convolution[QuantResource], device: Device) -> Iterator[Candidate]:
    if len(op.resources) > 1:
        yield from _merged_candidates(op, device)
    elif op.resource.spec.is_pointwise:
        yield from _product_candidates(op, device)
    else:
        yield from _tiled(op, device, "direct", product.tiled)

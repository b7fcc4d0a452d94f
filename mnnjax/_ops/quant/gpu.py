"""GPU plans for quantized weights: products, k x k convolution and gather."""

import functools
from collections.abc import Callable, Iterator

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.gather import Gather
from mnnjax._ops.gpu import estimates, launch, product, tensor_cores
from mnnjax._ops.gpu.merged import can_merge
from mnnjax._ops.kernel_source import Buffer
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.quant import gpu_gemv, gpu_rounded, gpu_staged, gpu_tensor
from mnnjax._ops.quant.readers import reader, scale_defines
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import TILE, ceil_div, round_up
from mnnjax._ops.unpacking import Unpacking
from opencl_ffi import Device, Launch, Scratch

_MOST_GEMV_ROWS = 24  # beyond this, a tiled product is the better guess
_FEWEST_DEQUANTIZING_ROWS = 256
_MOST_ROUNDING_PLANS = 12  # for the tuner to try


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


def unpack(op: Unpacking[QuantResource], device: Device, buffers: Buffers) -> list[Launch]:
    spec, steps = op.resource.spec, 16 // op.result.dtype.itemsize
    arguments = {
        "weight": reader(op.resource, buffers["weight"], "gpu"),
        "matrix": Buffer("io", buffers.result, is_written=True),
        "channels": spec.out_channels,
        "depth": spec.depth,
    }
    defines = scale_defines(op.resource) | {"STEPS": steps}
    build: Callable[..., launch.Kernel] = launch.kernel
    if "tensor_cores" in device.features:
        build = functools.partial(tensor_cores.kernel, operand_type=op.dtype)
    kernel = build(["quant_unpack.cl"], arguments, dtype=op.dtype, defines=defines)
    return [kernel.elementwise(round_up(spec.out_channels, TILE) // 4 * (spec.depth // steps), device)]


def _tiled(
    op: Convolution[QuantResource], device: Device, algorithm: str, planner: Callable[..., list[Launch]]
) -> list[Candidate]:
    # These spend little of their time on reading the weight. Merged ones are no images.
    image = len(op.resources) == 1 and launch.storages(op.resource, device)[0]
    return [
        candidate(algorithm, planner, tile=tile, splits=splits, image=image)
        for tile, splits in product.tiles_for(op, device)
    ]


def _exact_seconds(op: Convolution[QuantResource], device: Device) -> float:
    """Estimates the plans that `_rounding_plans` does not list. Picoseconds are per weight and unit."""
    rows = op.geometry.rows
    if rows == 1:
        picoseconds = 25.0
    elif gpu_tensor.applies(op, device):
        picoseconds = max(65, 1.8 * round_up(rows, 32))
    else:
        picoseconds = min(26 * round_up(rows, 4), 13 * round_up(rows, 64))
    return estimates.LAUNCH_SECONDS + op.work / rows * picoseconds * 1e-12 / device.compute_units


@functools.lru_cache(maxsize=256)  # The layers of a model ask alike.
def _rounding_plans(op: Convolution[QuantResource], device: Device) -> dict[Candidate, float]:
    """Gives the plans that `may_round` allows and that are worth it, with their estimated seconds."""
    # A small layer gains little from TF32, so it stays exact.
    longest = _exact_seconds(op, device) * (0.75 if op.dtype == "float32" else 1.25)
    many_rows = {
        plan: seconds for plan, seconds in gpu_rounded.plans(op, device).items() if seconds < longest
    }
    return gpu_staged.plans(op, device) | many_rows


def cuda_seconds(op: Convolution[QuantResource], device: Device) -> float:
    """The plans' estimates are of single launches. In a whole model, the GPU's power limit caps the rate."""
    sustained_rate = 1.0e12 if op.dtype == "float32" else 1.8e12  # multiply-adds of one compute unit
    quickest = min([_exact_seconds(op, device), *_rounding_plans(op, device).values()])
    return max(quickest, op.work / (sustained_rate * device.compute_units))


def _tensor_candidates(op: Convolution[QuantResource], device: Device) -> Iterator[Candidate]:
    found = _rounding_plans(op, device)
    quickest = sorted(found, key=found.__getitem__)[:_MOST_ROUNDING_PLANS]
    return iter(dict.fromkeys([*quickest, *gpu_tensor.candidates(op, device)]))


def _product_candidates(op: Convolution[QuantResource], device: Device) -> Iterator[Candidate]:
    """Families that cannot win at this number of rows come last, with one candidate each."""
    spec, rows = op.resource.spec, op.geometry.rows
    yield from _tensor_candidates(op, device)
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
    if can_merge(op, lambda x: (x.bits, x.storage_bits, x.block_size, x.symmetric, x.levels, x.scale.dtype)):
        yield from _tensor_candidates(op, device)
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

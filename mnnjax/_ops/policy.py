"""Decides every "auto" from a `Target`. Nothing here asks the machine itself."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mnnjax._ops.convolution.op import Convolution, convolution_operands
from mnnjax._ops.gpu import estimates
from mnnjax._ops.op import Op, nbytes
from mnnjax._ops.resource import Resource
from mnnjax._ops.target import CPU_RATES, GPU_RATES, Crossovers, Route, Target
from mnnjax._ops.weight_format import format_of
from opencl_ffi import Device, DeviceError

# A call of a GPU with its own memory. The bus's rate is that of pageable memory and an H100.
_CALL_SECONDS, _BUS_BYTES_PER_SECOND = 100e-6, 3e9
_LAUNCH_SECONDS = 15e-6  # of an op's kernels and those beside it, inside a region
_HOST_SLOWDOWN = 2  # of ops in a model, whose caches are cold and whose threads wait for each other
# The reference on a CPU.
_XLA_MULTIPLY_ADDS_PER_SECOND, _XLA_UNPACKED_BYTES_PER_SECOND = 40e9, 0.3e9
# A plain array is reordered on every call, which pays once this many output pixels share it.
_FEWEST_PIXELS = 128


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where one op runs, and why."""

    device: Device | None  # None for the reference
    is_automatic: bool
    reason: str = dataclasses.field(compare=False)
    is_open: bool = False  # whether "auto" has yet to choose, should the op run by itself


# Estimates


def _transfer_seconds(size: int) -> float:
    return _CALL_SECONDS + size / _BUS_BYTES_PER_SECOND


def _kernel_seconds(op: Op, size: int, device: Device) -> float:
    """The longer of computing `op` and of reading `size` bytes."""
    rates, lanes = (CPU_RATES, device.vector_width) if device.shares_memory else (GPU_RATES, 1)
    computing = op.work * op.density / (device.compute_units * lanes * rates.multiply_adds)
    return max(computing, size / min(device.compute_units * rates.bytes, rates.most_bytes))


def seconds(op: Op, device: Device | None) -> float:
    """Estimates one call from host to host, with the weights in place. No device means the reference."""
    if device is None:
        reading = op.weight_bytes / (_XLA_UNPACKED_BYTES_PER_SECOND if op.unpacks else CPU_RATES.bytes)
        return op.work / _XLA_MULTIPLY_ADDS_PER_SECOND + reading
    if device.shares_memory:
        return _kernel_seconds(op, op.weight_bytes + op.activation_bytes, device)
    return _transfer_seconds(op.activation_bytes) + _kernel_seconds(op, op.weight_bytes, device)


# One op


def usable_device(op: Op, target: Target) -> Device:
    """Gives the target's device, or raises `DeviceError` with the reason why it cannot run `op`."""
    if any(jax.export.is_symbolic_dim(size) for leaf in op.types.leaves for size in leaf.shape):
        raise DeviceError('The kernels need sizes that are known. To export, pass backend="reference".')
    op.check_kernel_limits()
    if target.device is None:
        raise DeviceError(target.why_no_device)
    return target.device


def _smallest_offload(op: Op, device: Device, target: Target) -> int:
    """The multiply-adds that the reference does in the time that a launch takes."""
    if target.route is Route.CUDA:  # The reference takes launches too.
        return 0
    if not device.shares_memory:
        return 1 << 19
    return 1 << 8 if op.unpacks and target.has_handler else 1 << 13


def place(op: Op, target: Target) -> Placement:
    """Chooses between the kernels and the reference for an op that runs by itself."""

    def reference(reason: str) -> Placement:
        return Placement(None, True, reason)

    if target.route is Route.ACCELERATOR:
        return reference(target.route.value if target.device else target.why_no_device)
    try:
        device = usable_device(op, target)
    except DeviceError as error:
        return reference(str(error))
    reason = "the kernels are faster than XLA at this size"
    if target.route is Route.CUDA:
        if op.algorithm == "auto" and op.suits_cuda_libraries(target):
            return reference("NVIDIA's libraries, which XLA calls, are faster at this size")
        reason += ", and run inside JAX's own program"
    may_move = target.route is Route.GPU and not target.is_chosen
    if may_move and seconds(op, target.alternative) < seconds(op, device):
        reason = f"{op.activation_bytes:,} bytes would cross the bus to {device}, so the CPU is faster"
        if target.alternative is None:
            return reference(reason)
        device = target.alternative
    if op.algorithm == "auto" and op.work < _smallest_offload(op, device, target):
        return reference(f"XLA does {op.work} multiply-adds sooner than a kernel can be launched")
    activations = [op.result, *(op.types.leaves[at] for at in op.batch_positions())]
    in_float32 = [4 * activation.size for activation in activations]  # They may pass through that type.
    if max(*in_float32, *map(nbytes, op.types.leaves)) > device.max_allocation:
        return reference(f"an operand or the result is larger than the largest buffer of {device}")
    return Placement(device, True, reason)


# A model's graph


def may_round(target: Target, dtype: jnp.dtype, precision: Any) -> bool:
    """Whether the kernels may round as a model's own product of this type and `precision` would.

    On CUDA, that multiplies a weight of 16 bits, or rounds float32 to TF32 unless the model asks for more.
    """
    if target.route is not Route.CUDA:
        return False
    asked = precision if isinstance(precision, tuple) else (precision,)
    allows_tf32 = all(level in (None, jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH) for level in asked)
    return dtype.itemsize == 2 or allows_tf32


def _unpacking_seconds(op: Convolution[Resource], device: Device, limits: Crossovers) -> float:
    """Estimates unpacking a matrix, XLA's product with it, and a pass for the epilogue."""
    matrix_bytes, result_bytes = op.work / op.geometry.rows * op.result.dtype.itemsize, nbytes(op.result)
    unpacking = estimates.reading_seconds(op.weight_bytes + matrix_bytes, device)
    rate = limits.unit_tf32_multiply_adds if op.dtype == "float32" else limits.unit_multiply_adds
    if not op.may_round:
        rate = limits.unit_exact_multiply_adds
    # Multiplying and reading overlap, but not wholly where they take about as long.
    product = math.hypot(
        op.work / (rate * device.compute_units), estimates.reading_seconds(matrix_bytes, device)
    )
    slowdown = 1 if op.format.can_unpack(op.resource) else 3  # XLA unpacks in several passes.
    return (
        5 * estimates.LAUNCH_SECONDS
        + slowdown * unpacking
        + product
        + estimates.reading_seconds(result_bytes, device)
    )


def why_unpack(
    target: Target, resource: Resource, rows: int, dtype: jnp.dtype, *, is_matrix: bool, precision: Any
) -> str | None:
    """Why a product of `rows` rows or pixels is better left to XLA on the unpacked weight, or None.

    A matrix whose format can estimate its kernels goes by cost. Other layers go by the target's crossovers.
    """
    weight_format, spec, limits = format_of(resource), resource.spec, target.crossovers
    reason = "XLA's product on tensor cores is faster at this many rows"
    if target.jax_platform != "gpu":
        return None
    if is_matrix and target.device and rows:
        x = jax.ShapeDtypeStruct((rows, 1, 1, spec.in_channels), dtype)
        one = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape[len(resource.stack_shape) :], leaf.dtype), resource
        )
        rounds = may_round(target, dtype, precision)
        op: Convolution[Resource] = Convolution.of(convolution_operands(x, [one]), may_round=rounds)
        if (on_kernels := weight_format.cuda_seconds(op, target.device)) is not None:
            return reason if _unpacking_seconds(op, target.device, limits) < on_kernels else None
    density = weight_format.density(resource)
    if density < (limits.even_density if spec.group_inputs < limits.fewest_inputs else limits.least_density):
        return None
    has_tensor_kernels = weight_format.is_quantized and dtype.itemsize == 2 and spec.is_pointwise
    fewest_rows = limits.unpacking_rows_against_codes if has_tensor_kernels else limits.unpacking_rows
    dense_rows = rows * min(1, density / limits.even_density)  # that would cost the kernels as much
    is_short = dense_rows < fewest_rows or dense_rows * spec.depth * spec.out_channels < limits.unpacking_work
    return None if is_short else reason


def unpacks_by_kernel(target: Target) -> bool:
    """Whether a weight that XLA needs whole is unpacked by a kernel, if its format has one."""
    return target.jax_platform == "gpu" and target.device is not None


def takes_plain_convolution(target: Target, groups: int, pixels: int) -> bool:
    """Whether the kernels take a convolution whose weight is a plain array.

    XLA's grouped convolutions on a CPU are so slow that they always do. On an accelerator, XLA's are good.
    """
    is_faster = groups > 1 or jax.export.is_symbolic_dim(pixels) or pixels >= _FEWEST_PIXELS
    return is_faster and target.route in (Route.SHARED, Route.GPU)


def takes_attention(target: Target, suits_tensor_cores: bool) -> bool:
    """Whether attention that a model spells out is replaced by the op."""
    return target.jax_platform == "cpu" or (target.route is Route.CUDA and suits_tensor_cores)


def takes_bytes(target: Target, resource: Resource, sizes: Sequence[Any]) -> bool:
    """Whether a layer with these sizes reads an input on a grid as bytes. Elsewhere it reads equal floats."""
    are_known = not any(map(jax.export.is_symbolic_dim, sizes)) and 0 not in sizes
    is_cpu = target.route is Route.SHARED and target.device is not None and not target.device.is_gpu
    return is_cpu and are_known and format_of(resource).multiplies_bytes(resource)


def gains_from_seven_bits(target: Target) -> bool:
    """Whether weights are better held to 7 bits, since AVX2's sums of two products saturate on whole bytes.

    VNNI has no such limit. But a model that is compressed beside it may be run without it, and ONNX Runtime
    uses it only for the signed codes that are safe in a file for any x86.
    """
    return target.route is Route.SHARED and target.device is not None and "x86" in target.device.features


def rounds_rows_in_op(target: Target) -> bool:
    """Whether ops round the rows that a resource asks for. If XLA does, any product may follow."""
    return target.jax_platform == "cpu"


def joins_depthwise(target: Target) -> bool:
    """Whether a convolution and the depthwise layer after it may run as one op."""
    return target.route is Route.SHARED


def merges_integers(target: Target, rows: int) -> bool:
    """Whether integer products of one input run as one op.

    With many rows on a CPU, slicing the result apart takes longer than rounding the input again does.
    """
    return target.route is not Route.SHARED or rows <= 64


def restates_pooling(target: Target) -> bool:
    """Whether max pooling becomes maxima of slices, which XLA vectorises on a CPU."""
    return target.jax_platform == "cpu"


def gathers_small_steps(target: Target) -> bool:
    """Whether small steps are compiled as one kernel, which spares XLA's threads on a CPU."""
    return target.jax_platform == "cpu"


def merged_gate_rows(target: Target) -> int:
    """The most rows at which two gated products run as one launch, and leave the gating to XLA."""
    return target.crossovers.merged_gate_rows if target.jax_platform == "gpu" else 1


def stages_whole_model(target: Target) -> bool:
    """Whether the steps between ops run in our kernels: in regions, to spare the bus, or as prologues."""
    return target.route in (Route.GPU, Route.CUDA)


def why_no_region(target: Target, ops: Sequence[tuple[Op, int]], crossing_bytes: int) -> str | None:
    """Why ops, each with the times that it runs, are better run one by one than as a region, or None."""
    if target.is_chosen or target.device is None:
        return None
    on_host = _HOST_SLOWDOWN * sum(times * seconds(op, target.alternative) for op, times in ops)
    on_device = _transfer_seconds(crossing_bytes) + sum(
        times * (_LAUNCH_SECONDS + _kernel_seconds(op, op.weight_bytes + op.activation_bytes, target.device))
        for op, times in ops
    )
    return None if on_device < on_host else "the CPU is faster"

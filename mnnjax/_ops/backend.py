"""Chooses where an op runs, and says why."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, get_args

import jax

import opencl_ffi
from mnnjax._ops.op import Op, nbytes
from opencl_ffi import Device, DeviceError, native
from opencl_ffi.device import host_device, is_chosen, why_not_in_xla

Backend = Literal["auto", "reference", "opencl"]

# Rough rates, to tell a clear loss from a clear gain. The bus's are of pageable memory and an H100.
_CALL_SECONDS, _BUS_BYTES_A_SECOND = 100e-6, 3e9
_GPU_UNIT_WORK, _GPU_UNIT_BYTES = 30e9, 10e9  # a second, of one compute unit
_CORE_LANE_WORK, _CORE_BYTES, _MOST_HOST_BYTES = 3e9, 10e9, 60e9  # likewise, of one SIMD lane or one core
_XLA_WORK, _XLA_UNPACKED_BYTES = 40e9, 0.3e9  # a second, of the reference

_is_left_open = contextvars.ContextVar("is_left_open", default=False)


@dataclasses.dataclass(frozen=True)
class Route:
    """Where a call runs."""

    device: Device | None  # None for the reference
    is_automatic: bool
    reason: str = dataclasses.field(compare=False)
    is_open: bool = False  # whether "auto" has yet to choose, should the op run by itself


def check_backend(op: str, backend: Any) -> None:
    if backend not in get_args(Backend):
        raise ValueError(f'{op}: backend={backend!r} must be "auto", "reference" or "opencl".')


def _is_symbolic(op: Op) -> bool:
    return any(jax.export.is_symbolic_dim(size) for leaf in op.types.leaves for size in leaf.shape)


def _usable_device(op: Op) -> Device:
    if _is_symbolic(op):
        raise DeviceError('The kernels need sizes that are known. To export, pass backend="reference".')
    op.check_kernel_limits()
    return opencl_ffi.current_device()


def _smallest_offload(op: Op, device: Device) -> int:
    """The multiply-adds that the reference does in the time that a launch takes."""
    if device.runs_in_xla:  # where the reference takes launches too
        return 0
    if not device.shares_memory:
        return 1 << 19
    return 1 << 8 if op.unpacks and native.is_available() else 1 << 13


def seconds(op: Op, device: Device | None) -> float:
    """An estimate of one call from host to host, with the weights in place."""
    if device is None:
        return op.work / _XLA_WORK + op.weight_bytes / (_XLA_UNPACKED_BYTES if op.unpacks else _CORE_BYTES)
    work, units = op.work * op.density, device.compute_units
    if device.shares_memory:
        bandwidth = min(units * _CORE_BYTES, _MOST_HOST_BYTES)
        return max(
            work / (units * device.vector_width * _CORE_LANE_WORK),
            (op.weight_bytes + op.activation_bytes) / bandwidth,
        )
    return transfer_seconds(op.activation_bytes) + gpu_seconds(work, op.weight_bytes, device)


def transfer_seconds(nbytes: int) -> float:
    return _CALL_SECONDS + nbytes / _BUS_BYTES_A_SECOND


def gpu_seconds(work: float, nbytes: int, device: Device) -> float:
    return max(work / _GPU_UNIT_WORK, nbytes / _GPU_UNIT_BYTES) / device.compute_units


def _automatic(op: Op) -> tuple[Device | None, str]:
    if jax.default_backend() != "cpu" and (fault := why_not_in_xla()):
        return None, fault
    try:
        device = _usable_device(op)
    except DeviceError as error:
        return None, str(error)
    reason = "the kernels are faster than XLA at this size"
    if device.runs_in_xla:
        if op.algorithm == "auto" and op.suits_cuda_libraries:
            return None, "NVIDIA's libraries, which XLA calls, are faster at this size"
        reason += ", and run inside JAX's own program"
    elif device.is_gpu and not device.shares_memory and not is_chosen():
        host = host_device()
        if seconds(op, host) < seconds(op, device):
            reason = f"{op.activation_bytes:,} bytes would cross the bus to {device}, so the CPU is faster"
            if host is None:
                return None, reason
            device = host
    if op.algorithm == "auto" and op.work < _smallest_offload(op, device):
        return None, f"XLA does {op.work} multiply-adds sooner than a kernel can be launched"
    # These may pass through float32.
    activations = [op.result, *(op.types.leaves[at] for at in op.batch_positions())]
    if max(*(4 * each.size for each in activations), *map(nbytes, op.types.leaves)) > device.max_allocation:
        return None, f"an operand or the result is larger than the largest buffer of {device}"
    return device, reason


@contextlib.contextmanager
def left_open() -> Iterator[None]:
    """While tracing ops that a caller may run together, "auto" takes the current device for now."""
    token = _is_left_open.set(True)
    try:
        yield
    finally:
        _is_left_open.reset(token)


def choose(op: Op, backend: str) -> Route:
    if backend == "auto" and _is_left_open.get():
        with contextlib.suppress(DeviceError):
            return Route(_usable_device(op), True, "it may run in one call with its neighbours", is_open=True)
    if backend == "auto":
        device, reason = _automatic(op)
        return Route(device, True, reason)
    return Route(
        _usable_device(op) if backend == "opencl" else None, False, f'backend="{backend}" was asked for'
    )

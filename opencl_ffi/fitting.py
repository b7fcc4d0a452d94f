"""Checks a plan against its operands, and fits it to the limits of a device and of its built kernels."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from opencl_ffi.device import Device
from opencl_ffi.errors import DeviceError
from opencl_ffi.plan import (
    Argument,
    Derived,
    Image,
    Launch,
    Loop,
    Operand,
    OperandSpec,
    Part,
    Plan,
    Program,
    Result,
    arguments_of,
)
from opencl_ffi.queue import queue_for


def _operand_sizes(plan: Plan, operands: Sequence[OperandSpec]) -> list[int]:
    """Lists the buffers' sizes. An operand that is read in parts, such as a stack, needs no whole one."""
    uses = collections.Counter(arg for arg in plan.arguments() if isinstance(arg, Operand))
    parts = collections.Counter(arg.whole for arg in plan.arguments() if isinstance(arg, Part))
    images = [arg for arg in plan.arguments() if isinstance(arg, Image)]
    in_parts = {*parts, *(Operand(image.index) for image in images)}
    whole = [
        spec.nbytes
        for index, spec in enumerate(operands)
        if Operand(index) not in in_parts or uses[Operand(index)] > parts[Operand(index)]
    ]
    return whole + [16 * image.width * image.height for image in images]


def _check_buffers(device: Device, plan: Plan, operands: Sequence[OperandSpec]) -> None:
    for argument in plan.arguments():
        if isinstance(argument, Operand | Image) and not 0 <= argument.index < len(operands):
            raise ValueError(f"call: the plan uses {argument}, but there are {len(operands)} operands.")
        if not isinstance(argument, Argument):
            raise ValueError(
                f"call: the argument {argument!r} has no OpenCL type. Pass a NumPy scalar, such as np.int32."
            )
    sizes = [*plan.result_sizes, *_operand_sizes(plan, operands), *plan.scratch_sizes().values()]
    sizes += [argument.nbytes for argument in plan.arguments() if isinstance(argument, Derived | Part)]
    if min(sizes) == 0:
        raise ValueError("call: an operand or the result is empty, which OpenCL does not allow.")
    if max(sizes) > device.max_allocation:
        raise DeviceError(
            f"A buffer of {max(sizes):,} bytes is needed, but {device} allocates at most "
            f"{device.max_allocation:,} at once. Use a smaller batch, or split the weight."
        )


def _shrunk(local_size: tuple[int, ...], limit: int) -> tuple[int, ...]:
    """Takes the largest divisor that fits on each axis in turn, so that the group still divides the grid."""
    sizes: list[int] = []
    for size in local_size:
        room = min(size, limit // math.prod(sizes))
        sizes.append(next(divisor for divisor in range(room, 0, -1) if size % divisor == 0))
    return tuple(sizes)


def _fitted_group(device: Device, launch: Launch) -> tuple[int, ...]:
    items, limit = math.prod(launch.local_size), device.max_group_size
    # XLA alone builds an edited program that it runs, which may take more local memory than OpenCL allows.
    is_built_here = not device.is_builtin and not (device.runs_in_xla and launch.program.edits)
    if is_built_here and items > 1 and (items <= limit or launch.independent):  # one item always fits
        limit = min(limit, queue_for(device.handle).largest_group(launch))
    if items > limit and not launch.independent:
        raise DeviceError(
            f"Kernel {launch.kernel!r} has work-groups of {launch.local_size}, but {device} allows it "
            f"at most {limit} items a group."
        )
    if any(size % group for size, group in zip(launch.global_size, launch.local_size, strict=True)):
        raise ValueError(
            f"call: local_size={launch.local_size} must divide global_size={launch.global_size}."
        )
    return _shrunk(launch.local_size, limit)


def can_build(device: Device, program: Program) -> bool:
    """Whether the device's compiler takes `program`."""
    try:
        queue_for(device.handle).build(program)
    except DeviceError:
        return False
    return True


def fitted_launches(device: Device, launches: Sequence[Any]) -> tuple[Any, ...]:
    """Shrinks the work-groups that are too large, where a launch allows it. This builds the programs."""

    def inside(holder: Any) -> Any:
        return dataclasses.replace(holder, launches=fitted_launches(device, holder.launches))

    return tuple(
        inside(launch)
        if isinstance(launch, Loop)
        else dataclasses.replace(
            launch,
            local_size=_fitted_group(device, launch),
            args=tuple(inside(arg) if isinstance(arg, Derived) else arg for arg in launch.args),
        )
        for launch in launches
    )


def fitted(device: Device, plan: Plan, operands: Sequence[OperandSpec]) -> Plan:
    """Returns `plan` with work-groups that fit the device, or raises if it cannot run there."""
    if not any(isinstance(arg, Result) for arg in arguments_of(plan.launches, False)):
        raise ValueError("call: no launch of the plan takes Result(), so nothing would write it.")
    _check_buffers(device, plan, operands)
    return dataclasses.replace(plan, launches=fitted_launches(device, plan.launches))

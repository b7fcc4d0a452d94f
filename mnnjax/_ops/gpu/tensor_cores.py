"""Builds the kernels that use NVIDIA's tensor cores, through the inline PTX of kernels/gpu/ptx.h."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from mnnjax._ops.gpu import launch
from mnnjax._ops.op import FLOAT_TYPES
from mnnjax._ops.resource import ceil_div
from opencl_ffi import Device

_TO_SM_90A = ((b".target sm_90,", b".target sm_90a,"), (b"//sm_90a ", b""))
_LARGE_LOCAL_BYTES = 227 << 10
_PROLOGUE_LOCAL_BYTES = 9 << 10  # for two reductions of 512 items, and for aligning what follows them


def has_large_local_memory(device: Device) -> bool:
    """OpenCL would refuse more than 48 kB, so only a kernel inside XLA's program can have it."""
    return "warpgroups" in device.features and device.runs_in_xla


def local_bytes(device: Device) -> int:
    """The most that LOCAL_MEMORY may declare."""
    whole = _LARGE_LOCAL_BYTES if has_large_local_memory(device) else device.local_memory
    return whole - _PROLOGUE_LOCAL_BYTES


def _edits(for_sm_90a: bool, registers: int | None) -> tuple[tuple[bytes, bytes], ...]:
    sets_registers = ((b".reqntid", b".maxnreg %d\n.reqntid" % registers),) if registers else ()
    return (*(_TO_SM_90A if for_sm_90a else ()), *sets_registers)


def kernel(
    files: Sequence[str],
    arguments: Mapping[str, Any],
    *,
    operand_type: str,
    defines: Mapping[str, Any],
    for_sm_90a: bool = False,
    registers: int | None = None,
    **options: Any,
) -> launch.Kernel:
    """As `launch.kernel`.

    Args:
        operand_type: What the tensor cores multiply, where float32 means TF32.
        registers: Those of an item. Left to itself, the compiler puts off loads in order to take fewer.
    """
    defines = {**defines, "OPERAND_TYPE": FLOAT_TYPES.index(operand_type), "FOR_SM_90A": for_sm_90a}
    built = launch.kernel(["ptx.h", "pairs.h", *files], arguments, defines=defines, **options)
    return built._replace(program=dataclasses.replace(built.program, edits=_edits(for_sm_90a, registers)))


def registers_for(warps: int) -> int:
    """The registers of an item, if a compute unit runs this many warps. Each quarter of it has 16,384."""
    return min(255, 512 // ceil_div(warps, 4) // 8 * 8)

"""Picks the kernels for an op on a device, and turns them into a call of `opencl_ffi`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import opencl_ffi
from mnnjax._ops import winners
from mnnjax._ops.op import LAYER, Buffers, Candidate, Op, Operands
from opencl_ffi import Device, DeviceError, Operand, Plan, Result


@functools.lru_cache(maxsize=4096)
def select(op: Op, device: Device) -> tuple[Candidate | None, bool]:
    """The candidate to run, and whether the user's tuning chose it."""
    if (winner := winners.recall(op, device)) is not None:
        for candidate in op.candidates(device):
            if candidate.name.encode() == winner:
                return candidate, True
    return next(op.candidates(device), None), False


def nothing_fits(op: Op, device: Device) -> DeviceError:
    return DeviceError(
        f"No kernel for {op.tuning_key} with algorithm={op.algorithm!r} fits the limits of {device}."
    )


def plan(chosen: Candidate, op: Op, device: Device) -> Plan:
    """The plan of one op by itself. Its operands are those that `op.flatten` gives."""
    buffers = Buffers(op.unflatten([Operand(index) for index in range(len(op.types.leaves))]), Result())
    return Plan(tuple(chosen.planner(op, device, buffers, **dict(chosen.settings))), op.result)


def run_candidate(chosen: Candidate, op: Op, device: Device, operands: Operands, **options: Any) -> jax.Array:
    """`options` are those of `opencl_ffi.call`."""
    planned, operands = op.adapted(chosen, operands)
    layer, leaves = operands.get(LAYER), planned.flatten(operands)[: len(planned.types.leaves)]
    stacked = () if layer is None else planned.positions(op.STACKED)
    launches = plan(chosen, planned, device)
    result = opencl_ffi.call(launches, *leaves, device=device, layer=layer, stacked=stacked, **options)
    return result.astype(op.result.dtype)


def run_kernels(op: Op, device: Device, operands: Operands, **options: Any) -> jax.Array:
    """Runs the selected candidate. Only a build shows whether one fits the device, so the others stand by."""
    if 0 in op.result.shape:
        return jnp.zeros(op.result.shape, op.result.dtype)
    chosen, _ = select(op, device)
    if chosen is None:
        raise nothing_fits(op, device)
    try:
        return run_candidate(chosen, op, device, operands, **options)
    except DeviceError as error:
        for other in op.candidates(device):
            if other != chosen and other.algorithm == chosen.algorithm:
                try:
                    return run_candidate(other, op, device, operands, **options)
                except DeviceError:
                    continue
        raise error

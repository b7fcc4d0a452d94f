"""Strassen's recursion, for any format that has a reader."""

from collections.abc import Iterator
from typing import Any

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.op import Candidate
from mnnjax._ops.strassen import cpu, gpu
from opencl_ffi import Device


def strassen_candidates(op: Convolution[Any], device: Device) -> Iterator[Candidate] | None:
    """None if the op does not recurse."""
    depth = op.strassen_depth(device)
    if not depth:
        return None
    return (
        (gpu if device.is_gpu else cpu).candidates(op, device, depth) if len(op.resources) == 1 else iter(())
    )

"""Strassen's recursion, for any format that has a reader."""

from collections.abc import Iterator
from typing import Any

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.op import Candidate
from mnnjax._ops.strassen import cpu, gpu
from opencl_ffi import Device


def strassen_candidates(op: Convolution[Any], device: Device) -> Iterator[Candidate] | None:
    """Gives None if the op does not recurse."""
    depth = op.strassen_depth(device)
    if not depth:
        return None
    if len(op.resources) > 1:
        return iter(())
    return (gpu if device.is_gpu else cpu).candidates(op, device, depth)

"""The candidates that won the user's races, by device and `Op.tuning_key`."""

from mnnjax._ops.kernel_source import family_of, sources_digest
from mnnjax._ops.op import Op
from opencl_ffi import Device, tuning


def place(op: Op, device: Device) -> tuple[Device, str, str]:
    """A winner holds for one driver and kernel source, and among the candidates that raced."""
    return device, sources_digest(family_of(device)), f"{op.tuning_key} {op.algorithm}"


def recall(op: Op, device: Device) -> bytes | None:
    return tuning.recall(*place(op, device))


def remember(op: Op, device: Device, winner: str) -> None:
    tuning.remember(*place(op, device), winner)

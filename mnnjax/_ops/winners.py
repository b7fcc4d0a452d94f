"""The candidates that won a race, by device and `Op.tuning_key`: the user's own, and those that we ship.

`python -m benchmarks.gpu --retune` finds the shipped ones. A name that is no candidate changes nothing.
"""

import functools
import importlib.resources
import json

from mnnjax._ops.kernel_source import family_of, sources_digest
from mnnjax._ops.op import Op
from opencl_ffi import Device, tuning

FILE = importlib.resources.files("mnnjax._ops") / "winners.json"


@functools.cache
def shipped() -> dict[str, dict[str, str]]:
    """{device name: {tuning key: the name of a candidate}}"""
    return json.loads(FILE.read_text(encoding="utf-8"))


def shipped_winner(op: Op, device: Device) -> str | None:
    return shipped().get(device.name, {}).get(op.tuning_key)


def place(op: Op, device: Device) -> tuple[Device, str, str]:
    """A user's winner holds for one driver and kernel source, and among the candidates that raced."""
    return device, sources_digest(family_of(device)), f"{op.tuning_key} {op.algorithm}"


def recall(op: Op, device: Device) -> bytes | None:
    return tuning.recall(*place(op, device))


def remember(op: Op, device: Device, winner: str) -> None:
    tuning.remember(*place(op, device), winner)

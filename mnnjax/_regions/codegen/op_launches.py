"""Puts an op's own launches on a region's buffers."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from mnnjax._jaxpr.primitives import Equation
from mnnjax._ops.gpu.prologue import GatedResult
from mnnjax._ops.kernel_source import Group
from mnnjax._ops.op import Buffers, Op
from mnnjax._ops.planning import select
from mnnjax._regions.codegen.arrays import Memory
from opencl_ffi import (
    Derived,
    Device,
    DeviceError,
    Launch,
    Operand,
    Part,
    Result,
    Scratch,
    arguments_of,
    fitted_launches,
)


def has_kernels(eqn: Equation, device: Device) -> bool:
    return eqn.params["placement"].device == device and select(eqn.params["op"], device)[0] is not None


def part_of(place: Any, offset: int, nbytes: int, device: Device) -> Part | None:
    """Returns None if no buffer can start there. One can in an operand, whose parts are uploaded apart."""
    whole, start = (place.whole, place.offset + offset) if isinstance(place, Part) else (place, offset)
    is_aligned = isinstance(whole, Memory) and start % device.part_alignment == 0
    return Part(whole, start, nbytes) if is_aligned or isinstance(whole, Operand) else None  # type: ignore[arg-type]


def _is_from_host(place: Any) -> bool:
    return isinstance(place.whole if isinstance(place, Part) else place, Operand)


def _with_own_memory(launches: Sequence[Launch], result: Any) -> Iterator[Launch]:
    """Scratch becomes `Memory`. So does what is derived from `Memory`, which is computed on every call."""
    sizes: dict[int, int] = {}
    for arg in arguments_of(launches, enters_derived=False):
        if isinstance(arg, Scratch):
            sizes[arg.slot] = max(sizes.get(arg.slot, 1), arg.nbytes)
    memories = {slot: Memory(nbytes) for slot, nbytes in sizes.items()}
    for launch in launches:
        args = list(launch.args)
        for at, arg in enumerate(args):
            if isinstance(arg, Scratch | Result):
                args[at] = memories[arg.slot] if isinstance(arg, Scratch) else result
            elif isinstance(arg, Derived) and any(isinstance(x, Memory) for x in arguments_of(arg.launches)):
                args[at] = Memory(arg.nbytes)
                yield from _with_own_memory(arg.launches, args[at])
        yield dataclasses.replace(launch, args=tuple(args))


def op_launches(
    op: Op, places: Sequence[Any], result: Memory, device: Device, gate: Group | None = None
) -> list[Launch]:
    """Plans the selected candidate. Only a build shows whether one fits the device, so its like stand by."""
    weights = [places[at] for at in op.positions(op.STACKED)]
    if not all(map(_is_from_host, weights)):  # only an operand can be an image
        device = dataclasses.replace(device, max_image=(0, 0))
    chosen, faults = select(op, device)[0], []
    assert chosen is not None

    output = GatedResult(Result(), gate) if gate else Result()
    kind = operator.attrgetter("algorithm", "reads_halves", "rounds_input", "computes")
    alike = (other for other in op.candidates(device) if kind(other) == kind(chosen))
    for way in itertools.chain([chosen], alike):
        launches = way.planner(op, device, Buffers(op.unflatten(places), output), **dict(way.settings))
        try:
            return list(_with_own_memory(fitted_launches(device, launches), result))
        except DeviceError as error:
            faults.append(error)
    raise faults[0]

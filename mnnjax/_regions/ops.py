"""An op's own launches, on a region's buffers."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from mnnjax._jaxpr.primitives import Equation
from mnnjax._ops.op import Buffers, Candidate, Op
from mnnjax._ops.planning import candidates, select
from mnnjax._regions.arrays import Memory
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
    """None if no buffer can start there. A part of an operand is uploaded by itself, so it always can."""
    whole, start = (place.whole, place.offset + offset) if isinstance(place, Part) else (place, offset)
    is_possible = isinstance(whole, Operand) or (
        isinstance(whole, Memory) and start % device.part_alignment == 0
    )
    return Part(whole, start, nbytes) if is_possible else None  # type: ignore[arg-type]


def _is_from_host(place: Any) -> bool:
    return isinstance(place.whole if isinstance(place, Part) else place, Operand)


def _with_own_memory(launches: Sequence[Launch], result: Any) -> Iterator[Launch]:
    """Scratch becomes `Memory`. So does what is derived from `Memory`, which is computed on every call."""
    sizes: dict[int, int] = {}
    for each in arguments_of(launches, enters_derived=False):
        if isinstance(each, Scratch):
            sizes[each.slot] = max(sizes.get(each.slot, 1), each.nbytes)
    own = {slot: Memory(nbytes) for slot, nbytes in sizes.items()}
    for launch in launches:
        args = [
            own[x.slot] if isinstance(x, Scratch) else result if isinstance(x, Result) else x
            for x in launch.args
        ]
        for at, each in enumerate(args):
            if isinstance(each, Derived) and any(isinstance(x, Memory) for x in arguments_of(each.launches)):
                args[at] = Memory(each.nbytes)
                yield from _with_own_memory(each.launches, args[at])
        yield dataclasses.replace(launch, args=tuple(args))


def op_launches(op: Op, places: Sequence[Any], result: Memory, device: Device) -> list[Launch]:
    """Of the selected candidate. Only a build shows whether one fits the device, so its like stand by."""
    weights = [places[at] for at in op.positions(op.STACKED)]
    if not all(map(_is_from_host, weights)):  # only an operand can be an image
        device = dataclasses.replace(device, max_image=(0, 0))
    chosen, faults = select(op, device)[0], []
    assert chosen is not None

    def choices(first: Candidate) -> Iterator[Candidate]:
        yield first
        kind = first.algorithm, first.reads_halves, first.rounds_input
        yield from (
            x for x in candidates(op, device) if (x.algorithm, x.reads_halves, x.rounds_input) == kind
        )

    for each in choices(chosen):
        launches = each.planner(op, device, Buffers(op.unflatten(places), Result()), **dict(each.settings))
        try:
            return list(_with_own_memory(fitted_launches(device, launches), result))
        except DeviceError as error:
            faults.append(error)
    raise faults[0]

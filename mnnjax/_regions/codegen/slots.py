"""Gives a region's memory its scratch slots. Two values share one if their lives do not overlap."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from mnnjax._regions.codegen.arrays import Array, Memory
from opencl_ffi import Loop, Part, Plan, Result, Scratch, arguments_of

Lives = dict[Memory, tuple[int, int]]  # the first launch that takes each, and the last


def _extend(lives: Lives, memory: Memory, first: int, last: int) -> None:
    start, end = lives.get(memory, (first, last))
    lives[memory] = min(start, first), max(end, last)


def _lives(launches: Sequence[Any], clock: Iterator[int], lives: Lives, loops: list[tuple[int, int]]) -> None:
    """Numbers the launches, and notes the numbers that each memory and each loop span."""
    for launch in launches:
        now = next(clock)
        if isinstance(launch, Loop):
            _lives(launch.launches, clock, lives, loops)
            loops.append((now, next(clock)))
            used: list[Any] = [launch.condition]
        else:
            used = list(arguments_of([launch]))
        for place in used:
            if isinstance(place, Memory):
                _extend(lives, place, now, now)


def _slots(lives: Lives) -> dict[Memory, int]:
    """Each memory takes the smallest free slot that holds it, or else the largest, which grows."""
    slots: dict[Memory, int] = {}
    sizes: dict[int, int] = {}
    ends: dict[int, int] = {}
    for memory, (start, end) in sorted(lives.items(), key=lambda item: item[1][0]):
        free = [slot for slot, taken_until in ends.items() if taken_until < start]
        fits = [(sizes[slot] < memory.nbytes, abs(sizes[slot] - memory.nbytes), slot) for slot in free]
        slot = min(fits)[-1] if fits else len(ends)
        slots[memory], sizes[slot], ends[slot] = slot, max(sizes.get(slot, 0), memory.nbytes), end
    return slots


def with_slots(launches: Sequence[Any], results: Sequence[Array]) -> Plan:
    lives: Lives = {}
    loops: list[tuple[int, int]] = []
    _lives(launches, itertools.count(), lives, loops)
    for (first, last), memory in itertools.product(loops, lives):
        start, end = lives[memory]
        if start <= last and end >= first and not first < start <= end < last:  # every step may need it
            _extend(lives, memory, first, last)
    places: dict[Any, Any] = {x.place: Result(index) for index, x in enumerate(results)}
    slots = _slots({memory: life for memory, life in lives.items() if memory not in places})
    places |= {memory: Scratch(memory.nbytes, slot) for memory, slot in slots.items()}

    def placed(item: Any) -> Any:
        if isinstance(item, Memory):
            return places[item]
        return dataclasses.replace(item, whole=placed(item.whole)) if isinstance(item, Part) else item

    def step(launch: Any) -> Any:
        if isinstance(launch, Loop):
            return Loop(tuple(map(step, launch.launches)), launch.count, placed(launch.condition))
        return dataclasses.replace(launch, args=tuple(map(placed, launch.args)))

    return Plan(tuple(map(step, launches)), tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results))

"""Gives a region's memory its scratch slots. Two values share one if their lives do not overlap."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from mnnjax._regions.arrays import Array, Memory
from opencl_ffi import Loop, Part, Plan, Result, Scratch, arguments_of

Lives = dict[Memory, tuple[int, int]]  # the first launch that takes each, and the last


def _extend(lives: Lives, memory: Memory, first: int, last: int) -> None:
    start, end = lives.get(memory, (first, last))
    lives[memory] = min(start, first), max(end, last)


def _lives(launches: Sequence[Any], clock: Iterator[int], lives: Lives, loops: list[tuple[int, int]]) -> None:
    for launch in launches:
        now = next(clock)
        if isinstance(launch, Loop):
            _lives(launch.launches, clock, lives, loops)
            loops.append((now, next(clock)))
            used: list[Any] = [launch.condition]
        else:
            used = list(arguments_of([launch]))
        for memory in (each for each in used if isinstance(each, Memory)):
            _extend(lives, memory, now, now)


def _slots(lives: Lives) -> dict[Memory, int]:
    """Each takes the smallest free slot that holds it, or else the largest, which grows."""
    slots: dict[Memory, int] = {}
    sizes: list[int] = []
    ends: list[int] = []
    for memory, (start, end) in sorted(lives.items(), key=lambda item: item[1][0]):
        free = [slot for slot, taken_until in enumerate(ends) if taken_until < start]
        slot = min(
            free,
            key=lambda at: (sizes[at] < memory.nbytes, abs(sizes[at] - memory.nbytes)),
            default=len(ends),
        )
        if slot == len(ends):
            sizes.append(0)
            ends.append(0)
        slots[memory], sizes[slot], ends[slot] = slot, max(sizes[slot], memory.nbytes), end
    return slots


def with_slots(launches: Sequence[Any], results: Sequence[Array]) -> Plan:
    lives: Lives = {}
    loops: list[tuple[int, int]] = []
    _lives(launches, itertools.count(), lives, loops)
    for (first, last), memory in itertools.product(loops, lives):
        start, end = lives[memory]
        if start <= last and end >= first and not first < start <= end < last:  # every step may need it
            _extend(lives, memory, first, last)
    places: dict[Any, Any] = {each.place: Result(index) for index, each in enumerate(results)}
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

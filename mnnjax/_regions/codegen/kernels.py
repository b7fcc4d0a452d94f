"""Writes the kernels between the ops: one for element-wise updates, and one for the rows of reductions."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from mnnjax._ops.gpu.launch import Kernel, kernel
from mnnjax._ops.long_sums import CHAIN
from mnnjax._ops.resource import ceil_div, round_up
from mnnjax._regions.codegen.arrays import Memory, Reduction, Update
from mnnjax._regions.codegen.code import TYPES, Code
from mnnjax._regions.codegen.elementwise import neutral, template
from opencl_ffi import Device, DeviceError, Launch, arguments_of, fitted_launches

_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
_GROUP = 256
_ITEMS_PER_UNIT = 1024  # that keep a compute unit busy
_MOST_JOINED = 1 << 22  # elements; beyond them, a launch costs nothing in comparison
_MOST_JOINED_ARGUMENTS = 32


def _kernel(code: Code, device: Device) -> Kernel:
    built = kernel(["formulas.h", "generated.cl"], code.arguments, defines={"BODY": code.text})
    exact = ("-cl-fp32-correctly-rounded-divide-sqrt",) if device.divides_exactly else ()
    return built._replace(program=dataclasses.replace(built.program, options=built.program.options + exact))


def _write(code: Code, update: Update, at: str) -> None:
    position, is_inside = update.where(code, at)
    with code.block(f"if ({is_inside})"):
        code.store(update.target.place, update.values.dtype, position, update.values.element(code, at))


def _elementwise(updates: Sequence[Update], device: Device) -> Launch:
    """Each update has a stretch of the items, one for each value."""
    code, items = Code(), 0
    for update in updates:
        first = round_up(items, 64)  # so that neighbours' accesses coalesce
        at, items = code.let(f"(int)get_global_id(0) - {first}"), first + update.values.size
        with code.block(f"if ((uint){at} < {update.values.size}u)"):
            _write(code, update, at)
    return _kernel(code, device).elementwise(items, device)


def _lanes(reduction: Reduction, group: int, device: Device) -> int:
    """Counts the items that share a total: enough to read side by side, or to fill the device."""
    wanted = max(
        32 if reduction.is_contiguous else 1, _ITEMS_PER_UNIT * device.compute_units // reduction.size
    )
    return 2 ** (max(1, min(wanted, group, reduction.count // 4)).bit_length() - 1)


def total(code: Code, reduction: Reduction, row: str, lane: str, lanes: int, group: int) -> str:
    """Each lane combines its terms in chains, which keeps a long sum accurate. The lanes meet in a tree."""
    name, dtype = reduction.name, reduction.dtype
    c_type, stride = TYPES[dtype], lanes * CHAIN
    combine, start = template(name, dtype).format, neutral(name, dtype)
    running, has_terms = (
        code.variable(c_type, start),
        f"{row} < {reduction.size} && first < {reduction.count}",
    )
    with code.block(f"for (int first = {lane}; {has_terms}; first += {stride})"):
        chain, stop = (
            code.variable(c_type, start),
            code.let(f"min({reduction.count}, first + {stride})"),
        )
        with code.block(f"UNROLL_BY_8 for (int step = first; step < {stop}; step += {lanes})"):
            code.lines.append(f"{chain} = {combine(chain, reduction.term(code, row, 'step'))};")
        code.lines.append(f"{running} = {combine(running, chain)};")
    if lanes == 1:
        return code.rounded(running, reduction.dtype)
    shared = f"lanes_of_{running}"
    own, other = f"{shared}[get_local_id(0)]", f"{shared}[get_local_id(0) + gap]"
    code.lines += [f"local {c_type} {shared}[{group}];", f"{own} = {running};", _BARRIER]
    with code.block(f"UNROLL for (int gap = {lanes // 2}; gap; gap /= 2)"):
        code.lines += [f"if ({lane} < gap) {own} = {combine(own, other)};", _BARRIER]
    return code.rounded(f"{shared}[get_local_id(0) - {lane}]", reduction.dtype)


def _by_rows(update: Update, read_later: Collection[Any], device: Device, group: int = _GROUP) -> Launch:
    """A row's lanes compute its totals, and then its values.

    Only a build tells how many items and how much local memory a kernel may have. If it refuses this
    work-group, the kernel is written again for half of it.
    """
    code, rows = Code(), update.reductions[0].size
    lanes, width = (
        max(_lanes(reduction, group, device) for reduction in update.reductions),
        update.values.size // rows,
    )
    lane, row = code.let(f"get_global_id(0) % {lanes}"), code.let(f"get_global_id(0) / {lanes}")
    for reduction in update.reductions:
        code.totals[reduction] = total(code, reduction, row, lane, lanes, group)
    for reduction in update.reductions:
        if reduction.kept.place in read_later:
            with code.block(f"if ({lane} == 0 && {row} < {rows})"):
                code.store(reduction.kept.place, reduction.dtype, row, code.totals[reduction])
    with code.block(f"for (int step = {lane}; {row} < {rows} && step < {width}; step += {lanes})"):
        _write(code, update, code.let(f"{row} * {width} + step"))
    if lanes == 1:
        return _kernel(code, device).elementwise(rows, device)
    launch = _kernel(code, device).launch(ceil_div(rows * lanes, group), group)
    try:
        return fitted_launches(device, [launch])[0]
    except DeviceError:
        return _by_rows(update, read_later, device, group // 2)


def _can_join(earlier: Sequence[Update], update: Update) -> bool:
    """Whether none of them touches what another writes, and one kernel has room for all."""
    for other in earlier:
        if update.target.place in (other.target.place, *other.reads) or other.target.place in update.reads:
            return False
    updates, trial = [*earlier, update], Code()
    for other in updates:
        _write(trial, other, "0")
    return (
        len(trial.arguments) <= _MOST_JOINED_ARGUMENTS and sum(x.values.size for x in updates) <= _MOST_JOINED
    )


def _joined(steps: Sequence[Any]) -> list[Any]:
    """Gathers the element-wise updates in lists, one for each kernel."""
    found: list[Any] = []
    for step in steps:
        if not isinstance(step, Update) or step.reductions:
            found.append(step)
        elif found and isinstance(found[-1], list) and _can_join(found[-1], step):
            found[-1].append(step)
        else:
            found.append([step])
    return found


def launches(steps: Sequence[Any], device: Device) -> tuple[Any, ...]:
    """Puts launches in place of the updates. It goes backwards, to know which totals must be kept."""
    found, read_later = [], set[Any]()
    for step in reversed(_joined(steps)):
        if isinstance(step, list):
            step = _elementwise(step, device)
        elif isinstance(step, Update):
            step = _by_rows(step, read_later, device)
        found.append(step)
        read_later.update(place for place in arguments_of([step]) if isinstance(place, Memory))
    return tuple(reversed(found))

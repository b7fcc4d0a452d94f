"""The kernels between the ops: one for element-wise updates, and one for the rows of reductions."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from mnnjax._ops.gpu.launch import Kernel, kernel
from mnnjax._ops.long_sums import CHAIN
from mnnjax._ops.resource import ceil_div, round_up
from mnnjax._regions.arrays import Memory, Reduction, Update
from mnnjax._regions.code import TYPES, Code
from opencl_ffi import Device, DeviceError, Launch, arguments_of, fitted_launches

_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
_GROUP = 256
_ITEMS_A_UNIT = 1024  # that keep a compute unit busy
_MOST_JOINED = 1 << 22  # elements; beyond them, a launch costs nothing in comparison
_MOST_JOINED_ARGUMENTS = 32


def _kernel(code: Code, device: Device) -> Kernel:
    built = kernel(["generated.cl"], code.arguments, defines={"BODY": " ".join(code.lines)})
    options = built.program.options + ("-cl-fp32-correctly-rounded-divide-sqrt",) * device.divides_exactly
    return built._replace(program=dataclasses.replace(built.program, options=options))


def _write(code: Code, job: Update, at: str) -> None:
    position, is_inside = job.where(code, at)
    with code.block(f"if ({is_inside})"):
        code.store(job.target.place, job.values.dtype, position, job.values.element(code, at))


def _elementwise(jobs: Sequence[Update], device: Device) -> Launch:
    """Each job has a stretch of the items, one for each value."""
    code, items = Code(), 0
    for job in jobs:
        first = round_up(items, 64)  # so that neighbours' accesses coalesce
        at, items = code.let(f"(int)get_global_id(0) - {first}"), first + job.values.size
        with code.block(f"if ((uint){at} < {job.values.size}u)"):
            _write(code, job, at)
    return _kernel(code, device).elementwise(items, device)


def _lanes(job: Reduction, group: int, device: Device) -> int:
    """The items that share an element: enough to read side by side, or to fill the device."""
    wanted = max(32 * job.is_contiguous, _ITEMS_A_UNIT * device.compute_units // job.size)
    return 1 << max(1, min(wanted, group, job.count // 4)).bit_length() - 1


def _total(code: Code, job: Reduction, row: str, lane: str, lanes: int, group: int) -> str:
    """Each lane combines its terms in chains, which keeps a long sum accurate. The lanes meet in a tree."""
    kind, stride = TYPES[job.dtype].value, lanes * CHAIN
    total = code.variable(kind, job.start)
    with code.block(
        f"for (int first = {lane}; {row} < {job.size} && first < {job.count}; first += {stride})"
    ):
        chain, stop = code.variable(kind, job.start), code.let(f"min({job.count}, first + {stride})")
        with code.block(f"for (int step = first; step < {stop}; step += {lanes})"):
            code.lines.append(f"{chain} = {job.combine(chain, job.term(code, row, 'step'))};")
        code.lines.append(f"{total} = {job.combine(total, chain)};")
    if lanes == 1:
        return code.rounded(total, job.dtype)
    shared = f"lanes_of_{total}"
    own, other = f"{shared}[get_local_id(0)]", f"{shared}[get_local_id(0) + gap]"
    code.lines += [f"local {kind} {shared}[{group}];", f"{own} = {total};", _BARRIER]
    with code.block(f"for (int gap = {lanes // 2}; gap; gap /= 2)"):
        code.lines += [f"if ({lane} < gap) {own} = {job.combine(own, other)};", _BARRIER]
    return code.rounded(f"{shared}[get_local_id(0) - {lane}]", job.dtype)


def _by_rows(job: Update, read_later: Collection[Any], device: Device, group: int = _GROUP) -> Launch:
    """A row's lanes compute its totals, and then its values.

    Only a build tells how many items and how much local memory a kernel may have. If it refuses this
    work-group, the kernel is written again for half of it.
    """
    code, rows = Code(), job.reductions[0].size
    lanes, width = max(_lanes(each, group, device) for each in job.reductions), job.values.size // rows
    lane, row = code.let(f"get_global_id(0) % {lanes}"), code.let(f"get_global_id(0) / {lanes}")
    for each in job.reductions:
        code.totals[each] = _total(code, each, row, lane, lanes, group)
    for each in (each for each in job.reductions if each.kept.place in read_later):
        with code.block(f"if ({lane} == 0 && {row} < {rows})"):
            code.store(each.kept.place, each.dtype, row, code.totals[each])
    with code.block(f"for (int step = {lane}; {row} < {rows} && step < {width}; step += {lanes})"):
        _write(code, job, code.let(f"{row} * {width} + step"))
    if lanes == 1:
        return _kernel(code, device).elementwise(rows, device)
    launch = _kernel(code, device).launch(ceil_div(rows * lanes, group), group)
    try:
        return fitted_launches(device, [launch])[0]
    except DeviceError:
        return _by_rows(job, read_later, device, group // 2)


def _can_join(earlier: Sequence[Update], job: Update) -> bool:
    """Whether none of them touches what another writes, and one kernel has room for all."""
    for each in earlier:
        if job.target.place in (each.target.place, *each.reads) or each.target.place in job.reads:
            return False
    jobs, trial = [*earlier, job], Code()
    for each in jobs:
        _write(trial, each, "0")
    return len(trial.arguments) <= _MOST_JOINED_ARGUMENTS and sum(x.values.size for x in jobs) <= _MOST_JOINED


def _joined(steps: Sequence[Any]) -> list[Any]:
    """With element-wise updates in lists, one for each kernel."""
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
    """With launches in place of the updates. It goes backwards, to know which totals must be kept."""
    found, read_later = [], set[Any]()
    for step in reversed(_joined(steps)):
        if isinstance(step, list):
            step = _elementwise(step, device)
        elif isinstance(step, Update):
            step = _by_rows(step, read_later, device)
        found.append(step)
        read_later.update(each for each in arguments_of([step]) if isinstance(each, Memory))
    return tuple(reversed(found))

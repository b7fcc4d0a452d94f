"""The kernels between the ops: one for element-wise updates, and one for the rows of reductions."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from mnnjax._ops.gpu.launch import Kernel, kernel
from mnnjax._ops.long_sums import CHAIN
from mnnjax._ops.resource import ceil_div, round_up
from mnnjax._regions.arrays import Reduction, Update
from mnnjax._regions.code import TYPES, Code
from opencl_ffi import Device, Launch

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
    own, other, first = (f"{total}s[get_local_id(0){shift}]" for shift in ("", " + gap", f" - {lane}"))
    code.lines += [f"local {kind} {total}s[{group}];", f"{own} = {total};", "barrier(CLK_LOCAL_MEM_FENCE);"]
    with code.block(f"for (int gap = {lanes // 2}; gap; gap /= 2)"):
        code.lines += [
            f"if ({lane} < gap) {own} = {job.combine(own, other)};",
            "barrier(CLK_LOCAL_MEM_FENCE);",
        ]
    return code.rounded(first, job.dtype)


def _by_rows(job: Update, device: Device) -> Launch:
    """A row's lanes compute its totals, and then its values."""
    code, reductions = Code(), job.values.reductions
    rows, group = reductions[0].size, 1 << min(_GROUP, device.max_group_size).bit_length() - 1
    lanes, width = max(_lanes(each, group, device) for each in reductions), job.values.size // rows
    lane, row = code.let(f"get_global_id(0) % {lanes}"), code.let(f"get_global_id(0) / {lanes}")
    for each in reductions:
        code.totals[each] = _total(code, each, row, lane, lanes, group)
    with code.block(f"for (int step = {lane}; {row} < {rows} && step < {width}; step += {lanes})"):
        _write(code, job, code.let(f"{row} * {width} + step"))
    built = _kernel(code, device)
    return (
        built.launch(ceil_div(rows * lanes, group), group) if lanes > 1 else built.elementwise(rows, device)
    )


def _can_join(earlier: Sequence[Update], job: Update) -> bool:
    """Whether none of them touches what another writes, and one kernel has room for all."""
    for each in earlier:
        if job.target.place in (each.target.place, *each.reads) or each.target.place in job.reads:
            return False
    jobs, trial = [*earlier, job], Code()
    for each in jobs:
        _write(trial, each, "0")
    return len(trial.arguments) <= _MOST_JOINED_ARGUMENTS and sum(x.values.size for x in jobs) <= _MOST_JOINED


def launches(steps: Sequence[Any], device: Device) -> Iterator[Any]:
    """With a launch for each `Update` of a target in memory, or for several in a row."""
    waiting: list[Update] = []
    for step in steps:
        is_elementwise = isinstance(step, Update) and not step.values.reductions
        if waiting and not (is_elementwise and _can_join(waiting, step)):
            yield _elementwise(waiting, device)
            waiting = []
        if is_elementwise:
            waiting.append(step)
        else:
            yield _by_rows(step, device) if isinstance(step, Update) else step
    if waiting:
        yield _elementwise(waiting, device)

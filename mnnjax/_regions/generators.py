"""The kernels between the ops: one for an element-wise formula, one for an update, one for a reduction."""

import dataclasses
import math
from typing import Any

from mnnjax._ops.gpu.launch import Kernel, kernel
from mnnjax._ops.long_sums import CHAIN
from mnnjax._ops.resource import ceil_div
from mnnjax._regions.arrays import Array, Reduction, Update
from mnnjax._regions.code import TYPES, Code
from opencl_ffi import Device, Launch

_GROUP = 256
_ITEMS_A_UNIT = 1024  # that keep a compute unit busy


def _kernel(code: Code, device: Device) -> Kernel:
    built = kernel(["generated.cl"], code.arguments, defines={"BODY": " ".join(code.lines)})
    options = built.program.options + ("-cl-fp32-correctly-rounded-divide-sqrt",) * device.divides_exactly
    return built._replace(program=dataclasses.replace(built.program, options=options))


def update(job: Update, place: Any, device: Device) -> Launch:
    """Writes the values into `place`, which holds the target."""
    code, values = Code(), job.values
    at = code.let("get_global_id(0)")
    with code.block(f"if ({at} < {values.size})"):
        position, is_inside = job.where(code, at)
        with code.block(f"if ({is_inside})"):
            code.store(place, values.dtype, position, values.element(code, at))
    return _kernel(code, device).elementwise(values.size, device)


def elementwise(array: Array, place: Any, device: Device) -> Launch:
    return update(Update(array, array, (), lambda code, at: (at, "1")), place, device)


def _lanes(job: Reduction, group: int, device: Device) -> int:
    """The items that share an element: enough to read side by side, or to fill the device."""
    wanted = max(32 * job.is_contiguous, _ITEMS_A_UNIT * device.compute_units // math.prod(job.shape))
    return 1 << max(1, min(wanted, group, job.count // 4)).bit_length() - 1


def reduction(job: Reduction, place: Any, device: Device) -> Launch:
    """Each lane combines its terms in chains, which keeps a long sum accurate. The lanes meet in a tree."""
    code, size, kind = Code(), math.prod(job.shape), TYPES[job.dtype].value
    group = 1 << min(_GROUP, device.max_group_size).bit_length() - 1
    lanes = _lanes(job, group, device)
    lane, at = code.let(f"get_global_id(0) % {lanes}"), code.let(f"get_global_id(0) / {lanes}")
    total = code.variable(kind, job.start)
    with code.block(
        f"for (int first = {lane}; {at} < {size} && first < {job.count}; first += {lanes * CHAIN})"
    ):
        chain, stop = code.variable(kind, job.start), code.let(f"min({job.count}, first + {lanes * CHAIN})")
        with code.block(f"for (int step = first; step < {stop}; step += {lanes})"):
            code.lines.append(f"{chain} = {job.combine(chain, job.term(code, at, 'step'))};")
        code.lines.append(f"{total} = {job.combine(total, chain)};")
    if lanes > 1:
        own = "shared[get_local_id(0)]"
        code.lines += [f"local {kind} shared[{group}];", f"{own} = {total};"]
        with code.block(f"for (int gap = {lanes // 2}; gap; gap /= 2)"):
            code.lines.append("barrier(CLK_LOCAL_MEM_FENCE);")
            code.lines.append(
                f"if ({lane} < gap) {own} = {job.combine(own, 'shared[get_local_id(0) + gap]')};"
            )
        total = own
    with code.block(f"if ({lane} == 0 && {at} < {size})"):
        code.store(place, job.dtype, at, code.rounded(total, job.dtype))
    built = _kernel(code, device)
    return (
        built.launch(ceil_div(size * lanes, group), group) if lanes > 1 else built.elementwise(size, device)
    )

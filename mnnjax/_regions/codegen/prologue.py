"""Plans one op together with the formulas that its kernel computes for itself."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from mnnjax._jaxpr.function import Function, reads
from mnnjax._ops.gpu.prologue import Formula, UpdatedCache
from mnnjax._ops.kernel_source import Buffer, Group
from mnnjax._ops.op import Op, nbytes
from mnnjax._ops.resource import ceil_div, round_up
from mnnjax._regions.codegen import kernels
from mnnjax._regions.codegen.arrays import Array, Memory, Update, allocated, constant, stored
from mnnjax._regions.codegen.code import Code
from mnnjax._regions.codegen.elementwise import expression, mapped
from mnnjax._regions.codegen.op_launches import op_launches
from mnnjax._regions.codegen.planner import Planner
from mnnjax._regions.codegen.slots import with_slots
from opencl_ffi import Device, Operand, Plan

_LINE_BYTES = 128  # A copy is quickest if it starts on a line.
_MOST_REDUCTIONS = 2  # A kernel keeps room for these in local memory.
_MOST_TOTALS = 32  # The smallest work-group has one item for each.
_MOST_STEPS = 400_000  # Every work-group takes all these steps, so more would take longer than a launch.


@dataclasses.dataclass(frozen=True)
class _Formula(Formula):
    array: Array
    source_bytes: Mapping[Any, int]

    def _first_units(self, room: int) -> tuple[dict[Any, int], int]:
        """Places the smallest sources in local memory. It gives their starts, and the end of the last."""
        firsts, end = {}, 0
        for place, size in sorted(self.source_bytes.items(), key=lambda item: item[1]):
            if place in self.array.reads and size % 16 == 0 and 16 * end + size + _LINE_BYTES <= room:
                firsts[place], end = end, end + round_up(size, _LINE_BYTES) // 16
        return firsts, end

    def _write_all(self, code: Code, items: int) -> None:
        array = self.array
        rows = array.pending[0].size if array.pending else 1
        lanes, width = 2 ** ((items // rows).bit_length() - 1) if array.pending else items, array.size // rows
        lane, row = code.let(f"(uint)get_local_id(0) % {lanes}"), code.let(f"(uint)get_local_id(0) / {lanes}")
        for reduction in array.pending:
            code.totals[reduction] = kernels.total(code, reduction, row, lane, lanes, round_up(items, lanes))
        with code.block(
            f"if ({row} < {rows}) UNROLL_BY_8 for (int turn = 0; turn < {ceil_div(width, lanes)}; turn++)"
        ):
            # Items past the end repeat the last element's loads, so that no load waits behind a branch.
            step = code.let(f"{lane} + turn * {lanes}")
            inside = f"min({step}, {width - 1})" if width % lanes else step
            at = code.let(f"{row} * {width} + {inside}" if rows > 1 else inside)
            code.lines.append(f"if ({step} == {inside}) KEEP({at}, {array.element(code, at)})")

    def whole(self, name: str, items: int, room: int) -> Group:
        (firsts, units), arguments, sources = self._first_units(room), {}, []
        self._write_all(code := Code(f"{name}_", firsts), items)
        for pointer, argument in code.arguments.items():
            if isinstance(argument, Buffer) and argument.value in firsts:
                size = self.source_bytes[argument.value] // 16
                sources.append(f"f({argument.element}, {pointer}, {firsts[argument.value]}, {size})")
                pointer += "_global"
            arguments[pointer] = argument
        name = name.upper()
        macros = {f"COMPUTE_{name}": code.text, f"FOR_EACH_SOURCE_OF_{name}(f)": " ".join(sources)}
        return Group(arguments, macros=macros | {f"{name}_SOURCE_UNITS": units})

    def element(self, name: str) -> Group:
        code = Code(f"{name}_")
        code.lines.append(f"KEEP(at, {self.array.element(code, 'at')})")
        return Group(code.arguments, macros={f"{name.upper()}_ELEMENT": code.text})


def _update_group(name: str, update: Update) -> Group:
    code = Code(f"{name}_")
    (position, is_inside), value = update.where(code, "at"), update.values.element(code, "at")
    with code.block(f"if ({is_inside} && IS_OWN({position}))"):
        code.store(update.target.place, update.values.dtype, position, value)
    return Group(code.arguments, macros={f"UPDATE_{name.upper()}": code.text})


def _gate_group(gate: Function, dtype: str) -> Group:
    """Each step is element-wise or a reshape, so all can be written for a single element."""

    def half(name: str) -> Array:
        return Array((), dtype, lambda code, at: code.rounded(name, dtype))

    code, arrays = (
        Code("gate_"),
        dict(zip(gate.inputs, map(half, ("first_half", "second_half")), strict=True)),
    )
    for node in gate.nodes:
        operands = [arrays.get(x) or constant(x.constant, x.aval.dtype) for x in reads(node.inputs)]
        (value,), text = node.outputs, expression(node.eqn)
        arrays[value] = mapped(text, (), value.aval.dtype, *operands) if text else operands[0]
    code.lines.append(f"const float gate = {arrays[reads(gate.outputs)[0]].element(code, '0')};")
    return Group(code.arguments, macros={"COMPUTE_GATE": code.text})


def _fits_in_kernel(array: Array, op: Op, name: str) -> bool:
    if name in op.ELEMENTWISE_PROLOGUES:
        return not array.pending
    has_few_totals = len(array.pending) <= _MOST_REDUCTIONS and all(
        x.size <= _MOST_TOTALS for x in array.pending
    )
    return has_few_totals and array.whole_cost * array.size <= _MOST_STEPS


def plan_with_prologue(
    op: Op,
    prologue: Function,
    names: Sequence[str],
    caches: Mapping[str, int],
    gate: Function | None,
    device: Device,
) -> Plan:
    """The plan's operands are the op's own leaves, and then the prologue's inputs.

    Args:
        prologue: It gives the op's operands `names`, whose own leaves the plan then does not read.
        caches: Those of the names that it updates in place, each with the number of that input. The op's leaf
            is the cache before its update, and the plan's further results are the caches after it.
        gate: If given, the plan's first result is this function of the two halves of the op's channels.
    """
    places: list[Any] = [Operand(at) for at in range(len(op.types.leaves))]
    avals = [value.aval for value in prologue.inputs if value]
    sources: list[Any] = [Operand(at) for at in range(len(places), len(places) + len(avals))]
    for at in caches.values():
        sources[at] = Memory(nbytes(avals[at]))
    source_bytes = dict(zip(sources, map(nbytes, avals), strict=True))

    planner, dtype = Planner(device), op.result.dtype.name
    result = allocated(reads(gate.outputs)[0].aval.shape if gate else op.result.shape, dtype)
    gating = _gate_group(gate, dtype) if gate else None
    inputs = [stored(aval.shape, aval.dtype, place) for aval, place in zip(avals, sources, strict=True)]
    results, aliases = [result], []
    for name, array in zip(names, planner.run(prologue, inputs, leaves_pending=True), strict=True):
        (at,) = op.positions([name])
        if name in caches:
            (update,) = (x for x in planner.steps if isinstance(x, Update) and x.target.place is array.place)
            planner.steps = [step for step in planner.steps if step is not update]
            places[at] = UpdatedCache(places[at], _update_group(name, update))
            aliases.append((len(results), at))
            results.append(array)
        elif array.place is None and _fits_in_kernel(array, op, name):
            places[at] = _Formula(array, source_bytes)
        else:
            places[at] = planner.store(array).place
    steps = [*planner.steps, *op_launches(op, places, result.place, device, gating)]
    return dataclasses.replace(with_slots(kernels.launches(steps, device), results), aliases=tuple(aliases))

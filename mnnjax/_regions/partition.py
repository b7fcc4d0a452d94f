"""Cuts a flat function into as few regions as it can, and what XLA runs between them.

Stages take turns: even ones are XLA's, odd ones regions. An equation goes into the first stage of its kind
that has its operands. One that a region could run, but that follows from XLA's values alone, is *loose*:
each stage that needs it computes it, so that no mask or broadcast crosses the bus. But only one region
computes a value that is no larger than its sources, or each would sum a residual stream from its start.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence

from mnnjax._graph.preparation import is_on_short_vectors, is_worth_one_kernel
from mnnjax._jaxpr.jaxprs import Equation
from mnnjax._ops.op import nbytes
from mnnjax._ops.primitive import op_p
from mnnjax._regions.flatten import walk
from mnnjax._regions.function import Function, Variable, variables
from mnnjax._regions.limits import lacks
from opencl_ffi import Device

SMALL = 1 << 16  # elements of a plain parameter that the host can prepare and compare in no time


@dataclasses.dataclass(frozen=True)
class Roles:
    """The variables that stay the same from call to call, as a rule."""

    leaves: Collection[Variable]  # of resources
    plain: dict[Variable, int]  # other parameters and what follows from them alone, with their sources' size


@dataclasses.dataclass(frozen=True)
class Region:
    function: Function
    ended_by: tuple[str, ...]  # the primitives that need its results and that it lacks

    @property
    def ops(self) -> list[Equation]:
        return [eqn for eqn in walk(self.function.equations) if eqn.primitive is op_p]

    def crossing_bytes(self, roles: Roles) -> tuple[int, int]:
        """Up and down, in a call whose parameters are on the device."""
        inputs = [
            each for each in self.function.inputs if each not in roles.leaves and each not in roles.plain
        ]
        return sum(nbytes(each.aval) for each in inputs), sum(nbytes(x.aval) for x in self.function.outputs)


def _size(variable: Variable) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def _is_better_on_host(eqn: Equation, roles: Roles) -> bool:
    """Of a loose equation: arithmetic on small parameters, which then stays on the device, or a lookup."""
    result = eqn.outvars[0]
    if result in roles.plain:
        return _size(result) <= min(SMALL, 2 * roles.plain[result])
    table = eqn.invars[0] if eqn.primitive.name == "gather" else None
    return bool(variables([table])) and table in roles.plain and _size(table) > max(SMALL, _size(result))


def _with_preparation(
    equations: Sequence[Equation], roles: Roles, function: Function
) -> Sequence[Equation | Function]:
    """Some of the function's equations, with the arithmetic on small parameters gathered at the start."""
    early: dict[int, Equation] = {}
    late: set[Variable] = set()
    for eqn in equations:
        if (
            is_on_short_vectors(eqn)
            and eqn.outvars[0] in roles.plain
            and late.isdisjoint(variables(eqn.invars))
        ):
            early[id(eqn)] = eqn
        else:
            late.update(eqn.outvars)
    if not is_worth_one_kernel(early.values()):
        return equations
    made = [eqn.outvars[0] for eqn in early.values()]
    inputs = dict.fromkeys(each for eqn in early.values() for each in variables(eqn.invars))
    others = (each for eqn in function.equations if id(eqn) not in early for each in eqn.invars)
    wanted = set(variables([*others, *function.outputs]))
    for each in made:
        inputs.pop(each, None)
    gathered = Function(tuple(inputs), tuple(early.values()), tuple(filter(wanted.__contains__, made)))
    return [gathered, *(eqn for eqn in equations if id(eqn) not in early)]


def partition(function: Function, roles: Roles, device: Device) -> list[Equation | Function | Region]:
    """The steps in order. A `Function` is for XLA to run as one kernel. This adds to `roles.plain`."""
    equations = function.equations
    stage_of: dict[Variable, int] = {}
    loose: dict[Variable, int] = {}  # the position of the equation that makes it
    source_size: dict[Variable, int] = dict.fromkeys(roles.leaves, 0)  # the largest that would have to cross
    stages: dict[int, list[int]] = collections.defaultdict(list)
    missing, last_effect = [lacks(eqn, device) for eqn in equations], 0
    for position, eqn in enumerate(equations):
        operands, has_op = variables(eqn.invars), any(each.primitive is op_p for each in walk([eqn]))
        if not eqn.effects and not has_op and all(each in roles.plain for each in operands):
            roles.plain.update(dict.fromkeys(eqn.outvars, sum(roles.plain[each] for each in set(operands))))
        stage = max([stage_of.get(each, 0) for each in operands] + [last_effect if eqn.effects else 0])
        if missing[position]:
            stage += stage % 2
        elif has_op:
            stage |= 1
        if stage % 2 or missing[position]:
            stages[stage].append(position)
        else:
            loose.update(dict.fromkeys(eqn.outvars, position))
            sizes = (source_size.get(each, _size(each)) for each in operands if each not in roles.plain)
            source_size.update(dict.fromkeys(eqn.outvars, max(sizes, default=0)))
        stage_of.update(dict.fromkeys(eqn.outvars, stage))
        last_effect = stage if eqn.effects else last_effect

    def with_loose(
        positions: Iterable[int], is_left_out: Callable[[int], bool], wanted: Sequence[Variable] = ()
    ) -> list[int]:
        found = set(positions)
        pending = [*wanted, *(each for at in found for each in variables(equations[at].invars))]
        while pending:
            maker = loose.get(pending.pop())
            if maker is not None and maker not in found and not is_left_out(maker):
                found.add(maker)
                pending += variables(equations[maker].invars)
        return sorted(found)

    readers = collections.defaultdict(list)
    for position, eqn in enumerate(equations):
        for each in variables(eqn.invars):
            readers[each].append(position)
    steps: list[Equation | Function | Region] = []
    on_host: set[int] = set()
    on_device: set[int] = set()

    def is_for_host(at: int) -> bool:
        result = equations[at].outvars[0]
        is_repeat = at in on_device and source_size[result] >= _size(result)
        return is_repeat or _is_better_on_host(equations[at], roles)

    def add_to_host(positions: Iterable[int], wanted: Sequence[Variable] = ()) -> None:
        new = with_loose(positions, on_host.__contains__, wanted)
        steps.extend(_with_preparation([equations[at] for at in new], roles, function))
        on_host.update(new)

    results = set(variables(function.outputs))
    for stage, positions in sorted(stages.items()):
        if stage % 2 == 0:
            add_to_host(positions)
            continue
        chosen, inside = with_loose(positions, is_for_host), set(positions)
        own = [equations[at] for at in chosen]
        on_device.update(chosen)
        made = {each for eqn in own for each in eqn.outvars}
        inputs = dict.fromkeys(each for eqn in own for each in variables(eqn.invars) if each not in made)
        anchored = (each for at in positions for each in equations[at].outvars)
        outputs = [each for each in anchored if each in results or not inside.issuperset(readers[each])]
        causes = dict.fromkeys(str(missing[at]) for each in outputs for at in readers[each] if missing[at])
        add_to_host((), list(inputs))
        steps.append(Region(Function(tuple(inputs), tuple(own), tuple(outputs)), tuple(causes)))
    add_to_host((), list(results))
    return steps

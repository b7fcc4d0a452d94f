"""Cuts a flat function into as few regions as it can, and what XLA runs between them.

Stages take turns: even ones are XLA's, odd ones regions. An equation goes into the first stage of its kind
that has its operands. One that a region could run, but that follows from XLA's values alone, is *loose*:
each stage that needs it computes it, so that no mask or broadcast crosses the bus.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence

from mnnjax._ops.op import nbytes
from mnnjax._ops.primitive import op_p
from mnnjax._regions.flatten import walk
from mnnjax._regions.function import Function, Variable, variables
from mnnjax._regions.planner import lacks
from mnnjax._transform.jaxprs import Equation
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


def partition(function: Function, roles: Roles, device: Device) -> list[Equation | Region]:
    """The steps in order. This adds to `roles.plain`."""
    equations = function.equations
    stage_of: dict[Variable, int] = {}
    loose: dict[Variable, int] = {}  # the position of the equation that makes it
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
        stage_of.update(dict.fromkeys(eqn.outvars, stage))
        last_effect = stage if eqn.effects else last_effect

    def with_loose(positions: Iterable[int], in_region: bool, wanted: Sequence[Variable] = ()) -> list[int]:
        found = set(positions)
        pending = [*wanted, *(each for at in found for each in variables(equations[at].invars))]
        while pending:
            maker = loose.get(pending.pop())
            if (
                maker is not None
                and maker not in found
                and not (in_region and _is_better_on_host(equations[maker], roles))
            ):
                found.add(maker)
                pending += variables(equations[maker].invars)
        return sorted(found)

    readers = collections.defaultdict(list)
    for position, eqn in enumerate(equations):
        for each in variables(eqn.invars):
            readers[each].append(position)
    steps: list[Equation | Region] = []
    on_host: set[int] = set()

    def add_to_host(positions: Iterable[int], wanted: Sequence[Variable] = ()) -> None:
        new = [at for at in with_loose(positions, False, wanted) if at not in on_host]
        steps.extend(equations[at] for at in new)
        on_host.update(new)

    results = set(variables(function.outputs))
    for stage, positions in sorted(stages.items()):
        if stage % 2 == 0:
            add_to_host(positions)
            continue
        own, inside = [equations[at] for at in with_loose(positions, True)], set(positions)
        made = {each for eqn in own for each in eqn.outvars}
        inputs = dict.fromkeys(each for eqn in own for each in variables(eqn.invars) if each not in made)
        anchored = (each for at in positions for each in equations[at].outvars)
        outputs = [each for each in anchored if each in results or not inside.issuperset(readers[each])]
        causes = dict.fromkeys(str(missing[at]) for each in outputs for at in readers[each] if missing[at])
        add_to_host((), list(inputs))
        steps.append(Region(Function(tuple(inputs), tuple(own), tuple(outputs)), tuple(causes)))
    add_to_host((), list(results))
    return steps

"""Which equations a region can run."""

import math

from jax.extend.core import Literal

from mnnjax._jaxpr.jaxprs import Equation, open_jaxpr
from mnnjax._ops.primitive import op_p
from mnnjax._regions import elementwise, moves, reductions
from mnnjax._regions.code import TYPES
from mnnjax._regions.flatten import picks_layer
from mnnjax._regions.function import LOOPS, has_bodies, inner_jaxprs, invariants
from mnnjax._regions.ops import has_kernels
from opencl_ffi import Device

_LARGEST = 2**30  # elements: positions are ints, with room for a work-group beyond the last
_LONGEST_RUNNING_SUM = 4096  # its work is the square of that


def _handed_on(eqn: Equation) -> int:
    """How many of the first operands no generated kernel reads, so that a stack may have any size."""
    if eqn.primitive is op_p:
        return len(eqn.invars)
    return sum(map(len, invariants(eqn))) if eqn.primitive.name in LOOPS else 0


def lacks(eqn: Equation, device: Device) -> str | None:
    """The name of what keeps an equation out of a region, or None."""
    name, handed_on = eqn.primitive.name, _handed_on(eqn)
    if name in LOOPS and has_bodies(eqn):
        inner = (lacks(each, device) for body in inner_jaxprs(eqn) for each in open_jaxpr(body)[0].eqns)
        if missing := next(filter(None, inner), None):
            return missing
    for at, aval in enumerate(each.aval for each in (*eqn.invars, *eqn.outvars)):
        size = math.prod(aval.shape) if hasattr(aval, "dtype") and aval.dtype.name in TYPES else 0
        if not size or (size > _LARGEST and at >= handed_on):  # OpenCL has no empty buffer
            return f"{name} on {aval.str_short()}"
    if eqn.primitive is op_p:
        if picks_layer(eqn) and not isinstance(eqn.invars[-1], Literal):
            return "an op on a layer that is computed"
        return None if has_kernels(eqn, device) else "an op without a kernel for this device"
    is_possible = {
        "scatter": lambda: eqn.params["update_jaxpr"] is None and moves.scatters_in_order(eqn),  # not `apply`
        "cumsum": lambda: eqn.outvars[0].aval.shape[eqn.params["axis"]] <= _LONGEST_RUNNING_SUM,
        "dot_general": lambda: eqn.outvars[0].aval.dtype != bool,
        "optimization_barrier": lambda: device.divides_exactly,  # it guards the rounding to int8
        "while": lambda: has_bodies(eqn),
    }.get(name, lambda: True)
    is_known = name in (*moves.RULES, *reductions.RULES, *LOOPS, "concatenate", "stack")
    return None if (is_known and is_possible()) or elementwise.expression(eqn) else name

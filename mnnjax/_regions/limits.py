"""Which nodes a region can run."""

import math

from mnnjax._jaxpr.function import Node, variables
from mnnjax._jaxpr.primitives import Kind, carried, rounds_operands
from mnnjax._regions.codegen import elementwise, moves, reductions
from mnnjax._regions.codegen.code import TYPES
from mnnjax._regions.codegen.op_launches import has_kernels
from mnnjax._regions.flatten import is_op, picks_layer
from opencl_ffi import Device

_LARGEST = 2**30  # Positions are ints, with room for a work-group beyond an array's last element.
_LONGEST_RUNNING_SUM = 4096  # Its work is the square of its length.


def _handed_on(node: Node) -> int:
    """Counts the first operands, which no generated kernel reads, so that a stack may have any size."""
    if is_op(node):
        return len(node.inputs)
    return carried(node.eqn).start if node.kind is Kind.LOOP else 0


def lacks(node: Node, device: Device) -> str | None:
    """Names what keeps a node out of a region, or gives None."""
    name, eqn, handed_on = node.name, node.eqn, _handed_on(node)
    if node.kind is Kind.LOOP:
        reasons = (lacks(inner, device) for body in node.bodies for inner in body.nodes)
        if missing := next(filter(None, reasons), None):
            return missing
    for at, aval in enumerate(var.aval for var in (*eqn.invars, *eqn.outvars)):
        size = math.prod(aval.shape) if hasattr(aval, "dtype") and aval.dtype.name in TYPES else 0
        if not size or (size > _LARGEST and at >= handed_on):  # OpenCL has no empty buffer.
            return f"{name} on {aval.str_short()}"
    if is_op(node):
        if picks_layer(node) and variables(node.inputs[-1:]):
            return "an op on a layer that is computed"
        return None if has_kernels(eqn, device) else "an op without a kernel for this device"
    is_possible = {
        "scatter": lambda: eqn.params["update_jaxpr"] is None and moves.scatters_in_order(eqn),  # not `apply`
        "cumsum": lambda: eqn.outvars[0].aval.shape[eqn.params["axis"]] <= _LONGEST_RUNNING_SUM,
        "dot_general": lambda: eqn.outvars[0].aval.dtype != bool and not rounds_operands(eqn),
        "optimization_barrier": lambda: device.divides_exactly,  # It guards the rounding to int8.
    }.get(name, lambda: True)
    is_known = node.kind is Kind.LOOP or name in (*moves.RULES, *reductions.RULES, "concatenate", "stack")
    return None if (is_known and is_possible()) or elementwise.expression(eqn) else name

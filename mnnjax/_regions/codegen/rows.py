"""Tells which equations can take formulas with pending reductions, so that a norm is one kernel."""

import math
from collections.abc import Sequence

from mnnjax._jaxpr.primitives import Equation
from mnnjax._regions.codegen import elementwise
from mnnjax._regions.codegen.arrays import Array, Shape, pending_in
from mnnjax._regions.codegen.moves import IDENTITIES
from mnnjax._regions.codegen.reductions import OVER_AXES

_MOST_REDUCTIONS = 4  # in one kernel


def _are_leading(axes: Sequence[int], shape: Shape) -> bool:
    """Whether these are the first axes, in order, if those of size 1 are ignored."""
    own, every = ([axis for axis in group if shape[axis] > 1] for group in (axes, range(len(shape))))
    return own == every[: len(own)]


def keeps_rows(eqn: Equation, operands: Sequence[Array]) -> bool:
    """Whether each row of the result uses only the totals of the same row."""
    pending, name, shape = pending_in(operands), eqn.primitive.name, eqn.outvars[0].aval.shape
    room = _MOST_REDUCTIONS - 1 if name in OVER_AXES else _MOST_REDUCTIONS
    if len({reduction.size for reduction in pending}) != 1 or len(pending) > room:
        return False
    if name in OVER_AXES:
        whole = operands[0].shape
        kept = [axis for axis in range(len(whole)) if axis not in eqn.params["axes"]]
        return _are_leading(kept, whole) and math.prod(shape) == pending[0].size
    if name in (*IDENTITIES, "squeeze") or (name == "reshape" and eqn.params["dimensions"] is None):
        return True
    if name != "broadcast_in_dim" and not elementwise.expression(eqn):
        return False

    def only_repeats_elements(x: Array) -> bool:
        axes = eqn.params["broadcast_dimensions"] if name == "broadcast_in_dim" else range(len(x.shape))
        return _are_leading([axis for axis, size in zip(axes, x.shape, strict=True) if size > 1], shape)

    # The items that combine a row's terms also write it, so it may be no longer.
    is_short = math.prod(shape) <= max(reduction.size * reduction.count for reduction in pending)
    return is_short and all(only_repeats_elements(x) for x in operands if x.pending)

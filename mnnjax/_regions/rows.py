"""Which equations can take formulas with pending reductions, so that a norm or a softmax is one kernel."""

import math
from collections.abc import Sequence

from mnnjax._jaxpr.primitives import Equation
from mnnjax._regions import elementwise
from mnnjax._regions.arrays import Array, Shape, pending_in
from mnnjax._regions.moves import IDENTITIES
from mnnjax._regions.reductions import OVER_AXES

_MOST_REDUCTIONS = 4  # in one kernel


def _are_leading(axes: Sequence[int], shape: Shape) -> bool:
    """Whether these are the first axes, in order, if those of size 1 are ignored."""
    own, every = ([axis for axis in each if shape[axis] > 1] for each in (axes, range(len(shape))))
    return own == every[: len(own)]


def keeps_rows(eqn: Equation, operands: Sequence[Array]) -> bool:
    """Whether each row of the result uses only the totals of the same row."""
    jobs, name, shape = pending_in(operands), eqn.primitive.name, eqn.outvars[0].aval.shape
    if len({job.size for job in jobs}) != 1 or len(jobs) + (name in OVER_AXES) > _MOST_REDUCTIONS:
        return False
    if name in OVER_AXES:
        whole = operands[0].shape
        kept = [axis for axis in range(len(whole)) if axis not in eqn.params["axes"]]
        return _are_leading(kept, whole) and math.prod(shape) == jobs[0].size
    if name in (*IDENTITIES, "squeeze") or (name == "reshape" and eqn.params["dimensions"] is None):
        return True
    if name != "broadcast_in_dim" and not elementwise.expression(eqn):
        return False

    def only_repeats_elements(x: Array) -> bool:
        axes = eqn.params["broadcast_dimensions"] if name == "broadcast_in_dim" else range(len(x.shape))
        return _are_leading([axis for axis, size in zip(axes, x.shape, strict=True) if size > 1], shape)

    # The items that combine a row's terms also write it, so it may be no longer.
    is_short = math.prod(shape) <= max(job.size * job.count for job in jobs)
    return is_short and all(only_repeats_elements(x) for x in operands if x.pending)

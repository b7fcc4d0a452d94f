"""The equations that turn one view of a weight into another."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from mnnjax._graph.axes import Axes
from mnnjax._graph.graph import Operand, Value, View
from mnnjax._jaxpr.jaxprs import Equation
from mnnjax._ops.op import FLOAT_TYPES

_HINTS = ("copy", "device_put", "name", "sharding_constraint")
_CASTS = ("convert_element_type", "stop_gradient", "pvary")


def hidden_transpose(eqn: Equation) -> Sequence[int] | None:
    """The permutation that a reshape or a broadcast applies first, if it has one."""
    if eqn.primitive.name == "broadcast_in_dim":
        order = np.argsort(eqn.params["broadcast_dimensions"]).tolist()
        return None if order == sorted(order) else order
    return eqn.params["dimensions"] if eqn.primitive.name == "reshape" else None


def rearranged(eqn: Equation, axes: Axes) -> Axes | None:
    """The axes after `eqn`, if all that it does is to transpose or reshape."""
    name, before, after = eqn.primitive.name, eqn.invars[0].aval, eqn.outvars[0].aval
    if name == "transpose":
        return axes.transpose(eqn.params["permutation"])
    if permutation := hidden_transpose(eqn):
        axes = axes.transpose(permutation)
    if name in ("reshape", "squeeze", "broadcast_in_dim", "slice", "dynamic_slice"):
        return axes.reshape(after.shape) if before.size == after.size else None
    return None


def picked_dim(shape: Sequence[int], sizes: Sequence[int]) -> int | None:
    """The dimension that a slice takes one entry of, if it takes all of the others."""
    cut = [dim for dim, size in enumerate(sizes) if size != shape[dim]]
    return cut[0] if len(cut) == 1 and sizes[cut[0]] == 1 else None


def pick_layer(view: View, dim: int, index: Value | int) -> View | None:
    """Indexes and drops `dim`, if it is the stored weight's leading axis and a matrix or more remains."""
    axis, (count, *rest) = len(view.layer), view.layer_shape
    factors = view.axes.factors([dim])
    if len(rest) < 2 or view.axes.shape[dim] != count or any(factor.axis != axis for factor in factors):
        return None
    if not view.axes.is_in_order([dim]):
        return None
    axes = Axes(view.axes.dims[:dim] + view.axes.dims[dim + 1 :])
    return dataclasses.replace(view, axes=axes, layer=(*view.layer, index))


def follow(eqn: Equation, view: View, others: Sequence[Operand]) -> View | None:
    """The view that `eqn` makes of its first operand, or None if the result is more than a view."""
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    if name in _HINTS:
        return view
    if name in _CASTS:
        is_float = result.dtype.name in FLOAT_TYPES
        return dataclasses.replace(view, casts=(*view.casts, eqn)) if is_float else None
    axes = rearranged(eqn, view.axes)
    if axes is not None:
        return dataclasses.replace(view, axes=axes)
    if name in ("slice", "dynamic_slice") and (dim := picked_dim(view.axes.shape, result.shape)) is not None:
        starts: Any = eqn.params["start_indices"] if name == "slice" else others
        layer = pick_layer(view, dim, starts[dim])
        if layer is not None:
            dims = layer.axes.dims
            return dataclasses.replace(layer, axes=Axes((*dims[:dim], (), *dims[dim:])))
    return None

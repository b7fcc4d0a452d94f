"""Views of weights, and the equations that turn one view into another."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._graph.axes import Axes
from mnnjax._jaxpr.function import Env, Operand, Value
from mnnjax._jaxpr.primitives import Equation, Kind, bind, kind_of
from mnnjax._jaxpr.witnesses import witness_indices
from mnnjax._ops.op import FLOAT_TYPES
from mnnjax._ops.resource import is_resource
from mnnjax._params.weights import restore


def clamped(index: Any, count: int) -> jax.Array | int:
    """Clamps an index as `dynamic_slice` does. One that is known stays a number."""
    if isinstance(index, int | np.generic | np.ndarray) and 0 <= int(index) < count:
        return int(index)
    index = jnp.asarray(index)  # It is narrowed last, since a large index would wrap around.
    witness_indices(index, count)
    return jnp.clip(index, 0, min(count - 1, jnp.iinfo(index.dtype).max)).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class View(Operand):
    """A weight after some casts, transposes, reshapes and picks of a layer, none of which has been run.

    For example, `stack[i].T.astype(bfloat16)` is the view of `stack` with `layer=(i,)`, its two remaining
    axes swapped, and one cast. An op can read the packed stack directly, and anything else calls `read`.
    """

    path: str
    weight: Value  # It holds a resource or an array.
    axes: Axes
    layer: tuple[Value | int, ...] = ()  # It has an index into each leading axis that has been picked from.
    casts: tuple[Equation, ...] = ()  # These leave the numbers as they are, or round them.
    is_array: bool = False  # If so, `weight` is just a value of the graph that an op reads, and has no path.

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The leading axes that have been picked from."""
        return tuple(self.weight.aval.shape[: len(self.layer)])

    @property
    def layer_shape(self) -> tuple[int, ...]:
        """The stored shape of the part of the weight that is in view."""
        return tuple(self.weight.aval.shape[len(self.layer) :])

    @property
    def computed_indices(self) -> list[Value]:
        """The indices in `layer` that are not numbers."""
        return [index for index in self.layer if isinstance(index, Value)]

    @property
    def reads(self) -> list[Value]:
        return [self.weight, *self.computed_indices]

    def indices(self, env: Env) -> list[Any]:
        """Gives the index into each leading axis."""
        return [
            index if isinstance(index, int) else clamped(index.read(env), count)
            for index, count in zip(self.layer, self.stack_shape, strict=True)
        ]

    def read(self, env: Env, backend: str = "reference") -> Any:
        """Unpacks the weight, and runs the steps. On a GPU, `backend` may allow a kernel to unpack it."""
        weight = self.weight.read(env)
        for index in self.indices(env):
            if is_resource(weight) and not weight.stack_shape:
                weight = restore(weight, backend)
            weight = jax.tree.map(lambda leaf, index=index: jnp.asarray(leaf)[index], weight)
        if is_resource(weight):
            dtypes = [cast.outvars[0].aval.dtype for cast in self.casts]
            next_dtype = next((dtype for dtype in dtypes if dtype != weight.dtype), None)
            weight = restore(weight, backend, next_dtype)
        array = self.axes.apply(jnp.asarray(weight))
        for cast in self.casts:
            (array,) = bind(cast, [array])
        return array


def has_view(operands: Sequence[Operand]) -> bool:
    return any(isinstance(operand, View) for operand in operands)


def hidden_transpose(eqn: Equation) -> Sequence[int] | None:
    """Gives the permutation that a reshape or a broadcast applies first, if it has one."""
    if eqn.primitive.name == "broadcast_in_dim":
        order = np.argsort(eqn.params["broadcast_dimensions"]).tolist()
        return None if order == sorted(order) else order
    return eqn.params["dimensions"] if eqn.primitive.name == "reshape" else None


def rearranged(eqn: Equation, axes: Axes) -> Axes | None:
    """Gives the axes after `eqn`, if all that it does is to transpose or reshape."""
    name, before, after = eqn.primitive.name, eqn.invars[0].aval, eqn.outvars[0].aval
    if name == "transpose":
        return axes.transpose(eqn.params["permutation"])
    if permutation := hidden_transpose(eqn):
        axes = axes.transpose(permutation)
    if kind_of(name) & Kind.MOVE or name in ("slice", "dynamic_slice"):
        return axes.reshape(after.shape) if before.size == after.size else None
    return None


def picked_dim(shape: Sequence[int], sizes: Sequence[int]) -> int | None:
    """Gives the dimension that a slice takes one entry of, if it takes all of the others."""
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
    """Gives the view that `eqn` makes of its first operand, or None if the result is more than a view."""
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    if kind_of(name) & (Kind.COPY | Kind.HINT):
        return view
    if kind_of(name) & (Kind.CAST | Kind.STOP_GRADIENT):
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

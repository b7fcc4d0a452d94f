"""Recognises a product, a convolution or a lookup on a view, and restates it as one of the ops."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mnnjax._graph.axes import Axes, Factor
from mnnjax._graph.views import View, has_view, picked_dim
from mnnjax._jaxpr.function import Function, Node, Operand
from mnnjax._jaxpr.primitives import Equation, rounds_operands
from mnnjax._ops.convolution.call import Window
from mnnjax._ops.op import FLOAT_TYPES
from mnnjax._weight_spec import WeightSpec

# The axes of an op's input and output other than its channels are numbered from here, so that they
# sort before the weight's own.
_ROWS = -1000


class Unmappable(Exception):
    """Says why no op can do what an equation does with a weight."""


@dataclasses.dataclass(frozen=True)
class Use:
    """An equation as an op, whose input and output have their channels last, in the weight's order.

    Attributes:
        kind: "linear", "conv", "depthwise" or "lookup".
        spec: Describes one layer of the stored weight.
        x: The input, or the ids of a lookup.
        x_axes: Describes the equation's input as a rearrangement of the op's. A lookup has none.
        x_shape: The shape of the op's input.
        y_axes: Describes the equation's output as a rearrangement of the op's.
        dtype: The type that the op runs in.
        precision: What a linear layer's equation asks for.
    """

    kind: str
    view: View
    spec: WeightSpec
    x: Operand
    x_axes: Axes | None
    x_shape: tuple[int, ...]
    y_axes: Axes
    dtype: Any
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    precision: Any = None

    @property
    def is_conv(self) -> bool:
        return self.kind in ("conv", "depthwise")

    @property
    def is_transposed(self) -> bool:
        """Whether `conv_transpose` can run it, and so skip the zeros between the input's pixels."""
        return self.is_conv and max(self.options["input_dilation"]) > max(self.options["stride"]) == 1

    @property
    def window(self) -> Window:
        """How a convolution places its kernel."""
        return Window(*(self.options[name] for name in Window._fields))

    @property
    def y_shape(self) -> tuple[int, ...]:
        """The shape of the op's result, for a product or a convolution."""
        if not self.is_conv:
            return (math.prod(self.x_shape[:-1]), 1, 1, self.spec.out_channels)
        pixels = sorted(factor for dim in self.y_axes.dims for factor in dim if factor.axis < 0)
        return (*(factor.size for factor in pixels), self.spec.out_channels)

    def fits(self, spec: WeightSpec) -> bool:
        """Tells whether a weight packed as `spec` has its axes in the roles that this use gives them."""
        if (spec.shape, spec.groups) != (self.spec.shape, self.spec.groups):
            return False
        if self.is_conv and len(spec.kernel) not in (0, len(self.x_shape) - 2):
            return False
        roles = zip(spec.shape, spec.layout, self.spec.layout, strict=True)
        return all(size == 1 or packed == used for size, packed, used in roles)

    def channels_last(self, x: jax.Array) -> jax.Array:
        assert self.x_axes is not None
        return self.x_axes.undo(jnp.asarray(x, self.dtype), self.x_shape)

    def op_input(self, x: jax.Array) -> jax.Array:
        """Gives the input as the op takes it, with the zeros of a dilated one."""
        x = self.channels_last(x)
        gaps = [step - 1 for step in self.options.get("input_dilation", ())]
        if any(gaps):
            x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, gap) for gap in (0, *gaps, 0)])
        return x


@dataclasses.dataclass(eq=False, kw_only=True)
class UseNode(Node):
    """An equation that an op can run. Until it is fused, it runs as it was written."""

    use: Use


@dataclasses.dataclass(eq=False, kw_only=True)
class UnpackingNode(Node):
    """An equation that reads a weight unpacked, for a reason that `summary` shows."""

    reason: str


def _spec(view: View, roles: Sequence[str], groups: int = 1) -> WeightSpec:
    """Carries the roles of the view's dimensions back to the stored axes."""
    found: dict[int, str] = {}
    for role, dim in zip(roles, view.axes.dims, strict=True):
        for factor in dim:
            if found.setdefault(factor.axis, role) != role:
                raise Unmappable("a reshape gives one of its axes two roles")
    axes = range(len(view.layer), view.weight.aval.ndim)
    for axis in axes:  # An axis that has no role yet has size 1.
        found.setdefault(axis, "I" if "O" in found.values() else "O")
    layout = "".join(found[axis] for axis in axes)
    if not {"I", "O"} <= set(layout):
        raise Unmappable("it has no input axis or no output axis")
    return WeightSpec(view.layer_shape, layout, view.weight.aval.dtype.name, groups)


def _dtype(eqn: Equation, view: View, *others: Any) -> Any:
    dtypes = [eqn.outvars[0].aval.dtype, *others]
    for dtype in dtypes:
        if dtype.name not in FLOAT_TYPES:
            raise Unmappable(f"the ops do not compute in {dtype.name}")
    dtype = dtypes[0] if len(set(dtypes)) == 1 else jnp.dtype(jnp.float32)
    # An op does not round its weight. It may skip a narrowing cast only if the input has that type too.
    allowed = {view.weight.aval.dtype, dtypes[-1]}
    for rounded in (cast.outvars[0].aval.dtype for cast in view.casts):
        if rounded.itemsize < 4 and rounded not in allowed:
            raise Unmappable(f"it is rounded to {rounded.name} and widened again")
    return dtype


def _linear(eqn: Equation, inputs: Sequence[Operand]) -> Use:
    left, right = (math.prod(operand.axes.shape) if isinstance(operand, View) else -1 for operand in inputs)
    side = 1 if right >= left else 0  # Of two weights, the smaller acts as the input.
    view, x, x_aval = inputs[side], inputs[1 - side], eqn.invars[1 - side].aval
    assert isinstance(view, View)
    contracting, batch = eqn.params["dimension_numbers"]
    if batch[side]:
        raise Unmappable("the product has a batch axis on the weight")
    if rounds_operands(eqn):
        raise Unmappable("the product's precision names an algorithm that rounds its operands")
    dims, source = view.axes.dims, Axes.of(x_aval.shape, _ROWS).dims
    partner = dict(zip(contracting[1 - side], contracting[side], strict=True))
    spec = _spec(view, ["I" if dim in contracting[side] else "O" for dim in range(len(dims))])
    x_axes = Axes(tuple(dims[partner[dim]] if dim in partner else source[dim] for dim in range(len(source))))
    rows = tuple(source[dim] for dim in range(len(source)) if dim not in partner)
    channels = tuple(dims[dim] for dim in range(len(dims)) if dim not in contracting[side])
    y_axes = Axes(rows + channels if side else channels + rows)
    x_shape = (*Axes(rows).shape, spec.in_channels)
    dtype, precision = _dtype(eqn, view, x_aval.dtype), eqn.params["precision"]
    return Use("linear", view, spec, x, x_axes, x_shape, y_axes, dtype, precision=precision)


def _image_axes(shape: Sequence[int], order: Sequence[int], channels: tuple[Factor, ...]) -> Axes:
    """Describes an image whose dimensions `order` are its batch, its channels and its spatial axes."""
    dims = {dim: (Factor(_ROWS + place, 1, shape[dim]),) for place, dim in enumerate(order)}
    return Axes(tuple(channels if dim == order[1] else dims[dim] for dim in range(len(shape))))


def _conv(eqn: Equation, inputs: Sequence[Operand]) -> Use:
    (x, view), params, x_aval = inputs, eqn.params, eqn.invars[0].aval
    if not isinstance(view, View):
        raise Unmappable("it is a convolution's image, not its kernel")
    x_order, (outputs, channels, *spatial), y_order = params["dimension_numbers"]
    if len(spatial) not in (1, 2):
        raise Unmappable(f"the convolution has {len(spatial)} spatial axes, and the ops take 1 or 2")
    if params["batch_group_count"] != 1:
        raise Unmappable("the convolution has batch groups")
    dims, groups = view.axes.dims, params["feature_group_count"]
    roles = {outputs: "O", channels: "I", **dict(zip(spatial, "HW"[-len(spatial) :], strict=True))}
    spec = _spec(view, [roles[dim] for dim in range(len(dims))], groups)
    is_grouped_in_order = groups == 1 or (
        view.axes.is_in_order([outputs]) and view.axes.is_in_order([channels])
    )
    if {len(dims[dim]) for dim in spatial} not in ({0}, {1}) or not is_grouped_in_order:
        raise Unmappable("a reshape makes up its spatial axes or its groups")
    x_channels = dims[channels] if groups == 1 else (Factor(0, 1, spec.in_channels),)
    return Use(
        "depthwise" if spec.is_depthwise else "conv",
        view,
        spec,
        x,
        _image_axes(x_aval.shape, x_order, x_channels),
        tuple(x_aval.shape[dim] for dim in (x_order[0], *x_order[2:], x_order[1])),
        _image_axes(eqn.outvars[0].aval.shape, y_order, dims[outputs]),
        _dtype(eqn, view, x_aval.dtype),
        {
            "stride": params["window_strides"],
            "padding": params["padding"],
            "dilation": params["rhs_dilation"],
            "input_dilation": params["lhs_dilation"],
        },
    )


def _lookup(eqn: Equation, inputs: Sequence[Operand]) -> Use:
    view, params, y_shape = inputs[0], eqn.params, eqn.outvars[0].aval.shape
    assert isinstance(view, View)
    dims, dim = view.axes.dims, picked_dim(view.axes.shape, params["slice_sizes"])
    if dim is None or not view.axes.is_in_order([dim]):
        raise Unmappable("it is indexed other than by whole rows")
    spec = _spec(view, ["O" if axis == dim else "I" for axis in range(len(dims))])
    sliced = [() if axis == dim else dims[axis] for axis in range(len(dims))]
    if eqn.primitive.name == "dynamic_slice":
        return Use("lookup", view, spec, inputs[1 + dim], None, (), Axes(tuple(sliced)), _dtype(eqn, view))
    numbers = params["dimension_numbers"]
    fills = params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    indexed = numbers.start_index_map
    if numbers.operand_batching_dims or dim not in indexed or (fills and len(indexed) > 1):
        raise Unmappable("it is indexed other than by whole rows")
    kept = (sliced[axis] for axis in range(len(dims)) if axis not in numbers.collapsed_slice_dims)
    rows = Axes.of(y_shape, _ROWS).dims
    y_axes = Axes(tuple(next(kept) if at in numbers.offset_dims else rows[at] for at in range(len(rows))))
    options = {"column": indexed.index(dim), "fill": params["fill_value"] if fills else None}
    ids_shape = eqn.invars[1].aval.shape[:-1]
    return Use("lookup", view, spec, inputs[1], None, ids_shape, y_axes, _dtype(eqn, view), options)


_MATCHERS = {
    "dot_general": _linear,
    "conv_general_dilated": _conv,
    "gather": _lookup,
    "dynamic_slice": _lookup,
}


def match(eqn: Equation, inputs: Sequence[Operand]) -> Use:
    """Restates an equation that has a view among its inputs, or raises `Unmappable`."""
    if eqn.primitive.name not in _MATCHERS:
        raise Unmappable(f"it goes into {eqn.primitive.name}")
    return _MATCHERS[eqn.primitive.name](eqn, inputs)


def find_uses(graph: Function) -> Function:
    """Marks each equation that reads a view with its use, or with the reason why it has none."""

    def marked(node: Node) -> Node:
        if node.bodies or not has_view(node.inputs):
            return node
        try:
            return UseNode(node.eqn, node.inputs, node.outputs, use=match(node.eqn, node.inputs))
        except Unmappable as reason:
            return UnpackingNode(node.eqn, node.inputs, node.outputs, reason=str(reason))

    return graph.with_nodes(map(marked, graph.nodes))

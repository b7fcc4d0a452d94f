"""Plans the calls of a body: which bias and clamp each op takes in, and which products run as one."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

from mnnjax._ops.epilogue import CLAMPS
from mnnjax._transform.axes import Axes
from mnnjax._transform.graph import Body, Node, Operand, Value
from mnnjax._transform.jaxprs import library_function
from mnnjax._transform.patterns import Neighbours
from mnnjax._transform.uses import Use, channel_dims
from mnnjax._transform.views import hidden_transpose, rearranged

_UNBOUNDED = (-math.inf, math.inf)


@dataclasses.dataclass(eq=False)
class Call:
    """A use, with the element-wise steps after it that its op can do."""

    node: Node
    use: Use
    bias: Value | None = None  # its elements are in the order of the output channels
    clamp: tuple[float, float] | None = None
    absorbed: dict[Node, Value] = dataclasses.field(default_factory=dict)  # each now passes this input on


class _Neighbours(Neighbours):
    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self.position = {node: index for index, node in enumerate(body.nodes)}

    def is_ready(self, value: Value | None, node: Node) -> bool:
        return value not in self.maker or self.position[self.maker[value]] < self.position[node]


def _bias(graph: _Neighbours, operand: Operand, axes: Axes) -> Value | None:
    """The array that `operand` spreads over the output, if it has one entry a channel."""
    dims = channel_dims(axes)
    if dims is None or not isinstance(operand, Value):
        return None
    shape, maker = operand.aval.shape, graph.maker.get(operand)
    if maker and maker.name == "broadcast_in_dim" and isinstance(maker.inputs[0], Value):
        if hidden_transpose(maker.eqn):
            return None
        operand = maker.inputs[0]
        sizes = dict(zip(maker.eqn.params["broadcast_dimensions"], operand.aval.shape, strict=True))
        shape = tuple(sizes.get(dim, 1) for dim in range(len(shape)))
    if shape != tuple(size if dim in dims else 1 for dim, size in enumerate(axes.shape)):
        return None
    # The steps that shape a bias are traced after the product, so the op takes it from before them.
    steps = {"broadcast_in_dim", "convert_element_type", "pvary", "reshape", "squeeze"}
    while (maker := graph.maker.get(operand)) and maker.name in steps:
        source = maker.inputs[0]
        if (
            hidden_transpose(maker.eqn)
            or not isinstance(source, Value)
            or source.aval.size != operand.aval.size
        ):
            break
        steps -= {maker.name} & {"convert_element_type"}  # the op's caller redoes one cast, but not two
        operand = source
    return operand


def _bounds(graph: _Neighbours, node: Node, others: list[Operand]) -> tuple[float, float] | None:
    if node.name == "custom_jvp_call":
        return CLAMPS.get(library_function(node.eqn) or "")
    if node.name in ("max", "min") and (number := graph.number(others[0])) is not None:
        return (number, math.inf) if node.name == "max" else (-math.inf, number)
    return None


def _extend(graph: _Neighbours, call: Call) -> None:
    """Follows the output for as long as it has one reader, which the op can do or which only moves it."""
    value, axes = call.node.outputs[0], call.use.y_axes
    while (node := graph.only_reader(value)) and len(node.outputs) == 1 and not node.substitute:
        others = [each for each in node.inputs if each is not value]
        if not others and (moved := rearranged(node.eqn, axes)):
            value, axes = node.outputs[0], moved
            continue
        if node.outputs[0].aval.shape != value.aval.shape:
            return
        if node.name == "add" and not call.absorbed:
            bias = _bias(graph, others[0], axes)
            # A stack's bias would have to be a stack too, but a step has only its own.
            if bias is None or call.use.view.layer or not graph.is_ready(bias, call.node):
                return
            call.bias = bias
        elif bounds := _bounds(graph, node, others):
            low, high = call.clamp or _UNBOUNDED
            if not max(bounds[0], low) <= min(bounds[1], high) or any(map(math.isnan, bounds)):
                return
            call.clamp = (max(bounds[0], low), min(bounds[1], high))
        else:
            return
        call.absorbed[node] = value
        value = node.outputs[0]


def input_key(use: Use) -> Hashable:
    """Equal for products that read the same rows of the same input, in the same layer of their stacks."""
    if use.kind != "linear" or use.x_axes is None:
        return object()
    stack_shape = use.view.weight.aval.shape[: len(use.view.layer)]
    x = use.x if isinstance(use.x, Value) else object()
    return (x, use.x_axes.shuffle, use.x_shape, use.dtype, use.view.layer, stack_shape)


def plan_calls(body: Body, takes: Callable[[Use], bool], family: Callable[[Use], Any]) -> list[list[Call]]:
    """Groups the uses that `takes` accepts. A group runs as one op, where its first node stands.

    Products merge when they have one input, one clamp and one `family`.
    """
    graph = _Neighbours(body)
    groups: list[list[Call]] = []
    latest: dict[Hashable, list[Call]] = {}
    for node in body.nodes:
        if node.use is None or not takes(node.use):
            continue
        call = Call(node, node.use)
        if call.use.kind != "lookup" and call.use.dtype == node.outputs[0].aval.dtype:
            _extend(graph, call)
        key = (input_key(call.use), call.clamp, call.bias is None, family(call.use))
        if key in latest and graph.is_ready(call.bias, latest[key][0].node):
            latest[key].append(call)
        else:
            latest[key] = [call]
            groups.append(latest[key])
    return groups

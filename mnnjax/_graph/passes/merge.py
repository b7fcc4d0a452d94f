"""Merges the products of one input, such as query, key and value, into one op."""

from collections.abc import Hashable

from mnnjax._graph.calls import Arithmetic, Call, FusedNode
from mnnjax._graph.rewriting import Context
from mnnjax._graph.uses import Use, UseNode
from mnnjax._jaxpr.function import Function, Node, Operand, Value, in_order, reads
from mnnjax._jaxpr.primitives import is_symbolic
from mnnjax._ops import policy
from mnnjax._ops.weight_format import format_of


def input_key(use: Use) -> Hashable:
    """Gives equal keys to products that read the same rows of one input, in one layer of their stacks."""
    if use.kind != "linear" or use.x_axes is None or not isinstance(use.x, Value):
        return object()
    return (use.x, use.x_axes.shuffle, use.x_shape, use.dtype, use.view.layer, use.view.stack_shape)


def merge_key(call: Call, context: Context) -> Hashable:
    """Gives equal keys to calls that become one if their weights and channel operands lie side by side."""
    if call.has_whole_operand or call.use.view.is_array or call.input_grid:
        return object()
    resource = context.resources[call.use.view.weight]
    rows = call.use.y_shape[0]
    if resource.input_rounding and not is_symbolic(rows) and not policy.merges_integers(context.target, rows):
        return object()
    steps = tuple(step.kind if isinstance(step, Arithmetic) else step for step in call.steps)
    return (
        input_key(call.use),
        steps,
        call.use.precision,
        format_of(resource).name,
        resource.input_rounding,
        *format_of(resource).options(resource).items(),
    )


def last_products(graph: Function) -> dict[Operand, int]:
    """Gives the position of the last product or effect that each value depends on, if there is one."""
    found: dict[Operand, int] = {}
    for position, node in enumerate(graph.nodes):
        earlier = [found[value] for value in reads(node.inputs) if value in found]
        if isinstance(node, UseNode | FusedNode) or node.has_effects:
            earlier.append(position)
        if earlier:
            found.update(dict.fromkeys(node.outputs, max(earlier)))
    return found


def merge(graph: Function, context: Context) -> Function:
    """Puts each product into the latest group with its key. A group takes the place of its first member."""
    if sum(isinstance(node, FusedNode) for node in graph.nodes) < 2:
        return graph
    last_product = last_products(graph)
    nodes: dict[int, Node] = dict(enumerate(graph.nodes))
    groups: dict[int, list[Call]] = {}  # The key is the position of the first member.
    latest: dict[Hashable, int] = {}
    for position, node in enumerate(graph.nodes):
        if not isinstance(node, FusedNode):
            continue
        (call,) = node.calls
        key = merge_key(call, context)
        # A group waits only for what comes before its first member, so no two wait for each other.
        waits_for = max(last_product.get(value, -1) for value in reads(node.inputs))
        if waits_for < latest.get(key, -1):
            groups[latest[key]].append(call)
            del nodes[position]
        else:
            latest[key], groups[position] = position, [call]
    if len(nodes) == len(graph.nodes):
        return graph
    nodes |= {position: FusedNode.of(calls) for position, calls in groups.items() if len(calls) > 1}
    return graph.with_nodes(in_order(list(nodes.values())))

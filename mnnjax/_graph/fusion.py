"""Plans a body: what each op takes into its epilogue, which products run as one, and in what order."""

from collections.abc import Callable, Hashable
from typing import Any

from mnnjax._graph.chains import Arithmetic, Call, follow_result
from mnnjax._graph.graph import Body, Node, Operand, Value, reads
from mnnjax._graph.patterns import Neighbours
from mnnjax._graph.uses import Use
from mnnjax._ops import policy
from mnnjax._ops.target import current_target

Group = tuple[Call, ...]  # runs as one op


def input_key(use: Use) -> Hashable:
    """Equal for products that read the same rows of the same input, in the same layer of their stacks."""
    if use.kind != "linear" or use.x_axes is None:
        return object()
    x = use.x if isinstance(use.x, Value) else object()
    return (x, use.x_axes.shuffle, use.x_shape, use.dtype, use.view.layer, use.view.stack_shape)


def _merge_key(call: Call, family: Callable[[Use], Any]) -> Hashable:
    """Equal for calls that become one when their weights and per-channel operands lie side by side."""
    if call.has_whole_operand:
        return object()
    steps = tuple(step.kind if isinstance(step, Arithmetic) else step for step in call.steps)
    return input_key(call.use), steps, family(call.use)


def _last_products(body: Body) -> dict[Operand, int]:
    """The position of the last product or effect that each value depends on, if there is one."""
    found: dict[Operand, int] = {}
    for position, node in enumerate(body.nodes):
        earlier = [found[value] for value in reads(node.inputs) if value in found]
        if node.use or node.eqn.effects:
            earlier.append(position)
        if earlier:
            found.update(dict.fromkeys(node.outputs, max(earlier)))
    return found


def _unfuse_gates_of_few_rows(calls: dict[int, Call], family: Callable[[Use], Any]) -> None:
    """For few rows a launch costs more than XLA's gating does, so a gated pair is left free to merge."""
    most_rows = policy.merged_gate_rows(current_target("reference"))
    positions = {call.output: position for position, call in calls.items()}
    for position, call in list(calls.items()):
        for other in (positions[gate] for gate in call.gates if gate in positions):
            pair = call.affine_part(), calls[other].affine_part()
            has_few_rows = call.use.y_shape[0] <= most_rows
            if has_few_rows and _merge_key(pair[0], family) == _merge_key(pair[1], family):
                calls[position], calls[other] = pair


def plan_calls(body: Body, takes: Callable[[Use], bool], family: Callable[[Use], Any]) -> list[Group]:
    """Groups the uses that `takes` accepts. Products merge if they share input, epilogue and `family`."""
    graph, last_product = Neighbours(body), _last_products(body)
    calls: dict[int, Call] = {}
    taken: set[Node] = set()
    # Backwards, so that where two results meet, the later product takes the earlier as its operand.
    for position, node in reversed(list(enumerate(body.nodes))):
        if node.use and takes(node.use):
            calls[position] = follow_result(graph, node, node.use, taken, last_product)
            taken.update(calls[position].absorbed)
    _unfuse_gates_of_few_rows(calls, family)
    groups: dict[int, Group] = {}  # by the position of the first product
    latest: dict[Hashable, int] = {}
    for position, call in reversed(calls.items()):
        key = _merge_key(call, family)
        # A group waits only for what comes before its first product, so no two wait for each other.
        waits_for = max(last_product.get(value, -1) for value in reads(call.operands))
        first = latest[key] if waits_for < latest.get(key, -1) else position
        groups[first] = (*groups.get(first, ()), call)
        if waits_for < first:
            latest[key] = first
    return list(groups.values())


def schedule(body: Body, groups: list[Group]) -> list[Node | Group]:
    """The groups and the nodes left beside them: in the body's order, but each after what it reads."""
    owner = {node: group for group in groups for call in group for node in (call.node, *call.absorbed)}
    ends = {call.last for group in groups for call in group}
    makers = {value: owner.get(node, node) for node in body.nodes for value in node.outputs}
    pending = [owner.get(node, node) for node in reversed(body.nodes) if node in ends or node not in owner]
    done: dict[Node | Group, None] = {}
    while pending:
        item = pending[-1]
        operands = item.inputs if isinstance(item, Node) else [x for call in item for x in call.operands]
        missing = [
            makers[value] for value in reads(operands) if value in makers and makers[value] not in done
        ]
        if missing:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)

"""Fuses each use with the element-wise steps after it that its op's epilogue can do.

In `relu((x @ w).reshape(2, 4, 8) + b + r)`, the pass starts at the product and follows its only reader. The
reshape just changes how the op's result is labelled. `b` varies with the channel alone and `r` with every
axis, so they become a bias and a residual. The relu is recognised by its formula. One `FusedNode` then takes
the place of the last of these equations, and keeps them all for its derivative.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax.numpy as jnp

from mnnjax._graph.axes import Axes
from mnnjax._graph.calls import Arithmetic, Call, EpilogueStep, FusedNode, Rounding
from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.passes.activations import find_activation
from mnnjax._graph.passes.merge import last_products, merge_key
from mnnjax._graph.rewriting import Context
from mnnjax._graph.rounding import RoundingNode
from mnnjax._graph.uses import UnpackingNode, Use, UseNode
from mnnjax._graph.views import rearranged
from mnnjax._jaxpr.function import Function, Node, Operand, Value
from mnnjax._jaxpr.primitives import Kind, is_symbolic, names_of
from mnnjax._ops import policy
from mnnjax._ops.epilogue import MOST_STEPS
from mnnjax._ops.weight_format import format_of


def _varying_dims(graph: Neighbours, value: Value) -> set[int]:
    """Finds the dimensions along which a value's elements may differ."""
    maker = graph.made_by(value, *names_of(Kind.BROADCAST | Kind.CAST))
    if maker is None or not isinstance(source := maker.inputs[0], Value):
        return {dim for dim, size in enumerate(value.aval.shape) if size != 1}
    places = maker.eqn.params.get("broadcast_dimensions", range(value.aval.ndim))
    return {places[dim] for dim in _varying_dims(graph, source)}


def _arithmetic(
    graph: Neighbours, node: Node, value: Value, axes: Axes, dtype: Any, last_product: Mapping[Operand, int]
) -> Arithmetic | None:
    if node.name not in ("add", "mul") and not (node.name in ("sub", "div") and node.inputs[0] is value):
        return None
    (operand,) = (other for other in node.inputs if other is not value)
    if not isinstance(operand, Value) or node.outputs[0].aval.shape != value.aval.shape:
        return None
    varying = _varying_dims(graph, operand)
    is_per_channel = all(factor.axis >= 0 for factor in axes.factors(varying))
    is_whole = all(dim in varying for dim, size in enumerate(axes.shape) if size != 1)
    # Negating or inverting a whole operand would be a pass of its own.
    is_whole = is_whole and node.name in ("add", "mul") and operand.aval.dtype == dtype
    if is_whole and is_per_channel:  # With a single row, either form would serve.
        is_activation = operand in last_product or len(graph.readers[operand]) > 1
        is_whole = is_activation and operand.aval.shape == value.aval.shape
    return Arithmetic(node.name, operand, axes, is_whole) if is_whole or is_per_channel else None


def _follow_result(
    graph: Neighbours, node: UseNode, taken: Collection[Node], last_product: Mapping[Operand, int]
) -> Call:
    """Extends a call for as long as nothing else reads its result, and no node is `taken`."""
    use = node.use
    call, value, axes = Call(node, use, use.y_axes), node.outputs[0], use.y_axes
    if use.kind == "lookup" or use.dtype != value.aval.dtype or not value.aval.size:
        return call
    if use.is_transposed:  # XLA interleaves its phases, and does the steps in the same pass.
        return call
    steps: list[EpilogueStep] = []
    nodes: list[Node] = []
    while True:
        reader = graph.only_reader(value)
        has_room = len(steps) < MOST_STEPS
        if has_room and (activation := find_activation(graph, value, use.dtype)):
            steps.append(activation[0])
            nodes += activation[1]
        elif reader is None or reader in taken or reader.eqn is None or len(reader.outputs) != 1:
            return call
        elif len(reader.inputs) == 1 and (moved := rearranged(reader.eqn, axes)):
            axes = moved
            nodes.append(reader)
        elif reader.outputs[0].aval.dtype not in (use.dtype, jnp.float32):
            return call
        elif has_room and isinstance(reader, RoundingNode) and reader.inputs[0] is value:
            steps.append(Rounding(reader.inputs[1]))
            nodes.append(reader)
        elif reader.name == "convert_element_type" or reader.kind is Kind.COPY:
            nodes.append(reader)
        elif has_room and (step := _arithmetic(graph, reader, value, axes, use.dtype, last_product)):
            steps.append(step)
            nodes.append(reader)
        else:
            return call
        value = nodes[-1].outputs[0]
        if steps and value.aval.dtype == use.dtype:  # An op's result has the type of its input.
            call = Call(node, use, axes, tuple(steps), tuple(nodes), call)


def longest_calls(graph: Function, takes: Callable[[Use], bool]) -> list[Call]:
    """Gives the longest call of each use that `takes` accepts, from the last use to the first.

    In that order, where two results meet, the later product takes the earlier as its operand.
    """
    nodes = [node for node in graph.nodes if isinstance(node, UseNode) and takes(node.use)]
    if not nodes:
        return []
    neighbours, last_product, calls = Neighbours(graph), last_products(graph), []
    taken: set[Node] = set()
    for node in reversed(nodes):
        calls.append(_follow_result(neighbours, node, taken, last_product))
        taken.update(calls[-1].absorbed)
    return calls


def _why_not_on_op(use: Use, context: Context) -> str | None:
    if use.view.is_array:
        return None
    resource, options = context.resources[use.view.weight], context.options
    if not use.fits(resource.spec):
        return f"a {use.kind} reads it as {use.spec.layout}, but it is packed as {resource.layout}"
    if use.kind == "lookup" and not format_of(resource).has_lookup:
        return "only a quantized table has a lookup op"
    if options.backend != "auto" or use.kind not in ("linear", "conv") or is_symbolic(*use.y_axes.shape):
        return None
    rows = math.prod(use.y_axes.shape) // use.spec.out_channels
    if format_of(resource).is_quantized and options.compute_dtype is not None and not resource.input_rounding:
        return None  # Only the kernels round the input.
    is_matrix = use.kind == "linear"
    return policy.why_unpack(
        context.target, resource, rows, use.dtype, is_matrix=is_matrix, precision=use.precision
    )


def _with_gates_left_out(calls: list[Call], context: Context) -> list[Call]:
    """For few rows a launch costs more than XLA's gating does, so a gated pair is left free to merge."""
    by_output = {call.output: call for call in calls}
    for output, call in list(by_output.items()):
        for gate in (gate for gate in call.gates if gate in by_output):
            own, other = call.affine_part(), by_output[gate].affine_part()
            has_few_rows = call.use.y_shape[0] <= policy.merged_gate_rows(context.target)
            if has_few_rows and merge_key(own, context) == merge_key(other, context):
                by_output[output], by_output[gate] = own, other
    return list(by_output.values())


def fuse(graph: Function, context: Context) -> Function:
    """Replaces each use, and the steps that it absorbs, with a `FusedNode`, or says why it stays with XLA."""
    replacements: dict[Node, Node | None] = {}
    calls = longest_calls(graph, lambda use: _why_not_on_op(use, context) is None)
    for call in _with_gates_left_out(calls, context):
        replacements |= dict.fromkeys((call.node, *call.absorbed))
        replacements[call.last] = FusedNode.of((call,))
    for node in graph.nodes:
        if isinstance(node, UseNode) and node not in replacements:
            reason = str(_why_not_on_op(node.use, context))
            replacements[node] = UnpackingNode(node.eqn, node.inputs, node.outputs, reason=reason)
    return graph.with_nodes(filter(None, (replacements.get(node, node) for node in graph.nodes)))

"""Computes the small operands of all of a body's ops, such as folded batch norms, in its first node."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from mnnjax._graph.axes import Axes
from mnnjax._graph.calls import Arithmetic, Call, EpilogueStep, FusedNode
from mnnjax._graph.passes.plain_convolutions import pack_array
from mnnjax._graph.rewriting import Context
from mnnjax._jaxpr.evaluation import evaluate
from mnnjax._jaxpr.function import Function, Node, Operand, Substitute, Value, ancestors, free_values
from mnnjax._jaxpr.one_kernel import FEWEST_STEPS, LONGEST_VECTOR, as_one_kernel, is_arithmetic
from mnnjax._jaxpr.primitives import Kind, is_symbolic
from mnnjax._ops import policy

_LARGEST_INPUT = 1 << 15  # An input of more elements is worth threads.
_WITHOUT_INVERSE = {"sub": "add", "div": "mul"}  # These remain once the operand is negated or inverted.


def _is_small(value: Value, limit: int) -> bool:
    return not is_symbolic(value.aval.size) and value.aval.size <= limit


def _cheap_values(graph: Function) -> dict[Operand, bool]:
    """Finds the values that follow from small inputs by a little arithmetic, and whether each needs any."""
    found: dict[Operand, bool] = {x: False for x in free_values(graph.nodes) if _is_small(x, _LARGEST_INPUT)}
    for node in graph.nodes:
        computes = is_arithmetic(node) and _is_small(node.outputs[0], LONGEST_VECTOR)
        if (computes or node.kind & Kind.MOVE) and all(operand in found for operand in node.inputs):
            found[node.outputs[0]] = computes or any(found[operand] for operand in node.inputs)
    return found


def prepare(graph: Function, context: Context) -> Function:
    """Gives each op equal calls that read the new node's outputs: vectors, and plain weights as resources."""
    calls = [call for node in graph.nodes if isinstance(node, FusedNode) for call in node.calls]
    cheap = _cheap_values(graph) if calls else {}
    uses = {
        call.use.view.weight: call.use
        for call in calls
        if call.use.view.is_array and call.use.view.weight in cheap and call.use.spec.dtype == "float32"
    }
    steps = [
        step
        for call in calls
        if call.use.spec.out_channels <= LONGEST_VECTOR
        for step in call.arithmetic
        if not step.is_whole and step.operand in cheap
        if cheap[step.operand] or step.name in _WITHOUT_INVERSE
    ]
    if len(uses) + len(steps) < FEWEST_STEPS:
        return graph
    wanted = [*(step.operand for step in steps), *uses]
    nodes = ancestors(graph.nodes, wanted)
    sources = free_values([*nodes, Node(None, wanted, [])])
    if any(any(value.aval.sharding.spec) for value in sources):
        return graph

    def compute(*arrays: jax.Array) -> list[object]:
        operands = evaluate(Function(sources, nodes, wanted), *arrays)
        vectors = [step.array(operand, ()) for step, operand in zip(steps, operands, strict=False)]
        return [*vectors, *map(pack_array, operands[len(steps) :], uses.values())]

    def run(*arrays: jax.Array) -> list[object]:
        # No derivative passes through here, since those come from the unfused equations.
        arrays = tuple(map(jax.lax.stop_gradient, arrays))
        is_gathered = policy.gathers_small_steps(context.target)
        return as_one_kernel(compute, *arrays) if is_gathered else compute(*arrays)

    vectors = [_vector_of(step) for step in steps]
    new_steps: dict[EpilogueStep, EpilogueStep] = dict(zip(steps, vectors, strict=True))
    packed = {(weight, use.spec): Value(weight.aval) for weight, use in uses.items()}

    def prepared(call: Call) -> Call:
        view = call.use.view
        view = dataclasses.replace(view, weight=packed.get((view.weight, call.use.spec), view.weight))
        steps = tuple(new_steps.get(step, step) for step in call.steps)
        return dataclasses.replace(call, use=dataclasses.replace(call.use, view=view), steps=steps)

    def reading_prepared(node: Node) -> Node:
        if not isinstance(node, FusedNode):
            return node
        return FusedNode.of(node.calls, is_joined=node.is_joined, prepared=list(map(prepared, node.calls)))

    first = Substitute(sources, [*(vector.operand for vector in vectors), *packed.values()], function=run)
    return graph.with_nodes([first, *map(reading_prepared, graph.nodes)])


def _vector_of(step: Arithmetic) -> Arithmetic:
    """Makes the step that reads `step.array(...)` as it is."""
    shape = (math.prod(factor.size for factor in step.axes.factors() if factor.axis >= 0),)
    vector = Value(jax.typeof(jax.ShapeDtypeStruct(shape, jnp.float32)))
    return Arithmetic(_WITHOUT_INVERSE.get(step.name, step.name), vector, Axes.of(shape), is_whole=False)

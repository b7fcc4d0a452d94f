"""Computes the small operands of all of a body's ops in one XLA kernel.

Each batch norm needs a reciprocal square root, and each plain weight a transpose. Left alone, these are a
hundred kernels that are all ready at once, so XLA wakes its threads for them, which then compete with ours.
"""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from mnnjax._graph.arrays import pack_array
from mnnjax._graph.axes import Axes, is_symbolic
from mnnjax._graph.chains import Arithmetic, Call, Step
from mnnjax._graph.fusion import Group
from mnnjax._graph.graph import Body, Operand, Value
from mnnjax._graph.interpreter import Env, read
from mnnjax._jaxpr.jaxprs import Equation, as_one_kernel, bind
from mnnjax._ops import policy
from mnnjax._ops.target import current_target

_FEWEST = 8  # XLA keeps this many ready kernels on one thread
_LARGEST = 1 << 15  # elements of an input; a larger one is worth threads
_LONGEST_VECTOR = 4095  # XLA may hand more arithmetic to a library, which one kernel cannot call
_MOVES = ("broadcast_in_dim", "reshape", "squeeze", "transpose")
_ARITHMETIC = ("add", "convert_element_type", "div", "mul", "neg", "rsqrt", "sqrt", "sub")


def _is_small(value: Value, limit: int = _LARGEST) -> bool:
    return not is_symbolic(value.aval.size) and value.aval.size <= limit


def is_on_short_vectors(eqn: Equation) -> bool:
    """Whether it is such a move or such arithmetic as one kernel can hold."""
    avals = (each.aval for each in (*eqn.invars, *eqn.outvars))
    return eqn.primitive.name in (*_MOVES, *_ARITHMETIC, "stop_gradient") and all(
        each.size <= _LONGEST_VECTOR and jnp.issubdtype(each.dtype, jnp.floating) for each in avals
    )


def is_worth_one_kernel(equations: Iterable[Equation]) -> bool:
    return sum(eqn.primitive.name in _ARITHMETIC for eqn in equations) >= _FEWEST


def _cheap_values(body: Body) -> dict[Operand, bool]:
    """Those that follow from small inputs by a little arithmetic, and whether they need any."""
    made = {value for node in body.nodes for value in node.outputs}
    found: dict[Operand, bool] = {}
    for node in body.nodes:
        for each in node.inputs:
            if isinstance(each, Value) and each not in made and _is_small(each):
                found[each] = False
        is_cheap = node.name in _MOVES or (
            node.name in _ARITHMETIC and _is_small(node.outputs[0], _LONGEST_VECTOR)
        )
        if is_cheap and all(each in found for each in node.inputs):
            found[node.outputs[0]] = node.name in _ARITHMETIC or any(found[each] for each in node.inputs)
    return found


def prepare(body: Body, groups: list[Group], env: Env) -> dict[Call, Call]:
    """Adds the operands to `env`, and gives for each call an equal one that reads them."""
    cheap, calls = _cheap_values(body), [call for group in groups for call in group]
    weights = {
        call.use.view.weight: call.use
        for call in calls
        if call.use.view.is_array and call.use.view.weight in cheap and call.use.spec.dtype == "float32"
    }
    steps = [
        step
        for call in calls
        if call.use.spec.out_channels <= _LONGEST_VECTOR
        for step in call.steps
        if isinstance(step, Arithmetic) and not step.is_whole and step.operand in cheap
        if cheap[step.operand] or step.name in ("sub", "div")
    ]
    needed: dict[Operand, None] = dict.fromkeys([*weights, *(step.operand for step in steps)])
    if len(weights) + len(steps) < _FEWEST:
        return {}
    nodes = []
    for node in reversed(body.nodes):
        if node.outputs and node.outputs[0] in needed:
            nodes.append(node)
            del needed[node.outputs[0]]
            needed |= dict.fromkeys(node.inputs)
    sources = [value for value in needed if isinstance(value, Value)]
    if any(any(value.aval.sharding.spec) for value in sources):
        return {}

    def compute(*contents: jax.Array) -> tuple[list[jax.Array], list[object]]:
        own: Env = dict(zip(sources, contents, strict=True))
        for node in reversed(nodes):
            (own[node.outputs[0]],) = bind(node.eqn, [read(each, own) for each in node.inputs])
        vectors = [step.array(read(step.operand, own), ()) for step in steps]
        return vectors, [pack_array(read(weight, own), use) for weight, use in weights.items()]

    # No derivative passes through here: those come from the unfused equations.
    arrays = [jax.lax.stop_gradient(read(source, env)) for source in sources]
    is_gathered = policy.gathers_small_steps(current_target("reference"))
    vectors, resources = as_one_kernel(compute, *arrays) if is_gathered else compute(*arrays)
    new_steps: dict[Step, Step] = {}
    for step, vector in zip(steps, vectors, strict=True):
        value, name = Value(jax.typeof(vector)), {"sub": "add", "div": "mul"}.get(step.name, step.name)
        env[value], new_steps[step] = vector, Arithmetic(name, value, Axes.of(vector.shape), is_whole=False)
    packed = {}
    for (weight, use), resource in zip(weights.items(), resources, strict=True):
        packed[weight, use.spec] = Value(weight.aval)
        env[packed[weight, use.spec]] = resource

    def prepared(call: Call) -> Call:
        view = call.use.view
        view = dataclasses.replace(view, weight=packed.get((view.weight, call.use.spec), view.weight))
        steps = tuple(new_steps.get(step, step) for step in call.steps)
        return dataclasses.replace(call, use=dataclasses.replace(call.use, view=view), steps=steps)

    return {call: prepared(call) for call in calls}

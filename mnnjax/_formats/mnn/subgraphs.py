"""MNN's If and While, in the form that its converter gives to ONNX's If and Loop, and to LSTM and GRU.

A subgraph is handed all that it reads as inputs, and a loop hands on even those that never change. Here such
inputs become values that the body captures, so that a shape among them stays known while tracing.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.graph import control_flow
from mnnjax._formats.graph.control_flow import Body, Run, with_bodies
from mnnjax._formats.graph.instructions import Instruction, on_images
from mnnjax._formats.graph.number_types import Typed, cast
from mnnjax._formats.graph.values import plain

COPY = on_images(lambda *values: values, results=None)
_INT = np.dtype("i4")


class _State(NamedTuple):
    """The keys of one of a loop's states: before the loop, at both ends of its body, and after it."""

    first: Hashable
    taken: Hashable
    given: Hashable
    last: Hashable


def _copies(label: str, pairs: Iterable[tuple[Hashable, Hashable]]) -> list[Instruction]:
    return [Instruction(label, COPY, [source], [target]) for source, target in pairs]


def _is_true(value: Typed) -> Typed:
    return Typed.of((plain(value.held) > 0).reshape(()))


def _branch(if_true: Run, if_false: Run, condition: Typed) -> list[Typed]:
    return control_flow.branch(if_true, if_false, _is_true(condition))


def _loop(run: Run, most: Typed, condition: Typed, *states: Typed) -> list[Typed]:
    def turn(number: Typed, goes_on: Typed, *operands: Typed) -> list[Typed]:
        flag, *results = run(cast(number, _INT), cast(goes_on, _INT), *operands)
        return [_is_true(flag), *results]

    return control_flow.loop(turn, most, _is_true(condition), *states)


def branch_instructions(
    label: str,
    branches: Sequence[Body],
    inputs: Sequence[Sequence[Hashable]],
    condition: Hashable,
    outputs: Any,
) -> list[Instruction]:
    """`inputs` has, for each of the two branches, the values that its own inputs stand for."""
    if any(len(body.outputs) != len(outputs) for body in branches):
        raise UnsupportedLayer(f"whose branches do not give its {len(outputs)} outputs")
    bodies = [
        Body([], [*_copies(label, zip(given, body.inputs, strict=True)), *body.instructions], body.outputs)
        for body, given in zip(branches, inputs, strict=True)
    ]
    return [Instruction(label, *with_bodies(_branch, bodies, [condition]), outputs)]


def loop_instructions(
    label: str, body: Body, inputs: Sequence[Hashable], outputs: Sequence[Hashable]
) -> list[Instruction]:
    """The inputs are a count, a condition and the states. The outputs are the states, then any stacks."""
    count = len(inputs) - 2
    if not 0 <= count <= len(outputs) == len(body.outputs) - 1 or len(body.inputs) != len(inputs):
        raise UnsupportedLayer("whose body does not fit its inputs and outputs")
    originals: dict[Hashable, Hashable] = {}
    for copy in (instruction for instruction in body.instructions if instruction.operator is COPY):
        originals |= {to: originals.get(of, of) for of, to in zip(copy.inputs, copy.outputs, strict=False)}
    fixed, changing = list[_State](), list[_State]()
    for state in map(_State, inputs[2:], body.inputs[2:], body.outputs[1:], outputs):
        (fixed if originals.get(state.given, state.given) == state.taken else changing).append(state)
    body = Body(
        [*body.inputs[:2], *(state.taken for state in changing)],
        [*_copies(label, ((state.first, state.taken) for state in fixed)), *body.instructions],
        [body.outputs[0], *(state.given for state in changing), *body.outputs[1 + count :]],
    )
    operator, operands = with_bodies(_loop, [body], [*inputs[:2], *(state.first for state in changing)])
    loop = Instruction(label, operator, operands, [*(state.last for state in changing), *outputs[count:]])
    return [*_copies(label, ((state.first, state.last) for state in fixed)), loop]

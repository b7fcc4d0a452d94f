"""A graph as a list of instructions, each an operator's JAX function with its attributes filled in."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.graph import number_types
from mnnjax._formats.graph.grids import OnGrid, as_declared
from mnnjax._formats.graph.number_types import Typed
from mnnjax._formats.graph.values import pixelwise, plain

MOST_NODES = 100_000
_MOST_SHOWN = 9  # operands in an error; a subgraph may capture hundreds
_MOST_KNOWN = 1 << 12  # numbers in a shape, a list of axes or the like

parameters_of = functools.cache(inspect.signature)


class Operator(NamedTuple):
    """A row of a format's table. The function takes a node's inputs, and its attributes by name.

    Attributes:
        known: The inputs that decide a shape. The function gets them as Python numbers.
        keeps_types: Whether it gets those as NumPy arrays instead.
        takes_images: Whether it can take an `Image`.
        takes_grids: The inputs that it takes as `OnGrid`, where they are held so.
        keeps_grid: Whether it only picks and moves elements of its first input, which so stay on their grid.
        reads_values: False if it reads only its input's shape.
        results: The most results that it gives, or None for any number.
        can_grow: Whether an integer result may need more bits than its operands.
        takes_typed: Whether it takes `Typed` values, and gives one or a list.
        constants: The inputs that decide a shape inside its subgraphs.
        result_types: Each result's type in the file, or the input that has it. The default is `typed_like`.
        only: The supported values of some attributes. The function gets only the attributes that it names.
    """

    function: Callable[..., Any]
    known: tuple[int, ...] = ()
    keeps_types: bool = False
    takes_images: bool = False
    takes_grids: Container[int] = ()
    keeps_grid: bool = False
    reads_values: bool = True
    results: int | None = 1
    can_grow: bool = False
    takes_typed: bool = False
    constants: tuple[int, ...] = ()
    result_types: tuple[np.dtype | int, ...] = ()
    only: Mapping[str, Collection[Any]] = {}

    def bind(self, count: int, attributes: Mapping[str, Any], context: Mapping[str, Any]) -> "Operator":
        """Fills in all attributes, and what the function asks for of `context`, for `count` inputs."""
        signature = parameters_of(self.function)
        keywords = {name: value for name, value in context.items() if name in signature.parameters}
        keywords |= attributes
        for name, allowed in self.only.items():
            value = attributes.get(name, context.get(name))
            if value is not None and not (isinstance(value, int | str) and value in allowed):
                raise UnsupportedLayer(f"with {name}={value!r:.40}")
            if name not in signature.parameters:
                keywords.pop(name, None)
        takes_any = any(taken.kind == taken.VAR_KEYWORD for taken in signature.parameters.values())
        if not takes_any and (unknown := set(keywords) - set(signature.parameters)):
            raise UnsupportedLayer(f"with the attribute {min(map(str, unknown))!r:.40}")
        try:
            signature.bind(*[None] * count, **keywords)
        except TypeError as error:
            raise UnsupportedLayer(f"with {count} inputs: {error}") from None
        return self._replace(function=functools.partial(self.function, **keywords))


def on_images(function: Callable[..., Any], *known: int, **options: Any) -> Operator:
    return Operator(function, known, takes_images=True, **options)


def elementwise(function: Callable[..., Any], **options: Any) -> Operator:
    return on_images(pixelwise(function), **options)


def _declared(value: Typed) -> Typed:
    return value._replace(held=as_declared(value.held))


class Instruction(NamedTuple):
    """`inputs` and `outputs` are the keys of values. None stands for one that is left out."""

    label: str  # for errors
    operator: Operator
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]

    def run(self, values: Sequence[Typed | None]) -> list[Typed]:
        operator = self.operator
        if operator.keeps_grid and values[0] and isinstance(source := values[0].held, OnGrid):
            (moved,) = self.run([Typed.of(source.floats), *values[1:]])
            return [values[0]._replace(held=dataclasses.replace(source, floats=moved.held))]
        if operator.reads_values:
            values = [
                _declared(value) if value and position not in operator.takes_grids else value
                for position, value in enumerate(values)
            ]
        if operator.takes_typed:
            typed = operator.function(*values)
            return [typed] if isinstance(typed, Typed) else typed
        data = [value for position, value in enumerate(values) if value and position not in operator.known]
        in_64_bits = number_types.needs_64_bits(data, operator.can_grow)

        def operand(position: int, value: Typed | None) -> Any:
            if value is None:
                return None
            if position in operator.known:
                array = _known(position, plain(number_types.cast(value, value.dtype).held))
                return array if operator.keeps_types else array.tolist()
            held = number_types.for_computing(value, in_64_bits) if operator.reads_values else value.held
            if isinstance(held, OnGrid) and not operator.takes_images:
                return dataclasses.replace(held, floats=plain(held.floats))
            return held if operator.takes_images else plain(held)

        operands = [operand(position, value) for position, value in enumerate(values)]
        with np.errstate(all="ignore"), number_types.allowing_64_bits(in_64_bits):
            results = operator.function(*operands)
        results = results if isinstance(results, list | tuple) else [results]
        if not operator.result_types:
            return [number_types.typed_like(result, data) for result in results]
        types = [data[rule].dtype if isinstance(rule, int) else rule for rule in operator.result_types]
        return list(map(Typed, results, types))


class InstructionError(Exception):
    """Says which instruction failed, on what, and why."""


def run_all(
    instructions: Sequence[Instruction], given: Mapping[Hashable, Typed], outputs: Sequence[Hashable]
) -> list[Typed]:
    """Runs the instructions in order, from the given values, and gives those whose keys are `outputs`."""
    values = dict(given)
    last_reader = {key: instruction for instruction in instructions for key in instruction.inputs}
    for key in outputs:
        last_reader.pop(key, None)
    for instruction in instructions:
        operands = [None if key is None else values[key] for key in instruction.inputs]
        try:
            results = instruction.run(operands)
            values |= {key: results[at] for at, key in enumerate(instruction.outputs) if key is not None}
        except Exception as error:  # NumPy and JAX have many ways to say that shapes do not fit
            shapes = ", ".join(
                f"{value.dtype}{list(value.held.shape)}" for value in operands[:_MOST_SHOWN] if value
            )
            raise InstructionError(f"{instruction.label} cannot run on ({shapes}): {error}") from error
        for key in instruction.inputs:  # outside jit, this frees the memory
            if last_reader.get(key) is instruction:
                values.pop(key, None)
    return [_declared(values[key]) for key in outputs]


def _known(position: int, value: Any) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"its input {position} decides a shape, so it must follow from constants and shapes alone, but "
            "it depends on an input's values"
        )
    if value.size > _MOST_KNOWN:
        raise ValueError(f"its input {position} lists {value.size} numbers; the limit is {_MOST_KNOWN}")
    return np.asarray(value)


def live_instructions(
    instructions: Sequence[Instruction], outputs: Collection[Hashable]
) -> list[Instruction]:
    """Keeps the instructions that the outputs depend on."""
    needed, live = set(outputs), []
    for instruction in reversed(instructions):
        if needed.intersection(instruction.outputs):
            needed.update(key for key in instruction.inputs if key is not None)
            live.append(instruction)
    return live[::-1]


def deciding_shapes(instructions: Sequence[Instruction], inputs: Collection[Hashable]) -> set[Hashable]:
    """Finds the values that a shape is worked out from, which must therefore stay constants."""
    traced = set(inputs)
    found: set[Hashable] = set()
    for instruction in instructions:
        if instruction.operator.reads_values and traced.intersection(instruction.inputs):
            traced.update(key for key in instruction.outputs if key is not None)
    for instruction in reversed(instructions):
        is_needed = instruction.operator.reads_values and any(key in found for key in instruction.outputs)
        fixed = instruction.operator.known + instruction.operator.constants
        chosen = (key for at, key in enumerate(instruction.inputs) if is_needed or at in fixed)
        found.update(key for key in chosen if key is not None and key not in traced)
    return found

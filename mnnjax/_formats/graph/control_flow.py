"""Branches and loops over subgraphs. Arguments are ordered and mean as in ONNX.

What is known while tracing is decided then, in Python, so shapes may depend on it. What depends on traced
values becomes `lax.cond`, `lax.scan` or `lax.while_loop`, whose results must each keep one shape.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from mnnjax._formats.graph.instructions import (
    Instruction,
    InstructionError,
    Operator,
    deciding_shapes,
    live_instructions,
    run_all,
)
from mnnjax._formats.graph.number_types import Typed, allowing_64_bits, for_computing
from mnnjax._formats.graph.values import checked_size, is_known, library, plain

MOST_NESTED = 12  # levels of subgraphs
MOST_TURNS = 10_000  # A loop, with those inside it, may take so many turns one by one.
_INDEX, _FLAG = np.dtype("i8"), np.dtype("?")

Run = Callable[..., list[Typed]]  # a body, with the values that it captures filled in
_turns: contextvars.ContextVar[Iterator[int] | None] = contextvars.ContextVar("turns", default=None)


class Body(NamedTuple):
    """A subgraph. Its instructions may also read values of the graphs around it."""

    inputs: Sequence[Hashable]
    instructions: Sequence[Instruction]
    outputs: Sequence[Hashable]


def with_bodies(
    function: Callable[..., list[Typed]], bodies: Sequence[Body], inputs: Sequence[Hashable]
) -> tuple[Operator, list[Hashable]]:
    """Makes the operator `function(*bodies, *inputs)`, and lists its inputs, then what the bodies capture."""
    bodies = [
        body._replace(instructions=live_instructions(body.instructions, body.outputs)) for body in bodies
    ]
    captures: dict[Hashable, None] = {}
    fixed: set[Hashable] = set()
    for body in bodies:
        own = {None, *body.inputs}.union(*(instruction.outputs for instruction in body.instructions))
        reads = itertools.chain(*(instruction.inputs for instruction in body.instructions), body.outputs)
        captures |= {key: None for key in reads if key not in own}
        fixed |= deciding_shapes(body.instructions, body.inputs)

    def operator(*values: Typed) -> list[Typed]:
        captured = dict(zip(captures, values[len(inputs) :], strict=True))

        def run(body: Body, *operands: Typed) -> list[Typed]:
            given = captured | dict(zip(body.inputs, operands, strict=True))
            return run_all(body.instructions, given, body.outputs)

        return function(*(functools.partial(run, body) for body in bodies), *values[: len(inputs)])

    constants = tuple(place for place, key in enumerate(captures, len(inputs)) if key in fixed)
    return Operator(operator, takes_typed=True, results=None, constants=constants), [*inputs, *captures]


def _arrays(values: Sequence[Typed]) -> list[Any]:
    """Gives each value in a form that depends on its type in the file alone, as JAX's control flow needs."""
    arrays = []
    for value in values:
        with allowing_64_bits(value.dtype.kind in "iu"):
            arrays.append(jnp.asarray(plain(for_computing(value, value.dtype.kind in "iu"))))
    return arrays


def _typed(arrays: Sequence[Any], like: Sequence[Typed]) -> list[Typed]:
    return [Typed(array, value.dtype) for array, value in zip(arrays, like, strict=True)]


def _number(value: Typed) -> Any:
    """Gives the one number in a value, or None if it is traced."""
    return None if isinstance(plain(value.held), jax.core.Tracer) else np.asarray(plain(value.held)).item()


def _stand_in(error: Exception, is_taken: Any, results: Sequence[Any]) -> Any:
    """Replaces a branch that cannot run on these shapes. As in the runtimes, it fails only if it is taken."""

    def refuse(is_taken: Any) -> np.bool:
        if is_taken:
            raise ValueError(f"The inputs chose a branch whose {error}")
        return np.False_

    zero = jax.pure_callback(refuse, jax.ShapeDtypeStruct((), _FLAG), is_taken, vmap_method="sequential")
    with allowing_64_bits(True):
        return [jnp.full(result.shape, zero, result.dtype) for result in results]


def branch(if_true: Run, if_false: Run, condition: Typed) -> list[Typed]:
    if (choice := _number(condition)) is not None:
        return if_true() if choice else if_false()
    choice, functions = plain(condition.held).reshape(()), []
    errors: list[InstructionError] = []
    forms: list[Any] = []  # the shapes and types that each branch gives, if it can run
    like: list[Typed] = []

    def arrays_of(run: Run) -> list[Any]:
        like[:] = run()
        return _arrays(like)

    for run, is_taken in ((if_true, choice), (if_false, ~choice)):
        try:
            jaxpr, form = jax.make_jaxpr(functools.partial(arrays_of, run), return_shape=True)()
        except InstructionError as error:
            errors.append(error)
            functions.append(lambda is_taken=is_taken: _stand_in(errors[0], is_taken, forms[0]))
        else:
            forms.append(form)
            functions.append(jaxpr_as_fun(jaxpr))
    if not forms:
        raise errors[0]
    shapes = [[result.shape for result in form] for form in forms]
    if shapes[0] != shapes[-1]:
        raise ValueError(
            f"an input's values choose between results of the shapes {shapes[0]} and {shapes[1]}"
        )
    return _typed(jax.lax.cond(choice, *functions), like)


def _scanned(run: Run, states: Sequence[Typed], sequences: Sequence[Typed], length: int) -> list[Typed]:
    """`run` takes the states and an item of each sequence, and gives states and an item of each result."""
    like: list[Typed] = []

    def turn(arrays: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
        like[:] = run(*_typed(arrays, states), *_typed(items, sequences))
        for value in like[len(states) :]:
            checked_size(length, *value.held.shape)
        results = _arrays(like)
        return results[: len(states)], results[len(states) :]

    last, stacked = jax.lax.scan(turn, _arrays(states), _arrays(sequences), length)
    return _typed([*last, *stacked], like)


def _moved(value: Typed, source: int, destination: int, *, is_reversed: int) -> Typed:
    """Moves an axis to or from the front. A reversal is along that axis."""
    with allowing_64_bits(value.held.dtype in (np.int64, np.uint64)):
        array = jnp.moveaxis(plain(value.held), source, destination)
        return Typed(jnp.flip(array, destination) if is_reversed else array, value.dtype)


def scan(
    run: Run,
    *operands: Typed,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Typed]:
    count = len(operands) - num_scan_inputs
    given = itertools.zip_longest(operands[count:], scan_input_axes, scan_input_directions, fillvalue=0)
    sequences = [_moved(value, axis, 0, is_reversed=way) for value, axis, way in given]  # type: ignore[arg-type]
    results = _scanned(run, operands[:count], sequences, len(sequences[0].held))
    made = itertools.zip_longest(results[count:], scan_output_axes, scan_output_directions, fillvalue=0)
    return results[:count] + [_moved(value, 0, axis, is_reversed=way) for value, axis, way in made]  # type: ignore[arg-type]


def _counted_loop(run: Run, count: int, condition: Typed, states: Sequence[Typed]) -> list[Typed]:
    """Runs a loop that never ends early as a scan, so that it is traced once and can be differentiated."""

    def turn(number: Typed, *operands: Typed) -> list[Typed]:
        goes_on, *results = run(Typed(number.held, _INDEX), condition, *operands)
        if count and not _number(goes_on):
            raise ValueError("it may end early")
        return [Typed.of(number.held + 1), *results]

    return _scanned(turn, [Typed.of(np.int32(0)), *states], [], checked_size(count))[1:]


def _open_loop(run: Run, first: int, most: Typed, condition: Typed, states: Sequence[Typed]) -> list[Typed]:
    """Takes the turns from `first` on, of a loop whose end depends on traced values."""
    (limit,) = _arrays([most])
    with allowing_64_bits(True):
        limit = limit.reshape(()).clip(0, np.iinfo(np.int32).max).astype(np.int32)

    def turn(carry: list[Any]) -> list[Any]:
        number, goes_on, *arrays = carry
        results = run(Typed(number, _INDEX), Typed(goes_on, _FLAG), *_typed(arrays, states))
        if len(results) > 1 + len(states):
            raise ValueError("the size of its stacked results depends on an input's values")
        goes_on, *arrays = _arrays(results)
        return [number + 1, goes_on.reshape(carry[1].shape), *arrays]

    start = [np.int32(first), *_arrays([condition, *states])]
    end = jax.lax.while_loop(lambda carry: (carry[0] < limit) & carry[1].reshape(()), turn, start)
    return _typed(end[2:], states)


def _stacked(items: Sequence[Typed]) -> Typed:
    dtype, held = items[0].dtype, [item.held for item in items]
    arrays = held if all(map(is_known, held)) else _arrays(items)
    with allowing_64_bits(dtype.kind in "iu"):
        return Typed(library(*arrays, shape=(len(arrays), *arrays[0].shape)).stack(arrays), dtype)


def _unrolled_loop(run: Run, most: Typed, condition: Typed, states: Sequence[Typed]) -> list[Typed]:
    """Takes turns one by one, for as long as it is known whether there is another."""
    count, turns, rows = _number(most), _turns.get(), []
    assert turns
    for number in itertools.count():
        goes_on = _number(condition)
        if count is None or goes_on is None:
            return _open_loop(run, number, most, condition, states)
        if number >= count or not goes_on:
            break
        if next(turns) >= MOST_TURNS:
            raise ValueError(f"it takes over {MOST_TURNS} turns one by one, the limit")
        condition, *results = run(Typed.of(np.array(number, _INDEX)), condition, *states)
        states = results[: len(states)]
        rows.append(results[len(states) :])
    return [*states, *map(_stacked, zip(*rows, strict=True))]


def loop(run: Run, most: Typed | None = None, condition: Typed | None = None, *states: Typed) -> list[Typed]:
    """Gives the last states, and then each further result of the body, stacked over the turns."""
    most = most or Typed.of(np.array(np.iinfo(_INDEX).max))
    condition = condition or Typed.of(np.array(True))
    count, starts = _number(most), _number(condition)
    token = _turns.set(_turns.get() or itertools.count())
    try:
        if count is not None and starts is not None:
            # This fails if the shapes change from turn to turn, or follow from the turn's number.
            with contextlib.suppress(InstructionError, TypeError, ValueError):
                return _counted_loop(run, max(count, 0) if starts else 0, condition, states)
        return _unrolled_loop(run, most, condition, states)
    finally:
        _turns.reset(token)

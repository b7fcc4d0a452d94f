"""Writes the primitives that only move elements as index arithmetic."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from mnnjax._jaxpr.primitives import Equation, Kind, names_of
from mnnjax._regions.codegen.arrays import Array, Shape, Update, constant, formula
from mnnjax._regions.codegen.code import TYPES, Code, number

IDENTITIES = (*names_of(Kind.COPY | Kind.STOP_GRADIENT), "name", "optimization_barrier")
Item = TypeVar("Item")
_ZERO = constant(0, np.int32)
_MODES = jax.lax.GatherScatterMode


def replaced(items: Sequence[Item], axis: int, item: Item) -> tuple[Item, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _moved(
    x: Array, shape: Sequence[int], source: Callable[[Code, list[str]], Sequence[str]], *indices: Array
) -> Array:
    """`source` gives the coordinates in `x` of those in the result."""

    def element(code: Code, at: str) -> str:
        return x.at(code, source(code, code.coordinates(at, shape)))

    return formula(shape, x.dtype, element, x, *indices)


def broadcast_to(x: Array, shape: Shape, axes: Sequence[int] | None = None) -> Array:
    axes = range(len(x.shape)) if axes is None else axes
    if x.size == np.prod(shape) and list(axes) == sorted(axes):
        return x.reshape(shape)
    return _moved(x, shape, lambda code, own: [own[axis] for axis in axes])


def transpose(x: Array, order: Sequence[int]) -> Array:
    shape, long_axes = [x.shape[axis] for axis in order], [axis for axis in order if x.shape[axis] != 1]
    if long_axes == sorted(long_axes):
        return x.reshape(shape)
    return _moved(x, shape, lambda code, own: [own[axis] for axis in np.argsort(order)])


def sliced(x: Array, shape: Shape, starts: Sequence[int], steps: Sequence[int] | None = None) -> Array:
    if shape == x.shape and not any(starts):
        return x

    def source(at: str, start: int, step: int) -> str:
        return at if (start, step) == (0, 1) else f"{start} + ({at}) * {step}"

    return _moved(x, shape, lambda code, own: list(map(source, own, starts, steps or [1] * len(shape))))


def _clamped(code: Code, value: str, last: int) -> str:
    """Clamps an index before it is narrowed, since a large index would wrap around."""
    return code.let(f"{value} < 0 ? 0 : (ulong){value} > {last} ? {last} : {value}")


def _shifted(code: Code, own: list[str], starts: Sequence[Array], whole: Shape, part: Shape) -> list[str]:
    return [
        at if size == length else f"{at} + {_clamped(code, start.element(code, '0'), size - length)}"
        for at, start, size, length in zip(own, starts, whole, part, strict=True)
    ]


def _dynamic_slice(x: Array, shape: Shape, starts: Sequence[Array]) -> Array:
    return _moved(x, shape, lambda code, own: _shifted(code, own, starts, x.shape, shape), *starts)


def _dynamic_update(x: Array, values: Array, *starts: Array) -> Update:
    def where(code: Code, at: str) -> tuple[str, str]:
        own = _shifted(code, code.coordinates(at, values.shape), starts, x.shape, values.shape)
        return code.position(own, x.shape), "1"

    return Update(x, values, starts, where)


def picked(stack: Array, index: Array) -> Array:
    """Returns stack[index]."""
    shape = stack.shape[1:]
    return _dynamic_slice(stack, (1, *shape), [index, *[_ZERO] * len(shape)]).reshape(shape)


def put(stack: Array, index: Array, x: Array) -> Update:
    """Returns the update stack[index] = x."""
    return _dynamic_update(stack, x.reshape((1, *x.shape)), index, *[_ZERO] * len(x.shape))


def unpadded(
    code: Code, own: Sequence[str], shape: Shape, lows: Sequence[int], gaps: Sequence[int]
) -> tuple[list[str], str]:
    """Returns the coordinates in an array of those in its padded form, and whether they are no padding."""
    coordinates, conditions = [], []
    for at, size, low, gap in zip(own, shape, lows, gaps, strict=True):
        spread = code.let(f"{at} - ({low})")
        coordinates.append(f"{spread} / {gap}" if gap > 1 else spread)
        is_in_range = f"(uint){spread} <= {(size - 1) * gap}u"
        conditions.append(f"{is_in_range} && {spread} % {gap} == 0" if gap > 1 else is_in_range)
    return coordinates, " && ".join(conditions) or "1"


def _pad(eqn: Equation, shape: Shape, x: Array, fill: Array) -> Array:
    config = eqn.params["padding_config"]
    lows, gaps = [low for low, _, _ in config], [gap + 1 for _, _, gap in config]

    def element(code: Code, at: str) -> str:
        own, is_inside = unpadded(code, code.coordinates(at, shape), x.shape, lows, gaps)
        return code.choose(x.dtype, is_inside, lambda: x.at(code, own), lambda: fill.element(code, "0"))

    return formula(shape, x.dtype, element, x, fill)


def joined(first: Array, second: Array, axis: int) -> Array:
    edge = first.shape[axis]
    shape = replaced(first.shape, axis, edge + second.shape[axis])

    def element(code: Code, at: str) -> str:
        own = code.coordinates(at, shape)
        later = replaced(own, axis, f"{own[axis]} - {edge}")
        branches = lambda: first.at(code, own), lambda: second.at(code, later)
        return code.choose(first.dtype, f"{own[axis]} < {edge}", *branches)

    return formula(shape, first.dtype, element, first, second)


def _split(x: Array, axis: int, sizes: Sequence[int]) -> list[Array]:
    origin, parts = [0] * len(x.shape), zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    return [sliced(x, replaced(x.shape, axis, size), replaced(origin, axis, start)) for start, size in parts]


def _indexed(
    code: Code, own: list[str], indices: Array, whole: Shape, part: Sequence[int], numbers: Sequence[Any]
) -> tuple[list[str], str]:
    """Returns the coordinates that a gather reads or a scatter writes, clamped, and whether they were inside.

    `numbers` are the five dimension numbers of either, and `part` is the shape of one slice.
    """
    window_axes, collapsed, indexed, batch_axes, index_batch_axes = numbers
    batch = [at for axis, at in enumerate(own) if axis not in window_axes]
    coordinates, conditions = ["0"] * len(whole), []
    kept = (axis for axis in range(len(whole)) if axis not in (*collapsed, *batch_axes))
    for axis, window_axis in zip(kept, window_axes, strict=True):
        coordinates[axis] = own[window_axis]
    for axis, index_axis in zip(batch_axes, index_batch_axes, strict=True):
        coordinates[axis] = batch[index_axis]
    for column, axis in enumerate(indexed):
        start = indices.at(code, [*batch, str(column)])
        inside = _clamped(code, start, whole[axis] - part[axis])
        coordinates[axis] += f" + {inside}"
        conditions.append(f"{inside} == {start}")
    return coordinates, " && ".join(conditions) or "1"


def _gather(eqn: Equation, shape: Shape, x: Array, indices: Array) -> Array:
    params, numbers = eqn.params, eqn.params["dimension_numbers"]

    def element(code: Code, at: str) -> str:
        own = code.coordinates(at, shape)
        source, is_inside = _indexed(code, own, indices, x.shape, params["slice_sizes"], numbers)
        value = x.at(code, source)
        if params["mode"] != _MODES.FILL_OR_DROP:
            return value
        return code.let(f"{is_inside} ? {value} : {number(params['fill_value'], x.dtype)}", x.dtype)

    return formula(shape, x.dtype, element, x, indices)


def scatters_in_order(eqn: Equation) -> bool:
    """Whether no two values can land in one place, where the last would have to win."""
    batched, shape = eqn.params["dimension_numbers"].scatter_indices_batching_dims, eqn.invars[1].aval.shape
    is_single = all(size == 1 or axis in batched for axis, size in enumerate(shape[:-1]))
    return is_single or (eqn.params["unique_indices"] and eqn.params["mode"] != _MODES.CLIP)


def _scattered_part(eqn: Equation) -> Shape:
    numbers, (whole, _, values) = eqn.params["dimension_numbers"], (var.aval.shape for var in eqn.invars)
    sizes, single = (values[axis] for axis in numbers[0]), (*numbers[1], *numbers[3])
    return tuple(1 if axis in single else next(sizes) for axis in range(len(whole)))


def window_of(update: Equation) -> Shape | None:
    """Gives the shape of the one block that an update writes, or None if it writes several."""
    if update.primitive.name == "dynamic_update_slice":
        return update.invars[1].aval.shape
    return _scattered_part(update) if set(update.invars[1].aval.shape[:-1]) <= {1} else None


def _scatter(eqn: Equation, shape: Shape, x: Array, indices: Array, values: Array) -> Update:
    numbers, part = eqn.params["dimension_numbers"], _scattered_part(eqn)

    def where(code: Code, at: str) -> tuple[str, str]:
        own, is_inside = _indexed(code, code.coordinates(at, values.shape), indices, shape, part, numbers)
        return code.position(own, shape), "1" if eqn.params["mode"] == _MODES.CLIP else is_inside

    return Update(x, values, [indices], where)


def _iota(eqn: Equation, shape: Shape) -> Array:
    dtype, axis = np.dtype(eqn.params["dtype"]).name, eqn.params["dimension"]

    def element(code: Code, at: str) -> str:
        return code.rounded(f"({TYPES[dtype]})({code.coordinates(at, shape)[axis]})", dtype)

    return formula(shape, dtype, element)


def _reverse(eqn: Equation, shape: Shape, x: Array) -> Array:
    steps = [-1 if axis in eqn.params["dimensions"] else 1 for axis in range(len(shape))]
    starts = [size - 1 if step < 0 else 0 for size, step in zip(shape, steps, strict=True)]
    return sliced(x, shape, starts, steps)


def _reshape(eqn: Equation, shape: Shape, x: Array) -> Array:
    return transpose(x, eqn.params["dimensions"] or range(len(x.shape))).reshape(shape)


def _unstack(eqn: Equation, shape: Shape, x: Array) -> list[Array]:
    return [part.reshape(shape) for part in _split(x, eqn.params["axis"], [1] * len(eqn.outvars))]


def _tile(eqn: Equation, shape: Shape, x: Array) -> Array:
    return _moved(x, shape, lambda code, own: list(map("({}) % {}".format, own, x.shape)))


# Each takes the equation, its first result's shape, and its operands.
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(IDENTITIES, lambda eqn, shape, *xs: list(xs)),
    "broadcast_in_dim": lambda eqn, shape, x: broadcast_to(x, shape, eqn.params["broadcast_dimensions"]),
    "dynamic_slice": lambda eqn, shape, x, *starts: _dynamic_slice(x, shape, starts),
    "dynamic_update_slice": lambda eqn, shape, *operands: _dynamic_update(*operands),
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "scatter": _scatter,
    "slice": lambda eqn, shape, x: sliced(x, shape, eqn.params["start_indices"], eqn.params["strides"]),
    "split": lambda eqn, shape, x: _split(x, eqn.params["axis"], eqn.params["sizes"]),
    "squeeze": lambda eqn, shape, x: x.reshape(shape),
    "tile": _tile,
    "transpose": lambda eqn, shape, x: transpose(x, eqn.params["permutation"]),
    "unstack": _unstack,
}

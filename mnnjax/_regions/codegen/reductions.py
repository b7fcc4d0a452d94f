"""Writes the primitives whose every element combines many terms: reductions, windows and products."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from mnnjax._jaxpr.primitives import Equation
from mnnjax._ops.resource import ceil_div
from mnnjax._regions.codegen.arrays import Array, Reduction, Shape, formula, pending_in
from mnnjax._regions.codegen.code import TYPES, Code, is_float
from mnnjax._regions.codegen.elementwise import mapped, neutral, template
from mnnjax._regions.codegen.moves import broadcast_to, replaced, transpose, unpadded

_FEW, _STRETCH = 32, 1024  # elements that leave a device idle, and the terms that a work-group then takes
Store = Callable[[Array], Array]  # runs a kernel, unless the array is in memory already


def _reduced(name: str, x: Array, axes: Sequence[int]) -> Reduction:
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape, sizes = (tuple(x.shape[axis] for axis in group) for group in (kept, sorted(axes)))
    ordered = transpose(x, [*kept, *sorted(axes)])

    def term(code: Code, at: str, step: str) -> str:
        return ordered.at(code, [*code.coordinates(at, shape), *code.coordinates(step, sizes)])

    is_contiguous = max((axis for axis, size in enumerate(x.shape) if size > 1), default=0) in axes
    return Reduction(name, shape, x.dtype, math.prod(sizes), term, [x], is_contiguous)


def _spread(whole: Reduction, store: Store) -> Reduction:
    """One work-group combines an element's terms. So of a few long elements, stretches are combined first."""
    if whole.size >= _FEW or whole.count < _FEW * _STRETCH or pending_in(whole.operands):
        return whole
    stretches, wide = ceil_div(whole.count, _STRETCH), "float32" if is_float(whole.dtype) else whole.dtype

    def term(code: Code, at: str, step: str) -> str:
        element, stretch = code.coordinates(at, (whole.size, stretches))
        own = code.let(f"{stretch} * {_STRETCH} + {step}")
        is_inside, start = f"{own} < {whole.count}", neutral(whole.name, wide)
        return code.choose(wide, is_inside, lambda: whole.term(code, element, own), lambda: start)

    first = dataclasses.replace(whole, shape=(whole.size, stretches), dtype=wide, count=_STRETCH, term=term)
    parts = store(first.as_array())
    second = dataclasses.replace(whole, count=stretches, operands=[parts])
    return dataclasses.replace(second, term=lambda code, at, step: parts.at(code, [at, step]))


def _arg_extreme(name: str, eqn: Equation, shape: Shape, store: Store, x: Array) -> Reduction:
    """Finds the first place of the extreme value, which is a NaN if there is one."""
    (axis,), dtype, x = eqn.params["axes"], np.dtype(eqn.params["index_dtype"]).name, store(x)
    extreme = store(_spread(_reduced(name, x, [axis]), store).as_array())
    extreme = extreme.reshape((*shape[:axis], 1, *shape[axis:]))
    places = formula(x.shape, dtype, lambda code, at: code.coordinates(at, x.shape)[axis])
    text = f"{{0}} == {{1}} || {{0}} != {{0}} ? {{2}} : {x.shape[axis] - 1}"
    return _reduced("min", mapped(text, x.shape, dtype, x, broadcast_to(extreme, x.shape), places), [axis])


def _window(name: str, eqn: Equation, shape: Shape, store: Store, x: Array) -> Reduction:
    params, x = eqn.params, store(x)
    window, lows = params["window_dimensions"], [low for low, _ in params["padding"]]

    def term(code: Code, at: str, step: str) -> str:
        own, taps = code.coordinates(at, shape), code.coordinates(step, window)
        by_axis = zip(own, params["window_strides"], taps, params["window_dilation"], strict=True)
        padded = [f"({output}) * {stride} + ({tap}) * {gap}" for output, stride, tap, gap in by_axis]
        source, is_inside = unpadded(code, padded, x.shape, lows, params["base_dilation"])
        return code.choose(x.dtype, is_inside, lambda: x.at(code, source), lambda: neutral(name, x.dtype))

    return Reduction(name, shape, x.dtype, math.prod(window), term, [x])


def _running_sum(eqn: Equation, shape: Shape, store: Store, x: Array) -> Reduction:
    axis, x, sign = eqn.params["axis"], store(x), ">=" if eqn.params["reverse"] else "<="

    def term(code: Code, at: str, step: str) -> str:
        own = code.coordinates(at, shape)
        value = x.at(code, replaced(own, axis, step))
        return code.let(f"{step} {sign} {own[axis]} ? {value} : 0", x.dtype)

    return Reduction("add", shape, x.dtype, shape[axis], term, [x])


def _product(eqn: Equation, shape: Shape, store: Store, *operands: Array) -> Reduction:
    """It keeps no tile in local memory, so it suits attention's leftovers and adapters, not large weights."""
    (summed, batch), dtype = eqn.params["dimension_numbers"], eqn.outvars[0].aval.dtype.name
    arrays, sizes = list(map(store, operands)), [operands[0].shape[axis] for axis in summed[0]]
    free = [sorted({*range(len(x.shape))} - {*summed[side], *batch[side]}) for side, x in enumerate(arrays)]

    def term(code: Code, at: str, step: str) -> str:
        own, inner, factors = code.coordinates(at, shape), code.coordinates(step, sizes), []
        for side, x in enumerate(arrays):
            first = len(batch[0]) + side * len(free[0])
            values = [*own[: len(batch[0])], *own[first : first + len(free[side])], *inner]
            by_axis = dict(zip((*batch[side], *free[side], *summed[side]), values, strict=True))
            factors.append(f"({TYPES[dtype]}){x.at(code, [by_axis[axis] for axis in sorted(by_axis)])}")
        return code.let(template("mul", dtype).format(*factors), dtype)

    is_contiguous = len(arrays[1].shape) - 1 in summed[1]
    return Reduction("add", shape, dtype, math.prod(sizes), term, arrays, is_contiguous)


def _over_axes(name: str, eqn: Equation, shape: Shape, store: Store, x: Array) -> Reduction:
    return _reduced(name, x, eqn.params["axes"])


_IN_WINDOWS = {"sum": "add", "max": "max", "min": "min"}
_COMBINED_BY = _IN_WINDOWS | {"prod": "mul", "and": "and", "or": "or"}
OVER_AXES = {f"reduce_{name}": functools.partial(_over_axes, step) for name, step in _COMBINED_BY.items()}
# Each takes the equation, its result's shape, a `Store`, and its operands.
RULES: dict[str, Callable[..., Reduction]] = {
    **OVER_AXES,
    **{f"reduce_window_{name}": functools.partial(_window, step) for name, step in _IN_WINDOWS.items()},
    **{f"arg{name}": functools.partial(_arg_extreme, name) for name in ("max", "min")},
    "cumsum": _running_sum,
    "dot_general": _product,
}


def result_of(eqn: Equation, operands: Sequence[Array], store: Store) -> Array:
    whole = RULES[eqn.primitive.name](eqn, eqn.outvars[0].aval.shape, store, *operands)
    return _spread(whole, store).as_array()

"""Restates a function without calls, and with each op as its kernels will take it.

A kernel's buffers are bound once, so a scan over stacked weights is unrolled, and its index becomes a number.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._jaxpr.jaxprs import Equation, bind, inner_call, open_jaxpr, scan_counts
from mnnjax._ops.op import Op, Operands
from mnnjax._ops.planning import select
from mnnjax._ops.policy import Placement
from mnnjax._ops.primitive import op_p
from mnnjax._ops.resource import as_kernels_read
from mnnjax._regions.function import Function, Variable, has_bodies, inner_jaxprs, rebuilt, variables
from opencl_ffi import Device

_LONGEST_STACK = 512  # layers that are unrolled, and so the largest array of indices that is folded
# Every layer computes the same positions and masks. Repeats of these are merged, as XLA would merge them.
_REPEATED = (
    *("add", "sub", "mul", "min", "max", "clamp", "and", "lt", "le", "gt", "ge", "select_n", "cos", "sin"),
    *("broadcast_in_dim", "convert_element_type", "iota", "reshape", "squeeze", "transpose"),
)


def walk(equations: Sequence[Equation]) -> Iterator[Equation]:
    """With those inside calls and control flow."""
    for eqn in equations:
        yield eqn
        for inner in inner_jaxprs(eqn) or filter(None, [inner_call(eqn)]):
            yield from walk(open_jaxpr(inner)[0].eqns)


def picks_layer(eqn: Equation) -> bool:
    return eqn.primitive is op_p and len(eqn.invars) > len(eqn.params["op"].types.leaves)


def _layer_sources(function: Function) -> set[int]:
    """The inputs from which ops compute the layers that they pick."""
    needed: set[Variable] = set()
    for eqn in reversed(function.equations):
        if needed.intersection(eqn.outvars):
            needed.update(variables(eqn.invars))
        if picks_layer(eqn):
            needed.update(variables(eqn.invars[-1:]))
        elif called := inner_call(eqn) or (eqn.params["jaxpr"] if eqn.primitive.name == "scan" else None):
            inner, constants = Function.of(called)
            sources = [at - len(constants) for at in _layer_sources(inner) if at >= len(constants)]
            needed.update(variables([eqn.invars[at] for at in sources]))
    return {at for at, each in enumerate(function.inputs) if each in needed}


def _is_over_layers(eqn: Equation, operands: Sequence[Any]) -> bool:
    """Whether a scan's ops pick other layers in each step, by indices that are known."""
    body, constants = Function.of(eqn.params["jaxpr"])
    changing = [
        at - len(constants) for at in _layer_sources(body) if at >= len(constants) + scan_counts(eqn)[0]
    ]
    return (
        bool(changing)
        and 0 < eqn.params["length"] <= _LONGEST_STACK
        and all(_is_known(operands[at]) for at in changing)
    )


def _is_known(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and np.size(value) <= _LONGEST_STACK


def _folded(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """Arithmetic on known indices is done now."""
    results = [each.aval for each in eqn.outvars]
    is_index = all(x.dtype in (np.int32, np.bool_) and math.prod(x.shape) <= _LONGEST_STACK for x in results)
    if eqn.effects or not is_index or not all(map(_is_known, operands)):
        return bind(eqn, operands)
    with jax.ensure_compile_time_eval():
        return [np.asarray(each) for each in bind(eqn, operands)]


@dataclasses.dataclass
class _Flattener:
    """Of one trace, whose tracers it holds."""

    device: Device
    _opened: dict[int, Any] = dataclasses.field(default_factory=dict)
    _results: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def inline(self, closed: Any, *arguments: Any) -> list[Any]:
        if id(closed) not in self._opened:
            self._opened[id(closed)] = (*Function.of(closed), closed)
        function, constants, _ = self._opened[id(closed)]
        return function.run(*constants, *arguments, step=self.step)

    def step(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if called := inner_call(eqn):
            return self.inline(called, *operands)
        if eqn.primitive is op_p:
            op, placement = eqn.params["op"], eqn.params["placement"]
            if placement.is_automatic:
                placement = dataclasses.replace(placement, device=self.device, is_open=True)
            return [self._op(placement, op, op.unflatten(operands))]
        if eqn.primitive.name == "scan" and _is_over_layers(eqn, operands):
            return self._unrolled(eqn, operands)
        if has_bodies(eqn):
            bodies = (Function.of(each) for each in inner_jaxprs(eqn))
            return rebuilt(eqn, operands, [_flat(body, self.device, constants) for body, constants in bodies])
        if eqn.effects or eqn.primitive.name not in _REPEATED:
            return _folded(eqn, operands)
        names = (np.asarray(x).tobytes() if _is_known(x) else id(x) for x in operands)
        key = (eqn.primitive, repr(eqn.params), *(x.aval for x in eqn.invars), *names)
        if key not in self._results:
            self._results[key] = _folded(eqn, operands), operands  # which keep their ids
        return self._results[key][0]

    def _op(self, placement: Placement, op: Op, operands: Operands) -> jax.Array:
        operands = as_kernels_read(operands)
        op = planned = op.on(operands)
        if 0 not in op.result.shape:
            if chosen := select(op, self.device)[0]:
                planned, operands = op.adapted(chosen, operands)
            elif (joined := op.in_parts(functools.partial(self._op, placement), operands)) is not None:
                return joined
        return op_p.bind(*planned.flatten(operands), op=planned, placement=placement).astype(op.result.dtype)

    def _unrolled(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        (constants, carries), order = scan_counts(eqn), slice(None, None, -1 if eqn.params["reverse"] else 1)
        carry = operands[constants : constants + carries]
        results: list[list[Any]] = []
        for index in range(eqn.params["length"])[order]:
            slices = [stack[index] for stack in operands[constants + carries :]]
            step = self.inline(eqn.params["jaxpr"], *operands[:constants], *carry, *slices)
            carry, results = step[:carries], [*results, step[carries:]]
        return [*carry, *(jnp.stack(each[order]) for each in zip(*results, strict=True))]


def _flat(function: Function, device: Device, constants: Sequence[Any] = ()) -> Callable[..., list[Any]]:
    return lambda *arguments: function.run(*constants, *arguments, step=_Flattener(device).step)


def flattened(function: Function, device: Device) -> tuple[Function, list[Any]]:
    """The flat function, and the constants that it takes before the inputs."""
    types = [
        jax.ShapeDtypeStruct(each.aval.shape, each.aval.dtype, weak_type=each.aval.weak_type)
        for each in function.inputs
    ]
    return Function.of(jax.make_jaxpr(_flat(function, device))(*types))

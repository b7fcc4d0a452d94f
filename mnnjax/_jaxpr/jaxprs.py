"""Tracing, and the parts of JAX's jaxpr interface that change between releases."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

Equation: TypeAlias = Any  # a core.JaxprEqn, whose annotations leave out that values have shapes
Literal = core.Literal

# Primitives that only run an inner jaxpr, and the parameter that holds it. Wrappers change its derivative.
CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
WRAPPERS = {"remat2": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_MOVES = ("broadcast_in_dim", "copy", "pvary", "reshape", "sharding_constraint", "transpose")
_INNER_FUNCTIONS = ("jaxpr", "call_jaxpr", "body_jaxpr")  # whose outputs are those of their equation


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """The jaxpr and the constants of either a closed or an open jaxpr."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def bind(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """Runs one equation as JAX would."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def softmax_axes(eqn: Equation) -> tuple[list[int], list[int]] | None:
    """Of a `custom_jvp_call` of `jax.nn.softmax`: the result's axes that sum to 1, and its axis for each of
    the input's, which `vmap` may have moved. None for a namesake, whose rule may differ."""
    jaxpr = open_jaxpr(eqn.params["call_jaxpr"])[0]
    name, file = jaxpr.debug_info.func_name, (jaxpr.debug_info.func_filename or "").replace("\\", "/")
    sums = [each for each in jaxpr.eqns if each.primitive.name == "reduce_sum"]
    if not (sums and name == "_softmax" and "/jax/_src/" in file):
        return None
    value, order, summed = jaxpr.outvars[0], list(range(jaxpr.outvars[0].aval.ndim)), []
    for step in reversed(jaxpr.eqns):
        if value is sums[0].invars[0]:
            summed = [order[axis] for axis in sums[0].params["axes"]]
        if step.outvars[0] is value:
            if step.primitive.name == "transpose":
                order = [order[axis] for axis in np.argsort(step.params["permutation"])]
            elif step.primitive.name not in ("div", "exp", "sub"):
                return None
            value = step.invars[0]
    return (summed, order) if value is jaxpr.invars[0] else None


def inner_call(eqn: Equation) -> Any:
    """The jaxpr that gives the values of an equation which only wraps it, or None."""
    parameter = (CALLS | WRAPPERS).get(eqn.primitive.name)
    return eqn.params[parameter] if parameter and is_plain_call(eqn) else None


def only_calls_back(effects: Iterable[Any]) -> bool:
    """Whether all effects are prints and callbacks, which name no input and no mapped axis."""
    return all(type(each).__module__.endswith(("debugging", "callback")) for each in effects)


def is_plain_call(eqn: Equation) -> bool:
    """Whether a `jit` only names its body, and sets no sharding that inlining would lose."""
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return not any(isinstance(each, jax.sharding.Sharding) for each in shardings)


def as_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which XLA on a CPU compiles whole and runs on the calling thread."""
    shapes: list[tuple[int, ...]] = []

    def flat(*arguments: Any) -> Any:  # XLA would leave a transpose to a copy after the call
        results = function(*arguments)
        shapes.extend(leaf.shape for leaf in jax.tree.leaves(results))
        return jax.tree.map(jax.numpy.ravel, results)

    with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
        leaves, structure = jax.tree.flatten(jax.jit(flat)(*arguments))
    return jax.tree.unflatten(structure, map(jax.numpy.reshape, leaves, shapes))


def scan_counts(eqn: Equation) -> tuple[int, int]:
    """A scan's numbers of constants and of carries, told by rank, since its parameters vary by release."""
    body, _ = open_jaxpr(eqn.params["jaxpr"])

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carries = unstacked(eqn.outvars, body.outvars)
    return unstacked(eqn.invars, body.invars) - carries, carries


def computed_outputs(closed: Any, positions: Iterable[int]) -> list[int]:
    """Those of these outputs that are surely new values, and not inputs that a call handed back."""
    jaxpr, found = open_jaxpr(closed)[0], []
    makers = {id(var): (eqn, at) for eqn in jaxpr.eqns for at, var in enumerate(eqn.outvars)}
    for position in positions:
        atom = jaxpr.outvars[position]
        while id(atom) in makers and makers[id(atom)][0].primitive.name in _MOVES:
            atom = makers[id(atom)][0].invars[0]
        if id(atom) not in makers:
            continue
        eqn, at = makers[id(atom)]
        inner = [eqn.params[name] for name in _INNER_FUNCTIONS if name in eqn.params]
        inner += eqn.params.get("branches", ())
        if not inner or any(computed_outputs(each, [at]) for each in inner):
            found.append(position)
    return found


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSU"
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def _is_same(first: Any, second: Any) -> bool:
    """Whether a function traced with one static value serves the other. 1 and 1.0 give other dtypes."""
    try:
        return first is second or (type(first) is type(second) and bool(first == second))
    except (ValueError, TypeError):  # it holds arrays, as a tokenizer's output does
        return False


@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays: the structure, and the leaves that are static."""

    structure: Any
    static: dict[int, Any]  # by position among the leaves

    @classmethod
    def split(cls, tree: Any) -> tuple["Skeleton", list[Any]]:
        leaves, structure = jax.tree.flatten(tree)
        static = {index: leaf for index, leaf in enumerate(leaves) if not is_array(leaf)}
        return cls(structure, static), [leaf for leaf in leaves if is_array(leaf)]

    def matches(self, other: "Skeleton") -> bool:
        if self.structure != other.structure or self.static.keys() != other.static.keys():
            return False
        return all(_is_same(leaf, other.static[index]) for index, leaf in self.static.items())

    def fill(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        count = self.structure.num_leaves
        return self.structure.unflatten(
            self.static[n] if n in self.static else next(rest) for n in range(count)
        )

"""The one table of what each of JAX's primitives is, and how control flow lays out its operands.

A primitive that is not in the table is opaque: it runs as it is, and no pass looks through it. So one that
JAX adds can cost speed, but never gives a wrong result.
"""

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

Equation: TypeAlias = Any  # It is a JaxprEqn, whose annotations leave out that values have shapes.
Jaxpr: TypeAlias = Any  # It is open or closed, which newer releases of JAX no longer tell apart.


class Kind(enum.Flag):
    """What a primitive does. Combine kinds with `|`, and test with `&`."""

    OPAQUE = 0
    REARRANGE = enum.auto()  # It gives the same elements in another shape or order.
    BROADCAST = enum.auto()  # It repeats elements.
    CAST = enum.auto()  # It changes the type, and keeps the numbers or rounds them.
    COPY = enum.auto()  # It changes nothing.
    HINT = enum.auto()  # It changes nothing, but tells JAX where to keep the array, or what to call it.
    STOP_GRADIENT = enum.auto()  # It changes only the derivative.
    ARITHMETIC = enum.auto()  # It is one of the cheap element-wise steps that fold a batch norm.
    ELEMENTWISE = enum.auto()  # It is another cheap step, of those that compute positions and masks.
    CALL = enum.auto()  # It only runs a function.
    WRAPPER = enum.auto()  # It runs a function, and changes how that is differentiated.
    LOOP = enum.auto()
    BRANCH = enum.auto()
    SHARD_MAP = enum.auto()

    MOVE = REARRANGE | BROADCAST
    HAS_BODIES = CALL | WRAPPER | LOOP | BRANCH | SHARD_MAP


_PRIMITIVES = {
    Kind.REARRANGE: "reshape squeeze transpose",
    Kind.BROADCAST: "broadcast_in_dim",
    Kind.CAST: "convert_element_type pvary",
    Kind.COPY: "copy",
    Kind.HINT: "device_put name sharding_constraint",
    Kind.STOP_GRADIENT: "stop_gradient",
    Kind.ARITHMETIC: "add div mul neg rsqrt sqrt sub",
    Kind.ELEMENTWISE: "and clamp cos ge gt iota le lt max min select_n sin",
    Kind.CALL: "closed_call jit",
    Kind.WRAPPER: "custom_jvp_call custom_vjp_call remat2",
    Kind.LOOP: "scan while",
    Kind.BRANCH: "cond",
    Kind.SHARD_MAP: "shard_map",
}
_KINDS = {name: kind for kind, names in _PRIMITIVES.items() for name in names.split()}


def kind_of(name: str) -> Kind:
    return _KINDS.get(name, Kind.OPAQUE)


@functools.cache
def names_of(kinds: Kind) -> tuple[str, ...]:
    """Lists the primitives of these kinds."""
    return tuple(name for name, kind in _KINDS.items() if kind & kinds)


def bind(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """Runs one equation as JAX would."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """Splits a jaxpr into its equations and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def is_symbolic(*sizes: Any) -> bool:
    """Tells whether `jax.export` leaves one of these sizes open, so that it cannot be compared."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def sets_sharding(eqn: Equation) -> bool:
    """Tells whether a call sets shardings, which inlining it would lose."""
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def rounds_operands(product: Equation) -> bool:
    """Tells whether a `dot_general` names an algorithm that narrows its operands or sums, as a cast would."""
    algorithm = product.params["precision"]
    if not isinstance(algorithm, jax.lax.DotAlgorithmPreset):
        return isinstance(algorithm, jax.lax.DotAlgorithm)
    if algorithm.name in ("DEFAULT", "F32_F32_F32"):
        return False
    exact_type = {"F16_F16_F32": "float16", "BF16_BF16_F32": "bfloat16"}.get(algorithm.name)
    return any(var.aval.dtype.name != exact_type for var in product.invars)


def carried(eqn: Equation) -> range:
    """Gives the positions of the operands that a loop carries from step to step.

    The operands before them are the same in every step, and a scan slices those after them.
    """
    count = len(eqn.invars)
    if eqn.primitive.name == "while":
        return range(eqn.params["cond_nconsts"] + eqn.params["body_nconsts"], count)
    if eqn.primitive.name != "scan":
        return range(count, count)

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(whole.aval.ndim == part.aval.ndim for whole, part in zip(outer, inner, strict=True))

    # The ranks tell, as a scan's parameters vary between releases.
    body = open_jaxpr(eqn.params["jaxpr"])[0]
    stop = unstacked(eqn.invars, body.invars)
    return range(stop - unstacked(eqn.outvars, body.outvars), stop)


class InnerJaxpr(NamedTuple):
    jaxpr: Jaxpr
    operands: Sequence[int]  # For each of its inputs, this has the position of the equation's operand.


def inner_jaxprs(eqn: Equation) -> list[InnerJaxpr]:
    """Lists the bodies of a call or of control flow. The test of a `while` comes first."""
    name, params, count = eqn.primitive.name, eqn.params, len(eqn.invars)
    if name == "cond":
        return [InnerJaxpr(branch, range(1, count)) for branch in params["branches"]]
    if name == "while":
        first = params["cond_nconsts"]
        test = InnerJaxpr(params["cond_jaxpr"], [*range(first), *carried(eqn)])
        return [test, InnerJaxpr(params["body_jaxpr"], range(first, count))]
    if kind_of(name) & Kind.HAS_BODIES:
        return [InnerJaxpr(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], range(count))]
    return []

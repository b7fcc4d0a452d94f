"""Tracing, and the parts of JAX's jaxpr interface that change between releases."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core

Equation: TypeAlias = Any  # a core.JaxprEqn, whose annotations leave out that values have shapes
Literal = core.Literal


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """The jaxpr and the constants of either a closed or an open jaxpr."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def bind(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """Runs one equation as JAX would."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def scan_counts(eqn: Equation) -> tuple[int, int]:
    """A scan's numbers of constants and of carries, told by rank, since its parameters vary by release."""
    body, _ = open_jaxpr(eqn.params["jaxpr"])

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carries = unstacked(eqn.outvars, body.outvars)
    return unstacked(eqn.invars, body.invars) - carries, carries


def library_function(eqn: Equation) -> str | None:
    """The name of the `jax.nn` function that a `custom_jvp_call` stands for, and not of a namesake."""
    info = open_jaxpr(eqn.params["call_jaxpr"])[0].debug_info
    is_jax = (info.func_filename or "").replace("\\", "/").endswith("jax/_src/nn/functions.py")
    return info.func_name if is_jax else None


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSU"
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays: the structure, and the leaves that are static."""

    structure: Any
    static: dict[int, Any]  # by position among the leaves

    @classmethod
    def split(cls, tree: Any) -> tuple["Skeleton", list[Any]]:
        leaves, structure = jax.tree.flatten(tree)
        static = {index: leaf for index, leaf in enumerate(leaves) if not is_array(leaf)}
        return cls(structure, static), [leaf for leaf in leaves if is_array(leaf)]

    def fill(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        count = self.structure.num_leaves
        return self.structure.unflatten(
            self.static[n] if n in self.static else next(rest) for n in range(count)
        )


def trace(function: Callable[..., Any], arrays: Sequence[Any]) -> tuple[Any, Skeleton]:
    """The closed jaxpr of `function(*arrays)`, and the skeleton of its result."""
    skeletons = []

    def flat(*arrays: Any) -> list[Any]:
        skeleton, results = Skeleton.split(function(*arrays))
        skeletons.append(skeleton)
        return results

    return jax.make_jaxpr(flat)(*arrays), skeletons[0]

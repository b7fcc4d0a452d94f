"""The node that rounds a value to a fixed grid, and the operand that reads such a grid from a resource."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from mnnjax._graph.views import View
from mnnjax._jaxpr.function import Env, Node, Operand, Value
from mnnjax._jaxpr.primitives import Equation
from mnnjax._ops.byte_grid import ByteGrid, round_to_grid

INPUT_GRID, RESULT_GRID = 0, 1  # the places in a resource's `byte_grids`
_MEASURING_CALL = "mnnjax_round_to_measured_grid"
_CALLS = ("mnnjax_round_to_grid", _MEASURING_CALL)


@dataclasses.dataclass(frozen=True)
class StoredGrid(Operand):
    """One of the grids of the resource in view."""

    view: View
    index: int

    @property
    def reads(self) -> list[Value]:
        return self.view.reads

    def read(self, env: Env) -> jax.Array:
        return read_grid(self, env).pair


@dataclasses.dataclass(frozen=True)
class MeasuredGrid(Operand):
    """The grid of a call of `round_to_measured_grid`."""

    pair: Operand

    @property
    def reads(self) -> list[Value]:
        return self.pair.reads

    def read(self, env: Env) -> jax.Array:
        return self.pair.read(env)


def read_grid(grid: Operand, env: Env) -> ByteGrid:
    if not isinstance(grid, StoredGrid):
        return ByteGrid(jnp.asarray(grid.read(env)), is_measured=isinstance(grid, MeasuredGrid))
    pairs, layer = grid.view.weight.read(env).byte_grids, tuple(grid.view.indices(env))
    return ByteGrid(jnp.asarray(pairs)[layer] if layer else pairs, grid.index)


@dataclasses.dataclass(eq=False)
class RoundingNode(Node):
    """A call of `round_to_grid`. Its inputs are the value and the grid."""

    @classmethod
    def of(cls, x: Operand, aval: Any, grid: Operand) -> "RoundingNode":
        return cls(_equation(aval), [x, grid], [Value(aval)])

    @property
    def grid(self) -> Operand:
        is_measured = self.eqn.params["name"] == _MEASURING_CALL
        return MeasuredGrid(self.inputs[1]) if is_measured else self.inputs[1]


def is_rounding(eqn: Equation) -> bool:
    return eqn.primitive.name == "jit" and eqn.params["name"] in _CALLS and _is_unmapped(eqn)


def _is_unmapped(eqn: Equation) -> bool:
    """Under the model's own `vmap` or `grad`, the call keeps its name but may do more."""
    from_grid = len(eqn.invars) == 2 and eqn.invars[1].aval.shape == (2,)
    is_alike = from_grid and [var.aval for var in eqn.outvars] == [eqn.invars[0].aval]
    return is_alike and [inner.primitive.name for inner in eqn.params["jaxpr"].eqns] == ["custom_jvp_call"]


@functools.lru_cache(maxsize=256)
def _equation(aval: Any) -> Equation:
    with jax.disable_jit(False):
        call = jax.make_jaxpr(lambda x, pair: round_to_grid(x, pair))
        return call(aval, jax.ShapeDtypeStruct((2,), jnp.float32)).eqns[-1]

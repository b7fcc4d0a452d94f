"""A whole accelerated function as one primitive, which is cut into regions when it is lowered.

Until then it keeps the function's own equations, so its derivative is theirs, custom rules included.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, Mesh

from mnnjax._graph.axes import is_symbolic
from mnnjax._jaxpr.jaxprs import only_calls_back
from mnnjax._ops.backend import left_open
from mnnjax._ops.constant_operands import constancy
from mnnjax._ops.resource import format_bytes, is_resource
from mnnjax._regions import running
from mnnjax._regions.flatten import flattened
from mnnjax._regions.function import Function
from mnnjax._regions.partition import Roles
from opencl_ffi import Device

Run = Callable[[list[Any], list[Any]], list[Any]]  # of resources and arrays, and other arrays, to arrays

_regions_p = Primitive("mnnjax_regions")
_regions_p.multiple_results = True


def _is_local(variable: Any) -> bool:
    """Whether it has known sizes, and is not spread over a mesh."""
    aval = variable.aval
    return not is_symbolic(*aval.shape) and aval.sharding.mesh.empty


def _names_mesh(parameter: Any) -> bool:
    """Of a parameter of an equation, or of an inner function's."""
    if isinstance(parameter, tuple):
        return any(map(_names_mesh, parameter))
    if hasattr(parameter, "eqns"):
        return any(_names_mesh(tuple(eqn.params.values())) for eqn in parameter.eqns)
    mesh = getattr(parameter, "mesh", parameter)
    return isinstance(mesh, Mesh | AbstractMesh) and not mesh.empty


class Traced(NamedTuple):
    """The primitive's one parameter. Each input is a resource's "leaf", a "plain" parameter, or "data"."""

    function: Function
    kinds: tuple[str, ...]
    effects: frozenset[Any]
    device: Device

    @property
    def has_regions(self) -> bool:
        """JAX finds a program's devices and state in its equations, and cannot see those in our primitive."""
        return (
            only_calls_back(self.effects)
            and all(map(_is_local, self.function.inputs))
            and not any(_names_mesh(tuple(eqn.params.values())) for eqn in self.function.equations)
        )

    def flat(self) -> tuple[Function, list[Any], Roles]:
        function, constants = flattened(self.function, self.device)
        kinds = dict(zip(function.inputs, ("plain",) * len(constants) + self.kinds, strict=True))
        plain = {each: each.aval.size for each, kind in kinds.items() if kind == "plain"}
        return function, constants, Roles({each for each, kind in kinds.items() if kind == "leaf"}, plain)


def _trace(run: Run, weights: list[Any], data: list[Any], device: Device) -> tuple[Traced, list[Any]]:
    """With the values of its inputs. What `run` closes over counts as plain parameters."""
    with left_open():
        closed = jax.make_jaxpr(run)(weights, data)
    function, constants = Function.of(closed)
    own = ["leaf" if is_resource(each) else "plain" for each in weights for _ in jax.tree.leaves(each)]
    kinds = (*["plain"] * len(constants), *own, *["data"] * len(data))
    values = [*constants, *jax.tree.leaves(weights), *data]
    return Traced(function, kinds, frozenset(closed.effects), device), values


def describe(run: Run, weights: list[Any], data: list[Any], device: Device) -> Iterator[str]:
    """A line for each region of `run`."""
    traced = _trace(run, weights, data, device)[0]
    if not traced.has_regions:
        return
    function, _, roles = traced.flat()
    for number, (region, own) in enumerate(running.regions(function, roles, device), 1):
        (up, down), ops = map(format_bytes, region.crossing_bytes(own)), len(region.ops)
        line = f"region {number}: {ops} op{'s' * (ops != 1)}, {up} up, {down} down"
        line += f"; ended by {' and '.join(region.ended_by)}" * bool(region.ended_by)
        refusal = running.why_not(region, own, device)
        yield f"{line}; not taken, since {refusal}" if refusal else line


def _bind(traced: Traced, values: Sequence[Any]) -> list[Any]:
    return _regions_p.bind(*values, traced=traced) if traced.has_regions else traced.function.run(*values)


def in_regions(run: Run, weights: list[Any], data: list[Any], device: Device) -> Any:
    return _bind(*_trace(run, weights, data, device))


@_regions_p.def_impl
def _one_by_one(*values: Any, traced: Traced) -> list[Any]:
    """Outside `jit`, planning a region would take longer than it saves."""
    return [jnp.asarray(each) for each in traced.function.run(*values)]


@_regions_p.def_effectful_abstract_eval
def _result_types(*avals: Any, traced: Traced) -> Any:
    return [each.aval for each in traced.function.outputs], traced.effects


def _lower(context: Any, *values: Any, traced: Traced) -> Any:
    module, run = context.module_context, functools.partial(_one_by_one, traced=traced)
    if not module.lowering_parameters.for_export:
        function, constants, roles = traced.flat()
        inputs = zip(function.inputs[len(constants) :], values, traced.kinds, strict=True)
        known = {each: constancy(module.module, value) for each, value, kind in inputs if kind != "data"}
        run = functools.partial(running.run, function, roles, known, traced.device, *constants)
    return mlir.lower_fun(run, multiple_results=True)(context, *values)


mlir.register_lowering(_regions_p, _lower, cacheable=False)


def _batch(
    values: Sequence[Any], axes: Sequence[int | None], *, traced: Traced
) -> tuple[list[Any], list[int]]:
    with left_open():
        closed = jax.make_jaxpr(jax.vmap(traced.function.run, tuple(axes)))(*values)
    function, constants = Function.of(closed)
    mapped = traced._replace(function=function, kinds=("plain",) * len(constants) + traced.kinds)
    return _bind(mapped, [*constants, *values]), [0] * len(function.outputs)


batching.primitive_batchers[_regions_p] = _batch


def _of_some(traced: Traced, values: Sequence[Any], free: Sequence[int]) -> Callable[..., list[Any]]:
    def run(*own: Any) -> list[Any]:
        changed = dict(zip(free, own, strict=True))
        return _one_by_one(*(changed.get(at, each) for at, each in enumerate(values)), traced=traced)

    return run


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, traced: Traced) -> tuple[Any, Any]:
    moving = {at: jax.typeof(each) for at, each in enumerate(tangents) if type(each) is not ad.Zero}
    free = [at for at, aval in moving.items() if aval.dtype != jax.float0]
    results, moved = jax.jvp(
        _of_some(traced, primals, free), [primals[at] for at in free], [tangents[at] for at in free]
    )
    return results, [ad.Zero(jax.typeof(each)) if each.dtype == jax.float0 else each for each in moved]


def _transpose(cotangents: Sequence[Any], *values: Any, traced: Traced) -> list[Any]:
    free = [at for at, each in enumerate(values) if ad.is_undefined_primal(each)]
    pull_back = jax.linear_transpose(
        _of_some(traced, values, free), *(ad.zeros_like_aval(values[at].aval) for at in free)
    )
    results = dict(zip(free, pull_back(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return [results.get(at) for at in range(len(values))]


ad.primitive_jvps[_regions_p] = _jvp
ad.primitive_transposes[_regions_p] = _transpose

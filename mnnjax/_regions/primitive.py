"""A whole accelerated function as one primitive. Lowering cuts it into regions, or on CUDA finds prologues.

Until then it keeps the function's own equations, so its derivative is theirs, custom rules included.
"""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, Mesh

from mnnjax._jaxpr.building import Builder, lift_constants
from mnnjax._jaxpr.evaluation import as_traced, at_some
from mnnjax._jaxpr.function import Function, all_nodes, reads
from mnnjax._jaxpr.primitives import is_symbolic, open_jaxpr
from mnnjax._ops.backend import left_open
from mnnjax._ops.constant_operands import constancy
from mnnjax._ops.resource import format_bytes, is_resource
from mnnjax._ops.target import Route, Target
from mnnjax._regions.flatten import flattened, ops_in
from mnnjax._regions.partition import Parameters, partition, regions_in
from mnnjax._regions.prologues import PrologueRunner, computed_operands, with_prologues
from mnnjax._regions.running import RegionRunner, why_not

_regions_p = Primitive("mnnjax_regions")
_regions_p.multiple_results = True


class _Input(enum.Enum):
    LEAF = "a leaf of a resource"
    PLAIN = "another parameter, or a constant"
    DATA = "what changes from call to call"


def _names_mesh(parameter: Any) -> bool:
    """Looks through a parameter of an equation, and through the equations of an inner function."""
    if isinstance(parameter, tuple):
        return any(map(_names_mesh, parameter))
    if hasattr(parameter, "eqns"):
        return any(_names_mesh(tuple(eqn.params.values())) for eqn in parameter.eqns)
    mesh = getattr(parameter, "mesh", parameter)
    return isinstance(mesh, Mesh | AbstractMesh) and not mesh.empty


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Traced:
    """The primitive's parameter.

    Its `jaxpr` is a parameter too, since JAX looks there for primitives that need to know their devices, as
    cuDNN's attention does.
    """

    function: Function
    jaxpr: Any
    inputs: tuple[_Input, ...]
    effects: frozenset[Any]
    target: Target

    @property
    def is_one_primitive(self) -> bool:
        """Whether that can gain anything, and hides nothing.

        JAX finds a program's meshes and state in its equations, and cannot see those in our primitive.
        """
        device, ops = self.target.device, ops_in(self.function.nodes)
        if self.target.route is Route.CUDA and not any(
            device and computed_operands(op, device) for op in ops
        ):
            return False
        avals = [value.aval for value in self.function.inputs if value]
        return (
            # Prints and callbacks name no input and no mapped axis.
            all(type(effect).__module__.endswith(("debugging", "callback")) for effect in self.effects)
            # A witness for `checkify` could not do without what a callback returns, nor call it again.
            and not any(x.has_effects and x.outputs and not x.bodies for x in all_nodes(self.function.nodes))
            and all(not is_symbolic(*aval.shape) and aval.sharding.mesh.empty for aval in avals)
            and not any(_names_mesh(tuple(node.eqn.params.values())) for node in self.function.nodes)
        )

    def run(self, *values: Any) -> list[Any]:
        """Runs the ops one by one. Outside `jit`, planning a region would take longer than it saves."""
        return [jnp.asarray(result) for result in as_traced(self.function, *values)]

    def partitioned(self) -> tuple[Function, list[Any], Parameters]:
        """Gives the function with its regions, and the constants that it takes before the inputs."""
        assert self.target.device is not None
        function, constants = flattened(self.function, self.target.device, for_regions=True)
        inputs = (_Input.PLAIN,) * len(constants) + self.inputs
        kinds = list(zip(filter(None, function.inputs), inputs, strict=True))
        parameters = Parameters(
            leaves={value for value, kind in kinds if kind is _Input.LEAF},
            plain={value: value.aval.size for value, kind in kinds if kind is _Input.PLAIN},
        )
        return partition(function, parameters, self.target.device), constants, parameters


class Staged(NamedTuple):
    """A function that has been traced for regions or prologues, with the values of its inputs."""

    traced: _Traced
    values: list[Any]
    # This runs all that was traced, with the witnesses for `checkify` that `traced` has dropped.
    replay: Callable[[], Sequence[Any]]

    @classmethod
    def of(cls, run: Callable[..., list[Any]], weights: list[Any], data: list[Any], target: Target) -> Self:
        """`run(weights, data)` takes resources and arrays. What it closes over counts as plain parameters."""
        kinds = [_Input.LEAF if is_resource(x) else _Input.PLAIN for x in weights for _ in jax.tree.leaves(x)]
        return cls.trace(run, (weights, data), (*kinds, *[_Input.DATA] * len(data)), target)

    @classmethod
    def trace(
        cls, run: Callable[..., Any], args: Sequence[Any], kinds: Sequence[_Input], target: Target
    ) -> Self:
        with contextlib.nullcontext() if target.route is Route.CUDA else left_open():
            closed = jax.make_jaxpr(run)(*args)
        function, constants = lift_constants(Builder.build(closed))
        inputs = (*[_Input.PLAIN] * len(constants), *kinds)
        traced = _Traced(function, open_jaxpr(closed)[0], inputs, frozenset(closed.effects), target)
        leaves = jax.tree.leaves(args)
        return cls(traced, [*constants, *leaves], functools.partial(jaxpr_as_fun(closed), *leaves))

    def run(self) -> list[Any]:
        if not self.traced.is_one_primitive:
            return list(map(jnp.asarray, self.replay()))
        return _regions_p.bind(*self.values, traced=self.traced, equations=self.traced.jaxpr)

    def describe(self) -> Iterator[str]:
        """Yields a line for each region."""
        if not self.traced.is_one_primitive or self.traced.target.route is Route.CUDA:
            return
        function, _, parameters = self.traced.partitioned()
        assert self.traced.target.device is not None
        for number, (region, loop) in enumerate(regions_in(function, self.traced.target.device), 1):
            up, down = map(format_bytes, region.crossing_bytes(parameters))
            count = len(ops_in(region.function.nodes))
            parts = [f"region {number}: {count} {'op' if count == 1 else 'ops'}, {up} up, {down} down"]
            if loop:
                parts.append(f"repeated in {loop}")
            if region.ended_by:
                parts.append(f"ended by {' and '.join(region.ended_by)}")
            if refusal := why_not(region, parameters, self.traced.target):
                parts.append(f"not taken, since {refusal}")
            yield "; ".join(parts)


_regions_p.def_impl(lambda *values, traced, equations: traced.run(*values))


@_regions_p.def_effectful_abstract_eval
def _result_types(*avals: Any, traced: _Traced, equations: Any) -> Any:
    return [value.aval for value in reads(traced.function.outputs)], traced.effects


def _is_for_cuda(module: Any) -> bool:
    """With JAX on CUDA, a function still runs on the CPU if its arrays are committed there."""
    return tuple(module.platforms) == ("cuda",)


def _lower(context: Any, *values: Any, traced: _Traced, equations: Any) -> Any:
    module, run = context.module_context, traced.run
    device = None if module.lowering_parameters.for_export else traced.target.device
    if device and traced.target.route is Route.CUDA and _is_for_cuda(module):
        function, constants = flattened(traced.function, device, for_regions=False)
        run = functools.partial(PrologueRunner(device), with_prologues(function, device), *constants)
    elif device and traced.target.route is not Route.CUDA:
        function, constants, parameters = traced.partitioned()
        inputs = zip(filter(None, function.inputs[len(constants) :]), values, traced.inputs, strict=True)
        known = {x: constancy(module.module, value) for x, value, kind in inputs if kind is not _Input.DATA}
        run = functools.partial(RegionRunner(parameters, known, traced.target), function, *constants)
    return mlir.lower_fun(run, multiple_results=True)(context, *values)


mlir.register_lowering(_regions_p, _lower, cacheable=False)


def _batch(
    values: Sequence[Any], axes: Sequence[int | None], *, traced: _Traced, equations: Any
) -> tuple[Any, list[int]]:
    mapped = jax.vmap(traced.run, tuple(axes))
    return Staged.trace(mapped, values, traced.inputs, traced.target).run(), [0] * len(
        traced.function.outputs
    )


batching.primitive_batchers[_regions_p] = _batch


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, traced: _Traced, equations: Any
) -> tuple[Any, Any]:
    moving = {at: jax.typeof(tangent) for at, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    free = [at for at, aval in moving.items() if aval.dtype != jax.float0]
    results, moved = jax.jvp(
        at_some(traced.run, primals, free), [primals[at] for at in free], [tangents[at] for at in free]
    )
    return results, [ad.Zero(jax.typeof(x)) if x.dtype == jax.float0 else x for x in moved]


def _transpose(cotangents: Sequence[Any], *values: Any, traced: _Traced, equations: Any) -> list[Any]:
    free = [at for at, value in enumerate(values) if ad.is_undefined_primal(value)]
    pull_back = jax.linear_transpose(
        at_some(traced.run, values, free), *(ad.zeros_like_aval(values[at].aval) for at in free)
    )
    results = dict(zip(free, pull_back(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return [results.get(at) for at in range(len(values))]


ad.primitive_jvps[_regions_p] = _jvp
ad.primitive_transposes[_regions_p] = _transpose

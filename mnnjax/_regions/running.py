"""Runs a partitioned function while JAX lowers it: each region as one plan, if that is worth it."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

import opencl_ffi
from mnnjax._jaxpr.jaxprs import Equation, as_one_kernel, bind, open_jaxpr
from mnnjax._ops import policy
from mnnjax._ops.op import nbytes
from mnnjax._ops.primitive import op_p
from mnnjax._ops.target import current_target
from mnnjax._regions.flatten import walk
from mnnjax._regions.function import (
    Function,
    Variable,
    has_bodies,
    inner_jaxprs,
    invariants,
    read,
    rebuilt,
    variables,
)
from mnnjax._regions.partition import SMALL, Region, Roles, partition
from mnnjax._regions.planner import plan
from opencl_ffi import Device, DeviceError, Operand, Part

Constancy = Mapping[Variable, Callable[[], bool]]


def _repeats(equations: Sequence[Equation], times: int = 1) -> Iterator[tuple[Any, int]]:
    """Each op, and how often it runs. A `while` counts as one step."""
    for eqn in equations:
        if eqn.primitive is op_p:
            yield eqn.params["op"], times
        for inner in inner_jaxprs(eqn):
            yield from _repeats(open_jaxpr(inner)[0].eqns, times * eqn.params.get("length", 1))


def why_not(region: Region, roles: Roles, device: Device) -> str | None:
    """Why the region's ops are left to run one by one, or None."""
    if not all(eqn.params["placement"].is_automatic for eqn in region.ops):
        return None
    ops, target = (
        list(_repeats(region.function.equations)),
        dataclasses.replace(current_target(), device=device),
    )
    return policy.why_no_region(target, ops, sum(region.crossing_bytes(roles)))


def _call(region: Function, values: Sequence[Any], roles: Roles, constancy: Constancy, device: Device) -> Any:
    """Small plain parameters travel in one bundle for each type, which is quicker to compare than many."""
    bundles, by_input = collections.defaultdict(list), dict(zip(region.inputs, values, strict=True))
    for each in region.inputs:
        if each in roles.plain and each.aval.size <= SMALL:
            bundles[each.aval.dtype].append(each)
    places: dict[Variable, Any] = {}
    operands = [jnp.concatenate([jnp.ravel(by_input[each]) for each in own]) for own in bundles.values()]
    for index, own in enumerate(bundles.values()):
        offset = 0
        for each in own:
            places[each], offset = Part(Operand(index), offset, nbytes(each.aval)), offset + nbytes(each.aval)
    apart = dict(enumerate((each for each in region.inputs if each not in places), len(operands)))
    places |= {each: Operand(index) for index, each in apart.items()}
    return opencl_ffi.call(
        plan(region, [places[each] for each in region.inputs], device),
        *operands,
        *(jnp.asarray(by_input[each], each.aval.dtype) for each in apart.values()),
        device=device,
        constant={index: constancy[each] for index, each in apart.items() if each in constancy},
        compared=[*range(len(operands)), *(index for index, each in apart.items() if each in roles.plain)],
        jax_platform="cpu",
    )


def _bodies(
    eqn: Equation, roles: Roles, constancy: Constancy
) -> Iterator[tuple[Function, list[Any], Roles, Constancy]]:
    """The inner functions of control flow with ops, their constants, and what is known of their inputs."""
    if has_bodies(eqn) and any(each.primitive is op_p for each in walk([eqn])):
        for closed, fixed in zip(inner_jaxprs(eqn), invariants(eqn), strict=True):
            body, constants = Function.of(closed)
            pairs = zip(body.inputs[len(constants) :], (eqn.invars[at] for at in fixed), strict=False)
            outer = {inner: each for inner, each in pairs if variables([each])}
            plain = {inner: inner.aval.size for inner, each in outer.items() if each in roles.plain}
            own = Roles({inner for inner, each in outer.items() if each in roles.leaves}, plain)
            yield body, constants, own, {inner: constancy[x] for inner, x in outer.items() if x in constancy}


def regions(function: Function, roles: Roles, device: Device) -> Iterator[tuple[Region, Roles]]:
    """With those inside the loops that XLA runs."""
    for step in partition(function, roles, device):
        if isinstance(step, Region):
            yield step, roles
        elif not isinstance(step, Function):
            for body, _, own, _ in _bodies(step, roles, {}):
                yield from regions(body, own, device)


def _run_region(region: Region, values: list[Any], roles: Roles, constancy: Constancy, device: Device) -> Any:
    if why_not(region, roles, device) is None:
        try:
            return _call(region.function, values, roles, constancy, device)
        except DeviceError as error:
            message = f"accelerate: {len(region.ops)} ops run one by one, since together they cannot. {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    return region.function.run(*values)


def run(function: Function, roles: Roles, constancy: Constancy, device: Device, *arguments: Any) -> list[Any]:
    env = dict(zip(function.inputs, arguments, strict=True))
    for step in partition(function, roles, device):
        if isinstance(step, Region):
            results = _run_region(step, read(step.function.inputs, env), roles, constancy, device)
            env.update(zip(step.function.outputs, results, strict=True))
            continue
        if isinstance(step, Function):
            env.update(zip(step.outputs, as_one_kernel(step.run, *read(step.inputs, env)), strict=True))
            continue
        bodies = [
            functools.partial(run, body, own, known, device, *constants)
            for body, constants, own, known in _bodies(step, roles, constancy)
        ]
        operands = read(step.invars, env)
        results = rebuilt(step, operands, bodies) if bodies else bind(step, operands)
        env.update(zip(step.outvars, results, strict=True))
    return read(function.outputs, env)

"""Runs a partitioned function while JAX lowers it: each region as one plan, if that is worth it."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

import opencl_ffi
from mnnjax._jaxpr.evaluation import Evaluator, as_traced
from mnnjax._jaxpr.function import Env, Node, Value, variables
from mnnjax._ops import policy
from mnnjax._ops.op import Op, nbytes
from mnnjax._ops.target import Target
from mnnjax._regions.codegen.planner import plan
from mnnjax._regions.flatten import is_op, ops_in
from mnnjax._regions.partition import SMALL, Parameters, Region
from opencl_ffi import DeviceError, Operand, Part


def _repeats(nodes: Sequence[Node], times: int = 1) -> Iterator[tuple[Op, int]]:
    """Yields each op, and how often it runs. A `while` counts as one step."""
    for node in nodes:
        if is_op(node):
            yield node.eqn.params["op"], times
        for body in node.bodies:
            yield from _repeats(body.nodes, times * node.eqn.params.get("length", 1))


def why_not(region: Region, parameters: Parameters, target: Target) -> str | None:
    """Says why the region's ops are left to run one by one, or gives None."""
    nodes = region.function.nodes
    if not all(op.eqn.params["placement"].is_automatic for op in ops_in(nodes)):
        return None
    return policy.why_no_region(target, list(_repeats(nodes)), sum(region.crossing_bytes(parameters)))


@dataclasses.dataclass
class RegionRunner(Evaluator):
    parameters: Parameters
    constancy: Mapping[Value, Callable[[], bool]]  # It tells which inputs are constants of the executable.
    target: Target

    def run_node(self, node: Node, env: Env) -> Sequence[Any]:
        if not isinstance(node, Region):
            return super().run_node(node, env)
        if why_not(node, self.parameters, self.target) is None:
            try:
                return self._call(node, env)
            except DeviceError as error:
                count = len(ops_in(node.function.nodes))
                message = f"accelerate: {count} ops run one by one, since together they cannot. {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return as_traced(node.function, *self.arguments(node, env))

    def _call(self, region: Region, env: Env) -> Any:
        """Small plain parameters travel in one bundle per type, which is quicker to compare than many."""
        inputs, plain, device = variables(region.inputs), self.parameters.plain, self.target.device
        assert device is not None
        bundles = collections.defaultdict(list)
        for value in inputs:
            if value in plain and value.aval.size <= SMALL:
                bundles[value.aval.dtype].append(value)
        places: dict[Value, Any] = {}
        for index, bundle in enumerate(bundles.values()):
            offset = 0
            for value in bundle:
                places[value] = Part(Operand(index), offset, nbytes(value.aval))
                offset += nbytes(value.aval)
        apart = dict(enumerate((value for value in inputs if value not in places), len(bundles)))
        places |= {value: Operand(index) for index, value in apart.items()}
        outermost = {index: self.parameters.outermost.get(value, value) for index, value in apart.items()}
        return opencl_ffi.call(
            plan(region.function, [places[value] for value in inputs], device),
            *(jnp.concatenate([jnp.ravel(env[value]) for value in bundle]) for bundle in bundles.values()),
            *(jnp.asarray(env[value], value.aval.dtype) for value in apart.values()),
            device=device,
            constant={index: self.constancy[x] for index, x in outermost.items() if x in self.constancy},
            compared=[*range(len(bundles)), *(index for index, value in apart.items() if value in plain)],
            jax_platform="cpu",
        )

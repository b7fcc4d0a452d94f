"""Restates a function without calls, and with each op as its kernels will take it.

A kernel's buffers are bound once, so a scan over stacked weights is unrolled, and its index becomes a number.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from mnnjax._jaxpr.building import Builder, lift_constants
from mnnjax._jaxpr.function import Env, Function, Node, Value, all_nodes, reads
from mnnjax._jaxpr.primitives import Kind, carried
from mnnjax._jaxpr.unroller import LONGEST_STACK, Unroller, is_known
from mnnjax._ops.op import Op, Operands
from mnnjax._ops.planning import select
from mnnjax._ops.policy import Placement
from mnnjax._ops.primitive import op_p
from mnnjax._ops.resource import as_kernels_read
from opencl_ffi import Device


def is_op(node: Node) -> bool:
    return node.name == op_p.name


def ops_in(nodes: Iterable[Node]) -> list[Node]:
    return list(filter(is_op, all_nodes(nodes)))


def picks_layer(node: Node) -> bool:
    """Tells whether the node is an op whose last input picks a layer of its weights."""
    return is_op(node) and len(node.inputs) > len(node.eqn.params["op"].types.leaves)


def _layer_sources(function: Function) -> list[int]:
    """Finds the inputs from which ops compute the layers that they pick."""
    needed: set[Value] = set()
    for node in reversed(function.nodes):
        if needed.intersection(node.outputs):
            needed.update(reads(node.inputs))
        if picks_layer(node):
            needed.update(reads(node.inputs[-1:]))
        elif node.kind is Kind.WRAPPER or node.name == "scan":
            needed.update(reads(node.inputs[at] for at in _layer_sources(node.bodies[0])))
    return [at for at, value in enumerate(function.inputs) if value in needed]


def _is_over_layers(scan: Node, operands: Sequence[Any]) -> bool:
    """Tells whether a scan's ops pick other layers in each step, by indices that are known."""
    changing = [operands[at] for at in _layer_sources(scan.bodies[0]) if at >= carried(scan.eqn).start]
    return bool(changing) and 0 < scan.eqn.params["length"] <= LONGEST_STACK and all(map(is_known, changing))


@dataclasses.dataclass
class _Flattener(Unroller):
    device: Device
    for_regions: bool  # XLA's own program keeps its loops, and its ops have been placed.

    def run_node(self, node: Node, env: Env) -> Sequence[Any]:
        operands = self.arguments(node, env)
        if node.kind is Kind.WRAPPER:
            return self(node.bodies[0], *operands)
        if self.for_regions and node.name == "scan" and _is_over_layers(node, operands):
            return self.unroll(node, env, lambda stack, index: stack[int(index)])
        if not is_op(node):
            return super().run_node(node, env)
        op, placement = node.eqn.params["op"], node.eqn.params["placement"]
        if self.for_regions and placement.is_automatic:
            placement = dataclasses.replace(placement, device=self.device, is_open=True)
        return [self._op(placement, op, op.unflatten(operands))]

    def _op(self, placement: Placement, op: Op, operands: Operands) -> jax.Array:
        operands = as_kernels_read(operands)
        op = planned = op.on(operands)
        if 0 not in op.result.shape:
            if chosen := select(op, self.device)[0]:
                planned, operands = op.adapted(chosen, operands)
            elif (joined := op.in_parts(functools.partial(self._op, placement), operands)) is not None:
                return joined
        return op_p.bind(*planned.flatten(operands), op=planned, placement=placement).astype(op.result.dtype)


class _Merger(Builder):
    def merges(self, node: Node) -> bool:
        """Every layer computes the same positions and masks, which XLA would merge too."""
        return bool(node.kind & (Kind.MOVE | Kind.CAST | Kind.ARITHMETIC | Kind.ELEMENTWISE))


def flattened(function: Function, device: Device, *, for_regions: bool) -> tuple[Function, list[Any]]:
    """Gives the flat function, and the constants that it takes before the inputs."""
    avals = (value.aval for value in function.inputs if value)
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals]
    flat = jax.make_jaxpr(functools.partial(_Flattener(device, for_regions), function))(*types)
    return lift_constants(_Merger.build(flat))

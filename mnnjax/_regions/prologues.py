"""With JAX on CUDA, moves the small steps before an op into its kernel, which spares their launches.

In decoding, a norm goes into the product that reads it, and the rotation and the cache's update go into
attention. No pattern names them: a *prologue* is any steps that generated code can do, and whose results
nothing else needs. A gate goes into the two merged products before it. All the rest stays with XLA.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

import opencl_ffi
from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.rewriting import rewrite
from mnnjax._jaxpr.building import without_idle_bodies
from mnnjax._jaxpr.evaluation import Evaluator, as_traced
from mnnjax._jaxpr.function import (
    Env,
    Function,
    Node,
    Value,
    free_values,
    reads,
    variables,
    without_dead_code,
)
from mnnjax._jaxpr.primitives import Kind
from mnnjax._ops.gpu.prologue import GATE
from mnnjax._ops.op import Op
from mnnjax._ops.planning import select
from mnnjax._regions.codegen import elementwise, moves, reductions
from mnnjax._regions.codegen.prologue import plan_with_prologue
from mnnjax._regions.flatten import is_op, picks_layer
from mnnjax._regions.gates import gate_after
from mnnjax._regions.limits import lacks
from opencl_ffi import Device, DeviceError

_UPDATES = ("dynamic_update_slice", "scatter")
_SLICES = ("slice", "split", "unstack", "dynamic_slice")
_JOINS = ("concatenate", "stack", "pad", "rev", "tile", "iota")
_LARGEST_STEP = 4  # times the size of the operand that it helps to make


@dataclasses.dataclass(eq=False, kw_only=True)
class OpWithPrologue(Node):
    """Its outputs are the op's result, and then the caches that it updates.

    Attributes:
        prologue: It gives the op's operands `names`.
        caches: Those of the names that it updates in place, each with the cache before that.
        gate: If given, the first output is this function of the two halves of the op's result instead.
        apart: The nodes that compute the same, one after another.
    """

    eqn: None = dataclasses.field(default=None, init=False)
    op_node: Node
    prologue: Function
    names: tuple[str, ...]
    caches: dict[str, Value]
    gate: Function | None
    apart: list[Node]


def computed_operands(node: Node, device: Device) -> tuple[str, ...]:
    """Names the operands that the kernel of this node can make for itself, if it is an op."""
    chosen = select(node.eqn.params["op"], device)[0] if is_op(node) and node.outputs[0].aval.size else None
    return chosen.computes if chosen else ()


def _is_free(node: Node) -> bool:
    """Whether it takes no arithmetic, so that a prologue may repeat it beside XLA."""
    return bool(node.kind & (Kind.MOVE | Kind.CAST)) or node.name in _SLICES


def _is_small_step(node: Node, largest: int, device: Device) -> bool:
    if node.eqn is None or node.bodies or is_op(node) or lacks(node, device):
        return False
    if node.name in reductions.OVER_AXES:
        return node.eqn.invars[0].aval.size <= largest
    is_known = _is_free(node) or node.name in _JOINS or elementwise.expression(node.eqn)
    return bool(is_known) and all(value.aval.size <= largest for value in node.outputs)


def _writes_one_key(update: Node, node: Node, name: str) -> bool:
    """Whether it writes all of one key's entry, in one layer of the cache that the op reads."""
    op, shape = node.eqn.params["op"], update.outputs[0].aval.shape
    layer = (1, *shape[1:]) if picks_layer(node) else shape
    return any(
        (size, math.prod(layer[axis + 1 :])) == op.cache_axis(name)
        and moves.window_of(update.eqn) == moves.replaced(layer, axis, 1)
        for axis, size in enumerate(layer)
    )


class _Finder:
    """Finds the prologues in one body."""

    def __init__(self, body: Function, device: Device) -> None:
        self.graph, self.nodes, self.device = Neighbours(body), body.nodes, device
        self.positions = {node: position for position, node in enumerate(body.nodes)}
        self.replaced: set[Node] = set()  # The ops found so far give these nodes' results.

    def _update_of(self, cache: Any, node: Node, name: str) -> Node | None:
        """Gives the update that makes the cache, if this op can do it before all else that reads it."""
        update = self.graph.made_by(cache, *_UPDATES)
        if not update or lacks(update, self.device) or not _writes_one_key(update, node, name):
            return None
        others = [x for x in self.graph.readers[cache] if x and self.positions[x] <= self.positions[node]]
        is_sole_reader = self.graph.only_reader(update.inputs[0]) is update  # type: ignore[arg-type]
        return update if others == [node] and is_sole_reader and variables(update.inputs[:1]) else None

    def _steps_before(self, node: Node, roots: Sequence[Value], updates: Sequence[Node]) -> list[Node]:
        """Walks back from the values `roots`. It gives nothing if that would spare XLA no launch."""
        operands = [value for value in reads(node.inputs) if value not in roots]
        old_caches = {update.inputs[0] for update in updates}
        largest = _LARGEST_STEP * max(value.aval.size for value in roots)
        private, steps = {node, *updates}, list(updates)
        pending = {self.graph.maker[value] for value in roots if value in self.graph.maker}
        while pending:
            step = max(pending, key=self.positions.__getitem__)
            pending.remove(step)
            is_taken = step in self.replaced or old_caches.intersection(step.outputs)
            if is_taken or not _is_small_step(step, largest, self.device):
                continue
            readers = {reader for value in step.outputs for reader in self.graph.readers[value]}
            if readers <= private and set(operands).isdisjoint(step.outputs):
                private.add(step)
            elif not _is_free(step):
                continue
            steps.append(step)
            pending |= {self.graph.maker[value] for value in reads(step.inputs) if value in self.graph.maker}
        spares_launch = any(step.name not in ("reshape", "squeeze") for step in private - {node})
        return sorted(steps, key=self.positions.__getitem__) if spares_launch else []

    def _prologue(
        self, node: Node, names: Sequence[str]
    ) -> tuple[list[Node], dict[str, Value], dict[str, Node]]:
        """Gives the steps, the operands that they make, and the updates among the steps."""
        op: Op = node.eqn.params["op"]
        made: dict[str, Value] = {}
        updates: dict[str, Node] = {}
        for name in names:
            (value,) = reads(node.inputs[at] for at in op.positions([name]))
            if name in op.STACKED and (update := self._update_of(value, node, name)):
                made[name], updates[name] = value, update
            elif name not in op.STACKED and value.constant is None and node.inputs.count(value) == 1:
                made[name] = value
        roots = [value for name, value in made.items() if name not in updates]
        roots += [value for update in updates.values() for value in reads(update.inputs[1:])]
        steps = self._steps_before(node, roots, list(updates.values())) if roots else []
        return steps, {name: x for name, x in made.items() if self.graph.maker.get(x) in steps}, updates

    def fused(self, node: Node) -> Node:
        """Gives the op with its prologue and its gate, or the node itself if it has neither."""
        if not (names := computed_operands(node, self.device)):
            return node
        steps, made, updates = self._prologue(node, [name for name in names if name != GATE])
        later = self.nodes[self.positions[node] + 1 :]
        gate, after = (
            gate_after(self.graph, node.outputs[0], later, self.device) if GATE in names else (None, [])
        )
        if not (steps or gate):
            return node
        self.replaced.update(updates.values(), after)
        return OpWithPrologue(
            [*(value for value in node.inputs if value not in made.values()), *free_values(steps)],
            [*(reads(gate.outputs) if gate else node.outputs), *(made[name] for name in updates)],
            op_node=node,
            prologue=Function(variables(free_values(steps)), steps, list(made.values())),
            names=tuple(made),
            caches={name: reads(update.inputs)[0] for name, update in updates.items()},
            gate=gate,
            apart=[*steps, node, *after],
        )


def _in_body(body: Function, device: Device) -> Function:
    finder = _Finder(body, device)
    nodes = [finder.fused(node) for node in body.nodes]
    return without_dead_code(body.with_nodes(node for node in nodes if node not in finder.replaced))


def with_prologues(function: Function, device: Device) -> Function:
    """Gives an equal function, with an `OpWithPrologue` for each op that has one."""
    return rewrite(function, [functools.partial(_in_body, device=device), without_idle_bodies])


@dataclasses.dataclass
class PrologueRunner(Evaluator):
    device: Device

    def run_node(self, node: Node, env: Env) -> Sequence[Any]:
        if not isinstance(node, OpWithPrologue):
            return super().run_node(node, env)
        try:
            return self._call(node, env)
        except DeviceError as error:
            message = (
                f"accelerate: the steps before an op run apart, since its kernel cannot take them. {error}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return as_traced.run(Function([], node.apart, node.outputs), env, [])

    def _call(self, node: OpWithPrologue, env: Env) -> Any:
        op, sources = node.op_node.eqn.params["op"], list(filter(None, node.prologue.inputs))
        caches = {name: sources.index(cache) for name, cache in node.caches.items()}
        plan = plan_with_prologue(op, node.prologue, node.names, caches, node.gate, self.device)
        unread, leaves = jnp.zeros(1), reads(node.op_node.inputs)
        for name, cache in node.caches.items():
            leaves[op.positions([name])[0]] = cache
        operands = [
            unread if value in node.prologue.outputs else jnp.asarray(value.read(env), value.aval.dtype)
            for value in (*leaves[: len(op.types.leaves)], *sources)
        ]
        layer = leaves[-1].read(env) if picks_layer(node.op_node) else None
        stacked = () if layer is None else op.positions(op.STACKED)
        return opencl_ffi.call(
            plan, *operands, device=self.device, layer=layer, stacked=stacked, jax_platform="accelerator"
        )

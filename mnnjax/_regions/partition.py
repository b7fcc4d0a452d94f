"""Cuts a flat function into as few regions as it can, and what XLA runs between them.

Turns alternate: even ones are XLA's, and odd ones are regions. A node goes into the first turn of its kind
that has its operands. One that a region could run, but that follows from XLA's values alone, is *loose*:
each turn that needs it computes it, so that no mask or broadcast crosses the bus. But only one region
computes a value that is no larger than its sources, or each would sum a residual stream from its start.

Take `sort(x @ a + mask) @ b + mask`, with `mask = broadcast(m)`. The first product is an op, so it goes into
turn 1, and the sum follows it there. Regions lack `sort`, which takes turn 2, and the rest takes turn 3. The
broadcast is loose, so both regions compute it, and only `m` is uploaded.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax.numpy as jnp

from mnnjax._jaxpr.evaluation import evaluate
from mnnjax._jaxpr.function import Function, Node, Substitute, Value, all_nodes, free_values, variables
from mnnjax._jaxpr.one_kernel import FEWEST_STEPS, LONGEST_VECTOR, as_one_kernel, is_arithmetic
from mnnjax._jaxpr.primitives import Kind, carried, inner_jaxprs
from mnnjax._ops.op import nbytes
from mnnjax._regions.flatten import ops_in
from mnnjax._regions.limits import lacks
from opencl_ffi import Device

SMALL = 1 << 16  # The host can prepare and compare a plain parameter of this many elements in no time.


@dataclasses.dataclass(frozen=True)
class Parameters:
    """The values that, as a rule, stay the same from call to call."""

    leaves: set[Value]  # These belong to resources.
    plain: dict[Value, int]  # These are the others, and what follows from them, with their sources' size.
    outermost: dict[Value, Value] = dataclasses.field(default_factory=dict)  # A body's input stands for it.

    def enter(self, node: Node) -> None:
        """Adds the inputs of the node's bodies that are parameters in every step."""
        for body, (_, positions) in zip(node.bodies, inner_jaxprs(node.eqn), strict=True):
            for inner, position in zip(body.inputs, positions, strict=True):
                outer = node.inputs[position]
                if inner and isinstance(outer, Value) and position < carried(node.eqn).start:
                    self.outermost[inner] = self.outermost.get(outer, outer)
                    if outer in self.leaves:
                        self.leaves.add(inner)
                    if outer in self.plain:
                        self.plain[inner] = inner.aval.size


@dataclasses.dataclass(eq=False, kw_only=True)
class Region(Node):
    """Nodes that can run in one call of the device."""

    eqn: None = dataclasses.field(default=None, init=False)
    function: Function
    ended_by: tuple[str, ...]  # These primitives need its results, and it lacks them.

    def crossing_bytes(self, parameters: Parameters) -> tuple[int, int]:
        """Counts the bytes that go up and down, in a call whose parameters are on the device."""
        data = [x for x in variables(self.inputs) if x not in parameters.leaves and x not in parameters.plain]
        return sum(nbytes(value.aval) for value in data), sum(nbytes(value.aval) for value in self.outputs)


def _size(value: Value) -> int:
    return math.prod(getattr(value.aval, "shape", ()))


def _is_better_on_host(node: Node, parameters: Parameters) -> bool:
    """The host should compute a small parameter, which then stays on the device, and a lookup."""
    result = node.outputs[0]
    if result in parameters.plain:
        return _size(result) <= min(SMALL, 2 * parameters.plain[result])
    tables = variables(node.inputs[:1]) if node.name == "gather" else []
    return any(table in parameters.plain and _size(table) > max(SMALL, _size(result)) for table in tables)


def _is_on_short_vectors(node: Node) -> bool:
    is_cheap = is_arithmetic(node) or node.kind & (Kind.MOVE | Kind.STOP_GRADIENT)
    return bool(is_cheap) and all(
        var.aval.size <= LONGEST_VECTOR and jnp.issubdtype(var.aval.dtype, jnp.floating)
        for var in (*node.eqn.invars, *node.eqn.outvars)
    )


class _Partitioner:
    """Partitions one function. Its methods speak of nodes by their positions."""

    def __init__(self, function: Function, parameters: Parameters, device: Device) -> None:
        self.function, self.nodes, self.parameters, self.device = function, function.nodes, parameters, device
        self.steps: list[Node] = []
        self.missing = [lacks(node, device) for node in self.nodes]
        self.turns: dict[int, list[int]] = collections.defaultdict(list)
        self.loose_maker: dict[Value, int] = {}
        # For a loose value, this is the size of the largest array that would have to cross for it.
        self.source_size: dict[Value, int] = dict.fromkeys(parameters.leaves, 0)
        self.on_host: set[int] = set()
        self.on_device: set[int] = set()
        self.results = variables(function.outputs)
        self.readers: dict[Value, list[int]] = collections.defaultdict(list)
        for position, node in enumerate(self.nodes):
            for value in variables(node.inputs):
                self.readers[value].append(position)

    def assign_turns(self) -> None:
        turn_of: dict[Value, int] = {}
        plain, last_effect = self.parameters.plain, 0
        for position, node in enumerate(self.nodes):
            operands, has_op = variables(node.inputs), bool(ops_in([node]))
            if not node.has_effects and not has_op and all(value in plain for value in operands):
                plain.update(dict.fromkeys(node.outputs, sum(plain[value] for value in set(operands))))
            turn = max([turn_of.get(x, 0) for x in operands] + [last_effect if node.has_effects else 0])
            is_region = turn % 2 == 1
            if (is_region and self.missing[position]) or (
                has_op and not (is_region or self.missing[position])
            ):
                turn += 1
            if turn % 2 == 1 or self.missing[position]:
                self.turns[turn].append(position)
            else:
                self.loose_maker.update(dict.fromkeys(node.outputs, position))
                sizes = (self.source_size.get(x, _size(x)) for x in operands if x not in plain)
                self.source_size.update(dict.fromkeys(node.outputs, max(sizes, default=0)))
            turn_of.update(dict.fromkeys(node.outputs, turn))
            if node.has_effects:
                last_effect = turn

    def add_to_host(self, positions: Iterable[int], wanted: Sequence[Value] = ()) -> None:
        new = self._with_loose(positions, self.on_host.__contains__, wanted)
        self.on_host.update(new)
        early = self._preparation(new)
        if early:
            self.steps.append(self._one_kernel(early))
        self.steps += (self._with_regions_inside(self.nodes[at]) for at in new if at not in early)

    def add_region(self, positions: list[int]) -> None:
        chosen, inside = self._with_loose(positions, self._is_for_host), set(positions)
        self.on_device.update(chosen)
        function = self._cut_out(chosen, inside)
        readers = (at for value in variables(function.outputs) for at in self.readers[value])
        causes = dict.fromkeys(filter(None, (self.missing[at] for at in readers)))
        inputs = list(filter(None, function.inputs))
        self.add_to_host((), inputs)
        self.steps.append(Region(inputs, variables(function.outputs), function=function, ended_by=(*causes,)))

    def _cut_out(self, positions: Sequence[int], own: set[int]) -> Function:
        """Makes a function of these nodes. It gives what the nodes `own` make and others read."""
        nodes = [self.nodes[at] for at in positions]
        made = (value for at in sorted(own) for value in self.nodes[at].outputs)
        outputs = [x for x in made if x in self.results or not own.issuperset(self.readers[x])]
        return Function(variables(free_values(nodes)), nodes, outputs)

    def _with_loose(
        self, positions: Iterable[int], is_left_out: Callable[[int], bool], wanted: Sequence[Value] = ()
    ) -> list[int]:
        found = set(positions)
        pending = [*wanted, *(value for at in found for value in variables(self.nodes[at].inputs))]
        while pending:
            maker = self.loose_maker.get(pending.pop())
            if maker is not None and maker not in found and not is_left_out(maker):
                found.add(maker)
                pending += variables(self.nodes[maker].inputs)
        return sorted(found)

    def _is_for_host(self, position: int) -> bool:
        result = self.nodes[position].outputs[0]
        is_repeat = position in self.on_device and self.source_size[result] >= _size(result)
        return is_repeat or _is_better_on_host(self.nodes[position], self.parameters)

    def _preparation(self, positions: Sequence[int]) -> set[int]:
        """Picks the arithmetic on small parameters that can run first, if there is enough for one kernel."""
        early: set[int] = set()
        late: set[Value] = set()
        for position in positions:
            node = self.nodes[position]
            is_preparation = _is_on_short_vectors(node) and node.outputs[0] in self.parameters.plain
            if is_preparation and late.isdisjoint(variables(node.inputs)):
                early.add(position)
            else:
                late.update(node.outputs)
        return early if sum(is_arithmetic(self.nodes[at]) for at in early) >= FEWEST_STEPS else set()

    def _one_kernel(self, positions: set[int]) -> Node:
        function = self._cut_out(sorted(positions), positions)
        run = functools.partial(as_one_kernel, functools.partial(evaluate, function))
        return Substitute(list(filter(None, function.inputs)), variables(function.outputs), function=run)

    def _with_regions_inside(self, node: Node) -> Node:
        """Control flow that XLA runs has regions of its own, if it has ops."""
        if not (node.bodies and ops_in([node])):
            return dataclasses.replace(node, bodies=())
        self.parameters.enter(node)
        bodies = tuple(partition(body, self.parameters, self.device) for body in node.bodies)
        return dataclasses.replace(node, bodies=bodies)


def partition(function: Function, parameters: Parameters, device: Device) -> Function:
    """Gives an equal function with a `Region` node for each region, and adds to `parameters`."""
    partitioner = _Partitioner(function, parameters, device)
    partitioner.assign_turns()
    for turn, positions in sorted(partitioner.turns.items()):
        if turn % 2 == 1:
            partitioner.add_region(positions)
        else:
            partitioner.add_to_host(positions)
    partitioner.add_to_host((), partitioner.results)
    return function.with_nodes(partitioner.steps)


def regions_in(function: Function, device: Device, loop: str = "") -> Iterator[tuple[Region, str]]:
    """Yields a partitioned function's regions, each with words for any loop that XLA runs around it."""
    for node in function.nodes:
        if isinstance(node, Region):
            yield node, loop
        around = loop
        if node.bodies and node.kind is Kind.LOOP:
            steps = (step for step in all_nodes([node]) if step.eqn and not step.bodies)
            cause = next(filter(None, (lacks(step, device) for step in steps)), None)
            around = "a loop that XLA runs" + (f" because of {cause}" if cause else "")
        for body in node.bodies:
            yield from regions_in(body, device, around)

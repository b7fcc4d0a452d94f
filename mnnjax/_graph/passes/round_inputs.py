"""Puts into the graph the rounding of inputs that resources ask for, so that every back end does the same.

Take a ResNet's block, whose input `x` is read by a convolution and by the residual sum at its end. The
convolution's resource has a shared grid, so one node rounds `x`, and both read that. The layer that makes `x`
then has that node as its only reader, and takes it into its epilogue. Where `x` comes from max pooling, the
node goes before the pooling, which gives the same values.

So a term of a residual sum is rounded in two cases. If a layer with a shared grid reads it too, the sum reads
it on that grid. If only the sum reads it, and it is the result of a "shortcut", it gets that layer's result
grid. The exporters follow this, and add the roundings that their runtimes need beyond it.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from mnnjax._graph.calls import Call
from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.passes.fuse import longest_calls
from mnnjax._graph.passes.pooling import is_max_pooling
from mnnjax._graph.rewriting import Context
from mnnjax._graph.rounding import INPUT_GRID, RESULT_GRID, RoundingNode, StoredGrid
from mnnjax._graph.uses import Use, UseNode
from mnnjax._jaxpr.function import Function, Node, Operand, Substitute, Value, in_order
from mnnjax._jaxpr.primitives import Kind
from mnnjax._ops import policy
from mnnjax._ops.convolution.rounding import rounded
from mnnjax._ops.resource import SHARED_ROUNDINGS
from mnnjax._ops.weight_format import format_of


def keeps_grid(node: Node) -> bool:
    """Whether the node only picks and moves elements, so that it may run before or after a rounding."""
    if node.eqn is None or len(node.inputs) != 1:
        return False
    if node.kind & Kind.MOVE or node.name == "slice":  # Indexing often only adds or drops an axis of one.
        return node.eqn.invars[0].aval.size == node.outputs[0].aval.size
    return is_max_pooling(node)


def _residual_sums(calls: list[Call]) -> dict[Node, Value]:
    """Finds the nodes that add a residual within a call, each with that residual."""
    return {
        node: step.operand
        for call in calls
        for step in call.arithmetic
        if step.is_residual
        for node in call.absorbed
        if node.name == "add" and step.operand in node.inputs
    }


class _RoundingPlacer:
    """Collects the rounding nodes to add, and the readers that each of them takes over."""

    def __init__(self, graph: Function, roundings: Mapping[Any, str]) -> None:
        self.graph, self.roundings, self.neighbours = graph, roundings, Neighbours(graph)
        self.shared = {node for node, rounding in roundings.items() if rounding in SHARED_ROUNDINGS}
        shared = {id(node.use) for node in self.shared}
        calls = longest_calls(graph, lambda use: id(use) in shared)
        self.results = {call.output: call for call in calls}
        self.sums = _residual_sums(calls)
        self.added: list[Node] = []
        self.rounded: dict[tuple[Node, Operand], Value] = {}  # what a node reads in place of an operand
        self.done: set[Node] = set()

    def insert(self, node: Node, readers: list[Any]) -> None:
        self.added.append(node)
        self.rounded.update({(reader, node.inputs[0]): node.outputs[0] for reader in readers})

    def _is_from_layer(self, value: Operand) -> bool:
        while (maker := self.neighbours.maker.get(value)) and keeps_grid(maker):
            value = maker.inputs[0]
        return value in self.results

    def _takers(self, reader: Any, value: Operand, owner: UseNode) -> list[Node]:
        """Lists the nodes that take the value on a shared grid through this reader, if all of them can."""
        if reader in self.done or reader is None:
            return []
        if reader in self.shared:
            is_alike = reader.use.x is value and reader.use.view.layer == owner.use.view.layer
            return [reader] if is_alike else []
        if self.sums.get(reader) is value:  # Rounding a residual pays only if a layer can write it as bytes.
            return [reader] if self._is_from_layer(value) else []
        if not keeps_grid(reader) or is_max_pooling(reader):  # Pooling changes the range.
            return []
        found = [
            self._takers(later, reader.outputs[0], owner)
            for later in self.neighbours.readers[reader.outputs[0]]
        ]
        return [reader, *itertools.chain(*found)] if found and all(found) else []

    def round_to_grid(self, node: UseNode) -> None:
        """Moves the rounding back for as long as every reader of the value takes it."""
        x, aval = node.use.x, node.eqn.invars[node.inputs.index(node.use.x)].aval
        readers: list[Node] = [node]
        may_share = node in self.shared
        while isinstance(x, Value):
            self.done.update(readers)
            for other in filter(None, self.neighbours.readers[x] if may_share else ()):
                if takers := self._takers(other, x, node):
                    readers.append(other)
                    self.done.update(takers)
            maker = self.neighbours.maker.get(x)
            if len(readers) < len(self.neighbours.readers[x]) or not (maker and keeps_grid(maker)):
                break
            if not isinstance(source := maker.inputs[0], Value):
                break
            x, aval, readers = source, source.aval, [maker]
            may_share &= not is_max_pooling(maker)
        self.insert(RoundingNode.of(x, aval, StoredGrid(node.use.view, INPUT_GRID)), readers)

    def round_shortcuts(self) -> None:
        """Rounds each result that only a residual sum reads, which no layer's input grid would reach."""
        for node, residual in self.sums.items():
            call = self.results.get(residual)
            if not call or self.roundings[call.node] != "shortcut" or call.has_whole_operand:
                continue
            if self.neighbours.only_reader(residual) is node and node not in self.done:
                grid = StoredGrid(call.use.view, RESULT_GRID)
                self.insert(RoundingNode.of(residual, residual.aval, grid), [node])

    def result(self) -> Function:
        def reading_rounded(node: Node) -> Node:
            inputs = [self.rounded.get((node, operand), operand) for operand in node.inputs]
            if inputs == list(node.inputs):
                return node
            if not isinstance(node, UseNode):
                return dataclasses.replace(node, inputs=inputs)
            use = dataclasses.replace(node.use, x=self.rounded[node, node.use.x])
            return dataclasses.replace(node, inputs=inputs, use=use)

        return self.graph.with_nodes(in_order([*map(reading_rounded, self.graph.nodes), *self.added]))


def _row_rounding(node: UseNode, block_size: int | None) -> Node:
    use, aval = node.use, node.eqn.invars[node.inputs.index(node.use.x)].aval

    def round_rows(x: jax.Array) -> list[jax.Array]:
        assert use.x_axes is not None
        rows = rounded(use.channels_last(x).astype(jnp.float32), "int8", use.spec.groups, block_size)
        return [use.x_axes.apply(rows).astype(aval.dtype)]

    return Substitute([use.x], [Value(aval)], function=round_rows)


def round_inputs(graph: Function, context: Context) -> Function:
    def rounding_of(use: Use) -> str | None:
        resource = context.resources[use.view.weight]
        is_for_op = resource.input_rounding == "rows" and policy.rounds_rows_in_op(context.target)
        is_product = use.kind != "lookup" and use.fits(resource.spec)
        return resource.input_rounding if is_product and not is_for_op else None

    uses = (node for node in graph.nodes if isinstance(node, UseNode))
    roundings = {node: rounding for node in uses if (rounding := rounding_of(node.use))}
    if not roundings:
        return graph
    placer = _RoundingPlacer(graph, roundings)
    for node, rounding in roundings.items():
        if rounding == "rows":
            resource = context.resources[node.use.view.weight]
            placer.insert(_row_rounding(node, format_of(resource).int8_block_size(resource)), [node])
        elif node not in placer.done:
            placer.round_to_grid(node)
    placer.round_shortcuts()
    return placer.result()

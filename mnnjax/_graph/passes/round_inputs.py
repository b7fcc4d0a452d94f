"""Puts into the graph the rounding of inputs that resources ask for, so that every back end does the same.

Take a ResNet's block, whose input `x` is read by a convolution and by the residual sum at its end. The
convolution's resource has a shared grid, so one node rounds `x`, and both read that. The layer that makes `x`
then has that node as its only reader, and takes it into its epilogue. Where `x` comes from max pooling, the
node goes before the pooling, which gives the same values.
"""

import dataclasses
from collections.abc import Collection, Mapping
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
from mnnjax._jaxpr.function import Function, Node, Operand, Substitute, Value, free_values, in_order, reads
from mnnjax._jaxpr.primitives import Kind
from mnnjax._ops import policy
from mnnjax._ops.convolution.rounding import rounded
from mnnjax._ops.epilogue import Add
from mnnjax._ops.weight_format import format_of


def keeps_grid(node: Node | None) -> bool:
    """Whether the node only picks and moves elements, so that it may run before or after a rounding."""
    return (
        node is not None and len(node.inputs) == 1 and (node.kind is Kind.REARRANGE or is_max_pooling(node))
    )


def _residual_sums(calls: list[Call]) -> dict[Node, Value]:
    """Finds the nodes that add a residual within a call, each with that residual."""
    return {
        node: step.operand
        for call in calls
        for step in call.arithmetic
        if step.is_whole and step.kind is Add
        for node in call.absorbed
        if node.name == "add" and step.operand in node.inputs
    }


def _fixed_values(graph: Function, parameters: Collection[Value]) -> set[Value]:
    """Finds the values that follow from parameters and constants alone."""
    constants = (value for value in free_values(graph.nodes) if value.constant is not None)
    fixed = {*parameters, *(value for value in constants if not isinstance(value.constant, jax.core.Tracer))}
    for node in graph.nodes:
        if fixed.issuperset(reads(node.inputs)):
            fixed.update(node.outputs)
    return fixed


class _Rewriter:
    def __init__(self, graph: Function, roundings: Mapping[UseNode, str]) -> None:
        self.graph, self.roundings, self.neighbours = graph, roundings, Neighbours(graph)
        shared = {id(node.use) for node, rounding in roundings.items() if rounding == "shared grid"}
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
        while keeps_grid(maker := self.neighbours.maker.get(value)) and maker:
            value = maker.inputs[0]
        return value in self.results

    def _sharing(self, node: UseNode) -> list[Any]:
        """Lists the readers of the use's input that take it on the use's grid."""
        x = node.use.x
        if self.roundings[node] != "shared grid" or not isinstance(x, Value):
            return [node]

        def shares(reader: Any) -> bool:
            if self.roundings.get(reader) == "shared grid":
                return reader.use.x is x and reader.use.view.layer == node.use.view.layer
            # Rounding a residual gains nothing unless a layer can then write it as bytes.
            return self.sums.get(reader) is x and self._is_from_layer(x)

        return [reader for reader in self.neighbours.readers[x] if shares(reader) and reader not in self.done]

    def round_to_grid(self, node: UseNode) -> None:
        x, readers = node.use.x, self._sharing(node)
        aval = node.eqn.invars[node.inputs.index(x)].aval
        self.done.update(readers)
        while isinstance(x, Value) and len(readers) == len(self.neighbours.readers[x]):
            maker = self.neighbours.maker.get(x)
            if not (maker and keeps_grid(maker) and isinstance(source := maker.inputs[0], Value)):
                break
            x, aval, readers = source, source.aval, [maker]
        self.insert(RoundingNode.of(x, aval, StoredGrid(node.use.view, INPUT_GRID)), readers)

    def round_shortcuts(self, parameters: Collection[Value]) -> None:
        """Rounds each result that only a residual sum reads, which no layer's input grid would reach.

        A result's grid was measured before any step with data in it. In a batch of one, such a step looks
        like a bias, so the operands' sources are checked.
        """
        fixed = _fixed_values(self.graph, parameters)
        for node, residual in self.sums.items():
            call = self.results.get(residual)
            if not call or call.has_whole_operand or self.neighbours.only_reader(residual) is not node:
                continue
            if all(step.operand in fixed for step in call.arithmetic):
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
    rewriter = _Rewriter(graph, roundings)
    for node, rounding in roundings.items():
        if rounding == "rows":
            resource = context.resources[node.use.view.weight]
            rewriter.insert(_row_rounding(node, format_of(resource).int8_block_size(resource)), [node])
        elif node not in rewriter.done:
            rewriter.round_to_grid(node)
    rewriter.round_shortcuts(context.parameters)
    return rewriter.result()

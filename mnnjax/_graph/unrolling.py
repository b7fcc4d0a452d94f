"""Lays a function's layers out in one line, so that it can be stopped before each."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from mnnjax._graph.program import Program, float_program
from mnnjax._graph.uses import Use, UseNode
from mnnjax._graph.views import View
from mnnjax._jaxpr.evaluation import Evaluator, evaluate
from mnnjax._jaxpr.function import Env, Function, Node, Operand, Value, variables
from mnnjax._jaxpr.primitives import Kind
from mnnjax._params.weights import Weights


def _products(nodes: Sequence[Node], times: float = 1) -> Iterator[tuple[Use, float]]:
    """Yields each product, and how often it runs. That is infinite where the data or the mesh decides."""
    for node in nodes:
        if isinstance(node, UseNode) and node.use.kind != "lookup":
            yield node.use, times
        repeats = 1 if node.kind is Kind.WRAPPER else node.eqn.params.get("length", math.inf)
        for body in node.bodies:
            yield from _products(body.nodes, times * repeats)


@dataclasses.dataclass
class _Unroller(Evaluator):
    """Inlines the scans and wrappers around the products of the weights at `paths`."""

    paths: set[str]

    def opens(self, node: Node) -> bool:
        products = _products([node]) if node.bodies else ()
        return any(use.view.path in self.paths and 0 < times < math.inf for use, times in products)

    def run_node(self, node: Node, env: Env) -> Sequence[Any]:
        if not self.opens(node):
            return super().run_node(node, env)
        if node.kind is Kind.WRAPPER:
            return self.run(node.bodies[0], env, self.arguments(node, env))
        # A dynamic slice is the same equation in every step, and so is compiled once.
        return self.unroll(node, env, functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False))


def _with_layers_settled(graph: Function) -> Function:
    """Puts numbers in place of the layer indices that no argument affects."""
    counting: list[Node] = []
    known: set[Value] = set()
    for node in graph.nodes:
        if not node.has_effects and known.issuperset(variables(node.inputs)):
            counting.append(node)
            known.update(node.outputs)
    views = {
        view: None
        for node in graph.nodes
        if not node.bodies
        for view in node.inputs
        if isinstance(view, View)
        and view.computed_indices
        and known.issuperset(variables(view.computed_indices))
    }
    if not views:
        return graph

    def indices() -> list[list[Any]]:
        env: Env = {}
        evaluate.run_nodes(graph.with_nodes(counting), env)
        return [view.indices(env) for view in views]

    settled: dict[Operand, View] = {
        view: dataclasses.replace(view, layer=tuple(map(int, layer)))
        for view, layer in zip(views, jax.jit(indices)(), strict=True)
    }

    def with_numbers(node: Node) -> Node:
        if isinstance(node, UseNode) and node.use.view in settled:
            node = dataclasses.replace(node, use=dataclasses.replace(node.use, view=settled[node.use.view]))
        return (
            node
            if node.bodies
            else dataclasses.replace(node, inputs=[settled.get(x, x) for x in node.inputs])
        )

    return graph.with_nodes(map(with_numbers, graph.nodes))


def unrolled(
    apply: Callable[..., Any], weights: Weights, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Program:
    """Builds the program without its loops over layers. One that only reuses weights, as over time, stays."""
    program = float_program(apply, weights, args, kwargs)
    passes: dict[str, float] = collections.defaultdict(float)  # This counts runs through a whole stack.
    for use, times in _products(program.graph.nodes):
        passes[use.view.path] += times / math.prod(use.view.stack_shape)
    unroller = _Unroller({path for path, count in passes.items() if count < 2})

    def inlined(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        return float_program(apply, Weights.of("compress", params), args, kwargs).run(unroller)

    if any(map(unroller.opens, program.graph.nodes)):
        program = float_program(inlined, weights, args, kwargs)
    return dataclasses.replace(program, graph=_with_layers_settled(program.graph))
